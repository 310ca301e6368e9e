"""The base model inside a PEFT model: its tensors, under the names that they have without PEFT, and its
vocabulary. Everything here is local to one rank, and nothing asks the network.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from hf_safe_save.adapter.peft_root import Slot, is_pefts, unwrap, wrapped_name
from hf_safe_save.base.building import embedding_layers, vocabulary_of
from hf_safe_save.base.finding import BaseName
from hf_safe_save.formats.bounded_json import read_object
from hf_safe_save.storage import names

# The attributes in which PEFT's modules keep what they wrap.
_WRAPPED = frozenset({"base_layer", "base_model", "model", "original_module", "token_adapter"})


class BaseTensor(NamedTuple):
    """A parameter or buffer that belongs to the base model, and not to an adapter."""

    # Its name in the live model, under which it is gathered and saved.
    live: str
    # Its names in the base model. A tied tensor has several.
    names: tuple[str, ...]
    is_embedding: bool
    # Its elements are codes, and not the weights themselves.
    is_quantized: bool
    # Every adapter has its own copy in `modules_to_save`, so this one is never used.
    is_replaced: bool


def base_paths(modules: list[nn.Module]) -> list[str | None]:
    """For each of `modules_of(model)`, its name in the base model; None if PEFT added it.

    A module of PEFT's that wraps one of the base has that one's name.
    """
    paths: list[str | None] = [""]
    from_peft = _peft_classes(modules)
    for module, path in zip(modules, paths, strict=False):
        inner, is_peft = wrapped_name(module), type(module) in from_peft
        for name in (name for name, child in module._modules.items() if child is not None):
            if path is None or name == inner or (is_peft and name in _WRAPPED):
                paths.append(path)
            else:
                paths.append(None if is_peft else f"{path}.{name}".lstrip("."))
    return paths


def name_in_base(path: str | None, attribute: str) -> str:
    """`path` is a module's, from `base_paths`."""
    return f"{path}.{attribute}".lstrip(".")


def base_model_of(model: Any) -> Any:
    """The model that was given to PEFT, or None."""
    while model is not None and is_pefts(type(model := unwrap(model))):
        model = next((child for name, child in model._modules.items() if name in _WRAPPED), None)
    return model


def find_base_tensors(
    modules: list[nn.Module],
    slots: Iterable[Slot],
    kinds: Mapping[str, tuple[tuple[int, ...], torch.dtype]],
    adapter_of: Mapping[str, str],
) -> dict[str, BaseTensor]:
    """All of the base's tensors, each by the first of its names. `kinds` has their shapes and dtypes."""
    paths, from_peft = base_paths(modules), _peft_classes(modules)
    output = embedding_layers(modules[0])[1]
    in_output = set(map(id, output.modules())) if isinstance(output, nn.Module) else set()
    places: dict[str, list[Slot]] = {}
    for slot in slots:
        if paths[slot.module] is not None and type(modules[slot.module]) not in from_peft:
            places.setdefault(slot.source, []).append(slot)
    copies = {(name.partition(".modules_to_save.")[0], adapter) for name, adapter in adapter_of.items()}

    def is_replaced(slot: Slot) -> bool:
        wrapper, found, _ = slot.name.partition(".original_module.")
        return bool(found) and all((wrapper, adapter) in copies for adapter in modules[0].peft_config)  # type: ignore[union-attr]

    tensors = {}
    for live, own in places.items():
        # Files keep a tied tensor under the name of the input embedding.
        own.sort(key=lambda slot: not isinstance(modules[slot.module], nn.Embedding))
        module, dtype = modules[own[0].module], kinds[live][1]
        names = tuple(dict.fromkeys(name_in_base(paths[slot.module], slot.attribute) for slot in own))
        tensors[names[0]] = BaseTensor(
            live,
            names,
            isinstance(module, nn.Embedding) or id(module) in in_output,
            own[0].is_parameter and _is_quantized(module, own[0].attribute, dtype),
            all(map(is_replaced, own)),
        )
    return tensors


def _peft_classes(modules: list[nn.Module]) -> set[type]:
    return set(filter(is_pefts, set(map(type, modules))))


def _is_quantized(module: nn.Module, attribute: str, dtype: torch.dtype) -> bool:
    # For FSDP, bitsandbytes keeps its codes in a float type. torchao's tensors only claim one.
    is_disguised = "quant_state" in vars(module) or type(
        module._parameters.get(attribute)
    ).__module__.startswith(("torchao", "optimum"))
    return not dtype.is_floating_point or dtype.itemsize == 1 or (is_disguised and attribute != "bias")


def base_vocabulary(config: Any, locations: list[BaseName]) -> int | None:
    """The size before any resizing, from the first of `locations` that is a folder or in the Hub's cache.

    PEFT would ask the Hub for it at every save.
    """
    for location in locations:
        if folder := location.find():
            size = read_object(folder / names.MODEL_CONFIG).get("vocab_size")
            # A config file leaves out what is at its class's default. If the class refuses it, it is unknown.
            with contextlib.suppress(Exception):
                return size if isinstance(size, int) else vocabulary_of(type(config).from_pretrained(folder))
    return None
