"""The Trainer's methods that a script has replaced: in a subclass, on a class, or on the instance."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from transformers import Trainer

# Called with the Trainer, the method that it surrounds, and that method's arguments.
Wrapper = Callable[..., Any]


def overrides(trainer: Any, method: str) -> bool:
    """Whether a call of `method` runs code that is neither transformers' nor this package's."""
    if method in vars(trainer):
        return True
    for scope in map(vars, type(trainer).__mro__):
        if method in scope and not _is_ours(scope[method]):
            return not is_stock(scope[method])
    return False


def is_stock(method: object) -> bool:
    return bool(_module_of(method) == Trainer.__module__)


def has_own_save_pretrained(model: Any) -> bool:
    package = _module_of(model.save_pretrained).partition(".")[0]
    return package not in ("hf_safe_save", "peft", "transformers")


@dataclass(eq=False, repr=False)
class _Wrapped:
    """Not a closure, so that a copy or a pickle of the Trainer calls itself and not the original."""

    trainer: Any
    name: str
    wrapper: Wrapper
    # What the script set on the instance. None stands for whatever the class has at the time of the call.
    replacement: Callable[..., Any] | None

    @property
    def __wrapped__(self) -> Any:
        """`inspect.signature` looks for this name."""
        return self.replacement or _bound(self.trainer, self.name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapper(self.trainer, self.__wrapped__, *args, **kwargs)


def wrap_replaced(trainer: Any, wrappers: Mapping[str, Wrapper]) -> None:
    """Puts each wrapper around its method, where a replacement would be called ahead of the guard.

    A replacement may call the method that it found, so a wrapper must bear being called inside itself.
    """
    for name, wrapper in wrappers.items():
        own = vars(trainer).get(name)
        is_first = own is None and _is_ours(getattr(type(trainer), name, None))
        if not is_first and not isinstance(own, _Wrapped) and overrides(trainer, name):
            vars(trainer)[name] = _Wrapped(trainer, name, wrapper, own)


def unwrap_replaced(trainer: Any) -> None:
    for name, own in list(vars(trainer).items()):
        if isinstance(own, _Wrapped):
            del vars(trainer)[name]
            if own.replacement is not None:
                vars(trainer)[name] = own.replacement


def _bound(instance: object, name: str) -> Any:
    """As if the instance had no attribute of that name."""
    member = inspect.getattr_static(type(instance), name)
    return member.__get__(instance, type(instance)) if hasattr(member, "__get__") else member


def _is_ours(method: object) -> bool:
    return _module_of(method).startswith("hf_safe_save.")


def _module_of(method: object) -> str:
    """Where its code is from. `functools.wraps` copies `__module__`, so that cannot tell."""
    return str(getattr(method, "__globals__", {}).get("__name__", ""))
