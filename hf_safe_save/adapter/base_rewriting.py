"""LoRA initializations, such as PiSSA, that move part of each base weight into the adapter.

No list of them is kept. A weight was rewritten if adding the initial adapter gives the stored one, and
PEFT's own code is run to see whether loading would do the same again.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import peft
import torch
from torch import nn

from hf_safe_save.adapter.live_base import sample_of
from hf_safe_save.adapter.peft_root import names_of
from hf_safe_save.adapter.rebuilt_model import config_from, undisturbed
from hf_safe_save.adapter.shadow_model import key_prefix
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.formats.fingerprint import Floats, Sample, agree, positions

# The share of the moved part that another device's arithmetic may get wrong.
_SLACK = 0.05


class LoraLayer(NamedTuple):
    # The keys of its factors in the adapter's file.
    a: str
    b: str
    rank: int
    alpha: float
    scaling: float
    is_transposed: bool

    def product(self, factors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """What the layer adds to its base weight, as a matrix."""
        product = self.scaling * factors[self.b].flatten(1).float() @ factors[self.a].flatten(1).float()
        return product.T if self.is_transposed else product

    def sampled_product(self, factors: Mapping[str, torch.Tensor]) -> Floats:
        a, b = factors[self.a].flatten(1), factors[self.b].flatten(1)
        left, right = (a.T, b) if self.is_transposed else (b, a.T)
        rows, columns = map(torch.from_numpy, np.divmod(positions(len(left) * len(right)), len(right)))
        values: Floats = (self.scaling * (left[rows].float() * right[columns].float()).sum(dim=1)).numpy()
        return values


def lora_layers(view: ModelView, adapter: str) -> dict[str, LoraLayer]:
    """By the name in the base of the weight that each adapts."""
    plan, paths = view.plan.adapters[adapter], names_of(view.modules)
    name_of = {tensor.live: name for name, tensor in view.plan.base.items()}
    layers = {}
    for index in view.plan.tuner_layers if plan.config["peft_type"] == "LORA" else ():
        own, path = vars(view.modules[index]), paths[index]
        a, b = (f"{key_prefix(view.model)}{path}.lora_{factor}.weight" for factor in "AB")
        if a in plan.sources and b in plan.sources and (name := name_of.get(f"{path}.base_layer.weight")):
            numbers = (own[field][adapter] for field in ("r", "lora_alpha", "scaling"))
            layers[name] = LoraLayer(a, b, *numbers, bool(own.get("fan_in_fan_out")))  # type: ignore[call-arg]
    return layers


def is_moved(live: Sample, stored: Sample, moved: Floats) -> bool:
    """Whether the live weight is the stored one less `moved`."""
    if len(moved) != len(stored.values):
        return False
    # The stored weight may have been cast before the subtraction.
    slack = _SLACK * math.sqrt(np.square(moved).mean()) + np.abs(stored.values) / 256
    return agree(live.values, stored.values - moved, slack.astype(np.float32))


class Loading(Enum):
    """What building an adapter from its config does to the base."""

    KEEPS = "leaves the weights as they are"
    REPEATS = "rewrites them alike under any seed"
    VARIES = "rewrites them differently each time, or fails"


def effect_of_loading(fields: Mapping[str, Any], layer: LoraLayer) -> Loading:
    """`fields` are the adapter's config, and `layer` is any of its layers."""
    if not isinstance(fields.get("init_lora_weights"), str):
        return Loading.KEEPS
    small = layer._replace(rank=4, is_transposed=False)
    weight = torch.randn(64, 64, device="cpu", generator=torch.Generator().manual_seed(0))
    first, second = (_initialized(fields, small, weight, seed) for seed in (1, 2))
    if first is None or second is None or not torch.equal(first, second):
        return Loading.VARIES
    return Loading.KEEPS if torch.equal(first, weight) else Loading.REPEATS


def loading_gives(fields: Mapping[str, Any], layer: LoraLayer, weight: torch.Tensor, live: Sample) -> bool:
    """Whether building the adapter on the stored `weight` leaves the live one. True if that cannot be run."""
    rewritten = _initialized(fields, layer, weight, 0) if weight.ndim == 2 else None
    if rewritten is None:
        return True
    stored = sample_of(weight)
    return is_moved(live, stored, stored.values - sample_of(rewritten).values)


def _initialized(
    fields: Mapping[str, Any], layer: LoraLayer, weight: torch.Tensor, seed: int
) -> torch.Tensor | None:
    """`weight` after PEFT has built `layer` on it, or None if PEFT refuses."""
    kept = {key: value for key, value in fields.items() if key.endswith(("_config", "_weights", "_rslora"))}
    kept.update(peft_type="LORA", target_modules=["layer"], r=layer.rank, lora_alpha=layer.alpha)
    with undisturbed(seed):
        matrix = weight.T if layer.is_transposed else weight
        linear = nn.Linear(1, 1, bias=False, device="cpu", dtype=torch.float32)
        linear.out_features, linear.in_features = matrix.shape
        linear.weight = nn.Parameter(matrix.to(torch.float32, copy=True).contiguous())
        try:
            peft.inject_adapter_in_model(config_from(kept), nn.ModuleDict({"layer": linear}))
        except Exception:  # CorDA, for one, needs statistics that a new process lacks.
            return None
    rewritten = linear.weight.detach().cpu()
    return rewritten.T if layer.is_transposed else rewritten
