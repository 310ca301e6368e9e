"""The checkpoint on SIGTERM, taken by all ranks at the end of the same step.

Each rank has its own timer, and the stock callback saves at whichever event comes next. Ranks would
then wait for each other in different collectives, and the random state would be that of half a step.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from transformers import TrainerCallback

from hf_safe_save.distributed.gather import on_any_rank
from hf_safe_save.integrations.transformers import patching
from hf_safe_save.integrations.transformers.hooks import guarded_memory


def guard_sigterm(callbacks: Iterable[Any]) -> bool:
    """False if the Trainer's callback for SIGTERM is not among them."""
    found = [c for c in callbacks if hasattr(getattr(c, "jit_manager", None), "is_checkpoint_requested")]
    for callback in found:
        patching.wrap(callback, front=_AtStepEnd)
    return bool(found)


class _AtStepEnd(TrainerCallback):  # type: ignore[misc]
    def on_step_begin(self, *args: Any, **kwargs: Any) -> Any:
        return None if self._is_guarded() else super().on_step_begin(*args, **kwargs)

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        return None if self._is_guarded() else super().on_pre_optimizer_step(*args, **kwargs)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        return (
            self._stop_if_asked(args, control)
            if self._is_guarded()
            else super().on_step_end(args, state, control, **kwargs)
        )

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        if not self._is_guarded():
            return super().on_epoch_end(args, state, control, **kwargs)
        # A rank whose signal comes after the others have stopped must not save a second time.
        return None if control.should_training_stop else self._stop_if_asked(args, control)

    def _is_guarded(self) -> bool:
        memory = guarded_memory(self.trainer)
        return memory is not None and memory.manager.has_begun

    def _stop_if_asked(self, args: Any, control: Any) -> None:
        asked = self.jit_manager.is_checkpoint_requested
        if args.world_size > 1:
            asked = on_any_rank(asked, [args.device])
        if asked:
            self.jit_manager.is_checkpoint_requested = False
            control.should_save, control.should_training_stop = False, True
            self.trainer._save_checkpoint(self.trainer.model, trial=getattr(self.trainer, "_trial", None))
            if memory := guarded_memory(self.trainer):
                memory.manager.sigterm_step = self.trainer.state.global_step
