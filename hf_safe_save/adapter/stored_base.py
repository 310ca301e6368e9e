"""What a new process gets from loading the base that an adapter names: its files, structure and weights.

Everything comes from this machine, and no model is given memory. One rank calls this alone, so it must start
no collective and leave the random state as it was.
"""

from __future__ import annotations

import contextlib
import copy
import json
import random
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel
from transformers.integrations import deepspeed

from hf_safe_save.adapter.base_model import base_model_of, base_paths, config_file, name_in_base
from hf_safe_save.adapter.live_base import sample_of
from hf_safe_save.adapter.peft_root import find_owners, is_pefts, modules_of, slots_of
from hf_safe_save.adapter.shadow_model import PEFT_PREFIX, key_prefix
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.backends import Holdings
from hf_safe_save.distributed.host_memory import TORCH_TYPES
from hf_safe_save.formats.fingerprint import FLOATS, Sample, in_fixed_shuffle, stored_sample
from hf_safe_save.formats.tensors import StoredTensor, mapped
from hf_safe_save.formats.weights import model_weights_in

Shapes = dict[str, tuple[int, ...]]

# Tensors that transformers joins or splits on load must be read whole. This much is, and no more.
_CONVERTED_BYTES = 64 << 20
# These methods load other files when they are built.
_NOT_REBUILT = ("SHADOW", "XLORA")


class BaseFiles(NamedTuple):
    """A base model on this machine. `name` is the path or Hub id by which it was found."""

    name: str
    folder: Path
    tensors: dict[str, StoredTensor]


def find_base_files(view: ModelView, adapter: str) -> BaseFiles | None:
    """The base that the adapter names, or else the one that was loaded, in a folder or the Hub's cache."""
    base, fields = base_model_of(view.model), view.plan.adapters[adapter].config
    named, loaded = fields.get("base_model_name_or_path"), getattr(base, "name_or_path", None)
    commit = getattr(getattr(base, "config", None), "_commit_hash", None)
    for name, revision in ((named, fields.get("revision")), (loaded, commit)):
        config = config_file(str(name), revision) if name else None
        if config is not None and (tensors := model_weights_in(config.parent)):
            return BaseFiles(str(name), config.parent, tensors)
    return None


@dataclass
class RebuiltModel:
    """The model that a new process builds from the base's config and an adapter's, here without weights."""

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
    # The PEFT model, if it could.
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
        return {name_in_base(paths[slot.module], slot.attribute) for slot in filled}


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


def rebuild(view: ModelView, adapter: str, files: BaseFiles | None) -> RebuiltModel | None:
    """Builds the model from the config in `files`, or without them from the live base's.

    None unless the base is a transformers model that its config alone can build.
    """
    base, live_config = base_model_of(view.model), view.model.peft_config[adapter]
    if not isinstance(base, PreTrainedModel):
        return None
    with undisturbed(), torch.device("meta"):
        try:
            model = type(base)(_stored_config(base, files.folder) if files else copy.deepcopy(base.config))
        except Exception:  # Its class may need more than a config.
            return None
        fresh = model.state_dict(keep_vars=True)
        models = [(path, m) for path, m in model.named_modules() if isinstance(m, PreTrainedModel)]
        parts = {name_in_base(path, name) for path, inner in models for name in inner._modules}
        rebuilt = RebuiltModel(fresh, model.config.to_dict(), parts)
        if live_config.peft_type.value not in _NOT_REBUILT and not live_config.is_prompt_learning:
            model = _add_adapter(model, view, adapter, rebuilt)
    names: dict[int, list[str]] = {}
    for name, tensor in fresh.items():
        names.setdefault(id(tensor), []).append(name)
    modules = modules_of(model)
    for module, path in zip(modules, base_paths(modules), strict=True):
        if path is None or is_pefts(type(module)):
            continue
        for attribute, tensor in {**module._parameters, **module._buffers}.items():
            name = name_in_base(path, attribute)
            if origins := names.get(id(tensor)) or ([name] if name in fresh else None):
                rebuilt.origins[name] = origins
    return rebuilt


