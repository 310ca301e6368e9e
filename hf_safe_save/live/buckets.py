"""Lays tensors end to end as bytes, and moves them between ranks through one bucket of device memory.

Each rank writes its parts at their places into a bucket of zeros, and the buckets are summed. Unlike an
all-gather, that moves the same bytes however uneven the parts are, and however many replicas there are.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch

from hf_safe_save.distributed import devices
from hf_safe_save.live import raw
from hf_safe_save.live.backends.held import Held

LARGEST_BUCKET = 16 * 2**20
_ALIGNMENT = 64
# No element is wider, so none is cut in two.
_WIDEST = 16


class Piece(NamedTuple):
    """Some elements of this rank's part of a tensor, counted in row-major order, and their place."""

    name: str
    elements: slice
    in_bucket: slice


class Bucket(NamedTuple):
    # Its place among the bytes of all the tensors.
    span: slice
    data: torch.Tensor
    pieces: list[Piece]


class Buckets:
    """Made by every rank with the same names. Making one allocates; agree on that before using it.

    No rank may drop out of a collective, so an error in a local step waits for `check`.
    """

    def __init__(self, held: Mapping[str, Held], rank: int) -> None:
        self._held = held
        self._error: Exception | None = None
        starts = list(itertools.accumulate((t.size + -t.size % _ALIGNMENT for t in held.values()), initial=0))
        self.starts, self.size = dict(zip(held, starts, strict=False)), starts[-1]
        self._limit = LARGEST_BUCKET - LARGEST_BUCKET % _WIDEST
        self._pieces: list[list[Piece]] = [[] for _ in range(0, self.size, self._limit)]
        for name, tensor in held.items():
            self._cut(name, self.starts[name] + _elements_before(tensor, rank) * tensor.dtype.itemsize)
        if self.size:
            device = devices.collective_device(tensor.local.device for tensor in held.values())
            self._buffer = torch.empty(min(self.size, self._limit), dtype=torch.uint8, device=device)
            if device.type != "cpu":
                # Offloaded slices are written by asynchronous copies.
                devices.runtime.synchronize(device)

    def collect(self, receiver: int) -> Iterator[Bucket]:
        """Every rank runs through this. On `receiver`, each bucket in turn holds its replica's bytes."""
        for start, pieces in zip(range(0, self.size, self._limit), self._pieces, strict=True):
            span = slice(start, min(start + self._limit, self.size))
            bucket = Bucket(span, self._buffer[: span.stop - start], pieces)
            self.locally(self._pack, bucket, receiver)
            # Each byte is zero on all ranks but one, so nothing carries. Every backend can sum int32.
            devices.runtime.reduce(bucket.data.view(torch.int32), receiver)
            yield bucket

    def locally(self, step: Callable[..., object], *arguments: object) -> None:
        try:
            step(*arguments)
        except Exception as error:
            self._error = self._error or error

    def check(self) -> None:
        """Gives the bucket back, and raises what a local step has raised."""
        vars(self).pop("_buffer", None)
        if self._error is not None:
            raise self._error

    def _cut(self, name: str, first: int) -> None:
        width, last = self._held[name].dtype.itemsize, first + self._held[name].local.nbytes
        for index in range(first // self._limit, -(-last // self._limit)) if last > first else ():
            origin = index * self._limit
            start, stop = max(first, origin), min(last, origin + self._limit)
            elements = slice((start - first) // width, (stop - first) // width)
            self._pieces[index].append(Piece(name, elements, slice(start - origin, stop - origin)))

    def _pack(self, bucket: Bucket, receiver: int) -> None:
        bucket.data.zero_()
        for name, elements, in_bucket in bucket.pieces:
            if receiver in self._held[name].peers:
                bucket.data[in_bucket].copy_(raw.bytes_of(self._held[name].local, elements))


def _elements_before(held: Held, rank: int) -> int:
    """A part that is one run of the tensor goes to its own place. Scattered ones go one after another."""
    place = held.peers.index(rank)
    if held.scattered or len(held.peers) == 1:
        return sum(held.region(earlier).count for earlier in range(place))
    region = held.region(place)
    return int(region.index[0].start or 0) * math.prod(region.frame[1:])
