"""FSDP1: the parameters of a unit are joined in one flat tensor, which is cut into equal slices."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from hf_safe_save.distributed.shards import LocalShard, Region, flat_region

FLAT_PARAMETER = "_flat_param"


def is_unit(kind: type) -> bool:
    return any(parent.__name__ == "FullyShardedDataParallel" for parent in kind.__mro__)


def is_flattened(tensor: object) -> bool:
    return bool(getattr(tensor, "_fsdp_flattened", False))


def parameters_of(
    unit: Any, rank: int, ranks_of: Callable[[Any], tuple[int, ...]]
) -> Iterator[tuple[nn.Module, str, object, Callable[[], LocalShard]]]:
    """Each parameter's module, name, identity and Held. Without use_orig_params no module lists them."""
    handle = unit._handle
    if handle is None:
        return
    flat = handle.flat_param
    peers = ranks_of(handle.process_group) if handle.uses_sharded_strategy else (rank,)
    starts = itertools.accumulate(flat._numels_with_padding, initial=0)
    offsets = [start for start, padding in zip(starts, flat._is_padding_mask, strict=False) if not padding]
    owners = {}
    for index, (info, offset) in enumerate(zip(flat._param_infos, offsets, strict=True)):
        owner = (id(flat), index), functools.partial(_hold, handle, index, offset, peers, rank)
        owners[id(info.module), info.param_name] = owner
        yield info.module, info.param_name, *owner
    for tied in flat._shared_param_infos:
        yield tied.module, tied.param_name, *owners[id(tied.prim_module), tied.prim_param_name]


def _hold(handle: Any, index: int, offset: int, peers: tuple[int, ...], rank: int) -> LocalShard:
    flat = handle.flat_param
    # `_local_shard` appears at the first forward pass, and stays the slice while `flat` is gathered.
    shard = getattr(flat, "_local_shard", flat).detach()
    count, shape, each = flat._numels[index], tuple(flat._shapes[index]), shard.numel()

    def region(place: int) -> Region:
        return flat_region(count, place * each - offset, (place + 1) * each - offset)

    start = max(offset - peers.index(rank) * each, 0)
    local = shard[start : start + region(peers.index(rank)).count]
    gathered = None
    if handle._training_state.name == "SUMMON_FULL_PARAMS":
        info = flat._param_infos[index]
        view = getattr(info.module, info.param_name, None)
        gathered = view.detach() if view is not None and view.shape == shape else None
    trainable = (flat if flat._params is None else flat._params[index]).requires_grad
    in_order = not hasattr(flat, "_contiguities") or flat._contiguities[index]
    strides = None if in_order else tuple(flat._strides[index])
    return LocalShard(shape, shard.dtype, trainable, local, peers, region, gathered, strides)
