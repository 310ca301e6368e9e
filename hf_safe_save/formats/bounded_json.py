"""JSON from files that nobody vouches for, within limits of size and depth."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code, size_text

MAX_BYTES = 16_000_000
MAX_DEPTH = 32
# What JSON takes in memory goes by its values, up to 100 bytes each, and not by its length.
MAX_VALUES = 4_000_000
# A single character beyond ASCII can make Python keep all the text in four bytes a character.
MAX_WIDE_BYTES = 25_000_000


def check_file(path: Path, limit: int) -> None:
    if path.exists() and not path.is_file():
        # Opening a pipe would wait for ever.
        raise OSError(f"{path} is not a regular file")
    if path.stat().st_size > limit:
        raise fail(Code.OVER_LIMIT, f"The file is larger than the limit of {size_text(limit)}.", file=path)


def read_bytes(path: Path, limit: int = MAX_BYTES) -> bytes:
    check_file(path, limit)
    with open(path, "rb") as file:
        return file.read(min(limit, path.stat().st_size))


def parse(data: bytes | str, file: object = None) -> Any:
    """Raises ValueError for anything but JSON in UTF-8, and SafeSaveError past a limit."""
    _check_size(data, file)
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


def _check_size(data: bytes | str, file: object) -> None:
    """A value follows a bracket, a comma or a colon. Those in strings count too: they may be JSON."""

    def count(mark: str) -> int:
        return data.count(mark.encode()) if isinstance(data, bytes) else data.count(mark)

    if len(data) > MAX_WIDE_BYTES and (not data.isascii() or count("\\u")):
        message = f"The JSON has characters beyond ASCII, for which the limit is {size_text(MAX_WIDE_BYTES)}."
        raise fail(Code.OVER_LIMIT, message, file=file)
    if len(data) > MAX_VALUES and sum(map(count, "[{,:")) > MAX_VALUES:
        raise fail(Code.OVER_LIMIT, f"The JSON has more than the limit of {MAX_VALUES:,} values.", file=file)


def _too_deep(file: object) -> SafeSaveError:
    return fail(Code.OVER_LIMIT, f"The JSON is nested deeper than {MAX_DEPTH} levels.", file=file)


def is_number(value: object) -> bool:
    """Python's parser also takes NaN and Infinity, and its booleans are integers."""
    return type(value) is int or (type(value) is float and math.isfinite(value))


def read_object(path: Path) -> dict[str, Any]:
    """A JSON file that only adds evidence: empty if it is missing or unreadable."""
    try:
        data = read_bytes(path)
        value = parse(data.decode(json.detect_encoding(data)), path)
    except (SafeSaveError, OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}
