"""Picks one adapter's tensors out of a source, under the keys that PEFT saves."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial

from hf_safe_save.checks import methods
from hf_safe_save.checks.adapter_config import AdapterConfig
from hf_safe_save.checks.keys import PREFIX, Key, parse_key
from hf_safe_save.checks.subject import BaseHint
from hf_safe_save.formats.weights import are_of_a_head
from hf_safe_save.recovery.lazy_tensor import LazyTensor, as_array, as_bytes
from hf_safe_save.recovery.salvage import DEFAULT_ADAPTER, Goal
from hf_safe_save.recovery.sources import Source, unusable

# What a live model calls the tensors of prompt learning. The other methods save their encoder's output.
_PROMPT_KEYS = {
    "prompt_encoder.embedding.weight": methods.PROMPT,
    "prompt_encoder.prefix_task_cols": "prefix_task_cols",
    "prompt_encoder.prefix_task_rows": "prefix_task_rows",
}
_SAVES_ITS_EMBEDDING = ("PROMPT_TUNING", "PREFIX_TUNING", "MULTITASK_PROMPT_TUNING")
_NEVER_SAVED = re.compile(r"\.ranknum(\.|$)|^word_embeddings\.|\.token_adapter\.base_layer\.")


def adapters_in(source: Source, config: AdapterConfig, hint: BaseHint) -> set[str]:
    """The names that the source's keys give away."""
    keys = source.tensors.keys() - methods.inner_copies(source.tensors)
    return {name for key in keys if (name := parse_key(key, config, hint).adapter)}


def _check_place(source: Source, goal: Goal) -> None:
    """Refuses keys that fit the base either with the path in front of them or without it."""
    config, expected = goal.config, goal.salvage.names
    for key in source.tensors:
        parsed = parse_key(key, config, goal.hint)
        if parsed.submodule and parsed.name not in expected and methods.split(parsed.name, config.prefix):
            path = parsed.submodule[:80]
            raise unusable(
                f"Its keys have {path}. in front of PEFT's prefix, which may be a part of the base or a "
                f"wrapper around it. If it is a part, remove it from the keys and load the adapter into that "
                "part alone. If it is a wrapper, remove it too, or pass --config with a "
                "base_model_name_or_path that names the wrapped model's folder on this machine.",
                source.path,
            )


def select(source: Source, adapter: str, goal: Goal) -> dict[str, LazyTensor]:
    """The tensors that PEFT would have saved for the adapter that the source calls `adapter`."""
    if source.record:
        return dict(source.tensors)
    if not goal.salvage.has_digests:
        _check_place(source, goal)
    config, hint, expected = goal.config, goal.hint, goal.salvage.names
    if config.method == "XLORA" and not source.is_adapter_file:
        raise unusable("An X-LoRA adapter cannot be picked out of a model's state.", source.path)
    copies = methods.inner_copies(source.tensors)
    keys = {
        k: parse_key(k, config, hint, (adapter, DEFAULT_ADAPTER)) for k in source.tensors if k not in copies
    }
    has_base = not source.is_adapter_file and _holds_the_base(keys, source, config)
    is_named = any(parsed.adapter for parsed in keys.values()) and not source.is_adapter_file
    chosen: dict[str, LazyTensor] = {}
    for key, parsed in keys.items():
        name, tensor = _saved_name(parsed.name, config), source.tensors[key]
        if parsed.adapter not in (None, adapter) or (_NEVER_SAVED.search(name) and name not in expected):
            continue
        if (
            methods.is_redundant(name)
            and name not in expected
            and not (source.is_adapter_file and tensor.size)
        ):
            continue
        # Among live keys, a saved module without an adapter's name is the base's own.
        is_saved = not (is_named and has_base) and _is_saved_module(name, config)
        is_own = parsed.adapter or is_saved or key in source.trained or methods.split(name, config.prefix)
        is_outside = name == PREFIX + key and not methods.is_embedding(key)
        if is_outside and not (parsed.adapter or is_saved or methods.split(name, config.prefix)):
            # Outside the PEFT model, as a value head is.
            if source.is_adapter_file:
                chosen[key] = tensor
            continue
        if not is_own and has_base and name not in expected and not _peft_saves(name, tensor, goal):
            continue
        chosen[name] = _reconcile(name, chosen[name], tensor, source) if name in chosen else tensor
    # Beside keys that were right as they stood, PEFT's spare copies stay too.
    chosen |= {
        k: source.tensors[k] for k, plain in copies.items() if plain in chosen and source.tensors[k].size
    }
    for name, plain in methods.inner_copies(expected).items():
        if name not in chosen and plain in chosen and ".modules_to_save." in name:
            chosen[name] = chosen[plain]
    if encoder := [name for name in chosen if name.startswith("prompt_encoder.")]:
        if methods.PROMPT not in chosen or config.fields.get("prefix_projection"):
            reason = (
                f"{config.method} saves the output of its encoder, and this has only the encoder's weights."
            )
            raise unusable(reason, source.path)
        chosen = {name: tensor for name, tensor in chosen.items() if name not in encoder}
    return _without_pruned_ranks(chosen, config) if is_named and config.method == "ADALORA" else chosen


