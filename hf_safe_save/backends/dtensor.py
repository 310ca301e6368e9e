"""DTensors: FSDP2, hybrid sharding and tensor parallelism, alone or together, even or not."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from hf_safe_save.distributed.shards import LocalShard, Region
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code


def manages(tensor: object) -> bool:
    return hasattr(tensor, "_local_tensor")


def is_fsdp2_unit(kind: type) -> bool:
    return any(parent.__name__ == "FSDPModule" for parent in kind.__mro__)


def unsharded_parameters_of(
    unit: Any, rank: int
) -> Iterator[tuple[nn.Module, str, object, Callable[[], LocalShard]]]:
    """After a forward pass, FSDP2 leaves copies in some modules, perhaps in lower precision."""
    state = unit._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    for group in groups:
        for managed in group.fsdp_params if group is not None and not group.is_sharded else ():
            info, sharded = managed._module_info, managed.sharded_param
            holder = functools.partial(hold, sharded, rank, info.module._parameters[info.param_name])
            yield info.module, info.param_name, id(sharded), holder
            for module, name in zip(info.shared_modules, info.shared_param_names, strict=True):
                yield module, name, id(sharded), holder


def hold(tensor: Any, rank: int, copy: torch.Tensor | None = None) -> LocalShard:
    spec, local = tensor._spec, tensor._local_tensor
    shape = tuple(spec.shape)
    peers, region, own_shape = _layout(spec.mesh, spec.placements, shape, rank)
    if local.shape != own_shape:
        raise fail(
            Code.UNSUPPORTED_SETUP,
            f"A DTensor of shape {list(shape)} with placements {spec.placements} should hold "
            f"{list(own_shape)} here, and holds {list(local.shape)}.",
        )
    is_exact = copy is not None and not manages(copy) and copy.dtype == local.dtype and copy.shape == shape
    gathered, on_submesh = copy if is_exact else None, spec.mesh.size() < dist.get_world_size()
    by_rows = all(p.is_replicate() or (type(p).__name__ == "Shard" and p.dim == 0) for p in spec.placements)
    held = LocalShard(shape, local.dtype, tensor.requires_grad, local, peers, region, gathered)
    return held._replace(on_submesh=on_submesh, scattered=not by_rows)


def _layout(
    mesh: Any, placements: tuple[Any, ...], shape: tuple[int, ...], rank: int
) -> tuple[tuple[int, ...], Callable[[int], Region], tuple[int, ...]]:
    # Kept with the mesh, so that it goes when the mesh does.
    known = _LAYOUTS.setdefault(mesh, {})
    if (placements, shape) not in known:
        if any(placement.is_partial() for placement in placements):
            raise fail(Code.UNSUPPORTED_SETUP, f"A parameter with placements {placements} has no one value.")
        ranks = mesh.mesh.cpu().numpy()
        own = np.argwhere(ranks == rank)[0].tolist()
        choices = [[own[d]] if p.is_replicate() else range(ranks.shape[d]) for d, p in enumerate(placements)]
        coordinates = list(itertools.product(*choices))
        peers = tuple(int(ranks[coordinate]) for coordinate in coordinates)
        region = functools.cache(lambda place: _region(shape, placements, ranks.shape, coordinates[place]))
        known[placements, shape] = peers, region, region(peers.index(rank)).shape
    return known[placements, shape]


_LAYOUTS: weakref.WeakKeyDictionary[
    Any, dict[Any, tuple[tuple[int, ...], Callable[[int], Region], tuple[int, ...]]]
] = weakref.WeakKeyDictionary()


def _region(
    shape: tuple[int, ...], placements: tuple[Any, ...], sizes: tuple[int, ...], coordinate: tuple[int, ...]
) -> Region:
    """Has each placement cut the indices of its axis as it would cut the tensor, strided ones included."""
    indices = [torch.arange(length, device="cpu") for length in shape]
    for placement, size, place in zip(placements, sizes, coordinate, strict=True):
        if not placement.is_replicate():
            along = [1] * len(shape)
            along[placement.dim] = len(indices[placement.dim])
            parts, _ = placement._split_tensor(indices[placement.dim].view(along), size, with_padding=False)
            indices[placement.dim] = parts[place].flatten()
    arrays = [index.numpy() for index in indices]
    counts = tuple(len(array) for array in arrays)
    if all(not array.size or array[-1] - array[0] == array.size - 1 for array in arrays):
        return Region(shape, tuple(slice(a[0], a[-1] + 1) if a.size else slice(0) for a in arrays), counts)
    return Region(shape, np.ix_(*arrays), counts)
