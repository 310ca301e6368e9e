"""Gives the callback to every Trainer of a process, for commands that run other people's training code.

The way in is transformers' `CallbackHandler`, since some Trainers, such as those for PPO, never call
`Trainer.__init__`. This module is imported while transformers is, so the callback is imported on first use.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hf_safe_save.findings import Code, warning
from hf_safe_save.integrations.request import Request
from hf_safe_save.log import logger


def inject(request: Request) -> None:
    """Changes `CallbackHandler` for the rest of the process. A second call only replaces the request."""
    from transformers.trainer_callback import CallbackHandler

    if "_safe_save_injector" not in vars(CallbackHandler):
        for name in ("add_callback", "on_init_end", "on_train_begin"):
            setattr(CallbackHandler, name, _through_injector(name, getattr(CallbackHandler, name)))
    CallbackHandler._safe_save_injector = _Injector(request)


def _through_injector(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(handler: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(stock, handler, *args, **kwargs)
        return getattr(handler._safe_save_injector, name)(handler, call)

    return method


class _Injector:
    """Each public method surrounds the handler's method of that name, which `call` runs."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._injected: weakref.WeakSet[Any] = weakref.WeakSet()

    def add_callback(self, handler: Any, call: functools.partial[Any]) -> Any:
        if self._injected:
            self._make_way(handler, [*call.args, *call.keywords.values()])
        return call()

    def on_init_end(self, handler: Any, call: Callable[[], Any]) -> Any:
        trainers = _calling_trainers()
        # Loggers such as W&B build a Trainer inside another's event, to save the model on rank 0 alone.
        if len(trainers) == 1:
            self._give_callback(handler)
        return call()

    def on_train_begin(self, handler: Any, call: Callable[[], Any]) -> Any:
        """For Trainers that fire no on_init_end, or whose list of callbacks has changed since."""
        trainer = next((t for t in _calling_trainers() if t.callback_handler is handler), None)
        if trainer is None:
            return call()
        self._give_callback(handler)
        if trainer.args.process_index == 0:
            self._warn(handler)
        control = call()
        for receipt in self._request.receipts:
            # On another node there is no such folder.
            with contextlib.suppress(OSError):
                Path(receipt).touch()
        return control

    def _give_callback(self, handler: Any) -> None:
        """Leaves the handler with one callback of ours."""
        from hf_safe_save.integrations.callback import SafeAdapterSave

        # logging.config disables all loggers that exist, and the script's author did not know of ours.
        logger.disabled = False
        self._make_way(handler, handler.callbacks)
        if not _protecting(handler.callbacks):
            self._injected.add(callback := SafeAdapterSave(**self._request.options))
            handler.callbacks.append(callback)

    def _make_way(self, handler: Any, callbacks: list[Any]) -> None:
        """If `callbacks` has a SafeAdapterSave of the script's own, that takes the place of ours."""
        if any(callback not in self._injected for callback in _protecting(callbacks)):
            for callback in _protecting(handler.callbacks):
                if callback in self._injected:
                    handler.callbacks.remove(callback)

    def _warn(self, handler: Any) -> None:
        """Of options that the script's own callback overrules."""
        present, asked = _protecting(handler.callbacks)[0], self._request.options
        own = present._options.as_arguments()
        if ignored := [name for name in asked if own[name] != asked[name] and present not in self._injected]:
            message = (
                "The Trainer has a SafeAdapterSave of its own, which the command does not change. These "
                f"options have no effect: {', '.join(ignored)}."
            )
            logger.warning("%s", warning(Code.BAD_ARGUMENT, message))


def _protecting(callbacks: list[Any]) -> list[Any]:
    """`add_callback` also takes a class."""
    from hf_safe_save.integrations.callback import SafeAdapterSave

    return [c for c in callbacks if issubclass(c if isinstance(c, type) else type(c), SafeAdapterSave)]


def _calling_trainers() -> list[Any]:
    from hf_safe_save.integrations.transformers.callers import calling_trainers

    return calling_trainers()
