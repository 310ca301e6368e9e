"""The folder that a run leaves when training ends. A failure here always raises.

It is written under a temporary name at the top of output_dir, which no push to the Hub picks up, and takes
its own name when it is whole.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator
from pathlib import Path

from hf_safe_save.adapter.live_base import watch_base
from hf_safe_save.adapter.save import log_saved
from hf_safe_save.adapter.snapshot import Snapshot
from hf_safe_save.adapter.state import describe_file
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.checkpointing.adapters import (
    Proofs,
    adapter_home,
    mend,
    snapshot_of,
    was_unloaded,
    write,
)
from hf_safe_save.checkpointing.context import RunContext, Target
from hf_safe_save.checkpointing.model_card import add_loading_section, edited_card
from hf_safe_save.checkpointing.outputs import record_outputs
from hf_safe_save.checkpointing.progress import Records
from hf_safe_save.checkpointing.store.output_dir import OutputDir
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.errors import SafeSaveError, fail, failure
from hf_safe_save.findings import Code, errors_in, warning
from hf_safe_save.formats.final_record import Ended, FinalRecord, Holds, write_final_record
from hf_safe_save.formats.metrics import name_of
from hf_safe_save.formats.tensors import adapter_digest
from hf_safe_save.log import logger
from hf_safe_save.storage import atomic, layout, names
from hf_safe_save.storage.atomic import commit_folder
from hf_safe_save.storage.hashing import files_in
from hf_safe_save.storage.layout import weights_in
from hf_safe_save.storage.names import step_of
from hf_safe_save.verification.adapter import verify_adapter
from hf_safe_save.verification.final import find_final_record

# What an export in a callback leaves: an adapter that was cast or reloaded on one rank, merged, or deleted.
_RANKS_PARTED = {Code.RANKS_DISAGREE, Code.REPLICAS_DIFFER}
_TAKEN_APART = _RANKS_PARTED | {Code.NO_TENSORS, Code.BAD_ARGUMENT}

Snapshots = dict[Target, Snapshot]


class FinalSave:
    """Every rank calls `save`, and then `confirm` if other callbacks have run since."""

    def __init__(self, run: RunContext, coordinator: Coordinator, job: OutputDir, ended: Ended) -> None:
        self._job, self._ended = job, ended
        self._run, self._coordinator, self._folder = run, coordinator, run.final_folder
        # Of the live model, for callbacks that save it on one rank.
        self.snapshots: Snapshots = {}
        self.views: dict[Target, ModelView] = {}
        self.is_written = False
        # The rest is known to writers only. Paths are relative to the final folder.
        self._live_digests: list[str] = []
        self._homes: dict[Target, Path] = {}
        self._proofs: Proofs = {}
        # Also of adapters that the script's own save added, such as a converted copy.
        self._written: set[Path] = set()

    def save(self, *, is_checkpointed: bool) -> Records:
        """Gives, on writers, the live adapters' records. `is_checkpointed` is whether this step is sealed."""
        run = self._run
        for target in run.targets:
            try:
                view = self.views[target] = self._coordinator.agree(
                    functools.partial(_final_view, run, target)
                )
                self.snapshots[target] = snapshot_of(run, self._coordinator, target, view)
            except SafeSaveError as error:
                if not was_unloaded(error) or not is_checkpointed:
                    raise
                message = "The adapter was unloaded after the last checkpoint, which has its final weights."
                run.warn_once(warning(Code.NO_ADAPTER, message, file=run.checkpoint_folder))
        self.is_written = bool(self.snapshots) or run.saves_final_model
        if self.is_written:
            self._write(self.snapshots, is_modified=run.is_past_step)
        return {
            (target.folder, name): state.record
            for target, snapshot in self.snapshots.items()
            for name, state in snapshot.states.items()
        }

    def confirm(self) -> None:
        """Other callbacks may have changed the files or the model."""
        run, coordinator = self._run, self._coordinator
        targets, self.snapshots = list(self.snapshots), {}
        try:
            snapshots = {target: snapshot_of(run, coordinator, target) for target in targets}
        except SafeSaveError as error:
            codes = {finding.code for finding in error.findings}
            if coordinator.broken or not codes or not codes <= _TAKEN_APART:
                raise
            coordinator.agree(self._require_intact)
            if codes & _RANKS_PARTED:
                message = "A callback changed the adapter on some ranks only. The final one is from before."
                run.warn_once(warning(Code.RANKS_DISAGREE, message, file=self._folder))
            return
        if coordinator.decide(lambda: _digests(snapshots) != self._live_digests, any):
            self._write(snapshots, is_modified=True)
        else:
            coordinator.agree(lambda: self._mend(snapshots) if run.writes else None)

    def _write(self, snapshots: Snapshots, *, is_modified: bool) -> None:
        run, coordinator = self._run, self._coordinator
        self._live_digests = _digests(snapshots)
        calls_save_model, name = coordinator.decide(
            run.has_extras, lambda wishes: (any(wishes), atomic.temporary_name(Path()).name)
        )
        # Beside the checkpoints: ms-swift, for one, copies files from the folder above.
        staged = run.directory / name
        try:
            with _logged_as(staged, self._folder):
                coordinator.agree(lambda: self._begin(staged) if run.writes else None)
                is_complete = not calls_save_model or self._save_extras(snapshots, staged, is_modified)
                if not is_complete:
                    coordinator.agree(lambda: atomic.remove_folder(staged) if run.writes else None)
                    coordinator.agree(lambda: self._begin(staged) if run.writes else None)
                finish = functools.partial(self._finish, snapshots, staged, is_modified, is_complete)
                coordinator.agree(lambda: finish() if run.writes else None)
        except BaseException:
            if run.leads_node:
                atomic.remove_folder(staged)
            raise
        coordinator.in_turn(run.writes, lambda: self._commit(staged))
        if run.leads_node:
            atomic.remove_folder(staged)
        for target, snapshot in snapshots.items() if run.writes else ():
            log_saved(self._folder / self._homes[target], snapshot)
            self._notice_others(self._folder / target.folder)
        for target, snapshot in snapshots.items():
            record_outputs(run, coordinator, target.root, snapshot, self._homes.get(target, Path()))

    def _save_extras(self, snapshots: Snapshots, staged: Path, is_modified: bool) -> bool:
        try:
            return self._run.save_extras(self._coordinator, staged)
        except SafeSaveError:
            # The ranks have parted, but the writer has the weights, which may be nowhere else.
            if self._coordinator.broken and self._coordinator.leads and self._run.writes:
                atomic.remove_folder(staged)
                self._begin(staged)
                self._finish(snapshots, staged, is_modified, is_complete=False)
                self._commit(staged)
            raise

    def _begin(self, staged: Path) -> None:
        for target in self._run.targets:
            (staged / target.folder).mkdir(parents=True, exist_ok=True)
            # PEFT updates a model card that it finds.
            if card := edited_card(self._folder / target.folder):
                atomic.write_bytes(
                    staged / target.folder / names.MODEL_CARD, card.encode(errors="surrogateescape")
                )
            else:
                self._run.save_model_card(staged / target.folder)
            self._run.save_companions(staged / target.folder)

    def _finish(self, snapshots: Snapshots, staged: Path, is_modified: bool, is_complete: bool) -> None:
        run, self._proofs = self._run, {}
        for target, snapshot in snapshots.items():
            home = adapter_home(staged) / target.folder
            folders = [home / relative for relative in snapshot.folders.values()]
            if run.options.guard_trainer and all(map(weights_in, folders)):
                proofs = mend(run, target, snapshot, home, keep_sound=True)
            else:
                proofs = write(run, target, snapshot, home)
            is_modified |= any(p.digest != adapter_digest(p.record.tensors) for p in proofs.values())
            self._homes[target] = home.relative_to(staged)
            self._proofs.update({path.relative_to(staged): proof for path, proof in proofs.items()})
        self._written = {path.parent.relative_to(staged) for path in staged.rglob(names.CONFIG)}
        step, holds = _origin(run, snapshots)
        for target, snapshot in snapshots.items():
            home, is_edited = self._homes[target], edited_card(self._folder / target.folder) is not None
            add_loading_section(staged / home, self._folder / home, snapshot, step, is_edited=is_edited)
        digests = {path.as_posix(): proof.digest for path, proof in self._proofs.items()}
        holds = "modified" if is_modified else holds
        record = FinalRecord(
            step,
            holds,
            run.state.global_step,
            is_complete,
            digests,
            self._job.identity,
            self._job.began,
            self._ended,
            run.state.max_steps,
            tuple(files_in(staged)),
        )
        write_final_record(staged, record)

    def _commit(self, staged: Path) -> None:
        # Writers on several nodes may share one file system.
        if staged.exists():
            best = name_of(self._run.state.best_model_checkpoint)
            self._job.earlier.rescue([self._folder.absolute()], but_for=best)
            # PEFT would load an older safetensors file in place of a new pickle.
            weights = [
                path / name for path in self._proofs for name in (names.WEIGHTS, names.INITIAL_WEIGHTS)
            ]
            old = find_final_record(self._folder, ".")
            outputs = [home / names.OUTPUTS for home in self._homes.values()]
            written = [*weights, *outputs, *map(Path, old.files if old else ())]
            obsolete = [path for path in written if not (staged / path).exists()]
            try:
                commit_folder(staged, self._folder, last=names.FINAL_RECORD, obsolete=obsolete)
            except OSError as refusal:
                message = f"{refusal}. The final adapter is complete in {staged}: copy it from there now."
                raise fail(Code.WRITE_FAILED, message, file=self._folder) from refusal

    def _mend(self, snapshots: Snapshots) -> None:
        for target, snapshot in snapshots.items():
            mend(self._run, target, snapshot, self._folder / self._homes[target], keep_sound=True)

    def _require_intact(self) -> None:
        for path in self._proofs:
            if problems := errors_in(verify_adapter(self._folder / path).findings):
                raise failure(*problems)

    def _notice_others(self, home: Path) -> None:
        for folder in [home, *layout.subfolders(home)]:
            if layout.holds_adapter(folder) and folder.relative_to(self._folder) not in self._written:
                message = (
                    "This adapter is from an earlier run, and is left as it was. This run's are beside it."
                )
                self._run.warn_once(warning(Code.STALE_ADAPTER, message, file=folder))


