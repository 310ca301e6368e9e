"""Decides, before anything is loaded, where a run resumes and from which files. All ranks get the same plan.

1. Choose the checkpoint: the newest whose `CheckpointStatus` is good on every node, or the one named.
2. Choose its files: the backend's own if they can be loaded here, else the portable ones, else raise.
3. Refuse a checkpoint of another model.

`restore` then loads it, and proves what was loaded.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from hf_safe_save.adapter.model_changes import config_changes
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.backends import Backend
from hf_safe_save.checkpointing.adapters import adapter_home
from hf_safe_save.checkpointing.context import RunContext, Target
from hf_safe_save.checkpointing.portable import PortableResume, describe_setup, read_fitting_index
from hf_safe_save.checkpointing.retention import settle_replaced
from hf_safe_save.distributed.coordinator import Coordinator, global_rank
from hf_safe_save.errors import SafeSaveError, fail, failure
from hf_safe_save.findings import Code, Finding, Severity, errors_in, sample, warning
from hf_safe_save.formats.trainer_state import read_trainer_state
from hf_safe_save.log import logger
from hf_safe_save.storage import layout, names
from hf_safe_save.storage.hashing import share_of
from hf_safe_save.verification.latest import choose_among, list_checkpoints, newest_first
from hf_safe_save.verification.resume_files import Origin, SavedFiles, apparent_origin
from hf_safe_save.verification.status import CheckpointStatus, Verdict


@dataclass(frozen=True)
class ResumePlan:
    """How one `train()` resumes."""

    checkpoint: Path
    # None if the backend loads its own files.
    portable: PortableResume | None
    # True if the best checkpoint so far may be of another backend or world size.
    best_may_be_foreign: bool


class ForeignBest(NamedTuple):
    """The reasons why the loop's own loading of the best checkpoint may not do."""

    # It has portable files of another setup, which may hold weights that no other file does.
    is_saved_elsewhere: bool
    # DeepSpeed or FSDP would find no files of their own in it.
    lacks_backend_files: bool


class _NodeView(NamedTuple):
    """What one node sees of a checkpoint's files, set against this run's backend. Disks may differ."""

    saved_by: str
    world_size: int | None
    # These four are about the backend's own files.
    is_undamaged: bool
    has_optimizer_state: bool
    has_same_format: bool
    has_expected_names: bool
    # Settings that were on then or are on now, but not both.
    reordered_by: list[str]
    has_portable: bool
    was_portable: bool
    random_states: list[str]
    changed: list[str]


def plan_resume(
    run: RunContext, directory: Path, requested: bool | str | os.PathLike[str]
) -> ResumePlan | None:
    """All ranks call this. `requested` is a checkpoint, or True for the newest in `directory`.

    None if the newest was asked for and there is none at all.
    """
    named = None if isinstance(requested, bool) else Path(requested)
    with run.coordinate("resume") as coordinator:
        coordinator.in_turn(run.writes, lambda: _settle(directory, named))
        judge = _Judge(run, coordinator)
        chosen = judge.newest(directory) if named is None else judge.named(directory, named)
        if chosen is None:
            return None
        _warn_of_changes(run, coordinator, judge.read[chosen])
        portable = choose_files(run, coordinator, judge.read[chosen].files)
        require_same_configs(run, coordinator, chosen)
        is_foreign = portable is not None or coordinator.from_leader(lambda: _had_foreign_best(run, chosen))
    return ResumePlan(chosen, portable, is_foreign)


def read_together(coordinator: Coordinator, checkpoint: Path) -> CheckpointStatus:
    """All ranks call this. Each checks the files that are named after it, as it is about to load them.

    Each node's first rank reads the others when it asks about them.
    """
    status = CheckpointStatus(checkpoint)
    files = status.files

    def read_share() -> dict[str, bool]:
        # A file that cannot be read is left to the first rank, which says why.
        with contextlib.suppress(OSError):
            files.changed_for_resuming(share_of(checkpoint, coordinator.rank, coordinator.size))
        return files.intact

    found = coordinator.decide(read_share, lambda shares: {k: v for s in shares for k, v in s.items()})
    files.intact.update(found)
    return status


def choose_files(run: RunContext, coordinator: Coordinator, files: SavedFiles) -> PortableResume | None:
    """All ranks call this. None if the backend's own files are to be loaded. Raises if no files will do."""
    checkpoint = files.folder
    answers: list[Any] = coordinator.decide(
        lambda: _look(run.backend, files) if run.leads_node else None, list
    )
    nodes = [_NodeView(*answer) for answer in answers if answer] or [_look(run.backend, files)]
    is_portable = _needs_portable(run, coordinator, files, nodes)
    if not any(node.has_portable for node in nodes):
        return None
    index = read_fitting_index(run, coordinator, checkpoint, is_needed=is_portable)
    if not is_portable or index is None:
        return None
    ranks = range(run.world_size)
    wanted = {f"rng_state_{rank}.pth" for rank in ranks} if len(ranks) > 1 else {"rng_state.pth"}
    present = {name for node in nodes for name in node.random_states}
    return PortableResume(checkpoint, index, present == wanted and all(node.is_undamaged for node in nodes))


