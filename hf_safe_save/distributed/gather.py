"""Moves tensors between the ranks' devices and the writers' hosts, through one bucket of device memory.

The tensors are laid end to end as bytes. Each rank writes its parts at their places into a bucket of zeros,
and the buckets are summed. Unlike an all-gather, that moves the same bytes however uneven the parts are,
and however many replicas there are. Every backend's parts travel this way.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from hf_safe_save.distributed import host_memory
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.distributed.host_memory import Bytes
from hf_safe_save.distributed.shards import LocalShard
from hf_safe_save.distributed.staging import Staging

LARGEST_BUCKET = 16 * 2**20
_ALIGNMENT = 64
# No element is wider, so none is cut in two.
_WIDEST = 16
_HOST_BACKENDS = ("gloo", "mpi", "ccl")


class Runtime:
    """All that a save asks of an accelerator and its collectives, alike for CUDA, XPU, NPU and MPS.

    The tests put a stricter one into `runtime`, which runs a GPU's branches on CPU ranks. Copies need no
    entry, as every one of them blocks: no kind of device can then hand over bytes that have not arrived.

    Every rank calls the collectives, on the default group. NCCL runs both round its ring, which training
    has connected. There must be no pairwise one, such as `gather`, `all_to_all` or `send`: NCCL would
    connect the pairs, and keep device memory for each until the job ends.
    """

    def live(self, tensor: torch.Tensor) -> torch.Tensor:
        """Each tensor that is taken from a model or an optimizer passes through here."""
        return tensor

    def backend(self) -> str:
        """The default group's, such as "nccl" or "cpu:gloo,cuda:nccl"."""
        backend = str(dist.get_backend()).lower()
        if backend != "undefined":
            return backend
        # Left to itself, torch may also list backends for devices that the machine lacks.
        pairs = dist.get_backend_config().split(",")
        return ",".join(pair for pair in pairs if torch.get_device_module(pair.split(":")[0]).is_available())

    def current_device(self, kind: str) -> torch.device:
        return torch.device(kind, torch.get_device_module(kind).current_device())

    def synchronize(self, device: torch.device) -> None:
        """Waits for every stream of a device that has collectives."""
        torch.get_device_module(device.type).synchronize(device)

    def reduce(self, tensor: torch.Tensor, receiver: int) -> None:
        dist.reduce(tensor, receiver)

    def broadcast(self, tensor: torch.Tensor, sender: int) -> None:
        dist.broadcast(tensor, sender)


runtime = Runtime()


def collective_device(holders: Iterable[torch.device]) -> torch.device:
    """Where the default group wants its tensors. NCCL cannot send a slice that was offloaded to the CPU."""
    entries = [entry.rpartition(":") for entry in runtime.backend().split(",")]
    for kind, _, backend in entries:
        if backend not in _HOST_BACKENDS:
            if holder := next((device for device in holders if device.type != "cpu"), None):
                return holder
            kind = kind or dist.Backend.backend_capability.get(backend, ["cpu"])[0]
            if kind != "cpu":
                return runtime.current_device(kind)
    return torch.device("cpu")


