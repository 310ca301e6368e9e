"""Which tensors of a base's files transformers loads into which tensors of the model, and reading them."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from hf_safe_save.formats.tensors import TO_TORCH, StoredTensor, mapped


def read_stored(stored: StoredTensor, index: Any = ..., frame: tuple[int, ...] | None = None) -> torch.Tensor:
    """The part that `index` selects from the tensor viewed as `frame`. It may be a view of the file."""
    dtype, selected = (
        getattr(torch, TO_TORCH[stored.dtype]),
        mapped(stored).reshape(frame or stored.shape)[index],
    )
    return torch.from_numpy(selected.view(f"<i{dtype.itemsize}")).view(dtype)


def conversions_of(model: Any) -> list[Any]:
    """The renamings and converters that transformers applies when it loads a model of this class."""
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:  # Before version 5, transformers converts no tensors.
        return []
    return list(get_model_conversion_mapping(model))


class Conversion(NamedTuple):
    """Stored tensors that transformers joins, splits or reshapes as it loads."""

    # The tensors of the model that they become.
    names: tuple[str, ...]
    # Each key, with the converter's pattern that it matches.
    keys: dict[str, str]
    converter: Any

    def run(
        self, stored: Mapping[str, Any], base: Any, read: Callable[[Any], torch.Tensor] = read_stored
    ) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.keys.items():
            converter.add_tensor(self.names[0], key, pattern, read(stored[key]))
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
        # bitsandbytes' converter is given every weight, and passes on one that has no scales beside it.
        for name, (_, own, converter) in list(self.conversions.items()):
            if len(own) == 1 and all("bitsandbytes" in type(op).__module__ for op in converter.operations):
                (self.plain[name],) = self.conversions.pop(name).keys

    def keys_of(self, name: str) -> list[str]:
        """Empty if the files lack the tensor."""
        if name in self.conversions:
            return list(self.conversions[name].keys)
        return [self.plain[name]] if name in self.plain else []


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
