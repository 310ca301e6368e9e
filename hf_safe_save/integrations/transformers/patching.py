"""Changing how single objects behave, and telling what a script has changed. No shared class is touched.

An object gets a subclass of its class. A closure set on the instance would break pickling, and a deep copy
would call into the original.
"""

from __future__ import annotations

import ast
import contextlib
import copyreg
import functools
import inspect
import sys
import textwrap
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, SupportsIndex

ORIGINAL = "_hf_safe_save_original"
# The libraries whose decorators transformers and PEFT may use.
_DECORATING = ("transformers", "torch", "accelerate", "huggingface_hub", "typing_extensions")
# Called with the Trainer or the model, the method that it surrounds, and that method's arguments.
Wrapper = Callable[..., Any]


def wrap(instance: Any, *, front: type | None = None, back: type | None = None, copied: bool = True) -> None:
    """`front` overrides the object's class. `back` is where the `super()` calls of that class land.

    With `copied=False`, copies and pickles are of the original class and do not need this package.
    """
    if not any(layer is not None and isinstance(instance, layer) for layer in (front, back)):
        instance.__class__ = _subclass(instance.__class__, front, back, copied)


def unwrap(instance: object) -> None:
    """Does nothing if other code has put a class of its own on top since. The guard is then idle."""
    instance.__class__ = original_class(instance)


@contextlib.contextmanager
def overriding(instance: Any, **methods: Callable[..., Any]) -> Iterator[None]:
    """While this lasts, the object has these methods. A copy of it has the original ones."""
    before = type(instance)
    instance.__class__ = _subclass.__wrapped__(before, type("Overrides", (), methods), None, False)
    try:
        yield
    finally:
        instance.__class__ = before


def original_class(instance: object) -> type:
    kind: type = vars(type(instance)).get(ORIGINAL, type(instance))
    return kind


@functools.cache
def _subclass(original: type, front: type | None, back: type | None, copied: bool) -> type:
    def __reduce_ex__(self: Any, protocol: SupportsIndex) -> Any:
        reduced = original.__reduce_ex__(self, max(int(protocol), 2))  # type: ignore[call-arg]
        if type(self) is not subclass or reduced[1][:1] != (subclass,):
            return reduced
        if copied:
            return (_new, (original, front, back), *reduced[2:])
        return (copyreg._reconstructor, (original, object, None), *reduced[2:])  # type: ignore[attr-defined]

    layers = [layer for layer in (front, original, back) if layer is not None]
    # A layer that derives from the original class stands in for it.
    bases = tuple(
        kind for kind in layers if kind is not original or not back or not issubclass(back, original)
    )
    names = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
    }
    subclass = type(original)(
        original.__name__, bases, {**names, ORIGINAL: original, "__reduce_ex__": __reduce_ex__}
    )
    return subclass


def _new(original: type, front: type | None, back: type | None) -> object:
    return object.__new__(_subclass(original, front, back, True))


def derives_from(instance: object, package: str, name: str | None = None) -> bool:
    """By name, so that the package is never imported, and its classes may move between releases."""
    return any(
        kind.__module__.startswith(f"{package}.") and name in (None, kind.__name__)
        for kind in type(instance).__mro__
    )


def overrides(trainer: Any, method: str) -> bool:
    """Whether a call of `method` runs code that is neither transformers' nor this package's."""
    if method in vars(trainer):
        return True
    for scope in map(vars, type(trainer).__mro__):
        if method in scope and not _is_ours(scope[method]):
            return not is_stock(scope[method])
    return False


def runs_code_after(trainer: Any, method: str) -> bool:
    """Whether other code runs once the Trainer's own `method` has returned, and may look at its files."""
    methods = (scope[method] for scope in map(vars, type(trainer).__mro__) if method in scope)
    theirs = [getattr(m, "__code__", None) for m in methods if not _is_ours(m) and not is_stock(m)]
    return method in vars(trainer) or not all(code and _ends_with_super(code, method) for code in theirs)


