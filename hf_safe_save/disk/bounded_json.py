"""JSON from files that nobody vouches for, within limits of size and depth."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code, size_text

MAX_BYTES = 16_000_000
# For trainer_state.json, which has the log history of a long run.
MAX_STATE_BYTES = 1_000_000_000
MAX_DEPTH = 32


def read_bytes(path: Path, limit: int = MAX_BYTES) -> bytes:
    if path.exists() and not path.is_file():
        # Opening a pipe would wait for ever.
        raise OSError(f"{path} is not a regular file")
    with open(path, "rb") as file:
        data = file.read(min(limit, path.stat().st_size) + 1)
    if len(data) > limit:
        raise fail(Code.OVER_LIMIT, f"The file is larger than the limit of {size_text(limit)}.", file=path)
    return data


def parse(data: bytes | str, file: object = None) -> Any:
    """Raises ValueError for anything but JSON in UTF-8, and SafeSaveError past `MAX_DEPTH`."""
    try:
        value = json.loads(data.decode("utf-8") if isinstance(data, bytes) else data)
    except RecursionError:
        raise _too_deep(file) from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [
            child
            for parent in level
            if isinstance(parent, (dict, list))
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return value
    raise _too_deep(file)


def _too_deep(file: object) -> SafeSaveError:
    return fail(Code.OVER_LIMIT, f"The JSON is nested deeper than {MAX_DEPTH} levels.", file=file)


def is_number(value: object) -> bool:
    """Python's parser also takes NaN and Infinity, and its booleans are integers."""
    return type(value) is int or (type(value) is float and math.isfinite(value))
