"""One checkpoint, from its mark to its seal. Every rank calls every method, in this order:

1. `begin`: the checkpoint gets its number and its `mark`, by which it is known to be unfinished.
2. The Trainer saves the model, then its own state. The ranks agree on how that went.
3. `release`, if other code follows: the folder is whole, should that copy it.
4. `seal`: confirm the adapters, sync, seal; only then push, and delete older checkpoints.

Run them under `abandoned_on_error`. The hooks alone come too late for steps 1 to 3.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from hf_safe_save import __version__
from hf_safe_save.disk import atomic, names
from hf_safe_save.disk.checkpoints import checkpoint_at, list_checkpoints
from hf_safe_save.disk.seal import (
    COMPLETE,
    SAVED,
    WRITING,
    Seal,
    SealedAdapter,
    sync_files,
    trained_digests,
    write_seal,
)
from hf_safe_save.disk.tensors import adapter_digest
from hf_safe_save.disk.weights import weights_in
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code
from hf_safe_save.latest import why_not_resumable
from hf_safe_save.live.snapshot import require_sound, take_snapshot
from hf_safe_save.log import logger
from hf_safe_save.trainer import folders, portability
from hf_safe_save.trainer.confirm import Proofs, adapter_home, confirm, notice_standstill
from hf_safe_save.trainer.retention import expired
from hf_safe_save.trainer.run import Memory, Run, Target
from hf_safe_save.trainer.start import remember_best

# How long a rank that failed in the Trainer's code waits to see whether its peers can still agree.
_PATIENCE_SECONDS = 2.0


class CheckpointSave:
    def __init__(self, run: Run, folder: Path, *, guarded: bool) -> None:
        self.run, self.folder, self.guarded = run, folder, guarded
        # What `save_model` wrote, by target, where no subclass had a hand in it.
        self.proofs: dict[str, Proofs] = {}
        self.push: Callable[[], object] | None = None
        # Writes again the files beside the adapters, such as a value head, if a callback has changed them.
        self.confirm_extras: Callable[[], object] = lambda: None
        # True until the Trainer's own `save_model` for this checkpoint has returned.
        self.in_trainer = False
        self._seal: Seal | None = None
        self._is_new = self._is_marked = self._has_state = self._is_sealed = False
        self._open = contextlib.ExitStack()
        self.meeting = self._open.enter_context(run.meet("checkpoint"))
        run.memory.checkpoint, run.memory.abandoned_step = self, None

    def begin(self, *, marks_new_folder: bool = True) -> None:
        self._number()
        for target in self.run.targets if self.meeting.size > 1 else ():
            self._compare_replicas(target)
        if marks_new_folder or self.meeting.decide(self.folder.exists, any):
            self.mark()
        else:
            self._is_new = True

    def mark(self) -> None:
        run = self.run
        if not self._is_marked:
            self._is_marked = True
            self.meeting.in_turn(run.writes, lambda: folders.make_room(self.folder))
            self.meeting.agree(lambda: self._write_seal(WRITING) if run.writes else None)

    def agree(self) -> None:
        self.meeting.agree(lambda: None)

    def release(self) -> None:
        if not self._was_taken_away():
            self._confirm()
            self._sync_and_seal(SAVED)

    def seal(self) -> None:
        run = self.run
        if self._seal is None:
            self._number()
        elif self._was_taken_away():
            self.meeting.in_turn(run.writes, lambda: folders.give_up_room(self.folder))
            self.close()
            return
        self._confirm()
        for target in run.targets:
            notice_standstill(run, target, self.proofs[target.folder])
        run.memory.progress.has_stepped = False
        self._sync_and_seal(COMPLETE)
        self._is_sealed, run.memory.sealed_step = True, run.state.global_step
        remember_best(run)
        if self.guarded:
            self.meeting.in_turn(run.writes, self._retire_older)
            if run.args.push_to_hub:
                self.meeting.agree(self.push or (lambda: None))
        self.close()

    def seal_before_exit(self) -> None:
        """A callback ends the program from `on_save`, as time limits do. No other rank is waited for."""
        seal = checkpoint_at(self.folder).seal if self.run.writes and self._is_ours() else None
        with contextlib.suppress(OSError, SafeSaveError):
            if seal and seal.state == SAVED and not why_not_resumable(self.folder):
                self._write_seal(COMPLETE, seal.adapters)

    @contextlib.contextmanager
    def abandoned_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as cause:
            self._abandon(cause)
        except BaseException as interruption:
            self.close(interruption)
            raise

    def _abandon(self, cause: Exception) -> None:
        """Sets the checkpoint aside. Raises, unless the user asked to train on and all ranks know of it."""
        run, meeting = self.run, self.meeting
        trains_on = run.options.on_checkpoint_failure == "continue"
        # Without a backend's collectives, the peers come as soon as their disks let them.
        will_come = trains_on and run.backend() == "ddp"
        error = meeting.report(cause, run.timeout if will_come else _PATIENCE_SECONDS)
        # Unguarded, the Trainer has deleted the older ones. This one stays, unless its weights are bad.
        is_refused = any(
            finding.code in (Code.NOT_FINITE, Code.REPLICAS_DIFFER) for finding in error.findings
        )
        stays = self._is_sealed or not (self.guarded or is_refused)
        try:
            if not stays:
                self._set_aside()
        finally:
            self.close()
        if meeting.broken or not trains_on:
            raise error from (cause.__cause__ if error is cause else cause)
        if meeting.leads:
            outcome = "met a failure and stays in place" if stays else "failed and was set aside"
            logger.error(
                "The checkpoint of step %d %s. Training goes on.\n%s", run.state.global_step, outcome, error
            )

    def close(self, exception: BaseException | None = None) -> None:
        self.run.memory.checkpoint = None
        if exception is None:
            self._open.close()
        else:
            self._open.__exit__(type(exception), exception, exception.__traceback__)

    def _number(self) -> None:
        run, outdates = self.run, {}

        def last_sequence() -> int:
            present = list_checkpoints(self.folder.parent) if run.writes else []
            later = [c for c in present if c.seal is None and c.step > run.state.global_step]
            outdates.update({checkpoint.path.name: checkpoint.state_digest() for checkpoint in later})
            return max([run.memory.resumed_sequence, *(c.seal.sequence for c in present if c.seal)])

        sequence, run.memory.run_id = self.meeting.decide(
            last_sequence, lambda numbers: (max(numbers) + 1, run.memory.run_id or uuid.uuid4().hex)
        )
        step, world_size = run.state.global_step, run.args.world_size
        self._seal = Seal(
            WRITING,
            step,
            run.memory.run_id,
            sequence,
            world_size,
            run.backend(),
            library_versions(),
            outdates=outdates,
            ordered_by=run.ordered_by(),
        )

    def _was_taken_away(self) -> bool:
        """A subclass may skip a save or put it elsewhere, and a callback may upload and delete it."""
        return self.meeting.from_leader(lambda: folders.is_vacant(self.folder))

    def _compare_replicas(self, target: Target) -> None:
        """An adapter that is whole on every rank is saved by the writer alone, which cannot see drift."""
        meeting = self.meeting
        view = meeting.agree(lambda: self.run.view(target))
        adapters = list(view.plan.adapters)
        if meeting.decide(lambda: view.is_sharded(adapters), any):
            return
        if take_snapshot(meeting, view, adapters, writes=False).drifted:
            snapshot = take_snapshot(meeting, view, adapters, self.run.writes)
            require_sound(meeting, snapshot, self.run.aside())
            for finding in snapshot.warnings():
                view.history.warn_once(finding)

    def _confirm(self) -> None:
        if not self._has_state:
            self._has_state = True
            portability.add_to_checkpoint(self.run, self.meeting, self.folder, guarded=self.guarded)
        for target in self.run.targets:
            known = self.proofs.get(target.folder, {})
            home = self._home(target)
            self.proofs[target.folder] = confirm(
                self.run, self.meeting, target, home, known, keep_sound=self.guarded
            )

    def _home(self, target: Target) -> Path:
        return adapter_home(self.folder) / target.folder

    def _sync_and_seal(self, state: str) -> None:
        run = self.run
        # The writers add files; then each node syncs what it wrote; then the writers vouch for it all.
        adapters = self.meeting.agree(lambda: self._add_files() if run.writes else ())
        if self.meeting.size > 1:
            self.meeting.agree(lambda: sync_files(self.folder) if run.leads_node and not run.writes else None)
        self.meeting.agree(lambda: self._write_seal(state, adapters) if run.writes else None)

    def _add_files(self) -> tuple[SealedAdapter, ...]:
        run, adapters = self.run, []
        self.confirm_extras()
        if not self.guarded and not (self.folder / names.TRAINING_ARGUMENTS).exists():
            run.save_companions(self.folder)
        for target in run.targets:
            home = self._home(target)
            for path, proof in self.proofs[target.folder].items():
                live_digest = adapter_digest(proof.record.tensors)
                relative = path.relative_to(self.folder).as_posix()
                adapters.append(SealedAdapter(proof.adapter, relative, proof.digest, live_digest))
                if run.options.subdir is not None and path.is_relative_to(home):
                    copy = Path(run.options.subdir, target.folder, path.relative_to(home))
                    _copy_adapter(path, self.folder / copy)
                    adapters.append(dataclasses.replace(adapters[-1], folder=copy.as_posix(), copy=True))
            if run.options.subdir is not None:
                second_home = self.folder / run.options.subdir / target.folder
                _copy_present(home, second_home, [names.MODEL_CARD])
                run.save_companions(second_home)
        return tuple(adapters)

    def _write_seal(self, state: str, adapters: tuple[SealedAdapter, ...] = ()) -> None:
        assert self._seal is not None
        seal = dataclasses.replace(self._seal, state=state, adapters=adapters)
        if state != WRITING:
            seal = dataclasses.replace(
                seal, files=sync_files(self.folder), digests=trained_digests(self.folder)
            )
        write_seal(self.folder, seal)
        if state == COMPLETE:
            atomic.sync_path(self.folder.parent)

    def _retire_older(self) -> None:
        run, directory = self.run, self.folder.parent
        folders.settle_replaced(directory)
        limit = run.args.save_total_limit
        present = list_checkpoints(directory) if limit else []
        for path in expired(present, limit, self.folder, run.state.best_model_checkpoint):
            atomic.remove_folder(path)

    def _set_aside(self) -> None:
        run, state = self.run, self.run.state
        run.memory.abandoned_step = state.global_step
        is_best = getattr(state, "best_global_step", None) == state.global_step
        if is_best or Path(state.best_model_checkpoint or "").name == self.folder.name:
            vars(state).update(run.memory.best)

        def move() -> None:
            # Before it was marked, the folder may still be the last good checkpoint of that name.
            if not self.guarded or not checkpoint_at(self.folder).finished or self._is_ours():
                folders.set_aside(self.folder, state.global_step)

        # The first error is the one to report.
        with contextlib.suppress(OSError, SafeSaveError):
            if not self.meeting.broken:
                self.meeting.in_turn(run.leads_node, move)
            elif run.writes:
                move()

    def _is_ours(self) -> bool:
        seal = checkpoint_at(self.folder).seal
        return self._is_new or bool(seal and self._seal and seal.sequence == self._seal.sequence)


def seal_pending(memory: Memory) -> None:
    """For a checkpoint that no `on_save` followed."""
    if (checkpoint := memory.checkpoint) is not None:
        with checkpoint.abandoned_on_error():
            checkpoint.seal()


def _copy_adapter(source: Path, target: Path) -> None:
    weights = weights_in(source)
    assert weights is not None
    _copy_present(source, target, [names.CONFIG, weights.name])


def _copy_present(source: Path, target: Path, files: list[str]) -> None:
    for name in files:
        old, new = source / name, target / name
        if old.is_file() and not (new.is_file() and atomic.file_digest(old) == atomic.file_digest(new)):
            atomic.copy_file(old, new)


@functools.cache
def library_versions() -> dict[str, str]:
    versions = {"hf_safe_save": __version__}
    for name in ("torch", "transformers", "peft", "accelerate", "deepspeed", "safetensors"):
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions[name] = str(version)
    return versions