def _final_view(run: RunContext, target: Target) -> ModelView:
    """A checkpoint looks at a part of a large base, and leaves the rest to the next. This one has no next."""
    view = run.view(target)
    watch_base(view, everything=True)
    return view


def _digests(snapshots: Snapshots) -> list[str]:
    return [f"{name} {state.digest}" for s in snapshots.values() for name, state in s.states.items()]


def _origin(run: RunContext, snapshots: Snapshots) -> tuple[int, Holds]:
    """The step that the live weights are from."""
    last = run.state.global_step
    if not (run.loads_best and run.state.best_model_checkpoint):
        return last, "last"
    best = Path(run.state.best_model_checkpoint)
    best_step = step_of(best) or getattr(run.state, "best_global_step", None) or last
    # A script's own loading may average checkpoints, or fail and only log it. Any other has been proven.
    if not run.has_own_best_loading or _holds(best, snapshots):
        return best_step, "best"
    return (last, "last") if _holds(run.checkpoint_folder, snapshots) else (best_step, "modified")


def _holds(checkpoint: Path, snapshots: Snapshots) -> bool:
    for target, snapshot in snapshots.items():
        for name, relative in snapshot.folders.items():
            weights = weights_in(adapter_home(checkpoint) / target.folder / relative)
            try:
                if weights is None or adapter_digest(describe_file(weights)) != snapshot.states[name].digest:
                    return False
            except Exception:  # A damaged pickle can raise anything.
                return False
    return True


@contextlib.contextmanager
def _logged_as(staged: Path, final: Path) -> Iterator[None]:
    """Warnings name the final folder, and nothing is called saved before it is there."""

    def rewrite(record: logging.LogRecord) -> bool:
        text = record.getMessage()
        record.msg, record.args = text.replace(str(staged), str(final)), ()
        return record.levelno > logging.INFO or str(staged) not in text

    logger.addFilter(rewrite)
    try:
        yield
    finally:
        logger.removeFilter(rewrite)
