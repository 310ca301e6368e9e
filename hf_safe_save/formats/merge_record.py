"""The record in a full model that `merge` wrote, or a run as its own base.

docs/reference/formats.md describes it.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_safe_save.errors import fail
from hf_safe_save.findings import Code, Finding, Severity
from hf_safe_save.formats import bounded_json
from hf_safe_save.formats.weights import is_plain_name
from hf_safe_save.storage import atomic, hashing, names

VERSION = 2


@dataclass(frozen=True)
class MergeRecord:
    # The size and the digest of every other file, by its path inside the folder.
    files: dict[str, tuple[int, str]]
    # The digest of the adapter that was merged. Empty for a run's own base.
    adapter: str
    # What the merge said that `verify` repeats.
    caveats: tuple[Finding, ...] = ()
    # The digests of the others that the weights hold: those merged with it, and those in its base.
    other_adapters: tuple[str, ...] = ()


def files_with_digests(folder: Path, known: dict[str, tuple[int, str]]) -> dict[str, tuple[int, str]]:
    """Syncs and hashes all files in `folder` but those whose size and digest are `known`."""
    others = sorted(set(hashing.files_in(folder)) - known.keys())
    return known | {n: (atomic.sync_path(folder / n), atomic.file_digest(folder / n)) for n in others}


def write_merge_record(folder: Path, record: MergeRecord) -> None:
    fields: dict[str, Any] = {
        # Earlier releases can verify a folder that needs no more than version 1.
        "format_version": 1,
        "files": record.files,
        "adapter": record.adapter,
        "caveats": [(c.code.value, c.severity.value, c.message) for c in record.caveats],
    }
    if record.other_adapters:
        fields.update(format_version=2, other_adapters=record.other_adapters)
    text = json.dumps({**fields, "digest": _digest(fields)}, indent=2, sort_keys=True)
    atomic.write_bytes(folder / names.MERGE_RECORD, f"{text}\n".encode())


def read_merge_record(folder: Path) -> MergeRecord:
    path = folder / names.MERGE_RECORD
    try:
        fields = bounded_json.parse(bounded_json.read_bytes(path).removeprefix(b"\xef\xbb\xbf"), path)
        if fields["format_version"] > VERSION:
            message = f"It has format version {fields['format_version']}. Upgrade hf_safe_save to read it."
            raise fail(Code.FORMAT_TOO_NEW, message, file=path)
        if fields.pop("digest") != _digest(fields):
            raise ValueError("edited")
        files = {name: (int(size), str(digest)) for name, (size, digest) in fields["files"].items()}
        if not all(is_plain_name(part) and part.strip(".") for name in files for part in name.split("/")):
            raise ValueError("a path leads outside")
        caveats = (Finding(Code(c), Severity(s), str(text), str(folder)) for c, s, text in fields["caveats"])
        others = fields["other_adapters"] if fields["format_version"] >= 2 else ()
        return MergeRecord(files, str(fields["adapter"]), tuple(caveats), tuple(map(str, others)))
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
        message = "The record of the merge is damaged, so nothing proves the weights. Copy or merge it again."
        raise fail(Code.DIGESTS_UNREADABLE, message, file=path) from None


def _digest(fields: dict[str, Any]) -> str:
    return atomic.digest_of(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())
