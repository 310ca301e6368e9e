"""The model that a new process builds from the base's config and an adapter's, made here without weights."""

from __future__ import annotations

import contextlib
import copy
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

from hf_safe_save.adapter.base_tensors import base_model_of, base_paths
from hf_safe_save.adapter.peft_root import find_owners, is_pefts, modules_of, slots_of
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.backends import Holdings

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
