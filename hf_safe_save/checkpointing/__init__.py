"""Saving and resuming the checkpoints of a run. Nothing here imports a Trainer."""
