"""Finds the models that carry adapters, their tensors' names without wrappers, and each tensor's adapter.

Ownership is read from the modules themselves. It is the witness against PEFT's filtering of keys, which can
return nothing without a word.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from peft import PeftModel
from torch import nn

from hf_safe_save.backends import Holdings, is_unit
from hf_safe_save.checks.keys import WRAPPERS

# By class, because a user's own submodule may be called `module`.
_WRAPS_AS_MODULE = frozenset({"DistributedDataParallel", "DataParallel", "DeepSpeedEngine"})
# Where PEFT's modules keep the base model.
_BASE = frozenset({"base_layer", "base_model", "model", "original_module", "word_embeddings"})


class PeftRoot(NamedTuple):
    """A PeftModel, or a transformers model with adapters of its own, inside whatever was given."""

    model: Any
    # Empty when only backends' wrappers lie around it.
    path: str
    ancestors: tuple[nn.Module, ...]


class Slot(NamedTuple):
    """Where a tensor lives. Holds no reference, so that a plan keeps no model alive."""

    name: str
    module: int
    attribute: str
    is_parameter: bool
    # The name under which this tensor is gathered. Tied tensors share it.
    source: str


def wrapped_name(module: nn.Module) -> str | None:
    """If `module` is a backend's wrapper, the name of the module inside."""
    for name in WRAPPERS:
        if name in module._modules:
            return name
    is_wrapper = any(kind.__name__ in _WRAPS_AS_MODULE for kind in type(module).__mro__)
    return "module" if is_wrapper and "module" in module._modules else None


def unwrap(module: Any) -> Any:
    while name := wrapped_name(module):
        module = module._modules[name]
    return module


def plain_class(module: nn.Module) -> Any:
    """The module's class without what FSDP2 has mixed into it."""
    return next(kind for kind in type(module).__mro__ if issubclass(kind, nn.Module) and not is_unit(kind))


def is_peft_root(module: object) -> bool:
    return isinstance(module, PeftModel) or bool(vars(module).get("_hf_peft_config_loaded"))


def find_roots(model: nn.Module, path: str = "", ancestors: tuple[nn.Module, ...] = ()) -> list[PeftRoot]:
    if is_peft_root(model):
        return [PeftRoot(model, path, ancestors)]
    inner = wrapped_name(model)
    found: dict[int, PeftRoot] = {}
    for name, child in model._modules.items():
        if child is not None and inner in (None, name):
            for root in find_roots(child, path if inner else _join(path, name), (*ancestors, model)):
                found.setdefault(id(root.model), root)
    return list(found.values())


def modules_of(model: nn.Module) -> list[nn.Module]:
    """Every module, shared ones each time they occur. This runs at every save, so it makes no names."""
    found = [model]
    for module in found:
        for child in module._modules.values():
            if child is not None:
                found.append(child)
    return found


def names_of(modules: list[nn.Module]) -> list[str]:
    """The name of each of `modules_of(model)`."""
    names = [""]
    for module, name in zip(modules, names, strict=False):
        inner = wrapped_name(module)
        names += [
            name if n == inner else _join(name, n)
            for n, child in module._modules.items()
            if child is not None
        ]
    return names


def slots_of(modules: list[nn.Module], holdings: Holdings) -> list[Slot]:
    """Everything that an unwrapped, unsharded model would have in its state dict."""
    found: list[tuple[str, int, str, bool, object]] = []
    for index, (module, prefix) in enumerate(zip(modules, names_of(modules), strict=True)):
        for attribute, identity in holdings.parameters(module).items():
            found.append((_join(prefix, attribute), index, attribute, True, identity))
        for attribute, buffer in module._buffers.items():
            if buffer is not None and attribute not in module._non_persistent_buffers_set:
                found.append((_join(prefix, attribute), index, attribute, False, id(buffer)))
    sources: dict[object, str] = {}
    for name, *_, identity in sorted(found, key=lambda entry: _loads_worse(entry[0])):
        sources.setdefault(identity, name)
    return [Slot(*entry[:4], sources[entry[4]]) for entry in sorted(found)]


def _loads_worse(name: str) -> tuple[bool, bool, str]:
    """Of a tied tensor's names, prefers one that is in use when PEFT loads the adapter."""
    return not name.startswith("base_model."), ".original_module." in name, name


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class Ownership(NamedTuple):
    # By tensor name. Tensors of the base model are not in it.
    adapter_of: dict[str, str]
    # Parameters that an adapter's file is incomplete without, even when they are frozen.
    essential: set[str]


def is_pefts(kind: type) -> bool:
    return any(parent.__module__.startswith("peft.") for parent in kind.__mro__)


def find_owners(model: nn.Module, slots: list[Slot], adapters: list[str]) -> Ownership:
    """`model` is a shadow model. PEFT keeps an adapter's tensors in containers, under its name."""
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
