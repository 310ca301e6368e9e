"""All of a model's parameters and buffers by name, and what this rank holds of each. Needs no collective."""

from __future__ import annotations

import torch
from torch import nn

from hf_safe_save.adapter.peft_root import modules_of, slots_of
from hf_safe_save.backends import Holdings
from hf_safe_save.distributed.shards import LocalShard
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code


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

    def local_shard(self, name: str) -> LocalShard:
        """What this rank holds of a parameter or buffer."""
        slot = self.slots[name]
        return self._holdings.hold(self.modules[slot.module], slot.attribute)

    def name_of(self, parameter: torch.Tensor, identity: object = None) -> str:
        """Raises if it is not the model's. `identity` is that of a `UnitParameter`."""
        name = self._by_identity.get(identity or id(parameter))
        if name is None:
            message = (
                f"portable=True stores state by parameter name, and the optimizer has a tensor of shape "
                f"{list(parameter.shape)} that is not a parameter of the model. Drop the option."
            )
            raise fail(Code.UNSUPPORTED_SETUP, message)
        return name
