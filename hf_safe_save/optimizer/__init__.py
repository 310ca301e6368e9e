"""Optimizer state by parameter name, which any backend and world size can resume. See docs/resume.md.

`live` finds the state, `save` and `load` carry its tensors, and `settings` all else. A run that neither
writes nor meets portable files imports none of it.
"""
