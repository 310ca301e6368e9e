"""Tensors without torch: their description, where their bytes lie in a file, and what those hold.

All rules work on a `TensorInfo`, whether the tensor is live, in a file or in a shard. A `StoredTensor`
reads one from a file of any format. `scan` gives its digest, and whether its values are finite or zero.
A `LazyTensor` may also be put together from shards, or cast to another type.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy
import numpy.typing as npt
import xxhash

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
TO_TORCH = {stored: name for name, stored in FROM_TORCH.items()}

# Of one file. LoRA on every expert of a trillion-parameter model has 140,000 tensors.
MAX_TENSORS = 200_000
MAX_NAME = 500
MAX_ALL_NAMES = 25_000_000

# Is told how many more bytes were read.
Advance = Callable[[int], object]
_NUMPY_FLOATS = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}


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
    """One digest for all of an adapter, whatever the order or the format of its file."""
    lines = sorted(f"{t.name} {t.dtype} {list(t.shape)} {t.digest}\n" for t in tensors)
    return digest_of("".join(lines).encode("utf-8", "backslashreplace"))


class Member(NamedTuple):
    """A file in a zip archive. `checksum` is 0 where torch was told not to compute it."""

    start: int
    size: int
    checksum: int


class StoredTensor(NamedTuple):
    """A tensor where it lies in a file."""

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
        width = BITS[self.dtype] // 8
        data = _read(file, self.path, self.start, span(self.shape, strides) * width)
        view = numpy.ndarray(self.shape, f"u{width}", data, strides=[step * width for step in strides])
        return numpy.ascontiguousarray(view).reshape(-1).view("u1").data


def mapped(tensor: StoredTensor) -> npt.NDArray[Any]:
    """The elements as unsigned integers. Only the pages in use are read, and they go with the array."""
    kind = numpy.dtype(f"<u{BITS[tensor.dtype] // 8}")
    count = math.prod(tensor.shape) if tensor.strides is None else span(tensor.shape, tensor.strides)
    if not count:
        return numpy.empty(tensor.shape, kind)
    # Copy-on-write, because torch takes no read-only array.
    data = numpy.memmap(str(tensor.path), kind, "c", tensor.start, count)
    strides = tensor.strides and [step * kind.itemsize for step in tensor.strides]
    return numpy.ndarray(tensor.shape, kind, data, strides=strides)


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


# The width in bytes, and the bits of infinity. F8_E4M3 has none: anything above its largest value is NaN.
_FLOATS = {
    "F64": (8, 0x7FF << 52), "F32": (4, 0xFF << 23), "C64": (4, 0xFF << 23), "BF16": (2, 0xFF << 7),
    "F16": (2, 0x1F << 10), "F8_E5M2": (1, 0x1F << 2), "F8_E4M3": (1, 0x7E),
}  # fmt: skip
# The bits of 2**20, in the types that reach it. No weight of a run that has not diverged comes near that.
_HUGE = {"F64": (1023 + 20) << 52, "F32": (127 + 20) << 23, "BF16": (127 + 20) << 7}
# Types with one NaN and no infinity.
_ONLY_NAN = {"F8_E4M3FNUZ": b"\x80", "F8_E5M2FNUZ": b"\x80", "F8_E8M0": b"\xff"}


class Scanned(NamedTuple):
    info: TensorInfo
    has_nan: bool
    has_positive_infinity: bool
    has_negative_infinity: bool
    # The rows from the first to the last that hold anything but zeros.
    filled_rows: range
    # Finite, but as large as only a mask is on purpose.
    is_huge: bool

    @property
    def is_finite(self) -> bool:
        return not (self.has_nan or self.has_positive_infinity or self.has_negative_infinity)


def scan_stored(tensors: Mapping[str, StoredTensor], advance: Advance | None = None) -> dict[str, Scanned]:
    buffer, scanned = memoryview(bytearray(READ_BLOCK)), {}
    by_file: dict[Path, list[str]] = {}
    for name, tensor in tensors.items():
        by_file.setdefault(tensor.path, []).append(name)
    for path, names in by_file.items():
        with open(path, "rb") as file:
            for name in names:
                tensor = tensors[name]
                info = TensorInfo(name, tensor.dtype, tensor.shape)
                scanned[name] = scan(info, tensor.blocks(file, buffer), advance)
    return scanned


def scan(info: TensorInfo, blocks: Iterable[memoryview], advance: Advance | None = None) -> Scanned:
    """One pass over a tensor's bytes.

    Floats are read as integers, whose maximum NumPy finds at memory speed for every width. The signed
    maximum is the largest positive value and the unsigned one the largest negative, NaN above infinity.
    """
    digest = xxhash.xxh3_64()
    width, infinity = _FLOATS.get(info.dtype, (1, None))
    sign = 1 << (8 * width - 1)
    signed, unsigned = numpy.dtype(f"<i{width}"), numpy.dtype(f"<u{width}")
    positive = negative = seen = 0
    has_nan, first, last = False, -1, -1
    for block in blocks:
        digest.update(block)
        values = numpy.frombuffer(block, unsigned)
        if infinity is None:
            has_nan |= info.dtype in _ONLY_NAN and _ONLY_NAN[info.dtype] in block.tobytes()
            is_filled, mask = bool(values.max()), 0xFF
        else:
            above, below = int(values.view(signed).max()), int(values.max()) - sign
            positive, negative = max(positive, above), max(negative, below)
            is_filled, mask = above > 0 or below > 0, sign - 1
        if is_filled:
            if first < 0:
                first = seen + (0 if int(values[0]) & mask else int(((values & mask) != 0).argmax()))
            trailing = 0 if int(values[-1]) & mask else ((values & mask) != 0).tobytes()[::-1].index(1)
            last = seen + len(values) - 1 - trailing
        seen += len(values)
        if advance:
            advance(len(block))
    has_nan |= infinity is not None and max(positive, negative) > infinity
    if info.dtype == "F8_E4M3":
        infinity = None
    row = max(1, math.prod(info.shape[1:]) * BITS[info.dtype] // (8 * width))
    return Scanned(
        info._replace(digest=digest.hexdigest()),
        has_nan,
        positive == infinity,
        negative == infinity,
        range(first // row, last // row + 1) if first >= 0 else range(0),
        is_huge(max(positive, negative), info.dtype),
    )


def is_huge(largest: int, dtype: str) -> bool:
    """`largest` is the bits of a tensor's largest magnitude."""
    return dtype in _HUGE and _HUGE[dtype] <= largest < _FLOATS[dtype][1]


class LazyTensor(NamedTuple):
    """A tensor whose bytes are read, or worked out, only if they turn out to be needed."""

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


def described(tensors: Mapping[str, LazyTensor]) -> tuple[TensorInfo, ...]:
    return tuple(TensorInfo(key, p.dtype, p.shape, digest_of(p.read())) for key, p in tensors.items())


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
