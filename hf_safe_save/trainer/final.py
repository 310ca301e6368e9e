"""The adapter that a run leaves when training ends. A failure here always raises."""

from __future__ import annotations

import functools
import time
from pathlib import Path

from hf_safe_save.disk import layout, names
from hf_safe_save.disk.tensors import adapter_digest
from hf_safe_save.errors import SafeSaveError, failure
from hf_safe_save.findings import Code, errors_in, warning
from hf_safe_save.live.meeting import Meeting
from hf_safe_save.live.snapshot import Snapshot
from hf_safe_save.trainer.confirm import (
    Proofs,
    mend,
    notice_standstill,
    sound_snapshot,
    was_unloaded,
    write_all,
)
from hf_safe_save.trainer.run import Run, Target
from hf_safe_save.verification import verify_adapter

# What an export in a callback leaves: an adapter that was cast or reloaded on one rank, merged, or deleted.
_RANKS_PARTED = {Code.RANKS_DISAGREE, Code.REPLICAS_DIFFER}
_TAKEN_APART = _RANKS_PARTED | {Code.NO_TENSORS, Code.BAD_ARGUMENT}


class FinalSave:
    """Every rank calls every method."""

    def __init__(self, run: Run, meeting: Meeting) -> None:
        self._run, self._meeting = run, meeting
        self._proofs: dict[str, Proofs] = {}
        self._saved: list[Target] = []
        self.snapshots: list[Snapshot] = []

    def save(self) -> None:
        run = self._run
        for target in run.targets:
            started = time.perf_counter()
            try:
                snapshot = sound_snapshot(run, self._meeting, target)
            except SafeSaveError as error:
                if not was_unloaded(error) or run.memory.sealed_step != run.state.global_step:
                    raise
                message = "The adapter was unloaded after the last checkpoint, which has its final weights."
                run.warn_once(warning(Code.NO_ADAPTER, message, file=run.checkpoint_folder()))
                continue
            self.snapshots.append(snapshot)
            self._saved.append(target)
            self._meeting.agree(functools.partial(self._write, target, snapshot, started))
            notice_standstill(run, target, self._proofs.get(target.folder, {}))
        run.memory.progress.has_stepped = False

    def confirm(self) -> None:
        """After other callbacks, which may have changed the files or the model."""
        self.snapshots.clear()
        for target in self._saved:
            started = time.perf_counter()
            try:
                snapshot = sound_snapshot(self._run, self._meeting, target)
                self._meeting.agree(functools.partial(self._update, target, snapshot, started))
            except SafeSaveError as error:
                codes = {finding.code for finding in error.findings}
                if self._meeting.broken or not codes or not codes <= _TAKEN_APART:
                    raise
                self._meeting.agree(functools.partial(self._require_intact, target))
                if codes & _RANKS_PARTED:
                    message = (
                        "A callback changed the adapter on some ranks only. The final one is from before."
                    )
                    self._run.warn_once(warning(Code.RANKS_DISAGREE, message, file=self._folder(target)))

    def _folder(self, target: Target) -> Path:
        return self._run.directory() / (self._run.options.subdir or names.FINAL_ADAPTER) / target.folder

    def _write(self, target: Target, snapshot: Snapshot, started: float) -> None:
        if self._run.writes:
            self._proofs[target.folder] = write_all(self._run, snapshot, self._folder(target), started)
            self._run.save_companions(self._folder(target))
            self._notice_others(target)

    def _update(self, target: Target, snapshot: Snapshot, started: float) -> None:
        saved = {
            proof.adapter: adapter_digest(proof.record.tensors)
            for proof in self._proofs.get(target.folder, {}).values()
        }
        if saved != {name: image.digest for name, image in snapshot.images.items()}:
            self._write(target, snapshot, started)
        elif self._run.writes:
            mend(self._run, snapshot, self._folder(target), started, keep_sound=True)

    def _require_intact(self, target: Target) -> None:
        for folder in self._proofs.get(target.folder, {}):
            if problems := errors_in(verify_adapter(folder).findings):
                raise failure(*problems)

    def _notice_others(self, target: Target) -> None:
        home, own = self._folder(target), self._proofs[target.folder]
        for folder in [home, *layout.subfolders(home)]:
            if layout.holds_adapter(folder) and folder not in own:
                message = (
                    "This adapter is from an earlier run, and is left as it was. This run's are beside it."
                )
                self._run.warn_once(warning(Code.STALE_ADAPTER, message, file=folder))
