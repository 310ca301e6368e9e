"""The checkpoints in a mirror: which there are, and fetching one. It never writes to the mirror.

A mirror is laid out like an output_dir. A checkpoint in it counts only if its seal says "complete".
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code, sample
from hf_safe_save.formats import bounded_json
from hf_safe_save.formats.seal import COMPLETE, Seal, parse_seal, write_seal
from hf_safe_save.storage import atomic, names
from hf_safe_save.storage.remote import Storage


class Mirrored(NamedTuple):
    """One folder named checkpoint-N in a mirror."""

    # Inside the mirror: "checkpoint-N", or "_replaced/checkpoint-N" while one of that name is replaced.
    folder: str
    # None if it has no seal, or if there is a `seal_error`.
    seal: Seal | None = None
    seal_error: SafeSaveError | None = None

    @property
    def name(self) -> str:
        return self.folder.rpartition("/")[2]

    @property
    def step(self) -> int:
        return names.step_of(Path(self.name)) or 0

    @property
    def sequence(self) -> int:
        return self.seal.sequence if self.seal else 0

    @property
    def age(self) -> tuple[int, int, bool]:
        """Sorts the oldest first, and a spare before the checkpoint that it stood in for."""
        return self.sequence, self.step, self.folder == self.name

    @property
    def exploded(self) -> bool:
        return self.seal is not None and self.seal.exploded

    @property
    def whole(self) -> bool:
        """Whether its upload ran to the end. It may have been damaged since."""
        return self.seal is not None and self.seal.state == COMPLETE


def list_mirrored(storage: Storage) -> list[Mirrored]:
    """Oldest first. Reads every seal, and raises if the storage cannot be reached."""
    folders = storage.folders()
    if names.REPLACED in folders:
        folders += [f"{names.REPLACED}/{name}" for name in storage.folders(names.REPLACED)]
    found = storage.side_by_side(
        [functools.partial(look_at, storage, f) for f in folders if names.step_of(Path(f)) is not None]
    )
    return sorted(found, key=lambda checkpoint: checkpoint.age)


def look_at(storage: Storage, folder: str) -> Mirrored:
    """Reads the seal of `folder`, which need not be there."""
    name = f"{folder}/{names.SEAL}".lstrip("/")
    try:
        data = storage.read(name, bounded_json.MAX_BYTES)
        # Not every store writes a file in one step, so a kill may leave an empty one.
        return Mirrored(folder, parse_seal(data, storage.url_of(name)) if data else None)
    except FileNotFoundError:
        return Mirrored(folder)
    except SafeSaveError as refusal:
        if refusal.findings[0].code is Code.STORAGE_FAILED:
            raise
        return Mirrored(folder, None, refusal)


def fetch(storage: Storage, checkpoint: Mirrored, target: Path) -> str:
    """Downloads the sealed files into the new folder `target`, checks each hash, and writes the seal.

    Gives a clause that says how the checkpoint is damaged, or "". Raises if the storage cannot be reached.
    """
    seal = checkpoint.seal
    if checkpoint.seal_error:
        return str(checkpoint.seal_error).rstrip(".")
    if seal is None or not checkpoint.whole:
        return "its upload did not finish"
    if damage := listing_damage(storage, checkpoint.folder, seal):
        return damage

    def is_intact(name: str) -> bool:
        try:
            storage.download(f"{checkpoint.folder}/{name}".lstrip("/"), target / name)
        except FileNotFoundError:
            return False
        # Version 1 of the seal has sizes only.
        return name not in seal.digests or atomic.file_digest(target / name) == seal.digests[name]

    intact = storage.side_by_side([functools.partial(is_intact, name) for name in seal.files])
    if changed := [name for name, is_good in zip(seal.files, intact, strict=True) if not is_good]:
        return f"{sample(changed)} changed after it was saved"
    write_seal(target, seal)
    return ""


def listing_damage(storage: Storage, folder: str, seal: Seal) -> str:
    """What names and sizes alone show to be wrong with `folder`, as a clause, or ""."""
    return size_damage(seal.files, storage.files(folder))


def size_damage(sealed: Mapping[str, int], sizes: Mapping[str, int]) -> str:
    """The same, from each file's size as it was sealed and as it is."""
    if lost := [name for name in sealed if name not in sizes]:
        return f"it has lost {sample(lost)}"
    resized = [name for name, size in sealed.items() if sizes[name] != size]
    return f"{sample(resized)} changed size after it was sealed" if resized else ""