def config_from(fields: Mapping[str, Any]) -> Any:
    """An adapter's config object, as PEFT makes it from the fields of adapter_config.json."""
    return peft.PeftConfig.from_peft_type(**copy.deepcopy(dict(fields)))


def _stored_config(base: Any, folder: Path) -> Any:
    """Whoever loads the adapter must give the live vocabulary and labels, so these are no difference."""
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


def _add_adapter(model: nn.Module, view: ModelView, adapter: str, rebuilt: RebuiltModel) -> nn.Module:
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


def rebuild_key(view: ModelView, adapter: str) -> str:
    """A key for keeping what `rebuild` gave. It differs between configs that may build other layers."""
    plan = view.plan.adapters[adapter]
    # AdaLoRA writes its pruning into `rank_pattern` as it goes.
    ignored = {"inference_mode", "init_lora_weights", *(["rank_pattern"] if plan.is_computed else [])}
    return json.dumps([adapter, {key: value for key, value in plan.config.items() if key not in ignored}])


def heads_that_loading_needs(view: ModelView, adapter: str, rebuilt: RebuiltModel | None) -> set[str]:
    """Tensors of the base that PEFT will look for in the file, as it does for a classifier's head."""
    lacking = rebuilt.parameters.keys() - live_parameters(view, adapter).keys() if rebuilt else set()
    keys = {key_in_file(name, adapter).removeprefix(PEFT_PREFIX) for name in lacking}
    return {name for name, tensor in view.plan.base.items() if not keys.isdisjoint(tensor.names)}


def live_parameters(view: ModelView, adapter: str) -> Shapes:
    """The shapes of the live adapter's parameters, under the names that a PeftModel gives them."""
    slots = (view.plan.slots[name] for name, owner in view.plan.adapter_of.items() if owner == adapter)
    return {key_prefix(view.model) + s.name: view.plan.kinds[s.source][0] for s in slots if s.is_parameter}


def key_in_file(name: str, adapter: str) -> str:
    """The key under which PEFT saves a parameter of `modules_to_save`."""
    return name.replace(f".modules_to_save.{adapter}.", ".")


def read_stored(stored: StoredTensor, index: Any = ..., frame: tuple[int, ...] | None = None) -> torch.Tensor:
    """The part that `index` selects from the tensor viewed as `frame`. It may be a view of the file."""
    dtype, selected = TORCH_TYPES[stored.dtype], mapped(stored).reshape(frame or stored.shape)[index]
    return torch.from_numpy(selected.view(f"<i{dtype.itemsize}")).view(dtype)


class Conversion(NamedTuple):
    """Stored tensors that transformers joins, splits or reshapes as it loads."""

    # The tensors of the model that they become.
    names: tuple[str, ...]
    # Each key, with the converter's pattern that it matches.
    keys: dict[str, str]
    converter: Any

    def run(self, stored: Mapping[str, StoredTensor], base: Any) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.keys.items():
            converter.add_tensor(self.names[0], key, pattern, read_stored(stored[key]))
        tensors = converter.convert(self.names[0], model=base, config=base.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in tensors.items()}


