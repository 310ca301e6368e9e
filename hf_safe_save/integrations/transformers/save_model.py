"""`trainer.save_model`: gather the adapter alone, once, and let the Trainer add its own files."""

from __future__ import annotations

import contextlib
import functools
import inspect
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import Trainer

from hf_safe_save.adapter.save import every_rank_advice
from hf_safe_save.adapter.snapshot import Snapshot
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.checkpointing.confirm import (
    Proofs,
    adapter_home,
    mend,
    sound_snapshot,
    was_unloaded,
    write_all,
)
from hf_safe_save.checkpointing.context import Target
from hf_safe_save.distributed.coordinator import Coordinator, coordinate
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.integrations.transformers.model import guard_models, has_own_save, intercepting, serve
from hf_safe_save.integrations.transformers.patching import is_stock, overrides
from hf_safe_save.integrations.transformers.run import TrainerRun
from hf_safe_save.storage import layout
from hf_safe_save.storage.layout import weights_in


def save_model(run: TrainerRun, folder: Path, stock_save: Callable[[], object]) -> None:
    started = time.perf_counter()
    guard_models(run)
    views = Coordinator().agree(lambda: [run.view(target) for target in run.targets])
    checkpoint = run.checkpoint_awaiting_model
    # A checkpoint has all ranks at hand, and reads the slices even of what happens to be gathered.
    in_checkpoint = checkpoint is not None
    together = any(_needs_peers(view, in_checkpoint) for view in views)
    if checkpoint and checkpoint.folder != folder:
        checkpoint = None
    # Other code may have swapped the weights around this call, or may make it on some ranks only.
    is_direct = not overrides(run.trainer, "save_model")
    if checkpoint and together and is_direct and not overrides(run.trainer, "_save_checkpoint"):
        proofs = _save(run, checkpoint.coordinator, views, folder, started, stock_save)
        # The ranks have just agreed on the outcome, and need not do so again.
        assert run.memory.saving is not None
        run.memory.saving.is_model_saved = True
    else:
        timeout = run.timeout if in_checkpoint else run.options.call_timeout
        advice = every_rank_advice("trainer.save_model() or push_to_hub()")
        with coordinate("save_model", timeout, advice, together=together) as coordinator:
            proofs = _save(run, coordinator, views, folder, started, stock_save)
    if checkpoint:
        checkpoint.proofs["."] = proofs if is_direct else {}


def _save(
    run: TrainerRun,
    coordinator: Coordinator,
    views: list[ModelView],
    folder: Path,
    started: float,
    stock_save: Callable[[], object],
) -> Proofs:
    """Gives what was written, if only the Trainer's own code had a hand in it."""
    target = run.targets[0]
    if target.root.path or not is_stock(Trainer.save_model):
        # The Trainer saves a wrapper's whole state, and resumes from that. A patched one has its reasons.
        _save_through(run, coordinator, views, folder, started, lambda _: stock_save())
    elif overrides(run.trainer, "_save") or has_own_save(target.root.model):
        _save_through(run, coordinator, views, folder, started, functools.partial(_call_save, run, folder))
    else:
        snapshot = sound_snapshot(run, coordinator, target, views[0])
        return coordinator.agree(lambda: _save_directly(run, snapshot, folder, started) if run.writes else {})
    return {}


def _needs_peers(view: ModelView, in_checkpoint: bool) -> bool:
    if in_checkpoint:
        return view.is_sharded(view.plan.adapters)
    return not all(map(view.is_whole, view.needs(view.plan.adapters)))


def _save_directly(run: TrainerRun, snapshot: Snapshot, folder: Path, started: float) -> Proofs:
    proofs = write_all(run, snapshot, folder, started)
    with intercepting(snapshot.view.model, lambda _: True):
        _call_save(run, folder, {})
    return proofs


def _save_through(
    run: TrainerRun,
    coordinator: Coordinator,
    views: list[ModelView],
    folder: Path,
    started: float,
    their_save: Callable[[dict[str, Any] | None], object],
) -> None:
    """Lets other code save as it likes, then makes sure of the adapter."""
    pairs = list(zip(run.targets, views, strict=True))
    # Their code may run on the writer alone, so a sharded adapter is gathered for it first.
    gathered = [sound_snapshot(run, coordinator, *pair) for pair in pairs] if coordinator.size > 1 else []
    before = [_stamps(folder, target, view) for target, view in pairs]
    with contextlib.ExitStack() as stack:
        for snapshot in gathered:
            stack.enter_context(intercepting(snapshot.view.model, functools.partial(serve, snapshot)))
        state = _state_dict(run, gathered)
        try:
            their_save(state)
        except Exception as cause:
            error = coordinator.report(cause, 2.0)
            raise error from (cause.__cause__ if error is cause else cause)
    coordinator.agree(lambda: None)
    for index, (target, view) in enumerate(pairs):
        try:
            snapshot = gathered[index] if gathered else sound_snapshot(run, coordinator, target)
        except SafeSaveError as error:
            # Their code saves a merged model in place of the adapter.
            if was_unloaded(error) and layout.full_model_files(folder):
                continue
            raise
        was_written = _stamps(folder, target, view) != before[index]
        coordinator.agree(functools.partial(_make_sure, run, snapshot, folder, target, was_written, started))


def _make_sure(
    run: TrainerRun, snapshot: Snapshot, folder: Path, target: Target, was_written: bool, started: float
) -> None:
    home = adapter_home(folder) / target.folder
    if run.writes and was_written:
        mend(run, snapshot, home, started, keep_sound=True)
    elif run.writes:
        write_all(run, snapshot, home, started)


def _stamps(folder: Path, target: Target, view: ModelView) -> list[tuple[int, int, int]]:
    files = [weights_in(folder / target.folder / relative) for relative in view.folders().values()]
    return [(s.st_ino, s.st_size, s.st_mtime_ns) for s in (file.stat() for file in files if file)]


def _state_dict(run: TrainerRun, gathered: list[Snapshot]) -> dict[str, Any] | None:
    """What the Trainer would pass to `_save`, less the frozen base where that is sharded."""
    if not gathered:
        return dict(run.targets[0].root.model.state_dict()) if run.backend.always_passes_state_dict else None
    live = gathered[0].live
    return {
        name: live[s.source].tensor() for name, s in gathered[0].view.plan.slots.items() if s.source in live
    }


def _call_save(run: TrainerRun, folder: Path, state_dict: dict[str, Any] | None) -> None:
    trainer = run.trainer
    # Newer Trainers call `_save` on every rank, and older ones on the writers.
    stock = inspect.unwrap(Trainer._save)
    if run.writes or (is_stock(stock) and "should_save" in stock.__code__.co_names):
        # Unwrapped, so that `_save` takes it for what it is and never asks FSDP for the state dict.
        outer, trainer.model = trainer.model, run.targets[0].root.model
        try:
            trainer._save(str(folder), **({} if state_dict is None else {"state_dict": state_dict}))
        finally:
            trainer.model = outer
