"""One process and DDP, and any tensor that is unsharded on every rank, as under ZeRO-2 or `device_map`."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from hf_safe_save.backends.base import Backend, Ranks, Setup
from hf_safe_save.distributed.shards import LocalShard, unsharded


class ReplicatedBackend(Backend):
    """Every rank has all of the model and of the optimizer's state, and the Trainer writes the files."""

    steps_model_parameters = True

    def __init__(self, setup: Setup) -> None:
        super().__init__("ddp" if setup.world_size > 1 else "single", setup)
        self.saves_without_collectives = setup.world_size > 1

    @classmethod
    def detect(cls, model: nn.Module, setup: Setup) -> Backend:
        return cls(setup)

    @staticmethod
    def local_shard(tensor: Any, module: nn.Module, attribute: str, ranks: Ranks) -> LocalShard:
        shard = unsharded(tensor, tensor.requires_grad, ranks.own)
        return shard._replace(local=_offloaded(module, attribute, tensor)) if tensor.is_meta else shard


def _offloaded(module: nn.Module, attribute: str, placeholder: torch.Tensor) -> torch.Tensor:
    """accelerate leaves a placeholder in the module, and keeps the value with the module's hook."""
    hook: Any = vars(module).get("_hf_hook")
    for part in getattr(hook, "hooks", [hook]):
        if getattr(part, "weights_map", None) is not None:
            value: torch.Tensor = part.weights_map[attribute]
            # The hook casts likewise when it brings the value in.
            return value.to(placeholder.dtype)
    return placeholder
