"""One checkpoint, from its mark to its seal. Every rank calls every method, in this order:

1. `begin`: the checkpoint gets its number and its `mark`, by which it is known to be unfinished.
2. The Trainer saves the model, then its own state. The ranks agree on how that went.
3. `release`, if other code follows: the folder is whole, should that copy it.
4. `seal`: confirm the adapters, sync, hash, seal; only then push, and delete older checkpoints.

Run them under `abandoned_on_error`. The hooks alone come too late for steps 1 to 3.

Where the leader alone writes, its work on the disk is the verdict of a round that the ranks hold anyway,
so that `begin`, `release` and `seal` take one round each.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hf_safe_save import __version__
from hf_safe_save.adapter.snapshot import require_sound, take_snapshot
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.checkpointing import folders, portability
from hf_safe_save.checkpointing.confirm import Confirmation, Proofs, adapter_home, notice_standstill
from hf_safe_save.checkpointing.context import Memory, RunContext, Target
from hf_safe_save.checkpointing.retention import expired
from hf_safe_save.checkpointing.start import remember_best
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code
from hf_safe_save.formats.checkpoints import checkpoint_at, list_checkpoints
from hf_safe_save.formats.safetensors import weights_in
from hf_safe_save.formats.seal import COMPLETE, SAVED, WRITING, Seal, SealedAdapter, write_seal
from hf_safe_save.formats.tensors import adapter_digest
from hf_safe_save.log import logger
from hf_safe_save.storage import atomic, names
from hf_safe_save.storage.hashing import Hashed, hash_share, sync_and_hash, sync_files
from hf_safe_save.verification.resume_files import SavedFiles
from hf_safe_save.verification.status import status_of

# How long a rank that failed in the Trainer's code waits to see whether its peers can still agree.
_PATIENCE_SECONDS = 2.0

# What the leader finds when it comes to seal.
_DONE, _TAKEN_AWAY, _NEEDS_ALL_RANKS = "done", "taken away", "needs all ranks"


class CheckpointSave:
    def __init__(self, run: RunContext, folder: Path, *, guarded: bool) -> None:
        self.run, self.folder, self.guarded = run, folder, guarded
        # What `save_model` wrote, by target, where no subclass had a hand in it.
        self.proofs: dict[str, Proofs] = {}
        self.push: Callable[[], object] | None = None
        # The script's own `_rotate_checkpoints`, which then runs after the seal in place of our retention.
        self.rotate: Callable[[], object] | None = None
        # Writes again the files beside the adapters, such as a value head, if a callback has changed them.
        self.confirm_extras: Callable[[], object] = lambda: None
        # True until the Trainer's own `save_model` for this checkpoint has returned.
        self.in_trainer = False
        # What went wrong inside a function of the script's that is still running.
        self.failure: SafeSaveError | None = None
        self._seal: Seal | None = None
        self._is_new = self._is_marked = self._has_state = self._is_sealed = self._others_write = False
        # On writers, what any rank has hashed so far.
        self._hashed: dict[str, Hashed] = {}
        self._open = contextlib.ExitStack()
        self.coordinator = self._open.enter_context(run.coordinate("checkpoint"))
        run.memory.checkpoint, run.memory.abandoned_step = self, None

    def begin(self, *, marks_new_folder: bool = True) -> None:
        """A folder that does not exist yet is left for `mark` to make, unless `marks_new_folder`."""
        run, coordinator = self.run, self.coordinator
        views: list[ModelView] = []

        def arrive() -> dict[str, Any]:
            views.extend(run.view(target) for target in (run.targets if coordinator.size > 1 else ()))
            sharded = [view.is_sharded(list(view.plan.adapters)) for view in views]
            return {**self._arrival(), "sharded": sharded, "marks": marks_new_folder or self.folder.exists()}

        def lead(arrivals: list[dict[str, Any]]) -> dict[str, Any]:
            plan = _plan(arrivals)
            plan["marks"] = any(arrival["marks"] for arrival in arrivals)
            plan["sharded"] = [any(flags) for flags in zip(*(a["sharded"] for a in arrivals), strict=False)]
            self._adopt(plan)
            if plan["marks"] and run.writes:
                self._mark_here()
            return plan

        self._name_run()
        plan = coordinator.decide(arrive, lead)
        self._adopt(plan)
        self._is_marked, self._is_new = plan["marks"], not plan["marks"]
        if self._is_marked and self._others_write:
            coordinator.agree(lambda: self._mark_here() if run.writes and not coordinator.leads else None)
        for view, is_sharded in zip(views, plan["sharded"], strict=False):
            if not is_sharded:
                self._compare_replicas(view)

    def mark(self) -> None:
        if not self._is_marked:
            self._is_marked = True
            self.coordinator.in_turn(self.run.writes, self._mark_here)

    def agree(self) -> None:
        self.coordinator.agree(lambda: None)

    def release(self) -> None:
        self._finish(SAVED)

    def seal(self) -> None:
        run = self.run
        if self._seal is None:
            self._name_run()
            self._adopt(self.coordinator.decide(self._arrival, _plan))
        if self._finish(COMPLETE):
            self._remember()
            if self.guarded and run.args.push_to_hub:
                self.coordinator.agree(self.push or (lambda: None))
        else:
            self.coordinator.in_turn(run.writes, lambda: folders.give_up_room(self.folder))
        self.close()

    def seal_before_exit(self) -> None:
        """A callback ends the program from `on_save`, as time limits do. No other rank is waited for."""
        seal = checkpoint_at(self.folder).seal if self.run.writes and self._is_ours() else None
        with contextlib.suppress(OSError, SafeSaveError):
            if seal and seal.state == SAVED:
                # What callbacks have rewritten is hashed again for the seal. The rest need not be read.
                files = SavedFiles(self.folder, seal, dict.fromkeys(seal.files, True))
                if status_of(self.folder, files).resumable:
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
        run, coordinator = self.run, self.coordinator
        trains_on = run.options.on_checkpoint_failure == "continue"
        # Without a backend's collectives, the peers come as soon as their disks let them.
        will_come = trains_on and run.backend() == "ddp"
        error = coordinator.report(cause, run.timeout if will_come else _PATIENCE_SECONDS)
        # Unguarded, the Trainer has deleted the older ones. This one stays, unless its weights are bad.
        is_refused = any(
            finding.code in (Code.NOT_FINITE, Code.REPLICAS_DIFFER) for finding in error.findings
        )
        is_shared = any(finding.code is Code.FOLDER_IN_USE for finding in error.findings)
        try:
            if not coordinator.broken:
                with contextlib.suppress(SafeSaveError):
                    # The leader may have sealed it, and then failed to delete older ones.
                    self._is_sealed, is_shared = coordinator.from_leader(
                        lambda: (self._is_sealed, is_shared or self._is_anothers())
                    )
            stays = self._is_sealed or is_shared or not (self.guarded or is_refused)
            if self._is_sealed:
                self._remember()
            elif is_shared or not stays:
                self._forget()
            if not stays:
                self._set_aside()
        finally:
            self.close()
        if coordinator.broken or not trains_on:
            raise error from (cause.__cause__ if error is cause else cause)
        if coordinator.leads:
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

    def _name_run(self) -> None:
        """A loop that fires no `on_train_begin` has no id yet."""
        memory = self.run.memory
        memory.run_id = memory.run_id or self.coordinator.from_leader(lambda: uuid.uuid4().hex)

    def _arrival(self) -> dict[str, Any]:
        run = self.run
        last = run.output_dir().last_sequence if run.writes else 0
        return {"sequence": max(last, run.memory.resumed_sequence), "writes": run.writes}

    def _adopt(self, plan: dict[str, Any]) -> None:
        run, step = self.run, self.run.state.global_step
        self._others_write = plan["others_write"]
        if run.writes:
            run.output_dir().last_sequence = plan["sequence"]
        self._seal = Seal(
            WRITING,
            step,
            run.memory.run_id,
            plan["sequence"],
            run.args.world_size,
            run.backend(),
            library_versions(),
            outdates=run.output_dir().outdated_by(step) if run.writes else {},
            ordered_by=run.ordered_by(),
        )

    def _mark_here(self) -> None:
        assert self._seal is not None
        self.run.output_dir().require_free(self.folder)
        # Another node's writer finds it done, if they share the folder.
        if not self._bears_our_seal():
            folders.make_room(self.folder)
            write_seal(self.folder, self._seal)

    def _compare_replicas(self, view: ModelView) -> None:
        """An adapter that is whole on every rank is saved by the writer alone, which cannot see drift."""
        coordinator, adapters = self.coordinator, list(view.plan.adapters)
        if take_snapshot(coordinator, view, adapters, writes=False).drifted:
            snapshot = take_snapshot(coordinator, view, adapters, self.run.writes)
            require_sound(coordinator, snapshot, self.run.aside())
            for finding in snapshot.warnings():
                view.history.warn_once(finding)

    def _finish(self, state: str) -> bool:
        """Brings the seal to `state`. False if the checkpoint was taken away."""
        run, coordinator = self.run, self.coordinator
        if not self._has_state and (run.options.portable or not self.guarded):
            if coordinator.from_leader(self._was_taken_away):
                return False
            self._has_state = True
            portability.add_to_checkpoint(run, coordinator, self.folder, guarded=self.guarded)

        def lead(shares: list[dict[str, Any]]) -> tuple[str, dict[str, Hashed]]:
            self._learn(*shares)
            return self._finish_alone(state), self._hashed if self._others_write else {}

        outcome, hashed = coordinator.decide(self._hash_own_files, lead)
        self._learn(hashed)
        if outcome == _NEEDS_ALL_RANKS:
            self._finish_together(state)
        # Small files may be rewritten within one tick of the file system's clock, and are cheap to read.
        self._hashed = {name: file for name, file in self._hashed.items() if file.is_large}
        return outcome != _TAKEN_AWAY

    def _hash_own_files(self) -> dict[str, Hashed]:
        """A writer hashes whatever is left when it seals, while it waits for the disk."""
        run, coordinator = self.run, self.coordinator
        if coordinator.leads and not self._others_write:
            return {}
        if run.leads_node and not run.writes:
            sync_files(self.folder)
        own = hash_share(self.folder, coordinator.rank, coordinator.size, self._hashed)
        self._hashed.update(own)
        return own

    def _learn(self, *shares: dict[str, Any]) -> None:
        if self.run.writes:
            self._hashed.update({name: Hashed(*file) for share in shares for name, file in share.items()})

    def _finish_alone(self, state: str) -> str:
        """On the leader, once all ranks are done with the folder."""
        if self._was_taken_away():
            return _TAKEN_AWAY
        if self._others_write or not self.run.writes:
            return _NEEDS_ALL_RANKS
        confirmations = {target.folder: self._confirmation(target) for target in self.run.targets}
        if any(confirmation.needs_live_model for confirmation in confirmations.values()):
            return _NEEDS_ALL_RANKS
        self.proofs.update({folder: confirmation.accept() for folder, confirmation in confirmations.items()})
        self._write_seal(state, self._add_files())
        if state == COMPLETE:
            self._is_sealed = True
            self._retire_older()
        return _DONE

    def _finish_together(self, state: str) -> None:
        """An adapter must be gathered again, or several nodes write."""
        run, coordinator = self.run, self.coordinator
        for target in run.targets:
            self._confirm_together(target)
        # Writers may share a folder, so none hashes until all have added their files.
        adapters = coordinator.agree(lambda: self._add_files() if run.writes else ())
        coordinator.agree(lambda: self._write_seal(state, adapters) if run.writes else None)
        if state == COMPLETE:
            self._is_sealed = True
            coordinator.in_turn(run.writes, self._retire_older)

    def _confirm_together(self, target: Target) -> None:
        made: list[Confirmation] = []

        def needs_live_model() -> bool:
            made.append(self._confirmation(target))
            return made[0].needs_live_model

        is_needed = self.coordinator.decide(needs_live_model, any)
        self.proofs[target.folder] = (
            made[0].against_live_model(self.coordinator) if is_needed else made[0].accept()
        )

    def _confirmation(self, target: Target) -> Confirmation:
        known = self.proofs.get(target.folder, {})
        return Confirmation(self.run, target, self._home(target), known, keep_sound=self.guarded)

    def _was_taken_away(self) -> bool:
        """True if the folder is gone or empty, as after a callback uploaded and deleted it."""
        self._require_own()
        # Without the guard nothing was marked, and the adapter is saved whatever the Trainer left.
        return self.guarded and folders.is_vacant(self.folder)

    def _require_own(self) -> None:
        if self.run.writes and self._seal is not None:
            self.run.output_dir().require_own(self.folder, self._seal, was_marked=self._is_marked)

    def _home(self, target: Target) -> Path:
        return adapter_home(self.folder) / target.folder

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

    def _write_seal(self, state: str, adapters: tuple[SealedAdapter, ...]) -> None:
        assert self._seal is not None
        self._hashed = sync_and_hash(self.folder, self._hashed)
        sizes = {name: file.size for name, file in self._hashed.items()}
        digests = {name: file.digest for name, file in self._hashed.items()}
        self._require_own()
        contents = dataclasses.replace(self._seal, adapters=adapters, files=sizes, digests=digests)
        write_seal(self.folder, dataclasses.replace(contents, state=state))
        if state == COMPLETE:
            atomic.sync_path(self.folder.parent)

    def _retire_older(self) -> None:
        run, directory = self.run, self.folder.parent
        if not self.guarded:
            return
        folders.settle_replaced(directory)
        if self.rotate:
            self.rotate()
        elif limit := run.args.save_total_limit:
            others = run.output_dir().other_jobs()
            present = [c for c in list_checkpoints(directory) if not (c.seal and c.seal.run_id in others)]
            for path in expired(present, limit, self.folder, run.state.best_model_checkpoint):
                atomic.remove_folder(path)

    def _remember(self) -> None:
        run = self.run
        self._is_sealed, run.memory.sealed_step = True, run.state.global_step
        for target in run.targets:
            notice_standstill(run, target, self.proofs.get(target.folder, {}))
        run.memory.progress.has_stepped = False
        remember_best(run)

    def _forget(self) -> None:
        run, state = self.run, self.run.state
        run.memory.abandoned_step = state.global_step
        is_best = getattr(state, "best_global_step", None) == state.global_step
        if is_best or Path(state.best_model_checkpoint or "").name == self.folder.name:
            vars(state).update(run.memory.best)

    def _set_aside(self) -> None:
        run, state = self.run, self.run.state

        def move() -> None:
            # Before it was marked, the folder may still be the last good checkpoint of that name.
            if not self.guarded or not checkpoint_at(self.folder).finished or self._is_ours():
                folders.set_aside(self.folder, state.global_step)

        # The first error is the one to report.
        with contextlib.suppress(OSError, SafeSaveError):
            if not self.coordinator.broken:
                self.coordinator.in_turn(run.leads_node, move)
            elif run.writes:
                move()

    def _is_ours(self) -> bool:
        return self._is_new or self._bears_our_seal()

    def _bears_our_seal(self) -> bool:
        found, own = checkpoint_at(self.folder).seal, self._seal
        return bool(found and own and (found.run_id, found.sequence) == (own.run_id, own.sequence))

    def _is_anothers(self) -> bool:
        return self.run.writes and self.run.output_dir().is_from_another_job(checkpoint_at(self.folder).seal)


def _plan(arrivals: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "sequence": max(arrival["sequence"] for arrival in arrivals) + 1,
        "others_write": any(arrival["writes"] for arrival in arrivals[1:]),
    }


def seal_pending(memory: Memory) -> None:
    """For a checkpoint that no `on_save` followed."""
    if (checkpoint := memory.checkpoint) is not None:
        with checkpoint.abandoned_on_error():
            checkpoint.seal()


def _copy_adapter(source: Path, target: Path) -> None:
    weights = weights_in(source)
    assert weights is not None
    _copy_present(source, target, [names.CONFIG, names.INITIAL_WEIGHTS, weights.name])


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
