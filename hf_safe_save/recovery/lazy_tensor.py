"""Tensors that are read only when they turn out to be needed, and arithmetic on their bytes without torch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy

from hf_safe_save.formats.tensors import BITS, StoredTensor

_NUMPY_FLOATS = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}


class LazyTensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], memoryview]
    # What `read` reads, whose checksums are checked first.
    stored: tuple[StoredTensor, ...] = ()

    @classmethod
    def of(cls, tensor: StoredTensor) -> LazyTensor:
        return cls(tensor.dtype, tensor.shape, tensor.read, (tensor,))

    @property
    def size(self) -> int:
        return math.prod(self.shape) * BITS[self.dtype] // 8


def as_array(data: memoryview, dtype: str, shape: tuple[int, ...]) -> Any:
    """The elements as unsigned integers, which NumPy has in every width."""
    return numpy.frombuffer(data, f"<u{BITS[dtype] // 8}").reshape(shape)


def as_bytes(array: Any) -> memoryview:
    return numpy.ascontiguousarray(array).reshape(-1).view("u1").data


def can_cast(source: str, target: str) -> bool:
    return source == target or {source, target} <= {"BF16", *_NUMPY_FLOATS}


def cast(data: memoryview, source: str, target: str) -> memoryview:
    """Rounds to the nearest even value, as torch does when a master weight is copied into the model."""
    if source == target:
        return data
    if source == "BF16":
        values = (numpy.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4")
    else:
        values = numpy.frombuffer(data, _NUMPY_FLOATS[source])
    with numpy.errstate(all="ignore"):
        if target != "BF16":
            return as_bytes(values.astype(_NUMPY_FLOATS[target]))
        bits = values.astype("<f4", copy=False).view("<u4")
    rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype("<u2")
    # The carry would turn some NaNs into zeros.
    rounded[numpy.isnan(values)] = 0x7FC0
    return as_bytes(rounded)
