"""The last loss, the last evaluation and the best checkpoint, from the two ends of a trainer_state.json.

Each checkpoint has the log of all the run so far, so to read every one in full would take quadratic time.
What cannot be made out counts as absent.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from hf_safe_save.formats.trainer_state import MAX_PIECE

# Gives a file's bytes from one position up to another.
ReadRange = Callable[[int, int], bytes]

_FIRST_READ = 4096
# An object that is an item of a list.
_ITEM = re.compile(r"[\[,]\s*(?=\{)")
_TIMING = re.compile(r".*_(runtime|per_second|preparation_time)")
_decode = json.JSONDecoder().raw_decode


class LogEnd(NamedTuple):
    loss: float | None = None
    # The metrics of the last step that was evaluated, by the Trainer's names.
    evaluation: dict[str, float] | None = None
    evaluated_step: int | None = None
    # The last entry's text, by which a later checkpoint's log is known to continue this one.
    last_entry: str = ""


def read_log_end(read: ReadRange, size: int, before: LogEnd) -> LogEnd:
    """`before` is of an earlier checkpoint. Where this log joins that one, reading stops."""
    loss, evaluated, last = None, None, ""
    evaluation: dict[str, float] = {}
    for text, entry in _entries_backwards(read, size):
        last = last or text
        if loss is not None and evaluation and entry["step"] != evaluated:
            break
        if text == before.last_entry:
            loss = before.loss if loss is None else loss
            if evaluated in (None, before.evaluated_step):
                evaluation, evaluated = {**(before.evaluation or {}), **evaluation}, before.evaluated_step
            break
        numbers = {key: value for key, value in entry.items() if type(value) is float or _is_small_int(value)}
        loss = numbers.get("loss") if loss is None else loss
        metrics = {k: v for k, v in numbers.items() if k.startswith("eval_") and not _TIMING.fullmatch(k)}
        # Each of several evaluation sets has an entry of its own.
        if metrics and evaluated in (None, entry["step"]):
            evaluation, evaluated = {**metrics, **evaluation}, entry["step"]
    return LogEnd(loss, evaluation or None, evaluated, last)


def read_best(read: ReadRange, size: int) -> tuple[str | None, object]:
    """The path of the best checkpoint, and its metric. They lie outside the log, at either end."""
    reach = min(size, 4 * _FIRST_READ)
    text = (read(0, reach) + read(size - reach, size)).decode(errors="replace")

    def field(name: str) -> object:
        match = re.search(rf'"{name}"\s*:\s*', text)
        with contextlib.suppress(ValueError, RecursionError):
            return match and _decode(text, match.end())[0]
        return None

    path = field("best_model_checkpoint")
    return path if isinstance(path, str) else None, field("best_metric")


def _entries_backwards(read: ReadRange, size: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Those that lie in the file's last `MAX_PIECE` bytes."""
    reach, done, work = _FIRST_READ, 0, 0
    while size:
        text = read(max(0, size - reach), size).decode(errors="replace")
        for start in reversed([m.end() for m in _ITEM.finditer(text, 0, len(text) - done)]):
            done = len(text) - start
            try:
                entry, end = _decode(text, start)
                work += end - start
            except (ValueError, RecursionError):
                # The file is cut short, or the bracket is in a string.
                entry, work = {}, work + len(text)
            if work > 4 * MAX_PIECE:
                return
            if type(entry.get("step")) is int:
                yield text[start:end], entry
        if reach >= min(size, MAX_PIECE):
            return
        reach = min(8 * reach, MAX_PIECE)


def _is_small_int(value: object) -> bool:
    """JSON's integers may be too large for a float."""
    return type(value) is int and abs(value) < 2**63
