"""Trainers of other frameworks that need code of their own, which is imported only for them."""

from __future__ import annotations

from hf_safe_save.trainer.run import Run


def adapt(run: Run) -> None:
    """Called before the guard is installed, perhaps more than once."""
