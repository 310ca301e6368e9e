"""Stands in for torchaudio, which LLaMA-Factory imports and which needs a CUDA build of torch.

The tests train on text. This module is empty, so any real use of it fails.
"""
