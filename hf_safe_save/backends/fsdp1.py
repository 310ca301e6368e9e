"""FSDP1: the parameters of a unit are joined in one flat tensor, which is cut into equal slices."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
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
    span,
)
from hf_safe_save.distributed.shards import LocalShard, Region, flat_region
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code

FLAT_PARAMETER = "_flat_param"


class Fsdp1Backend(FsdpBackend):
    """The optimizer steps each unit's flat tensor or, with `use_orig_params`, views of it."""

    may_restore_wrongly = True

    @classmethod
    def detect(cls, model: nn.Module, setup: Setup) -> Backend | None:
        is_used = cls.plugin_version(setup) == 1 or any(map(cls.is_unit, set(map(type, model.modules()))))
        return cls("fsdp1", setup) if is_used else None

    @staticmethod
    def local_shard(tensor: Any, module: nn.Module, attribute: str, ranks: Ranks) -> None:
        """FSDP1's parameters are all found through their units, so one that comes here has lost its unit."""
        if getattr(tensor, "_fsdp_flattened", False) and module._parameters.get(attribute) is tensor:
            raise fail(Code.BAD_ARGUMENT, "The model is inside FSDP. Pass the FSDP-wrapped model instead.")

    @staticmethod
    def is_unit(kind: type) -> bool:
        return any(parent.__name__ == "FullyShardedDataParallel" for parent in kind.__mro__)

    @staticmethod
    def reshard(model: Any) -> None:
        for unit in (module for module in model.modules() if Fsdp1Backend.is_unit(type(module))):
            from torch.distributed.fsdp._runtime_utils import _reshard

            unit.training_state = type(unit.training_state).IDLE
            if (handle := unit._handle) is not None:
                handle._training_state = type(handle._training_state).IDLE
                if handle.uses_sharded_strategy and not handle.is_sharded(handle.flat_param):
                    _reshard(unit, handle, True)

    @staticmethod
    def unit_parameters(unit: Any, ranks: Ranks) -> Iterator[UnitParameter]:
        """Without `use_orig_params`, no module lists them."""
        handle = unit._handle
        if handle is None:
            return
        flat = handle.flat_param
        peers = ranks.of_group(handle.process_group) if handle.uses_sharded_strategy else (ranks.own,)
        starts = itertools.accumulate(flat._numels_with_padding, initial=0)
        offsets = [
            start for start, padding in zip(starts, flat._is_padding_mask, strict=False) if not padding
        ]
        owners = {}
        for index, (info, offset) in enumerate(zip(flat._param_infos, offsets, strict=True)):
            owner = (
                (id(flat), index),
                functools.partial(_local_shard, handle, index, offset, peers, ranks.own),
            )
            owners[id(info.module), info.param_name] = owner
            yield UnitParameter(info.module, info.param_name, *owner)
        for tied in flat._shared_param_infos:
            yield UnitParameter(
                tied.module, tied.param_name, *owners[id(tied.prim_module), tied.prim_param_name]
            )

    def _parts_finder(self, parameters: NamedParameters) -> Callable[[torch.Tensor], list[Share]]:
        units: list[Any] = [module for module in parameters.modules if self.is_unit(type(module))]
        flats = {id(unit._handle.flat_param): unit._handle.flat_param for unit in units if unit._handle}
        originals = {
            id(original): (id(flat), place)
            for flat in flats.values()
            for place, original in enumerate(flat._params or ())
        }

        def parts_of(tensor: torch.Tensor) -> list[Share]:
            if id(tensor) in flats:
                return _parts_of_flat(tensor, parameters)
            return [part_of(parameters, parameters.name_of(tensor, originals.get(id(tensor))))]

        return parts_of

    def load_optimizer(
        self, optimizer: Any, checkpoint: Path, stock_load: Callable[[], object]
    ) -> str | None:
        """accelerate loads sharded files into the state that the optimizer has. A new one has none."""
        is_sharded = "SHARDED" in str(getattr(self.setup.fsdp_plugin, "state_dict_type", ""))
        if not (is_sharded and (checkpoint / "optimizer_0").is_dir()):
            return super().load_optimizer(optimizer, checkpoint, stock_load)
        from torch.distributed.checkpoint.api import CheckpointException

        optimizer = getattr(optimizer, "optimizer", optimizer)
        _make_state(optimizer)
        try:
            stock_load()
        except CheckpointException:
            # Raised on every rank, as when a parameter never had a gradient and so has no state in the files.
            optimizer.state.clear()
            stock_load()
            return "FSDP1 could not load the sharded optimizer state, so the optimizer starts afresh."
        return None


def _local_shard(handle: Any, index: int, offset: int, peers: tuple[int, ...], rank: int) -> LocalShard:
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


def _parts_of_flat(flat: Any, parameters: NamedParameters) -> list[Share]:
    first = getattr(flat, "_local_shard", flat).storage_offset()
    names = [parameters.name_of(flat, (id(flat), place)) for place in range(len(flat._param_infos))]
    shards = {name: parameters.local_shard(name) for name in names}
    return [Share(n, s, span(s.local.storage_offset() - first, s.local.numel())) for n, s in shards.items()]


def _make_state(optimizer: torch.optim.Optimizer) -> None:
    """A step with no gradient and no learning rate changes no weight."""
    rates = [group["lr"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["lr"] = 0.0
        for parameter in group["params"]:
            # FSDP gives no gradient, and so no state, to a rank's empty slice.
            if parameter.requires_grad and parameter.numel():
                parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
