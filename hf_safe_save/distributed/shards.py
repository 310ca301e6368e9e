"""What one rank holds of a tensor. Every backend answers in these terms, and needs no collective to."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Region(NamedTuple):
    """A part of a tensor: `index` selects it from the tensor viewed as `frame`, and gives `shape`."""

    frame: tuple[int, ...]
    index: tuple[Any, ...]  # type: ignore[assignment]
    shape: tuple[int, ...]

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.shape)

    def rows(self, rows: slice) -> Region:
        """The part of this one that `rows`, with a start and a stop, selects on the first axis."""
        first = self.index[0]
        if isinstance(first, slice):
            first = slice((first.start or 0) + rows.start, (first.start or 0) + rows.stop)
        else:
            first = first[rows]
        return Region(self.frame, (first, *self.index[1:]), (rows.stop - rows.start, *self.shape[1:]))


def flat_region(count: int, start: int, stop: int) -> Region:
    """Elements `start` to `stop` of a tensor with `count` elements, clipped to those that exist."""
    start, stop = min(max(start, 0), count), min(max(stop, 0), count)
    return Region((count,), (slice(start, stop),), (stop - start,))


class LocalShard(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    trainable: bool
    # This rank's part, without padding. Writing to it changes the model.
    local: torch.Tensor
    # The ranks, this one among them, whose parts make up one whole copy.
    peers: tuple[int, ...]
    # The part that each of the peers holds, by its place in `peers`.
    region: Callable[[int], Region]
    # The whole tensor, if the backend or the user has it gathered at the moment.
    gathered: torch.Tensor | None = None
    # Set when the parts are cut from memory that is not in row-major order.
    strides: tuple[int, ...] | None = None
    # Drops the backend's caches of the tensor, after `local` was written to.
    forget: Callable[[], None] | None = None

    # True for a DTensor whose mesh leaves out some of the job's ranks.
    on_submesh: bool = False
    # True if a part may be anything but one run of the tensor's elements, as when columns are sharded.
    scattered: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def whole(tensor: torch.Tensor, trainable: bool, rank: int) -> LocalShard:
    count = tensor.numel()
    return LocalShard(
        tuple(tensor.shape), tensor.dtype, trainable, tensor, (rank,), lambda _: flat_region(count, 0, count)
    )
