"""A tensor where it lies in a file of any format, read in blocks and without torch."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from hf_safe_save.disk.atomic import READ_BLOCK
from hf_safe_save.disk.tensors import BITS
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code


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
