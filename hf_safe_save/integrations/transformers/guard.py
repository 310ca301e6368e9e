"""The guard: the Trainer's methods that are taken over, to protect what no callback event reaches.

It gives single objects a subclass of their own class: the Trainer, its callback handler, its SIGTERM callback
and its live model. A checkpoint starts in `_around_checkpoint`.

A guarded Trainer's class is (Front, its own class, Back). A subclass's overrides thus run inside
Front's, and their `super()` calls land in Back's. A method that a script sets on the instance, or on that
class, would come before Front's, so it gets the same wrapper as Front's has.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerState

from hf_safe_save.checkpointing import schedule_free
from hf_safe_save.checkpointing.loop_files import writing_loop_files
from hf_safe_save.checkpointing.stand_ins import standing_in
from hf_safe_save.checkpointing.store import steps
from hf_safe_save.checkpointing.store.part import Checkpoint, OtherCode
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code, warning
from hf_safe_save.integrations.transformers import between_steps, limit, patching, sigterm
from hf_safe_save.integrations.transformers.checkpoint import TrainerFiles, begin_checkpoint, save_result
from hf_safe_save.integrations.transformers.full_model import save_full_model
from hf_safe_save.integrations.transformers.hooks import GuardedHandler, guarded_memory, protected_run
from hf_safe_save.integrations.transformers.hub import pushing_safely
from hf_safe_save.integrations.transformers.hub_token import hiding_tokens
from hf_safe_save.integrations.transformers.listeners import listeners
from hf_safe_save.integrations.transformers.model import guard_models, release_models
from hf_safe_save.integrations.transformers.patching import (
    Wrapper,
    overrides,
    runs_code_after,
    unwrap_replaced,
    wrap_replaced,
)
from hf_safe_save.integrations.transformers.resuming import Resuming, lacks_for_portable, resuming_with
from hf_safe_save.integrations.transformers.run import TrainerRun, TrainerSave
from hf_safe_save.integrations.transformers.save_model import save_model
from hf_safe_save.storage import atomic
from hf_safe_save.upstream import GUARD_NEEDS

_ALL_OF_IT = "save_model(), save_pretrained(), resuming, and the order of pushing and deleting"


def install(run: TrainerRun) -> list[str]:
    """Every rank calls this, perhaps again and again. Gives what stays unprotected, and warns of why."""
    trainer, lost = run.trainer, {}
    if not run.options.guard_trainer:
        return [_ALL_OF_IT]
    if trainer is None:
        lost[_ALL_OF_IT] = "No Trainer is calling this callback"
    elif missing := _missing_method(trainer):
        lost[_ALL_OF_IT] = f"This Trainer has no method {missing}"
    else:
        if not run.why_left_alone:
            run.framework.guard(run)
        patching.wrap(trainer, front=Front, back=Back)
        wrap_replaced(trainer, _WRAPPERS)
        patching.wrap(trainer.callback_handler, front=GuardedHandler)
        guard_models(run)
        run.memory.stops = sigterm.quieten(trainer.callback_handler.callbacks, lambda: _has_begun(trainer))
        if run.memory.stops is None and getattr(run.args, "enable_jit_checkpoint", False):
            lost["the checkpoint on SIGTERM"] = "The guard does not know this Trainer's callback for SIGTERM"
        if run.options.portable and (missing := lacks_for_portable(trainer)):
            lost["resuming from portable files"] = f"This Trainer has no {missing}"
    for what, reason in lost.items():
        run.warn_once(warning(Code.GUARD_UNAVAILABLE, f"{reason}. Not protected: {what}."))
    return list(lost)


def renew(trainer: Any) -> None:
    """Before a checkpoint, as a callback may have replaced a method of the Trainer's class meanwhile."""
    if isinstance(trainer, Front):
        wrap_replaced(trainer, _WRAPPERS)


def _has_begun(trainer: Any) -> bool:
    memory = guarded_memory(trainer)
    return memory is not None and memory.manager.has_begun


def _missing_method(trainer: Any) -> str | None:
    needed = [(owner, name) for name in GUARD_NEEDS for owner in (Trainer, trainer)]
    needed.append((trainer.callback_handler, "call_event"))
    return next((name for owner, name in needed if not callable(getattr(owner, name, None))), None)


def _around_train(trainer: Any, train: Callable[..., object], /, *args: Any, **kwargs: Any) -> Any:
    if run := protected_run(trainer):
        # The script may have sharded the model since the backend was last asked for.
        run.memory.backend = None
        run.backend.require_supported()
        guard_models(run)
    try:
        result = train(*args, **kwargs)
    except BaseException as exception:
        if memory := guarded_memory(trainer):
            memory.close(exception)
        raise
    if memory := guarded_memory(trainer):
        memory.close()
        memory.manager.end_if_signalled()
    return result


