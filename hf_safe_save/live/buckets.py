"""Shares tensors out among the collectives of a gather. Every rank comes to the same buckets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from hf_safe_save.live.backends.held import Held

LARGEST_BUCKET = 256 * 2**20
SMALLEST_BUCKET = 16 * 2**20
# Between those limits a bucket is this share of the whole, which bounds a writer's extra memory.
_BUCKETS = 6


class Piece(NamedTuple):
    """A tensor, or some rows of each rank's part of one that no bucket would hold."""

    name: str
    held: Held


def fill_buckets(held: Mapping[str, Held], rank: int) -> Iterator[list[Piece]]:
    sizes = {name: tensor.size for name, tensor in held.items()}
    limit = min(max(sum(sizes.values()) // _BUCKETS, SMALLEST_BUCKET), LARGEST_BUCKET)
    bucket: list[Piece] = []
    filled = 0
    for name, size in sizes.items():
        count = max(-(-size // limit), 1)
        # Once, because a tensor that is not in row-major order is copied for it.
        tensor = held[name] if count == 1 else _shaped_as_its_region(held[name], rank)
        for index in range(count):
            if bucket and filled + size // count > limit:
                yield bucket
                bucket, filled = [], 0
            bucket.append(Piece(name, tensor if count == 1 else _cut(tensor, index, count)))
            filled += size // count
    if bucket:
        yield bucket


def _shaped_as_its_region(held: Held, rank: int) -> Held:
    return held._replace(local=held.local.detach().reshape(held.region(held.peers.index(rank)).shape))


def _cut(held: Held, index: int, count: int) -> Held:
    def rows(length: int) -> slice:
        return slice(length * index // count, length * (index + 1) // count)

    regions = [held.region(place) for place in range(len(held.peers))]
    cut = [region.rows(rows(region.shape[0])) for region in regions]
    return held._replace(local=held.local[rows(len(held.local))], region=cut.__getitem__)
