"""What happens after a step's log, evaluation and checkpoint, and before the next step's data is fetched."""

from __future__ import annotations

from typing import Any

from hf_safe_save.integrations.transformers.checkpoint import save_now
from hf_safe_save.integrations.transformers.hooks import guarded_memory, protected_run


def goes_on(trainer: Any) -> bool:
    """All ranks call this. Saves if the clock or SIGTERM asks for it.

    False if no further step is to be taken.
    """
    memory, step = guarded_memory(trainer), trainer.state.global_step
    if memory is None or (alarm := memory.manager.alarm) is None:
        return True
    if memory.takes_no_step:
        return False
    # Data of unknown length has run out. The epoch's end comes first, and perhaps an evaluation.
    is_epoch_ending = memory.is_epoch_under_way and getattr(memory.loader, "end_of_dataloader", False)
    if not alarm.is_set or step == memory.polled_step or is_epoch_ending:
        return True
    memory.polled_step = step
    if (reason := alarm.due()) is None or (run := protected_run(trainer)) is None:
        return True
    # The end of an epoch may have been evaluated since this step's checkpoint.
    if memory.saved_as_of != (step, memory.evaluations):
        save_now(run, is_timed=reason == "clock" and not memory.manager.has_saved(step))
    if reason == "end":
        memory.manager.end_by_signal(run)
    if reason == "stop":
        memory.manager.sigterm_step, memory.takes_no_step = step, True
    return reason != "stop"
