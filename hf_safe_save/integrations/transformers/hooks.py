"""The callback's events, which work in any loop that drives callbacks.

An event has a part before the other callbacks and a part after them. A guarded callback handler runs the
others in between. Without one, both parts run at this callback's place in the list.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import CallbackHandler

from hf_safe_save.adapter.restore import accept_converted_files
from hf_safe_save.checkpointing import schedule_free
from hf_safe_save.checkpointing.context import Options
from hf_safe_save.checkpointing.store.background import stop_if_signalled
from hf_safe_save.checkpointing.store.part import OtherCode
from hf_safe_save.findings import Code, warning
from hf_safe_save.formats.final_record import Ended
from hf_safe_save.integrations.transformers import limit
from hf_safe_save.integrations.transformers.callers import calling_trainers, trainer_of
from hf_safe_save.integrations.transformers.checkpoint import (
    begin_checkpoint,
    best_of,
    load_final_extras,
    parts_of,
    save_result,
)
from hf_safe_save.integrations.transformers.listeners import listeners
from hf_safe_save.integrations.transformers.model import serving
from hf_safe_save.integrations.transformers.position import follow_data
from hf_safe_save.integrations.transformers.run import Framework, RunMemory, TrainerRun

# The TrainingArguments of the run whose event a guarded handler is seeing to.
_HANDLED: ContextVar[object] = ContextVar("handled", default=None)
_GUARDED_EVENTS = (
    "on_train_begin",
    "on_epoch_begin",
    "on_epoch_end",
    "on_evaluate",
    "on_save",
    "on_train_end",
)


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
        memory.manager.progress.before_step(kwargs.get("optimizer"))
        # No `on_save` may have followed the last checkpoint.
        memory.until_on_save.close()
        memory.is_epoch_under_way = True
        if memory.feed:
            memory.feed.note_step()
        stop_if_signalled()
        if memory.is_evaluated:
            memory.is_evaluated = False
            schedule_free.to_training(kwargs.get("optimizer"))
        # Only now, so that loggers and the user's alerts have seen the step.
        if memory.was_logged and memory.manager.has_begun:
            memory.was_logged = False
            memory.manager.check_health(self._run(args, state, kwargs))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        manager = self._memory(args).manager
        manager.note_step(state.global_step)
        # A callback ahead of this one, such as that for SIGTERM, may have saved this step already.
        manager.progress.after_step(kwargs.get("optimizer"), is_saved=manager.has_saved(state.global_step))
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
        if reason := run.why_left_alone:
            if event == "on_train_begin":
                message = f"{reason} So SafeAdapterSave leaves the saves to the Trainer."
                run.warn_once(warning(Code.NO_ADAPTER, message))
            yield
        elif event == "on_train_begin":
            unprotected, resumed_from = self._guard(run), run.resumed_from
            if resumed_from is None and run.state.global_step > 0:
                unprotected.append("this resume, whose checkpoint is not known")
            elif resumed_from and run.memory.start is None and _is_guarded(run):
                unprotected.append(
                    "choosing this checkpoint, as the callback was added after the Trainer was built"
                )
            memory, is_guarded = run.memory, _is_guarded(run)
            if is_guarded:
                follow_data(run, resumed_from)
            stops = memory.stops if is_guarded else None
            with run.manager.beginning(run, resumed_from, memory.start, parts_of(run), optimizer, stops):
                yield
            memory.saved_as_of = run.state.global_step, memory.evaluations
            # The Trainer looks at max_steps only after a step, so each restart would take one more.
            has_ended = run.state.global_step >= run.state.max_steps > 0 or memory.has_stopped_early
            memory.takes_no_step = bool(run.manager.finished or (has_ended and run.options.auto_resume))
            if not is_guarded:
                # Nothing will hold back the Trainer's own deleting and overwriting.
                with run.coordinate("earlier") as coordinator:
                    coordinator.in_turn(run.writes, run.manager.store.output_dir.earlier.rescue)
            run.memory.sealed_best = best_of(run.state)
            # A checkpoint holds a schedule-free optimizer's weights for evaluation, and not for training.
            run.memory.is_evaluated = True
            for target in run.targets:
                accept_converted_files(target.root)
            run.announce(unprotected)
            run.warn_of_ignored_learning_rate(optimizer)
            run.warn_of_unsaved_parameters(optimizer)
        elif event == "on_save":
            if not run.memory.is_saving:
                self._take_over_checkpoint(run, is_read=bool(listeners(callbacks, event)))
            with run.memory.until_on_save:
                yield
        else:
            run.memory.until_on_save.close()
            save_result(run)
            # With a limit of one, the Trainer would have deleted all but the best by now.
            keeps_only_best = limit.is_hidden(run.args)
            run.memory.between_epochs.close()
            run.memory.while_training.close()
            others_follow = bool(listeners(callbacks, event))
            if run.manager.finished:
                load_final_extras(run, run.manager.finished.folder)
            ending = run.manager.ending(
                run, _how_it_ended(run), others_follow=others_follow, keeps_only_best=keeps_only_best
            )
            with ending as final, contextlib.ExitStack() as stack:
                for target, snapshot in final.snapshots.items():
                    if (view := final.views[target]).is_sharded(snapshot.adapters):
                        stack.enter_context(serving(view, snapshot, lambda: _is_other_trainer_calling(run)))
                yield

    def _take_over_checkpoint(self, run: TrainerRun, *, is_read: bool) -> None:
        """One that the loop has written without the guard. It may delete it soon, so training waits."""
        run.warn_of_foreground("the Trainer's own save is not guarded")
        if _is_guarded(run) and not run.manager.has_saved(run.state.global_step):
            message = (
                "This checkpoint was not written by _save_checkpoint. It is proven and sealed, but deleting "
                "older ones and pushing did not wait for that."
            )
            run.warn_once(warning(Code.GUARD_UNAVAILABLE, message))
        begin_checkpoint(run, None, OtherCode(reads=is_read, waits=True, has_written=True))

    def _guard(self, run: TrainerRun) -> list[str]:
        """Where `SafeAdapterSave` installs the guard. Gives what stays unprotected."""
        raise NotImplementedError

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
        call = functools.partial(super().call_event, event, args, state, control, **kwargs)
        hooks = _guarding(self.callbacks) if event in _GUARDED_EVENTS else None
        if hooks is None:
            with limit.shown(args):
                return call()
        if event in ("on_epoch_end", "on_evaluate"):
            _wait_for_seal(hooks, args, listeners(self.callbacks, event), chooses_best=event == "on_evaluate")
        if event in ("on_epoch_begin", "on_epoch_end"):
            return _between_epochs(hooks._memory(args), event, args, state, call)
        if event == "on_evaluate":
            was_stopping = control.should_training_stop
            hooks._memory(args).evaluations += 1
            with limit.shown(args):
                control = call()
            hooks._memory(args).has_stopped_early |= control.should_training_stop and not was_stopping
            return control
        run = hooks._run(args, state, {"model": self.model, "processing_class": self.processing_class})
        if (
            event == "on_save"
            and run.manager.has_saved(state.global_step)
            and run.checkpoint.outcome == "failed"
        ):
            run.memory.until_on_save.close()
            return control
        with hooks._around(event, run, self.optimizer, self.callbacks), contextlib.ExitStack() as stack:
            stack.enter_context(limit.shown(args))
            stack.callback(_HANDLED.reset, _HANDLED.set(args))
            return call()


def _wait_for_seal(hooks: Hooks, args: Any, readers: list[str], *, chooses_best: bool) -> None:
    """At the events at which scripts back their checkpoints up, and at which the best one is chosen."""
    store = hooks._memory(args).manager.store
    if chooses_best and store.settings.trains_on and not hooks._memory(args).is_saving:
        # A checkpoint that has failed must not be the one to beat.
        store.wait(raises=False)
    if readers and not hooks._options.background:
        store.join()


def _between_epochs(memory: RunMemory, event: str, args: Any, state: Any, call: Callable[[], Any]) -> Any:
    """With a limit of one, the Trainer ends by deleting all checkpoints but the best.

    Among them may be the one in flight, the last sane one, or the one that SIGTERM asked for. So the limit is
    hidden after each epoch, any of which may be the last, and the manager does the deleting.
    """
    memory.between_epochs.close()
    memory.is_epoch_under_way = False
    control = call()
    alarm, step = memory.manager.alarm, state.global_step
    if memory.takes_no_step:
        control.should_save = control.should_evaluate = control.should_log = False
    elif event == "on_epoch_begin" and memory.feed:
        memory.feed.expect_pass()
    elif alarm and control.should_training_stop and memory.polled_step != step < state.max_steps:
        # The script's own handler may have stopped training, and that must not cost the steps since.
        memory.polled_step = step
        control.should_save |= alarm.due() not in (None, "clock") and not memory.manager.has_saved(step)
    has_best = state.best_model_checkpoint or getattr(args, "metric_for_best_model", None)
    if event == "on_epoch_end" and memory.manager.has_begun and has_best and limit.limit_of(args) == 1:
        memory.between_epochs.enter_context(limit.hidden(args))
    return control


def guarded_memory(trainer: Any) -> RunMemory | None:
    """None once the callback has been removed, which leaves the guard idle."""
    hooks = _guarding(trainer.callback_handler.callbacks)
    return hooks._memory(trainer.args) if hooks else None


def protected_run(trainer: Any) -> TrainerRun | None:
    """None once the callback has been removed, or if it leaves this run's saves to the Trainer."""
    hooks = _guarding(trainer.callback_handler.callbacks)
    run = hooks._run_of(trainer) if hooks else None
    return run if run and not run.why_left_alone else None


def _is_logged_step(args: Any, state: Any) -> bool:
    """By the schedule, which all ranks share. `on_log` and `control.should_log` may be rank 0's alone."""
    if state.global_step == 1 and getattr(args, "logging_first_step", False):
        return True
    is_by_steps = getattr(args, "logging_strategy", None) == "steps" and state.logging_steps
    return bool(is_by_steps and state.global_step % state.logging_steps == 0)


def _is_guarded(run: TrainerRun) -> bool:
    return isinstance(getattr(run.trainer, "callback_handler", None), GuardedHandler)


def _how_it_ended(run: TrainerRun) -> Ended:
    is_stopped = getattr(getattr(run.trainer, "control", None), "should_training_stop", True)
    if run.state.global_step >= run.state.max_steps or not is_stopped:
        return "last_step"
    return "early" if run.memory.has_stopped_early else "interrupted"


def _guarding(callbacks: Iterable[Any]) -> Hooks | None:
    return next((c for c in callbacks if isinstance(c, Hooks) and c._options.guard_trainer), None)


def _is_other_trainer_calling(run: TrainerRun) -> bool:
    """Loggers such as W&B save the model on rank 0 alone, through a Trainer of their own."""
    return next(iter(calling_trainers()), run.trainer) is not run.trainer
