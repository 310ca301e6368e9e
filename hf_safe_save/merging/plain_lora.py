"""Merges a plain LoRA layer a few rows at a time.

PEFT passes over the whole weight several times, and each pass waits for memory, which takes most of its time.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import peft
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from hf_safe_save.merging.rounding import BLOCK, Block


def is_plain_lora(layer: Any) -> bool:
    """Whether all that it does is add products of two factors to the weight."""
    return (
        type(layer) is peft.tuners.lora.Linear
        and type(layer.base_layer) in (nn.Linear, Conv1D)
        and not (any(layer.use_dora.values()) or getattr(layer, "lora_variant", None))
        and all(
            type(factor) is nn.Linear and factor.bias is None
            for factor in (*layer.lora_A.values(), *layer.lora_B.values())
        )
    )


def merged_rows(layer: Any, weight: torch.Tensor) -> Iterator[Block]:
    """`weight` is the one that `layer` adapts, in any type."""
    products = []
    for name in (name for name in layer.active_adapters if name in layer.lora_A):
        a, b = layer.lora_A[name].weight.detach().float(), layer.lora_B[name].weight.detach().float()
        products.append((*((a.T, b.T) if layer.fan_in_fan_out else (b, a)), layer.scaling[name]))
    count = max(1, BLOCK // weight.shape[1])
    merged = torch.empty(count, weight.shape[1], dtype=torch.float32, device="cpu")
    for start in range(0, len(weight), count):
        rows = weight[start : start + count]
        if len(rows) < count:
            merged = merged[: len(rows)]
        merged.copy_(rows)
        for left, right, scaling in products:
            merged.addmm_(left[start : start + count], right, alpha=scaling)
        yield Block(rows.reshape(-1), merged.view(-1))
