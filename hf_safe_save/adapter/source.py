"""The weights on this machine of the base that an adapter names, under the names that loading gives them."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hf_safe_save.adapter.sampling import sample_of
from hf_safe_save.adapter.vocabulary import config_file
from hf_safe_save.formats.fingerprint import Sample, in_fixed_shuffle
from hf_safe_save.formats.model_weights import FLOATS, mapped, model_weights_in, stored_sample
from hf_safe_save.formats.tensors import FROM_TORCH, StoredTensor

TORCH_TYPES = {name: getattr(torch, kind) for kind, name in FROM_TORCH.items() if hasattr(torch, kind)}
# Tensors that transformers joins or splits on load must be read whole. This much is, and no more.
_CONVERTED_BYTES = 64 << 20


class Location(NamedTuple):
    name: str
    folder: Path
    tensors: dict[str, StoredTensor]


def locate(base: Any, fields: Mapping[str, Any]) -> Location | None:
    """In a folder or the Hub's cache. `base` is the live base model, and `fields` an adapter's config."""
    named, loaded = fields.get("base_model_name_or_path"), getattr(base, "name_or_path", None)
    commit = getattr(getattr(base, "config", None), "_commit_hash", None)
    for name, revision in ((named, fields.get("revision")), (loaded, commit)):
        config = config_file(str(name), revision) if name else None
        if config is not None and (tensors := model_weights_in(config.parent)):
            return Location(str(name), config.parent, tensors)
    return None


def as_tensor(stored: StoredTensor, index: Any = ..., frame: tuple[int, ...] | None = None) -> torch.Tensor:
    """The part that `index` selects from the tensor viewed as `frame`. It may be a view of the file."""
    return torch.from_numpy(mapped(stored).reshape(frame or stored.shape)[index].view(_signed(stored))).view(
        TORCH_TYPES[stored.dtype]
    )


def _signed(stored: StoredTensor) -> str:
    return f"<i{TORCH_TYPES[stored.dtype].itemsize}"


class Source:
    """`fresh` is the state dict of a new base model without weights, and `base` the live one."""

    def __init__(self, stored: Mapping[str, StoredTensor], base: Any, fresh: Mapping[str, Any]) -> None:
        # Tensors that are loaded as they are stored.
        self.plain: dict[str, StoredTensor] = {}
        # Tensors that transformers computes from stored ones, with a sample unless that costs too much.
        self.converted: dict[str, Sample | None] = {}
        # Stored tensors that are neither, by the name that they would have.
        self.unclaimed: dict[str, StoredTensor] = {}
        groups: dict[str, list[tuple[str, str, Any]]] = {}
        rename = _renamer(base, fresh)
        for key in sorted(stored, key=_natural):
            name, pattern, converter = rename(key)
            if name not in fresh:
                self.unclaimed[name] = stored[key]
            elif converter is None:
                self.plain[name] = stored[key]
            else:
                groups.setdefault(name, []).append((key, pattern, converter))
        budget = _CONVERTED_BYTES
        for name in in_fixed_shuffle(groups):
            targets = groups[name][0][2].target_patterns
            self.converted.update(dict.fromkeys(name.replace(targets[0], other) for other in targets))
            size = sum(stored[key].size for key, *_ in groups[name])
            if size <= budget and all(stored[key].dtype in FLOATS for key, *_ in groups[name]):
                budget -= size
                self.converted.update(_converted(name, groups[name], stored, base))

    def __contains__(self, name: str) -> bool:
        return name in self.plain or name in self.converted

    def sample(self, name: str) -> Sample | None:
        """None if the values cannot be had: they are quantized, or cost too much to convert."""
        stored = self.plain.get(name)
        if stored is None:
            return self.converted[name]
        return stored_sample(stored) if stored.dtype in FLOATS else None


def _natural(key: str) -> list[tuple[int, int, str]]:
    """Experts are joined in this order."""
    return [(0, int(part), "") if part.isdigit() else (1, 0, part) for part in key.split(".")]


def _renamer(base: Any, fresh: Mapping[str, Any]) -> Callable[[str], tuple[str, Any, Any]]:
    """Gives a stored key's name in the model, and the pattern and converter that transformers applies."""
    prefix, steps = (
        f"{base.base_model_prefix}.",
        copy.deepcopy(getattr(base, "_weight_conversions", None) or []),
    )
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


def _converted(
    name: str, group: list[tuple[str, str, Any]], stored: Mapping[str, StoredTensor], base: Any
) -> Iterator[tuple[str, Sample]]:
    converter = copy.deepcopy(group[0][2])
    for key, pattern, _ in group:
        converter.add_tensor(name, key, pattern, as_tensor(stored[key]))
    try:
        tensors = converter.convert(name, model=base, config=base.config)
    except Exception:  # Some conversions need more than loading leaves behind. They go unchecked.
        return
    for target, tensor in tensors.items():
        yield target, sample_of(tensor[0] if isinstance(tensor, list) else tensor)
