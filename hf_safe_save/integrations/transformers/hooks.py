"""The callback's events, which work in any loop that drives callbacks. Each one calls `CheckpointManager`.

An event has a part before the other callbacks and a part after them. A guarded callback handler runs the
others in between. Without one, both parts run at this callback's place in the list.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import CallbackHandler

from hf_safe_save.adapter.restore import accept_converted_files
from hf_safe_save.checkpointing import schedule_free
from hf_safe_save.checkpointing.context import Options
from hf_safe_save.findings import Code, warning
from hf_safe_save.integrations.transformers.model import serving
from hf_safe_save.integrations.transformers.run import (
    Framework,
    RunMemory,
    TrainerRun,
    calling_trainers,
    resumed_from,
    trainer_of,
)

# The TrainingArguments of the run whose event a guarded handler is seeing to.
_HANDLED: ContextVar[object] = ContextVar("handled", default=None)
# transformers' own callbacks for progress and flow. They touch neither the model nor its files.
_HARMLESS = (
    "transformers.trainer_callback",
    "transformers.trainer_jit_checkpoint",
    "transformers.utils.notebook",
)
# For the `on_save` of transformers' loggers, whether the logger is set to upload checkpoints.
_UPLOADS: dict[str, Callable[[Any], object]] = {
    "ClearMLCallback": lambda logger: logger._log_model,
    "DVCLiveCallback": lambda logger: logger._log_model == "all",
    "FlyteCallback": lambda logger: logger.sync_checkpoints,
    "MLflowCallback": lambda logger: logger._log_artifacts,
    "NeptuneCallback": lambda logger: logger._should_upload_checkpoint,
    "SwanLabCallback": lambda logger: False,
    "TrackioCallback": lambda logger: False,
    "WandbCallback": lambda logger: logger._log_model == "checkpoint",
}


class Hooks(TrainerCallback):  # type: ignore[misc]
    """The base of `SafeAdapterSave`, which is public. So all that is not an event is private."""

    def __init__(self, options: Options, frameworks: Sequence[Framework]) -> None:
        self._options, self._frameworks = options, frameworks
        # By TrainingArguments, as one callback may serve several Trainers.
        self._memories: dict[int, RunMemory] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_memories": {}}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._unless_handled("on_train_begin", args, state, kwargs)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        memory = self._memory(args)
        memory.manager.before_step(kwargs.get("optimizer"))
        if memory.is_evaluated:
            memory.is_evaluated = False
            schedule_free.to_training(kwargs.get("optimizer"))
        # Only now, so that loggers and the user's alerts have seen the step.
        if memory.was_logged and memory.manager.has_begun:
            memory.was_logged = False
            memory.manager.stop_if_diverged(self._run(args, state, kwargs))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        manager = self._memory(args).manager
        # A callback ahead of this one, such as that for SIGTERM, may have saved this step already.
        manager.progress.after_step(kwargs.get("optimizer"), is_saved=manager.is_sealed(state.global_step))
        self._memory(args).was_logged = _is_logged_step(args, state)
        if control.should_save:
            self._as_evaluated(args, kwargs)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._memory(args).was_logged |= getattr(args, "logging_strategy", None) == "epoch"
        # Training may end here. The best checkpoint must not be loaded while the optimizer is in training.
        self._as_evaluated(args, kwargs)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The Trainer goes on from the evaluated weights, as it would without this callback.
        schedule_free.forget(kwargs.get("optimizer"))

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        # The run's totals. The Trainer's next lines may delete every checkpoint but the best.
        if logs and "train_runtime" in logs:
            self._memory(args).manager.wait()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._unless_handled("on_save", args, state, kwargs)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        schedule_free.forget(kwargs.get("optimizer"))
        self._unless_handled("on_train_end", args, state, kwargs)

    def _as_evaluated(self, args: Any, given: dict[str, Any]) -> None:
        if (memory := self._memory(args)).manager.has_begun:
            memory.is_evaluated |= schedule_free.to_evaluation(given.get("optimizer"))

    def _unless_handled(self, event: str, args: Any, state: Any, given: dict[str, Any]) -> None:
        if _HANDLED.get() is not args:
            with self._around(event, self._run(args, state, given), given.get("optimizer"), callbacks=()):
                pass

    @contextlib.contextmanager
    def _around(
        self, event: str, run: TrainerRun, optimizer: Any, callbacks: Iterable[Any]
    ) -> Iterator[None]:
        """`callbacks` are those that run inside the block."""
        if event == "on_train_begin":
            run.memory.restart()
            run.require_unattended_support()
        if not run.targets:
            if event == "on_train_begin":
                message = "The model has no PEFT adapter, so SafeAdapterSave leaves its saves to the Trainer."
                run.warn_once(warning(Code.NO_ADAPTER, message))
            yield
        elif event == "on_train_begin":
            self._guard(run)
            with run.manager.beginning(run, resumed_from(run), run.memory.resume_plan, optimizer):
                yield
            # As it is after loading a checkpoint.
            run.memory.is_evaluated = True
            for target in run.targets:
                accept_converted_files(target.root)
            run.announce()
            run.warn_of_ignored_learning_rate(optimizer)
            run.warn_of_unsaved_parameters(optimizer)
        elif event == "on_save":
            with run.manager.sealing(run):
                yield
        else:
            ending = run.manager.ending(run, others_follow=bool(listeners(callbacks, event)))
            with ending as final, contextlib.ExitStack() as stack:
                for target, snapshot in final.snapshots.items():
                    if (view := final.views[target]).is_sharded(snapshot.adapters):
                        stack.enter_context(serving(view, snapshot, lambda: _is_other_trainer_calling(run)))
                yield

    def _guard(self, run: TrainerRun) -> None:
        """Where `SafeAdapterSave` installs the guard."""

    def _memory(self, args: Any) -> RunMemory:
        if id(args) not in self._memories:
            self._memories[id(args)] = RunMemory()
        return self._memories[id(args)]

    def _run(self, args: Any, state: Any, given: dict[str, Any], trainer: Any = None) -> TrainerRun:
        """`given` are an event's keyword arguments."""
        trainer = trainer_of(self, args) if trainer is None else trainer
        return TrainerRun.of(
            self._options,
            self._frameworks,
            self._memory(args),
            trainer=trainer,
            args=args,
            state=state,
            # The handler's model is stale after a script has replaced the Trainer's.
            model=getattr(trainer, "model", given.get("model")),
            processing_class=given.get("processing_class", given.get("tokenizer")),
        )

    def _run_of(self, trainer: Any) -> TrainerRun:
        given = {"processing_class": getattr(trainer, "processing_class", None)}
        return self._run(trainer.args, trainer.state, given, trainer)


