"""The one place that looks at the call stack. Callbacks are given neither the Trainer nor its checkpoint."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import Trainer


def callers_with(argument: str, module: str = "") -> Iterator[dict[str, Any]]:
    """The variables of each running function in `module` that has `argument`, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if argument in frame.f_code.co_varnames and frame.f_globals.get("__name__", "").startswith(module):
            yield frame.f_locals


def calling_trainers() -> list[Any]:
    """Those of which a method is running, innermost first."""
    found = (variables.get("self") for variables in callers_with("self"))
    return list({id(trainer): trainer for trainer in found if isinstance(trainer, Trainer)}.values())


def trainer_of(callback: object, args: object) -> Any | None:
    """The Trainer with these arguments that is calling `callback`."""
    for trainer in calling_trainers():
        callbacks = getattr(getattr(trainer, "callback_handler", None), "callbacks", ())
        if getattr(trainer, "args", None) is args and any(callback is other for other in callbacks):
            return trainer
    return None


def checkpoint_given_to(trainer: Any) -> Path | None:
    """The one from which the Trainer's running `train()` resumes."""
    for variables in callers_with("resume_from_checkpoint"):
        path = variables.get("resume_from_checkpoint")
        if variables.get("self") is trainer and isinstance(path, (str, Path)):
            return Path(path)
    return None
