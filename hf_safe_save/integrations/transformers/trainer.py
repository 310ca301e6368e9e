"""The Trainer's methods that the guard takes over.

A guarded Trainer's class is (Front, its own class, Back). A subclass's overrides thus run inside
Front's, and their `super()` calls land in Back's. A method that a script sets on the instance, or on that
class, would come before Front's, so it gets the same wrapper as Front's has.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import Trainer

from hf_safe_save.checkpointing import portability
from hf_safe_save.checkpointing.checkpoint import CheckpointSave, seal_pending
from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.checkpointing.restore import confirm_restored, load_adapters
from hf_safe_save.checkpointing.resume import checkpoint_to_resume, loading_known_state
from hf_safe_save.checkpointing.start import refuse_unsupported
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.integrations.transformers import patching, save_limit
from hf_safe_save.integrations.transformers.fsdp1_optimizer import load_optimizer
from hf_safe_save.integrations.transformers.handler import guarding_hooks, others_listen
from hf_safe_save.integrations.transformers.hub import safe_push
from hf_safe_save.integrations.transformers.model import guard_models, release_models
from hf_safe_save.integrations.transformers.patching import Wrapper, overrides, unwrap_replaced, wrap_replaced
from hf_safe_save.integrations.transformers.save_model import save_model


def guard_trainer(trainer: Any) -> None:
    patching.wrap(trainer, front=Front, back=Back)
    wrap_replaced(trainer, _WRAPPERS)


def protected_run(trainer: Any) -> RunContext | None:
    """None when the callback has been removed, or the model has no adapters."""
    hooks = guarding_hooks(trainer.callback_handler.callbacks)
    run = hooks._run_of(trainer) if hooks else None
    return run if run and run.targets else None


def open_checkpoint(trainer: Any) -> CheckpointSave | None:
    hooks = guarding_hooks(trainer.callback_handler.callbacks)
    return hooks._memory(trainer.args).checkpoint if hooks else None


def _around_checkpoint(trainer: Any, save: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    run = protected_run(trainer)
    if run is None or run.memory.in_save_checkpoint:
        try:
            save(*args, **kwargs)
        except SafeSaveError as error:
            if run is None or run.options.on_checkpoint_failure == "raise":
                raise
            # A script's function around this call was promised that training goes on, so it finishes first.
            run.memory.checkpoint.failure = error
        return
    seal_pending(run.memory)
    checkpoint = CheckpointSave(run, run.checkpoint_folder(), guarded=True)
    with checkpoint.abandoned_on_error():
        # A subclass may count on finding no folder where there was none. Its `super()` marks it then.
        checkpoint.begin(marks_new_folder=not overrides(trainer, "_save_checkpoint"))
        checkpoint.in_trainer = run.memory.in_save_checkpoint = True
        try:
            # Old checkpoints are deleted by us, after the seal.
            with save_limit.lifted(trainer.args):
                save(*args, **kwargs)
        finally:
            checkpoint.in_trainer = run.memory.in_save_checkpoint = False
        if checkpoint.failure is not None:
            raise checkpoint.failure
        # Some ranks may have callbacks that others lack.
        callbacks = trainer.callback_handler.callbacks
        others_follow = checkpoint.coordinator.decide(lambda: others_listen(callbacks, "on_save"), any)
        # The Trainer clears this flag when it fires on_save. If it is not set, none will follow.
        if not trainer.control.should_save:
            checkpoint.seal()
        elif others_follow:
            checkpoint.release()


def _around_save_model(trainer: Any, save: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    result = save(*args, **kwargs)
    checkpoint, folder = open_checkpoint(trainer), args[0] if args else kwargs.get("output_dir")
    if checkpoint is not None and checkpoint.in_trainer and checkpoint.folder == Path(folder or ""):
        checkpoint.in_trainer = False
        # The Trainer's collectives come next, and no rank may enter them if one has failed.
        if checkpoint.run.backend() != "ddp" or getattr(trainer.state, "best_global_step", None):
            checkpoint.agree()
    return result


def _push_after_seal(trainer: Any, push: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    if (checkpoint := open_checkpoint(trainer)) and checkpoint.run.memory.in_save_checkpoint:
        checkpoint.push = functools.partial(push, *args, **kwargs)
    else:
        push(*args, **kwargs)


def _rotate_after_seal(trainer: Any, rotate: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    if (checkpoint := open_checkpoint(trainer)) and checkpoint.run.memory.in_save_checkpoint:
        checkpoint.rotate = functools.partial(rotate, *args, **kwargs)
    else:
        rotate(*args, **kwargs)


def _around_load_best(trainer: Any, load: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    if (run := protected_run(trainer)) and overrides(trainer, "_load_best_model"):
        run.memory.has_own_best = True
    return load(*args, **kwargs)


_WRAPPERS: dict[str, Wrapper] = {
    "_save_checkpoint": _around_checkpoint,
    "save_model": _around_save_model,
    "_push_from_checkpoint": _push_after_seal,
    # Not in Front: newer Trainers have no such method, and scripts test for that.
    "_rotate_checkpoints": _rotate_after_seal,
    "_load_best_model": _around_load_best,
}


class Front(Trainer):  # type: ignore[misc]
    def train(self, *args: Any, **kwargs: Any) -> Any:
        if run := protected_run(self):
            refuse_unsupported(run)
            guard_models(run)
        try:
            return super().train(*args, **kwargs)
        except BaseException as exception:
            if checkpoint := open_checkpoint(self):
                checkpoint.close(exception)
            raise
        finally:
            if hooks := guarding_hooks(self.callback_handler.callbacks):
                hooks._memory(self.args).end()

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        # A callback may replace a method while training runs.
        wrap_replaced(self, _WRAPPERS)
        result = super()._maybe_log_save_evaluate(*args, **kwargs)
        is_cut_short = self.control.should_training_stop and self.state.global_step < self.state.max_steps
        if is_cut_short and (run := protected_run(self)) and run.memory.sigterm_step is not None:
            # With a limit of one, the Trainer would end by deleting the newest checkpoint for the best.
            run.memory.until_end.enter_context(save_limit.lifted(self.args))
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


class Back(Trainer):  # type: ignore[misc]
    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        run = protected_run(self) if resume_from_checkpoint else None
        if run and (chosen := checkpoint_to_resume(run, resume_from_checkpoint)):
            with portability.resuming(run, chosen), loading_known_state(run, chosen):
                return super().train(str(chosen), *args, **kwargs)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        checkpoint = open_checkpoint(self) if overrides(self, "_save_checkpoint") else None
        if checkpoint is not None:
            checkpoint.mark()
        super()._save_checkpoint(*args, **kwargs)
        if checkpoint is not None:
            # The subclass may go on to copy or rename the folder.
            checkpoint.release()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        run = protected_run(self)
        if run is None:
            super().save_model(output_dir, _internal_call=_internal_call)
            return
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        stock_save = functools.partial(super().save_model, str(folder), _internal_call=True)
        # `_save` stores the arguments.
        with save_limit.shown(self.args):
            save_model(run, folder, stock_save)
        if self.args.push_to_hub and not _internal_call:
            revision = {"revision": self.args.hub_revision} if hasattr(self.args, "hub_revision") else {}
            self.push_to_hub(commit_message="Model save", **revision)

    def _push_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        safe_push(super()._push_from_checkpoint)(*args, **kwargs)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        return safe_push(super().push_to_hub)(*args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if not _load_adapters(self, resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        stock_load = functools.partial(super()._load_optimizer_and_scheduler, checkpoint)
        run = protected_run(self)
        load_optimizer(run, checkpoint, stock_load) if run else stock_load()

    def _load_best_model(self) -> None:
        if not _load_adapters(self, self.state.best_model_checkpoint):
            super()._load_best_model()
        # What the subclass does to the weights after this is meant, so they are compared now.
        if (run := protected_run(self)) and run.memory.has_own_best:
            with run.coordinate("best") as coordinator:
                confirm_restored(run, coordinator, Path(self.state.best_model_checkpoint), trains_on=False)


def run_that_loads_adapters(trainer: Any) -> RunContext | None:
    """None where the Trainer must load: a backend's own files, or a wrapper's whole state."""
    run = protected_run(trainer)
    if run is None or run.targets[0].root.path or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return None
    return run


def _load_adapters(trainer: Any, checkpoint: str) -> bool:
    run = run_that_loads_adapters(trainer)
    return run is not None and Coordinator().agree(lambda: load_adapters(run, Path(checkpoint)))


def _release_if_removed(trainer: Any, run: RunContext | None) -> None:
    if guarding_hooks(trainer.callback_handler.callbacks) is None:
        if run is not None:
            release_models(run)
        unwrap_replaced(trainer)
        for guarded in (trainer, trainer.callback_handler, *trainer.callback_handler.callbacks):
            if patching.original_class(guarded) is not type(guarded):
                patching.unwrap(guarded)