def _around_replaced_train(trainer: Any, train: Callable[..., object], /, *args: Any, **kwargs: Any) -> Any:
    """It may hold on to the Trainer's method from before the guard, and so reach neither Front nor Back."""
    return _around_train(trainer, functools.partial(resuming_with, trainer, train), *args, **kwargs)


def _around_checkpoint(trainer: Any, save: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    run = protected_run(trainer)
    if run is None:
        save(*args, **kwargs)
    elif outer := run.memory.saving:
        # Already inside a save: a function that the script put around the method has called it.
        try:
            save(*args, **kwargs)
        except SafeSaveError as error:
            if run.options.on_checkpoint_failure == "raise":
                raise
            # A script's function around this call was promised that training goes on, so it finishes first.
            outer.failure = error
    else:
        # The Trainer clears this flag when it fires on_save. If it is not set, none will follow.
        if trainer.control.should_save:
            # The model stays at these weights until the next step begins.
            run.memory.is_evaluated |= schedule_free.to_evaluation(trainer.optimizer)
        with schedule_free.as_evaluated(trainer.optimizer):
            begin_checkpoint(run, functools.partial(save, *args, **kwargs), _other_code(run))
            if not trainer.control.should_save:
                run.memory.until_on_save.close()


def _other_code(run: TrainerRun) -> OtherCode:
    """What the script and the other callbacks may do with the checkpoint.

    Warns if `background` cannot apply.
    """
    trainer, name, callbacks = run.trainer, type(run.trainer).__name__, run.trainer.callback_handler.callbacks
    readers, goes_on = listeners(callbacks, "on_save"), runs_code_after(trainer, "_save_checkpoint")
    pushers = [f"on_push_begin of {told}" for told in listeners(callbacks, "on_push_begin")]
    pushers += [f"_push_from_checkpoint of {name}"] * overrides(trainer, "_push_from_checkpoint")
    if readers:
        run.warn_of_foreground(f"the on_save of {', '.join(readers)} may read them")
    elif goes_on:
        run.warn_of_foreground(f"the _save_checkpoint of {name} may read them")
    elif pushers and run.pushes_checkpoints:
        run.warn_of_foreground(f"the {pushers[0]} may use the model")
    # The script's own rotation may look at the Trainer's state, which must still be this step's.
    rotates = overrides(trainer, "_rotate_checkpoints") and (
        goes_on or hasattr(Trainer, "_rotate_checkpoints")
    )
    if rotates:
        run.warn_of_foreground(f"{name} has its own _rotate_checkpoints")
    return OtherCode(
        makes_folder=overrides(trainer, "_save_checkpoint"),
        helps_write=goes_on or run.has_extras(),
        reads=goes_on or bool(readers),
        # If the script has called the method itself, it counts on finding it sealed.
        waits=not trainer.control.should_save or rotates or bool(pushers and run.pushes_checkpoints),
    )


def _around_save_model(trainer: Any, save: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    # It may write where the checkpoint in flight, or its push, does.
    if memory := guarded_memory(trainer):
        memory.manager.store.join()
    with schedule_free.as_evaluated(trainer.optimizer if memory else None), hiding_tokens(trainer.args):
        result = save(*args, **kwargs)
    saving, folder = _saving(trainer), args[0] if args else kwargs.get("output_dir")
    checkpoint = memory.manager.store.last if memory else None
    if (
        saving
        and checkpoint
        and not saving.is_model_saved
        and checkpoint.folder == Path(folder or "").absolute()
    ):
        saving.is_model_saved = True
        # The Trainer's collectives come next, and no rank may enter them if one has failed.
        if checkpoint.settings.has_collectives or getattr(trainer.state, "best_global_step", None):
            checkpoint.coordinator.agree(lambda: None)
    return result


def _push_after_seal(trainer: Any, push: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    saving = _saving(trainer)
    if saving and not overrides(trainer, "_push_from_checkpoint"):
        # It runs in the thread, when the Trainer has gone on to other steps.
        push = functools.partial(
            Trainer._push_from_checkpoint, patching.Differing(trainer, state=copy.copy(trainer.state))
        )

    def push_safely() -> None:
        with pushing_safely(), hiding_tokens(trainer.args):
            push(*args, **kwargs)

    if saving:
        saving.push = push_safely
    else:
        push_safely()


def _rotate_after_seal(trainer: Any, rotate: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    if saving := _saving(trainer):
        saving.rotate = functools.partial(rotate, *args, **kwargs)
    else:
        rotate(*args, **kwargs)


def _around_load_best(trainer: Any, load: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    had_best = trainer.state.best_model_checkpoint
    if memory := guarded_memory(trainer):
        if memory.manager.has_begun and (run := protected_run(trainer)):
            save_result(run)
        memory.manager.store.wait(raises=False)
    # The only one may just have failed in the thread.
    return None if had_best and not trainer.state.best_model_checkpoint else load(*args, **kwargs)


@contextlib.contextmanager
def _loop_files(trainer: Any, method: str) -> Iterator[None]:
    """Around the Trainer's own `method`, which writes files that only a resume reads."""
    run = protected_run(trainer) if _saving(trainer) else None
    if run is None:
        yield
        return
    staging = run.checkpoint.staging
    if staging is not None and runs_code_after(trainer, method):
        run.warn_of_foreground(f"{type(trainer).__name__} has its own {method}", "Some files are")
        staging = None
    with writing_loop_files(run, run.checkpoint, staging):
        yield


def _save_state_last(checkpoint: Checkpoint, save: Callable[..., None], state: Any, json_path: str) -> None:
    """Other tools take a folder with a trainer_state.json for complete, so it gets its name in the thread."""
    if checkpoint.staging is None or Path(json_path).parent.absolute() != checkpoint.folder:
        save(state, json_path)
    else:
        save(state, str(temporary := atomic.temporary_name(checkpoint.folder)))
        checkpoint.staging.later(lambda: atomic.publish(temporary, checkpoint.folder / Path(json_path).name))


def _saving(trainer: Any) -> TrainerSave | None:
    memory = guarded_memory(trainer)
    return memory.saving if memory else None


_WRAPPERS: dict[str, Wrapper] = {
    "train": _around_replaced_train,
    "_save_checkpoint": _around_checkpoint,
    "save_model": _around_save_model,
    "_push_from_checkpoint": _push_after_seal,
    "_load_best_model": _around_load_best,
    # Not in Front: newer Trainers have no such method, and scripts test for that.
    "_rotate_checkpoints": _rotate_after_seal,
}


class Front(Trainer):  # type: ignore[misc]
    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _WRAPPERS:
            wrap_replaced(self, _WRAPPERS)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        return _around_train(self, super().train, *args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        if between_steps.goes_on(self):
            return super().get_batch_samples(*args, **kwargs)
        self.control.should_training_stop = True
        return [], None

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        _around_checkpoint(self, super()._save_checkpoint, *args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> Any:
        return _around_save_model(self, super().save_model, *args, **kwargs)

    def _push_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        _push_after_seal(self, super()._push_from_checkpoint, *args, **kwargs)

    def _load_best_model(self, *args: Any, **kwargs: Any) -> Any:
        return _around_load_best(self, super()._load_best_model, *args, **kwargs)

    def remove_callback(self, callback: Any) -> None:
        run = protected_run(self)
        super().remove_callback(callback)
        _release_if_removed(self, run)

    def pop_callback(self, callback: Any) -> Any:
        run = protected_run(self)
        popped = super().pop_callback(callback)
        _release_if_removed(self, run)
        return popped


class Back(Resuming):
    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        saving = _saving(self)
        run = protected_run(self) if saving else None
        if saving is None or run is None:
            super()._save_checkpoint(*args, **kwargs)
            return
        checkpoint, saving.has_reached_stock = run.checkpoint, True
        steps.mark(checkpoint)
        with standing_in(TrainerState, "save_to_json", functools.partial(_save_state_last, checkpoint)):
            super()._save_checkpoint(*args, **kwargs)
        if runs_code_after(self, "_save_checkpoint"):
            # The subclass may go on to copy or rename the folder, so that is completed now.
            steps.require_present(checkpoint)
            for part in checkpoint.parts:
                if not isinstance(part, TrainerFiles):
                    part.write(checkpoint)
            steps.declare_saved(checkpoint)

    def _save_optimizer_and_scheduler(self, *args: Any, **kwargs: Any) -> None:
        with _loop_files(self, "_save_optimizer_and_scheduler"):
            super()._save_optimizer_and_scheduler(*args, **kwargs)

    def _save_rng_state(self, *args: Any, **kwargs: Any) -> None:
        with _loop_files(self, "_save_rng_state"):
            super()._save_rng_state(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        run = protected_run(self)
        if run is None:
            super().save_model(output_dir, _internal_call=_internal_call)
            return
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        stock_save = functools.partial(super().save_model, str(folder), _internal_call=True)
        # `_save` stores the arguments.
        with limit.shown(self.args):
            (save_model if run.targets else save_full_model)(run, folder, stock_save)
        if self.args.push_to_hub and not _internal_call:
            revision = {"revision": self.args.hub_revision} if hasattr(self.args, "hub_revision") else {}
            self.push_to_hub(commit_message="Model save", **revision)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        if memory := guarded_memory(self):
            memory.manager.store.join()
        with pushing_safely():
            return super().push_to_hub(*args, **kwargs)


def _release_if_removed(trainer: Any, run: TrainerRun | None) -> None:
    if guarded_memory(trainer) is None:
        if run is not None:
            run.manager.store.wait()
            release_models(run)
        unwrap_replaced(trainer)
        for guarded in (trainer, trainer.callback_handler, *trainer.callback_handler.callbacks):
            if patching.original_class(guarded) is not type(guarded):
                patching.unwrap(guarded)
