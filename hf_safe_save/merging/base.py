"""The base model of a merge: its structure in memory, and its weights in its files.

Unless the model is loaded whole, each of its tensors is a placeholder (see placeholders.py).
"""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hf_safe_save.adapter.base_model import embedding_layers
from hf_safe_save.adapter.stored_base import KeyMap, read_stored
from hf_safe_save.checks import methods
from hf_safe_save.checks.subject import Subject
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.bounded_json import read_object
from hf_safe_save.formats.fingerprint import FLOATS
from hf_safe_save.formats.tensors import LazyTensor, StoredTensor
from hf_safe_save.formats.weights import tensors_of_state
from hf_safe_save.merging.placeholders import put_placeholders
from hf_safe_save.storage import layout, names
from hf_safe_save.verification.base_model import Base

# What a script sets for a new head, and an adapter's files do not keep.
_OF_A_HEAD = ("id2label", "label2id", "problem_type", "pad_token_id")


class Adapter(NamedTuple):
    """A verified adapter. `fields` and `tensors` are its config and weights, for the base as it is stored."""

    folder: Path
    subject: Subject
    digest: str
    fields: dict[str, Any]
    tensors: dict[str, LazyTensor]


class CannotStream(Exception):
    """The base must be loaded whole. The text completes "because"."""


class BaseWeights:
    """The model that the adapter was trained on, with the vocabulary and the labels that it had then.

    With `whole`, transformers loads it in fp32. Tensors go by their names in the model.
    """

    def __init__(self, folder: Path, adapter: Adapter, *, whole: bool = False) -> None:
        self.folder, self.is_whole = folder, whole
        self.builder = Base(str(folder))
        self.files = _open_files(folder)
        stored_model = self.builder.model_for(adapter.subject)
        self.model, rows = _with_labels_of(adapter, stored_model), _vocabulary_of(adapter, stored_model)
        self.model._weight_conversions = _conversions_of(self.model)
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


def reason_of(error: BaseException) -> str:
    """Another library's exception, as a sentence of bounded length."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400].rstrip('.')}."


def dtype_field(config: Any) -> str:
    """What this release of transformers calls a model's type, in its config and in `from_pretrained`."""
    return "dtype" if hasattr(config, "dtype") else "torch_dtype"


def tied_groups(tensors: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """The names of each tensor that has several."""
    groups: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        groups.setdefault(id(tensor), []).append(name)
    return [group for group in groups.values() if len(group) > 1]


def name_in_model(key: str) -> str:
    """The name in the base model of a tensor that PEFT has wrapped, or has saved."""
    name = methods.in_base(key)
    for wrapper in (".token_adapter.", ".base_layer.", ".original_module."):
        while wrapper in name:
            name = name.replace(wrapper, ".")
    return name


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


def _conversions_of(model: Any) -> list[Any]:
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:  # Before version 5, transformers converts no tensors.
        return []
    return list(get_model_conversion_mapping(model))


def _other_rows(adapter: Adapter, model: Any) -> Iterable[tuple[str, int, int]]:
    """The model's tensors that the adapter has with another first length: name, that length, the model's."""
    state = model.state_dict()
    for key, tensor in adapter.tensors.items():
        own = state.get(name := name_in_model(key))
        if own is not None and own.ndim == len(tensor.shape) > 0 and own.shape[0] != tensor.shape[0]:
            yield name, tensor.shape[0], own.shape[0]


def _vocabulary_of(adapter: Adapter, model: Any) -> int | None:
    """None unless it was resized."""
    ends, modules = embedding_layers(model), dict(model.named_modules(remove_duplicate=False))
    weights = [getattr(end, "weight", None) for end in ends if end is not None]
    for name, rows, _ in _other_rows(adapter, model):
        weight = getattr(modules[name.rpartition(".")[0]], "weight", None)
        if weight is not None and any(weight is other for other in weights):
            return rows
    return None


def _with_labels_of(adapter: Adapter, model: Any) -> Any:
    """A new model without weights, whose head is as large as the adapter's."""
    config = copy.deepcopy(model.config)
    for _, rows, own in _other_rows(adapter, model):
        if own == getattr(model.config, "num_labels", None):
            config.num_labels = rows
    saved = read_object(adapter.folder / names.MODEL_CONFIG)
    if isinstance(labels := saved.get("id2label"), dict) and set(labels) == set(map(str, config.id2label)):
        saved["id2label"] = {int(index): label for index, label in labels.items()}
        config.update({key: saved[key] for key in _OF_A_HEAD if saved.get(key) is not None})
    with torch.device("meta"):
        return type(model)(config)
