"""A few values of a base model's tensors, by which it is known again after a cast.

Values are kept, and not their hashes, so that two samples can be compared up to rounding. Which elements
are sampled is part of the stored format: docs/reference/formats.md describes it.
"""

from __future__ import annotations

import base64
import functools
import math
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from hf_safe_save.formats.tensors import StoredTensor, mapped

Floats = npt.NDArray[np.float32]

# The types that hold a weight as it is. Narrower ones and integers need a scale.
FLOATS = frozenset({"BF16", "F16", "F32", "F64"})

RUNS, RUN_LENGTH = 8, 32
_SAMPLED_IN_FULL = 1024
_TENSORS, _VALUES = 48, 16


class Sample(NamedTuple):
    """Some elements of a tensor. NaN stands for one that could not be read."""

    shape: tuple[int, ...]
    values: Floats


@functools.lru_cache(maxsize=1024)
def positions(count: int) -> npt.NDArray[np.int64]:
    """The elements that are sampled of a tensor with `count`: all of a small one, or evenly spaced runs."""
    if count <= _SAMPLED_IN_FULL:
        return np.arange(count, dtype=np.int64)
    starts = np.arange(RUNS, dtype=np.int64) * (count - RUN_LENGTH) // (RUNS - 1)
    return (starts[:, None] + np.arange(RUN_LENGTH)).reshape(-1)


def stored_sample(tensor: StoredTensor) -> Sample:
    """`tensor` has one of the types in FLOATS."""
    bits = mapped(tensor).flat[positions(math.prod(tensor.shape))]
    if tensor.dtype == "BF16":
        return Sample(tensor.shape, (bits.astype("<u4") << 16).view("<f4"))
    with np.errstate(over="ignore"):
        return Sample(tensor.shape, bits.view(f"<f{bits.itemsize}").astype(np.float32))


def rounding_of(values: Floats) -> float:
    """The relative step of the coarsest type that holds `values`, which a later upcast does not hide."""
    known = values[np.isfinite(values)]
    if not (known.view(np.uint32) & 0xFFFF).any():
        return 2.0**-7
    with np.errstate(over="ignore"):
        return 2.0**-10 if np.array_equal(known.astype(np.float16), known) else 1e-5


def agree(first: Floats, second: Floats, slack: Floats | float = 0.0, step: float | None = None) -> bool:
    """Whether casts, or merging an adapter and taking it out again, explain every difference.

    `step` is the rounding to allow for, by default the coarser of the two's.
    """
    known = np.isfinite(first) & np.isfinite(second)
    if not (known & (first != second)).any():
        return True
    step = step or max(rounding_of(first), rounding_of(second))
    one, other = (np.where(known, values, 0).astype(np.float64) for values in (first, second))
    size = np.maximum(np.abs(one), np.abs(other))
    # Near zero a relative error means little, and fp16 has no values below 6e-8.
    allowed = step * (size + size[known].mean() / 4) + slack + 6e-8
    return not (np.abs(one - other) > allowed).any()


def is_rounded_from(now: Floats, source: Floats) -> bool:
    """Like `agree`, where `now` was made from `source`. A finer type cannot hide a change as rounding."""
    return now.tobytes() == source.tobytes() or agree(now, source, step=rounding_of(now))


def in_fixed_shuffle(names: Iterable[str]) -> list[str]:
    """An order in which any stretch has tensors of all layers and kinds."""
    return sorted(names, key=lambda name: (zlib.crc32(name.encode()), name))


def thinned(sample: Sample) -> Sample:
    """The part of a full sample that a fingerprint keeps."""
    count = len(sample.values)
    kept = min(count, _VALUES)
    return Sample(sample.shape, sample.values[np.arange(kept) * count // max(kept, 1)])


def fingerprint_of(samples: Mapping[str, Sample]) -> dict[str, str]:
    """Each of some tensors as text, by name."""
    return {name: to_text(thinned(samples[name])) for name in in_fixed_shuffle(samples)[:_TENSORS]}


def mismatches(fingerprint: Mapping[str, str], samples: Mapping[str, Sample]) -> list[str]:
    """The tensors that both have, and that are not the same."""
    pairs = {n: (from_text(text), thinned(samples[n])) for n, text in fingerprint.items() if n in samples}
    return sorted(n for n, (a, b) in pairs.items() if a.shape != b.shape or not agree(a.values, b.values))


def to_text(sample: Sample) -> str:
    values = base64.b64encode(sample.values.astype("<f4").tobytes()).decode()
    return f"{'x'.join(map(str, sample.shape))}:{values}"


def from_text(text: str) -> Sample:
    shape, _, values = text.partition(":")
    return Sample(
        tuple(int(length) for length in shape.split("x") if length),
        np.frombuffer(base64.b64decode(values, validate=True), "<f4"),
    )


def checked_fingerprint(fields: Any) -> dict[str, str]:
    """Raises ValueError, TypeError or AttributeError unless `fields` is a fingerprint."""
    for text in fields.values():
        if len(text) > 1000:
            raise ValueError("not a fingerprint")
        shape, values = from_text(text)
        if len(values) != min(math.prod(shape), _VALUES):
            raise ValueError("not a fingerprint")
    return dict(fields)
