"""When training begins: try now what a save will need later, and say what the user should know."""

from __future__ import annotations

from pathlib import Path

from hf_safe_save.adapter.base_check import check_base, forget_unless_shared
from hf_safe_save.adapter.history import history_of
from hf_safe_save.adapter.live_base import changed_buffers, remember_buffers, running_statistics
from hf_safe_save.adapter.model_changes import resumed_in
from hf_safe_save.adapter.snapshot import take_snapshot
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.adapter.warnings import adapter_warnings, tokenizer_warnings
from hf_safe_save.checkpointing.context import RunContext, Target
from hf_safe_save.checkpointing.progress import Records
from hf_safe_save.checkpointing.resume import adapter_folders, announce
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code, warning


def rehearse_save(
    run: RunContext, coordinator: Coordinator, target: Target, resumed_from: Path | None
) -> Records:
    """Gathers the adapters and checks the base. All ranks call this; writers get the adapters that learn."""
    forget_unless_shared(coordinator, history_of(target.root))
    view = coordinator.agree(lambda: _first_view(run, target))
    adapters, folders = list(view.plan.adapters), list(adapter_folders(view, target, resumed_from).values())
    resumed = coordinator.agree(lambda: resumed_in(folders) if resumed_from else None)
    snapshot = take_snapshot(coordinator, view, adapters, run.writes or coordinator.leads)
    announce(run, check_base(coordinator, view, snapshot, resumed, is_before_training=True))
    first_plan, view = view.plan, coordinator.agree(lambda: run.view(target))
    if coordinator.decide(lambda: view.plan is not first_plan, any):
        snapshot = take_snapshot(coordinator, view, adapters, run.writes)
    learning = [
        adapter
        for adapter in view.active_adapters() or view.plan.adapters
        if any(view.shard(name).trainable for name in _own_tensors(view, adapter))
    ]
    if not learning:
        message = (
            "Nothing in the active adapter is trainable, so every save will hold the weights it has now. "
            "Load it with is_trainable=True, or call set_adapter() on it after loading other adapters."
        )
        run.warn_once(warning(Code.NOTHING_TRAINABLE, message))
    buffers = running_statistics(view) if run.options.contents.save_trained_base_weights else []
    if coordinator.leads:
        findings = adapter_warnings(view, adapters, sorted({*buffers, *changed_buffers(view)}))
        for finding in findings + tokenizer_warnings(view, run.processing_class):
            view.history.warn_once(finding)
    return {(target.folder, name): snapshot.states[name].record for name in learning if run.writes}


def _own_tensors(view: ModelView, adapter: str) -> set[str]:
    plan = view.plan.adapters[adapter]
    return set(plan.needs) - {plan.sources[key] for key in plan.base_keys}


def _first_view(run: RunContext, target: Target) -> ModelView:
    view = run.view(target)
    subdir = run.options.subdir
    if subdir is not None and Path(subdir).parts[0] in view.folders().values():
        raise fail(
            Code.BAD_ARGUMENT, f"subdir={subdir!r} is the folder of the adapter of that name. Choose another."
        )
    remember_buffers(view)
    view.history.drift_cause = run.drift_cause
    return view
