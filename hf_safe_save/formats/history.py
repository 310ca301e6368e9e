"""What trainer_state.json says about how far training had come."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from hf_safe_save.formats.adapter_config import read_trainer_state
from hf_safe_save.formats.bounded_json import is_number
from hf_safe_save.storage.names import step_of

# By then neither warm-up nor fp16's skipped steps explain an adapter that has not moved.
_PAST_WARM_UP = 100


class History(NamedTuple):
    step: int | None
    # The last steps that were logged with a learning rate, and with one that was not zero.
    last_rated: int | None
    last_moving: int | None
    # The first step after 1 that was logged with a gradient and a learning rate above zero.
    first_update: int | None
    has_best_checkpoint: bool

    @property
    def is_surely_trained(self) -> bool:
        step = self.step or 0
        has_updated = self.first_update is not None and self.first_update <= step
        return has_updated or (step >= _PAST_WARM_UP and self.last_rated is None)

    def is_idle_after(self, step: int) -> bool:
        """Whether the log says that the learning rate was zero from `step` on."""
        has_moved = self.last_moving is not None and self.last_moving > step
        return self.last_rated is not None and self.last_rated > step and not has_moved


def read_history(folder: Path) -> History:
    state = read_trainer_state(folder)
    step, log = state.get("global_step"), state.get("log_history")
    rates, updates = {}, []
    for entry in log if isinstance(log, list) else []:
        if (
            isinstance(entry, dict)
            and type(entry.get("step")) is int
            and is_number(entry.get("learning_rate"))
        ):
            rates[entry["step"]] = entry["learning_rate"]
            if entry["learning_rate"] > 0 and is_number(entry.get("grad_norm")) and entry["grad_norm"] > 0:
                updates.append(entry["step"])
    step = step if type(step) is int else step_of(folder)
    moving = max((logged for logged, rate in rates.items() if rate), default=None)
    # The logged rate may be the next step's, so an entry for step 1 does not show an update.
    update = min((logged for logged in updates if logged > 1), default=None)
    return History(step, max(rates, default=None), moving, update, bool(state.get("best_model_checkpoint")))
