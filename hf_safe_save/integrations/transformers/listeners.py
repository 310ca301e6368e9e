"""Which of a Trainer's other callbacks may use the model or its files at an event."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from transformers import TrainerCallback

_OUR_EVENTS = "hf_safe_save.integrations.transformers.hooks"
# transformers' own callbacks for progress and flow. They touch neither the model nor its files.
_HARMLESS = (
    "transformers.trainer_callback",
    "transformers.trainer_jit_checkpoint",
    "transformers.utils.notebook",
)
# For the `on_save` of transformers' loggers, whether the logger is set to upload checkpoints.
_UPLOADS: dict[str, Callable[[Any], object]] = {
    "ClearMLCallback": lambda logger: logger._log_model,
    "DVCLiveCallback": lambda logger: logger._log_model == "all",
    "FlyteCallback": lambda logger: logger.sync_checkpoints,
    "MLflowCallback": lambda logger: logger._log_artifacts,
    "NeptuneCallback": lambda logger: logger._should_upload_checkpoint,
    "SwanLabCallback": lambda logger: False,
    "TrackioCallback": lambda logger: False,
    "WandbCallback": lambda logger: logger._log_model == "checkpoint",
}


def listeners(callbacks: Iterable[Any], event: str) -> list[str]:
    """The names of the other callbacks that may touch the model or its files at `event`."""
    return [type(callback).__name__ for callback in callbacks if _listens(callback, event)]


def _listens(callback: Any, event: str) -> bool:
    method = getattr(getattr(callback, event, None), "__func__", None)
    if type(callback).__module__ in _HARMLESS or getattr(method, "__module__", "") == _OUR_EVENTS:
        return False
    if event == "on_save" and getattr(method, "__module__", "").startswith("transformers.integrations."):
        with contextlib.suppress(KeyError, AttributeError):
            return bool(_UPLOADS[getattr(method, "__qualname__", "").partition(".")[0]](callback))
    return method is not getattr(TrainerCallback, event, None)
