"""Lays tensors end to end as bytes, and moves them between ranks through one bucket of device memory.

Each rank writes its parts at their places into a bucket of zeros, and the buckets are summed. Unlike an
all-gather, that moves the same bytes however uneven the parts are, and however many replicas there are.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from hf_safe_save.distributed import devices, host_memory
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.distributed.host_memory import Bytes
from hf_safe_save.distributed.shards import LocalShard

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

    def __init__(self, held: Mapping[str, LocalShard], rank: int) -> None:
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
                bucket.data[in_bucket].copy_(host_memory.bytes_of(self._held[name].local, elements))


def _elements_before(held: LocalShard, rank: int) -> int:
    """A part that is one run of the tensor goes to its own place. Scattered ones go one after another."""
    place = held.peers.index(rank)
    if held.scattered or len(held.peers) == 1:
        return sum(held.region(earlier).count for earlier in range(place))
    region = held.region(place)
    return int(region.index[0].start or 0) * math.prod(region.frame[1:])


# MERGED: bring tensors to the writers' host memory. Any backend's parts travel the same way.
class Gather:
    """Every rank makes one with the same names, which allocates. They agree on that, `run`, and `finish`."""

    def __init__(self, held: Mapping[str, LocalShard], rank: int, writes: bool) -> None:
        self._held, self._rank, self._writes = held, rank, writes
        self._buckets = Buckets({name: t for name, t in held.items() if len(t.peers) > 1}, rank)
        # One allocation, for which numpy asks for huge pages.
        self._memory: Bytes = np.empty(self._buckets.size if writes else 0, dtype=np.uint8)

    def run(self, writers: Sequence[int]) -> None:
        """The collectives. Each writer gets the replica of which it holds a part."""
        for writer in writers:
            for bucket in self._buckets.collect(writer):
                if writer == self._rank:
                    self._buckets.locally(self._unpack, bucket)

    def finish(self) -> dict[str, Bytes]:
        """On a writer, each tensor in row-major order. One that is whole on the host is not copied."""
        self._buckets.check()
        return {name: self._assemble(name, held) for name, held in self._held.items() if self._writes}

    def _unpack(self, bucket: Bucket) -> None:
        torch.from_numpy(self._memory[bucket.span]).copy_(bucket.data)

    def _assemble(self, name: str, held: LocalShard) -> Bytes:
        if len(held.peers) == 1:
            data = host_memory.host_bytes(held.local)
        else:
            data = self._memory[self._buckets.starts[name] :][: held.size]
            if held.scattered:
                _put_in_order(held, data)
        if held.strides is None:
            return data
        return host_memory.host_bytes(
            host_memory.as_tensor(data, held.dtype, (-1,)).as_strided(held.shape, held.strides)
        )


def _put_in_order(held: LocalShard, data: Bytes) -> None:
    """`data` holds the peers' parts one after another, and is left holding the tensor."""
    parts, width = data.copy(), held.dtype.itemsize
    for region in map(held.region, range(len(held.peers))):
        part, parts = np.split(parts, [region.count * width])
        data.reshape(*region.frame, width)[region.index] = part.reshape(*region.shape, width)


# MERGED: Hands tensors from the leader's host memory to every rank's, through one bucket of device memory.
def from_leader(
    coordinator: Coordinator, held: Mapping[str, LocalShard], values: Mapping[str, torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Every rank runs through this, and gets the leader's `values` in the types and shapes of `held`.

    Each is on the host, and good until the next.
    """
    largest = max((tensor.size for tensor in held.values()), default=0)
    limit = max(min(largest, LARGEST_BUCKET), 1)

    def allocate() -> tuple[host_memory.Bytes, torch.Tensor]:
        holders = [tensor.local.device for tensor in held.values()]
        device = devices.collective_device(holders) if coordinator.size > 1 else "cpu"
        return np.empty(largest, dtype=np.uint8), torch.empty(limit, dtype=torch.uint8, device=device)

    memory, bucket = coordinator.agree(allocate)
    for name, tensor in held.items():
        data = memory[: tensor.size]
        if coordinator.leads:
            data[:] = host_memory.host_bytes(values[name].to(tensor.dtype))
        for start in range(0, tensor.size, limit) if coordinator.size > 1 else ():
            part = torch.from_numpy(data[start : start + limit])
            in_bucket = bucket[: len(part)].copy_(part)
            devices.runtime.broadcast(in_bucket, coordinator.leader)
            part.copy_(in_bucket)
        yield name, host_memory.as_tensor(data, tensor.dtype, tensor.shape)
