"""Step 2 of a save: bring tensors to the writers' host memory. Any backend's parts travel the same way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from hf_safe_save.live import raw
from hf_safe_save.live.backends.held import Held
from hf_safe_save.live.buckets import Bucket, Buckets
from hf_safe_save.live.raw import Bytes


class Gather:
    """Every rank makes one with the same names, which allocates. They agree on that, `run`, and `finish`."""

    def __init__(self, held: Mapping[str, Held], rank: int, writes: bool) -> None:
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

    def _assemble(self, name: str, held: Held) -> Bytes:
        if len(held.peers) == 1:
            data = raw.host_bytes(held.local)
        else:
            data = self._memory[self._buckets.starts[name] :][: held.size]
            if held.scattered:
                _put_in_order(held, data)
        if held.strides is None:
            return data
        return raw.host_bytes(raw.as_tensor(data, held.dtype, (-1,)).as_strided(held.shape, held.strides))


def _put_in_order(held: Held, data: Bytes) -> None:
    """`data` holds the peers' parts one after another, and is left holding the tensor."""
    parts, width = data.copy(), held.dtype.itemsize
    for region in map(held.region, range(len(held.peers))):
        part, parts = np.split(parts, [region.count * width])
        data.reshape(*region.frame, width)[region.index] = part.reshape(*region.shape, width)
