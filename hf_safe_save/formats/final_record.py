"""safe_save_final.json: which weights the final adapter's folder holds. See docs/reference/formats.md."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from hf_safe_save.storage import atomic, names

VERSION = 1

# "modified": the script changed the weights of that step, by averaging or casting them for instance.
Holds = Literal["last", "best", "modified"]


@dataclass(frozen=True)
class FinalRecord:
    step: int
    holds: Holds
    last_step: int
    # False if the Trainer's `save_model` failed, and what it would have added is missing.
    complete: bool
    # The digest of each adapter, by its folder. A later save into the same folder shows as a mismatch.
    adapters: dict[str, str]


def write_final_record(folder: Path, record: FinalRecord) -> None:
    text = json.dumps({"format_version": VERSION, **asdict(record)}, indent=1)
    atomic.write_bytes(folder / names.FINAL_RECORD, text.encode() + b"\n")
