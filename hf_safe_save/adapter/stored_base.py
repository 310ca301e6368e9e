"""What a new process gets from loading the base that an adapter names: its files, structure and weights.

Everything comes from this machine, and no model is given memory. One rank calls this alone, so it must start
no collective and leave the random state as it was.
"""

from __future__ import annotations

import contextlib
import copy
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel

from hf_safe_save.adapter.base_model import base_model_of, base_paths, name_in_base
from hf_safe_save.adapter.description import base_names, building_config, config_changes, stored_config
from hf_safe_save.adapter.live_base import sample_of
from hf_safe_save.adapter.peft_root import find_owners, is_pefts, modules_of, plain_class, slots_of
from hf_safe_save.adapter.shadow_model import PEFT_PREFIX, key_prefix
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.backends import Holdings
from hf_safe_save.base import building, settings
from hf_safe_save.base.keys import KeyMap
from hf_safe_save.formats.digests import SELECTING
from hf_safe_save.formats.fingerprint import FLOATS, Sample, in_fixed_shuffle, stored_sample
from hf_safe_save.formats.tensors import StoredTensor
from hf_safe_save.formats.weights import model_weights_in

T = TypeVar("T")
Shapes = dict[str, tuple[int, ...]]

# Tensors that transformers joins or splits on load must be read whole. This much is, and no more.
_CONVERTED_BYTES = 64 << 20
_NAMES_NO_BLOCK = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*")


class BaseFiles(NamedTuple):
    """A base model on this machine. `name` is the path or Hub id by which it was found."""

    name: str
    folder: Path
    tensors: dict[str, StoredTensor]


def find_base_files(view: ModelView, adapter: str) -> BaseFiles | None:
    """The base that the adapter names, or else the one that was loaded, in a folder or the Hub's cache."""
    for base in base_names(view, adapter):
        if (folder := base.find()) and (tensors := model_weights_in(folder)):
            return BaseFiles(str(base.name), folder, tensors)
    return None


@dataclass
class RebuiltModel:
    """The model that a new process builds from the base's config and an adapter's, here without weights."""

    # The base model before PEFT came: its tensors, the model itself, and the paths of its largest parts.
    fresh: dict[str, torch.Tensor]
    base: Any
    parts: set[str]
    # For each tensor of the base afterwards, its names in `fresh`. PEFT can repeat and reorder layers.
    origins: dict[str, list[str]] = field(default_factory=dict)
    # The adapter's parameters, and each layer's scaling by its path. Empty if building needs real weights.
    parameters: Shapes = field(default_factory=dict)
    scaling: dict[str, float] = field(default_factory=dict)
    # What PEFT raised, if it cannot build the adapter.
    refusal: str | None = None
    # The PEFT model, if it could. Unless it was asked for in full, blocks that are like another have no
    # adapter.
    model: Any = None

    def loaded_by(self, file: Mapping[str, tuple[int, ...]], adapter: str) -> set[str] | None:
        """The base's tensors that PEFT fills from a file with these shapes. None if that cannot be tried."""
        tensors = {key: torch.empty(shape, device="meta") for key, shape in file.items()}
        try:
            with building.undisturbed():
                missing = set(peft.set_peft_model_state_dict(self.model, tensors, adapter).missing_keys)
        except Exception:  # It may need values, and a wrong shape has a finding of its own.
            return None
        modules = modules_of(self.model)
        paths = base_paths(modules)
        filled = (slot for slot in slots_of(modules, Holdings(modules)) if slot.name not in missing)
        return {name_in_base(paths[slot.module], slot.attribute) for slot in filled}


def rebuild(view: ModelView, adapter: str, *, in_full: bool = False) -> RebuiltModel | None:
    """Builds the model as the adapter's file tells a new process to.

    None unless the base is a transformers model that its config alone can build.
    """
    base, live_config = base_model_of(view.model), view.model.peft_config[adapter]
    if not isinstance(base, PreTrainedModel):
        return None
    try:
        model = building.build(plain_class(base), building_config(view, adapter))
    except Exception:  # Its class may need more than a config.
        return None
    fresh = model.state_dict(keep_vars=True)
    models = [(path, m) for path, m in model.named_modules() if isinstance(m, PreTrainedModel)]
    parts = {name_in_base(path, name) for path, inner in models for name in inner._modules}
    rebuilt = RebuiltModel(fresh, model, parts)
    if live_config.peft_type.value not in building.NOT_BUILT and not live_config.is_prompt_learning:
        with _repeated_blocks_hidden(
            model, None if in_full else view.plan.adapters[adapter].config
        ) as hidden:
            model = _add_adapter(model, view, adapter, rebuilt)
        rebuilt.parameters |= _repeated(rebuilt.parameters, hidden)
        rebuilt.scaling |= _repeated(rebuilt.scaling, hidden)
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


def rebuilt_for(view: ModelView, adapter: str) -> RebuiltModel | None:
    """As `rebuild`, but only once for each config. None until the base has been checked."""
    if (known := view.history.base) is None:
        return None
    if (key := rebuild_key(view, adapter)) not in known.rebuilt:
        known.rebuilt[key] = rebuild(view, adapter)
    rebuilt: RebuiltModel | None = known.rebuilt[key]
    return rebuilt


