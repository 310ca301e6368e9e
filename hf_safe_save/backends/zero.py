"""DeepSpeed ZeRO-3: each parameter is flattened, padded and cut into equal slices.

The slices are read where they lie. `GatheredParameters` would cost a collective for each, and would
evict the small parameters that DeepSpeed keeps whole.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from hf_safe_save.distributed.shards import LocalShard, Region, flat_region
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code


def manages(tensor: object) -> bool:
    return getattr(tensor, "ds_tensor", None) is not None


def hold(parameter: Any, rank: int, ranks_of: Callable[[Any], tuple[int, ...]]) -> LocalShard:
    piece, count, shape = parameter.ds_tensor, parameter.ds_numel, tuple(parameter.ds_shape)
    if getattr(piece, "final_location", None) == "nvme":
        raise fail(Code.UNSUPPORTED_SETUP, "NVMe offload of parameters is not supported. Offload to the CPU.")
    if hasattr(piece, "ds_quant_scale"):
        raise fail(Code.UNSUPPORTED_SETUP, "ZeRO's quantized weights are not supported.")
    # Never ds_zero_param_process_group: that is the group of hpZ's secondary copies. MiCS has its own.
    group = getattr(getattr(parameter, "comm", None), "param_shard_group", parameter.ds_process_group)
    peers = ranks_of(group)
    region = functools.partial(_slice, count, -(-count // len(peers)))
    local = piece[: region(peers.index(rank)).shape[0]]
    is_gathered = parameter.ds_status.name == "AVAILABLE" and parameter.shape == shape
    return LocalShard(
        shape,
        piece.dtype,
        parameter.requires_grad,
        local,
        peers,
        region,
        gathered=parameter.data if is_gathered else None,
        forget=functools.partial(setattr, parameter, "ds_secondary_tensor", None),
    )


@functools.lru_cache(maxsize=65536)
def _slice(count: int, each: int, place: int) -> Region:
    return flat_region(count, place * each, (place + 1) * each)
