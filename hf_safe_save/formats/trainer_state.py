"""trainer_state.json, read piece by piece: the log of a long run would take gigabytes as Python objects."""

from __future__ import annotations

import json
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code, size_text
from hf_safe_save.formats import bounded_json
from hf_safe_save.formats.bounded_json import is_number
from hf_safe_save.storage import names

MAX_ENTRIES = 5_000_000
# For one entry of the log, and for all other fields together.
MAX_PIECE = 8_000_000
KEPT_ENTRIES = 200_000

_LOG = "log_history"
_KEPT_OF_AN_ENTRY = ("step", "learning_rate", "grad_norm")
_SPACE = re.compile(r"[ \t\r\n]*")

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
    step = step if type(step) is int else names.step_of(folder)
    moving = max((logged for logged, rate in rates.items() if rate), default=None)
    # The logged rate may be the next step's, so an entry for step 1 does not show an update.
    update = min((logged for logged in updates if logged > 1), default=None)
    return History(step, max(rates, default=None), moving, update, bool(state.get("best_model_checkpoint")))


def load_trainer_state(path: Path) -> dict[str, Any]:
    """Every field, but of the log only the last entries' step, learning rate and gradient norm.

    Raises ValueError for anything but a JSON object in UTF-8, and SafeSaveError past a limit.
    """
    bounded_json.check_file(path, bounded_json.MAX_STATE_BYTES)
    state: dict[str, Any] = {}
    with open(path, encoding="utf-8", newline="") as file:
        text, in_the_log = _Text(file, path), 0
        if text.peek() == "\ufeff":
            raise ValueError("it starts with a byte order mark (BOM)")
        for _ in text.items("{", "}"):
            key = text.value()
            if not isinstance(key, str) or not text.takes(":"):
                raise ValueError(f"expected a field's name at character {text.consumed:,}")
            if key == _LOG and text.peek() == "[":
                start = text.consumed
                state[key] = _read_log(text)
                in_the_log += text.consumed - start
            else:
                state[key] = text.value()
            if text.consumed - in_the_log > MAX_PIECE:
                raise text.over_limit(f"{size_text(MAX_PIECE)} outside its log")
        if text.peek():
            raise ValueError("more text follows the object")
    return state


def read_trainer_state(folder: Path) -> dict[str, Any]:
    """`load_trainer_state` of the file in `folder`, or empty if it is missing or unreadable."""
    try:
        return load_trainer_state(folder / names.TRAINER_STATE)
    except (SafeSaveError, OSError, ValueError):
        return {}


def _read_log(text: _Text) -> list[dict[str, Any]]:
    kept: deque[dict[str, Any]] = deque(maxlen=KEPT_ENTRIES)
    for count, _ in enumerate(text.items("[", "]")):
        if count == MAX_ENTRIES:
            raise text.over_limit(f"{MAX_ENTRIES:,} entries in its log")
        if isinstance(entry := text.value(), dict) and "learning_rate" in entry:
            kept.append({k: entry[k] for k in _KEPT_OF_AN_ENTRY if type(entry.get(k)) in (int, float)})
    return list(kept)


class _Text:
    """A window on a JSON file that reaches at least `MAX_PIECE` characters ahead, or to the file's end."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path, self._decode = file, path, json.JSONDecoder().raw_decode
        self._window, self._at, self._dropped, self._has_the_end = "", 0, 0, False

    @property
    def consumed(self) -> int:
        return self._dropped + self._at

    def peek(self) -> str:
        """The next character that is no white space, or "" at the end."""
        while True:
            self._at = _SPACE.match(self._window, self._at).end()  # type: ignore[union-attr]
            if self._has_the_end or len(self._window) - self._at >= MAX_PIECE:
                return self._window[self._at : self._at + 1]
            more = self._file.read(MAX_PIECE // 4)
            self._dropped, self._has_the_end = self.consumed, not more
            self._window, self._at = self._window[self._at :] + more, 0

    def takes(self, mark: str) -> bool:
        is_next = self.peek() == mark
        self._at += is_next
        return is_next

    def value(self) -> Any:
        self.peek()
        try:
            value, self._at = self._decode(self._window, self._at)
        except json.JSONDecodeError as failure:
            # Its own line and column are those in the window.
            raise ValueError(f"{failure.msg} at character {self._dropped + failure.pos:,}") from None
        except RecursionError:
            raise self.over_limit("nesting") from None
        return value

    def items(self, opening: str, closing: str) -> Iterator[None]:
        """Stops before each item of an object or a list, for the caller to read it."""
        if not self.takes(opening):
            raise ValueError(f"expected {opening} at character {self.consumed:,}")
        if self.takes(closing):
            return
        yield
        while self.takes(","):
            yield
        if not self.takes(closing):
            raise ValueError(f"expected {closing} at character {self.consumed:,}")

    def over_limit(self, what: str) -> SafeSaveError:
        return fail(Code.OVER_LIMIT, f"The file is over the limit of {what}.", file=self._path)
