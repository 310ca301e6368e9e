"""Initializations that rewrite the base, as PiSSA does: what they did, and whether loading does it again.

No list of them is kept. A weight was rewritten if adding the initial adapter gives the stored one, and PEFT's
own code is run on stored weights to see whether loading gives the live ones. Only the leader calls this.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from hf_safe_save.adapter.base_comparison import Comparison, kind_of
from hf_safe_save.adapter.live_base import sample_of
from hf_safe_save.adapter.peft_root import names_of
from hf_safe_save.adapter.shadow_model import key_prefix
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.base import building
from hf_safe_save.base.keys import read_stored
from hf_safe_save.formats.fingerprint import Floats, Sample, agree, in_fixed_shuffle, positions, rounding_of

# The share of what was moved out of a weight that another device's decomposition may get wrong.
_ANY_DEVICE = 0.05
# The same where failing costs only a larger file, and for a product in TF32.
_CLOSELY = 4e-3
# Layers are decomposed again until this many multiplications are spent, a few seconds on a CPU.
_BUDGET = 2e10


class LoraLayer(NamedTuple):
    """One layer of a live LoRA."""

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
        """The sample of `product`, without computing the rest."""
        a, b = factors[self.a].flatten(1), factors[self.b].flatten(1)
        left, right = (a.T, b) if self.is_transposed else (b, a.T)
        rows, columns = map(torch.from_numpy, np.divmod(positions(len(left) * len(right)), len(right)))
        values: Floats = (self.scaling * (left[rows].float() * right[columns].float()).sum(dim=1)).numpy()
        return values


def lora_layers(view: ModelView, adapter: str) -> dict[str, LoraLayer]:
    """The adapter's layers if it is a LoRA, by the name in the base of the weight that each adapts."""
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


@dataclass
class Rewriting:
    """What an initialization such as PiSSA did to the base: it moved part of each weight into the adapter."""

    adapter: str
    layers: dict[str, LoraLayer]
    # The weights that may differ from the stored ones because of it, and those that it explains.
    affected: set[str]
    explained: list[str]
    # Those of the latter that a resumed script rewrote otherwise than the interrupted run did.
    outdated: list[str] = field(default_factory=list)
    # The `init_lora_weights`, if loading the adapter rewrites the base again in the same way.
    repeated_init: str | None = None
    has_trained: bool = False


class AdapterAge(Enum):
    """What is known about the live adapter when its base is checked."""

    NEW = "training is about to begin for the first time"
    RESUMED = "a checkpoint was loaded into it"
    UNKNOWN = "it may have trained already"


def find_rewriting(
    comparison: Comparison,
    adapter: str,
    age: AdapterAge,
    initial: Mapping[str, torch.Tensor],
    live_factor: Callable[[str], torch.Tensor],
) -> Rewriting | None:
    """What the adapter's initialization did to the base, if anything.

    `initial` has the adapter's first factors if they are known, and `live_factor` gives the present ones.
    Both go by their keys in the adapter's file.
    """
    fields = comparison.view.plan.adapters[adapter].config
    loading = _effect_of_loading(fields)
    if loading is _Loading.KEEPS and not comparison.differing:
        return None
    layers = {
        n: layer for n, layer in lora_layers(comparison.view, adapter).items() if comparison.is_frozen(n)
    }
    if not layers or (loading is _Loading.KEEPS and not layers.keys() & comparison.differing):
        return None
    factors = initial or {key: live_factor(key) for layer in layers.values() for key in (layer.a, layer.b)}
    compared = {name for name in layers if name in comparison.stored and name in comparison.live}
    moved = {n for n in compared if layers[n].a in factors and _adds_up(comparison, n, layers[n], factors)}
    affected = set() if loading is _Loading.KEEPS else set(layers)

    # A resumed run stays as converted as its checkpoint. Otherwise the config may have been another just for
    # an earlier save, as ms-swift's is for that of the initial adapter.
    if loading is _Loading.REPEATS and not (initial and age is AdapterAge.RESUMED):
        # While the factors still add up, a near miss can be converted, so it need not be put up with.
        is_new = bool(moved) and moved == compared and age is not AdapterAge.RESUMED
        tried = _within_budget(comparison, compared & comparison.in_files.keys())
        slack = _CLOSELY if is_new else _ANY_DEVICE
        if all(_loading_gives(comparison, name, fields, layers[name], slack) for name in tried):
            init, has_trained = str(fields["init_lora_weights"]), moved != compared
            return Rewriting(adapter, layers, affected, list(layers), [], init, has_trained)

    known = {name for name, layer in layers.items() if layer.a in initial}
    # A resumed script has run the initialization anew, perhaps with other random numbers.
    outdated = (known - moved) & comparison.in_files.keys() if age is AdapterAge.RESUMED else set()
    # A small change passes for a move of nothing, and a plain LoRA starts at nothing.
    is_shown = any(factors[layers[name].b].any() for name in moved & comparison.differing)
    if loading is _Loading.KEEPS and not is_shown and not outdated:
        return None
    # Where nothing can be compared, a new adapter is trusted to add up, as each is made to.
    if known or moved or (age is AdapterAge.NEW and not compared):
        moved |= (known or layers.keys()) - compared
    # Two factors of twice the rank cannot stand in for these.
    is_convertible = not (fields.get("target_parameters") or fields.get("alora_invocation_tokens"))
    explained = sorted(moved | outdated) if is_convertible else []
    return Rewriting(adapter, layers, affected, explained, sorted(outdated))


