"""Keeps what other runs have left in output_dir from being deleted or overwritten, by moving it to _earlier/.

Of each other run, that is its newest checkpoint, its best, those that it kept on purpose, and its final
adapter. A writer calls all of this.
"""

from __future__ import annotations

import filecmp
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
from hf_safe_save.verification.latest import choose_among, identities, list_checkpoints, list_earlier
from hf_safe_save.verification.retention import retain
from hf_safe_save.verification.status import CheckpointStatus

# What loading needs with the weights: configs, the index of shards, the tokenizer and a value head.
_BESIDE_WEIGHTS = (
    *("*config.json", "*.index.json", "*token*.json", "*.model", "vocab.*", "merges.txt", "chat_template.*"),
    names.VALUE_HEAD,
)


class EarlierRuns:
    """All runs in `settings.directory` but the one whose id is `own`.

    What that run saved before it went on as another experiment counts as another run's.
    """

    def __init__(self, settings: Settings, own: str) -> None:
        self._directory, self._final, self._own = settings.directory, settings.final, own
        self._settings, self._is_on = settings, not settings.overwrites
        # Their other checkpoints, which go as they would have if that run had gone on.
        self._spent: set[tuple[str, object]] = set()
        # By id, the folder in _earlier/ that this job has made for a run.
        self._places: dict[str, Path] = {}

    def take_stock(self) -> None:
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
            if newest.seal:
                wanted = retain(checkpoints, newest.seal.keep, newest.path.name, best).irreplaceable
                kept += [checkpoint for checkpoint in checkpoints if checkpoint.path.name in wanted]
            self._spent |= {_key(c) for c in checkpoints if c not in kept and c.path.name != best}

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
        run = self._run_of(record.identity if record else Identity())
        if (
            run != self._own
            and final.is_dir()
            and (record or any(map(layout.holds_adapter, [final, *final.rglob("*/")])))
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

    def copy_results(self) -> None:
        """When a new run begins. Copies what `save_model()` has left where this run's result may go too."""
        top, place = self._directory, None
        for name in self._settings.results if self._is_on else ():
            weights = _files(top / name, self._settings.result_weights)
            if weights and not any(_has_copies(home / name, weights) for home in self._lasting()):
                place = self._place_of(Identity().id)
                # The weights come last, as they are what shows that the copy is complete.
                for path in (*_files(top / name, _BESIDE_WEIGHTS), *weights):
                    atomic.copy_file(path, place / name / path.name)
        if place:
            logger.info("Copied the result that was at the top of %s to %s", top, place)

    def _lasting(self) -> list[Path]:
        """The folders of other runs that this one will neither delete nor overwrite."""
        kept = [c.path for run in self._others().values() for c in run if _key(c) not in self._spent]
        for place in list_earlier(self._directory):
            kept += [place, place / self._final, *place.glob("checkpoint-*")]
        return [self._directory / self._final, *kept]

    def _run_of(self, identity: Identity) -> str:
        differences = identity.differences(self._settings.experiment) if identity.id == self._own else {}
        return " ".join([identity.id, *differences.values()])

    def _others(self) -> dict[str, list[CheckpointStatus]]:
        """By id, their finished checkpoints, oldest first. Of a link, only the link would ever be deleted."""
        runs: dict[str, list[CheckpointStatus]] = {}
        for checkpoint, identity in identities(list_checkpoints(self._directory, quick=True)).items():
            run = self._run_of(identity)
            if run != self._own and checkpoint.finished and not checkpoint.path.is_symlink():
                runs.setdefault(run, []).append(checkpoint)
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
            move = shutil.copytree if folder.is_symlink() else atomic.move_folder
            move(folder, place / name)
        logger.info("Moved %s of an earlier run to %s", ", ".join(inside), place)

    def _place_of(self, run: str) -> Path:
        free = (self._directory / names.EARLIER / f"run-{number}" for number in itertools.count(1))
        return self._places.setdefault(run, next(place for place in free if not place.exists()))


def _files(folder: Path, patterns: Collection[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def _has_copies(folder: Path, files: list[Path]) -> bool:
    pairs = [(file, folder / file.name) for file in files]
    return all(copy.is_file() and filecmp.cmp(file, copy, shallow=False) for file, copy in pairs)


def _key(checkpoint: CheckpointStatus) -> tuple[str, object]:
    """It stays the same while the checkpoint waits in _replaced/."""
    seal = checkpoint.seal
    return checkpoint.path.name, (seal.run_id, seal.sequence) if seal else None
