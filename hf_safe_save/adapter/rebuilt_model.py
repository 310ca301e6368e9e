"""The model that a new process builds from the base's config and an adapter's, made here without weights."""

from __future__ import annotations

import contextlib
import copy
import json
import math
import random
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel
from transformers.integrations import deepspeed

from hf_safe_save.adapter.base_model import base_model_of, base_paths, locate
from hf_safe_save.adapter.peft_root import find_owners, is_pefts, modules_of, slots_of
from hf_safe_save.adapter.shadow_model import PEFT_PREFIX, key_prefix
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.backends import Holdings
from hf_safe_save.checks.keys import check_wrapped_twice
from hf_safe_save.findings import Code, Finding, error, warning

Shapes = dict[str, tuple[int, ...]]

# These load other files when they are built.
_NOT_REBUILT = ("SHADOW", "XLORA")


@dataclass
class Rebuilt:
    # The base model before PEFT came: its tensors, its config, and the paths of its largest parts.
    fresh: dict[str, torch.Tensor]
    config: dict[str, Any]
    parts: set[str]
    # For each tensor of the base afterwards, its names in `fresh`. PEFT can repeat and reorder layers.
    origins: dict[str, list[str]] = field(default_factory=dict)
    # The adapter's parameters, and each layer's scaling by its path. Empty if building needs real weights.
    parameters: Shapes = field(default_factory=dict)
    scaling: dict[str, float] = field(default_factory=dict)
    # What PEFT raised, if it cannot build the adapter.
    refusal: str | None = None
    model: Any = None

    def loaded_by(self, file: Mapping[str, tuple[int, ...]], adapter: str) -> set[str] | None:
        """The base's tensors that PEFT fills from a file with these shapes. None if that cannot be tried."""
        tensors = {key: torch.empty(shape, device="meta") for key, shape in file.items()}
        try:
            with undisturbed():
                missing = set(peft.set_peft_model_state_dict(self.model, tensors, adapter).missing_keys)
        except Exception:  # It may need values, and a wrong shape has a finding of its own.
            return None
        modules = modules_of(self.model)
        paths = base_paths(modules)
        filled = (slot for slot in slots_of(modules, Holdings(modules)) if slot.name not in missing)
        return {f"{paths[slot.module]}.{slot.attribute}".lstrip(".") for slot in filled}


@contextlib.contextmanager
def undisturbed(seed: int = 0) -> Iterator[None]:
    """For building a model as a new process would, on one rank alone, without a trace in this one.

    Training depends on the host's random state. Under ZeRO-3, building a layer may start a collective.
    """
    states = random.getstate(), np.random.get_state(), deepspeed._hf_deepspeed_config_weak_ref
    deepspeed.unset_hf_deepspeed_config()
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        deepspeed._hf_deepspeed_config_weak_ref = states[2]


def rebuild(view: ModelView, adapter: str, folder: Path | None) -> Rebuilt | None:
    """`folder` has the base model's config, if any does.

    None unless the base is a transformers model that its config alone can build.
    """
    base, live_config = base_model_of(view.model), view.model.peft_config[adapter]
    if not isinstance(base, PreTrainedModel):
        return None
    with undisturbed(), torch.device("meta"):
        try:
            model = type(base)(_config_of(base, folder))
        except Exception:  # Its class may need more than a config.
            return None
        fresh = model.state_dict(keep_vars=True)
        wholes = [(path, m) for path, m in model.named_modules() if isinstance(m, PreTrainedModel)]
        parts = {f"{path}.{name}".lstrip(".") for path, whole in wholes for name in whole._modules}
        rebuilt = Rebuilt(fresh, model.config.to_dict(), parts)
        if live_config.peft_type.value not in _NOT_REBUILT and not live_config.is_prompt_learning:
            model = _add_adapter(model, view, adapter, rebuilt)
    names: dict[int, list[str]] = {}
    for name, tensor in fresh.items():
        names.setdefault(id(tensor), []).append(name)
    modules = modules_of(model)
    for module, path in zip(modules, base_paths(modules), strict=True):
        own = (
            {**module._parameters, **module._buffers}
            if path is not None and not is_pefts(type(module))
            else {}
        )
        for attribute, tensor in own.items():
            name = f"{path}.{attribute}".lstrip(".")
            if origins := names.get(id(tensor)) or ([name] if name in fresh else None):
                rebuilt.origins[name] = origins
    return rebuilt


def config_from(fields: Mapping[str, Any]) -> Any:
    """As PEFT reads adapter_config.json."""
    return peft.PeftConfig.from_peft_type(**copy.deepcopy(dict(fields)))


