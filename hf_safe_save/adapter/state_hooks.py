"""The hooks by which a model's `state_dict` gives other names or tensors than its modules hold.

Stock PEFT saves what they give. They are run here on the shadow model, where no tensor is sharded.
"""

from __future__ import annotations

import types
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from hf_safe_save.adapter.peft_root import unwrap
from hf_safe_save.adapter.shadow_model import ShadowModel

# Their hooks gather shards and take wrappers out of names, which a save has done by other means.
_BACKENDS = ("torch", "deepspeed", "accelerate")


def has_state_hooks(modules: Iterable[nn.Module]) -> bool:
    return any(_own(module._state_dict_hooks) for module in modules if module._state_dict_hooks)


def hooked_state(shadow: ShadowModel, live: nn.Module) -> dict[str, torch.Tensor]:
    """What `live.state_dict()` would give with the shadow model's tensors.

    A tensor that the hooks only rename is the very object that the shadow model has.
    """
    copies = shadow.copies
    for copied in (copied for copied in copies.values() if isinstance(copied, nn.Module)):
        # A hook may follow a module's reference to one that is not its child.
        others = {n: copies.get(id(v), v) for n, v in vars(copied).items() if isinstance(v, nn.Module)}
        vars(copied).update(others)

    def on_copy(hook: Callable[..., Any]) -> Callable[..., Any]:
        is_method = isinstance(hook, types.MethodType) and id(hook.__self__) in copies
        return types.MethodType(hook.__func__, copies[id(hook.__self__)]) if is_method else hook  # type: ignore[attr-defined]

    def visit(module: nn.Module, prefix: str, state: Any) -> Any:
        copied = copies[id(module)]
        for hook in _own(module._state_dict_pre_hooks):
            on_copy(hook)(copied, prefix, False)
        own = (prefix + name for name in (*copied._parameters, *copied._buffers))
        state.update({name: shadow.state[name] for name in own if name in shadow.state})
        for name, child in module._modules.items():
            if child is not None:
                # As in torch, a new dict counts only from the outermost module's hooks.
                visit(unwrap(child), f"{prefix}{name}.", state)
        for hook in _own(module._state_dict_hooks):
            result = on_copy(hook)(copied, state, prefix, {"version": module._version})
            state = state if result is None else result
        return state

    with torch.no_grad():
        state = visit(unwrap(live), "", OrderedDict())
    return {name: tensor for name, tensor in state.items() if isinstance(tensor, torch.Tensor)}


def _own(hooks: dict[int, Any]) -> list[Callable[..., Any]]:
    def package(hook: Any) -> str:
        return str(getattr(getattr(hook, "func", hook), "__module__", "")).partition(".")[0]

    return [hook for hook in hooks.values() if package(hook) not in _BACKENDS]
