"""LoRA on stacked experts, from a release of PEFT that had the two factors the other way round."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any

import torch

from hf_safe_save.checks import experts
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.loading.adapters import Adapter


def turn_factors(
    model: Any, name: str, adapter: Adapter, state: MutableMapping[str, torch.Tensor], prefix: str = ""
) -> None:
    """Puts the factors in `state`, which is about to be loaded, the way round that this PEFT reads them.

    `prefix` is what the keys of `state` have before the names in `model`.
    """
    if not adapter.fields.get("target_parameters"):
        return
    stacks, by_shape = [], set()
    for path, layer in model.named_modules(prefix=prefix.removesuffix(".")):
        keys = [f"{path}.lora_{factor}.{name}.weight" for factor in "AB"]
        if hasattr(layer, "parameter_name") and layer.get_param().ndim == 3 and all(k in state for k in keys):
            saved = [state[key].shape for key in keys]
            own = [layer.lora_A[name].weight.shape, layer.lora_B[name].weight.shape]
            is_same, is_turned = saved == own, [shape[::-1] for shape in saved[::-1]] == own
            stacks += [(layer, keys)] if is_turned else []
            by_shape |= {is_turned} if is_same != is_turned else set()
    for layer, keys in stacks:
        # Only an oblong stack shows which way it is. The adapter's square ones are then the same way.
        is_turned = next(iter(by_shape)) if len(by_shape) == 1 else _is_turned(layer, adapter)
        if is_turned:
            a, b = (state[key] for key in keys)
            count = layer.num_experts
            state[keys[0]] = b.reshape(len(b), -1, count).permute(2, 1, 0).reshape(-1, len(b))
            state[keys[1]] = a.reshape(count, -1, a.shape[1]).permute(2, 1, 0).reshape(a.shape[1], -1)


def _is_turned(layer: Any, adapter: Adapter) -> bool:
    is_transposed = bool(getattr(layer.get_base_layer(), "is_transposed", False))
    saved = experts.a_spans_last_axis(adapter.subject.config, is_transposed)
    if saved is None:
        message = (
            "Releases of PEFT differ in which way round they store LoRA's factors on stacked experts. These "
            f"experts are square, and peft_version {adapter.fields.get('peft_version')!r:.40} does not tell. "
            "Set it to the release whose layout training had: 0.18.1, 0.19.0 or 0.19.1."
        )
        raise fail(Code.OLD_LAYOUT, message, file=adapter.folder)
    return saved != getattr(layer, "_did_swap_in_out_features", False)
