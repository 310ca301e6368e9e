"""The weights on this machine of the base that an adapter names, under the names that loading gives them."""

from __future__ import annotations

import copy
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from hf_safe_save.adapter.base_model import base_model_of, locate
from hf_safe_save.adapter.live_base import sample_of
from hf_safe_save.adapter.rebuilt_model import Rebuilt, rebuild
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.distributed import host_memory
from hf_safe_save.formats.fingerprint import FLOATS, Sample, agree, in_fixed_shuffle, stored_sample
from hf_safe_save.formats.tensors import FROM_TORCH, StoredTensor, mapped

TORCH_TYPES = {name: getattr(torch, kind) for kind, name in FROM_TORCH.items() if hasattr(torch, kind)}
# Tensors that transformers joins or splits on load must be read whole. This much is, and no more.
_CONVERTED_BYTES = 64 << 20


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


# The fields of a model's config that change what it computes and none of its tensors.
_ARITHMETIC = re.compile(
    r"(?!.*(dropout|loss|checkpoint|init))"
    r"(.*(rope|rotary|_eps|softcap|scal(e|ing|ar)|multiplier|sliding_window|per_tok|activation).*"
    r"|hidden_act)"
)


class Comparison:
    """`samples` has those of the live base that could be read, by their names in the base."""

    def __init__(self, view: ModelView, adapter: str, samples: dict[str, Sample]) -> None:
        self._view, self._tensors, self.live = view, view.plan.base, samples
        base, fields = base_model_of(view.model), view.plan.adapters[adapter].config
        self.location = locate(base, fields)
        folder = self.location.folder if self.location else None
        self.rebuilt = rebuild(view, adapter, folder)
        has_quantizer = getattr(getattr(base, "config", None), "quantization_config", None) is not None
        self.is_quantized = has_quantizer or any(tensor.is_quantized for tensor in self._tensors.values())
        self.live_settings = dict(_settings_in(base.config.to_dict())) if self.rebuilt else {}
        # What loading gives, where that is known, and the tensors that it takes from the file as they are.
        self.stored: dict[str, Sample] = {}
        self.files: dict[str, StoredTensor] = {}
        # Tensors that loading draws at random, or gives other values.
        self.drawn: set[str] = set()
        self.differing: set[str] = set()
        # Tensors that only one of the two models has, or that have other shapes; and fields of the config.
        self.misfits: set[str] = set()
        self.settings: list[str] = []
        # Tensors that are their own here, and that loading ties to another.
        self.untied: set[str] = set()
        # Why nothing was compared, if that is so.
        self.obstacle: str | None = None
        if self.location is None:
            self.obstacle = "its weights are neither in a folder nor in the Hub's cache"
        elif self.rebuilt is None:
            self.obstacle = "it cannot be built from its config"
        else:
            try:
                self._compare(Source(self.location.tensors, base, self.rebuilt.fresh), self.rebuilt, base)
            except Exception as error:  # It runs transformers' own renaming. No run must end over this.
                self.obstacle = f"its files cannot be read as transformers reads them ({error!r:.200})"
        if len(self.drawn) > len(self._tensors) / 2:
            self.obstacle = "most of its tensors have other names in its files"
        if self.obstacle:
            self.drawn, self.differing, self.misfits, self.stored, self.files = set(), set(), set(), {}, {}

    def dtype(self) -> str | None:
        """Of most of the base's weights."""
        sizes: Counter[torch.dtype] = Counter()
        for tensor in self._tensors.values():
            shape, dtype = self._view.plan.kinds[tensor.live]
            sizes[dtype] += math.prod(shape)
        if self.is_quantized:
            return "quantized"
        return host_memory.dtype_name(sizes.most_common()[0][0]) if sizes else None

    def is_frozen(self, name: str) -> bool:
        tensor = self._tensors[name]
        return not tensor.is_replaced and tensor.live not in self._view.history.trained

    def _compare(self, source: Source, rebuilt: Rebuilt, base: Any) -> None:
        plan, absent = self._view.plan, []
        for name, tensor in self._tensors.items():
            origins = [origin for alias in tensor.names for origin in rebuilt.origins.get(alias, ())]
            # Loading does not tie what the file has twice.
            origins.sort(key=lambda origin: origin not in tensor.names)
            found = next((origin for origin in origins if origin in source), None)
            shape, is_parameter = plan.kinds[tensor.live][0], plan.slots[tensor.live].is_parameter
            sample = source.sample(found) if found else None
            if sample is not None and (sample.shape == shape or tensor.is_quantized):
                self.stored[name] = sample
                self.files.update({name: source.plain[found]} if found in source.plain else {})
            if tensor.is_replaced or tensor.is_quantized:
                continue
            if found not in (None, *tensor.names) and origins[0] in tensor.names:
                self.untied.add(name)
            is_vocabulary = tensor.is_embedding and shape[:1] == (plan.embedding_rows,)
            if not origins or (rebuilt.fresh[origins[0]].shape != shape and not is_vocabulary):
                self.misfits.update([name] if is_parameter else [])
            elif not self.is_frozen(name):
                continue
            elif found is None:
                absent += [name] if is_parameter else []
            elif sample and sample.shape != shape:
                self.drawn.add(name)
            elif sample and name in self.live and not agree(self.live[name].values, sample.values):
                self.differing.add(name)
        self.drawn.update(name for name in absent if self._is_drawn(name, source, base))
        self.misfits.update(self._lacking(rebuilt, base))
        if self.is_quantized:
            # Quantizers add, fuse and drop tensors as they like.
            self.misfits.clear()
        stored, live = dict(_settings_in(rebuilt.config)), self.live_settings
        # A field that the script added counts only inside one that the stored config has, such as rope's.
        keys = [key for key in live if key in stored or key.rpartition(".")[0] in stored]
        self.settings = [
            f"{k} is {live[k]} and not {stored.get(k)}" for k in keys if live[k] != stored.get(k)
        ]

    def _is_drawn(self, name: str, source: Source, base: Any) -> bool:
        """For a tensor whose name the file lacks. Loading may compute it, or know it by an older name."""
        computed = [*(base._keys_to_ignore_on_load_missing or ()), *(base._keys_to_ignore_on_save or ())]
        if any(re.search(pattern, name) for pattern in computed):
            return False
        # It may be quantized in the file, or stored as LayerNorm.gamma and weight_g once were.
        module, prefix = re.sub(r"\.(parametrizations\..*|\w+)$", "", name), f"{base.base_model_prefix}."
        if any(
            key.removeprefix(prefix).startswith(f"{module.removeprefix(prefix)}.") for key in source.unclaimed
        ):
            return False
        live = self.live.get(name)
        if live is None or not np.nanstd(live.values) > 0:
            return True
        alike = (t for t in source.unclaimed.values() if t.shape == live.shape and t.dtype in FLOATS)
        return not any(agree(live.values, stored_sample(tensor).values) for tensor in alike)

    def _lacking(self, rebuilt: Rebuilt, base: Any) -> Iterator[str]:
        names = {alias for tensor in self._tensors.values() for alias in tensor.names}
        paths = {name[: match.start()] for name in names for match in re.finditer(r"\.", name)}
        # A pooler or a vision tower that was left out on purpose changes nothing that the rest computes.
        dropped = tuple(f"{part}." for part in rebuilt.parts - paths if not _holds(base, part))
        for name, origins in rebuilt.origins.items():
            is_parameter = isinstance(rebuilt.fresh[origins[0]], torch.nn.Parameter)
            if is_parameter and name not in names and not name.startswith(dropped):
                yield name


def _holds(base: Any, path: str) -> bool:
    try:
        return base.get_submodule(path) is not None
    except AttributeError:
        return False


def _settings_in(
    config: Mapping[str, Any], prefix: str = "", counts: bool = False
) -> Iterator[tuple[str, str]]:
    """The fields of a model's config that change its arithmetic, as text, by their paths."""
    for key, value in config.items():
        is_arithmetic = counts or bool(_ARITHMETIC.fullmatch(str(key)))
        if isinstance(value, dict) and key != "quantization_config":
            yield from _settings_in(value, f"{prefix}{key}.", is_arithmetic)
        elif is_arithmetic and isinstance(value, (str, int, float, list, type(None))):
            yield f"{prefix}{key}", repr(float(value) if type(value) is int else value)[:100]
