"""adapter_config.json: writing it, reading it as PEFT does, and naming the cause when PEFT could not."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code, Finding, error
from hf_safe_save.formats import bounded_json
from hf_safe_save.formats.weights import placeholder_error
from hf_safe_save.storage import names

_STRING = r'"(?:[^"\\]|\\.)*(?:"|\\?\Z)'
# Slips of hand editing that have one reading. Each pattern first skips over a string.
_SLIPS = (
    ("has comments", r"//[^\n]*|/\*.*?(?:\*/|\Z)", lambda _: " "),
    ("has a trailing comma", r",(?=\s*[}\]])", lambda _: ""),
    (
        "spells true, false or null as Python does",
        r"\b(?:True|False|None)\b",
        lambda word: {"True": "true", "False": "false", "None": "null"}[word],
    ),
    ("has no-break spaces or an end-of-file mark", "[\xa0\x1a]", lambda _: " "),
)
# Matching takes a hundred bytes of memory for each character of a string.
_MAX_MENDED = 2_000_000


class ConfigFile(NamedTuple):
    """With both `fields` and `problem`, PEFT cannot read the file but its meaning is plain."""

    fields: dict[str, Any] | None
    problem: Finding | None = None


def config_text(fields: Mapping[str, Any]) -> bytes:
    """The file's bytes. Only the top level is sorted: in rank_pattern and its like, the first match wins."""
    return json.dumps(dict(sorted(fields.items())), indent=2).encode()


def read_config(path: Path) -> ConfigFile:
    if not path.is_file():
        message = (
            f"There is no {names.CONFIG}, without which PEFT loads nothing. Likely cause: the save was "
            "interrupted, or only the weights were copied."
        )
        return ConfigFile(None, error(Code.CONFIG_MISSING, message, file=path))
    try:
        data = bounded_json.read_bytes(path)
        if placeholder := placeholder_error(data, path):
            raise placeholder
        fields, causes = _parse(data, path)
    except SafeSaveError as refusal:
        return ConfigFile(None, refusal.findings[0])
    except OSError as refusal:
        message = f"The file cannot be read: {refusal.strerror or refusal}."
        return ConfigFile(None, error(Code.CANNOT_CHECK, message, file=path))
    if not causes:
        return ConfigFile(fields)
    cause = "It was probably edited by hand." if fields else "Its save was interrupted, or it was edited."
    message = f"PEFT cannot read the config, because it {' and '.join(causes)}. {cause}"
    return ConfigFile(fields, error(Code.CONFIG_UNREADABLE, message, file=path))


def _parse(data: bytes, path: Path) -> tuple[dict[str, Any] | None, list[str]]:
    if not data.strip(b" \t\r\n\0"):
        return None, ["is empty"]
    encoding, causes = json.detect_encoding(data), []
    if encoding == "utf-8-sig":
        causes.append("starts with a byte order mark (BOM)")
    elif encoding != "utf-8":
        causes.append(f"is in {encoding[:6].upper()}, not UTF-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as failure:
        return None, [f"is not in UTF-8 (byte {failure.start:,} is not valid)"]
    slips, complaint = iter(_SLIPS if len(text) <= _MAX_MENDED else ()), None
    while True:
        try:
            value = bounded_json.parse(text, path)
        except ValueError as failure:
            complaint = complaint or f"is not JSON ({failure})"
        else:
            return (value, causes) if isinstance(value, dict) else (None, ["is not a JSON object"])
        if not (slip := next(slips, None)):
            return None, [*causes, complaint]
        mended = _outside_strings(text, slip[1], slip[2])
        causes += [slip[0]] if mended != text else []
        text = mended


def _outside_strings(text: str, pattern: str, mend: Callable[[str], str]) -> str:
    return re.sub(f"({_STRING})|{pattern}", lambda match: match[1] or mend(match[0]), text, flags=re.DOTALL)
