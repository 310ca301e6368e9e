"""Tensors as bytes on the host, and the quick look at their values."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.tensors import FROM_TORCH, LazyTensor, TensorInfo, is_huge
from hf_safe_save.storage.atomic import digest_of

Bytes = npt.NDArray[np.uint8]

TORCH_TYPES = {name: getattr(torch, kind) for kind, name in FROM_TORCH.items() if hasattr(torch, kind)}
# As integers, NaN and infinity lie above every finite value of their sign. Each entry: the signed and
# the unsigned type of that width, and the bits of infinity.
_INFINITY = {
    torch.float16: (np.int16, np.uint16, 0x7C00),
    torch.bfloat16: (np.int16, np.uint16, 0x7F80),
    torch.float32: (np.int32, np.uint32, 0x7F80_0000),
    torch.float64: (np.int64, np.uint64, 0x7FF0_0000_0000_0000),
}


class HostTensor(NamedTuple):
    """An unsharded tensor as bytes on the host, hashed and checked."""

    data: Bytes
    shape: tuple[int, ...]
    dtype: torch.dtype
    digest: str
    # False for NaN, and for infinity where that is damage.
    is_sound: bool
    # True for a parameter that is finite, and far too large.
    has_exploded: bool

    @classmethod
    def from_bytes(
        cls, data: Bytes, shape: tuple[int, ...], dtype: torch.dtype, may_be_infinite: bool = False
    ) -> HostTensor:
        # One after the other, while the bytes are in the processor's cache.
        sound, exploded = _look_at(data, dtype, may_be_infinite)
        return cls(data, shape, dtype, digest_of(data.data), sound, exploded)

    @classmethod
    def of(cls, tensor: torch.Tensor, may_be_infinite: bool = False) -> HostTensor:
        """It shares the memory of a tensor that is contiguous and on the host."""
        return cls.from_bytes(host_bytes(tensor), tuple(tensor.shape), tensor.dtype, may_be_infinite)

    @classmethod
    def read(cls, lazy: LazyTensor) -> HostTensor:
        return cls.from_bytes(np.frombuffer(lazy.read(), np.uint8), lazy.shape, TORCH_TYPES[lazy.dtype])

    def copy(self) -> HostTensor:
        return self._replace(data=self.data.copy())

    def tensor(self) -> torch.Tensor:
        return as_tensor(self.data, self.dtype, self.shape)

    def lazy(self) -> LazyTensor:
        return LazyTensor(dtype_name(self.dtype), self.shape, lambda: self.data.data)


def describe_all(tensors: Mapping[str, HostTensor]) -> tuple[TensorInfo, ...]:
    return tuple(TensorInfo(key, dtype_name(t.dtype), t.shape, t.digest) for key, t in tensors.items())


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in FROM_TORCH:
        raise fail(Code.UNSUPPORTED_SETUP, f"safetensors cannot store tensors of type {dtype}.")
    return FROM_TORCH[name]


def describe(name: str, tensor: torch.Tensor) -> TensorInfo:
    return TensorInfo(name, dtype_name(tensor.dtype), tuple(tensor.shape))


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """On the tensor's own device, and without a copy if it is contiguous."""
    return tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def bytes_of(tensor: torch.Tensor, elements: slice) -> torch.Tensor:
    """Those of some elements, counted in row-major order. At most the rows that hold them are copied."""
    start, stop, width = elements.start, elements.stop, tensor.dtype.itemsize
    if not tensor.is_contiguous():
        row = tensor.numel() // len(tensor)
        tensor = tensor.detach()[start // row : -(-stop // row)]
        start, stop = start % row, start % row + stop - start
    return as_bytes(tensor)[start * width : stop * width]


def as_tensor(data: Bytes, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    if not data.size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(data).view(dtype).view(shape)


def host_bytes(tensor: torch.Tensor) -> Bytes:
    """Without a copy, if the tensor is contiguous and on the host. From a device, the copy blocks."""
    if not (tensor.is_cpu and tensor.is_contiguous()):
        tensor = tensor.detach().cpu().contiguous()
    return np.asarray(_Memory(tensor.detach())) if tensor.nbytes else np.empty(0, dtype=np.uint8)


class _Memory:
    """`Tensor.numpy()` would mark the storage as fixed for good, and FSDP frees its storages by resizing."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._kept_alive = tensor
        data = (tensor.data_ptr(), False)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (tensor.nbytes,), "data": data}


def is_sound(data: Bytes, dtype: torch.dtype, *, may_be_infinite: bool = False) -> bool:
    """False for NaN and infinity."""
    return _look_at(data, dtype, may_be_infinite)[0]


def _look_at(data: Bytes, dtype: torch.dtype, may_be_infinite: bool) -> tuple[bool, bool]:
    """Whether it is sound, and has exploded. Two integer maxima are many times quicker than `isfinite`."""
    if not data.size or not (dtype.is_floating_point or dtype.is_complex):
        return True, False
    if dtype not in _INFINITY:
        wider = as_tensor(data, dtype, (-1,))
        wider = torch.view_as_real(wider) if dtype.is_complex else wider.float()
        return _look_at(host_bytes(wider), wider.dtype, may_be_infinite)[0], False
    signed, unsigned, infinity = _INFINITY[dtype]
    sign, maximum = 1 << (8 * dtype.itemsize - 1), np.maximum.reduce
    largest = max(int(maximum(data.view(signed))), int(maximum(data.view(unsigned))) - sign)
    return largest < infinity + may_be_infinite, not may_be_infinite and is_huge(largest, dtype_name(dtype))
