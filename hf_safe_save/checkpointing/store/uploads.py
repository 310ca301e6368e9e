"""All that changes a mirror. At every moment, a checkpoint there is complete or its seal says "writing".

1. The folder gets a seal that says "writing", and loses whatever else it held.
2. Each disk sends its files. One that several disks have comes from the first.
3. Rank 0 compares the folder's listing with what was sent, and writes one seal for all of it.
"""

from __future__ import annotations

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any, NamedTuple

from hf_safe_save.checkpointing.store.retention import expired
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.seal import WRITING, Seal, seal_bytes
from hf_safe_save.storage import atomic, names
from hf_safe_save.storage.hashing import files_in
from hf_safe_save.storage.remote import Storage
from hf_safe_save.verification.latest import in_order, list_checkpoints
from hf_safe_save.verification.status import CheckpointStatus, size_damage


class OnDisk(NamedTuple):
    """What one disk has of a checkpoint."""

    # Where to read each file.
    paths: dict[str, Path]
    # None on a node that writes no seals, and has only the files of its own ranks.
    seal: Seal | None


def pin(checkpoint: Path, pins: Path, *, is_sealed_here: bool) -> OnDisk | None:
    """Links the files into `pins`, so that the checkpoint may be deleted. None unless it is sealed."""
    status = CheckpointStatus(checkpoint)
    if is_sealed_here and not status.sealed:
        return None
    seal = status.seal if is_sealed_here else None

    def link(name: str) -> Path:
        try:
            (pins / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(os.path.realpath(checkpoint / name), pins / name)
        except OSError:
            # If it is deleted before it is read, the upload fails, and the mirror stays as it was.
            return checkpoint / name
        return pins / name

    return OnDisk({name: link(name) for name in (seal.files if seal else files_in(checkpoint))}, seal)


class Uploads:
    """One run's writing to its mirror, from one thread at a time."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        # On rank 0, by folder. It is listed once, so that an upload's cost does not grow with the run.
        self._known: dict[str, CheckpointStatus] = {}
        self._final_sent: dict[str, tuple[int, int]] = {}

    def survey(self) -> int:
        """Rank 0 calls this first. Gives the highest sequence number of a sealed checkpoint."""
        self._known = {
            checkpoint.path.as_posix(): checkpoint for checkpoint in list_checkpoints(self.storage)
        }
        return max((checkpoint.seal.sequence for checkpoint in self._sealed() if checkpoint.seal), default=0)

    def require_writable(self, directory: Path) -> None:
        name = atomic.temporary_name(Path()).name
        self.storage.write(name, b"Is this folder writable?")
        is_directory = (directory / name).exists()
        self.storage.remove(name)
        if is_directory:
            raise fail(Code.BAD_ARGUMENT, "The mirror is output_dir itself.", file=self.storage.url)

    def send_checkpoint(self, coordinator: Coordinator, name: str, here: OnDisk | None) -> None:
        """All of the coordinator's ranks call this. Does nothing if it is there, or if rank 0 has none."""
        merged: list[Seal] = []

        def plan(described: list[dict[str, Any] | None]) -> tuple[list[str], dict[str, int]]:
            if here is None or here.seal is None or self._has(name, here.seal):
                return [], {}
            if None in described:
                raise fail(Code.MIRROR_BEHIND, f"Another node has lost its files of {name}.")
            files = {
                file: (rank, size, digest)
                for rank, found in reversed(list(zip(coordinator.ranks, described, strict=True)))
                for file, (size, digest) in (found or {}).items()
            }
            sizes, digests = ({file: files[file][i] for file in sorted(files)} for i in (1, 2))
            merged.append(dataclasses.replace(here.seal, files=sizes, digests=digests))
            # To write over the newest would leave a time without it, and it may be the only one.
            needs_spare = [newest.path for newest in self._sealed()[-1:]] == [Path(name)]
            folders = [f"{names.REPLACED}/{name}"] * needs_spare + [name]
            return folders, {file: rank for file, (rank, _, _) in files.items()}

        own = coordinator.agree(lambda: _describe(here) if here else None)
        folders, senders = coordinator.decide(lambda: own, plan)
        share = [file for file, rank in senders.items() if rank == coordinator.rank]

        def send(folder: str, file: str) -> None:
            assert here is not None and own is not None
            self.storage.upload(here.paths[file], f"{folder}/{file}")
            # A damaged checkpoint must not displace a sound one.
            if atomic.file_digest(here.paths[file]) != own[file][1]:
                raise fail(Code.FILE_CHANGED, "It changed after it was sealed.", file=f"{name}/{file}")

        for folder in folders:
            transfers = [functools.partial(send, folder, file) for file in share]
            coordinator.from_leader(lambda: self._open(folder, merged[0]))  # noqa: B023
            coordinator.agree(functools.partial(self.storage.side_by_side, transfers))
            coordinator.from_leader(lambda: self._seal(folder, merged[0]))  # noqa: B023

    def send_final(self, folder: Path, name: str) -> None:
        """On rank 0."""
        stats = {file: (folder / file).stat() for file in files_in(folder)}
        stamps = {file: (stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()}
        if names.FINAL_RECORD in stamps and stamps != self._final_sent:
            self._send_folder(folder, name, names.FINAL_RECORD)
            self._final_sent = stamps

    def send_own_base(self, folder: Path) -> None:
        """On rank 0. Its name tells its content, so one that the mirror has in full is not sent again."""
        sizes = {file: (folder / file).stat().st_size for file in files_in(folder)}
        if size_damage(sizes, self.storage.files(folder.name)):
            self._send_folder(folder, folder.name, names.MERGE_RECORD)

    def _send_folder(self, folder: Path, name: str, record: str) -> None:
        """As on the disk, the file `record` is absent until all other files are new."""
        sends = {
            f: functools.partial(self.storage.upload, folder / f, f"{name}/{f}") for f in files_in(folder)
        }
        send_record = sends.pop(record)
        self.storage.remove(f"{name}/{record}")
        self.storage.side_by_side(list(sends.values()))
        send_record()

    def delete_expired(self, limit: int | None, best: str | None) -> None:
        """On rank 0, once an upload is sealed. Also removes spares, and what failed uploads have left."""
        # Of a spare and the checkpoint of its name, the newer.
        sealed = in_order(list({checkpoint.path.name: checkpoint for checkpoint in self._sealed()}.values()))
        if not sealed:
            return
        # Without a readable seal it is no upload of ours, so only the limit removes it.
        kept = (
            in_order([checkpoint for checkpoint in self._known.values() if checkpoint.seal is None]) + sealed
        )
        gone = expired(kept, limit, sealed[-1].path.name, best) if limit and limit > 0 else []
        for folder, checkpoint in sorted(self._known.items()):
            if checkpoint in gone or checkpoint not in kept:
                if checkpoint.seal and checkpoint.sealed:
                    self._mark(folder, checkpoint.seal)
                self.storage.remove(folder, last=names.SEAL)
                del self._known[folder]

    def _sealed(self) -> list[CheckpointStatus]:
        """Oldest first, and a spare before the checkpoint that it stood in for."""
        return in_order([checkpoint for _, checkpoint in sorted(self._known.items()) if checkpoint.sealed])

    def _has(self, name: str, seal: Seal) -> bool:
        there = CheckpointStatus(Path(name), self.storage)
        return there.sealed and _identity(there.seal) == _identity(seal)

    def _mark(self, folder: str, seal: Seal) -> None:
        mark = dataclasses.replace(seal, state=WRITING, adapters=(), files={}, digests={})
        self._known[folder] = CheckpointStatus(Path(folder), self.storage, seal=mark)
        self.storage.write(f"{folder}/{names.SEAL}", seal_bytes(mark))

    def _open(self, folder: str, seal: Seal) -> None:
        self._mark(folder, seal)
        for leftover in self.storage.files(folder).keys() - {names.SEAL}:
            self.storage.remove(f"{folder}/{leftover}")

    def _seal(self, folder: str, seal: Seal) -> None:
        where, there = self.storage.url_of(folder), CheckpointStatus(Path(folder), self.storage)
        if damage := size_damage(seal.files, there.sizes):
            raise fail(Code.READ_BACK_DIFFERS, f"The upload is not what was sent: {damage}.", file=where)
        if _identity(there.seal) != _identity(seal):
            raise fail(Code.FOLDER_IN_USE, "Another job writes here. Give each its own mirror.", file=where)
        self.storage.write(f"{folder}/{names.SEAL}", seal_bytes(seal))
        self._known[folder] = CheckpointStatus(Path(folder), self.storage, seal=seal)


def _identity(seal: Seal | None) -> tuple[str, int] | None:
    return (seal.run_id, seal.sequence) if seal else None


def _describe(here: OnDisk) -> dict[str, tuple[int, str]]:
    """Each file's size and digest: those that were sealed, where there are any."""
    sizes, digests = (here.seal.files, here.seal.digests) if here.seal else ({}, {})
    return {
        name: (sizes[name], digests[name])
        if name in digests
        else (path.stat().st_size, atomic.file_digest(path))
        for name, path in here.paths.items()
    }
