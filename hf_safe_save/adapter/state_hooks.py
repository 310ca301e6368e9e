"""The hooks by which a model's `state_dict` gives other names or tensors than its modules hold.

Stock PEFT saves what they give. They are run here on the shadow model, where no tensor is sharded.
"""

from __future__ import annotations

import contextlib
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from hf_safe_save.adapter.shadow_model import ShadowModel

_TABLES = ("_state_dict_pre_hooks", "_state_dict_hooks")
# Their hooks gather shards and take wrappers out of names, which a save has done by other means.
_BACKENDS = ("torch", "deepspeed", "accelerate")


def has_state_hooks(modules: Iterable[nn.Module]) -> bool:
    return any(_own(module._state_dict_hooks) for module in modules if module._state_dict_hooks)


@contextlib.contextmanager
def with_hooks(shadow: ShadowModel, modules: list[nn.Module]) -> Iterator[dict[str, torch.Tensor]]:
    """Lends the shadow model the hooks of the live `modules`, and gives its state dict with them.

    A tensor that the hooks only rename is the very object that the shadow model has.
    """
    copies = shadow.copies

    def on_copy(hook: Any) -> Any:
        is_method = isinstance(hook, types.MethodType) and id(hook.__self__) in copies
        return types.MethodType(hook.__func__, copies[id(hook.__self__)]) if is_method else hook

    pairs = [(module, copies[id(module)]) for module in modules if id(module) in copies]
    for module, copied in pairs:
        # A hook may follow a module's reference to one that is not its child.
        others = {n: copies.get(id(v), v) for n, v in vars(copied).items() if isinstance(v, nn.Module)}
        vars(copied).update(others)
        for table in _TABLES:
            vars(copied)[table] = OrderedDict(enumerate(map(on_copy, _own(vars(module)[table]))))
    try:
        with torch.no_grad():
            state = _state_of(shadow, shadow.model, "", OrderedDict())
            yield {name: tensor for name, tensor in state.items() if isinstance(tensor, torch.Tensor)}
    finally:
        for _, copied in pairs:
            vars(copied).update({table: OrderedDict() for table in _TABLES})


def _state_of(shadow: ShadowModel, module: Any, prefix: str, state: Any) -> Any:
    """As torch's `state_dict`, which a module may have replaced with code that gathers or reads the disk."""
    for hook in module._state_dict_pre_hooks.values():
        hook(module, prefix, False)
    own = (prefix + name for name in (*module._parameters, *module._buffers))
    state.update({name: shadow.state[name] for name in own if name in shadow.state})
    for name, child in module._modules.items():
        if child is not None:
            # As in torch, a new dict counts only from the outermost module's hooks.
            _state_of(shadow, child, f"{prefix}{name}.", state)
    for hook in module._state_dict_hooks.values():
        result = hook(module, state, prefix, {"version": module._version})
        state = state if result is None else result
    return state


def _own(hooks: dict[int, Any]) -> list[Callable[..., Any]]:
    def package(hook: Any) -> str:
        return str(getattr(getattr(hook, "func", hook), "__module__", "")).partition(".")[0]

    return [hook for hook in hooks.values() if package(hook) not in _BACKENDS]
