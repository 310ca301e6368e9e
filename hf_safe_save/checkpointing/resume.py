"""Decides, before anything is loaded, where a run resumes and from which files. All ranks get the same plan.

1. Have the store find the run and its checkpoint: the one that was named, or the newest sound one.
2. Choose its files: the backend's own if they can be loaded here, else the portable ones, else raise.
3. Refuse a checkpoint of another model.

`restore` then loads it, and proves what was loaded.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from hf_safe_save.adapter.model_changes import config_changes
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.backends import Backend
from hf_safe_save.checkpointing.adapters import adapter_home
from hf_safe_save.checkpointing.context import RunContext, Target
from hf_safe_save.checkpointing.portable import PortableResume, describe_setup, read_fitting_index
from hf_safe_save.checkpointing.store.resuming import Search
from hf_safe_save.checkpointing.store.runs import Run, Wish
from hf_safe_save.distributed.coordinator import Coordinator, global_rank
from hf_safe_save.errors import SafeSaveError, fail, failure
from hf_safe_save.findings import Code, Finding, Severity, errors_in, sample, warning
from hf_safe_save.formats.trainer_state import read_trainer_state
from hf_safe_save.log import logger
from hf_safe_save.storage import atomic, layout, names
from hf_safe_save.verification.latest import list_checkpoints
from hf_safe_save.verification.resume_files import Origin, SavedFiles, apparent_origin
from hf_safe_save.verification.status import CheckpointStatus


@dataclass(frozen=True)
class ResumePlan:
    """How one `train()` resumes."""

    checkpoint: Path
    # None if the backend loads its own files.
    portable: PortableResume | None
    # True if the best checkpoint so far may be of another backend or world size.
    best_may_be_foreign: bool
    # New values for the loop's record of its best checkpoint, if that is no longer where it was saved.
    best_changes: dict[str, str | None] = field(default_factory=dict)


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


class Start(NamedTuple):
    """What a `train()` that was to resume has found."""

    run: Run
    # None if there is no checkpoint.
    plan: ResumePlan | None
    # With `auto_resume`, the run's final adapter, if it has one.
    final: Path | None
    # What came from the mirror for it.
    downloaded: list[Path]


def plan_resume(run: RunContext, directory: Path, wish: Wish, max_steps: int) -> Start:
    """All ranks call this. Raises if there are checkpoints, and the run cannot go on from any.

    `max_steps` is 0 if it is not known yet.
    """
    with run.coordinate("resume") as coordinator:
        search = Search(
            replace(run.settings, directory=directory), coordinator, wish, auto_resume=run.options.auto_resume
        )
        with undoing_downloads(search.downloaded):
            found = search.find()
            plan = _plan_for(run, coordinator, search, found) if found else None
            final = search.find_final(found, max_steps) if run.options.auto_resume else None
    return Start(search.run, plan, final, search.downloaded)


@contextlib.contextmanager
def undoing_downloads(downloaded: list[Path]) -> Iterator[None]:
    """What turns out to be of another model must not stay, or output_dir would be taken for that run's."""
    try:
        yield
    except SafeSaveError as error:
        if any(finding.code is Code.MODEL_CHANGED for finding in error.findings):
            for folder in downloaded:
                atomic.remove_folder(folder)
        raise


def _plan_for(
    run: RunContext, coordinator: Coordinator, search: Search, found: CheckpointStatus
) -> ResumePlan:
    if coordinator.from_leader(lambda: not found.is_a_trainers):
        message = (
            "A Checkpointer wrote this checkpoint, and a Trainer cannot resume it. Use a new output_dir."
        )
        raise fail(Code.NOT_RESUMABLE, message, file=found.path)
    _warn_of_changes(run, coordinator, found)
    chosen, portable = found.path, choose_files(run, coordinator, found.files)
    require_same_configs(run, coordinator, chosen)
    is_moved = is_in_earlier(chosen)
    best = coordinator.from_leader(lambda: _best_of(chosen)) if run.loads_best or is_moved else None
    is_sought = best and (is_moved or run.options.mirror is not None)
    changes = _fetch_best(run, coordinator, search, Path(best), chosen) if best and is_sought else {}
    best = changes.get("best_model_checkpoint", best)
    is_foreign = portable is not None or coordinator.from_leader(lambda: _is_foreign(run, best))
    return ResumePlan(chosen, portable, is_foreign, changes)


def is_in_earlier(checkpoint: Path) -> bool:
    """Whether it was moved out of the way of a later run."""
    return layout.real(checkpoint).parent.parent.name == names.EARLIER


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


def _fetch_best(
    run: RunContext, coordinator: Coordinator, search: Search, recorded: Path, resumed: Path
) -> dict[str, str | None]:
    """Downloads the best checkpoint if it must. Gives what to change in the loop's record of it."""
    # Its old path may be another run's by now.
    is_moved, beside = is_in_earlier(resumed), resumed.with_name(recorded.name)
    own = beside if is_moved and coordinator.from_leader(beside.is_dir) else search.fetch(recorded.name)
    if own:
        return {} if own == recorded else {"best_model_checkpoint": str(own)}
    # Its adapter may load, although it cannot be resumed.
    if not is_moved and coordinator.from_leader(recorded.is_dir):
        return {}
    message = "The best checkpoint so far is lost or damaged, so the best is chosen among the later ones."
    run.warn_once(warning(Code.RESUME_INEXACT, message, file=recorded))
    return dict.fromkeys(("best_metric", "best_global_step", "best_model_checkpoint"))


def _warn_of_changes(run: RunContext, coordinator: Coordinator, status: CheckpointStatus) -> None:
    for finding in status.state_warnings() if coordinator.leads else ():
        run.warn_once(finding)
    if status.awaits_seal:
        message = "It was copied or interrupted before it was sealed. Other callbacks' files may be missing."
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
        advice = f" Those of {undamaged.path} are undamaged: resume from there." if undamaged else ""
        raise fail(Code.PORTABLE_DAMAGED, message + advice, file=checkpoint)


def _best_of(checkpoint: Path) -> str | None:
    best = read_trainer_state(checkpoint).get("best_model_checkpoint")
    return best if isinstance(best, str) else None


def _is_foreign(run: RunContext, best: str | None) -> bool:
    return best is not None and any(examine_best(run.backend, CheckpointStatus(Path(best))))
