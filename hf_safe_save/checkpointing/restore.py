"""Loads a checkpoint's adapters, and proves afterwards that the live ones are those, whoever loaded them.

This serves a resume, which `resume` has planned, and the loading of the best checkpoint when training ends.
"""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import Any

import peft

from hf_safe_save.adapter.restore import Differences, SavedAdapter, find_differences, put_right
from hf_safe_save.adapter.shadow_model import key_prefix
from hf_safe_save.adapter.state import load_as_trained
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.checkpointing import resume
from hf_safe_save.checkpointing.adapters import adapter_home
from hf_safe_save.checkpointing.context import RunContext, Target
from hf_safe_save.checkpointing.portable import load_beyond_adapters
from hf_safe_save.checks.completeness import may_be_a_wrong_task
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.errors import fail, failure
from hf_safe_save.findings import Code, errors_in, warning
from hf_safe_save.log import logger
from hf_safe_save.storage import layout
from hf_safe_save.verification.adapter import examine
from hf_safe_save.verification.status import CheckpointStatus


def load_adapters(run: RunContext, checkpoint: Path) -> bool:
    """In place of the Trainer's loading, which takes every subfolder for an adapter and casts to fp32.

    Each rank calls this by itself. False if the checkpoint holds none of the live adapters.
    """
    (target,) = run.targets
    model, view = target.root.model, run.view(target)
    files = _weights_files(view, checkpoint)
    for adapter, weights in files.items():
        tensors = {
            key.removeprefix(key_prefix(model)): value for key, value in load_as_trained(weights).items()
        }
        try:
            with _made_active(model, adapter):
                peft.set_peft_model_state_dict(model, tensors, adapter_name=adapter)
        except (RuntimeError, KeyError) as error:
            method = model.peft_config[adapter].peft_type.value
            reason = " ".join(str(error).split())[:600]
            message = f"PEFT cannot load this file into the live {method} adapter {adapter!r}: {reason}"
            raise fail(Code.RESTORED_WRONGLY, message, file=weights) from error
    if files:
        load_added_adapters(run, checkpoint)
    return bool(files)


def load_added_adapters(run: RunContext, checkpoint: Path) -> None:
    """Those that the run added while it trained. Anything else in a subfolder is not the model's."""
    (target,) = run.targets
    model, seal = target.root.model, CheckpointStatus(checkpoint).seal
    for sealed in seal.adapters if seal else ():
        if not sealed.copy and sealed.name not in model.peft_config:
            active = run.view(target).active_adapters()
            trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
            model.load_adapter(str(checkpoint / sealed.folder), adapter_name=sealed.name)
            if len(active) == 1:
                model.set_adapter(active[0])
            for parameter in trainable:
                parameter.requires_grad_(True)


def load_foreign_best(run: RunContext, coordinator: Coordinator, best: Path) -> bool:
    """Loads a best checkpoint of another backend or world size. All ranks call this.

    False, with nothing loaded, where the loop can load it as well.
    """
    status = CheckpointStatus(best)
    is_saved_elsewhere, lacks_files = coordinator.from_leader(
        lambda: resume.examine_best(run.backend, status)
    )
    if not (is_saved_elsewhere or lacks_files):
        return False
    is_portable = coordinator.decide(lambda: not run.leads_node or status.files.has_undamaged_portable, all)
    if not (is_portable or lacks_files):
        return False
    load_beyond_adapters(run, coordinator, best, is_portable=is_portable)
    # The Trainer does not load the adapters on this path, so this call does.
    confirm_restored(run, coordinator, best, trains_on=False, were_loaded=False)
    return True


def confirm_restored(
    run: RunContext,
    coordinator: Coordinator,
    checkpoint: Path | None,
    *,
    trains_on: bool,
    were_loaded: bool = True,
) -> None:
    """Compares the live adapters with the checkpoint's, and puts right what differs or raises.

    All ranks call this, and only the leader's `checkpoint` counts.
    """
    for target in run.targets:
        saved: dict[str, SavedAdapter] = {}
        if not coordinator.from_leader(functools.partial(_find_saved, run, target, checkpoint, saved)):
            continue
        differences = find_differences(coordinator, target.root, run.options.contents, saved)
        if differences.wrong:
            _mend(run, coordinator, differences, checkpoint, trains_on, were_loaded)
            if still_wrong := find_differences(coordinator, target.root, run.options.contents, saved).wrong:
                message = "The live adapter is not the checkpoint's, and could not be put right."
                raise fail(Code.RESTORED_WRONGLY, message, tensors=still_wrong)
        for adapter in differences.inexact:
            _handle_inexact(run, differences.view, adapter, trains_on)


