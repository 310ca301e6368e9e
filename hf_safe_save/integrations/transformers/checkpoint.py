"""A Trainer's checkpoint as a list of parts for the store.

The Trainer saves in two calls: `_save_checkpoint` writes, and then `on_save` gives the callbacks their turn.
So `begin_checkpoint` enters the store's `saving`, and closing `RunMemory.until_on_save` leaves it.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_safe_save.checkpointing.data.part import DataPosition
from hf_safe_save.checkpointing.parts import Adapters, PortableState
from hf_safe_save.checkpointing.store import steps
from hf_safe_save.checkpointing.store.part import Checkpoint, OtherCode, Part
from hf_safe_save.checkpointing.store.resuming import restore
from hf_safe_save.findings import Code, warning
from hf_safe_save.formats.metrics import Metrics, metrics_of
from hf_safe_save.formats.seal import TRAINER, Seal
from hf_safe_save.formats.trainer_state import read_trainer_state
from hf_safe_save.integrations.transformers import limit
from hf_safe_save.integrations.transformers.callback_states import CallbackStates
from hf_safe_save.integrations.transformers.full_model import FullModel
from hf_safe_save.integrations.transformers.hub_token import hiding_tokens, tokens_of
from hf_safe_save.integrations.transformers.patching import overrides
from hf_safe_save.integrations.transformers.run import TrainerRun, TrainerSave
from hf_safe_save.storage import layout, names

_BEST_FIELDS = ("best_metric", "best_global_step", "best_model_checkpoint")


def begin_checkpoint(run: TrainerRun, save: Callable[[], object] | None, other_code: OtherCode) -> None:
    """All ranks call this. `save` is the Trainer's own code, or None if that has run already."""
    run.memory.until_on_save.close()
    run.memory.until_on_save.enter_context(_checkpointing(run, save, other_code))


def save_now(run: TrainerRun, *, is_timed: bool = False) -> None:
    """All ranks call this. Saves a checkpoint as the Trainer's loop does."""
    trainer, state = run.trainer, run.trainer.state
    if getattr(state, "best_global_step", None) == state.global_step and not run.manager.has_saved(
        state.global_step
    ):
        # The unbroken run has no checkpoint of this step, so it must not become the best.
        state.best_global_step = names.step_of(Path(state.best_model_checkpoint or ""))
    trainer.control.should_save, run.memory.is_timed = True, is_timed
    try:
        trainer._save_checkpoint(trainer.model_wrapped, getattr(trainer, "_trial", None))
        trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
    finally:
        trainer.control.should_save = run.memory.is_timed = False


def save_result(run: TrainerRun) -> None:
    """When the loop has ended.

    A full model's result is its last checkpoint, so an unattended run needs one.
    """
    memory, options = run.memory, run.options
    is_wanted = not run.targets and (options.auto_resume or options.mirror is not None)
    if is_wanted and memory.loader is not None and memory.saved_as_of[0] != run.state.global_step:
        save_now(run)


def parts_of(run: TrainerRun) -> list[Part]:
    """What a checkpoint holds beside the Trainer's own files. The weights come first."""
    return [
        Adapters(run, run.manager.progress) if run.targets else FullModel(run),
        PortableState(run, run.memory.resume_plan),
        CallbackStates(run),
        *([] if getattr(run.args, "save_only_model", False) else [DataPosition(run.memory.feed)]),
        *run.framework.parts(run),
    ]


def load_final_extras(run: TrainerRun, final: Path) -> None:
    """All ranks call this for a finished run.

    Loads what the final adapter's folder has beside the adapters.
    """
    is_loadable = layout.full_model_files(final) or overrides(run.trainer, "_load_from_checkpoint")
    if run.targets[0].root.path and is_loadable and not run.backend.loads_own_files:
        run.trainer._load_from_checkpoint(str(final))
    with run.coordinate("final") as coordinator:
        restore(coordinator, final, run.framework.parts(run))
    # The script's `save_state()` would replace the whole log by what the last checkpoint knew of it.
    finished = run.manager.finished
    if finished and read_trainer_state(final.parent).get("global_step") == finished.last_step:
        whole = json.loads((final.parent / names.TRAINER_STATE).read_bytes())
        run.trainer.state.log_history = whole.get("log_history", [])


def best_of(state: Any) -> dict[str, Any]:
    """The Trainer's record of its best checkpoint."""
    return {name: getattr(state, name) for name in _BEST_FIELDS if hasattr(state, name)}


