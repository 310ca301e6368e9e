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

from hf_safe_save.backends.base import (
    Backend,
    FsdpBackend,
    NamedParameters,
    Ranks,
    Setup,
    Share,
    UnitParameter,
    part_of,
)
from hf_safe_save.distributed.shards import LocalShard, Region
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code


class DTensorBackend(FsdpBackend):
    """FSDP2 and tensor parallelism. The optimizer's state is DTensors, placed as the parameters are."""

    @classmethod
    def detect(cls, model: nn.Module, setup: Setup) -> Backend | None:
        dtensors: list[Any] = list(filter(manages, model.parameters()))
        meshes = [tensor.device_mesh.mesh_dim_names or () for tensor in dtensors]
        if any(map(cls.is_unit, set(map(type, model.modules())))):
            return cls("tp+fsdp2" if any("tp" in mesh for mesh in meshes) else "fsdp2", setup)
        if cls.plugin_version(setup) == 2:
            return cls("fsdp2", setup)
        return cls("tp", setup) if meshes else None

    @staticmethod
    def local_shard(tensor: Any, module: nn.Module, attribute: str, ranks: Ranks) -> LocalShard | None:
        return shard_of(tensor, ranks.own) if manages(tensor) else None

    @staticmethod
    def is_unit(kind: type) -> bool:
        return any(parent.__name__ == "FSDPModule" for parent in kind.__mro__)

    @staticmethod
    def reshard(model: Any) -> None:
        units = [module for module in model.modules() if DTensorBackend.is_unit(type(module))]
        if units[:1] == [model] and hasattr(model, "reset_iter_state"):
            model.reset_iter_state()
        for unit in units:
            unit.reshard()

    @staticmethod
    def unit_parameters(unit: Any, ranks: Ranks) -> Iterator[UnitParameter]:
        """After a forward pass, FSDP2 leaves unsharded copies in some modules, perhaps in lower precision."""
        state = unit._get_fsdp_state()
        groups = (
            state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        )
        for group in groups:
            for managed in group.fsdp_params if group is not None and not group.is_sharded else ():
                info, sharded = managed._module_info, managed.sharded_param
                copy = info.module._parameters[info.param_name]
                find = functools.partial(shard_of, sharded, ranks.own, copy)
                yield UnitParameter(info.module, info.param_name, id(sharded), find)
                for module, name in zip(info.shared_modules, info.shared_param_names, strict=True):
                    yield UnitParameter(module, name, id(sharded), find)

    def _parts_finder(self, parameters: NamedParameters) -> Callable[[torch.Tensor], list[Share]]:
        return lambda tensor: [part_of(parameters, parameters.name_of(tensor), _local_tensor)]


def manages(tensor: object) -> bool:
    """Whether `tensor` is a DTensor."""
    return hasattr(tensor, "_local_tensor")


def _local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def shard_of(tensor: Any, rank: int, copy: torch.Tensor | None = None) -> LocalShard:
    """What `rank` holds of a DTensor. `copy` is what FSDP2 may have left in the module in its place."""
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
    shard = LocalShard(shape, local.dtype, tensor.requires_grad, local, peers, region, gathered)
    return shard._replace(on_submesh=on_submesh, scattered=not by_rows)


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
