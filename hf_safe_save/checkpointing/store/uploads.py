"""All that changes a mirror. At every moment, a checkpoint there is complete or its seal says "writing".

1. The folder gets a seal that says "writing", and lists the files that are about to come.
2. Each disk sends its files. One that several disks have comes from the first.
3. Rank 0 compares the folder's listing with what was sent, and writes one seal for all of it.

Only files that a seal or a record lists are ever deleted. A job reads a folder's seal before it touches the
folder, and stops for good once it finds that of a newer job or of another run.
"""

from __future__ import annotations

import dataclasses
import functools
import os
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from hf_safe_save.checkpointing.store.output_dir import OutputDir
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code
from hf_safe_save.formats import bounded_json
from hf_safe_save.formats.identity import Identity
from hf_safe_save.formats.seal import WRITING, Seal, seal_bytes
from hf_safe_save.storage import atomic, names
from hf_safe_save.storage.hashing import files_in
from hf_safe_save.storage.remote import Storage
from hf_safe_save.verification.final import find_final_record
from hf_safe_save.verification.latest import in_order, list_checkpoints
from hf_safe_save.verification.resume_files import without_resume_files
from hf_safe_save.verification.retention import retain
from hf_safe_save.verification.status import CheckpointStatus, size_damage

_OF_AN_ADAPTER = (names.CONFIG, names.WEIGHTS, names.PICKLED_WEIGHTS, names.INITIAL_WEIGHTS)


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

    def __init__(self, storage: Storage, job: OutputDir) -> None:
        self.storage, self._job = storage, job
        # On rank 0, by folder. Each seal is read once, so that an upload's cost hardly grows with the run.
        self._known: dict[str, CheckpointStatus] = {}
        self._thinned: set[str] = set()
        self._final_sent: dict[str, tuple[int, int]] | None = None
        self._refusal: SafeSaveError | None = None
        # True while a file of an older job may still land in the folder that was uploaded last.
        self._is_contested = False

    def survey(self) -> None:
        """Rank 0 calls this first."""
        self._known = {
            checkpoint.path.as_posix(): checkpoint for checkpoint in list_checkpoints(self.storage)
        }
        self._job.follow(checkpoint.seal for checkpoint in self._known.values())

    @property
    def newest_age(self) -> tuple[int, int]:
        return max((checkpoint.seal.age for checkpoint in self._sealed() if checkpoint.seal), default=(0, 0))

    def require_writable(self, directory: Path, rank: int) -> None:
        # Nodes probe at once, so each has its own name. The next job reuses and so clears it.
        name = f"{names.TEMPORARY_PREFIX}probe{rank}"
        self.storage.write(name, b"Is this folder writable?")
        is_directory = (directory / name).exists()
        self.storage.remove(name)
        if is_directory:
            raise fail(Code.BAD_ARGUMENT, "The mirror is output_dir itself.", file=self.storage.url)

    def send_checkpoint(self, coordinator: Coordinator, name: str, here: OnDisk | None) -> None:
        """All of the coordinator's ranks call this. Does nothing if it is there, or if rank 0 has none."""
        merged: list[Seal] = []

        def plan(described: list[dict[str, Any] | None]) -> tuple[list[str], dict[str, int]]:
            if here is None or here.seal is None:
                return [], {}
            there = self._look_at(name)
            if there.sealed and _identity(there.seal) == _identity(here.seal):
                return [], {}
            self._is_contested = (
                there.writing and there.seal is not None and there.seal.run_id != self._job.run_id
            )
            self._look_at_new_folders()
            # First, as they may be what fills the store.
            for unfinished in [folder for folder, checkpoint in self._known.items() if checkpoint.writing]:
                self._delete(unfinished)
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
            if coordinator.leads:
                self._require_mark(folder, merged[0])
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
        """On rank 0. Does nothing if the mirror has it."""
        stats = {file: (folder / file).stat() for file in files_in(folder)}
        stamps = {file: (stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()}
        record, spare = find_final_record(folder, "."), f"{names.REPLACED}/{name}"
        if record is None:
            return
        old = find_final_record(self.storage, name)
        sizes = {file: size for file, (size, _) in stamps.items()}
        if (
            old != record
            or self._final_sent not in (None, stamps)
            or size_damage(sizes, self.storage.files(name))
        ):
            self._known.clear()
            self._look_at_new_folders()
            if old:
                self._require_turn(old.began, old.identity)
                # So that at every moment the mirror has one of the two in full.
                self._send_final_to(folder, spare)
            self._send_final_to(folder, name)
        elif names.UPLOADING in self.storage.files(name):
            self.storage.remove(f"{name}/{names.UPLOADING}")
        if self.storage.files(spare):
            self.storage.remove(spare)
            self._tidy_replaced()
        self._final_sent = stamps

    def send_own_base(self, folder: Path) -> None:
        """On rank 0. Its name tells its content, so one that the mirror has in full is not sent again."""
        sizes = {file: (folder / file).stat().st_size for file in files_in(folder)}
        if size_damage(sizes, self.storage.files(folder.name)):
            self._send_folder(folder, folder.name, names.MERGE_RECORD)

    def delete_expired(self, best: str | None) -> None:
        """On rank 0, once an upload is sealed. Also removes spares, and what failed uploads have left."""
        is_contested, self._is_contested = self._is_contested, False
        # Of a spare and the checkpoint of its name, the newer.
        kept = in_order(list({checkpoint.path.name: checkpoint for checkpoint in self._sealed()}.values()))
        if not kept or kept[-1].seal is None or is_contested:
            return
        retention = retain(kept, kept[-1].seal.keep, kept[-1].path.name, best)
        for folder, checkpoint in sorted(self._known.items()):
            if checkpoint.seal and (checkpoint in retention.expired or checkpoint not in kept):
                self._delete(folder)
            elif checkpoint in retention.for_weights and folder not in self._thinned:
                self._keep_only_weights(folder)

    def _keep_only_weights(self, folder: str) -> None:
        found = self._look_at(folder)
        if found.seal and found.sealed:
            thinned = without_resume_files(found.seal)
            if thinned != found.seal:
                self.storage.write(f"{folder}/{names.SEAL}", seal_bytes(thinned))
                self._known[folder] = CheckpointStatus(Path(folder), self.storage, seal=thinned)
            for file in found.sizes.keys() & thinned.dropped:
                self.storage.remove(f"{folder}/{file}")
        self._thinned.add(folder)

    def _send_final_to(self, folder: Path, name: str) -> None:
        records = [
            find_final_record(self.storage, name, file) for file in (names.FINAL_RECORD, names.UPLOADING)
        ]
        # Version 1 of the record lists only its adapters.
        listed = {file for record in filter(None, records) for file in record.files}
        listed |= {
            PurePosixPath(home, file).as_posix()
            for r in filter(None, records)
            for home in r.adapters
            for file in _OF_AN_ADAPTER
        }
        record, marker = f"{name}/{names.FINAL_RECORD}", f"{name}/{names.UPLOADING}"
        if stale := listed.intersection(self.storage.files(name)).difference(files_in(folder)):
            # After a kill, the next job must still be able to tell that they are ours.
            if records[0]:
                self.storage.write(marker, self.storage.read(record, bounded_json.MAX_BYTES))
            for file in (names.FINAL_RECORD, *stale):
                self.storage.remove(f"{name}/{file}")
        self.storage.upload(folder / names.FINAL_RECORD, marker)
        self._send_folder(folder, name, names.FINAL_RECORD)
        self.storage.remove(marker)

    def _send_folder(self, folder: Path, name: str, record: str) -> None:
        """As on the disk, the file `record` is absent until all other files are new."""
        sends = {
            f: functools.partial(self.storage.upload, folder / f, f"{name}/{f}") for f in files_in(folder)
        }
        send_record = sends.pop(record)
        self.storage.remove(f"{name}/{record}")
        self.storage.side_by_side(list(sends.values()))
        send_record()

    def _look_at(self, folder: str) -> CheckpointStatus:
        """Reads the folder's seal as it is now. Raises if the mirror is no longer this job's to change."""
        found = self._known[folder] = CheckpointStatus(Path(folder), self.storage)
        self._require_turn(
            found.seal.began if found.seal else 0,
            found.seal.identity if found.seal and found.sealed else None,
        )
        return found

    def _look_at_new_folders(self) -> None:
        for folder in self.storage.folders():
            known = self._known.get(folder)
            if names.step_of(Path(folder)) is not None and (known is None or not known.sealed):
                self._look_at(folder)

    def _require_turn(self, began: int, identity: Identity | None) -> None:
        if identity is not None and identity.id != self._job.identity.id:
            message = "Another run has begun to use this mirror. Give each run a mirror of its own."
            self._refusal = fail(Code.FOLDER_IN_USE, message, file=self.storage.url)
        elif began > self._job.began:
            message = "A newer job has taken this mirror over, so this one leaves it alone."
            self._refusal = fail(Code.FOLDER_IN_USE, message, file=self.storage.url)
        if self._refusal:
            raise self._refusal

    def _delete(self, folder: str) -> None:
        """Removes what was uploaded into `folder`, and its seal last."""
        found = self._look_at(folder)
        if found.seal:
            self._mark(folder, found.seal)
            # The mark of an earlier release lists no files.
            uploaded = {*(found.seal.files or found.sizes), *found.seal.dropped, names.SEAL}
            if uploaded >= found.sizes.keys():
                self.storage.remove(folder, last=names.SEAL)
            else:
                for file in sorted(uploaded, key=lambda file: file == names.SEAL):
                    self.storage.remove(f"{folder}/{file}")
        del self._known[folder]

    def _tidy_replaced(self) -> None:
        """A store with real folders would keep the empty one."""
        if not self.storage.files(names.REPLACED):
            self.storage.remove(names.REPLACED)

    def _sealed(self) -> list[CheckpointStatus]:
        """Oldest first, and a spare before the checkpoint that it stood in for."""
        return in_order([checkpoint for _, checkpoint in sorted(self._known.items()) if checkpoint.sealed])

    def _mark(self, folder: str, seal: Seal) -> None:
        mark = dataclasses.replace(seal, state=WRITING, adapters=(), digests={})
        self._known[folder] = CheckpointStatus(Path(folder), self.storage, seal=mark)
        self.storage.write(f"{folder}/{names.SEAL}", seal_bytes(mark))

    def _open(self, folder: str, seal: Seal) -> None:
        self._delete(folder)
        self._mark(folder, seal)

    def _require_mark(self, folder: str, seal: Seal) -> CheckpointStatus:
        there = self._look_at(folder)
        if _identity(there.seal) != _identity(seal):
            message = "Another job writes here. Give each its own mirror."
            raise fail(Code.FOLDER_IN_USE, message, file=self.storage.url_of(folder))
        return there

    def _seal(self, folder: str, seal: Seal) -> None:
        if damage := size_damage(seal.files, self._require_mark(folder, seal).sizes):
            message = f"The upload is not what was sent: {damage}."
            raise fail(Code.READ_BACK_DIFFERS, message, file=self.storage.url_of(folder))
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