def rewrites_when_loaded(fields: Mapping[str, Any]) -> bool:
    """Whether building an adapter with this config changes the base's weights, or fails in the attempt."""
    return _effect_of_loading(fields) is not _Loading.KEEPS


def is_loaded_at_random(fields: Mapping[str, Any]) -> bool:
    """Whether loading a LoRA with this config rewrites the base differently each time, or fails to."""
    return _effect_of_loading(fields) is _Loading.VARIES


def _adds_up(
    comparison: Comparison, name: str, layer: LoraLayer, factors: Mapping[str, torch.Tensor]
) -> bool:
    """Whether the live weight and these factors make up the stored weight. Slightly trained ones must not."""
    is_exact = comparison.view.shard(comparison.view.plan.base[name].live).local.is_cpu
    slack = max(2 * rounding_of(sample_of(factors[layer.a]).values), 1e-4 if is_exact else _CLOSELY)
    return _is_moved(comparison.live[name], comparison.stored[name], layer.sampled_product(factors), slack)


def _is_moved(live: Sample, stored: Sample, moved: Floats, share: float) -> bool:
    """Whether the live weight is the stored one less `moved`, of which `share` may be wrong."""
    if len(moved) != len(stored.values):
        return False
    # The stored weight may have been cast before the subtraction.
    step = rounding_of(live.values)
    slack = share * (math.sqrt(np.square(moved).mean()) + np.abs(moved)) + np.abs(stored.values) * step / 2
    return agree(live.values, stored.values - moved, slack.astype(np.float32), step)


def _within_budget(comparison: Comparison, names: Iterable[str]) -> list[str]:
    """Some of these weights, and at least one. One of each kind comes first, the smallest before others."""
    shapes = {name: comparison.in_files[name].shape for name in in_fixed_shuffle(names)}
    costs = {name: math.prod(shape) * min(shape) for name, shape in shapes.items()}
    firsts = sorted({kind_of(name): name for name in costs}.values(), key=costs.__getitem__)
    ordered = [*firsts, *(name for name in costs if name not in firsts)]
    return ordered[: max(1, int(np.searchsorted(np.cumsum([costs[name] for name in ordered]), _BUDGET)))]


class _Loading(Enum):
    """What building an adapter from its config does to the base."""

    KEEPS = "leaves the weights as they are"
    REPEATS = "rewrites them alike under any seed"
    VARIES = "rewrites them differently each time, or fails"


def _effect_of_loading(fields: Mapping[str, Any]) -> _Loading:
    """`fields` are the adapter's config. It is tried on a small layer."""
    is_named = isinstance(fields.get("init_lora_weights"), str)
    # A variant of LoRA, such as KaSA, is turned on by a config of its own.
    has_variant = any(value for key, value in fields.items() if key.endswith("_config"))
    if fields.get("peft_type") != "LORA" or not (is_named or has_variant):
        return _Loading.KEEPS
    small = LoraLayer("", "", rank=4, alpha=4, scaling=1, is_transposed=False)
    weight = torch.randn(64, 64, device="cpu", generator=torch.Generator().manual_seed(0))
    first, second = (_initialized(fields, small, weight, seed) for seed in (1, 2))
    if first is None or second is None:
        # A variant may need more than one layer has to give.
        return _Loading.VARIES if is_named else _Loading.KEEPS
    if not torch.equal(first, second):
        return _Loading.VARIES
    return _Loading.KEEPS if torch.equal(first, weight) else _Loading.REPEATS


def _loading_gives(
    comparison: Comparison, name: str, fields: Mapping[str, Any], layer: LoraLayer, slack: float
) -> bool:
    """Whether building the adapter on the stored weight leaves the live one. True if that cannot be run."""
    plan = comparison.view.plan
    weight = read_stored(comparison.in_files[name])
    # The script may have cast it before or after the initialization.
    for dtype in dict.fromkeys(
        [comparison.rounded_to() or plan.kinds[plan.base[name].live][1], weight.dtype]
    ):
        rewritten = _initialized(fields, layer, weight.to(dtype), 0) if weight.ndim == 2 else None
        if rewritten is None:
            return True
        stored = sample_of(weight.to(dtype))
        if _is_moved(comparison.live[name], stored, stored.values - sample_of(rewritten).values, slack):
            return True
    return False


def _initialized(
    fields: Mapping[str, Any], layer: LoraLayer, weight: torch.Tensor, seed: int
) -> torch.Tensor | None:
    """`weight` after PEFT has built `layer` on it, or None if PEFT refuses."""
    kept = {key: value for key, value in fields.items() if key.endswith(("_config", "_weights", "_rslora"))}
    kept.update(peft_type="LORA", target_modules=["layer"], r=layer.rank, lora_alpha=layer.alpha)
    with building.undisturbed(seed):
        matrix = weight.T if layer.is_transposed else weight
        linear = nn.Linear(1, 1, bias=False, device="cpu", dtype=torch.float32)
        linear.out_features, linear.in_features = matrix.shape
        linear.weight = nn.Parameter(matrix.to(torch.float32, copy=True).contiguous())
        try:
            building.put_adapter(nn.ModuleDict({"layer": linear}), kept)
        except Exception:  # CorDA, for one, needs statistics that a new process lacks.
            return None
    rewritten = linear.weight.detach().cpu()
    return rewritten.T if layer.is_transposed else rewritten
