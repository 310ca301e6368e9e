"""The backends, and two ways in: `find_backend` for a run, and `Holdings` for a model's tensors."""

from __future__ import annotations

import functools
from typing import Any

import torch.distributed as dist
from torch import nn

from hf_safe_save.backends.base import Backend, Ranks, Setup, UnitParameter
from hf_safe_save.backends.dtensor import DTensorBackend
from hf_safe_save.backends.fsdp1 import FLAT_PARAMETER, Fsdp1Backend
from hf_safe_save.backends.replicated import ReplicatedBackend
from hf_safe_save.backends.zero import ZeroBackend
from hf_safe_save.distributed import gather
from hf_safe_save.distributed.coordinator import global_rank
from hf_safe_save.distributed.shards import LocalShard

__all__ = ["BACKENDS", "Backend", "Holdings", "Setup", "find_backend", "is_unit", "reshard"]

# The first that claims a model, or a tensor, has it. The last claims all.
BACKENDS: list[type[Backend]] = [ZeroBackend, Fsdp1Backend, DTensorBackend, ReplicatedBackend]


def find_backend(model: nn.Module, setup: Setup) -> Backend:
    """The backend that trains `model`. It walks the model, so keep the answer once training has begun."""
    return next(found for backend in BACKENDS if (found := backend.detect(model, setup)))


def is_unit(kind: type) -> bool:
    """Whether modules of this class are a backend's units, such as FSDP's."""
    return any(backend.is_unit(kind) for backend in BACKENDS)


def reshard(model: nn.Module) -> None:
    """Frees the weights that a forward pass has left gathered, also if it raised. All ranks call this."""
    for backend in BACKENDS:
        backend.reshard(model)


class Holdings:
    """What this rank holds of each tensor of a model, whichever backend manages it. Needs no collective.

    Make one for each save: backends swap their tensors, so none may be kept from one save to the next.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        """`modules` must include the FSDP units around the model, and not only those inside it."""
        self._ranks = Ranks(global_rank(), functools.cache(_ranks_of))
        self._in_units: dict[int, dict[str, UnitParameter]] = {}
        kinds = set(map(type, modules))
        units = {kind: backend for backend in BACKENDS for kind in kinds if backend.is_unit(kind)}
        for unit in modules if units else ():
            if backend := units.get(type(unit)):
                for parameter in backend.unit_parameters(unit, self._ranks):
                    self._in_units.setdefault(id(parameter.module), {})[parameter.attribute] = parameter

    def parameters(self, module: nn.Module) -> dict[str, object]:
        """The names of the module's own parameters, each with an identity that tied ones share."""
        own = {n: id(p) for n, p in module._parameters.items() if p is not None and n != FLAT_PARAMETER}
        in_units = {name: p.identity for name, p in self._in_units.get(id(module), {}).items()}
        return dict(sorted({**own, **in_units}.items()))

    def hold(self, module: nn.Module, attribute: str) -> LocalShard:
        """This rank's shard of a module's parameter or buffer."""
        shard, live = self._find(module, attribute), gather.runtime.live
        local, gathered = live(shard.local), None if shard.gathered is None else live(shard.gathered)
        is_same = local is shard.local and gathered is shard.gathered
        return shard if is_same else shard._replace(local=local, gathered=gathered)

    def _find(self, module: nn.Module, attribute: str) -> LocalShard:
        if (in_units := self._in_units.get(id(module))) and attribute in in_units:
            return in_units[attribute].local_shard()
        # `get` goes round ZeRO-3's `__getitem__`, which may gather.
        parameter = module._parameters.get(attribute)
        tensor = module._buffers[attribute] if parameter is None else parameter
        for backend in BACKENDS:
            if shard := backend.local_shard(tensor, module, attribute, self._ranks):
                return shard
        raise AssertionError("The last backend claims every tensor.")


def _ranks_of(group: Any) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group or dist.group.WORLD))
