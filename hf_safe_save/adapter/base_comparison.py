"""How the live base model differs from the stored one.

This only finds the differences. `base_check` decides what to do about them.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hf_safe_save.adapter.base_model import base_model_of
from hf_safe_save.adapter.live_base import differs_beyond_casts
from hf_safe_save.adapter.stored_base import RebuiltModel, StoredWeights, find_base_files, is_random, rebuild
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.base.keys import read_stored
from hf_safe_save.distributed import host_memory
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.formats.fingerprint import (
    FLOATS,
    Sample,
    agree,
    is_rounded_from,
    rounding_of,
    stored_sample,
)
from hf_safe_save.formats.tensors import StoredTensor

_BLOCK_ELEMENTS = 1 << 22


class Comparison:
    """Sorts the live base's tensors by what loading gives in their place. Only the leader makes one.

    Tensors go by their names in the base. `samples` has those of the live tensors that could be read.
    """

    def __init__(self, view: ModelView, adapter: str, samples: dict[str, Sample]) -> None:
        self.view, self._tensors, self.live = view, view.plan.base, samples
        base, files = base_model_of(view.model), find_base_files(view, adapter)
        self.base_name = files.name if files else None
        self.rebuilt = rebuild(view, adapter)
        has_quantizer = getattr(getattr(base, "config", None), "quantization_config", None) is not None
        self.is_quantized = has_quantizer or any(tensor.is_quantized for tensor in self._tensors.values())
        # What loading gives, where that is known, and the tensors that it takes from the file as they are.
        self.stored: dict[str, Sample] = {}
        self.in_files: dict[str, StoredTensor] = {}
        # Tensors that loading draws at random, or gives other values.
        self.drawn: set[str] = set()
        self.differing: set[str] = set()
        # Tensors that only one of the two models has, or that have other shapes.
        self.misfits: set[str] = set()
        # Tensors that are their own here, and that loading ties to another.
        self._untied: set[str] = set()
        # Why nothing was compared, if that is so.
        self.obstacle: str | None = None
        if files is None:
            self.obstacle = "its weights are neither in a folder nor in the Hub's cache"
        elif self.rebuilt is None:
            self.obstacle = "it cannot be built from its config"
        else:
            try:
                self._compare(StoredWeights(files.tensors, base, self.rebuilt.fresh), self.rebuilt, base)
            except Exception as error:  # It runs transformers' own renaming. No run must end over this.
                self.obstacle = f"its files cannot be read as transformers reads them ({error!r:.200})"
        if len(self.drawn) > len(self._tensors) / 2:
            self.obstacle = "most of its tensors have other names in its files"
        if self.obstacle:
            self.drawn, self.differing, self.misfits, self.stored, self.in_files = set(), set(), set(), {}, {}

    def embeddings(self) -> dict[str, list[Any]]:
        """Where the stored embeddings lie whose samples agree, as JSON for `is_embedding_edited`."""
        return {
            name: [str(stored.path), stored.start, stored.dtype, stored.strides]
            for name, stored in self.in_files.items()
            if self._tensors[name].is_embedding and not self._tensors[name].is_quantized
            if self.is_frozen(name) and name not in self.differing
        }

    def finish(self, edited: Iterable[str]) -> None:
        """`edited` are those of `embeddings` in which some rank found another value."""
        self.differing.update(edited)
        if self.view.merged_adapters():
            # This has a warning of its own, and is undone before training goes on.
            self.differing.clear()
        # In the adapter's file, such a tensor would overwrite the one that loading ties it to.
        self.misfits |= {n for n in self._untied if n in self.differing or not self.is_frozen(n)}

    def dtype(self) -> str | None:
        """The type of most of the base's weights, or "quantized"."""
        dtype = self.view.plan.base_dtype
        return "quantized" if self.is_quantized else host_memory.dtype_name(dtype) if dtype else None

    def rounded_to(self) -> torch.dtype | None:
        """The 16-bit type through which the stored weights have passed, whichever they have now."""
        names = [name for name in self.stored if name in self.live and self.is_frozen(name)][:64]
        if not names:
            return None
        live, stored = (
            np.concatenate([of[name].values for name in names]) for of in (self.live, self.stored)
        )
        narrower = {2.0**-7: torch.bfloat16, 2.0**-10: torch.float16}.get(rounding_of(live))
        return narrower if rounding_of(live) > rounding_of(stored) else None

    def uncompared_like(self, names: Iterable[str]) -> set[str]:
        """The frozen weights that were not compared, and that are what `names` are in another layer."""
        kinds, plan = set(map(kind_of, names)), self.view.plan
        return {
            name
            for name, tensor in (self._tensors.items() if kinds else ())
            if not (name in self.live and name in self.stored) and kind_of(name) in kinds
            if self.is_frozen(name) and not tensor.is_quantized and plan.slots[tensor.live].is_parameter
        }

    def silent_misfits(self) -> list[str]:
        """Those of `misfits` with which stock PEFT would load another model, and raise no error.

        A script that puts modules of its own into the base must do so again to load it, and is not meant.
        """
        if not self.misfits or self.rebuilt is None:
            return []
        base, origins = base_model_of(self.view.model), self.rebuilt.origins
        if any(name not in origins for name in self.misfits):
            return []
        return sorted(
            name
            for name in self.misfits
            if (
                name in self._untied or self.is_frozen(name)
                if name in self._tensors
                else not _has_module(base, name.rpartition(".")[0])
            )
        )

    def is_frozen(self, name: str) -> bool:
        """Whether the tensor is in use and has never been trained."""
        tensor = self._tensors[name]
        return not tensor.is_replaced and tensor.live not in self.view.history.trained

    def _compare(self, weights: StoredWeights, rebuilt: RebuiltModel, base: Any) -> None:
        plan, absent = self.view.plan, []
        for name, tensor in self._tensors.items():
            origins = [origin for alias in tensor.names for origin in rebuilt.origins.get(alias, ())]
            # Loading does not tie what the file has twice.
            origins.sort(key=lambda origin: origin not in tensor.names)
            found = next((origin for origin in origins if origin in weights), None)
            shape, is_parameter = plan.kinds[tensor.live][0], plan.slots[tensor.live].is_parameter
            sample = weights.sample(found) if found else None
            if sample is not None and (sample.shape == shape or tensor.is_quantized):
                self.stored[name] = sample
                self.in_files.update({name: weights.plain[found]} if found in weights.plain else {})
            if tensor.is_replaced or tensor.is_quantized:
                continue
            if found not in (None, *tensor.names) and origins[0] in tensor.names:
                self._untied.add(name)
            is_vocabulary = tensor.is_embedding and shape[:1] == (plan.embedding_rows,)
            if not origins or (rebuilt.fresh[origins[0]].shape != shape and not is_vocabulary):
                self.misfits.update([name] if is_parameter else [])
            elif not self.is_frozen(name):
                continue
            elif found is None:
                absent += [name] if is_parameter else []
            elif sample and sample.shape != shape:
                self.drawn.add(name)
            elif sample and name in self.live and not is_rounded_from(self.live[name].values, sample.values):
                self.differing.add(name)
        self.drawn.update(name for name in absent if self._is_drawn(name, weights, rebuilt, base))
        self.misfits.update(self._lacking(rebuilt, base))
        if self.is_quantized:
            # Quantizers add, fuse and drop tensors as they like.
            self.misfits.clear()

    def _is_drawn(self, name: str, weights: StoredWeights, rebuilt: RebuiltModel, base: Any) -> bool:
        """For a tensor whose name the file lacks. Loading may compute it, or know it by an older name."""
        computed = [*(base._keys_to_ignore_on_load_missing or ()), *(base._keys_to_ignore_on_save or ())]
        # Libraries also list a new head there, to silence transformers' warning.
        if any(re.search(pattern, name) for pattern in computed) and not is_random(rebuilt, name):
            return False
        # It may be quantized in the file, or stored as LayerNorm.gamma and weight_g once were.
        module, prefix = re.sub(r"\.(parametrizations\..*|\w+)$", "", name), f"{base.base_model_prefix}."
        if any(
            key.removeprefix(prefix).startswith(f"{module.removeprefix(prefix)}.")
            for key in weights.unclaimed
        ):
            return False
        live = self.live.get(name)
        if live is None or not np.nanstd(live.values) > 0:
            return True
        alike = (t for t in weights.unclaimed.values() if t.shape == live.shape and t.dtype in FLOATS)
        return not any(agree(live.values, stored_sample(tensor).values) for tensor in alike)

    def _lacking(self, rebuilt: RebuiltModel, base: Any) -> Iterator[str]:
        """The parameters that loading builds and the live base does not have."""
        names = {alias for tensor in self._tensors.values() for alias in tensor.names}
        names.update(self.view.plan.made_by_hooks)
        paths = {name[: match.start()] for name in names for match in re.finditer(r"\.", name)}
        # A pooler or a vision tower that was left out on purpose changes nothing that the rest computes.
        dropped = tuple(f"{part}." for part in rebuilt.parts - paths if not _has_module(base, part))
        for name, origins in rebuilt.origins.items():
            is_parameter = isinstance(rebuilt.fresh[origins[0]], torch.nn.Parameter)
            if is_parameter and name not in names and not name.startswith(dropped):
                yield name


