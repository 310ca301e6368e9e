"""Whether the ranks' copies of a tensor are the same, differ by rounding, or have drifted apart."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from hf_safe_save.distributed import gather, host_memory
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.distributed.shards import LocalShard
from hf_safe_save.findings import Code, Finding, warning
from hf_safe_save.storage.atomic import digest_of

# Rounding is this many units in the last place of the element itself, in its own type...
_OWN_ULPS = 2
# ...plus this many of the tensor's largest element in float32, in which optimizers sum their steps.
_FLOAT32_ULPS = 32


class Differences(NamedTuple):
    """The same on every rank."""

    # For each tensor that is not the same everywhere, the ranks whose part is not as in rank 0's replica.
    ranks: dict[str, list[int]]
    # Those of them in which all the differences are of the size of rounding.
    rounded: list[str]

    @property
    def beyond_rounding(self) -> list[str]:
        return sorted(self.ranks.keys() - self.rounded)

    def ranks_of(self, names: Iterable[str]) -> tuple[int, ...]:
        return tuple(sorted({rank for name in names for rank in self.ranks[name]}))


ALIKE = Differences({}, [])


def summarize(
    coordinator: Coordinator, shards: Mapping[str, LocalShard], digests: Mapping[str, str]
) -> dict[str, str]:
    """A few digests, which ranks that hold the same parts should share. `digests` spare hashing again."""
    alike: dict[tuple[int, ...], dict[str, str]] = {}
    for name, tensor in _replicated(coordinator, shards).items():
        known = digests.get(name) if len(tensor.peers) == 1 and tensor.strides is None else None
        alike.setdefault(tensor.peers, {})[name] = known or digest_of(
            host_memory.host_bytes(tensor.local).data
        )
    return {
        f"{min(parts)}/{peers.index(coordinator.rank)}": digest_of("".join(parts.values()).encode())
        for peers, parts in alike.items()
    }


def are_alike(summaries: Iterable[dict[str, str]]) -> bool:
    first: dict[str, str] = {}
    return all(first.setdefault(key, digest) == digest for s in summaries for key, digest in s.items())


def compare(coordinator: Coordinator, shards: Mapping[str, LocalShard]) -> Differences:
    """Every rank calls this, once the summaries differ. Each holds its parts against rank 0's replica."""
    shards = _replicated(coordinator, shards)
    buckets = coordinator.agree(lambda: gather.Buckets(shards, coordinator.rank))
    distances = {name: _Distance() for name in shards}

    def measure(bucket: gather.Bucket) -> None:
        first = host_memory.host_bytes(bucket.data)
        for name, elements, in_bucket in bucket.pieces:
            own = host_memory.host_bytes(host_memory.bytes_of(shards[name].local, elements))
            distances[name].add(own, first[in_bucket], shards[name].dtype)

    for bucket in buckets.collect(coordinator.leader):
        gather.runtime.broadcast(bucket.data.view(torch.int32), coordinator.leader)
        buckets.locally(measure, bucket)

    def report() -> dict[str, bool]:
        buckets.check()
        return {name: distance.is_rounding for name, distance in distances.items() if distance.differs}

    return Differences(*coordinator.decide(report, _unite))


def rounding_warning(count: int) -> Finding:
    """It names no tensors: they are others at each save, and once is enough."""
    message = (
        f"{count} tensors differ between ranks by no more than rounding, as when devices sum in different "
        "orders. The writer's copy is saved."
    )
    return warning(Code.REPLICAS_DIFFER, message)


def _replicated(coordinator: Coordinator, shards: Mapping[str, LocalShard]) -> dict[str, LocalShard]:
    return {name: tensor for name, tensor in shards.items() if len(tensor.peers) < coordinator.size}


def _unite(reports: list[dict[str, bool]]) -> Differences:
    """Where any rank has drifted, only those that have are named."""
    ranks, rounded = {}, []
    for name in sorted({name for report in reports for name in report}):
        drifted = [rank for rank, report in enumerate(reports) if not report.get(name, True)]
        ranks[name] = drifted or [rank for rank, report in enumerate(reports) if name in report]
        rounded += [] if drifted else [name]
    return Differences(ranks, rounded)


@dataclass
class _Distance:
    """Between two copies of a tensor, taken a piece at a time."""

    differs: bool = False
    # The largest difference that the element's own rounding does not explain, and what the sum's would.
    excess: float = 0.0
    allowance: float = 0.0

    @property
    def is_rounding(self) -> bool:
        return self.excess <= self.allowance

    def add(self, own: host_memory.Bytes, first: host_memory.Bytes, dtype: torch.dtype) -> None:
        differs = bool((own != first).any())
        self.differs |= differs
        if not (dtype.is_floating_point or dtype.is_complex):
            self.excess = torch.inf if differs else self.excess
            return
        kind, wide = torch.finfo(dtype), dtype if dtype.is_complex or dtype.itemsize > 4 else torch.float32
        ours, theirs = (host_memory.as_tensor(data, dtype, (-1,)).to(wide) for data in (own, first))
        size = theirs.abs().nan_to_num_(0.0, 0.0)
        ulp = min(kind.eps, torch.finfo(torch.float32).eps)
        self.allowance = max(self.allowance, _FLOAT32_ULPS * ulp * float(size.max()))
        if differs:
            excess = (ours - theirs).abs() - _OWN_ULPS * kind.eps * size.clamp_(min=kind.tiny)
            excess = excess.masked_fill_(ours == theirs, 0).nan_to_num_(torch.inf, torch.inf)
            self.excess = max(self.excess, float(excess.max()))
