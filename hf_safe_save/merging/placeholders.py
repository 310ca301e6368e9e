"""Stand-ins for a base's weights while PEFT builds an adapter, and knowing whether it needed real ones.

A placeholder takes no memory and reads as NaN. Unlike a meta tensor, it lets PEFT keep the values that it
draws from a seed. What PEFT computes from one is replaced from the adapter's file, or makes the merged weight
NaN, or is found by `PlaceholderWatch`. So there is no list of the methods that need the real base.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

FROM_VALUES = "PEFT computes a part of this adapter from the base's values"


def put_placeholders(model: nn.Module) -> None:
    """In place of all its parameters and buffers. Tied tensors stay tied."""
    made: dict[int, Any] = {}
    # It keeps the old tensors alive, and so their ids apart.
    tensors = [*model.parameters(), *model.buffers()]
    for tensor in tensors:
        fill, dtype = (math.nan, torch.float32) if tensor.is_floating_point() else (0, tensor.dtype)
        value = torch.full((), fill, dtype=dtype, device="cpu").expand(tensor.shape)
        made[id(tensor)] = nn.Parameter(value, False) if isinstance(tensor, nn.Parameter) else value
    for module in model.modules():
        for held in (module._parameters, module._buffers):
            held.update({name: made[id(tensor)] for name, tensor in held.items() if id(tensor) in made})


class PlaceholderWatch(TorchFunctionMode):
    """While it is entered, it notes whether any new values are made from the placeholders."""

    def __init__(self, placeholders: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._places = {id(tensor): (tensor, tensor.data_ptr()) for tensor in placeholders}
        self._addresses = {address for _, address in self._places.values()}
        self._were_read = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # A copy is NaN throughout, as those for `modules_to_save` are.
        if not self._were_read and func is not torch.Tensor.clone:
            self._were_read = any(map(self._is_placeholder, _arrays_in([args, kwargs]))) and not all(
                map(self._is_placeholder, _arrays_in(result))
            )
        return result

    def obstacle(self, layers: Iterable[nn.Module], loaded: Collection[int]) -> str | None:
        """Why these layers are not what PEFT builds on the real base. `loaded` has ids of their tensors."""
        if any(tensor.data_ptr() != address for tensor, address in self._places.values()):
            return "building this adapter rewrites the base"
        if self._were_read:
            for kept in _arrays_in([vars(module) for layer in layers for module in layer.modules()]):
                is_known = id(kept) in loaded or id(kept) in self._places
                if not is_known and not torch.as_tensor(kept).isnan().all():
                    return FROM_VALUES
        return None

    def _is_placeholder(self, array: Any) -> bool:
        """Or a view of one."""
        is_dense = isinstance(array, torch.Tensor) and array.layout is torch.strided
        return is_dense and array.data_ptr() in self._addresses


def _arrays_in(value: Any) -> Iterator[Any]:
    if isinstance(value, (torch.Tensor, numpy.ndarray)):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _arrays_in(item)