class GuardedHandler(CallbackHandler):  # type: ignore[misc]
    """Gives the callback the first and the last word at an event, wherever it stands in the list."""

    def call_event(self, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        hooks = _guarding(self.callbacks) if event in ("on_train_begin", "on_save", "on_train_end") else None
        if hooks is None:
            return super().call_event(event, args, state, control, **kwargs)
        run = hooks._run(args, state, {"model": self.model, "processing_class": self.processing_class})
        if event == "on_save" and run.manager.is_abandoned(state.global_step):
            return control
        with hooks._around(event, run, self.optimizer, self.callbacks), contextlib.ExitStack() as stack:
            stack.callback(_HANDLED.reset, _HANDLED.set(args))
            return super().call_event(event, args, state, control, **kwargs)


def guarded_memory(trainer: Any) -> RunMemory | None:
    """None once the callback has been removed, which leaves the guard idle."""
    hooks = _guarding(trainer.callback_handler.callbacks)
    return hooks._memory(trainer.args) if hooks else None


def protected_run(trainer: Any) -> TrainerRun | None:
    """None once the callback has been removed, or if the model has no adapters."""
    hooks = _guarding(trainer.callback_handler.callbacks)
    run = hooks._run_of(trainer) if hooks else None
    return run if run and run.targets else None


def listeners(callbacks: Iterable[Any], event: str) -> list[str]:
    """The names of the other callbacks that may touch the model or its files at `event`."""
    return [type(callback).__name__ for callback in callbacks if _listens(callback, event)]


def _listens(callback: Any, event: str) -> bool:
    method = getattr(getattr(callback, event, None), "__func__", None)
    if isinstance(callback, Hooks) or type(callback).__module__ in _HARMLESS:
        return False
    if event == "on_save" and getattr(method, "__module__", "").startswith("transformers.integrations."):
        with contextlib.suppress(KeyError, AttributeError):
            return bool(_UPLOADS[getattr(method, "__qualname__", "").partition(".")[0]](callback))
    return method is not getattr(TrainerCallback, event, None)


def _is_logged_step(args: Any, state: Any) -> bool:
    """By the schedule, which all ranks share. `on_log` and `control.should_log` may be rank 0's alone."""
    if state.global_step == 1 and getattr(args, "logging_first_step", False):
        return True
    is_by_steps = getattr(args, "logging_strategy", None) == "steps" and state.logging_steps
    return bool(is_by_steps and state.global_step % state.logging_steps == 0)


def _guarding(callbacks: Iterable[Any]) -> Hooks | None:
    return next((c for c in callbacks if isinstance(c, Hooks) and c._options.guard_trainer), None)


def _is_other_trainer_calling(run: TrainerRun) -> bool:
    """Loggers such as W&B save the model on rank 0 alone, through a Trainer of their own."""
    return next((trainer for trainer, _ in calling_trainers()), run.trainer) is not run.trainer