class KeyMap:
    """Which keys of a model's files transformers loads into which of the model's tensors.

    `fresh` is the state dict of a new base model, and `base` is one that knows its conversions.
    """

    def __init__(self, keys: Iterable[str], base: Any, fresh: Mapping[str, Any]) -> None:
        # By the name in the model: keys that are loaded as they are, and those that are converted.
        self.plain: dict[str, str] = {}
        self.conversions: dict[str, Conversion] = {}
        # Keys that are neither, by the name that they would have.
        self.unclaimed: dict[str, str] = {}
        # transformers' renamings and converters. Each notes whether a key matched it.
        self.steps = copy.deepcopy(getattr(base, "_weight_conversions", None) or [])
        rename = _renamer(base, fresh, self.steps)
        for key in sorted(keys, key=_natural_order):
            name, pattern, converter = rename(key)
            if name not in fresh:
                self.unclaimed[name] = key
            elif converter is None:
                self.plain[name] = key
            else:
                if name not in self.conversions:
                    targets = converter.target_patterns
                    names = tuple(name.replace(targets[0], other) for other in targets)
                    self.conversions.update(dict.fromkeys(names, Conversion(names, {}, converter)))
                self.conversions[name].keys[key] = pattern

    def keys_of(self, name: str) -> list[str]:
        """Empty if the files lack the tensor."""
        if name in self.conversions:
            return list(self.conversions[name].keys)
        return [self.plain[name]] if name in self.plain else []


class StoredWeights:
    """The tensors in the base's files, under the names that transformers gives them as it loads.

    `fresh` is the state dict of a new base model without weights, and `base` is the live one.
    """

    def __init__(self, stored: Mapping[str, StoredTensor], base: Any, fresh: Mapping[str, Any]) -> None:
        keys = KeyMap(stored, base, fresh)
        # Tensors that are loaded as they are stored.
        self.plain = {name: stored[key] for name, key in keys.plain.items()}
        # Tensors that transformers computes from stored ones, with a sample unless that costs too much.
        self.converted: dict[str, Sample | None] = dict.fromkeys(keys.conversions)
        # Stored tensors that are neither, by the name that they would have.
        self.unclaimed = {name: stored[key] for name, key in keys.unclaimed.items()}
        budget = _CONVERTED_BYTES
        for name in in_fixed_shuffle({conversion.names[0] for conversion in keys.conversions.values()}):
            sources = [stored[key] for key in keys.keys_of(name)]
            size = sum(source.size for source in sources)
            if size <= budget and all(source.dtype in FLOATS for source in sources):
                budget -= size
                # Some conversions need more than loading leaves behind. They go unchecked.
                with contextlib.suppress(Exception):
                    tensors = keys.conversions[name].run(stored, base)
                    self.converted.update({target: sample_of(tensor) for target, tensor in tensors.items()})

    def __contains__(self, name: str) -> bool:
        return name in self.plain or name in self.converted

    def sample(self, name: str) -> Sample | None:
        """None if the values cannot be had: they are quantized, or cost too much to convert."""
        stored = self.plain.get(name)
        if stored is None:
            return self.converted[name]
        return stored_sample(stored) if stored.dtype in FLOATS else None


def _natural_order(key: str) -> list[tuple[int, int, str]]:
    """Experts are joined in this order."""
    return [(0, int(part), "") if part.isdigit() else (1, 0, part) for part in key.split(".")]


def _renamer(base: Any, fresh: Mapping[str, Any], steps: list[Any]) -> Callable[[str], tuple[str, Any, Any]]:
    """Gives a stored key's name in the model, and the pattern and converter that transformers applies."""
    prefix = f"{base.base_model_prefix}."
    converters = {p: step for step in steps if hasattr(step, "operations") for p in step.source_patterns}
    older = getattr(base, "_checkpoint_conversion_mapping", None) or {}

    def rename(key: str) -> tuple[str, Any, Any]:
        name, pattern = key, None
        for old, new in older.items():
            name, count = re.subn(old, new, name)
            if count:
                break
        for step in (step for step in steps if not hasattr(step, "operations")):
            name = step.rename_source_key(name)[0]
        for step in (step for step in steps if hasattr(step, "operations")):
            name, pattern = step.rename_source_key(name)
            if pattern is not None:
                break
        for found, used in ((name, pattern), (key, None)):
            for candidate in (found, found.removeprefix(prefix), prefix + found):
                if candidate in fresh:
                    return candidate, used, converters.get(used)
        return name, None, None

    return rename
