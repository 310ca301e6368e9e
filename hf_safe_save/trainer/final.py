"""The adapter that a run leaves when training ends. A failure here always raises."""

from __future__ import annotations

import functools
import time
from pathlib import Path

from hf_safe_save.disk import names
from hf_safe_save.disk.tensors import adapter_digest
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code
from hf_safe_save.live.meeting import Meeting
from hf_safe_save.live.snapshot import Snapshot
from hf_safe_save.trainer.confirm import Proofs, mend, notice_standstill, sound_snapshot, write_all
from hf_safe_save.trainer.run import Run, Target


class FinalSave:
    """Every rank calls every method."""

    def __init__(self, run: Run, meeting: Meeting) -> None:
        self._run, self._meeting = run, meeting
        self._proofs: dict[str, Proofs] = {}
        self.snapshots: list[Snapshot] = []

    def save(self) -> None:
        for target in self._run.targets:
            started = time.perf_counter()
            snapshot = sound_snapshot(self._run, self._meeting, target)
            self.snapshots.append(snapshot)
            self._meeting.agree(functools.partial(self._write, target, snapshot, started))
            notice_standstill(self._run, target, self._proofs.get(target.folder, {}))

    def confirm(self) -> None:
        """After other callbacks, which may have changed the files or the model."""
        self.snapshots.clear()
        for target in self._run.targets:
            started = time.perf_counter()
            try:
                snapshot = sound_snapshot(self._run, self._meeting, target)
            except SafeSaveError as error:
                if error.findings and all(finding.code is Code.NO_TENSORS for finding in error.findings):
                    # One of them merged and unloaded the adapter, which was saved just before.
                    continue
                raise
            self._meeting.agree(functools.partial(self._update, target, snapshot, started))

    def _folder(self, target: Target) -> Path:
        return self._run.directory() / (self._run.options.subdir or names.FINAL_ADAPTER) / target.folder

    def _write(self, target: Target, snapshot: Snapshot, started: float) -> None:
        if self._run.writes:
            self._proofs[target.folder] = write_all(self._run, snapshot, self._folder(target), started)
            self._run.save_companions(self._folder(target))

    def _update(self, target: Target, snapshot: Snapshot, started: float) -> None:
        saved = {
            proof.adapter: adapter_digest(proof.record.tensors)
            for proof in self._proofs.get(target.folder, {}).values()
        }
        if saved != {name: image.digest for name, image in snapshot.images.items()}:
            self._write(target, snapshot, started)
        elif self._run.writes:
            mend(self._run, snapshot, self._folder(target), started, keep_sound=True)
