"""What a run knows of the folder that its checkpoints go to: what lay there first, and who else uses it."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from hf_safe_save.checkpointing.store.earlier import EarlierRuns
from hf_safe_save.checkpointing.store.settings import Settings
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code, warning
from hf_safe_save.formats.identity import Identity
from hf_safe_save.formats.keep import Keep
from hf_safe_save.formats.seal import WRITING, Seal, write_seal
from hf_safe_save.log import logger
from hf_safe_save.storage import atomic, locks, names
from hf_safe_save.verification.latest import identities, list_checkpoints
from hf_safe_save.verification.resume_files import without_resume_files
from hf_safe_save.verification.retention import retain
from hf_safe_save.verification.status import CheckpointStatus

_ADVICE = "Give each job its own output_dir."


class OutputDir:
    """Every rank has one for a run, and only writers look at the disk.

    It lists the folder once, so that the cost of a save does not grow with the number of checkpoints.
    """

    def __init__(self) -> None:
        # The ranks agree on these four. `run_id` tells this job from any other, also of the same run.
        self.run_id, self.identity = uuid.uuid4().hex, Identity(uuid.uuid4().hex)
        self.began = time.time_ns() // 1_000_000
        # The highest number that a checkpoint has had, here or wherever the run came from.
        self.last_sequence = 0
        # The last finished checkpoint, which must stay until the next one is sealed.
        self.newest: Path | None = None
        # The names of those that a mirror must not skip.
        self.irreplaceable: list[str] = []
        # The folder, and what it held when it was listed.
        self.path, self._is_listed = Path(), False
        self.earlier = EarlierRuns(Settings(self.path, overwrites=True), self.identity.id)
        self._first_seals: set[tuple[str, int]] = set()
        self._unsealed: list[tuple[str, int, str]] = []
        # The jobs that have held a lock here. One of them that holds none now has ended.
        self._locking: set[str] = set()

    def list_once(self, settings: Settings) -> None:
        """Lists the run's folder, unless it is the one that was listed before."""
        if self._is_listed and self.path == settings.directory:
            return
        found = list_checkpoints(settings.directory) if settings.writes else []
        self.path, self._is_listed = settings.directory, True
        self.newest = next((checkpoint.path for checkpoint in reversed(found) if checkpoint.finished), None)
        self._first_seals = {(c.seal.run_id, c.seal.sequence) for c in found if c.seal}
        self._unsealed = [(c.path.name, c.step, c.state_digest()) for c in found if c.seal is None]
        self.follow(checkpoint.seal for checkpoint in found)
        if self.newest and identities(found)[found[-1]].id == self.identity.id:
            self.irreplaceable = retain(found, settings.keep, self.newest.name, None).irreplaceable
        if settings.writes:
            self.earlier = EarlierRuns(settings, self.identity.id)
            self.earlier.take_stock()

    def follow(self, seals: Iterable[Seal | None]) -> None:
        """Makes this job's checkpoints newer than these, whatever the clocks say."""
        for seal in filter(None, seals):
            self.began, self.last_sequence = (
                max(self.began, seal.began + 1),
                max(self.last_sequence, seal.sequence),
            )

    def enter(self) -> None:
        """Shows other jobs that this one is running. Warns if one is too, else clears up after dead ones.

        Raises unless the folder can be written.
        """
        locks.announce(self.path, self.run_id)
        others = self.other_jobs()
        for run_id, holder in others.items():
            message = (
                f"Another job ({holder}) is training into this folder, and the two would replace each "
                "other's checkpoints. Give each its own output_dir. If that job has died with its machine, "
                f"delete {locks.lock_file(self.path, run_id).name}."
            )
            logger.warning("%s", warning(Code.FOLDER_IN_USE, message, file=self.path))
        if not others:
            atomic.clear_temporaries(self.path)
            # Only our own folders: an unrelated job may be saving elsewhere under the same output_dir.
            for pattern in ("checkpoint-*", names.FINAL_ADAPTER, names.FAILED):
                for path in self.path.glob(f"{pattern}/**/{names.TEMPORARY_PREFIX}*"):
                    atomic.clear_temporaries(path.parent, all_abandoned=True)
        with atomic.Transaction() as transaction:
            transaction.stage_chunks(self.path / names.SEAL, [b"Is this folder writable?"])
            transaction.prove()

    def leave(self) -> None:
        locks.withdraw(self.run_id)

    def other_jobs(self) -> dict[str, str]:
        """The other jobs that are running here, by id, each with its machine and process."""
        self._locking |= locks.announced(self.path)
        return {run_id: at for run_id, at in locks.running_jobs(self.path).items() if run_id != self.run_id}

    def is_anothers(self, checkpoint: Path) -> bool:
        """Whether another job has marked or sealed `checkpoint` since this one began."""
        return self._is_from_another_job(CheckpointStatus(checkpoint).seal)

    def _is_from_another_job(self, seal: Seal | None) -> bool:
        """Whether another job wrote `seal` while this one ran. This needs no locks."""
        if seal is None or seal.run_id == self.run_id:
            return False
        return (seal.run_id, seal.sequence) not in self._first_seals

    def claim(self, checkpoint: Path, mark: Seal) -> bool:
        """Before a save. False if the folder has `mark` already. Raises if another job is saving into it.

        A mark that was there before this job began may be a dead job's, and is no bar.
        """
        status = CheckpointStatus(checkpoint)
        found = status.seal
        if found is None or not self._is_from_another_job(found):
            return found is None or (found.run_id, found.sequence) != (mark.run_id, mark.sequence)
        if not status.sealed:
            if found.run_id not in self.other_jobs() and found.run_id in self._locking:
                return True
            message = f"Another job is saving this very checkpoint, so this one did not. {_ADVICE}"
            raise fail(Code.FOLDER_IN_USE, message, file=checkpoint)
        message = f"Another job has saved this checkpoint since this one began. It is replaced. {_ADVICE}"
        logger.warning("%s", warning(Code.FOLDER_IN_USE, message, file=checkpoint))
        return True

    def require_own(self, checkpoint: Path, mark: Seal, *, was_marked: bool) -> None:
        """Before a seal. Raises if another job has saved into `checkpoint` too."""
        status = CheckpointStatus(checkpoint)
        found = status.seal
        # The other job may have gone on since, and deleted the folder with the mark in it.
        suspects = [c.seal for c in list_checkpoints(self.path)] if was_marked and found is None else [found]
        if not any(seal and seal.step >= mark.step and self._is_from_another_job(seal) for seal in suspects):
            return
        if checkpoint.is_dir() and not status.sealed:
            # That job must not seal it either. Once it has, its digests show what this one wrote over.
            write_seal(checkpoint, replace(mark, state=WRITING))
        message = (
            "Another job saved into this checkpoint while this one was saving it, so it may hold files of "
            f"both, and this job did not seal it. {_ADVICE}"
        )
        raise fail(Code.FOLDER_IN_USE, message, file=checkpoint)

    def outdated_by(self, step: int) -> dict[str, str]:
        """The unsealed checkpoints with higher steps that were here first, for `Seal.outdates`."""
        return {name: digest for name, their_step, digest in self._unsealed if their_step > step}

    def watch_newest(self, but_for: Path) -> None:
        """When a save begins. A checkpoint that is gone already, or that the save replaces, is not missed."""
        if self.newest and (self.newest.name == but_for.name or not self.newest.exists()):
            self.newest = None

    @property
    def has_lost_newest(self) -> bool:
        """Whether other code has deleted the last finished checkpoint since the save began."""
        return self.newest is not None and not self.newest.exists()

    def delete_expired(self, keep: Keep, newest: str, best: str | None) -> None:
        """Deletes what is not to be kept. Other jobs that are running keep their checkpoints."""
        others = self.other_jobs()
        own = [c for c in list_checkpoints(self.path) if not (c.seal and c.seal.run_id in others)]
        retention = retain(own, keep, newest, best)
        self.irreplaceable = retention.irreplaceable
        self.earlier.rescue([c.path for c in retention.expired + retention.for_weights], but_for=best)
        for checkpoint in retention.expired:
            atomic.remove_folder(checkpoint.path)
        for checkpoint in retention.for_weights:
            if checkpoint.seal and checkpoint.path.is_dir() and not checkpoint.path.is_symlink():
                _keep_only_weights(checkpoint.path, checkpoint.seal)


def _keep_only_weights(folder: Path, seal: Seal) -> None:
    """The seal comes first, so that it is true at every moment, and a later call can finish the deleting."""
    thinned = without_resume_files(seal)
    if thinned != seal:
        write_seal(folder, thinned)
    for name in {name.partition("/")[0] for name in thinned.dropped}:
        if (folder / name).is_dir():
            atomic.remove_folder(folder / name)
        else:
            (folder / name).unlink(missing_ok=True)
