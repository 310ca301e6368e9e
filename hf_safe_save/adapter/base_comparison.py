"""How the live base model differs from the stored one, and which differences a LoRA initialization explains.

This only finds the differences. `base_check` decides what to do about them.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peft
import torch
from torch import nn

from hf_safe_save.adapter.base_model import base_model_of
from hf_safe_save.adapter.live_base import differs_beyond_casts, sample_of
from hf_safe_save.adapter.peft_root import names_of
from hf_safe_save.adapter.shadow_model import key_prefix
from hf_safe_save.adapter.stored_base import (
    RebuiltModel,
    StoredWeights,
    config_from,
    find_base_files,
    read_stored,
    rebuild,
    undisturbed,
)
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.distributed import host_memory
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.formats.fingerprint import FLOATS, Floats, Sample, agree, positions, stored_sample
from hf_safe_save.formats.tensors import StoredTensor

_BLOCK_ELEMENTS = 1 << 22
# The share of a rewritten weight's moved part that another device's arithmetic may get wrong.
_SLACK = 0.05
# The fields of a model's config that change what it computes and none of its tensors.
_ARITHMETIC = re.compile(
    r"(?!.*(dropout|loss|checkpoint|init))"
    r"(.*(rope|rotary|_eps|softcap|scal(e|ing|ar)|multiplier|sliding_window|per_tok|activation).*"
    r"|hidden_act)"
)


class Comparison:
    """Sorts the live base's tensors by what loading gives in their place. Only the leader makes one.

    Tensors go by their names in the base. `samples` has those of the live tensors that could be read.
    """

    def __init__(self, view: ModelView, adapter: str, samples: dict[str, Sample]) -> None:
        self.view, self._tensors, self.live = view, view.plan.base, samples
        base, files = base_model_of(view.model), find_base_files(view, adapter)
        self.base_name = files.name if files else None
        self.rebuilt = rebuild(view, adapter, files)
        has_quantizer = getattr(getattr(base, "config", None), "quantization_config", None) is not None
        self._is_quantized = has_quantizer or any(tensor.is_quantized for tensor in self._tensors.values())
        self.live_settings = dict(settings_in(base.config.to_dict())) if self.rebuilt else {}
        # What loading gives, where that is known, and the tensors that it takes from the file as they are.
        self.stored: dict[str, Sample] = {}
        self.in_files: dict[str, StoredTensor] = {}
        # Tensors that loading draws at random, or gives other values.
        self.drawn: set[str] = set()
        self.differing: set[str] = set()
        # Tensors that only one of the two models has, or that have other shapes; and fields of the config.
        self.misfits: set[str] = set()
        self.other_settings: list[str] = []
        # Tensors that are their own here, and that loading ties to another.
        self._untied: set[str] = set()
        # Why nothing was compared, if that is so.
        self.obstacle: str | None = None
        if files is None:
            self.obstacle = "its weights are neither in a folder nor in the Hub's cache"
        elif self.rebuilt is None:
            self.obstacle = "it cannot be built from its config"
        else:
            try:
                self._compare(StoredWeights(files.tensors, base, self.rebuilt.fresh), self.rebuilt, base)
            except Exception as error:  # It runs transformers' own renaming. No run must end over this.
                self.obstacle = f"its files cannot be read as transformers reads them ({error!r:.200})"
        if len(self.drawn) > len(self._tensors) / 2:
            self.obstacle = "most of its tensors have other names in its files"
        if self.obstacle:
            self.drawn, self.differing, self.misfits, self.stored, self.in_files = set(), set(), set(), {}, {}

    def embeddings(self) -> dict[str, list[Any]]:
        """Where the stored embeddings lie whose samples agree, as JSON for `is_embedding_edited`."""
        return {
            name: [str(stored.path), stored.start, stored.dtype, stored.strides]
            for name, stored in self.in_files.items()
            if self._tensors[name].is_embedding and not self._tensors[name].is_quantized
            if self.is_frozen(name) and name not in self.differing
        }

    def finish(self, edited: Iterable[str]) -> None:
        """`edited` are those of `embeddings` in which some rank found another value."""
        self.differing.update(edited)
        if self.view.merged_adapters():
            # This has a warning of its own, and is undone before training goes on.
            self.differing.clear()
        # In the adapter's file, such a tensor would overwrite the one that loading ties it to.
        self.misfits |= {n for n in self._untied if n in self.differing or not self.is_frozen(n)}

    def dtype(self) -> str | None:
        """The type of most of the base's weights, or "quantized"."""
        sizes: Counter[torch.dtype] = Counter()
        for tensor in self._tensors.values():
            shape, dtype = self.view.plan.kinds[tensor.live]
            sizes[dtype] += math.prod(shape)
        if self._is_quantized:
            return "quantized"
        return host_memory.dtype_name(sizes.most_common()[0][0]) if sizes else None

    def is_frozen(self, name: str) -> bool:
        """Whether the tensor is in use and has never been trained."""
        tensor = self._tensors[name]
        return not tensor.is_replaced and tensor.live not in self.view.history.trained

    def _compare(self, weights: StoredWeights, rebuilt: RebuiltModel, base: Any) -> None:
        plan, absent = self.view.plan, []
        for name, tensor in self._tensors.items():
            origins = [origin for alias in tensor.names for origin in rebuilt.origins.get(alias, ())]
            # Loading does not tie what the file has twice.
            origins.sort(key=lambda origin: origin not in tensor.names)
            found = next((origin for origin in origins if origin in weights), None)
            shape, is_parameter = plan.kinds[tensor.live][0], plan.slots[tensor.live].is_parameter
            sample = weights.sample(found) if found else None
            if sample is not None and (sample.shape == shape or tensor.is_quantized):
                self.stored[name] = sample
                self.in_files.update({name: weights.plain[found]} if found in weights.plain else {})
            if tensor.is_replaced or tensor.is_quantized:
                continue
            if found not in (None, *tensor.names) and origins[0] in tensor.names:
                self._untied.add(name)
            is_vocabulary = tensor.is_embedding and shape[:1] == (plan.embedding_rows,)
            if not origins or (rebuilt.fresh[origins[0]].shape != shape and not is_vocabulary):
                self.misfits.update([name] if is_parameter else [])
            elif not self.is_frozen(name):
                continue
            elif found is None:
                absent += [name] if is_parameter else []
            elif sample and sample.shape != shape:
                self.drawn.add(name)
            elif sample and name in self.live and not agree(self.live[name].values, sample.values):
                self.differing.add(name)
        self.drawn.update(name for name in absent if self._is_drawn(name, weights, base))
        self.misfits.update(self._lacking(rebuilt, base))
        if self._is_quantized:
            # Quantizers add, fuse and drop tensors as they like.
            self.misfits.clear()
        stored, live = dict(settings_in(rebuilt.config)), self.live_settings
        # A field that the script added counts only inside one that the stored config has, such as rope's.
        keys = [key for key in live if key in stored or key.rpartition(".")[0] in stored]
        self.other_settings = [
            f"{k} is {live[k]} and not {stored.get(k)}" for k in keys if live[k] != stored.get(k)
        ]

    def _is_drawn(self, name: str, weights: StoredWeights, base: Any) -> bool:
        """For a tensor whose name the file lacks. Loading may compute it, or know it by an older name."""
        computed = [*(base._keys_to_ignore_on_load_missing or ()), *(base._keys_to_ignore_on_save or ())]
        if any(re.search(pattern, name) for pattern in computed):
            return False
        # It may be quantized in the file, or stored as LayerNorm.gamma and weight_g once were.
        module, prefix = re.sub(r"\.(parametrizations\..*|\w+)$", "", name), f"{base.base_model_prefix}."
        if any(
            key.removeprefix(prefix).startswith(f"{module.removeprefix(prefix)}.")
            for key in weights.unclaimed
        ):
            return False
        live = self.live.get(name)
        if live is None or not np.nanstd(live.values) > 0:
            return True
        alike = (t for t in weights.unclaimed.values() if t.shape == live.shape and t.dtype in FLOATS)
        return not any(agree(live.values, stored_sample(tensor).values) for tensor in alike)

    def _lacking(self, rebuilt: RebuiltModel, base: Any) -> Iterator[str]:
        """The parameters that loading builds and the live base does not have."""
        names = {alias for tensor in self._tensors.values() for alias in tensor.names}
        paths = {name[: match.start()] for name in names for match in re.finditer(r"\.", name)}
        # A pooler or a vision tower that was left out on purpose changes nothing that the rest computes.
        dropped = tuple(f"{part}." for part in rebuilt.parts - paths if not _has_module(base, part))
        for name, origins in rebuilt.origins.items():
            is_parameter = isinstance(rebuilt.fresh[origins[0]], torch.nn.Parameter)
            if is_parameter and name not in names and not name.startswith(dropped):
                yield name


