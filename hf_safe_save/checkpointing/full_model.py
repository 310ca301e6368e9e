"""A model's own weights, beside or without adapters: whether a folder holds them all, and loading them.

It goes by names and shapes, which need no collective and read only the files' headers.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_safe_save.adapter.peft_root import names_of, unwrap
from hf_safe_save.base.finding import BaseName
from hf_safe_save.base.keys import KeyMap, conversions_of, read_stored
from hf_safe_save.distributed.coordinator import global_rank
from hf_safe_save.findings import Code, Finding, error, warning
from hf_safe_save.formats.tensors import TO_TORCH, StoredTensor, mapped
from hf_safe_save.formats.weights import model_weights_in, open_tensors, tensors_of_state
from hf_safe_save.optimizer.live import Parameters
from hf_safe_save.storage import atomic, layout, names

Shape = tuple[int, ...]


class _Home(NamedTuple):
    """A module of which a folder may be the save: the model, or a transformers model inside a wrapper."""

    prefix: str
    # What `KeyMap` needs of it, and no reference to its weights.
    loader: Any
    # Patterns of the names that its `save_pretrained` leaves out.
    unsaved: list[str]


class Outline:
    """The names and shapes that a model has now. It is plain data, so a thread may use it later."""

    def __init__(self, model: nn.Module) -> None:
        parameters = Parameters(model)
        held = {name: parameters.local_shard(name) for name in parameters.slots}
        self.shapes = {name: tuple(shard.shape) for name, shard in held.items()}
        self._trained = {name for name, shard in held.items() if shard.trainable}
        self._sources = {name: slot.source for name, slot in parameters.slots.items()}
        modules = dict(zip(names_of(parameters.modules), parameters.modules, strict=True))
        models = {name: module for name, module in modules.items() if isinstance(module, PreTrainedModel)}
        outermost = [
            n for n in models if not any(n != other and n.startswith(_dotted(other)) for other in models)
        ]
        self._homes = [_home(name, modules[name]) for name in dict.fromkeys([*outermost, ""])]
        # A quantized weight is stored packed, and under several keys.
        self._is_quantized = any(getattr(inner, "hf_quantizer", None) for inner in models.values())
        self._renames = any(map(_changes_own_state, parameters.modules))

    def problems_in(self, folder: Path, *, is_stock: bool) -> list[Finding]:
        """Empty also if `folder` has no weights. `is_stock` is whether no code of the script's saved them."""
        if not (files := layout.full_model_files(folder)):
            return []
        stored = tensors_of_state(files[0])
        home, keys = self._best_home(stored)
        written = dict(self._written_shapes(stored, home, keys))
        empty = [
            name for name, shape in written.items() if math.prod(self.shapes[name]) and not math.prod(shape)
        ]
        misshapen = [
            f"{name} {list(shape)}, not {list(self.shapes[name])}"
            for name, shape in written.items()
            if sorted(shape) != sorted(self.shapes[name]) and name not in empty and not self._is_quantized
        ]
        present = {self._sources[name] for name in written}
        absent = {
            self._sources[name]: name
            for name in self.shapes
            if name.startswith(home.prefix)
            and self._sources[name] not in present
            and not any(re.search(pattern, name.removeprefix(home.prefix)) for pattern in home.unsaved)
        }
        missing = list(absent.values())
        # Where the names are of the model's own choosing, only the amount can be compared.
        has_own_names = (
            self._renames or self._is_quantized or not (is_stock or (folder / names.MODEL_CONFIG).exists())
        )
        other = sum(math.prod(stored[key].shape) for key in keys.unclaimed.values())
        if has_own_names and other >= sum(math.prod(self.shapes[name]) for name in missing):
            missing = []
        is_meant = (self._renames or not is_stock) and bool(written) and self._trained.isdisjoint(missing)
        cause = "Likely cause: they were saved from a sharded model without gathering."
        found = [
            error(
                Code.NOT_GATHERED, f"{len(empty)} of the model's tensors are empty. {cause}", tensors=empty
            ),
            error(
                Code.SHAPE_MISMATCH,
                f"{len(misshapen)} tensors have another shape than the model's.",
                tensors=misshapen,
            ),
            warning(
                Code.TENSORS_MISSING,
                "The script's own save leaves out frozen tensors, so the folder alone does not load.",
                tensors=missing,
            )
            if is_meant
            else error(
                Code.TENSORS_MISSING,
                f"{len(missing)} of the model's tensors are not in its files.",
                tensors=missing,
            ),
        ]
        return [finding for finding in found if finding.tensors]

    def tensors_in(self, folder: Path, *, only_renamed: bool) -> Iterator[tuple[str, torch.Tensor]]:
        """By their names in the model. With `only_renamed`, those that are stored under another name."""
        stored = model_weights_in(folder)
        home, keys = self._best_home(stored)
        for name, key in keys.plain.items():
            if not (only_renamed and home.prefix + name == key) and stored[key].size:
                yield home.prefix + name, read_stored(stored[key])
        for conversion in {conversion.names: conversion for conversion in keys.conversions.values()}.values():
            yield from ((home.prefix + n, t) for n, t in conversion.run(stored, home.loader).items())
        if (head := folder / names.VALUE_HEAD).is_file():
            yield from (
                (key, read_stored(t)) for key, t in open_tensors(head).tensors.items() if key in self.shapes
            )

    def _best_home(self, stored: Mapping[str, StoredTensor]) -> tuple[_Home, KeyMap]:
        def keys_for(home: _Home) -> KeyMap:
            fresh = {
                name.removeprefix(home.prefix): None for name in self.shapes if name.startswith(home.prefix)
            }
            return KeyMap(stored, home.loader, fresh)

        return min(
            ((home, keys_for(home)) for home in reversed(self._homes)),
            key=lambda pair: len(pair[1].unclaimed),
        )

    def _written_shapes(
        self, stored: Mapping[str, StoredTensor], home: _Home, keys: KeyMap
    ) -> Iterator[tuple[str, Shape]]:
        def weightless(tensor: StoredTensor) -> torch.Tensor:
            return torch.empty(tensor.shape, dtype=getattr(torch, TO_TORCH[tensor.dtype]), device="meta")

        yield from ((home.prefix + name, tuple(stored[key].shape)) for name, key in keys.plain.items())
        for conversion in {conversion.names: conversion for conversion in keys.conversions.values()}.values():
            own = [home.prefix + name for name in conversion.names if home.prefix + name in self.shapes]
            try:
                made = conversion.run(stored, home.loader, weightless)
                shapes = {name: tuple(made[name.removeprefix(home.prefix)].shape) for name in own}
            except Exception:  # Its parts do not fit together, or it needs their values.
                count = sum(math.prod(stored[key].shape) for key in conversion.keys)
                is_all = count == sum(math.prod(self.shapes[name]) for name in own)
                shapes = {name: self.shapes[name] if is_all else (count,) for name in own}
            yield from shapes.items()


