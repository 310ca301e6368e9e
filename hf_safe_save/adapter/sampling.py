"""Samples of live tensors, of which each rank reads the elements that it holds. Nothing is gathered."""

from __future__ import annotations

import base64
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from hf_safe_save.distributed import host_memory
from hf_safe_save.distributed.shards import LocalShard
from hf_safe_save.formats.fingerprint import Floats, Sample, positions

_ENTRY = np.dtype([("place", "<u2"), ("value", "<f4")])


class Share(NamedTuple):
    """The elements of a tensor's sample that lie on this rank."""

    # Their places in the sample, and in the flattened local tensor.
    places: npt.NDArray[np.intp]
    offsets: npt.NDArray[np.int64]
    local_count: int


def share_of(held: LocalShard, rank: int) -> Share | None:
    if held.strides is not None or held.local.is_meta or held.local.layout is not torch.strided:
        return None
    region = held.region(held.peers.index(rank))
    wanted = positions(math.prod(held.shape))
    if not region.count or not wanted.size:
        return None
    is_here, offsets = np.ones(len(wanted), bool), np.zeros(len(wanted), np.int64)
    axes = np.unravel_index(wanted, region.frame) if region.frame else ()
    for along, index, length in zip(axes, region.index, region.shape, strict=True):
        if isinstance(index, slice):
            local = along - (index.start or 0)
            is_here &= (local >= 0) & (local < length)
        else:
            matches = along[:, None] == index.reshape(-1)
            local = matches.argmax(axis=1)
            is_here &= matches.any(axis=1)
        offsets = offsets * length + local
    return Share(np.flatnonzero(is_here), offsets[is_here], region.count) if is_here.any() else None


def read_shares(shares: Mapping[str, tuple[LocalShard, Share]]) -> dict[str, Floats]:
    """With one copy to and one from each device."""
    by_device: dict[torch.device, list[str]] = {}
    for name, (held, _) in shares.items():
        by_device.setdefault(held.local.device, []).append(name)
    values: dict[str, Floats] = {}
    for device, names in by_device.items():
        counts = [len(shares[name][1].offsets) for name in names]
        offsets = torch.from_numpy(np.concatenate([shares[name][1].offsets for name in names])).to(device)
        with torch.no_grad():
            parts = zip(names, torch.split(offsets, counts), strict=True)
            picked = torch.cat(
                [shares[name][0].local.reshape(-1).index_select(0, own) for name, own in parts]
            )
        data, start = host_memory.host_bytes(picked.float()).view(np.float32), 0
        for name, count in zip(names, counts, strict=True):
            values[name], start = data[start : start + count], start + count
    return values


def encode(share: Share, values: Floats) -> str:
    entries = np.empty(len(values), _ENTRY)
    entries["place"], entries["value"] = share.places, values
    return base64.b64encode(entries.tobytes()).decode()


def joined(shape: tuple[int, ...], parts: Iterable[str]) -> Sample:
    """The sample that several ranks' encoded shares make up."""
    values = np.full(len(positions(math.prod(shape))), np.nan, np.float32)
    for part in parts:
        entries = np.frombuffer(base64.b64decode(part), _ENTRY)
        values[entries["place"]] = entries["value"]
    return Sample(shape, values)


def sample_of(tensor: torch.Tensor) -> Sample:
    """Of a whole tensor."""
    values = tensor.detach().reshape(-1)[torch.from_numpy(positions(tensor.numel()))]
    return Sample(tuple(tensor.shape), values.float().cpu().numpy())