def _has_module(base: Any, path: str) -> bool:
    try:
        return base.get_submodule(path) is not None
    except AttributeError:
        return False


def settings_in(
    config: Mapping[str, Any], prefix: str = "", counts: bool = False
) -> Iterator[tuple[str, str]]:
    """The fields of a model's config that change its arithmetic, as text, by their paths."""
    for key, value in config.items():
        is_arithmetic = counts or bool(_ARITHMETIC.fullmatch(str(key)))
        if isinstance(value, dict) and key != "quantization_config":
            yield from settings_in(value, f"{prefix}{key}.", is_arithmetic)
        elif is_arithmetic and isinstance(value, (str, int, float, list, type(None))):
            yield f"{prefix}{key}", repr(float(value) if type(value) is int else value)[:100]


def is_embedding_edited(view: ModelView, coordinator: Coordinator, name: str, where: list[Any]) -> bool:
    """Whether this rank's part of an embedding differs from the stored one in any element.

    Every rank calls this for each of the leader's `Comparison.embeddings`. Samples would miss a few new rows.
    """
    held = view.shard(view.plan.base[name].live)
    path, start, dtype, strides = where
    stored = StoredTensor(Path(path), start, dtype, held.shape, strides and tuple(strides))
    if (
        coordinator.leader not in held.peers
        or held.strides
        or held.local.is_meta
        or not stored.path.is_file()
    ):
        return False
    region = held.region(held.peers.index(coordinator.rank))
    local = held.local.detach().reshape(region.shape)
    step = max(_BLOCK_ELEMENTS // max(math.prod(region.shape[1:]), 1), 1)
    blocks = (slice(row, min(row + step, len(local))) for row in range(0, len(local), step))
    return any(
        differs_beyond_casts(read_stored(stored, region.rows(rows).index, region.frame), local[rows])
        for rows in blocks
    )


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
    """What the adapter's initialization did to the base, if anything. Only the leader calls this.

    No list of initializations is kept. A weight was rewritten if adding the initial adapter gives the stored
    one, and PEFT's own code is run to see whether loading would do the same.

    `initial` has the adapter's first factors if they are known, and `live_factor` gives the present ones.
    Both go by their keys in the adapter's file.
    """
    fields = comparison.view.plan.adapters[adapter].config
    layers = {
        n: layer for n, layer in lora_layers(comparison.view, adapter).items() if comparison.is_frozen(n)
    }
    if not layers:
        return None
    loading = _effect_of_loading(fields, next(iter(layers.values())))
    if loading is _Loading.KEEPS and not layers.keys() & comparison.differing:
        return None
    factors = initial or {key: live_factor(key) for layer in layers.values() for key in (layer.a, layer.b)}
    compared = {name for name in layers if name in comparison.stored and name in comparison.live}
    moved = {
        name
        for name in compared
        if layers[name].a in factors
        if _is_moved(comparison.live[name], comparison.stored[name], layers[name].sampled_product(factors))
    }
    affected = set() if loading is _Loading.KEEPS else set(layers)

    if loading is _Loading.REPEATS:
        found = Rewriting(adapter, layers, affected, list(layers), repeated_init=fields["init_lora_weights"])
        # An adapter that has trained no longer adds up. Building it again is slow, so one layer must do.
        if others := (compared - moved) & comparison.in_files.keys():
            name = min(sorted(others), key=lambda name: comparison.in_files[name].size)
            stored = read_stored(comparison.in_files[name])
            found.has_trained = _loading_gives(fields, layers[name], stored, comparison.live[name])
            if not found.has_trained:
                found.explained = sorted(layers.keys() - others)
        return found

    known = {name for name, layer in layers.items() if layer.a in initial}
    # A resumed script has run the initialization anew, perhaps with other random numbers.
    outdated = (known - moved) & comparison.in_files.keys() if age is AdapterAge.RESUMED else set()
    # A small change passes for a move of nothing, and a plain LoRA starts at nothing.
    is_shown = any(factors[layers[name].b].any() for name in moved & comparison.differing)
    if loading is _Loading.KEEPS and not is_shown and not outdated:
        return None
    # Where nothing can be compared, a new adapter is trusted to add up, as each is made to.
    if known or moved or age is AdapterAge.NEW:
        moved |= (known or layers.keys()) - compared
    # Two factors of twice the rank cannot stand in for these.
    is_convertible = not (fields.get("target_parameters") or fields.get("alora_invocation_tokens"))
    explained = sorted(moved | outdated) if is_convertible else []
    return Rewriting(adapter, layers, affected, explained, sorted(outdated))


def _is_moved(live: Sample, stored: Sample, moved: Floats) -> bool:
    """Whether the live weight is the stored one less `moved`."""
    if len(moved) != len(stored.values):
        return False
    # The stored weight may have been cast before the subtraction.
    slack = _SLACK * math.sqrt(np.square(moved).mean()) + np.abs(stored.values) / 256
    return agree(live.values, stored.values - moved, slack.astype(np.float32))


class _Loading(Enum):
    """What building an adapter from its config does to the base."""

    KEEPS = "leaves the weights as they are"
    REPEATS = "rewrites them alike under any seed"
    VARIES = "rewrites them differently each time, or fails"


def _effect_of_loading(fields: Mapping[str, Any], layer: LoraLayer) -> _Loading:
    """`fields` are the adapter's config, and `layer` is any of its layers."""
    if not isinstance(fields.get("init_lora_weights"), str):
        return _Loading.KEEPS
    small = layer._replace(rank=4, is_transposed=False)
    weight = torch.randn(64, 64, device="cpu", generator=torch.Generator().manual_seed(0))
    first, second = (_initialized(fields, small, weight, seed) for seed in (1, 2))
    if first is None or second is None or not torch.equal(first, second):
        return _Loading.VARIES
    return _Loading.KEEPS if torch.equal(first, weight) else _Loading.REPEATS


def is_loaded_at_random(fields: Mapping[str, Any]) -> bool:
    """Whether loading a LoRA with this config rewrites the base differently each time, or fails to."""
    layer = LoraLayer("", "", rank=4, alpha=4, scaling=1, is_transposed=False)
    return _effect_of_loading(fields, layer) is _Loading.VARIES


def _loading_gives(fields: Mapping[str, Any], layer: LoraLayer, weight: torch.Tensor, live: Sample) -> bool:
    """Whether building the adapter on the stored `weight` leaves the live one. True if that cannot be run."""
    rewritten = _initialized(fields, layer, weight, 0) if weight.ndim == 2 else None
    if rewritten is None:
        return True
    stored = sample_of(weight)
    return _is_moved(live, stored, stored.values - sample_of(rewritten).values)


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
