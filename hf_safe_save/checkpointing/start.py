"""When training begins: try now what a save will need later, and say what the user should know."""

from __future__ import annotations

from pathlib import Path

from hf_safe_save.adapter.base_check import check_base, forget_unless_shared
from hf_safe_save.adapter.history import history_of
from hf_safe_save.adapter.live_base import changed_buffers, remember_buffers, running_statistics
from hf_safe_save.adapter.model_changes import Resumed, resumed_in
from hf_safe_save.adapter.snapshot import Snapshot, take_snapshot
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.adapter.warnings import adapter_warnings, caveats_of, tokenizer_warnings
from hf_safe_save.checkpointing.context import RunContext, Target
from hf_safe_save.checkpointing.own_base import fetch_own_base, write_own_base
from hf_safe_save.checkpointing.progress import Records
from hf_safe_save.checkpointing.resume import adapter_folders, announce
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code, Finding, errors_in, warning
from hf_safe_save.storage.layout import real
from hf_safe_save.storage.remote import Storage
from hf_safe_save.verification.merged import check_merged


def rehearse_save(
    run: RunContext, coordinator: Coordinator, target: Target, resumed_from: Path | None
) -> Records:
    """Gathers the adapters and checks the base. All ranks call this; writers get the adapters that learn."""
    history = history_of(target.root)
    forget_unless_shared(coordinator, history)
    view = coordinator.agree(lambda: _first_view(run, target))
    adapters, folders = list(view.plan.adapters), list(adapter_folders(view, target, resumed_from).values())
    resumed = coordinator.agree(lambda: resumed_in(folders) if resumed_from else None)
    snapshot = take_snapshot(coordinator, view, adapters, run.writes or coordinator.leads)
    _settle_base(run, coordinator, target, view, snapshot, resumed)
    first_plan, view = view.plan, coordinator.agree(lambda: run.view(target))
    is_converted = any(map(history.initial_factors, adapters))
    if coordinator.decide(lambda: view.plan is not first_plan or is_converted, any):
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
    loads_adapter_file = run.loads_best and not (run.has_own_best_loading or run.backend.loads_own_files)
    for adapter in learning if loads_adapter_file else ():
        if getattr(view.model.peft_config[adapter], "prefix_projection", False):
            message = (
                "The file of a projected prefix cannot be loaded back into the model that trains it, so "
                "load_best_model_at_end=True would fail when training ends. Set it to False, and afterwards "
                "load the best checkpoint with PeftModel.from_pretrained(base_model, <path>)."
            )
            raise fail(Code.UNSUPPORTED_SETUP, message)
    buffers = running_statistics(view) if run.options.contents.save_trained_base_weights else []

    def tell() -> None:
        saved = sorted({*buffers, *changed_buffers(view)})
        # A run that has trained already is not kept from going on.
        if run.options.on_changed_model == "raise" and resumed is None:
            _require_config_to_fit(
                view, [c for adapter in adapters for c in caveats_of(view, adapter, saved)]
            )
        for finding in adapter_warnings(view, adapters, saved) + tokenizer_warnings(
            view, run.processing_class
        ):
            view.history.warn_once(finding)

    coordinator.from_leader(tell)
    return {(target.folder, name): snapshot.states[name].record for name in learning if run.writes}


def _require_config_to_fit(view: ModelView, caveats: list[Finding]) -> None:
    """Refuses an adapter that its own config would not build again."""
    assert view.history.base is not None
    # Whoever loads it on a base of another structure has code to run first, of which the config says nothing.
    if view.history.base.differences:
        return
    for finding in caveats:
        # The same goes for a head that the script has replaced.
        is_head = bool(finding.tensors) and all(".modules_to_save." in name for name in finding.tensors)
        if finding.code in (Code.CONFIG_DIFFERS, Code.SCALING_DIFFERS) and not is_head:
            advice = 'To train it all the same, pass on_changed_model="warn" to SafeAdapterSave.'
            raise fail(finding.code, f"{finding.message} {advice}", tensors=finding.tensors)


def _settle_base(
    run: RunContext,
    coordinator: Coordinator,
    target: Target,
    view: ModelView,
    snapshot: Snapshot,
    resumed: Resumed | None,
) -> None:
    """Checks the base, and writes it into output_dir if the adapter cannot do without."""
    history, may_write = view.history, run.options.contents.save_trained_base_weights
    name, found = coordinator.from_leader(lambda: _own_base_of(run, resumed))
    if resumed and name:
        history.own_base = Path(found) if found else None
        resumed = resumed._replace(own_base=history.own_base)
    elif (earlier := history.own_base) and not coordinator.from_leader(earlier.is_dir):
        # An earlier run of this process wrote it, and its output_dir has been moved since.
        history.own_base = history.base = None
    notices = check_base(
        coordinator, view, snapshot, resumed, is_before_training=True, may_write_base=may_write
    )
    announce(run, notices)
    assert history.base is not None
    own, is_changed = history.own_base, history.base.needs_own_base
    # The checkpoints in this folder must not depend on another run's.
    is_elsewhere = coordinator.from_leader(
        lambda: own is not None and real(own.parent) != real(run.directory)
    )
    if is_changed or (is_elsewhere and may_write):
        is_same = not errors_in(notices) and not (own and is_changed)
        history.own_base = write_own_base(
            run, coordinator, view, (own.name if own else name) if is_same else None
        )
        history.plans.clear()
        view = coordinator.agree(lambda: run.view(target))
        check_base(coordinator, view, snapshot)


def _own_base_of(run: RunContext, resumed: Resumed | None) -> tuple[str | None, str | None]:
    """The name of the base that the resumed run wrote for itself, and its folder if that can be had."""
    name = resumed.base.own_folder if resumed and resumed.base else None
    if resumed is None or name is None:
        return None, None
    here = (run.directory / name).absolute()
    if resumed.own_base is None and not here.exists() and run.options.mirror is not None:
        fetch_own_base(Storage(run.options.mirror), here)
    # A damaged one is written again, if the script has made the same base.
    sound = (path for path in (here, resumed.own_base) if path and not errors_in(check_merged(path)))
    return name, next(map(str, sound), None)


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