def on_any_rank(flag: bool, holders: Iterable[torch.device]) -> bool:
    """All ranks call this between steps, where one small collective is cheaper than a coordinator."""
    votes = torch.tensor(int(flag), device=collective_device(holders))
    dist.all_reduce(votes)
    return bool(votes.item())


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

    def __init__(self, shards: Mapping[str, LocalShard], rank: int) -> None:
        self._shards = shards
        self._error: Exception | None = None
        sizes = (shard.size + -shard.size % _ALIGNMENT for shard in shards.values())
        starts = list(itertools.accumulate(sizes, initial=0))
        self.starts, self.size = dict(zip(shards, starts, strict=False)), starts[-1]
        self._limit = LARGEST_BUCKET - LARGEST_BUCKET % _WIDEST
        self._pieces: list[list[Piece]] = [[] for _ in range(0, self.size, self._limit)]
        for name, tensor in shards.items():
            self._cut(name, self.starts[name] + _elements_before(tensor, rank) * tensor.dtype.itemsize)
        if self.size:
            device = collective_device(tensor.local.device for tensor in shards.values())
            self._buffer = torch.empty(min(self.size, self._limit), dtype=torch.uint8, device=device)
            if device.type != "cpu":
                # Offloaded slices are written by asynchronous copies.
                runtime.synchronize(device)

    def collect(self, receiver: int) -> Iterator[Bucket]:
        """Every rank runs through this. On `receiver`, each bucket in turn holds its replica's bytes."""
        for start, pieces in zip(range(0, self.size, self._limit), self._pieces, strict=True):
            span = slice(start, min(start + self._limit, self.size))
            bucket = Bucket(span, self._buffer[: span.stop - start], pieces)
            self.locally(self._pack, bucket, receiver)
            # Each byte is zero on all ranks but one, so nothing carries. Every backend can sum int32.
            runtime.reduce(bucket.data.view(torch.int32), receiver)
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
        width, last = self._shards[name].dtype.itemsize, first + self._shards[name].local.nbytes
        for index in range(first // self._limit, -(-last // self._limit)) if last > first else ():
            origin = index * self._limit
            start, stop = max(first, origin), min(last, origin + self._limit)
            elements = slice((start - first) // width, (stop - first) // width)
            self._pieces[index].append(Piece(name, elements, slice(start - origin, stop - origin)))

    def _pack(self, bucket: Bucket, receiver: int) -> None:
        bucket.data.zero_()
        for name, elements, in_bucket in bucket.pieces:
            if receiver in self._shards[name].peers:
                bucket.data[in_bucket].copy_(host_memory.bytes_of(self._shards[name].local, elements))


def _elements_before(shard: LocalShard, rank: int) -> int:
    """A part that is one run of the tensor goes to its own place. Scattered ones go one after another."""
    place = shard.peers.index(rank)
    if shard.scattered or len(shard.peers) == 1:
        return sum(shard.region(earlier).count for earlier in range(place))
    region = shard.region(place)
    return int(region.index[0].start or 0) * math.prod(region.frame[1:])


class Gather:
    """Brings tensors, unsharded, to the writers' host memory.

    Every rank makes one with the same names, which allocates. They agree on that, `run`, and `finish`.
    """

    def __init__(
        self, shards: Mapping[str, LocalShard], rank: int, writes: bool, staging: Staging | None = None
    ) -> None:
        """With `staging`, every tensor is copied into that memory, and so outlasts the next step."""
        self._shards, self._rank, self._writes = shards, rank, writes
        self._buckets = Buckets({name: t for name, t in shards.items() if len(t.peers) > 1}, rank)
        self._copies: dict[str, tuple[Bytes, torch.Tensor]] = {}
        if staging is None or not writes:
            # One allocation, for which numpy asks for huge pages.
            self._memory: Bytes = np.empty(self._buckets.size if writes else 0, dtype=np.uint8)
        else:
            own = {name: shard for name, shard in shards.items() if len(shard.peers) == 1}
            sizes = [self._buckets.size, *(shard.size for shard in own.values())]
            block = staging.take(sizes, (shard.local for shard in shards.values()))
            self._memory = block.arrays[0]
            self._copies = dict(zip(own, zip(block.arrays[1:], block.tensors[1:], strict=True), strict=True))

    def run(self, writers: Sequence[int]) -> None:
        """The collectives. Each writer gets the replica of which it holds a part."""
        for writer in writers:
            for bucket in self._buckets.collect(writer):
                if writer == self._rank:
                    self._buckets.locally(self._unpack, bucket)

    def run_for_all(self, leader: int) -> None:
        """In place of `run`, where every rank is a writer. They all get the leader's replica."""
        for bucket in self._buckets.collect(leader):
            runtime.broadcast(bucket.data.view(torch.int32), leader)
            self._buckets.locally(self._unpack, bucket)

    def finish(self) -> dict[str, Bytes]:
        """On a writer, each tensor in row-major order. Unless staged, it may be the live tensor's memory."""
        self._buckets.check()
        return {name: self._assemble(name, shard) for name, shard in self._shards.items() if self._writes}

    def _unpack(self, bucket: Bucket) -> None:
        torch.from_numpy(self._memory[bucket.span]).copy_(bucket.data)

    def _assemble(self, name: str, shard: LocalShard) -> Bytes:
        if name in self._copies:
            data, target = self._copies[name]
            target.copy_(host_memory.as_bytes(shard.local))
        elif len(shard.peers) == 1:
            data = host_memory.host_bytes(shard.local)
        else:
            data = self._memory[self._buckets.starts[name] :][: shard.size]
            if shard.scattered:
                _put_in_order(shard, data)
        if shard.strides is None:
            return data
        return host_memory.host_bytes(
            host_memory.as_tensor(data, shard.dtype, (-1,)).as_strided(shard.shape, shard.strides)
        )


def _put_in_order(shard: LocalShard, data: Bytes) -> None:
    """`data` holds the peers' parts one after another, and is left holding the tensor."""
    parts, width = data.copy(), shard.dtype.itemsize
    for region in map(shard.region, range(len(shard.peers))):
        part, parts = np.split(parts, [region.count * width])
        data.reshape(*region.frame, width)[region.index] = part.reshape(*region.shape, width)


def from_leader(
    coordinator: Coordinator, shards: Mapping[str, LocalShard], values: Mapping[str, torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Every rank runs through this, and gets the leader's `values` in the types and shapes of `shards`.

    Each is on the host, and good until the next.
    """
    largest = max((tensor.size for tensor in shards.values()), default=0)
    limit = max(min(largest, LARGEST_BUCKET), 1)

    def allocate() -> tuple[Bytes, torch.Tensor]:
        holders = [tensor.local.device for tensor in shards.values()]
        device = collective_device(holders) if coordinator.size > 1 else "cpu"
        return np.empty(largest, dtype=np.uint8), torch.empty(limit, dtype=torch.uint8, device=device)

    memory, bucket = coordinator.agree(allocate)
    for name, tensor in shards.items():
        data = memory[: tensor.size]
        if coordinator.leads:
            data[:] = host_memory.host_bytes(values[name].to(tensor.dtype))
        for start in range(0, tensor.size, limit) if coordinator.size > 1 else ():
            part = torch.from_numpy(data[start : start + limit])
            in_bucket = bucket[: len(part)].copy_(part)
            runtime.broadcast(in_bucket, coordinator.leader)
            part.copy_(in_bucket)
        yield name, host_memory.as_tensor(data, tensor.dtype, tensor.shape)