@contextlib.contextmanager
def _checkpointing(
    run: TrainerRun, save: Callable[[], object] | None, other_code: OtherCode
) -> Iterator[None]:
    store, ours = run.manager.store, parts_of(run)
    call = TrainerSave(ours[0] if isinstance(ours[0], Adapters) else None)
    # The adapters are written from inside the Trainer's save. A full model is looked at before that.
    before = [] if run.targets else [ours.pop(0)]
    parts = [*before, TrainerFiles(run, save, call), *ours]
    store.settings, run.memory.is_saving, step = run.settings, True, run.state.global_step
    run.memory.saved_as_of = step, run.memory.evaluations
    try:
        with store.saving(step, parts, other_code, is_timed=run.memory.is_timed) as checkpoint:
            yield
    finally:
        run.memory.is_saving = False
        if run.manager.alarm:
            run.manager.alarm.restart_clock()
    # Other code in a push may use the model, on all ranks, so training has waited for the seal.
    if checkpoint.other_code.waits and checkpoint.outcome == "sealed" and run.pushes_checkpoints and save:
        with run.coordinate("push") as coordinator:
            coordinator.agree(call.push or (lambda: None))


class TrainerFiles(Part):
    """What the Trainer writes for itself: its state, the optimizer's, the tokenizer and so on.

    The Trainer also loads them itself, and `CheckpointStatus` knows which of them a resume needs.
    """

    name = TRAINER

    def __init__(self, run: TrainerRun, save: Callable[[], object] | None, call: TrainerSave) -> None:
        self._run, self._save, self._call = run, save, call
        # As of this checkpoint's step. The Trainer's state moves on while the thread seals.
        self._metrics = Metrics()
        self._best: dict[str, Any] = {}
        self._has_stopped_early = run.memory.has_stopped_early

    def write(self, checkpoint: Checkpoint) -> None:
        run, call = self._run, self._call
        if self._save is None:
            # The arguments that the Trainer has written may hold a token.
            is_bare = run.writes and (
                tokens_of(run.args) or not (checkpoint.folder / names.TRAINING_ARGUMENTS).exists()
            )
            checkpoint.coordinator.agree(lambda: run.save_companions(checkpoint.folder) if is_bare else None)
        else:
            run.memory.saving = call
            try:
                with limit.hidden(run.args), hiding_tokens(run.args):
                    self._save()
            finally:
                run.memory.saving = None
            if call.failure is not None:
                raise call.failure
            if checkpoint.other_code.helps_write or checkpoint.other_code.makes_folder:
                steps.require_present(checkpoint)
            self._check_the_guard(checkpoint)
        options = run.options
        if options.keep_best or options.keep_every or options.save_minutes:
            # The script's own rotation knows nothing of these.
            call.rotate = None
        if call.rotate:
            checkpoint.keep = checkpoint.keep._replace(limit=None)
        self._note_state()
        is_planned = run.memory.polled_step != checkpoint.step < run.state.max_steps
        if options.keep_best and is_planned and self._metrics.evaluated_step != checkpoint.step:
            message = (
                "keep_best passes over checkpoints whose step was not evaluated, such as this one. Make "
                "save_steps a multiple of eval_steps."
            )
            run.warn_once(warning(Code.BAD_ARGUMENT, message))

    def mend(self, checkpoint: Checkpoint) -> None:
        # A callback may have named another checkpoint as the best.
        self._note_state()

    def _note_state(self) -> None:
        self._metrics, self._best = metrics_of(vars(self._run.state)), best_of(self._run.state)

    def describe(self, seal: Seal) -> Seal:
        return replace(seal, metrics=self._metrics, stopped_early=self._has_stopped_early)

    def after_seal(self, checkpoint: Checkpoint) -> None:
        if self._call.rotate:
            checkpoint.output_dir.earlier.rescue(but_for=checkpoint.seal.best)
            self._call.rotate()
        if self._call.push and not checkpoint.other_code.waits:
            self._call.push()

    def conclude(self, checkpoint: Checkpoint) -> None:
        """A checkpoint that has failed must not stay the Trainer's best."""
        memory, state = self._run.memory, self._run.state
        if checkpoint.outcome == "sealed":
            memory.sealed_best = self._best
        elif checkpoint.outcome == "failed":
            is_named = names.step_of(Path(state.best_model_checkpoint or "")) == checkpoint.step
            # Newer Trainers note the best step at each evaluation, and its folder only when they save.
            best_step = getattr(state, "best_global_step", None)
            if best_step == checkpoint.step or (is_named and best_step is None):
                vars(state).update(memory.sealed_best)
            elif is_named:
                state.best_model_checkpoint = memory.sealed_best.get("best_model_checkpoint")

    def _check_the_guard(self, checkpoint: Checkpoint) -> None:
        """Names what the guard should have held back until the seal, and did not."""
        run, call, lost = self._run, self._call, ""
        if checkpoint.output_dir.has_lost_newest:
            lost = "An older checkpoint was deleted before the new one was sealed"
        elif run.pushes_checkpoints and call.has_reached_stock and not call.push:
            lost = "Pushes do not wait for the seal, since _push_from_checkpoint was not called"
        if lost:
            message = (
                f"{lost}. Either the script saves in its own way, or this Trainer is newer than the guard."
            )
            run.warn_once(warning(Code.GUARD_UNAVAILABLE, message))