def _has_module(base: Any, path: str) -> bool:
    try:
        return base.get_submodule(path) is not None
    except AttributeError:
        return False


def kind_of(name: str) -> str:
    """What a tensor's name has in common with those of its like in other layers and experts."""
    return re.sub(r"\.\d+\.", ".", name)


def is_embedding_edited(view: ModelView, coordinator: Coordinator, name: str, where: list[Any]) -> bool:
    """Whether this rank's part of an embedding differs from the stored one in any element.

    Every rank calls this for each of the leader's `Comparison.embeddings`. Samples would miss a few new rows.
    """
    held = view.shard(view.plan.base[name].live)
    path, start, dtype, strides = where
    stored = StoredTensor(Path(path), start, dtype, held.shape, strides and tuple(strides))
    if (
        coordinator.leader not in held.peers
        or held.strides
        or held.local.is_meta
        or not stored.path.is_file()
    ):
        return False
    region = held.region(held.peers.index(coordinator.rank))
    local = held.local.detach().reshape(region.shape)
    step = max(_BLOCK_ELEMENTS // max(math.prod(region.shape[1:]), 1), 1)
    blocks = (slice(row, min(row + step, len(local))) for row in range(0, len(local), step))
    return any(
        differs_beyond_casts(read_stored(stored, region.rows(rows).index, region.frame), local[rows])
        for rows in blocks
    )
