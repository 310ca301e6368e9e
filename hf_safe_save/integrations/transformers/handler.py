"""Gives the callback the first and the last word at an event, wherever it stands in the list."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import CallbackHandler

from hf_safe_save.adapter.save import Request
from hf_safe_save.adapter.snapshot import Snapshot
from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.integrations.transformers import patching
from hf_safe_save.integrations.transformers.callers import calling_trainers
from hf_safe_save.integrations.transformers.hooks import Hooks
from hf_safe_save.integrations.transformers.model import intercepting, serve

_EVENTS = frozenset({"on_train_begin", "on_save", "on_train_end"})
# transformers' own callbacks for progress and flow. They touch neither the model nor its files.
_HARMLESS = (
    "transformers.trainer_callback",
    "transformers.trainer_jit_checkpoint",
    "transformers.utils.notebook",
)


def guard_handler(handler: Any) -> None:
    patching.wrap(handler, front=_GuardedHandler)


def guarding_hooks(callbacks: Iterable[Any]) -> Hooks | None:
    """None once the callback has been removed, which leaves the guard idle."""
    return next((c for c in callbacks if isinstance(c, Hooks) and c._options.guard_trainer), None)


def others_listen(callbacks: Iterable[Any], event: str) -> bool:
    return any(
        not isinstance(callback, Hooks)
        and type(callback).__module__ not in _HARMLESS
        and getattr(getattr(callback, event, None), "__func__", None) is not getattr(TrainerCallback, event)
        for callback in callbacks
    )


class _GuardedHandler(CallbackHandler):  # type: ignore[misc]
    def call_event(self, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        hooks = guarding_hooks(self.callbacks) if event in _EVENTS else None
        if hooks is None:
            return super().call_event(event, args, state, control, **kwargs)
        run = hooks._run_for(args, state, {"model": self.model, "processing_class": self.processing_class})
        if event == "on_save" and run.memory.abandoned_step == state.global_step:
            return control
        with contextlib.ExitStack() as stack:
            if event == "on_train_begin":
                stack.enter_context(hooks._around_train_begin(run, self.optimizer))
            elif run.targets and event == "on_save":
                stack.enter_context(hooks._around_save(run))
            elif run.targets:
                follow = others_listen(self.callbacks, event)
                final = stack.enter_context(hooks._around_train_end(run, others_follow=follow))
                for snapshot in final.snapshots.values():
                    lend = functools.partial(_serve_other_trainers, run, snapshot)
                    stack.enter_context(intercepting(snapshot.view.model, lend))
            stack.enter_context(_leading(self.callbacks, args))
            return super().call_event(event, args, state, control, **kwargs)


@contextlib.contextmanager
def _leading(callbacks: list[Any], args: Any) -> Iterator[None]:
    ours = [callback for callback in callbacks if isinstance(callback, Hooks)]
    for callback in ours:
        callback._led.add(id(args))
    try:
        yield
    finally:
        for callback in ours:
            callback._led.discard(id(args))


def _serve_other_trainers(run: RunContext, snapshot: Snapshot, request: Request) -> bool:
    """Loggers such as W&B save the model on rank 0 alone, through a Trainer of their own."""
    caller = next((trainer for trainer, _ in calling_trainers()), run.trainer)
    is_sharded = snapshot.view.is_sharded(snapshot.adapters)
    return is_sharded and caller is not run.trainer and serve(snapshot, request)
