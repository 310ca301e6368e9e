"""Turns a `state_dict` into what `torch.load(weights_only=True)` reads, and back. No tensor is copied."""

from __future__ import annotations

import collections
import copy
import io
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hf_safe_save.backends import dtensor
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code

_PLAIN = (type(None), bool, int, float, str, torch.Tensor, torch.nn.Parameter)
# A mapping with this key stands for a value of a kind that not every release of torch allows.
_KIND = "$hf_safe_save"


def storable(value: Any) -> Any:
    """Raises TypeError for a value that could be loaded only by running the code that a pickle names."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind in (list, tuple):
        return kind(item if type(item) is int else storable(item) for item in value)
    if kind in (dict, collections.OrderedDict, collections.Counter, collections.defaultdict):
        # A copy keeps the versions that a module notes on its state dict.
        stored = {} if kind is collections.defaultdict else copy.copy(value)
        for key, item in value.items():
            stored[key if type(key) is str else _checked(key)] = storable(item)
        return stored
    if isinstance(value, (bytes, np.ndarray, np.generic)) and getattr(value, "dtype", None) != np.dtype(
        object
    ):
        array = np.frombuffer(value, np.uint8) if kind is bytes else np.asarray(value)
        data = torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())
        name = "bytes" if kind is bytes else "array" if isinstance(value, np.ndarray) else "scalar"
        return {_KIND: name, "dtype": array.dtype.str, "shape": array.shape, "data": data}
    if kind in (set, collections.deque):
        return {_KIND: kind.__name__, "items": storable(list(value)), "most": getattr(value, "maxlen", None)}
    return _checked(value)


def read_state(path: Path, version: int) -> dict[str, Any]:
    """What `torch.save` wrote of a `storable` mapping with a "format_version" of at most `version`."""
    try:
        state: dict[str, Any] = _restored(torch.load(path, map_location="cpu", weights_only=True))
    except pickle.UnpicklingError:
        raise fail(
            Code.PICKLE_REFUSED, "The file holds objects that cannot be loaded safely.", file=path
        ) from None
    if (found := state.pop("format_version")) > version:
        raise fail(
            Code.FORMAT_TOO_NEW, f"The file has format version {found}. Upgrade hf_safe_save.", file=path
        )
    return state


def _restored(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_restored, value))
    if not isinstance(value, dict):
        return value
    kind = value.get(_KIND)
    if kind in ("set", "deque"):
        items = _restored(value["items"])
        return set(items) if kind == "set" else collections.deque(items, value["most"])
    if kind is not None:
        array = np.frombuffer(value["data"].numpy(), value["dtype"]).reshape(value["shape"])
        return array.tobytes() if kind == "bytes" else array if kind == "array" else array[()]
    for key, item in value.items():
        value[key] = _restored(item)
    return value


def _checked(value: Any) -> Any:
    """torch's own list of what is safe decides, which libraries such as torchao add to."""
    if dtensor.manages(value):
        raise TypeError("it holds a sharded tensor")
    try:
        if type(value) not in _PLAIN:
            torch.save(value, file := io.BytesIO())
            torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except Exception:  # Pickling can raise anything.
        raise TypeError(f"it holds a {type(value).__name__}, which cannot be loaded safely") from None
    return value
