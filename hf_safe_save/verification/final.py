"""The final adapter of a run, on the disk or at a URL: its record, and whether it still holds that."""

from __future__ import annotations

from pathlib import Path

from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code
from hf_safe_save.formats import bounded_json
from hf_safe_save.formats.final_record import FinalRecord, parse_final_record
from hf_safe_save.storage import names
from hf_safe_save.storage.remote import Storage
from hf_safe_save.verification.adapter import examine


def read_final_record(run: Path | Storage, folder: str, name: str = names.FINAL_RECORD) -> FinalRecord:
    """That of `folder` inside `run`.

    Raises OSError if there is none, and SafeSaveError if it is unreadable.
    """
    if isinstance(run, Storage):
        return parse_final_record(
            run.read(f"{folder}/{name}", bounded_json.MAX_BYTES), run.url_of(f"{folder}/{name}")
        )
    return parse_final_record(bounded_json.read_bytes(run / folder / name), run / folder / name)


def find_final_record(run: Path | Storage, folder: str, name: str = names.FINAL_RECORD) -> FinalRecord | None:
    """The same, or None. It raises only if the storage at a URL cannot be reached."""
    try:
        return read_final_record(run, folder, name)
    except OSError:
        return None
    except SafeSaveError as refusal:
        if refusal.findings[0].code is Code.STORAGE_FAILED:
            raise
        return None


def is_intact(folder: Path, record: FinalRecord) -> bool:
    """Whether `folder` has the adapters that were recorded. Reads their tensors."""
    examined = {home: examine(folder / home) for home in record.adapters}
    return all(
        found.digest == record.adapters[home] and found.weights for home, found in examined.items()
    ) and all((folder / home / names.CONFIG).is_file() for home in examined)