def _saved_name(name: str, config: AdapterConfig) -> str:
    if config.method in _SAVES_ITS_EMBEDDING and not config.fields.get("prefix_projection"):
        return _PROMPT_KEYS.get(name, name)
    # Each module refers to what the method keeps once.
    found = methods.split(name, config.prefix)
    shared = methods.SHARED.get(config.method or "", (None, ()))[1]
    if found and (found.part in shared or found.part.startswith("tinylora_v.")):
        return f"base_model.{found.part}"
    return name


def _is_saved_module(name: str, config: AdapterConfig) -> bool:
    return any(f"{listed}." in name for listed in config.names("modules_to_save"))


def _holds_the_base(keys: Mapping[str, Key], source: Source, config: AdapterConfig) -> bool:
    """Otherwise the source has only what was trained or what PEFT chose, and all of it is wanted."""
    return any(
        key not in source.trained
        and not parsed.adapter
        and not are_of_a_head([key])
        and key.endswith(".weight")
        and (len(source.tensors[key].shape) > 1 or source.tensors[key].shape == (0,))
        and not (methods.split(parsed.name, config.prefix) or methods.is_embedding(parsed.name))
        and not _is_saved_module(parsed.name, config)
        for key, parsed in keys.items()
    )


def _peft_saves(name: str, tensor: LazyTensor, goal: Goal) -> bool:
    """Whether PEFT puts this tensor of the base into an adapter's file."""
    config, expected = goal.config, goal.salvage.names
    if name.endswith(".bias"):
        bias = config.text("bias") or "none"
        return bias == "all" or (bias.endswith("_only") and name.endswith(".base_layer.bias"))
    if not methods.is_embedding(name):
        return False
    if vocabulary := goal.hint.size("vocab_size"):
        is_resized = tensor.shape[:1] != (vocabulary,) and tensor.shape != (0,)
        is_targeted = ".base_layer." in name and config.method != "TRAINABLE_TOKENS"
        return is_resized or (is_targeted and not expected)
    # Nothing says whether the vocabulary was resized, and leaving resized embeddings out would lose them.
    return not expected and tensor.shape != (0,)


def _reconcile(name: str, first: LazyTensor, second: LazyTensor, source: Source) -> LazyTensor:
    """Two keys for one tensor, as in a file that mixes conventions."""
    if not first.size or not second.size:
        return first if first.size else second
    if first[:2] != second[:2] or first.read() != second.read():
        raise unusable(
            f"It has two keys for {name}, with different values, and nothing says which is right.",
            source.path,
        )
    return first


def _without_pruned_ranks(tensors: dict[str, LazyTensor], config: AdapterConfig) -> dict[str, LazyTensor]:
    """AdaLoRA keeps every rank in the live model, and saves those that its masks keep."""
    for pattern, mask in config.mapping("rank_pattern").items():
        module = PREFIX + pattern.partition(".lora_E")[0]
        for part, axis in (("lora_A", 0), ("lora_B", 1), ("lora_E", 0)):
            tensor = tensors.get(f"{module}.{part}")
            if (
                tensor
                and isinstance(mask, list)
                and len(tensor.shape) == 2
                and tensor.shape[axis] == len(mask)
            ):
                kept = [index for index, keep in enumerate(mask) if keep]
                shape = (len(kept), tensor.shape[1]) if axis == 0 else (tensor.shape[0], len(kept))
                tensors[f"{module}.{part}"] = tensor._replace(
                    shape=shape, read=partial(_take, tensor, kept, axis)
                )
    return tensors


def _take(tensor: LazyTensor, indices: list[int], axis: int) -> memoryview:
    return as_bytes(as_array(tensor.read(), tensor.dtype, tensor.shape).take(indices, axis))
