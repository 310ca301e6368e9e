"""Finds which backend manages each tensor of a model, and asks it what this rank holds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch import nn

from hf_safe_save.backends import dtensor, fsdp1, replicated, zero
from hf_safe_save.distributed import devices
from hf_safe_save.distributed.heartbeat import global_rank
from hf_safe_save.distributed.shards import LocalShard
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code


class Holdings:
    """Made anew for each save: backends swap their tensors, so none may be kept from one to the next."""

    def __init__(self, modules: list[nn.Module]) -> None:
        """`modules` must include the FSDP units around the model, and not only those inside it."""
        self._rank = global_rank()
        self._ranks_of = functools.cache(_ranks_of)
        # Parameters that an FSDP unit has taken out of their modules, or swapped for copies.
        self._taken: dict[int, dict[str, tuple[object, Callable[[], LocalShard]]]] = {}
        kinds = set(map(type, modules))
        flat = {kind for kind in kinds if fsdp1.is_unit(kind)}
        per_parameter = {kind for kind in kinds if dtensor.is_fsdp2_unit(kind)}
        self.fsdp_version = 1 if flat else 2 if per_parameter else None
        for unit in modules if self.fsdp_version else ():
            if type(unit) in flat:
                self._take(fsdp1.parameters_of(unit, self._rank, self._ranks_of))
            elif type(unit) in per_parameter:
                self._take(dtensor.unsharded_parameters_of(unit, self._rank))

    def parameters(self, module: nn.Module) -> dict[str, object]:
        """The names of the module's own parameters, each with an identity that tied ones share."""
        own = {n: id(p) for n, p in module._parameters.items() if p is not None and n != fsdp1.FLAT_PARAMETER}
        taken = {name: identity for name, (identity, _) in self._taken.get(id(module), {}).items()}
        return dict(sorted({**own, **taken}.items()))

    def hold(self, module: nn.Module, attribute: str) -> LocalShard:
        held, live = self._find(module, attribute), devices.runtime.live
        return held._replace(
            local=live(held.local), gathered=None if held.gathered is None else live(held.gathered)
        )

    def _find(self, module: nn.Module, attribute: str) -> LocalShard:
        if (taken := self._taken.get(id(module))) and attribute in taken:
            return taken[attribute][1]()
        # `get` goes round ZeRO-3's `__getitem__`, which may gather.
        tensor = module._parameters.get(attribute)
        if tensor is None:
            tensor = module._buffers[attribute]  # type: ignore[assignment]
        assert tensor is not None
        if zero.manages(tensor):
            return zero.hold(tensor, self._rank, self._ranks_of)
        if dtensor.manages(tensor):
            return dtensor.hold(tensor, self._rank)
        if fsdp1.is_flattened(tensor) and module._parameters.get(attribute) is tensor:
            raise fail(Code.BAD_ARGUMENT, "The model is inside FSDP. Pass the FSDP-wrapped model instead.")
        return replicated.hold(tensor, module, attribute, self._rank)

    def _take(self, parameters: Iterable[tuple[nn.Module, str, object, Callable[[], LocalShard]]]) -> None:
        for module, name, identity, holder in parameters:
            self._taken.setdefault(id(module), {})[name] = identity, holder


def _ranks_of(group: Any) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group or dist.group.WORLD))
