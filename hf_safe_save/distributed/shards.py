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
    """One rank's part of a live tensor. `shape` is that of the unsharded tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    trainable: bool
    # This rank's part, without padding. Writing to it changes the model.
    local: torch.Tensor
    # The ranks, this one among them, whose parts make up one complete copy.
    peers: tuple[int, ...]
    # The part that each of the peers holds, by its place in `peers`.
    region: Callable[[int], Region]
    # The unsharded tensor, if the backend or the user has it gathered at the moment.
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
        """The bytes of the unsharded tensor."""
        return math.prod(self.shape) * self.dtype.itemsize

    def on_its_own(self, rank: int) -> LocalShard | None:
        """The tensor as `rank` can read it without its peers at the moment. None if it cannot."""
        if self.gathered is not None:
            return unsharded(self.gathered, self.trainable, rank)
        return self if len(self.peers) == 1 else None

    @torch.no_grad()
    def assign(self, value: torch.Tensor, rank: int) -> None:
        """Writes `rank`'s part of the unsharded `value` into the live tensor."""
        if self.gathered is not None:
            self.gathered.copy_(value)
        if self.strides is not None:
            value = torch.empty_strided(self.shape, self.strides, dtype=value.dtype).copy_(value)
            value = value.as_strided((value.numel(),), (1,))
        region = self.region(self.peers.index(rank))
        self.local.copy_(value.reshape(region.frame)[region.index].reshape(self.local.shape))
        if self.forget is not None:
            self.forget()


def unsharded(tensor: torch.Tensor, trainable: bool, rank: int) -> LocalShard:
    """For a tensor of which `rank` holds a complete copy."""
    count = tensor.numel()
    return LocalShard(
        tuple(tensor.shape), tensor.dtype, trainable, tensor, (rank,), lambda _: flat_region(count, 0, count)
    )
