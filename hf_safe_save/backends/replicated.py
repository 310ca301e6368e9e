"""Tensors that are whole on every rank: one process, DDP, ZeRO-1 and -2, and `device_map`."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from hf_safe_save.distributed.shards import LocalShard, whole


def hold(tensor: torch.Tensor, module: nn.Module, attribute: str, rank: int) -> LocalShard:
    held = whole(tensor, tensor.requires_grad, rank)
    return held._replace(local=_offloaded(module, attribute, tensor)) if tensor.is_meta else held


def _offloaded(module: nn.Module, attribute: str, placeholder: torch.Tensor) -> torch.Tensor:
    """accelerate leaves a placeholder in the module, and keeps the value with the module's hook."""
    hook: Any = vars(module).get("_hf_hook")
    for part in getattr(hook, "hooks", [hook]):
        if getattr(part, "weights_map", None) is not None:
            value: torch.Tensor = part.weights_map[attribute]
            # The hook casts likewise when it brings the value in.
            return value.to(placeholder.dtype)
    return placeholder