def drop_stray_adapters(run: RunContext, checkpoint: Path) -> None:
    """Unguarded, the Trainer has loaded every subfolder of the checkpoint as an adapter of that name."""
    seal = CheckpointStatus(checkpoint).seal
    if seal is None:
        return
    real = {adapter.name for adapter in seal.adapters}
    for model in (target.root.model for target in run.targets):
        for name in [
            name for name in model.peft_config if name not in real and layout.weights_in(checkpoint / name)
        ]:
            model.delete_adapter(name)


def _weights_files(view: ModelView, home: Path) -> dict[str, Path]:
    folders = {name: home / relative for name, relative in view.folders().items()}
    if len(folders) == 1 and not any(map(layout.weights_in, folders.values())):
        # The Trainer loads the top adapter into the active one, whatever that is called.
        folders = dict.fromkeys(folders, home)
    return {name: weights for name, folder in folders.items() if (weights := layout.weights_in(folder))}


def _made_active(model: Any, adapter: str) -> contextlib.AbstractContextManager[object]:
    """An inactive adaption prompt is not in the model at all."""
    if model.peft_config[adapter].is_adaption_prompt and hasattr(model.base_model, "_temporarily_active"):
        context: contextlib.AbstractContextManager[object] = model.base_model._temporarily_active(adapter)
        return context
    return contextlib.nullcontext()


def _find_saved(
    run: RunContext, target: Target, checkpoint: Path | None, saved: dict[str, SavedAdapter]
) -> bool:
    if checkpoint is None:
        return False
    seal = CheckpointStatus(checkpoint).seal
    sealed = {checkpoint / adapter.folder: adapter for adapter in (seal.adapters if seal else ())}
    from_backend = layout.holds_backend_files(checkpoint)
    # Saved without us, DeepSpeed's own files are better witnesses than the adapter beside them.
    if not sealed and from_backend and run.backend.has_master_weights:
        return False
    for name, weights in _weights_files(run.view(target), adapter_home(checkpoint) / target.folder).items():
        entry, examined = sealed.get(weights.parent), examine(weights.parent)
        if problems := [f for f in errors_in(examined.findings) if not may_be_a_wrong_task(f)]:
            if entry or not from_backend:
                raise failure(*problems)
        elif entry and examined.digest != entry.digest:
            raise fail(Code.DIGEST_MISMATCH, "This is not the adapter that was sealed.", file=weights)
        else:
            saved[name] = SavedAdapter(weights, entry.live_digest if entry else None)
    if not saved and run.backend.may_restore_wrongly:
        message = "The checkpoint has no sound adapter file, so what FSDP restored from it cannot be checked."
        run.warn_once(warning(Code.RESUME_INEXACT, message, file=checkpoint))
    return bool(saved)


def _mend(
    run: RunContext,
    coordinator: Coordinator,
    differences: Differences,
    checkpoint: Path | None,
    trains_on: bool,
    were_loaded: bool,
) -> None:
    view = differences.view
    trainable = [name for name in differences.wrong if view.shard(name).trainable]
    if trainable and trains_on and run.backend.has_master_weights:
        # The next step would overwrite them from DeepSpeed's fp32 copies, which are just as wrong.
        message = (
            "DeepSpeed restored other weights than the checkpoint's adapter has. Resume from an earlier one."
        )
        raise fail(Code.RESTORED_WRONGLY, message, tensors=trainable)
    put_right(coordinator, view, differences.wrong, differences.values)
    if trainable and were_loaded:
        message = f"{len(differences.wrong)} tensors were restored wrongly, and have been put right."
        run.warn_once(warning(Code.RESTORED_WRONGLY, message, file=checkpoint, tensors=differences.wrong))
    elif not trainable and coordinator.leads:
        # Backends leave frozen tensors out of their own files.
        logger.info(
            "Restored %d frozen tensors from the adapter file in %s", len(differences.wrong), checkpoint
        )


def _handle_inexact(run: RunContext, view: ModelView, adapter: str, trains_on: bool) -> None:
    config = view.model.peft_config[adapter]
    method = "P-tuning" if config.peft_type.value == "P_TUNING" else config.peft_type.value
    if trains_on:
        message = (
            f"The adapter {adapter!r} cannot resume exactly: the file of a {method} adapter holds what PEFT "
            "computes from the trained weights, and not those weights. Training goes on from another point."
        )
    elif config.peft_type.value == "P_TUNING" and not run.backend.loads_own_files:
        # PEFT has loaded the encoder's output in place of its input. In inference mode that is what it uses.
        config.inference_mode = True
        message = f"The best P-tuning prompt has no encoder, so {adapter!r} is now in inference mode."
    else:
        message = f"The best {method} adapter {adapter!r} could not be loaded exactly. Use its checkpoint."
        raise fail(Code.RESTORED_WRONGLY, message)
    run.warn_once(warning(Code.RESUME_INEXACT, message))
