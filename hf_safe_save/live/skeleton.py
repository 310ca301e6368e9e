"""A copy of a model's structure with no wrappers, no hooks and no weights but those given.

PEFT's own code then runs on it as on a model in one process: it sees no wrapper's prefix, starts no
collective, and cannot change the live model or its config.
"""

from __future__ import annotations

import copy
import functools
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from hf_safe_save.live.backends.dtensor import is_fsdp2_unit
from hf_safe_save.live.tree import Slot, unwrap

# Set on the instance by accelerate and torch.compile, and bound to the live module.
_BOUND = ("forward", "_old_forward", "_original_forward", "_hf_hook", "_compiled_call_impl")
_HOOKS = tuple(
    name for name, value in vars(nn.Module()).items() if "hooks" in name and isinstance(value, dict)
)


class Skeleton(NamedTuple):
    model: Any
    state: dict[str, torch.Tensor]


def placeholder(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Takes no memory and, unlike a meta tensor, allows every operation."""
    return torch.zeros((), dtype=dtype, device="cpu").expand(shape)


def build(modules: list[nn.Module], slots: list[Slot], values: Mapping[str, torch.Tensor]) -> Skeleton:
    """`values` has a tensor for the source of every slot."""
    copies: dict[int, Any] = {}
    root = _copy(modules[0], copies)
    tensors: dict[str, torch.Tensor] = {}
    for slot in slots:
        if slot.source not in tensors:
            value = values[slot.source]
            tensors[slot.source] = nn.Parameter(value, requires_grad=False) if slot.is_parameter else value
        owner = copies[id(unwrap(modules[slot.module]))]
        (owner._parameters if slot.is_parameter else owner._buffers)[slot.attribute] = tensors[slot.source]
        # FSDP1 leaves its views as plain attributes.
        vars(owner).pop(slot.attribute, None)
    return Skeleton(root, {slot.name: tensors[slot.source] for slot in slots})


def _copy(module: nn.Module, copies: dict[int, Any]) -> Any:
    module = unwrap(module)
    if id(module) in copies:
        return copies[id(module)]
    kind: Any = next(
        parent
        for parent in type(module).__mro__
        if issubclass(parent, nn.Module) and not is_fsdp2_unit(parent)
    )
    twin = copies[id(module)] = object.__new__(_without_finalizer(kind) if hasattr(kind, "__del__") else kind)
    fields = vars(twin)
    fields.update(vars(module))
    for name in _BOUND:
        fields.pop(name, None)
    for name in _HOOKS:
        fields[name] = OrderedDict()
    for name in ("peft_config", "_peft_config"):
        if isinstance(configs := fields.get(name), dict):
            fields[name] = copies.setdefault(id(configs), {key: copy.copy(c) for key, c in configs.items()})
    # Adaption prompts move inactive adapters in and out of this.
    if "_cached_adapters" in fields:
        fields["_cached_adapters"] = dict(fields["_cached_adapters"])
    fields["training"] = False
    fields["_parameters"] = {name: None for name, value in module._parameters.items() if value is None}
    fields["_buffers"] = dict(module._buffers)
    fields["_modules"] = {
        name: None if child is None else _copy(child, copies) for name, child in module._modules.items()
    }
    return twin


@functools.cache
def _without_finalizer(kind: Any) -> Any:
    """A copy shares its hook handles with the live module, and must not remove them when it goes."""
    return type(kind)(kind.__name__, (kind,), {"__del__": lambda self: None, "__module__": kind.__module__})
