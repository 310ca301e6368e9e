"""Rounds merged weights to 16 bits without losing the update, and measures how much of it was kept.

An update is often smaller than the step between two 16-bit values, so the nearest value is the base's own.
Here a value goes up with a probability equal to how far up it lies, which is right on average.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy
import torch

from hf_safe_save.findings import Code, Finding, note
from hf_safe_save.storage.atomic import digest_of

# So many values are worked on at a time. They stay in the processor's cache from one step to the next.
BLOCK = 2**18
# How many of fp32's bits each type lacks, and the factor that makes its subnormal numbers those of fp32.
_NARROW = {torch.bfloat16: (16, 1.0), torch.float16: (13, 2.0**-112)}
# About this many evenly spaced values of a larger tensor are measured.
_MEASURED = 16384
# Noise below this share of the update is not worth a line.
_NEGLIGIBLE = 0.005


class Block(NamedTuple):
    """Consecutive values of a tensor, flat. They are valid until the next block is asked for."""

    # The base's, if it has that tensor.
    before: torch.Tensor | None
    merged: torch.Tensor


def new_tensor(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    """NumPy asks the system for huge pages, which take a fraction of the time to fill."""
    data = numpy.empty(max(1, shape.numel()) * dtype.itemsize, numpy.uint8)
    return torch.from_numpy(data).view(dtype)[: shape.numel()].view(shape)


@contextlib.contextmanager
def on_one_thread() -> Iterator[None]:
    """For many small steps. Threads would spend more time waiting for each other than working."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(count)


class Rounding:
    """The same `seed` gives the same bytes."""

    def __init__(self, seed: str) -> None:
        self._seed = seed
        self._scratch = torch.empty(BLOCK, dtype=torch.float32, device="cpu")
        self._types: set[str] = set()
        # Over all tensors, the sums of update * update, error * update and error * error.
        self._sums = numpy.zeros(3)

    @on_one_thread()
    def rounded(
        self, name: str, blocks: Iterable[Block], shape: torch.Size, dtype: torch.dtype
    ) -> torch.Tensor:
        """The tensor that `blocks` make up. A value that `dtype` can hold stays bit for bit."""
        result, end = new_tensor(shape, dtype), 0
        draw = numpy.random.PCG64(int(digest_of(f"{self._seed} {name}".encode()), 16))
        # An even step would keep to a few columns.
        flat, step, samples = result.view(-1), shape.numel() // _MEASURED | 1, []
        for before, merged in blocks:
            start, end = end, end + len(merged)
            stored = flat[start:end]
            if dtype not in _NARROW:
                stored.copy_(merged)
                continue
            for at in range(0, len(merged), BLOCK):
                self._round(merged[at : at + BLOCK], stored[at : at + BLOCK], draw.random_raw() % BLOCK)
            if before is not None:
                chosen = slice(-start % step, None, step)
                samples.append((before[chosen], merged[chosen].clone(), stored[chosen]))
        if samples:
            self._measure(step, *(torch.cat(column).double() for column in zip(*samples, strict=True)))
            self._types.add(str(dtype).removeprefix("torch."))
        return result

    def findings(self) -> Iterator[Finding]:
        update, along, error = self._sums
        if update and (noise := math.sqrt(error / update)) >= _NEGLIGIBLE:
            message = (
                f"Rounding to {' and '.join(sorted(self._types))} kept {1 + along / update:.1%} of the "
                f"adapter's update, and added noise of {noise:.0%} of its size, which averages out."
            )
            yield note(Code.ROUNDING, message)

    def _round(self, values: torch.Tensor, stored: torch.Tensor, offset: int) -> None:
        """Adds a random number to the bits that will be cut off, and cuts them off."""
        (bits, factor), scratch = _NARROW[stored.dtype], self._scratch[: len(values)]
        values = values.float() if factor == 1 else torch.mul(values.float(), factor, out=scratch)
        noise, integers = _noise(bits)[offset : offset + len(values)], scratch.view(torch.int32)
        torch.add(values.view(torch.int32), noise, out=integers).bitwise_and_(-(1 << bits))
        stored.copy_(scratch if factor == 1 else scratch.mul_(1 / factor))

    def _measure(self, step: int, before: torch.Tensor, merged: torch.Tensor, stored: torch.Tensor) -> None:
        # Masks hold infinities.
        update, error = (part.nan_to_num_(0, 0, 0) for part in (merged - before, stored - merged))
        if update.any():
            self._sums += [
                step * float(a @ b) for a, b in ((update, update), (error, update), (error, error))
            ]


@functools.cache
def _noise(bits: int) -> torch.Tensor:
    """Each number of so many bits equally often, shuffled. Every block reads it from another place.

    Drawing a number for each value would take as long as merging it.
    """
    order = numpy.argsort(numpy.random.PCG64(0).random_raw(BLOCK), kind="stable")
    return torch.from_numpy(numpy.tile(order % (1 << bits), 2).astype(numpy.int32))
