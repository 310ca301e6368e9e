"""Step 2 of a save: bring tensors to the writers' host memory, in a few large collectives.

Any backend's parts travel the same way, as bytes. Each bucket is one `all_to_all_single` with uneven
splits, in which only a writer receives and only the holders of its own copy send.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
import torch.distributed as dist

from hf_safe_save.disk.tensors import digest_of
from hf_safe_save.live import raw
from hf_safe_save.live.backends.held import Held
from hf_safe_save.live.buckets import Piece, fill_buckets
from hf_safe_save.live.raw import Bytes

_ALIGNMENT = 64


class Gather:
    """Made by every rank with the same names. Making one allocates; agree on that before calling `run`."""

    def __init__(self, held: Mapping[str, Held], rank: int, size: int, writers: Sequence[int]) -> None:
        self._held, self._rank, self._size = held, rank, size
        self._buckets = list(fill_buckets(held, rank))
        self._error: Exception | None = None
        # On writers: each whole tensor, row-major.
        self.whole: dict[str, Bytes] = {}
        # The digests of this rank's part of each tensor that other ranks should hold a replica of.
        self.digests: dict[str, str] = {}
        self._copied: dict[str, Bytes] = {}
        if rank in writers:
            self._copied = _allocate({name: t.size for name, t in held.items() if not _is_ready(t)})
            self.whole = {
                name: self._copied[name] if name in self._copied else raw.host_bytes(tensor.local)
                for name, tensor in held.items()
            }
        sharded = [[piece for piece in bucket if len(piece.held.peers) > 1] for bucket in self._buckets]
        self._transfers = [
            [self._transfer(pieces, writer) for writer in writers if pieces] for pieces in sharded
        ]
        transfers = [transfer for bucket in self._transfers for transfer in bucket]
        if transfers:
            device = collective_device(piece.held.local.device for pieces in sharded for piece in pieces)
            # A rank either sends or receives, so one buffer serves both.
            largest = max(sum(sent) + sum(received) for _, _, sent, received in transfers)
            self._buffer = torch.empty(largest, dtype=torch.uint8, device=device)
            # Offloaded slices are written by asynchronous copies.
            raw.synchronize([device])

    def run(self) -> None:
        """An error in a local step waits for `check`, so that no rank is left behind in a collective."""
        for bucket, transfers in zip(self._buckets, self._transfers, strict=True):
            self._locally(self._take_own, bucket)
            for writer, pieces, sent, received in transfers:
                outgoing, incoming = self._buffer[: sum(sent)], self._buffer[sum(sent) :][: sum(received)]
                if writer != self._rank:
                    self._locally(self._pack, pieces, outgoing)
                dist.all_to_all_single(incoming, outgoing, received, sent)
                if writer == self._rank:
                    self._locally(self._unpack, pieces, incoming, received)

    def check(self) -> None:
        if self._error is not None:
            raise self._error
        for name, data in self.whole.items():
            held = self._held[name]
            if held.strides is not None:
                flat = raw.as_tensor(data, held.dtype, (-1,))
                self.whole[name] = raw.host_bytes(flat.as_strided(held.shape, held.strides))

    def _locally(self, step: Callable[..., None], *arguments: object) -> None:
        try:
            step(*arguments)
        except Exception as error:
            self._error = self._error or error

    def _transfer(self, pieces: list[Piece], writer: int) -> tuple[int, list[Piece], list[int], list[int]]:
        pieces = [piece for piece in pieces if writer in piece.held.peers]
        sent, received = [0] * self._size, [0] * self._size
        for _, held in pieces:
            if writer != self._rank:
                sent[writer] += held.local.nbytes
                continue
            for place, peer in enumerate(held.peers):
                if peer != writer:
                    received[peer] += held.region(place).count * held.dtype.itemsize
        return writer, pieces, sent, received

    def _take_own(self, bucket: list[Piece]) -> None:
        pieces = [p for p in bucket if p.name in self._copied or len(p.held.peers) < self._size]
        for piece, data in zip(pieces, raw.to_host([piece.held.local for piece in pieces]), strict=True):
            name, held = piece
            if len(held.peers) < self._size:
                self.digests[name] = self.digests.get(name, "") + digest_of(data.data)
            if name in self._copied:
                self._place(piece, held.peers.index(self._rank), data)

    def _pack(self, pieces: list[Piece], outgoing: torch.Tensor) -> None:
        parts = [raw.as_bytes(piece.held.local) for piece in pieces]
        if parts and all(part.device == outgoing.device for part in parts):
            torch.cat(parts, out=outgoing)
        elif parts:
            for part, place in zip(parts, torch.split(outgoing, [len(part) for part in parts]), strict=True):
                place.copy_(part, non_blocking=outgoing.is_cuda)

    def _unpack(self, pieces: list[Piece], incoming: torch.Tensor, received: list[int]) -> None:
        (data,) = raw.to_host([incoming])
        offsets = np.cumsum([0, *received]).tolist()
        for piece in pieces:
            held = piece.held
            for place, peer in enumerate(held.peers):
                if peer != self._rank:
                    start = offsets[peer]
                    offsets[peer] += held.region(place).count * held.dtype.itemsize
                    self._place(piece, place, data[start : offsets[peer]])

    def _place(self, piece: Piece, place: int, data: Bytes) -> None:
        region, width = piece.held.region(place), piece.held.dtype.itemsize
        whole = self._copied[piece.name].reshape(*region.frame, width)
        whole[region.index] = data.reshape(*region.shape, width)


def collective_device(holders: Iterator[torch.device]) -> torch.device:
    """Where the default group wants its tensors. NCCL cannot send a slice that was offloaded to the CPU."""
    backend = str(dist.get_backend()).lower()
    if backend in ("gloo", "mpi", "ccl"):
        return torch.device("cpu")
    for device in holders:
        if device.type != "cpu":
            return device
    if "nccl" in backend or torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if hasattr(torch, "accelerator") and torch.accelerator.is_available():
        return torch.device(
            str(torch.accelerator.current_accelerator()), torch.accelerator.current_device_index()
        )
    return torch.device("cpu")


def _is_ready(held: Held) -> bool:
    """A tensor that is whole on the host is written from where it lies."""
    return len(held.peers) == 1 and held.local.is_cpu


def _allocate(sizes: Mapping[str, int]) -> dict[str, Bytes]:
    """One allocation, for which numpy asks for huge pages."""
    starts = np.cumsum([0, *(size + -size % _ALIGNMENT for size in sizes.values())]).tolist()
    memory = np.empty(starts[-1], dtype=np.uint8)
    return {
        name: memory[start : start + size] for (name, size), start in zip(sizes.items(), starts, strict=False)
    }