def _config_of(base: Any, folder: Path | None) -> Any:
    """Whoever loads the adapter must give the live vocabulary and labels, so these are no difference."""
    if folder is None:
        return copy.deepcopy(base.config)
    config = type(base.config).from_pretrained(folder)
    config.id2label, config.label2id = base.config.id2label, base.config.label2id
    for new, live in ((config, base.config), *_sub_configs(config, base.config)):
        if "vocab_size" in vars(new) and "vocab_size" in vars(live):
            new.vocab_size = live.vocab_size
    return config


def _sub_configs(new: Any, live: Any) -> Iterator[tuple[Any, Any]]:
    for name, value in vars(new).items():
        if hasattr(value, "model_type") and (other := vars(live).get(name)) is not None:
            yield value, other


def _add_adapter(model: nn.Module, view: ModelView, adapter: str, rebuilt: Rebuilt) -> nn.Module:
    fields = view.plan.adapters[adapter].config
    # These initializations need values, and change no shape.
    plain = {"init_lora_weights": True} if isinstance(fields.get("init_lora_weights"), str) else {}
    try:
        config = config_from({**fields, **plain, "base_model_name_or_path": None})
        if custom := getattr(view.model.peft_config[adapter], "_custom_modules", None):
            config._custom_modules = custom
        adapted: nn.Module = peft.get_peft_model(model, config, adapter, autocast_adapter_dtype=False)
    except Exception as error:  # PEFT's methods raise all kinds.
        if not isinstance(error, (NotImplementedError, ImportError)) and "meta" not in str(error).lower():
            rebuilt.refusal = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        return model
    rebuilt.model, modules = adapted, modules_of(adapted)
    slots = slots_of(modules, Holdings(modules))
    owned = find_owners(adapted, slots, [adapter]).adapter_of
    for slot in (slot for slot in slots if slot.is_parameter and slot.name in owned):
        rebuilt.parameters[slot.name] = tuple(getattr(modules[slot.module], slot.attribute).shape)
    for module, path in zip(modules, base_paths(modules), strict=True):
        scaling = vars(module).get("scaling") if isinstance(module, BaseTunerLayer) else None
        if path is not None and isinstance(scaling, dict) and isinstance(scaling.get(adapter), (int, float)):
            rebuilt.scaling[path] = scaling[adapter]
    return adapted


# MERGED: Whether an adapter's config, applied to the base in a new process, builds the live adapter's layers.
def key_of(view: ModelView, adapter: str) -> str:
    """Differs between configs that may build other layers."""
    plan = view.plan.adapters[adapter]
    # AdaLoRA writes its pruning into `rank_pattern` as it goes.
    ignored = {"inference_mode", "init_lora_weights", *(["rank_pattern"] if plan.is_computed else [])}
    return json.dumps([adapter, {key: value for key, value in plan.config.items() if key not in ignored}])


def heads_that_loading_needs(view: ModelView, adapter: str, rebuilt: Rebuilt | None) -> set[str]:
    """Tensors of the base that PEFT will look for in the file, as it does for a classifier's head."""
    lacking = rebuilt.parameters.keys() - _parameters(view, adapter).keys() if rebuilt else set()
    keys = {_key_in_file(name, adapter).removeprefix(PEFT_PREFIX) for name in lacking}
    return {name for name, tensor in view.plan.base.items() if not keys.isdisjoint(tensor.names)}


def config_caveats(view: ModelView, adapter: str) -> list[Finding]:
    known, key = view.history.base, key_of(view, adapter)
    if known is None:
        return list(check_wrapped_twice(view.plan.adapters[adapter].expected, None))
    if key not in known.rebuilt:
        location = locate(base_model_of(view.model), view.plan.adapters[adapter].config)
        known.rebuilt[key] = rebuild(view, adapter, location.folder if location else None)
    if (key, view.plan.digest) not in known.config_caveats:
        checks = (check(view, adapter, known.rebuilt[key]) for check in (_compare, _passed_over))
        known.config_caveats[key, view.plan.digest] = [finding for check in checks for finding in check]
    return known.config_caveats[key, view.plan.digest]


