"""Which tensors belong to which adapter, read from the modules themselves.

This is the witness against PEFT's key filtering, which can return nothing without a word.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from hf_safe_save.live.tree import Slot

# Where PEFT's modules keep the base model.
_BASE = frozenset({"base_layer", "base_model", "model", "original_module", "word_embeddings"})


class Ownership(NamedTuple):
    # By tensor name. Tensors of the base model are not in it.
    adapter_of: dict[str, str]
    # Parameters that an adapter's file is incomplete without, even when they are frozen.
    essential: set[str]


def is_pefts(kind: type) -> bool:
    return any(parent.__module__.startswith("peft.") for parent in kind.__mro__)


def find_owners(model: nn.Module, slots: list[Slot], adapters: list[str]) -> Ownership:
    """`model` is a skeleton. PEFT keeps an adapter's tensors in containers, under the adapter's name."""
    places: dict[str, tuple[str, bool]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if not is_pefts(type(module)):
            continue
        trained_here = vars(module).get(
            "adapter_layer_names", getattr(type(module), "adapter_layer_names", ())
        )
        for name, container in module._modules.items():
            if name not in _BASE and hasattr(type(container), "keys"):
                is_essential = name in trained_here or name == "modules_to_save"
                for adapter in adapters:
                    places[f"{path}.{name}.{adapter}".lstrip(".")] = adapter, is_essential
    owners = Ownership({}, set())
    for slot in slots:
        prefix = slot.name
        while prefix and prefix not in places:
            prefix = prefix.rpartition(".")[0]
        if prefix:
            owners.adapter_of[slot.name], is_essential = places[prefix]
            if is_essential and slot.is_parameter:
                owners.essential.add(slot.name)
    return owners
