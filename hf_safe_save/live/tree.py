"""Finding the models that carry adapters, and naming their tensors as if nothing wrapped them."""

from __future__ import annotations

from typing import Any, NamedTuple

from peft import PeftModel
from torch import nn

from hf_safe_save.checks.keys import WRAPPERS
from hf_safe_save.live.backends import Holdings

# By class, because a user's own submodule may be called `module`.
_WRAPS_AS_MODULE = frozenset({"DistributedDataParallel", "DataParallel", "DeepSpeedEngine"})


class Host(NamedTuple):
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


def is_host(module: object) -> bool:
    return isinstance(module, PeftModel) or bool(vars(module).get("_hf_peft_config_loaded"))


def find_hosts(model: nn.Module, path: str = "", ancestors: tuple[nn.Module, ...] = ()) -> list[Host]:
    if is_host(model):
        return [Host(model, path, ancestors)]
    inner = wrapped_name(model)
    found: dict[int, Host] = {}
    for name, child in model._modules.items():
        if child is not None and inner in (None, name):
            for host in find_hosts(child, path if inner else _join(path, name), (*ancestors, model)):
                found.setdefault(id(host.model), host)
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
    return [Slot(name, *place, sources[identity]) for name, *place, identity in sorted(found)]  # type: ignore[arg-type,call-arg]


def _loads_worse(name: str) -> tuple[bool, bool, str]:
    """Of a tied tensor's names, prefers one that is in use when PEFT loads the adapter."""
    return not name.startswith("base_model."), ".original_module." in name, name


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
