"""The description of a tensor that all rules work on, whether it is live, in a file or in a shard."""

from __future__ import annotations

import math
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.storage.atomic import READ_BLOCK, digest_of

# safetensors' name for each type, with its width in bits.
BITS = {
    "BOOL": 8, "U8": 8, "I8": 8, "U16": 16, "I16": 16, "U32": 32, "I32": 32, "U64": 64, "I64": 64,
    "F4": 4, "F6_E2M3": 6, "F6_E3M2": 6,
    "F8_E4M3": 8, "F8_E4M3FNUZ": 8, "F8_E5M2": 8, "F8_E5M2FNUZ": 8, "F8_E8M0": 8,
    "F16": 16, "BF16": 16, "F32": 32, "F64": 64, "C64": 64,
}  # fmt: skip

FROM_TORCH = {
    "bool": "BOOL", "uint8": "U8", "int8": "I8", "uint16": "U16", "int16": "I16",
    "uint32": "U32", "int32": "I32", "uint64": "U64", "int64": "I64",
    "float8_e4m3fn": "F8_E4M3", "float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ", "float8_e8m0fnu": "F8_E8M0",
    "float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64", "complex64": "C64",
}  # fmt: skip

# Of one file. LoRA on every expert of a trillion-parameter model has 140,000 tensors.
MAX_TENSORS = 200_000
MAX_NAME = 500
MAX_ALL_NAMES = 25_000_000


def check_names(names: Collection[str], file: object) -> None:
    """Each name is taken apart and copied several times, so these limits bound the memory of every check."""
    lengths = [len(name) for name in names]
    if len(lengths) > MAX_TENSORS or max(lengths, default=0) > MAX_NAME or sum(lengths) > MAX_ALL_NAMES:
        message = (
            f"The file is over the limit of {MAX_TENSORS:,} tensors, {MAX_NAME} characters in a name, or "
            f"{MAX_ALL_NAMES:,} in all names."
        )
        raise fail(Code.OVER_LIMIT, message, file=file)


class TensorInfo(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    digest: str | None = None

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * BITS[self.dtype] // 8


def adapter_digest(tensors: Iterable[TensorInfo]) -> str:
    """One digest for a whole adapter, whatever the order or the format of its file."""
    lines = sorted(f"{t.name} {t.dtype} {list(t.shape)} {t.digest}\n" for t in tensors)
    return digest_of("".join(lines).encode("utf-8", "backslashreplace"))


# MERGED: A tensor where it lies in a file of any format, read in blocks and without torch.
class Member(NamedTuple):
    """A file in a zip archive. `checksum` is 0 where torch was told not to compute it."""

    start: int
    size: int
    checksum: int


class StoredTensor(NamedTuple):
    path: Path
    start: int
    dtype: str
    shape: tuple[int, ...]
    # In elements. None when the elements follow each other in order.
    strides: tuple[int, ...] | None = None
    member: Member | None = None

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * BITS[self.dtype] // 8

    def blocks(self, file: BinaryIO, buffer: memoryview) -> Iterator[memoryview]:
        """The bytes in order. Each block is valid until the next, and all but the last fill `buffer`."""
        if self.strides is not None:
            data = self._reordered(file, self.strides)
            yield from (data[at : at + len(buffer)] for at in range(0, len(data), len(buffer)))
        else:
            yield from _blocks(file, self.path, self.start, self.size, buffer)

    def read(self) -> memoryview:
        with open(self.path, "rb") as file:
            if self.strides is not None:
                return self._reordered(file, self.strides)
            return _read(file, self.path, self.start, self.size)

    def _reordered(self, file: BinaryIO, strides: tuple[int, ...]) -> memoryview:
        import numpy

        width = BITS[self.dtype] // 8
        data = _read(file, self.path, self.start, span(self.shape, strides) * width)
        view = numpy.ndarray(self.shape, f"u{width}", data, strides=[step * width for step in strides])
        return numpy.ascontiguousarray(view).reshape(-1).view("u1").data


def span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many elements lie from a tensor's first to its last."""
    return 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) if all(shape) else 0


def failing_checksums(tensors: Iterable[StoredTensor]) -> set[tuple[Path, Member]]:
    """torch.save records a CRC-32 of each storage, which torch.load never looks at."""
    buffer, failing = memoryview(bytearray(READ_BLOCK)), set()
    for path, member in {(t.path, t.member) for t in tensors if t.member and t.member.checksum}:
        checksum = 0
        with open(path, "rb") as file:
            for block in _blocks(file, path, member.start, member.size, buffer):
                checksum = zlib.crc32(block, checksum)
        if checksum != member.checksum:
            failing.add((path, member))
    return failing


def _read(file: BinaryIO, path: Path, start: int, size: int) -> memoryview:
    buffer = memoryview(bytearray(size))
    return next(_blocks(file, path, start, size, buffer), buffer)


def _blocks(file: BinaryIO, path: Path, start: int, size: int, buffer: memoryview) -> Iterator[memoryview]:
    file.seek(start)
    while size:
        block = buffer[:size]
        if file.readinto(block) != len(block):  # type: ignore[attr-defined]
            raise fail(Code.FILE_TRUNCATED, "The file ends in the middle of a tensor.", file=path)
        size -= len(block)
        yield block
