"""What a merged model's files hold: each key with its type and bytes, and the config that goes with them."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from hf_safe_save.base.building import dtype_field
from hf_safe_save.base.keys import KeyMap, read_stored
from hf_safe_save.distributed.host_memory import TORCH_TYPES, dtype_name, host_bytes, is_sound
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code, Finding, note
from hf_safe_save.formats.fingerprint import FLOATS
from hf_safe_save.formats.tensors import BITS, StoredTensor, TensorInfo, as_bytes, mapped
from hf_safe_save.merging.base import CannotStream, tied_groups
from hf_safe_save.merging.configs import configs_in, trained_config
from hf_safe_save.merging.inputs import Inputs
from hf_safe_save.merging.layers import MergedWeights
from hf_safe_save.merging.leftovers import leftovers
from hf_safe_save.merging.placeholders import FROM_VALUES
from hf_safe_save.merging.rounding import Rounding
from hf_safe_save.storage.atomic import digest_of

_TIE = "tie_word_embeddings"
# From this version on, tensors stay apart if the files give them different values, whatever the config says.
_KEEPS_APART = int(transformers.__version__.split(".")[0]) >= 5


class Output:
    """`dtype` is one of safetensors' names, or None for the base's own."""

    def __init__(self, weights: MergedWeights, inputs: Inputs, dtype: str | None) -> None:
        self.base, self._weights = weights.base, weights
        self._stored_dtype = self.base.main_dtype
        self._dtype = dtype or self._stored_dtype
        # With one seed for all adapters, the errors of successive merges would add up.
        self._rounding = Rounding(" ".join(adapter.digest for adapter in inputs.adapters.values()))
        self._notes: list[Finding] = []
        self.config = trained_config(self.base, inputs)
        for config in configs_in(self.config):
            setattr(config, dtype_field(config), TORCH_TYPES[self._dtype])
        empty = {
            name: torch.empty(self.base.tensors[name].shape, dtype=self._type_of(name), device="meta")
            for name in self._untied_names()
        }
        # The model with only those conversions that the base's files needed.
        self._saver = copy.copy(self.base.outline)
        self._saver._weight_conversions = [
            step for step in self.base.keys.steps if getattr(step, "was_used", lambda: True)()
        ]
        stored, keys = self._laid_out(empty)
        if keys is None:
            # transformers also loads files that have the model's own names.
            stored = empty
        # For each key, the tensors of the model from which it is made.
        self._names: dict[str, tuple[str, ...]] = {}
        for name in empty:
            names = keys.conversions[name].names if keys and name in keys.conversions else (name,)
            self._names.update(dict.fromkeys(keys.keys_of(name) if keys else [name], names))
        self._converted_keys = {key for c in keys.conversions.values() for key in c.keys} if keys else set()
        self.tensors = [
            TensorInfo(k, dtype_name(stored[k].dtype), tuple(stored[k].shape)) for k in self._names
        ]
        kept, replaced = leftovers(self.base)
        if replaced:
            message = (
                f"{type(self.base.model).__name__}, the class that the adapter is for, does without "
                f"{len(replaced)} tensors of the base, such as its head, so they are left out."
            )
            self._notes.append(note(Code.TENSORS_UNEXPECTED, message, tensors=replaced))
        self._value_head = inputs.value_head
        beside = {key: self.base.files[key] for key in kept} | inputs.value_head
        self.tensors += [TensorInfo(k, t.dtype, t.shape) for k, t in beside.items() if k not in self._names]
        self._infos = {tensor.name: tensor for tensor in self.tensors}
        self._converted: Mapping[str, torch.Tensor] = {}

    @torch.no_grad()
    def bytes_of(self, key: str) -> memoryview:
        """Those of one of `tensors`."""
        if key not in self._names:
            tensor = (
                read_stored(self._value_head[key]) if key in self._value_head else self.base.read_key(key)
            )
            return host_bytes(tensor.to(TORCH_TYPES[self._infos[key].dtype])).data
        names = self._names[key]
        if stored := self._unchanged(key):
            return as_bytes(mapped(stored))
        if key not in self._converted_keys:
            return host_bytes(self._rounded(names[0])).data
        if key not in self._converted:
            self._converted = {}
            self._converted = self._as_stored({name: self._rounded(name) for name in names})
        return host_bytes(self._converted[key]).data

    def findings(self) -> list[Finding]:
        """Once all is written."""
        return [*self._weights.findings, *self._notes, *self._rounding.findings()]

    def _unchanged(self, key: str) -> StoredTensor | None:
        """Where the base's files have these very bytes, if they do."""
        names, wanted = self._names[key], self._infos[key]
        if any(map(self._weights.is_adapted, names)):
            return None
        found = [self.base.stored_as_is(name, key if key in self._converted_keys else None) for name in names]
        is_same = all(s and (s.dtype, s.shape) == (wanted.dtype, wanted.shape) for s in found)
        return found[0] if is_same else None

    def _type_of(self, name: str) -> Any:
        own, source = self.base.tensors[name].dtype, self.base.source_of(name)
        stored = self.base.files[self.base.keys.keys_of(source)[0]].dtype if source else None
        if not own.is_floating_point:
            return TORCH_TYPES[stored] if stored else own
        # What the base keeps wider than its other weights, it does so on purpose.
        is_wider = stored in FLOATS and BITS[str(stored)] > BITS[self._stored_dtype]
        return TORCH_TYPES[stored if stored and is_wider else self._dtype]

    def _rounded(self, name: str) -> torch.Tensor:
        weights, own, dtype = self._weights, self.base.tensors[name], self._type_of(name)
        if weights.is_adapted(name) and own.is_floating_point():
            # Tied tensors must be rounded alike.
            first = self.base.ties.get(name, [name])[0]
            rounded = self._rounding.rounded(first, weights.blocks(name), own.shape, dtype)
        else:
            rounded = weights.get(name).to(dtype).contiguous()
        if not is_sound(host_bytes(rounded), dtype):
            self._refuse_unless_masked(name, weights.get(name), rounded)
        return rounded

    def _refuse_unless_masked(self, name: str, exact: torch.Tensor, rounded: torch.Tensor) -> None:
        """For a tensor with NaN or infinity. Only the base's own, as in a mask, may stay."""
        if (exact.isfinite() != rounded.isfinite()).any():
            message = f"Values are too large for {rounded.dtype}. Merge with --dtype bfloat16 or float32."
            raise fail(Code.NOT_FINITE, message, tensors=[name])
        if self._weights.is_adapted(name) and exact.isnan().any():
            if not self.base.is_whole:
                raise CannotStream(FROM_VALUES)
            raise fail(
                Code.NOT_FINITE, "Merging gives NaN, so the adapter or the base is damaged.", tensors=[name]
            )

    def _laid_out(self, empty: dict[str, torch.Tensor]) -> tuple[Mapping[str, torch.Tensor], KeyMap | None]:
        """The layout of the base's files, which other programs expect. No keys unless it loads again."""
        try:
            stored = self._as_stored(empty)
        except Exception:  # Not every conversion can be undone.
            return empty, None
        keys = KeyMap(stored, self._saver, self.base.tensors)
        is_same = not keys.unclaimed and {*keys.plain, *keys.conversions} == empty.keys()
        return stored, keys if is_same else None

    def _as_stored(self, tensors: dict[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        """Undoes what transformers renames and converts as it loads, as `save_pretrained` does."""
        if not self._saver._weight_conversions:
            return tensors
        from transformers.core_model_loading import revert_weight_conversion

        stored, base = dict(revert_weight_conversion(self._saver, tensors)), self.base
        # transformers transposes some stacks of experts only if their shape asks for it, and never back.
        for name in (name for name in tensors if name in base.keys.conversions):
            for key in (key for key in base.keys.keys_of(name) if key in stored and stored[key].ndim == 3):
                if stored[key].shape != base.files[key].shape == stored[key].mT.shape:
                    stored[key] = stored[key].mT
        return stored

    def _untied_names(self) -> list[str]:
        """The tensors to write. Tied ones are written once, unless the adapter has moved any apart."""
        names = self._weights.names
        groups = tied_groups({name: self.base.tensors[name] for name in names})
        apart = [group for group in groups if not self._are_equal(group)]
        if not apart:
            kept = {next((n for n in group if self.base.keys.keys_of(n)), group[0]) for group in groups}
            return [name for name in names if name in kept or name not in self.base.ties]
        kind = type(self.base.model)
        # In T5 and its like, that field also scales the decoder's output.
        scales = _TIE in inspect.unwrap(kind.forward).__code__.co_names
        if not scales and not hasattr(self.config, "scale_decoder_outputs"):
            for config in configs_in(self.config):
                if config is self.config or hasattr(config, _TIE):
                    setattr(config, _TIE, False)
        with torch.device("meta"):
            still_tied = tied_groups(kind(copy.deepcopy(self.config)).state_dict(keep_vars=True))
        moved = [name for group in apart for name in group]
        if not _KEEPS_APART and not all(map(self._are_equal, still_tied)):
            message = (
                f"The adapter gives tied tensors different values, which this release of transformers "
                f"would tie again in {kind.__name__}. Merge and load it with transformers 5."
            )
            raise fail(Code.NOT_MERGEABLE, message, tensors=moved)
        if any(map(self._weights.is_adapted, moved)):
            message = "The base ties these tensors and the adapter moves them apart, so each is stored."
            self._notes.append(note(Code.UNTIED, message, tensors=moved))
        return names

    def _are_equal(self, names: list[str]) -> bool:
        weights = self._weights
        if not any(map(weights.is_adapted, names)) and len(set(map(self.base.source_of, names))) == 1:
            return True
        return len({digest_of(host_bytes(weights.get(name).float()).data) for name in names}) == 1
