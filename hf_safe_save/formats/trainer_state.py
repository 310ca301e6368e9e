"""The Trainer's trainer_state.json. Of its log, which may have millions of entries, only a part is kept."""

from __future__ import annotations

import json
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code
from hf_safe_save.formats import bounded_json
from hf_safe_save.formats.bounded_json import is_number
from hf_safe_save.formats.metrics import is_metric
from hf_safe_save.storage import names

MAX_BYTES = 1_000_000_000
MAX_LISTS = 5_000_000
KEPT_ENTRIES = 200_000
_KEPT_OF_AN_ENTRY = ("step", "loss", "learning_rate", "grad_norm")

# By then neither warm-up nor fp16's skipped steps explain an adapter that has not moved.
_PAST_WARM_UP = 100


class History(NamedTuple):
    """What the Trainer's log says about how far training had come."""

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
    step, rates, updates = state.get("global_step"), {}, []
    for entry in state.get("log_history", ()):
        if is_number(entry.get("learning_rate")):
            rates[entry["step"]] = entry["learning_rate"]
            if entry["learning_rate"] > 0 and is_number(entry.get("grad_norm")) and entry["grad_norm"] > 0:
                updates.append(entry["step"])
    step = step if type(step) is int else names.step_of(folder)
    moving = max((logged for logged, rate in rates.items() if rate), default=None)
    # The logged rate may be the next step's, so an entry for step 1 does not show an update.
    update = min((logged for logged in updates if logged > 1), default=None)
    return History(step, max(rates, default=None), moving, update, bool(state.get("best_model_checkpoint")))


def parse_trainer_state(text: str, file: object) -> dict[str, Any]:
    """Its fields, with the log cut down to the numbers of its last entries, and other objects left empty.

    Raises ValueError for anything but a JSON object, and SafeSaveError past a limit.
    """
    kept: deque[dict[str, Any]] = deque()
    nothing: dict[str, Any] = {}
    outermost = nothing

    def shrink(fields: dict[str, Any]) -> dict[str, Any]:
        """The parser calls this for each object that it has read, and for the outermost one last."""
        nonlocal outermost
        outermost = fields
        if type(fields.get("step")) is not int:
            return nothing
        wanted = (key for key in fields if key in _KEPT_OF_AN_ENTRY or is_metric(key))
        kept.append({key: fields[key] for key in wanted if type(fields[key]) in (int, float)})
        if len(kept) > KEPT_ENTRIES:
            kept.popleft().clear()
        return kept[-1]

    if text.count("[") > MAX_LISTS:
        raise fail(Code.OVER_LIMIT, f"The file is over the limit of {MAX_LISTS:,} lists.", file=file)
    try:
        if not isinstance(json.loads(text, object_hook=shrink), dict):
            raise ValueError("it is not a JSON object")
    except RecursionError:
        raise fail(Code.OVER_LIMIT, "The file is over the limit of nesting.", file=file) from None
    log = outermost.get("log_history")
    entries = [entry for entry in log if entry and isinstance(entry, dict)] if isinstance(log, list) else []
    return outermost | {"log_history": entries}


def load_trainer_state(path: Path) -> dict[str, Any]:
    bounded_json.check_file(path, MAX_BYTES)
    return parse_trainer_state(path.read_text(encoding="utf-8"), path)


def read_trainer_state(folder: Path) -> dict[str, Any]:
    """`load_trainer_state` of the file in `folder`, or empty if it is missing or unreadable."""
    try:
        return load_trainer_state(folder / names.TRAINER_STATE)
    except (SafeSaveError, OSError, ValueError):
        return {}
