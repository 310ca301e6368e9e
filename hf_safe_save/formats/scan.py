"""One pass over a tensor's bytes: its digest, and whether its values are finite or zero.

Floats are read as integers, whose maximum NumPy finds at memory speed for every width. The signed
maximum is the largest positive value and the unsigned one the largest negative, NaN above infinity.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy
import xxhash

from hf_safe_save.formats.tensors import BITS, StoredTensor, TensorInfo
from hf_safe_save.storage.atomic import READ_BLOCK

# The width in bytes, and the bits of infinity. F8_E4M3 has none: anything above its largest value is NaN.
_FLOATS = {
    "F64": (8, 0x7FF << 52), "F32": (4, 0xFF << 23), "C64": (4, 0xFF << 23), "BF16": (2, 0xFF << 7),
    "F16": (2, 0x1F << 10), "F8_E5M2": (1, 0x1F << 2), "F8_E4M3": (1, 0x7E),
}  # fmt: skip
# Types with one NaN and no infinity.
_ONLY_NAN = {"F8_E4M3FNUZ": b"\x80", "F8_E5M2FNUZ": b"\x80", "F8_E8M0": b"\xff"}


class Scanned(NamedTuple):
    info: TensorInfo
    has_nan: bool
    has_positive_infinity: bool
    has_negative_infinity: bool
    # The rows from the first to the last that hold anything but zeros.
    filled_rows: range

    @property
    def is_finite(self) -> bool:
        return not (self.has_nan or self.has_positive_infinity or self.has_negative_infinity)


def scan_stored(
    tensors: Mapping[str, StoredTensor], advance: Callable[[int], object] | None = None
) -> dict[str, Scanned]:
    """`advance` is told how many more bytes were read."""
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


def scan(
    info: TensorInfo, blocks: Iterable[memoryview], advance: Callable[[int], object] | None = None
) -> Scanned:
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
    )
