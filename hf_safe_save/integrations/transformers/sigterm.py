"""The Trainer's own callback for SIGTERM, which `enable_jit_checkpoint` adds.

Each rank has its own timer, and that callback saves at whichever event comes next. Ranks would then wait for
each other in different collectives, and the step's evaluation would be lost. So while the guard is on, the
callback only notes the signal, and the checkpoint is made between two steps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from transformers import TrainerCallback

from hf_safe_save.integrations.transformers import patching


def quieten(callbacks: Iterable[Any], is_guarded: Callable[[], bool]) -> Callable[[], bool] | None:
    """Gives a function that says whether the signal has come. None if that callback is not among them."""
    for callback in callbacks:
        if hasattr(manager := getattr(callback, "jit_manager", None), "is_checkpoint_requested"):
            patching.wrap(callback, front=_Quiet)
            callback.is_guarded = is_guarded
            return lambda: bool(manager and manager.is_checkpoint_requested)
    return None


def _unless_guarded(event: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return None if self.is_guarded() else getattr(super(_Quiet, self), event)(*args, **kwargs)

    return method


class _Quiet(TrainerCallback):  # type: ignore[misc]
    on_step_begin = _unless_guarded("on_step_begin")
    on_pre_optimizer_step = _unless_guarded("on_pre_optimizer_step")
    on_step_end = _unless_guarded("on_step_end")
    on_epoch_end = _unless_guarded("on_epoch_end")

    def on_train_end(self, *args: Any, **kwargs: Any) -> Any:
        self.jit_manager.is_checkpoint_requested = False
        return super().on_train_end(*args, **kwargs)
