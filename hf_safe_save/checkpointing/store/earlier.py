"""Keeps what other runs have left in output_dir from being deleted or overwritten, by moving it to _earlier/.

Of each other run, that is its newest checkpoint, its best and its final adapter. A writer calls all of this.
"""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Collection
from pathlib import Path

from hf_safe_save.checkpointing.store.settings import Settings
from hf_safe_save.formats.identity import Identity
from hf_safe_save.formats.metrics import metrics_of
from hf_safe_save.formats.trainer_state import read_trainer_state
from hf_safe_save.log import logger
from hf_safe_save.storage import atomic, layout, names
from hf_safe_save.verification.final import find_final_record
from hf_safe_save.verification.latest import choose_among, identities, list_checkpoints
from hf_safe_save.verification.status import CheckpointStatus


class EarlierRuns:
    """All runs in `settings.directory` but the one whose id is `own`."""

    def __init__(self, settings: Settings, own: str) -> None:
        self._directory, self._final, self._own = settings.directory, settings.final, own
        self._is_on = not settings.overwrites
        # Their other checkpoints, which go as they would have if that run had gone on.
        self._spent: set[tuple[str, object]] = set()
        # By id, the folder in _earlier/ that this job has made for a run.
        self._places: dict[str, Path] = {}
        self._top: list[Path] = []

    def take_stock(self, *, is_new_run: bool) -> None:
        """When the run begins. Until then every checkpoint of another run counts as its newest."""
        for checkpoints in self._others().values():
            newest = checkpoints[-1]
            best = (
                newest.seal.best
                if newest.seal and newest.seal.metrics
                else metrics_of(read_trainer_state(newest.path)).best
            )
            # Without seals, several runs may lie mixed, and the newest may be damaged.
            sound = choose_among(reversed(checkpoints), lambda checkpoint: checkpoint.glance)[0]
            kept = [newest, sound, max(checkpoints, key=lambda checkpoint: checkpoint.step)]
            self._spent |= {_key(c) for c in checkpoints if c not in kept and c.path.name != best}
        if is_new_run and (weights := layout.weights_in(self._directory)):
            self._top = [self._directory / names.CONFIG, weights, self._directory / names.VALUE_HEAD]

    def rescue(self, doomed: Collection[Path] | None = None, *, but_for: str | None = None) -> None:
        """Moves each run of which something to keep is among `doomed`, or all runs.

        `but_for` names one to stay.
        """
        if not self._is_on or (doomed is not None and not doomed):
            return
        runs = {
            run: [c.path for c in checkpoints if _key(c) not in self._spent and c.path.name != but_for]
            for run, checkpoints in self._others().items()
        }
        final = self._directory / self._final
        record = find_final_record(self._directory, self._final)
        run = record.identity.id if record else Identity().id
        if (
            run != self._own
            and final.is_dir()
            and any(map(layout.holds_adapter, [final, *final.rglob("*/")]))
        ):
            runs.setdefault(run, []).append(final)
        for run, folders in runs.items():
            if folders and (doomed is None or set(doomed).intersection(folders)):
                self._move(run, folders)

    def rescue_all(self) -> None:
        """Moves every checkpoint of the other runs, and not only those that matter."""
        self._spent.clear()
        self.rescue()

    def rescue_replaced(self) -> None:
        """Before a checkpoint that waits in _replaced/ gives way to its sealed successor."""
        waiting = (self._directory / names.REPLACED).glob("checkpoint-*")
        self.rescue([old for old in waiting if CheckpointStatus(self._directory / old.name).finished])

    def copy_top_adapter(self) -> None:
        """`save_model()` leaves a run's result at the top of output_dir, where this run's may go too."""
        files, self._top = [path for path in self._top if path.is_file()], []
        kept = [self._directory / self._final, *(place / self._final for place in self._places.values())]
        digests = {
            atomic.file_digest(weights) for weights in map(layout.weights_in, kept) if weights and files
        }
        if self._is_on and files and digests.isdisjoint(map(atomic.file_digest, files)):
            place = next(reversed(self._places.values()), None) or self._place_of(Identity().id)
            for path in files:
                atomic.copy_file(path, place / path.name)
            logger.info("Copied the adapter that was at the top of %s to %s", self._directory, place)

    def _others(self) -> dict[str, list[CheckpointStatus]]:
        """By id, their finished checkpoints, oldest first. Of a link, only the link would ever be deleted."""
        runs: dict[str, list[CheckpointStatus]] = {}
        for checkpoint, identity in identities(list_checkpoints(self._directory, quick=True)).items():
            if identity.id != self._own and checkpoint.finished and not checkpoint.path.is_symlink():
                runs.setdefault(identity.id, []).append(checkpoint)
        return runs

    def _move(self, run: str, folders: list[Path]) -> None:
        place = self._place_of(run)
        inside = [
            self._final if folder == self._directory / self._final else folder.name for folder in folders
        ]
        if any((place / name).exists() for name in inside):
            del self._places[run]
            place = self._place_of(run)
        for folder, name in zip(folders, inside, strict=True):
            # A final adapter that is a link stays one, and is written through.
            shutil.copytree(folder, place / name) if folder.is_symlink() else atomic.move_folder(
                folder, place / name
            )
        logger.info("Moved %s of an earlier run to %s", ", ".join(inside), place)

    def _place_of(self, run: str) -> Path:
        free = (self._directory / names.EARLIER / f"run-{number}" for number in itertools.count(1))
        return self._places.setdefault(run, next(place for place in free if not place.exists()))


def _key(checkpoint: CheckpointStatus) -> tuple[str, object]:
    """It stays the same while the checkpoint waits in _replaced/."""
    seal = checkpoint.seal
    return checkpoint.path.name, (seal.run_id, seal.sequence) if seal else None
