"""The guard's `trainer.save_model`: gathers the adapter alone, once, and lets the Trainer add its files."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import Trainer

from hf_safe_save.adapter.save import can_check_base, check_before_saving, every_rank_advice
from hf_safe_save.adapter.snapshot import Snapshot
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.checkpointing import adapters
from hf_safe_save.checkpointing.context import Target
from hf_safe_save.distributed.coordinator import Coordinator, coordinate
from hf_safe_save.distributed.staging import Staging
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.integrations.transformers.model import guard_models, intercepting, serving
from hf_safe_save.integrations.transformers.patching import (
    Differing,
    has_own_save_pretrained,
    is_stock,
    overrides,
)
from hf_safe_save.integrations.transformers.run import TrainerRun
from hf_safe_save.storage import layout
from hf_safe_save.storage.layout import weights_in

StateDict = dict[str, Any]
Views = dict[Target, ModelView]


def save_model(run: TrainerRun, folder: Path, stock_save: Callable[[], object]) -> None:
    """All ranks call this if the adapter is sharded. Otherwise each that does saves on its own."""
    guard_models(run)
    views = Coordinator().agree(lambda: {target: run.view(target) for target in run.targets})
    saving = run.awaiting_model
    if (
        saving
        and saving.adapters
        and saving.has_reached_stock
        and run.checkpoint.folder == folder.absolute()
        and not run.checkpoint.other_code.helps_write
    ):
        # The usual checkpoint. All ranks are here, and only the Trainer's own code has a hand in it.
        checkpoint = run.checkpoint
        saving.adapters.adopt(
            _save(run, checkpoint.coordinator, views, checkpoint.folder, stock_save, checkpoint.staging)
        )
        saving.is_model_saved = True
        return
    if saving:
        # A checkpoint has all ranks at hand, and reads the slices even of what happens to be gathered.
        timeout, together = run.timeout, any(view.is_sharded(view.plan.adapters) for view in views.values())
    else:
        timeout = run.options.call_timeout
        together = any(view.out_of_reach(view.plan.adapters) for view in views.values())
    advice = every_rank_advice("trainer.save_model() or push_to_hub()")
    with coordinate("save_model", timeout, advice, together=together) as coordinator:
        _save(run, coordinator, views, folder, stock_save, None)


def _save(
    run: TrainerRun,
    coordinator: Coordinator,
    views: Views,
    folder: Path,
    stock_save: Callable[[], object],
    staging: Staging | None,
) -> adapters.Proofs:
    """Gives what was written, if only the Trainer's own code had a hand in it."""
    target = run.targets[0]
    for each, view in views.items() if not run.manager.has_begun else ():
        if coordinator.decide(functools.partial(can_check_base, coordinator, view, run.writes), any):
            views[each] = check_before_saving(coordinator, view, list(view.plan.adapters))
    if target.root.path or not is_stock(Trainer.save_model):
        # The Trainer saves a wrapper's entire state, and resumes from that. A patched one has its reasons.
        _save_through(run, coordinator, views, folder, lambda _: stock_save())
        return {}
    if overrides(run.trainer, "_save") or has_own_save_pretrained(target.root.model):
        _save_through(
            run, coordinator, views, folder, functools.partial(_call_save_as_stock_would, run, folder)
        )
        return {}
    snapshot = adapters.snapshot_of(run, coordinator, target, views[target], staging)

    def write() -> adapters.Proofs:
        proofs = adapters.write(run, target, snapshot, folder, staging)
        # The Trainer adds the tokenizer and its arguments. Its call to save the model is dropped.
        with intercepting(target.root.model, lambda _: True):
            _call_save(run, folder, {})
        return proofs

    return coordinator.agree(write if run.writes else dict)


def _save_through(
    run: TrainerRun,
    coordinator: Coordinator,
    views: Views,
    folder: Path,
    their_save: Callable[[StateDict | None], object],
) -> None:
    """Lets other code save as it likes, then makes sure of the adapter."""
    # Their code may run on the writer alone, so a sharded adapter is gathered for it first.
    gathered = {t: adapters.snapshot_of(run, coordinator, t, views[t]) for t in views if coordinator.size > 1}
    before = {target: _stamps(folder / target.folder, view) for target, view in views.items()}
    with contextlib.ExitStack() as stack:
        for target, snapshot in gathered.items():
            stack.enter_context(serving(views[target], snapshot))
        state_dict = _state_dict(run, views[run.targets[0]], gathered.get(run.targets[0]))
        coordinator.outside(lambda: their_save(state_dict))
    coordinator.agree(lambda: None)

    def make_sure(target: Target, snapshot: Snapshot) -> None:
        home = adapters.adapter_home(folder) / target.folder
        if _stamps(folder / target.folder, views[target]) == before[target]:
            adapters.write(run, target, snapshot, home)
        else:
            adapters.mend(run, target, snapshot, home, keep_sound=True)

    for target in views:
        try:
            snapshot = gathered.get(target) or adapters.snapshot_of(run, coordinator, target)
        except SafeSaveError as error:
            # Their code saves a merged model in place of the adapter.
            if adapters.was_unloaded(error) and layout.full_model_files(folder):
                continue
            raise
        coordinator.agree(functools.partial(make_sure, target, snapshot) if run.writes else lambda: None)


def _stamps(folder: Path, view: ModelView) -> list[tuple[int, int, int]]:
    """What changes when an adapter's weights in `folder` are written again."""
    files = [weights_in(folder / relative) for relative in view.folders().values()]
    return [(s.st_ino, s.st_size, s.st_mtime_ns) for s in (file.stat() for file in files if file)]


def _state_dict(run: TrainerRun, view: ModelView, gathered: Snapshot | None) -> StateDict | None:
    """What the Trainer would pass to `_save`, less the frozen base where that is sharded."""
    if gathered is None:
        return dict(view.model.state_dict()) if run.backend.always_passes_state_dict else None
    tensors, slots = gathered.tensors, view.plan.slots.values()
    return {slot.name: tensors[slot.source].tensor() for slot in slots if slot.source in tensors}


def _call_save_as_stock_would(run: TrainerRun, folder: Path, state_dict: StateDict | None) -> None:
    """Newer Trainers call `_save` on every rank, and older ones on the writers, so the Trainer decides."""
    unsharded = Differing(
        run.trainer,
        is_fsdp_enabled=False,
        is_deepspeed_enabled=False,
        _save=lambda *_, **__: _call_save(run, folder, state_dict),
    )
    Trainer.save_model(unsharded, str(folder), _internal_call=True)


def _call_save(run: TrainerRun, folder: Path, state_dict: StateDict | None) -> None:
    # Unwrapped, so that `_save` takes it for what it is and never asks FSDP for the state dict.
    trainer = run.trainer
    outer, trainer.model = trainer.model, run.targets[0].root.model
    try:
        trainer._save(str(folder), **({} if state_dict is None else {"state_dict": state_dict}))
    finally:
        trainer.model = outer