def require_same_configs(run: RunContext, coordinator: Coordinator, checkpoint: Path | None) -> None:
    """Refuses adapters whose arithmetic is not the checkpoint's.

    All ranks call this, if possible before tensors are loaded that may not fit.
    """
    # On every rank, as a view leaves its mark on what later saves hold.
    views = coordinator.agree(lambda: [run.view(target) for target in run.targets])

    def compare() -> list[dict[str, Any]]:
        return [
            finding.to_dict()
            for target, view in zip(run.targets, views, strict=True)
            for adapter, folder in adapter_folders(view, target, checkpoint).items()
            for finding in config_changes(view, adapter, folder)
        ]

    announce(run, map(Finding.from_dict, coordinator.from_leader(compare)))


def adapter_folders(view: ModelView, target: Target, checkpoint: Path | None) -> dict[str, Path]:
    """Where `checkpoint` has, or would have, each of the live adapters."""
    if checkpoint is None:
        return {}
    home = adapter_home(checkpoint) / target.folder
    return {name: home / relative for name, relative in view.folders().items()}


def announce(run: RunContext, findings: Iterable[Finding]) -> None:
    """Raises or logs how the model has changed, as `on_changed_model` says. All ranks pass the same."""
    findings = list(findings)
    if run.options.on_changed_model == "raise" and (errors := errors_in(findings)):
        raise failure(*errors)
    for finding in findings:
        if finding.severity is not Severity.INFO:
            run.warn_once(replace(finding, severity=Severity.WARNING))
        elif global_rank() == 0:
            logger.info("%s", finding)


def examine_best(backend: Backend, best: CheckpointStatus) -> ForeignBest:
    """Sets the best checkpoint against this run's backend. Reads only the ends of files."""
    files = best.files
    is_same_setup = files.origin == _origin_of_run(backend)
    is_saved_elsewhere = files.has_portable and not is_same_setup
    if not backend.loads_own_files or not best.path.is_dir():
        return ForeignBest(is_saved_elsewhere, False)
    is_own = is_same_setup and not files.backend_obstacles() and backend.finds_its_files(best.path)
    # Saved without us, the adapter beside a backend's own files may be empty.
    lacks_files = not layout.holds_backend_files(best.path) or (not is_own and best.seal is not None)
    return ForeignBest(is_saved_elsewhere, lacks_files)


class _Judge:
    """Gives every rank the same verdict on a checkpoint: the worst that any node comes to on its disk."""

    def __init__(self, run: RunContext, coordinator: Coordinator) -> None:
        self._leads_node, self._coordinator = run.leads_node, coordinator
        # What has been read of each checkpoint so far, so that nothing is read twice.
        self.read: dict[Path, CheckpointStatus] = {}

    def verdict(self, checkpoint: Path) -> Verdict:
        status = self.read[checkpoint] = read_together(self._coordinator, checkpoint)
        return Verdict(
            *self._coordinator.decide(lambda: status.verdict if self._leads_node else None, _worst)
        )

    def newest(self, directory: Path) -> Path | None:
        candidates = self._coordinator.from_leader(lambda: [path.name for path in newest_first(directory)])
        chosen, skipped = choose_among((directory / name for name in candidates), self.verdict)
        if chosen is None and skipped:
            reasons = "; ".join(f"{path.name}: {reason}" for path, reason in skipped)
            message = (
                f"None of the checkpoints can be resumed ({reasons}). `hf-safe-save verify` says more. To "
                "start again from step 0, call train() without resume_from_checkpoint."
            )
            raise fail(Code.NOT_RESUMABLE, message, file=directory)
        if self._coordinator.leads and chosen is not None:
            for path, reason in skipped:
                logger.warning("Skipped %s: %s.", path, reason)
            logger.info("Resuming from %s", chosen)
        return chosen

    def named(self, directory: Path, checkpoint: Path) -> Path:
        if layout.real(checkpoint.parent) == layout.real(directory / names.REPLACED):
            # `latest` named it where it waited, and it has just been put back.
            checkpoint = directory / checkpoint.name
        if obstacle := self.verdict(checkpoint).obstacle:
            advice = self._coordinator.from_leader(lambda: _instead_of(checkpoint))
            message = f"The checkpoint cannot be resumed: {obstacle}.{advice}"
            raise fail(Code.NOT_RESUMABLE, message, file=checkpoint)
        return checkpoint


def _worst(answers: list[Any]) -> Verdict:
    found = {rank: Verdict(*answer) for rank, answer in enumerate(answers) if answer}
    for rank, verdict in found.items():
        if verdict.obstacle:
            return Verdict(f"on the node of rank {rank}, {verdict.obstacle}") if rank else verdict
    return next((verdict for verdict in found.values() if verdict.doubt), Verdict())


def _settle(directory: Path, named: Path | None) -> None:
    """Of a checkpoint and the one that it was to replace, keeps the one that `latest` would take."""

    def choose(successor: Path, old: Path) -> Path | None:
        is_old_named = named is not None and layout.real(named) == layout.real(old)
        return choose_among([old, successor] if is_old_named else [successor, old]).checkpoint

    settle_replaced(directory, choose)


