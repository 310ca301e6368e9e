"""The random state that batches are drawn from: the global generators, and the data's own."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import random
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

# How far the search for generators goes.
_DEPTH, _OBJECTS, _ITEMS = 7, 1500, 64
_PLAIN = (str, bytes, int, float, type, types.ModuleType, torch.Tensor, np.ndarray)


class _Kind(NamedTuple):
    make: Callable[[], Any]
    get: Callable[[Any], Any]
    put: Callable[[Any, Any], object]


_KINDS = {
    "python": _Kind(random.Random, lambda g: g.getstate(), lambda g, state: g.setstate(state)),
    "legacy numpy": _Kind(
        np.random.RandomState,
        lambda g: g.get_state(legacy=False),
        lambda g, state: g.set_state(state),
    ),
    "numpy": _Kind(
        np.random.default_rng,
        lambda g: g.bit_generator.state,
        lambda g, state: setattr(g.bit_generator, "state", state),
    ),
    "torch": _Kind(
        torch.Generator,
        lambda g: g.get_state().numpy().tobytes(),
        lambda g, state: g.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    ),
}
_CLASSES = {
    random.Random: "python",
    np.random.RandomState: "legacy numpy",
    np.random.Generator: "numpy",
    torch.Generator: "torch",
}
_GLOBAL = {
    "random": ("python", random),
    "numpy": ("legacy numpy", np.random),
    "torch": ("torch", torch.default_generator),
}

# By where a generator is, its kind and its state.
States = dict[str, tuple[str, Any]]


class Generators:
    """The global ones, and those that `roots` hold now, in attributes, closures or a function's globals."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._found: dict[str, tuple[str, Any]] = dict(_GLOBAL)
        # Attributes that are None. A collator may make its generator only when it is first called.
        self._vacant: dict[str, tuple[dict[str, Any], str]] = {}
        self._collators: dict[str, dict[str, Any]] = {}
        waiting = collections.deque((name, root, _DEPTH) for name, root in roots.items())
        seen: dict[int, object] = {}
        while waiting and len(seen) < _OBJECTS:
            path, thing, depth = waiting.popleft()
            if id(thing) in seen:
                continue
            seen[id(thing)] = thing
            if kind := _CLASSES.get(type(thing)):
                self._found[path] = kind, thing
            if hasattr(thing, "__dict__") and "_generator_pid" in vars(thing):
                self._collators[f"{path}.generator"] = vars(thing)
            for key, held in list(_held_by(thing).items()) if depth and not kind else ():
                if held is None and hasattr(thing, "__dict__"):
                    self._vacant[f"{path}.{key}"] = vars(thing), key
                elif not isinstance(held, _PLAIN):
                    waiting.append((f"{path}.{key}", held, depth - 1))

    def states(self) -> States:
        return {path: (kind, _KINDS[kind].get(generator)) for path, (kind, generator) in self._found.items()}

    def load(self, states: States) -> None:
        """Passes over generators that the script no longer has."""
        for path, (kind, state) in states.items():
            if path in self._vacant:
                attributes, key = self._vacant.pop(path)
                self._found[path] = kind, attributes.setdefault(key, None) or _KINDS[kind].make()
                attributes[key] = self._found[path][1]
            if path in self._collators:
                # transformers' masking collator would replace a generator that it has not made in this
                # process.
                self._collators[path]["_generator_pid"] = os.getpid()
            if path in self._found and self._found[path][0] == kind:
                # It may have another algorithm or device by now.
                with contextlib.suppress(ValueError, RuntimeError):
                    _KINDS[kind].put(self._found[path][1], state)


@contextlib.contextmanager
def keeping_global_state() -> Iterator[None]:
    """The global generators of the host are afterwards as they were."""
    generators = Generators({})
    states = generators.states()
    try:
        yield
    finally:
        generators.load(states)


def _held_by(thing: object) -> Mapping[Any, Any]:
    if isinstance(thing, types.FunctionType):
        held = {
            name: thing.__globals__[name] for name in thing.__code__.co_names if name in thing.__globals__
        }
        for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                held[name] = cell.cell_contents
        return {name: value for name, value in held.items() if value is not None}
    if isinstance(thing, types.MethodType):
        return {"self": thing.__self__, "function": thing.__func__}
    if isinstance(thing, functools.partial):
        return {"function": thing.func, "args": thing.args, "keywords": thing.keywords}
    if isinstance(thing, (dict, list, tuple)):
        return {} if len(thing) > _ITEMS else thing if isinstance(thing, dict) else dict(enumerate(thing))
    # A model draws nothing for the data, and would use up the search.
    is_model = isinstance(thing, torch.nn.Module) and next(thing.parameters(), None) is not None
    attributes = {} if is_model else getattr(thing, "__dict__", {})
    return attributes if isinstance(attributes, dict) else {}
