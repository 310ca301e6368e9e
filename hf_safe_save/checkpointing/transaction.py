"""One checkpoint's folder, from its mark to its seal. `CheckpointManager` calls these steps in order.

The seal is the folder's safe_save.json, and the mark is its first version, which says "writing". Where rank 0
alone writes, it does its work on the disk within a `Coordinator.decide` that the ranks need anyway, so that
`begin`, `release` and `seal` take one round through the store each.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from hf_safe_save.adapter.view import ModelView
from hf_safe_save.checkpointing import portable, retention
from hf_safe_save.checkpointing.adapters import (
    Proofs,
    adapter_home,
    compare_replicas,
    confirm,
    confirm_or_mend,
)
from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.checkpointing.output_dir import OutputDir
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.distributed.staging import Staging
from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.seal import COMPLETE, SAVED, WRITING, Seal, SealedAdapter, write_seal
from hf_safe_save.formats.tensors import adapter_digest
from hf_safe_save.storage import atomic, names
from hf_safe_save.storage.hashing import Hashed, hash_share, sync_and_hash, sync_files
from hf_safe_save.storage.layout import weights_in
from hf_safe_save.verification.status import CheckpointStatus


class State(enum.IntEnum):
    """How far a checkpoint has come. It only moves forward, and may skip states."""

    # Every rank has come to the save.
    OPEN = enum.auto()
    # It has its place in the order of the run's checkpoints.
    NUMBERED = enum.auto()
    # Its seal says "writing", so nothing takes the folder for a checkpoint. The loop writes its files.
    MARKED = enum.auto()
    # In the background only: all that the live model has to give is in memory, and a thread takes over.
    STAGED = enum.auto()
    # Its seal says "saved": it is complete for other callbacks, which may copy or change it.
    RELEASED = enum.auto()
    # Its seal says "complete". Only now are older checkpoints deleted, and this one pushed.
    SEALED = enum.auto()
    # The rest are endings in place of SEALED. Other code moved or deleted the folder, as an uploader does.
    TAKEN_AWAY = enum.auto()
    # It failed, and was moved to where nothing takes it for a checkpoint.
    SET_ASIDE = enum.auto()
    # It failed after an unguarded loop had deleted the older ones, so it stays as it is.
    LEFT_UNSEALED = enum.auto()
    # It failed, and another job has written into the folder, which stays as it is.
    ANOTHER_JOBS = enum.auto()


class _Plan(NamedTuple):
    """What the ranks agree on when a checkpoint begins."""

    sequence: int = 0
    # True if ranks other than rank 0 write, as with `save_on_each_node`.
    others_write: bool = False
    marks_now: bool = False
    stages: bool = False


class CheckpointTransaction:
    """All ranks call every public method, but for `seal_before_exit`.

    A checkpoint is `guarded` if it began before the loop wrote anything. Otherwise the loop has already
    written it, pushed it and deleted older ones, and it can only be confirmed and sealed.
    """

    def __init__(
        self,
        run: RunContext,
        coordinator: Coordinator,
        output_dir: OutputDir,
        until_closed: contextlib.ExitStack,
        *,
        guarded: bool,
    ) -> None:
        self.run, self.coordinator, self.guarded = run, coordinator, guarded
        self._until_closed = until_closed
        # Where the writing is left, if all ranks have agreed to finish this checkpoint in the background.
        self.staging: Staging | None = None
        # The loop's trainer_state.json, which is held back until the other files are written.
        self._loop_state: bytes | None = None
        self.folder, self.state = run.checkpoint_folder, State.OPEN
        # By target, the adapters that were written and proven. Any other is compared with the live model.
        self.proofs: dict[str, Proofs] = {}
        # While it writes, the loop's integration may put its own code in place of these three steps.
        self.confirm_extras: Callable[[], object] = lambda: None
        self.retire_older: Callable[[], object] = lambda: retention.delete_expired(self.run, output_dir)
        self.push: Callable[[], object] = lambda: None
        self._output_dir, self._plan = output_dir, _Plan()
        # On writers, what any rank has hashed so far.
        self._hashed: dict[str, Hashed] = {}

    def begin(self, *, marks_new_folder: bool = True, staging: Staging | None = None) -> None:
        """Numbers and marks it. Unless `marks_new_folder`, a folder that is not there is left for `mark`."""
        run, coordinator = self.run, self.coordinator
        views: list[ModelView] = []

        def arrive() -> dict[str, Any]:
            views.extend(run.view(target) for target in run.targets if self.guarded and coordinator.size > 1)
            return {
                "sequence": self._output_dir.last_sequence,
                "writes": run.writes,
                "marks": self.guarded and (marks_new_folder or self.folder.exists()),
                "stages": staging is not None,
                "sharded": [view.is_sharded(view.plan.adapters) for view in views],
            }

        def lead(arrivals: list[dict[str, Any]]) -> tuple[_Plan, list[bool]]:
            plan = _Plan(
                max(arrival["sequence"] for arrival in arrivals) + 1,
                any(arrival["writes"] for arrival in arrivals[1:]),
                any(arrival["marks"] for arrival in arrivals),
                all(arrival["stages"] for arrival in arrivals),
            )
            self._adopt(plan)
            if plan.marks_now and run.writes:
                self._write_mark()
            return plan, [any(flags) for flags in zip(*(a["sharded"] for a in arrivals), strict=False)]

        plan, sharded = coordinator.decide(arrive, lead)
        self._adopt(_Plan(*plan))
        self.state = State.MARKED if self._plan.marks_now else State.NUMBERED
        if staging is not None and self._plan.stages:
            self.staging = staging
            staging.clear()
        if self._plan.marks_now and self._plan.others_write:
            coordinator.agree(lambda: self._write_mark() if run.writes and not coordinator.leads else None)
        for target, view, is_sharded in zip(run.targets, views, sharded, strict=False):
            if not is_sharded:
                compare_replicas(run, coordinator, target, view)

    def mark(self) -> None:
        """Marks the folder as unfinished, if `begin` has not."""
        if self.state is State.NUMBERED:
            self.state = State.MARKED
            self.coordinator.in_turn(self.run.writes, self._write_mark)

    def stage(self) -> None:
        """Once the loop is done, takes all that is still needed of the live model. A thread calls `seal`."""
        run, coordinator = self.run, self.coordinator

        def hold_back_state() -> bool:
            # Other tools take a folder that has this file for complete. Another node may have taken it.
            with contextlib.suppress(FileNotFoundError):
                self._loop_state = (self.folder / names.TRAINER_STATE).read_bytes()
                (self.folder / names.TRAINER_STATE).unlink()
            return all(self.proofs.get(target.folder) for target in run.targets)

        if self._plan.others_write:
            # On a shared disk, another node may still be writing that file.
            coordinator.agree(lambda: None)
        if not coordinator.decide(hold_back_state if run.writes else lambda: True, all):
            run.warn_of_foreground("the Trainer or the model saves it in a way of its own", "The adapter is")
            self._confirm_or_mend()
        self._add_portable_files()
        self.run, self.state = dataclasses.replace(run, state=copy.copy(run.state)), State.STAGED

    def release(self) -> None:
        """Makes the folder complete, before other code that may copy it runs."""
        self._advance(State.RELEASED)

    def seal(self) -> None:
        """Confirms the adapters, syncs, hashes and seals, and then deletes older checkpoints."""
        if self.state is State.OPEN:
            self.begin()
        if self.state is State.STAGED:
            self.coordinator.agree(self._write_staged)
        self._advance(State.SEALED)
        if self.state is not State.SEALED:
            self.coordinator.in_turn(self.run.writes, lambda: retention.give_up_room(self.folder))
            self.state = State.TAKEN_AWAY

    def seal_before_exit(self) -> None:
        """For a callback that ends the program from `on_save`, as time limits do. Waits for no rank."""
        status = CheckpointStatus(self.folder) if self.run.writes and self._is_ours() else None
        with contextlib.suppress(OSError, SafeSaveError):
            if status and status.awaits_callbacks and (seal := status.seal):
                # What callbacks have rewritten is hashed again for the seal. The rest need not be read.
                status.files.intact.update(dict.fromkeys(seal.files, True))
                if status.verdict.resumable:
                    self._write_seal(State.SEALED, seal.adapters)

    def abandon(self, error: SafeSaveError) -> None:
        """Sets the folder aside after `error`, unless it is sealed, another job's, or the last one left."""
        codes = {finding.code for finding in error.findings}
        is_anothers = Code.FOLDER_IN_USE in codes

        def look() -> tuple[State, bool]:
            return self.state, is_anothers or self._output_dir.is_anothers(self.folder)

        if not self.coordinator.broken:
            # Rank 0 may have sealed it, and then failed to delete older ones.
            with contextlib.suppress(SafeSaveError):
                state, is_anothers = self.coordinator.from_leader(look)
                self.state = State(state)
        if self.state is State.SEALED:
            return
        if is_anothers:
            self.state = State.ANOTHER_JOBS
        elif self.guarded or codes & {Code.NOT_FINITE, Code.REPLICAS_DIFFER}:
            self._set_aside()
            self.state = State.SET_ASIDE
        else:
            self.state = State.LEFT_UNSEALED

    def close(self, exception: BaseException | None = None) -> None:
        """Local to this rank. Ranks that wait for it are told of `exception`."""
        self._until_closed.__exit__(type(exception) if exception else None, exception, None)

    def _adopt(self, plan: _Plan) -> None:
        self._plan, self._output_dir.last_sequence = plan, plan.sequence

    @functools.cached_property
    def _mark(self) -> Seal:
        """The seal of the unfinished checkpoint. Only writers ask, once it is numbered."""
        run, step = self.run, self.run.state.global_step
        return Seal(
            WRITING,
            step,
            self._output_dir.run_id,
            self._plan.sequence,
            run.world_size,
            run.backend.name,
            library_versions(),
            outdates=self._output_dir.outdated_by(step),
            ordered_by=run.backend.ordered_by,
        )

    def _write_mark(self) -> None:
        self._output_dir.require_free(self.folder)
        # Another node's writer finds it done, if they share the folder.
        if not self._bears_our_seal():
            retention.make_room(self.folder)
            write_seal(self.folder, self._mark, syncs=not self._plan.stages)

    def _write_staged(self) -> None:
        assert self.staging is not None
        # The mark first. Until it is on the disk, the folder has neither weights nor the loop's state.
        atomic.sync_paths([self.folder / names.SEAL, self.folder] if self.run.writes else [])
        self.staging.write()

    def _add_portable_files(self) -> None:
        run, run_id = self.run, self._output_dir.run_id
        portable.add_to_checkpoint(
            run, self.coordinator, self.folder, run_id, self.staging, guarded=self.guarded
        )

    def _advance(self, goal: State) -> None:
        """Brings it to RELEASED or SEALED. It stays where it is if the folder was taken away."""
        run, coordinator = self.run, self.coordinator
        if self.state < State.STAGED and (run.options.portable or not self.guarded):
            if coordinator.from_leader(self._was_taken_away):
                return
            self._add_portable_files()

        def lead(shares: list[dict[str, Any]]) -> tuple[bool, bool, dict[str, Hashed]]:
            self._learn_hashes(*shares)
            is_there = not self._was_taken_away()
            is_done = is_there and self._try_on_leader(goal)
            return is_there, is_done, self._hashed if self._plan.others_write else {}

        is_there, is_done, hashed = coordinator.decide(self._hash_own_files, lead)
        self._learn_hashes(hashed)
        if is_done:
            self.state = goal
        elif is_there:
            self._advance_together(goal)
        # Small files may be rewritten within one tick of the file system's clock, and are cheap to read.
        self._hashed = {name: file for name, file in self._hashed.items() if file.is_large}

    def _try_on_leader(self, goal: State) -> bool:
        """The usual case, on rank 0. False unless it is the only writer and finds the adapters it wrote."""
        if self._plan.others_write or not self.run.writes or not self._confirm():
            return False
        self._write_seal(goal, self._add_files())
        self.state = goal
        self._retire()
        return True

    def _advance_together(self, goal: State) -> None:
        """An adapter must be gathered again, or several nodes write."""
        run, coordinator = self.run, self.coordinator
        if self.state is State.STAGED:
            coordinator.agree(self._require_confirmed)
        else:
            self._confirm_or_mend()
        # Writers may share a folder, so none hashes until all have added their files.
        adapters = coordinator.agree(lambda: self._add_files() if run.writes else ())
        coordinator.agree(lambda: self._write_seal(goal, adapters) if run.writes else None)
        self.state = goal
        if goal is State.SEALED:
            coordinator.in_turn(run.writes, self._retire)

    def _confirm(self) -> bool:
        """On a writer. False unless each adapter is as it was written."""
        for target in self.run.targets:
            written = self.proofs.get(target.folder, {})
            confirmed = confirm(self.run, target, written, keep_sound=self.guarded)
            if not written or len(confirmed) < len(written):
                return False
            self.proofs[target.folder] = confirmed
        return True

    def _require_confirmed(self) -> None:
        """The model has trained on, so there is nothing to save again from."""
        if self.run.writes and not self._confirm():
            message = "The adapter's files were changed while the checkpoint was written in the background."
            raise fail(Code.READ_BACK_DIFFERS, message, file=self.folder)

    def _confirm_or_mend(self) -> None:
        for target in self.run.targets:
            known = self.proofs.get(target.folder, {})
            self.proofs[target.folder] = confirm_or_mend(
                self.run, self.coordinator, target, self.folder, known, keep_sound=self.guarded
            )

    def _was_taken_away(self) -> bool:
        """True if the folder is gone or empty, as after a callback uploaded and deleted it."""
        self._require_own()
        # Unguarded, nothing was marked, and the adapter is saved whatever the loop left.
        return self.guarded and retention.is_vacant(self.folder)

    def _hash_own_files(self) -> dict[str, Hashed]:
        """The files named after this rank. A writer hashes the rest while it waits for the disk."""
        run, coordinator = self.run, self.coordinator
        if coordinator.leads and not self._plan.others_write:
            return {}
        if run.leads_node and not run.writes:
            sync_files(self.folder)
        own = hash_share(self.folder, coordinator.rank, coordinator.size, self._hashed)
        self._hashed.update(own)
        return own

    def _learn_hashes(self, *shares: dict[str, Any]) -> None:
        if self.run.writes:
            self._hashed.update({name: Hashed(*file) for share in shares for name, file in share.items()})

    def _add_files(self) -> tuple[SealedAdapter, ...]:
        """Adds what the loop left out, and the copies that `subdir` asks for. Gives all the adapters."""
        run, adapters = self.run, []
        self.confirm_extras()
        if self._loop_state is not None:
            atomic.write_bytes(self.folder / names.TRAINER_STATE, self._loop_state)
        if not self.guarded and not (self.folder / names.TRAINING_ARGUMENTS).exists():
            run.save_companions(self.folder)
        for target in run.targets:
            home = adapter_home(self.folder) / target.folder
            for path, proof in self.proofs[target.folder].items():
                live_digest = adapter_digest(proof.record.tensors)
                relative = path.relative_to(self.folder).as_posix()
                adapters.append(
                    SealedAdapter(
                        proof.adapter, relative, proof.digest, live_digest, exploded=proof.has_exploded
                    )
                )
                if run.options.subdir is not None and path.is_relative_to(home):
                    second = Path(run.options.subdir, target.folder, path.relative_to(home))
                    copy_adapter(path, self.folder / second)
                    adapters.append(dataclasses.replace(adapters[-1], folder=second.as_posix(), copy=True))
            if run.options.subdir is not None:
                second_home = self.folder / run.options.subdir / target.folder
                _copy_present(home, second_home, [names.MODEL_CARD])
                run.save_companions(second_home)
        return tuple(adapters)

    def _write_seal(self, goal: State, adapters: tuple[SealedAdapter, ...]) -> None:
        self._hashed = sync_and_hash(self.folder, self._hashed)
        self._require_own()
        seal = dataclasses.replace(
            self._mark,
            state=COMPLETE if goal is State.SEALED else SAVED,
            adapters=adapters,
            files={name: file.size for name, file in self._hashed.items()},
            digests={name: file.digest for name, file in self._hashed.items()},
        )
        write_seal(self.folder, seal)

    def _retire(self) -> None:
        if self.guarded and self.state is State.SEALED:
            retention.settle_replaced(self.folder.parent)
            self.retire_older()

    def _set_aside(self) -> None:
        def move() -> None:
            # Before it was marked, the folder may still be the last good checkpoint of that name.
            if not self.guarded or not CheckpointStatus(self.folder).finished or self._is_ours():
                retention.set_aside(self.folder, self.run.state.global_step)

        # The first error is the one to report.
        with contextlib.suppress(OSError, SafeSaveError):
            if not self.coordinator.broken:
                self.coordinator.in_turn(self.run.leads_node, move)
            elif self.run.writes:
                move()

    def _require_own(self) -> None:
        if self.run.writes:
            self._output_dir.require_own(self.folder, self._mark, was_marked=self.state >= State.MARKED)

    def _is_ours(self) -> bool:
        was_absent = self.guarded and self.state > State.OPEN and not self._plan.marks_now
        return was_absent or self._bears_our_seal()

    def _bears_our_seal(self) -> bool:
        found = CheckpointStatus(self.folder).seal
        own = self._output_dir.run_id, self._plan.sequence
        return found is not None and (found.run_id, found.sequence) == own


def copy_adapter(source: Path, target: Path) -> None:
    """Copies an adapter's config and weights to another folder, unless they are there already."""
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
    """For the seal: those of the libraries that this process has imported."""
    libraries = ("hf_safe_save", "torch", "transformers", "peft", "accelerate", "deepspeed", "safetensors")
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in libraries}
    return {name: str(version) for name, version in versions.items() if version}
