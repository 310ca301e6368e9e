"""What trainer_state.json says about how far training had come."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from hf_safe_save.disk.bounded_json import is_number
from hf_safe_save.disk.checkpoints import step_of
from hf_safe_save.disk.config_file import read_trainer_state

# By then neither warm-up nor fp16's skipped steps explain an adapter that has not moved.
_PAST_WARM_UP = 100


class History(NamedTuple):
    step: int | None
    # The learning rate at each logged step.
    rates: dict[int, float]
    # The logged steps that had a gradient and a learning rate above zero.
    updates: list[int]
    has_best_checkpoint: bool

    @property
    def is_surely_trained(self) -> bool:
        # The logged rate may be the next step's, so an entry for step 1 does not show an update.
        step = self.step or 0
        return any(1 < logged <= step for logged in self.updates) or (
            step >= _PAST_WARM_UP and not self.rates
        )

    def is_idle_after(self, step: int) -> bool:
        """Whether the log says that the learning rate was zero from `step` on."""
        later = [rate for logged, rate in self.rates.items() if logged > step]
        return bool(later) and not any(later)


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
    return History(step, rates, updates, bool(state.get("best_model_checkpoint")))