def _compare(view: ModelView, adapter: str, rebuilt: Rebuilt | None) -> Iterator[Finding]:
    advice = "Build the adapter once, on a new base model, and do not edit its config afterwards."
    if rebuilt and rebuilt.refusal:
        message = f"PEFT cannot build the adapter {adapter!r} from its config ({rebuilt.refusal}). {advice}"
        yield error(Code.CONFIG_DIFFERS, message)
    live, plan = _parameters(view, adapter), view.plan.adapters[adapter]
    twice = list(check_wrapped_twice(plan.expected, None))
    if twice or not (rebuilt and rebuilt.parameters and live):
        yield from twice
        return
    built = rebuilt.parameters
    dropped = [name for name in live if name not in built]
    unfilled = [
        name for name in built if name not in live and _key_in_file(name, adapter) not in plan.expected
    ]
    # What PEFT computes for the file, such as AdaLoRA's slices, has other shapes than the live tensors.
    misshapen = [name for name in live if built.get(name, live[name]) != live[name] and not plan.is_computed]
    counts = {
        "has no place for {} live tensors": dropped,
        "builds {} tensors that the live adapter lacks": unfilled,
        "gives {} tensors other shapes": misshapen,
    }
    if causes := [text.format(len(names)) for text, names in counts.items() if names]:
        # Whoever loads a head of another size may build the base with one, as with `num_labels`.
        is_refused = any(".modules_to_save." not in name for name in misshapen)
        outcome = "PEFT cannot load it" if is_refused else "on the stored base it is another model"
        message = f"The config of the adapter {adapter!r} {' and '.join(causes)}, so {outcome}. {advice}"
        tensors = (dropped + unfilled + misshapen)[:256]
        yield (error if is_refused else warning)(Code.CONFIG_DIFFERS, message, tensors=tensors)


def _passed_over(view: ModelView, adapter: str, rebuilt: Rebuilt | None) -> Iterator[Finding]:
    """PEFT renames keys as it loads, and another adapter's wrappers may be in the live names."""
    plan, carried = view.plan.adapters[adapter], view.history.base.carried if view.history.base else ()
    saved = set(plan.sources.values())
    needed = {
        name: tensor.names
        for name, tensor in view.plan.base.items()
        if tensor.live in saved and not tensor.is_replaced
        if tensor.live in view.history.trained or name in carried
    }
    if not (needed and rebuilt and rebuilt.model):
        return
    loaded = rebuilt.loaded_by({key: tensor.shape for key, tensor in plan.expected.items()}, adapter)
    if loaded is None:
        return
    copies = {_key_in_file(name, adapter).removeprefix(PEFT_PREFIX) for name in rebuilt.parameters}
    known = rebuilt.origins.keys() - copies
    if lost := [name for name, names in needed.items() if name in known and loaded.isdisjoint(names)]:
        message = (
            f"The file of the adapter {adapter!r} has {len(lost)} tensors of the base that PEFT "
            f"{peft.__version__} would not load from it, so it loads as another model. List their modules "
            "in modules_to_save."
        )
        yield warning(Code.CONFIG_DIFFERS, message, tensors=lost[:256])


def _parameters(view: ModelView, adapter: str) -> Shapes:
    """The live adapter's, under the names that a PeftModel gives them."""
    slots = (view.plan.slots[name] for name, owner in view.plan.adapter_of.items() if owner == adapter)
    return {key_prefix(view.model) + s.name: view.plan.kinds[s.source][0] for s in slots if s.is_parameter}


def _key_in_file(name: str, adapter: str) -> str:
    return name.replace(f".modules_to_save.{adapter}.", ".")


def scaling_caveats(view: ModelView, adapter: str) -> Iterator[Finding]:
    """Call it after `config_caveats`."""
    rebuilt = view.history.base.rebuilt.get(key_of(view, adapter)) if view.history.base else None
    config, differing = view.model.peft_config[adapter], {}
    for index, path in view.plan.tuner_layers.items():
        layer = vars(view.modules[index])
        live = scalings.get(adapter) if isinstance(scalings := layer.get("scaling"), dict) else None
        if isinstance(live, (int, float)):
            expected = (
                rebuilt.scaling.get(path)
                if rebuilt and rebuilt.parameters
                else _by_formula(config, layer, adapter)
            )
            if expected is not None and not math.isclose(live, expected, rel_tol=1e-6):
                differing[path] = live, expected
    if differing:
        live, expected = next(iter(differing.values()))
        yield warning(
            Code.SCALING_DIFFERS,
            f"The live scaling of the adapter {adapter!r} is {live:g} where its config gives {expected:g}, "
            "so the reloaded adapter will compute something else. Set the config's alpha to match.",
            tensors=list(differing)[:256],
        )


def _by_formula(config: Any, layer: dict[str, Any], adapter: str) -> float | None:
    """For a base that cannot be built again. It trusts that the patterns are those that built the layer."""
    field = {"LORA": "lora_alpha", "LOHA": "alpha", "LOKR": "alpha"}.get(config.peft_type.value)
    if field is None:
        return None
    alpha = layer[field][adapter] if config.alpha_pattern else getattr(config, field)
    rank = layer["r"][adapter] if config.rank_pattern else config.r
    return float(alpha / (math.sqrt(rank) if getattr(config, "use_rslora", False) else rank))