def _instead_of(refused: Path) -> str:
    newest = choose_among(path for path in newest_first(refused.parent) if path != refused).checkpoint
    advice = f" The newest one that can is {newest}." if newest else ""
    if (refused / names.CONFIG).exists():
        advice += " To go on from a sound adapter alone, load it with is_trainable=True and start a new run."
    return advice


def _warn_of_changes(run: RunContext, coordinator: Coordinator, status: CheckpointStatus) -> None:
    for finding in status.state_warnings() if coordinator.leads else ():
        run.warn_once(finding)
    if status.awaits_callbacks:
        message = (
            "This checkpoint was copied or interrupted while other callbacks ran. Their files may be missing."
        )
        run.warn_once(warning(Code.CHECKPOINT_INCOMPLETE, message, file=status.path))


def _origin_of_run(backend: Backend) -> Origin:
    return Origin(backend.name, backend.setup.world_size)


def _look(backend: Backend, files: SavedFiles) -> _NodeView:
    checkpoint, seal, changed = files.folder, files.seal, files.changed_for_resuming()
    return _NodeView(
        *files.origin,
        is_undamaged=not changed and not files.backend_obstacles(),
        has_optimizer_state=files.has_optimizer_state,
        # Not by the seal: FSDP that the Trainer does not know of leaves plain files.
        has_same_format=apparent_origin(checkpoint).backend.startswith(backend.file_format),
        has_expected_names=backend.finds_its_files(checkpoint),
        reordered_by=sorted(set(seal.ordered_by) ^ set(backend.ordered_by)) if seal else [],
        has_portable=files.has_portable,
        was_portable=files.was_portable,
        random_states=[path.name for path in checkpoint.glob("rng_state*.pth")],
        changed=changed,
    )


def _needs_portable(
    run: RunContext, coordinator: Coordinator, files: SavedFiles, nodes: list[_NodeView]
) -> bool:
    backend, first = run.backend, nodes[0]
    then = Origin(first.saved_by, max(node.world_size or 0 for node in nodes) or None)
    now = _origin_of_run(backend)
    is_usable = all(n.is_undamaged for n in nodes) and first.has_optimizer_state and not first.reordered_by
    if is_usable and then == now and first.has_expected_names:
        return False
    # In doubt the backend can: its own error is better than a false alarm.
    backend_can = (
        first.has_same_format and backend.can_load(*then)
        if first.has_optimizer_state
        else backend.resumes_without_optimizer_state
    )
    if all(node.was_portable for node in nodes):
        try:
            coordinator.agree(lambda: _require_portable_files(files, then, now) if run.leads_node else None)
        except SafeSaveError:
            if backend_can and is_usable and not coordinator.broken:
                return False
            raise
        return True
    if changed := sorted({name for node in nodes for name in node.changed}):
        # Only without the guard, which would have passed this checkpoint over.
        message = f"{sample(changed)} changed after it was saved. `hf-safe-save latest` names one to take."
        raise fail(Code.NOT_RESUMABLE, f"The checkpoint cannot be resumed: {message}", file=files.folder)
    if not backend_can:
        message = (
            f"The checkpoint was saved {describe_setup(*then)}, and its optimizer state cannot be loaded "
            f"{describe_setup(*now)}. Only checkpoints saved with SafeAdapterSave(portable=True) resume on "
            "another backend or world size. Resume once as it was saved, with portable=True, and go on from "
            "the next checkpoint; or load the adapter with is_trainable=True and start a new run."
        )
        raise fail(Code.BACKEND_CHANGED, message, file=files.folder)
    if first.reordered_by:
        message = (
            f"The checkpoint was saved with another {', '.join(first.reordered_by)}, so DeepSpeed would load "
            "its weights and optimizer state into the wrong parameters. Set it back. Checkpoints saved with "
            "SafeAdapterSave(portable=True) resume with either."
        )
        raise fail(Code.BACKEND_CHANGED, message, file=files.folder)
    return False


def _require_portable_files(files: SavedFiles, then: Origin, now: Origin) -> None:
    checkpoint = files.folder
    if obstacles := files.portable_obstacles():
        others = (c for c in list_checkpoints(checkpoint.parent)[::-1] if c.path != checkpoint and c.finished)
        undamaged = next((c for c in others if c.files.has_undamaged_portable), None)
        message = (
            f"The checkpoint was saved {describe_setup(*then)}. Resuming {describe_setup(*now)} needs "
            f"its portable files, but {'; '.join(obstacles)}. Nothing was loaded."
        )
        advice = f" Those of {undamaged.path} are whole: resume from there." if undamaged else ""
        raise fail(Code.PORTABLE_DAMAGED, message + advice, file=checkpoint)


def _had_foreign_best(run: RunContext, checkpoint: Path) -> bool:
    best = read_trainer_state(checkpoint).get("best_model_checkpoint") if run.loads_best else None
    return isinstance(best, str) and any(examine_best(run.backend, CheckpointStatus(Path(best))))