def load_weights(model: nn.Module, folder: Path, *, only_renamed: bool = False) -> None:
    """Each rank calls this by itself, and keeps its own part of each tensor."""
    parameters = Parameters(model)
    for name, tensor in Outline(model).tensors_in(folder, only_renamed=only_renamed):
        if name in parameters.slots and (held := parameters.local_shard(name)).shape == tensor.shape:
            held.assign(tensor, global_rank())


def describe_origin(model: nn.Module, directory: Path) -> str | None:
    """Tells the weights that the model was loaded from. None if they are not here, or are a run's own."""
    name = getattr(getattr(unwrap(model), "config", None), "_name_or_path", None)
    with contextlib.suppress(OSError, ValueError):
        folder = BaseName(name).find() if name and isinstance(name, str) else None
        if (
            folder
            and not layout.is_checkpoint(folder)
            and not layout.real(folder).is_relative_to(layout.real(directory))
        ):
            stored = model_weights_in(folder)
            # Several, as one model may differ from another in only some of its layers.
            matrices = sorted(key for key, tensor in stored.items() if len(tensor.shape) > 1 and tensor.size)
            chosen = [stored[key] for key in matrices[:: max(len(matrices) // 8, 1)]]
            sample = b"".join(mapped(tensor).reshape(-1)[:256].tobytes() for tensor in chosen)
            return f"weights with the digest {atomic.digest_of(sample)[:8]}" if sample else None
    return None


def _dotted(name: str) -> str:
    return f"{name}." if name else ""


def _home(name: str, module: Any) -> _Home:
    is_model = isinstance(module, PreTrainedModel)
    conversions = getattr(module, "_weight_conversions", None)
    loader = SimpleNamespace(
        base_model_prefix=getattr(module, "base_model_prefix", ""),
        config=getattr(module, "config", None),
        _checkpoint_conversion_mapping=getattr(module, "_checkpoint_conversion_mapping", None),
        _weight_conversions=conversions_of(module) if is_model and conversions is None else conversions,
    )
    unsaved = [f"^{re.escape(key)}$" for key in getattr(module, "_keys_to_ignore_on_save", None) or ()]
    # A backend may have made two tensors of a tied one.
    is_tied = getattr(loader.config, "tie_word_embeddings", False)
    return _Home(
        _dotted(name), loader, unsaved + list((is_tied and getattr(module, "_tied_weights_keys", None)) or ())
    )


def _changes_own_state(module: nn.Module) -> bool:
    """Whether code that is not torch's has a hand in its `state_dict`."""
    method = vars(module).get("state_dict", type(module).state_dict)
    functions = [method, *(getattr(hook, "func", hook) for hook in module._state_dict_hooks.values())]
    return not all(
        (getattr(function, "__module__", None) or "").startswith("torch.") for function in functions
    )
