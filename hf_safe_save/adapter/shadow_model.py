"""A copy of a model's structure with no wrappers, no active hooks and no weights but those given.

PEFT's own code then runs on it as on a model in one process: it sees no wrapper's prefix, starts no
collective, and cannot change the live model or its config.
"""

from __future__ import annotations

import copy
import functools
import json
import tempfile
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
from torch import nn

from hf_safe_save.adapter.peft_root import Slot, plain_class, unwrap
from hf_safe_save.formats.adapter_config import config_text
from hf_safe_save.storage import names

PEFT_PREFIX = "base_model.model."

# Set on the instance by accelerate and torch.compile, and bound to the live module.
_BOUND = ("forward", "_old_forward", "_original_forward", "_hf_hook", "_compiled_call_impl")
_HOOKS = tuple(
    name for name, value in vars(nn.Module()).items() if "hooks" in name and isinstance(value, dict)
)


class ShadowModel(NamedTuple):
    model: Any
    # By live name.
    state: dict[str, torch.Tensor]
    # By the id of each live module.
    copies: dict[int, Any]


def placeholder(shape: tuple[int, ...], dtype: torch.dtype, value: float = 0) -> torch.Tensor:
    """Takes no memory and, unlike a meta tensor, allows every operation."""
    return torch.full((), value if dtype.is_floating_point else 0, dtype=dtype, device="cpu").expand(shape)


def build(modules: list[nn.Module], slots: list[Slot], values: Mapping[str, torch.Tensor]) -> ShadowModel:
    """`values` has a tensor for the source of every slot."""
    copies: dict[int, Any] = {}
    root = _copy(modules[0], copies)
    tensors: dict[str, torch.Tensor] = {}
    for slot in slots:
        if slot.source not in tensors:
            value = values[slot.source]
            tensors[slot.source] = nn.Parameter(value, requires_grad=False) if slot.is_parameter else value
        owner = copies[id(unwrap(modules[slot.module]))]
        (owner._parameters if slot.is_parameter else owner._buffers)[slot.attribute] = tensors[slot.source]
        # FSDP1 leaves its views as plain attributes.
        vars(owner).pop(slot.attribute, None)
    return ShadowModel(root, {slot.name: tensors[slot.source] for slot in slots}, copies)


def _copy(module: nn.Module, copies: dict[int, Any]) -> Any:
    module = unwrap(module)
    if id(module) in copies:
        return copies[id(module)]
    kind = plain_class(module)
    copied = copies[id(module)] = object.__new__(
        _without_finalizer(kind) if hasattr(kind, "__del__") else kind
    )
    fields = vars(copied)
    fields.update(vars(module))
    for name in _BOUND:
        fields.pop(name, None)
    for name in _HOOKS:
        fields[name] = OrderedDict()
    for name in ("peft_config", "_peft_config"):
        if isinstance(configs := fields.get(name), dict):
            fields[name] = copies.setdefault(id(configs), {key: copy.copy(c) for key, c in configs.items()})
    # Adaption prompts move inactive adapters in and out of this.
    if "_cached_adapters" in fields:
        fields["_cached_adapters"] = dict(fields["_cached_adapters"])
    fields["training"] = False
    fields["_parameters"] = {name: None for name, value in module._parameters.items() if value is None}
    fields["_buffers"] = dict(module._buffers)
    fields["_modules"] = {
        name: None if child is None else _copy(child, copies) for name, child in module._modules.items()
    }
    return copied


@functools.cache
def _without_finalizer(kind: Any) -> Any:
    """A copy shares its hook handles with the live module, and must not remove them when it goes."""
    return type(kind)(kind.__name__, (kind,), {"__del__": lambda self: None, "__module__": kind.__module__})


def key_prefix(model: Any) -> str:
    """transformers saves its own adapters under the names that a PeftModel would give them."""
    return "" if isinstance(model, peft.PeftModel) else PEFT_PREFIX


def file_tensors(
    model: Any,
    state_dict: Mapping[str, torch.Tensor],
    adapter: str,
    adapter_of: Mapping[str, str],
    embeddings: bool | str,
) -> dict[str, torch.Tensor]:
    """What stock PEFT would write into the adapter's file, by key. `model` is a shadow model."""
    config = model.peft_config[adapter]
    # Older PEFT tells adapters apart by substring, so it is shown one at a time.
    state = {name: tensor for name, tensor in state_dict.items() if adapter_of.get(name, adapter) == adapter}
    base, inference_mode = config.base_model_name_or_path, config.inference_mode
    # With no base to look up, "auto" asks the Hub nothing.
    config.base_model_name_or_path = None
    if config.is_prompt_learning and len(list(model.prompt_encoder[adapter].parameters())) == 1:
        # Such an encoder only looks up its one tensor, which is then saved and restored as it is.
        config.inference_mode = True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tensors = peft.get_peft_model_state_dict(
                model, state_dict=state, adapter_name=adapter, save_embedding_layers=embeddings
            )
    finally:
        config.base_model_name_or_path, config.inference_mode = base, inference_mode
    return {key_prefix(model) + key: tensor for key, tensor in tensors.items()}


def config_fields(model: Any, adapter: str) -> dict[str, Any]:
    """The config as stock PEFT writes it. Call `file_tensors` first: AdaLoRA sets `rank_pattern` there."""
    config = model.peft_config[adapter]
    fields = {
        key: sorted(value, key=str) if isinstance(value, set) else value
        for key, value in config.to_dict().items()
    }
    if isinstance(model, peft.PeftModel):
        base = model.base_model if config.is_prompt_learning else model.base_model.model
        fields["inference_mode"] = True
        if fields["base_model_name_or_path"] is None:
            fields["base_model_name_or_path"] = vars(base).get("name_or_path") or None
        if config.task_type is None:
            fields["auto_mapping"] = {
                "base_model_class": type(base).__name__,
                "parent_library": type(base).__module__,
            }
    parsed: dict[str, Any] = json.loads(config_text(fields))
    return parsed


def saved_config(model: Any, adapter: str) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The fields of adapter_config.json, and by name the other files that saving the config writes.

    A framework's subclass of the config may keep its own fields out of PEFT's file, and in one of its own.
    """
    config, fields = copy.copy(model.peft_config[adapter]), config_fields(model, adapter)
    if getattr(config.save_pretrained, "__func__", None) is peft.PeftConfig.save_pretrained:
        return fields, {}
    with tempfile.TemporaryDirectory() as scratch:
        config.save_pretrained(scratch)
        paths = (path for path in Path(scratch).rglob("*") if path.is_file())
        files = {path.relative_to(scratch).as_posix(): path.read_bytes() for path in paths}
    theirs = json.loads(files.pop(names.CONFIG)) if names.CONFIG in files else fields
    # The live values stay: they are what the save is proven against, and PEFT's writer reorders patterns.
    return {key: fields.get(key, value) for key, value in theirs.items()}, files
