"""The base model of a merge: its structure in memory, and its weights in its files.

Unless the model is loaded whole, each of its tensors is a placeholder (see placeholders.py).
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch

from hf_safe_save.base.building import build, dtype_field, reason_of
from hf_safe_save.base.keys import KeyMap, conversions_of, read_stored
from hf_safe_save.base.stored import StoredBase
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.bounded_json import read_object
from hf_safe_save.formats.fingerprint import FLOATS
from hf_safe_save.formats.tensors import StoredTensor
from hf_safe_save.formats.weights import tensors_of_state
from hf_safe_save.loading.adapters import Adapter
from hf_safe_save.merging.placeholders import put_placeholders
from hf_safe_save.storage import layout, names


class CannotStream(Exception):
    """The base must be loaded whole. The text completes "because"."""


class BaseWeights:
    """The model that the adapter was trained on, with the vocabulary and the labels that it had then.

    With `whole`, transformers loads it in fp32. Tensors go by their names in the model.
    """

    def __init__(self, folder: Path, adapter: Adapter, *, whole: bool = False) -> None:
        self.folder, self.is_whole = folder, whole
        self.stored = StoredBase(folder)
        self.files = _open_files(folder)
        subject = adapter.subject
        self.model = build(type(self.stored.model_for(subject)), self.stored.config_for(subject))
        rows = self.stored.vocabulary_for(subject)
        self.model._weight_conversions = conversions_of(self.model)
        self.keys = KeyMap(self.files, self.model, self.model.state_dict())
        # When it is loaded whole: the tensors that transformers found nothing for.
        self._drawn: set[str] = set()
        if whole:
            self._load()
        if rows:
            stored_shapes = {name: tensor.shape for name, tensor in self.model.state_dict().items()}
            self.model.resize_token_embeddings(rows, mean_resizing=False)
            self._drawn |= {n for n, t in self.model.state_dict().items() if t.shape != stored_shapes.get(n)}
        if not whole:
            put_placeholders(self.model)
        self.tensors: dict[str, torch.Tensor] = self.model.eval().state_dict(keep_vars=True)
        # For each tensor, the names of all that loading ties together with it, and its own.
        self.ties = {name: group for group in tied_groups(self.tensors) for name in group}
        self._converted: dict[str, torch.Tensor] = {}

    @property
    def size_in_fp32(self) -> int:
        return 4 * sum(math.prod(tensor.shape) for tensor in self.files.values())

    @property
    def main_dtype(self) -> str:
        """The type in which most of the weights are stored."""
        sizes: Counter[str] = Counter()
        for tensor in self.files.values():
            sizes[tensor.dtype] += tensor.size if tensor.dtype in FLOATS else 0
        return sizes.most_common()[0][0]

    def source_of(self, name: str) -> str | None:
        """The name under which the files have this tensor: its own, or that of one tied to it."""
        found = next((other for other in (name, *self.ties.get(name, ())) if self.keys.keys_of(other)), None)
        is_misshapen = found in self.keys.plain and self._stored(found).shape != self.tensors[name].shape
        return None if is_misshapen or name in self._drawn else found

    def stored_as_is(self, name: str) -> StoredTensor | None:
        """Whatever its shape. None if the files lack the tensor, or if loading converts it."""
        found = next((other for other in (name, *self.ties.get(name, ())) if other in self.keys.plain), None)
        return self._stored(found) if found else None

    def has(self, name: str) -> bool:
        return name not in self._drawn if self.is_whole else self.source_of(name) is not None

    def read(self, name: str) -> torch.Tensor:
        """What PEFT would find in the loaded model. Do not write to it."""
        return self.tensors[name].detach() if self.is_whole else self.read_files(name)

    def read_files(self, name: str) -> torch.Tensor:
        """What the files have, in their own type. Do not write to it."""
        source = self.source_of(name)
        assert source is not None
        if source in self.keys.plain:
            return read_stored(self._stored(source))
        if source not in self._converted:
            self._converted = {}
            try:
                self._converted = self.keys.conversions[source].run(self.files, self.model)
            except Exception as error:  # Some conversions need more than a model without weights.
                raise CannotStream(f"converting {source} failed ({error!r:.200})") from None
        if source not in self._converted or self._converted[source].shape != self.tensors[name].shape:
            raise CannotStream(f"converting its files does not give {source}")
        return self._converted[source]

    def _stored(self, name: str) -> StoredTensor:
        return self.files[self.keys.plain[name]]

    def _load(self) -> None:
        try:
            self.model, outcome = type(self.model).from_pretrained(
                self.folder,
                config=self.model.config,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **{dtype_field(self.model.config): torch.float32},
            )
        except MemoryError:
            raise
        except Exception as error:  # Each release of transformers raises other classes.
            message = f"transformers cannot load the base: {reason_of(error)}"
            raise fail(Code.CANNOT_CHECK, message, file=self.folder) from None
        self._drawn = {*outcome["missing_keys"], *(entry[0] for entry in outcome["mismatched_keys"])}


def tied_groups(tensors: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """The names of each tensor that has several."""
    groups: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        groups.setdefault(id(tensor), []).append(name)
    return [group for group in groups.values() if len(group) > 1]


def _open_files(folder: Path) -> dict[str, StoredTensor]:
    config = read_object(folder / names.MODEL_CONFIG)
    entry = next(iter(layout.full_model_files(folder)), None)
    if entry is None:
        message = "The base has no model.safetensors, pytorch_model.bin or index of shards."
        raise fail(Code.CANNOT_CHECK, message, file=folder)
    if layout.holds_adapter(folder):
        message = "The base's folder holds an adapter too, which transformers would apply. Move it out."
        raise fail(Code.BESIDE_FULL_MODEL, message, file=folder)
    files = tensors_of_state(entry)
    is_coded = any(key.endswith(".weight") and tensor.dtype not in FLOATS for key, tensor in files.items())
    if is_coded or config.get("quantization_config"):
        message = (
            "The base is stored quantized, and rounding to its codes would lose most of the adapter. "
            "Name the unquantized model with --base, and quantize the result."
        )
        raise fail(Code.NOT_MERGEABLE, message, file=folder)
    if not any(tensor.dtype in FLOATS for tensor in files.values()):
        raise fail(Code.NO_TENSORS, "The base's files have no weights.", file=entry)
    return files
