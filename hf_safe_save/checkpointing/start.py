"""When training begins: try now what a save will need later, and say what the user should know."""

from __future__ import annotations

import uuid
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedModel

from hf_safe_save.adapter.base_check import check_base, forget_unless_shared
from hf_safe_save.adapter.history import history_of
from hf_safe_save.adapter.live_base import changed_buffers, remember_buffers, running_statistics
from hf_safe_save.adapter.model_changes import resumed_in
from hf_safe_save.adapter.peft_root import unwrap
from hf_safe_save.adapter.snapshot import take_snapshot
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.adapter.warnings import adapter_warnings, tokenizer_warnings
from hf_safe_save.checkpointing import portability
from hf_safe_save.checkpointing.context import RunContext, Target, batches_per_epoch
from hf_safe_save.checkpointing.same_model import (
    adapter_folders,
    announce,
    notice_learning_rate,
    require_same_configs,
)
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code, warning
from hf_safe_save.integrations.transformers.callers import resumed_from
from hf_safe_save.storage import atomic, names


def refuse_unsupported(run: RunContext) -> None:
    config = run.deepspeed_config() or {}
    zero = run.zero_config()
    engine = getattr(run.trainer, "model_wrapped", run.model)
    setups = {
        "NVMe offload of parameters (offload_param)": (zero.get("offload_param") or {}).get("device")
        == "nvme",
        "ZeRO's quantized weights (zero_quantized_weights)": zero.get("zero_quantized_weights"),
        "ZeRO's quantized weights (zero_quantized_nontrainable_weights)": zero.get(
            "zero_quantized_nontrainable_weights"
        ),
        "DeepSpeed's tensor parallelism (autotp_size)": config.get("tensor_parallel", {}).get(
            "autotp_size", 0
        )
        > 1,
        "DeepSpeed's pipeline parallelism": type(unwrap(engine)).__name__ == "PipelineModule",
        "XLA": run.args.device.type == "xla",
    }
    if found := [name for name, is_used in setups.items() if is_used]:
        message = f"Saves cannot be proven under {found[0]}. Turn it off, or train without SafeAdapterSave."
        raise fail(Code.UNSUPPORTED_SETUP, message)


def begin(run: RunContext, coordinator: Coordinator, optimizer: Any) -> None:
    """Every rank calls this."""
    coordinator.agree(lambda: refuse_unsupported(run))
    run.memory.run_id = coordinator.from_leader(lambda: uuid.uuid4().hex)
    run.memory.progress.before_step(optimizer)
    remember_best(run)
    checkpoint = resumed_from(run.trainer) if run.state.global_step > 0 else None
    if run.state.global_step > 0:
        require_same_configs(run, coordinator, checkpoint)
        notice_learning_rate(run, optimizer)
    for target in run.targets:
        _try_gather(run, coordinator, target, checkpoint)
    coordinator.in_turn(
        run.writes, lambda: _clear_temporaries(run.directory()) if run.output_dir().enter() else None
    )
    coordinator.agree(lambda: _try_folder(run.directory()) if run.writes else None)
    portability.check_at_start(run, coordinator, optimizer)
    if not run.memory.outside_is_handled and (outside := _trained_outside(run, optimizer)):
        message = (
            f"{len(outside)} trained parameters lie outside the PEFT model, and the Trainer does not save "
            "them. Save them yourself, or move them into the base model and list them in modules_to_save."
        )
        run.warn_once(warning(Code.TRAINED_NOT_SAVED, message, tensors=outside))


def remember_best(run: RunContext) -> None:
    fields = ("best_metric", "best_global_step", "best_model_checkpoint")
    run.memory.best = {name: getattr(run.state, name) for name in fields if hasattr(run.state, name)}


def _clear_temporaries(directory: Path) -> None:
    """Only our own folders: an unrelated job may be saving elsewhere under the same output_dir."""
    atomic.clear_temporaries(directory)
    for pattern in ("checkpoint-*", names.FINAL_ADAPTER, names.FAILED):
        for path in directory.glob(f"{pattern}/**/{names.TEMPORARY_PREFIX}*"):
            atomic.clear_temporaries(path.parent, all_abandoned=True)


def _try_folder(directory: Path) -> None:
    with atomic.Transaction() as transaction:
        transaction.stage_chunks(directory / names.SEAL, [b"Is this folder writable?"])


def _try_gather(run: RunContext, coordinator: Coordinator, target: Target, checkpoint: Path | None) -> None:
    forget_unless_shared(coordinator, history_of(target.root))
    view = coordinator.agree(lambda: _first_view(run, target))
    adapters, folders = list(view.plan.adapters), list(adapter_folders(view, target, checkpoint).values())
    resumed = coordinator.agree(lambda: resumed_in(folders) if checkpoint else None)
    snapshot = take_snapshot(coordinator, view, adapters, run.writes or coordinator.leads)
    announce(run, check_base(coordinator, snapshot, resumed, is_before_training=True))
    view = coordinator.agree(lambda: run.view(target))
    if coordinator.decide(lambda: view.plan is not snapshot.view.plan, any):
        snapshot = take_snapshot(coordinator, view, adapters, run.writes)
    learning = [
        adapter
        for adapter in view.active_adapters() or view.plan.adapters
        if any(view.held(name).trainable for name in _own_tensors(view, adapter))
    ]
    for adapter in learning if run.writes else ():
        run.memory.progress.watch((target.folder, adapter), snapshot.images[adapter].record)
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
    view.history.drift_cause = _drift_cause(run)
    return view


def _drift_cause(run: RunContext) -> str | None:
    """4.46 steps by its count of batches in the run, and averages gradients by its count in the epoch."""
    if not (transformers.__version__.startswith("4.46.") and run.backend() == "ddp"):
        return None
    batches, accumulated = batches_per_epoch(run.trainer), run.args.gradient_accumulation_steps
    if accumulated == 1 or (batches is not None and batches % accumulated == 0):
        return None
    return (
        "Each rank is training its own copy: after an epoch whose batches gradient_accumulation_steps does "
        "not divide, transformers 4.46 steps on gradients that it has not averaged. Upgrade transformers."
    )


def _trained_outside(run: RunContext, optimizer: Any) -> list[str]:
    inside = {id(p) for target in run.targets for p in target.root.model.parameters()}
    outer = unwrap(run.model)
    trained = {n: p for n, p in outer.named_parameters() if p.requires_grad and id(p) not in inside}
    saved = set(outer.state_dict()) if trained and _saves_state_dict(run, outer) else set()
    outside = [name for name in trained if name not in saved]
    # DeepSpeed's and FSDP's optimizers hold flat tensors of their own making.
    if run.backend() in ("single", "ddp"):
        known = {id(p) for p in run.model.parameters()}
        foreign = [
            p for g in getattr(optimizer, "param_groups", ()) for p in g["params"] if id(p) not in known
        ]
        outside += [
            f"a parameter of shape {list(p.shape)} in the optimizer" for p in foreign if p.requires_grad
        ]
    return outside


def _saves_state_dict(run: RunContext, outer: Any) -> bool:
    """Whether the Trainer, given a wrapper around the PEFT model, writes all of the wrapper's state."""
    if (
        isinstance(outer, PreTrainedModel)
        and type(outer).save_pretrained is not PreTrainedModel.save_pretrained
    ):
        return False
    if run.backend() == "zero3":
        return bool(run.zero_config().get("stage3_gather_16bit_weights_on_model_save"))
    plugin = getattr(getattr(getattr(run.trainer, "accelerator", None), "state", None), "fsdp_plugin", None)
    return plugin is None or "FULL_STATE_DICT" in str(plugin.state_dict_type)