@functools.cache
def _ends_with_super(code: types.CodeType, method: str) -> bool:
    """As TRL's overrides do, which write a model card first.

    Where the source cannot tell, a save is slower.
    """
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return False
    calls = [node for node in ast.walk(function) if isinstance(node, ast.Attribute) and node.attr == method]
    match function:
        case ast.FunctionDef(body=[*_, ast.Expr(ast.Call(last)) | ast.Return(ast.Call(last))]):
            return calls == [last] and ast.unparse(calls[0].value).startswith("super(")
    return False


def is_stock(method: object) -> bool:
    """Whether it is transformers' own, under any decorators that transformers might put on it."""
    return _is_from(method, "transformers")


def is_a_librarys(method: object) -> bool:
    """The same, for the code of PEFT, transformers or this package."""
    return _is_from(method, "hf_safe_save", "peft", "transformers")


def _is_from(method: object, *packages: str) -> bool:
    package, inner = _module_of(method).partition(".")[0], getattr(method, "__wrapped__", None)
    if inner is None:
        return package in packages
    is_a_library = package in (*packages, *_DECORATING) or package in sys.stdlib_module_names
    return is_a_library and _is_from(inner, *packages)


def has_own_save_pretrained(model: Any) -> bool:
    """Whether other code takes part in it: a subclass, or a function set on the model or on PEFT's class."""
    scopes = (vars(model), *map(vars, type(model).__mro__))
    return not all(is_a_librarys(scope["save_pretrained"]) for scope in scopes if "save_pretrained" in scope)


@dataclass(eq=False, repr=False)
class _Wrapped:
    """Not a closure, so that a copy or a pickle of its owner calls itself and not the original."""

    owner: Any
    name: str
    wrapper: Wrapper
    # What the script set on the instance. None stands for whatever the class has at the time of the call.
    replacement: Callable[..., Any] | None

    @property
    def __wrapped__(self) -> Any:
        """`inspect.signature` looks for this name."""
        return self.replacement or _bound(self.owner, self.name)

    def __getattr__(self, name: str) -> Any:
        # Libraries mark their replacements, and look for the mark before they wrap again.
        if (name.startswith("__") and name != "__name__") or "replacement" not in vars(self):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapper(self.owner, self.__wrapped__, *args, **kwargs)


def wrap_replaced(trainer: Any, wrappers: Mapping[str, Wrapper]) -> None:
    """Puts each wrapper around its method, where a replacement would be called ahead of the guard.

    A replacement may call the method that it found, so a wrapper must bear being called inside itself.
    """
    for name, wrapper in wrappers.items():
        own = vars(trainer).get(name)
        is_first = own is None and _is_ours(getattr(type(trainer), name, None))
        if not is_first and not isinstance(own, _Wrapped) and overrides(trainer, name):
            vars(trainer)[name] = _Wrapped(trainer, name, wrapper, own)


def wrap_own(instance: Any, name: str, wrapper: Wrapper) -> None:
    """Puts `wrapper` around a function that was set on the instance itself, if there is one."""
    if callable(own := vars(instance).get(name)) and not isinstance(own, _Wrapped):
        vars(instance)[name] = _Wrapped(instance, name, wrapper, own)


def unwrap_replaced(instance: Any) -> None:
    for name, own in list(vars(instance).items()):
        if isinstance(own, _Wrapped):
            del vars(instance)[name]
            if own.replacement is not None:
                vars(instance)[name] = own.replacement


def _bound(instance: object, name: str) -> Any:
    """As if the instance had no attribute of that name."""
    member = inspect.getattr_static(type(instance), name)
    return member.__get__(instance, type(instance)) if hasattr(member, "__get__") else member


def _is_ours(method: object) -> bool:
    return _module_of(method).startswith("hf_safe_save.")


def _module_of(method: object) -> str:
    """Where its code is from. `functools.wraps` copies `__module__`, so that cannot tell."""
    return str(getattr(method, "__globals__", {}).get("__name__", ""))


class Differing:
    """An object in all but the given attributes. Pass it as `self` to a method that is to see those."""

    def __init__(self, original: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _hf_safe_save_original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hf_safe_save_original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._hf_safe_save_original, name, value)
