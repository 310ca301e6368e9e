"""Giving one object a subclass of its class.

A closure set on the instance would break pickling, and a deep copy would call into the original.
"""

from __future__ import annotations

import copyreg
import functools
from typing import Any, SupportsIndex

ORIGINAL = "_hf_safe_save_original"


def wrap(instance: Any, *, front: type | None = None, back: type | None = None, copied: bool = True) -> None:
    """`front` overrides the object's class. `back` is where the `super()` calls of that class land.

    With `copied=False`, copies and pickles are of the original class and do not need this package.
    """
    if not any(layer is not None and isinstance(instance, layer) for layer in (front, back)):
        instance.__class__ = _subclass(instance.__class__, front, back, copied)


def unwrap(instance: object) -> None:
    """Does nothing if other code has put a class of its own on top since. The guard is then idle."""
    instance.__class__ = original_class(instance)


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
