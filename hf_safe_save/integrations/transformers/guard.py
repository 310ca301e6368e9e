"""The guard: the Trainer's methods that are taken over, to protect what no callback event reaches.

It gives single objects a subclass of their own class: the Trainer, its callback handler, its SIGTERM callback
and its live model. A checkpoint starts in `_around_checkpoint`, and is sealed at the `on_save` that follows.

A guarded Trainer's class is (Front, its own class, Back). A subclass's overrides thus run inside
Front's, and their `super()` calls land in Back's. A method that a script sets on the instance, or on that
class, would come before Front's, so it gets the same wrapper as Front's has.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, SupportsIndex

from transformers import Trainer

from hf_safe_save.checkpointing import schedule_free
from hf_safe_save.checkpointing.loop_files import writing_loop_files
from hf_safe_save.checkpointing.transaction import CheckpointTransaction
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.integrations.transformers import patching
from hf_safe_save.integrations.transformers.hooks import (
    GuardedHandler,
    guarded_memory,
    listeners,
    protected_run,
)
from hf_safe_save.integrations.transformers.hub import safe_push
from hf_safe_save.integrations.transformers.model import guard_models, release_models
from hf_safe_save.integrations.transformers.patching import (
    Wrapper,
    overrides,
    runs_code_after,
    unwrap_replaced,
    wrap_replaced,
)
from hf_safe_save.integrations.transformers.resuming import Resuming, resuming_with
from hf_safe_save.integrations.transformers.run import TrainerRun, TrainerSave
from hf_safe_save.integrations.transformers.save_model import save_model
from hf_safe_save.integrations.transformers.sigterm import guard_sigterm
from hf_safe_save.upstream import GUARD_NEEDS

# The TrainerState of the checkpoint that is being pushed.
_PUSHED_STATE: contextvars.ContextVar[Any] = contextvars.ContextVar("pushed_state", default=None)


def install(run: TrainerRun) -> str | None:
    """Every rank calls this, perhaps again and again. Gives the obstacle if the guard cannot be installed."""
    trainer = run.trainer
    if trainer is None:
        return "No Trainer is calling this callback"
    if run.targets:
        run.framework.guard(run)
    for name in GUARD_NEEDS:
        if not callable(getattr(Trainer, name, None)) or not callable(getattr(trainer, name, None)):
            return f"This Trainer has no method {name}"
    if not callable(getattr(trainer.callback_handler, "call_event", None)):
        return "This Trainer's callback handler has no method call_event"
    patching.wrap(trainer, front=Front, back=Back)
    wrap_replaced(trainer, _WRAPPERS)
    patching.wrap(trainer.callback_handler, front=GuardedHandler)
    guard_sigterm(trainer.callback_handler.callbacks)
    guard_models(run)
    return None


def _around_train(trainer: Any, train: Callable[..., object], /, *args: Any, **kwargs: Any) -> Any:
    if run := protected_run(trainer):
        # The script may have sharded the model since the backend was last asked for.
        run.memory.backend = None
        run.backend.require_supported()
        guard_models(run)
    try:
        return train(*args, **kwargs)
    except BaseException as exception:
        if memory := guarded_memory(trainer):
            memory.manager.close(exception)
        raise
    finally:
        if memory := guarded_memory(trainer):
            memory.manager.close()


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
        readers = listeners(trainer.callback_handler.callbacks, "on_save")
        if obstacle := _obstacle_to_staging(run, readers):
            run.warn_of_foreground(obstacle)
        # If on_save follows, the model stays at those weights until the next step begins.
        if trainer.control.should_save:
            run.memory.is_evaluated |= schedule_free.to_evaluation(trainer.optimizer)
        with schedule_free.as_evaluated(trainer.optimizer):
            run.manager.save(
                run,
                functools.partial(_write_checkpoint, run, functools.partial(save, *args, **kwargs)),
                others_follow=bool(readers),
                # Unless the loop asked for it, as on SIGTERM, the caller counts on finding it on the disk.
                may_stage=trainer.control.should_save and not obstacle,
                # A subclass may count on finding no folder where there was none. Its `super()` marks it then.
                marks_new_folder=not overrides(trainer, "_save_checkpoint"),
            )


def _obstacle_to_staging(run: TrainerRun, readers: list[str]) -> str | None:
    """Why a thread must not finish the checkpoint, if other code would need it or the model of its step."""
    trainer, name = run.trainer, type(run.trainer).__name__
    if readers:
        return f"the on_save of {', '.join(readers)} may read them"
    if runs_code_after(trainer, "_save_checkpoint"):
        return f"the _save_checkpoint of {name} may read them"
    if run.pushes_checkpoints and overrides(trainer, "_push_from_checkpoint"):
        return f"the _push_from_checkpoint of {name} may use the model"
    if run.pushes_checkpoints and (told := listeners(trainer.callback_handler.callbacks, "on_push_begin")):
        return f"the on_push_begin of {', '.join(told)} may use the model"
    return None


def _write_checkpoint(run: TrainerRun, save: Callable[[], object], checkpoint: CheckpointTransaction) -> bool:
    """Runs `_save_checkpoint`, whose `save_model` lands in `Back`. True if `on_save` follows."""
    saving = run.memory.saving = TrainerSave(checkpoint)
    try:
        with _limit_lifted(run.args):
            save()
    finally:
        run.memory.saving = None
    if saving.failure is not None:
        raise saving.failure
    # The Trainer clears this flag when it fires on_save. If it is not set, none will follow.
    return bool(run.trainer.control.should_save)


def _around_save_model(trainer: Any, save: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    # It may write where the checkpoint in flight, or its push, does.
    if memory := guarded_memory(trainer):
        memory.manager.join()
    with schedule_free.as_evaluated(trainer.optimizer if memory else None):
        result = save(*args, **kwargs)
    saving, folder = _saving(trainer), args[0] if args else kwargs.get("output_dir")
    if saving and not saving.is_model_saved and saving.checkpoint.folder == Path(folder or ""):
        saving.is_model_saved, checkpoint = True, saving.checkpoint
        # The Trainer's collectives come next, and no rank may enter them if one has failed.
        if not checkpoint.run.backend.saves_without_collectives or getattr(
            trainer.state, "best_global_step", None
        ):
            checkpoint.coordinator.agree(lambda: None)
    return result


def _push_after_seal(trainer: Any, push: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    if saving := _saving(trainer):
        # In the background, the Trainer has gone on to other steps by then.
        context = contextvars.copy_context()
        context.run(_PUSHED_STATE.set, copy.copy(trainer.state))
        saving.checkpoint.push = functools.partial(context.run, push, *args, **kwargs)
    else:
        push(*args, **kwargs)


def _rotate_after_seal(trainer: Any, rotate: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    if saving := _saving(trainer):
        saving.checkpoint.retire_older = functools.partial(rotate, *args, **kwargs)
    else:
        rotate(*args, **kwargs)


def _around_load_best(trainer: Any, load: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    had_best = trainer.state.best_model_checkpoint
    if memory := guarded_memory(trainer):
        memory.manager.wait()
    # The only one may just have failed in the background.
    return None if had_best and not trainer.state.best_model_checkpoint else load(*args, **kwargs)


@contextlib.contextmanager
def _loop_files(trainer: Any, method: str) -> Iterator[None]:
    """Around the Trainer's own `method`, which writes files that only a resume reads."""
    if (saving := _saving(trainer)) is None:
        yield
        return
    staging = saving.checkpoint.staging
    if staging is not None and runs_code_after(trainer, method):
        saving.checkpoint.run.warn_of_foreground(
            f"{type(trainer).__name__} has its own {method}", "Some files are"
        )
        staging = None
    with writing_loop_files(saving.checkpoint, staging):
        yield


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

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        # A callback may replace a method while training runs.
        wrap_replaced(self, _WRAPPERS)
        result = super()._maybe_log_save_evaluate(*args, **kwargs)
        is_cut_short = self.state.global_step < self.state.max_steps
        memory = guarded_memory(self) if self.control.should_training_stop else None
        if memory and (
            memory.manager.has_exploded or (is_cut_short and memory.manager.sigterm_step is not None)
        ):
            # With a limit of one, the Trainer would end by deleting the newest or the last sane checkpoint.
            memory.manager.until_end.enter_context(_limit_lifted(self.args))
        return result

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
        memory = guarded_memory(self) if overrides(self, "_save_checkpoint") else None
        checkpoint = memory.manager.checkpoint if memory else None
        if checkpoint is not None:
            checkpoint.mark()
        super()._save_checkpoint(*args, **kwargs)
        if checkpoint is not None and runs_code_after(self, "_save_checkpoint"):
            # The subclass may go on to copy or rename the folder.
            checkpoint.release()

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
        with _limit_shown(self.args):
            save_model(run, folder, stock_save)
        if self.args.push_to_hub and not _internal_call:
            revision = {"revision": self.args.hub_revision} if hasattr(self.args, "hub_revision") else {}
            self.push_to_hub(commit_message="Model save", **revision)

    def _push_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        safe_push(super()._push_from_checkpoint, _PUSHED_STATE.get())(*args, **kwargs)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        return safe_push(super().push_to_hub)(*args, **kwargs)