def is_reshaped_by_config(view: ModelView, adapter: str, rebuilt: RebuiltModel) -> bool:
    """Whether the script's settings give the base other tensors than it is stored with, such as fewer layers.

    A task's head and the vocabulary do not count: whoever loads an adapter is used to giving those.
    """
    stored, (changes, _) = stored_config(view, adapter), config_changes(view, adapter)
    if stored is None or not settings.computing_settings(changes):
        return False
    usual = {path: value for path, value in changes.items() if not settings.computing_settings({path: value})}
    try:
        config = settings.apply_changes(copy.deepcopy(stored.config), usual)
        as_stored = building.build(type(rebuilt.base), config).state_dict(keep_vars=True)
    except Exception:  # The class does not take the stored config without the script's settings.
        return False
    replaced = {name for tensor in view.plan.base.values() if tensor.is_replaced for name in tensor.names}

    def outline(tensors: Mapping[str, torch.Tensor]) -> object:
        kept = {name: tensor for name, tensor in tensors.items() if name not in replaced}
        return {name: tensor.shape for name, tensor in kept.items()}, len(set(map(id, kept.values())))

    return outline(as_stored) != outline(rebuilt.fresh)


def is_random(rebuilt: RebuiltModel, name: str) -> bool:
    """Whether transformers gives the tensor other values under another seed, if the files lack it."""
    path, _, attribute = name.rpartition(".")
    values = []
    with contextlib.suppress(Exception):  # An initialization may need more than the one module.
        module = rebuilt.base.get_submodule(path)
        module = getattr(module, "base_layer", getattr(module, "original_module", module))
        for seed in (1, 2):
            with building.undisturbed(seed), torch.no_grad():
                real = copy.deepcopy(module).to_empty(device="cpu")
                getattr(real, attribute).zero_()
                rebuilt.base._init_weights(real)
                values.append(getattr(real, attribute))
    return len(values) == 2 and not torch.equal(*values)


@contextlib.contextmanager
def _repeated_blocks_hidden(model: nn.Module, fields: Mapping[str, Any] | None) -> Iterator[dict[str, str]]:
    """Gives, by the path of each block that is taken out meanwhile, that of a block like it which stays.

    PEFT takes as long to adapt every block as the base takes to load. A LoRA whose config names no block
    does the same to blocks that are alike, so one of each kind tells all.
    """
    hidden: dict[str, str] = {}
    is_lora = fields is not None and fields["peft_type"] == "LORA" and not fields.get("layer_replication")
    with contextlib.ExitStack() as stack:
        if fields is not None and is_lora and all(map(_NAMES_NO_BLOCK.fullmatch, _selectors(fields))):
            chosen = fields.get("layers_to_transform")
            chosen = set(map(str, chosen if isinstance(chosen, list) else [chosen]))
            for path, blocks in _outermost_lists(model):
                stack.callback(blocks._modules.update, dict(blocks._modules))
                firsts: dict[object, str] = {}
                for index, block in blocks.named_children():
                    outline = [
                        (n, type(m), [p.shape for p in m.parameters(False)]) for n, m in block.named_modules()
                    ]
                    if (first := firsts.setdefault(repr((index in chosen, outline)), index)) != index:
                        hidden[f"{path}{index}."] = f"{path}{first}."
                        blocks.register_module(index, None)
        yield hidden


def _selectors(fields: Mapping[str, Any]) -> Iterator[str]:
    """The names and patterns by which the config tells modules apart."""
    for key in (SELECTING - {"layers_to_transform"}) | {"rank_pattern", "alpha_pattern"}:
        yield from [fields[key]] if isinstance(fields.get(key), str) else fields.get(key) or ()


def _outermost_lists(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.ModuleList]]:
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList):
            yield f"{prefix}{name}.", child
        else:
            yield from _outermost_lists(child, f"{prefix}{name}.")


def _repeated(found: Mapping[str, T], hidden: Mapping[str, str]) -> dict[str, T]:
    """What was `found` in the blocks that stayed, under its names in those that were `hidden`."""
    inside = {
        first: [name for name in found if name.removeprefix(PEFT_PREFIX).startswith(first)]
        for first in set(hidden.values())
    }
    return {
        _moved(name, first, block): found[name] for block, first in hidden.items() for name in inside[first]
    }


def _moved(name: str, first: str, block: str) -> str:
    prefix = PEFT_PREFIX if name.startswith(PEFT_PREFIX) else ""
    return prefix + block + name.removeprefix(prefix + first)


def _add_adapter(model: nn.Module, view: ModelView, adapter: str, rebuilt: RebuiltModel) -> nn.Module:
    fields, live = view.plan.adapters[adapter].config, view.model.peft_config[adapter]
    try:
        adapted: nn.Module = building.put_weightless_adapter(
            model, fields, adapter, custom_modules=getattr(live, "_custom_modules", None)
        )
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
