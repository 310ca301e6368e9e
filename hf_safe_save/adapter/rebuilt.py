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

from hf_safe_save.adapter.base_tensors import base_paths
from hf_safe_save.live.ownership import is_pefts
from hf_safe_save.live.tree import modules_of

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
    # What the adapter's file must hold, and each layer's scaling. Empty if that needs real weights.
    keys: Shapes = field(default_factory=dict)
    scaling: dict[str, float] = field(default_factory=dict)
    # What PEFT raised, if it cannot build the adapter.
    refusal: str | None = None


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


def rebuild(base: Any, folder: Path | None, fields: Mapping[str, Any], live_config: Any) -> Rebuilt | None:
    """`base` is the live base model, `folder` has its config if any does, and `fields` are the adapter's.

    None unless `base` is a transformers model that its config alone can build.
    """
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
        if fields["peft_type"] not in _NOT_REBUILT and not live_config.is_prompt_learning:
            model = _add_adapter(model, fields, live_config, rebuilt)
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


def _add_adapter(
    model: nn.Module, fields: Mapping[str, Any], live_config: Any, rebuilt: Rebuilt
) -> nn.Module:
    try:
        # These initializations need values, and change no shape.
        plain = {key: True for key in ("init_lora_weights",) if isinstance(fields.get(key), str)}
        config = config_from({**fields, **plain})
        config.base_model_name_or_path = None
        if getattr(live_config, "_custom_modules", None):
            config._custom_modules = live_config._custom_modules
        adapted: nn.Module = peft.get_peft_model(model, config)
        config.base_model_name_or_path = None
        tensors = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    except Exception as error:  # PEFT's methods raise all kinds.
        if not isinstance(error, (NotImplementedError, ImportError)) and "meta" not in str(error).lower():
            rebuilt.refusal = f"{type(error).__name__}: {str(error)[:300]}"
        return model
    rebuilt.keys = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
    rebuilt.scaling = _scaling_of(modules_of(adapted))
    return adapted


def _scaling_of(modules: list[nn.Module]) -> dict[str, float]:
    """By the layer's path in the base model."""
    return {
        path: scaling
        for module, path in zip(modules, base_paths(modules), strict=True)
        if path is not None and isinstance(module, BaseTunerLayer)
        if isinstance(scalings := vars(module).get("scaling"), dict)
        if isinstance(scaling := scalings.get("default"), (int, float))
    }