def _release_if_removed(trainer: Any, run: TrainerRun | None) -> None:
    if guarded_memory(trainer) is None:
        if run is not None:
            run.manager.wait()
            run.manager.raise_failure()
            release_models(run)
        unwrap_replaced(trainer)
        for guarded in (trainer, trainer.callback_handler, *trainer.callback_handler.callbacks):
            if patching.original_class(guarded) is not type(guarded):
                patching.unwrap(guarded)


class _NoLimit(int):
    """Too large to reach. In a pickle, such as training_args.bin, it is the limit that it stands in for."""

    limit: int

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[type, tuple[int]]:
        return int, (self.limit,)


def _limit_lifted(args: Any) -> contextlib.AbstractContextManager[None]:
    """Hides `save_total_limit` from code that would delete old checkpoints before the new one is sealed."""
    limit = args.save_total_limit
    if not limit or isinstance(limit, _NoLimit):
        return contextlib.nullcontext()
    stand_in = _NoLimit(sys.maxsize)
    stand_in.limit = limit
    return _limit_set_to(args, stand_in)


def _limit_shown(args: Any) -> contextlib.AbstractContextManager[None]:
    """Undoes `_limit_lifted` for a while."""
    limit = args.save_total_limit
    return _limit_set_to(args, limit.limit) if isinstance(limit, _NoLimit) else contextlib.nullcontext()


@contextlib.contextmanager
def _limit_set_to(args: Any, limit: int) -> Iterator[None]:
    before, args.save_total_limit = args.save_total_limit, limit
    try:
        yield
    finally:
        args.save_total_limit = before
