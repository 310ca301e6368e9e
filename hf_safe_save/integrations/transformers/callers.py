"""Callbacks are not given the Trainer, so it is found among the callers."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from transformers import Trainer


def calling_trainers() -> Iterator[tuple[Any, FrameType]]:
    """Innermost first, once for each of a Trainer's running methods."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(
            owner := frame.f_locals.get("self"), Trainer
        ):
            yield owner, frame
        frame = frame.f_back


def trainer_of(callback: object, args: object) -> Any | None:
    for trainer, _ in calling_trainers():
        callbacks = getattr(getattr(trainer, "callback_handler", None), "callbacks", ())
        if getattr(trainer, "args", None) is args and any(callback is other for other in callbacks):
            return trainer
    return None


def resumed_from(trainer: object) -> Path | None:
    """The checkpoint that `trainer`'s running `train()` has loaded."""
    for caller, frame in calling_trainers():
        path = frame.f_locals.get("resume_from_checkpoint")
        if caller is trainer and isinstance(path, (str, Path)):
            return Path(path)
    return None
