"""The tensors that an optimizer steps, and which part of which parameter lies where in each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from hf_safe_save.adapter.peft_root import modules_of, slots_of
from hf_safe_save.backends import Holdings, dtensor, fsdp1
from hf_safe_save.distributed import devices
from hf_safe_save.distributed.shards import LocalShard
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code


class Part(NamedTuple):
    """One parameter's share of a stepped tensor on this rank. It may be empty."""

    name: str
    # How the ranks divide the parameter's state. Its `local` is of no meaning.
    division: LocalShard
    # Takes this rank's part from the stepped tensor, or from state that is laid out like it.
    cut: Callable[[torch.Tensor], torch.Tensor]

    def within(self, tensor: torch.Tensor) -> LocalShard:
        local = devices.runtime.live(self.cut(tensor.detach()))
        return self.division._replace(dtype=tensor.dtype, local=local, gathered=None, forget=None)


class OptimizerShard(NamedTuple):
    """A key of `optimizer.state`: a parameter, FSDP1's flat parameter, or one of DeepSpeed's fp32 copies."""

    tensor: torch.Tensor
    optimizer: Any
    group: int
    parts: list[Part]
    is_copy: bool = False


class Parameters:
    """A model's parameters by canonical name: as if nothing wrapped the model, and one name for tied ones."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = modules_of(model)
        self._holdings = Holdings(self.modules)
        # Buffers too.
        self.slots = {slot.name: slot for slot in slots_of(self.modules, self._holdings)}
        self.names = [name for name, slot in self.slots.items() if slot.is_parameter and name == slot.source]
        self._by_identity = {
            self._holdings.parameters(self.modules[self.slots[name].module])[self.slots[name].attribute]: name
            for name in self.names
        }

    def held(self, name: str) -> LocalShard:
        slot = self.slots[name]
        return self._holdings.hold(self.modules[slot.module], slot.attribute)

    def name_of(self, parameter: torch.Tensor, identity: object = None) -> str:
        name = self._by_identity.get(identity or id(parameter))
        if name is None:
            message = (
                f"portable=True stores state by parameter name, and the optimizer has a tensor of shape "
                f"{list(parameter.shape)} that is not a parameter of the model. Drop the option."
            )
            raise fail(Code.UNSUPPORTED_SETUP, message)
        return name


def stepped_in_place(optimizer: Any, parameters: Parameters) -> list[OptimizerShard]:
    """Where the optimizer steps the model's own tensors: one process, DDP, FSDP and tensor parallelism."""
    units: list[Any] = [module for module in parameters.modules if fsdp1.is_unit(type(module))]
    flats = {id(unit._handle.flat_param): unit._handle.flat_param for unit in units if unit._handle}
    originals = {
        id(original): (id(flat), place)
        for flat in flats.values()
        for place, original in enumerate(flat._params or ())
    }

    def parts_of(tensor: torch.Tensor) -> list[Part]:
        if id(tensor) in flats:
            return _parts_of_flat(tensor, parameters)
        name = parameters.name_of(tensor, originals.get(id(tensor)))
        return [Part(name, parameters.held(name), _local)]

    return [
        OptimizerShard(tensor, optimizer, place, parts_of(tensor))
        for place, group in enumerate(optimizer.param_groups)
        for tensor in group["params"]
    ]


def span(start: int, count: int) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda tensor: tensor.view(-1)[start : start + count]


def _local(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor._local_tensor if dtensor.manages(tensor) else tensor
    return local


def _parts_of_flat(flat: Any, parameters: Parameters) -> list[Part]:
    first = getattr(flat, "_local_shard", flat).storage_offset()
    names = [parameters.name_of(flat, (id(flat), place)) for place in range(len(flat._param_infos))]
    held = {name: parameters.held(name) for name in names}
    return [Part(n, h, span(h.local.storage_offset() - first, h.local.numel())) for n, h in held.items()]
