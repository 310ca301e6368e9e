"""The base model of a merge: its structure in memory, and its weights in its files.

Unless the model is loaded whole, each of its tensors is a placeholder (see placeholders.py).
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
from transformers.pytorch_utils import Conv1D

from hf_safe_save.base.building import build, dtype_field, reason_of
from hf_safe_save.base.keys import KeyMap, read_stored
from hf_safe_save.base.stored import StoredBase
from hf_safe_save.checks.subject import Subject
from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.fingerprint import FLOATS
from hf_safe_save.formats.tensors import StoredTensor
from hf_safe_save.formats.weights import tensors_of_state
from hf_safe_save.merging.placeholders import put_placeholders
from hf_safe_save.merging.quantization import Quantization, stored_quantized, unpacked
from hf_safe_save.storage import layout


class CannotStream(Exception):
    """The base must be loaded whole. The text completes "because"."""


class BaseWeights:
    """The model that the adapter was trained on, with the vocabulary and the labels that it had then.

    With `whole`, transformers loads it in fp32. With `quantization`, its values are those that this leaves.
    Tensors go by their names in the model.
    """

    def __init__(
        self, stored: StoredBase, subject: Subject, quantization: Quantization | None, *, whole: bool = False
    ) -> None:
        self.stored, self.folder, self.is_whole = stored, stored.folder, whole
        self.files, self._unpackers = _open_files(self.folder)
        # The model without weights, on which no adapter is put. transformers' converters look into it.
        self.outline = stored.model_for(subject)
        self.model = build(type(self.outline), stored.config_for(subject))
        rows = stored.vocabulary_for(subject)
        self.keys = KeyMap(self.files, self.outline, self.model.state_dict())
        # bitsandbytes stores the weight of a Conv1D as that of a Linear.
        transposed = (f"{path}.weight" for path, m in self.model.named_modules() if isinstance(m, Conv1D))
        self._transposed = self._unpackers.keys() & set(map(self.keys.plain.get, transposed))
        self.files |= {k: self.files[k]._replace(shape=self.files[k].shape[::-1]) for k in self._transposed}
        self._round_trips = quantization.round_trips(self.outline) if quantization else {}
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
        self._requantized: dict[str, torch.Tensor] = {}

    @property
    def size_in_fp32(self) -> int:
        return 4 * sum(math.prod(tensor.shape) for tensor in self.files.values())

    @property
    def main_dtype(self) -> str:
        """The type in which most of the weights are stored."""
        return _main_dtype(self.files.values())

    def source_of(self, name: str) -> str | None:
        """The name under which the files have this tensor: its own, or that of one tied to it."""
        found = next((other for other in (name, *self.ties.get(name, ())) if self.keys.keys_of(other)), None)
        is_misshapen = found in self.keys.plain and self._stored(found).shape != self.tensors[name].shape
        return None if is_misshapen or name in self._drawn else found

    def stored_as_is(self, name: str, key: str | None = None) -> StoredTensor | None:
        """Where the files have a tensor's very values. `key` is one of those that it is converted from."""
        source = self.source_of(name)
        key = self.keys.plain.get(source or "") if key is None else key
        if source is None or key is None or key not in self.keys.keys_of(source):
            return None
        return None if name in self._round_trips or key in self._unpackers else self.files[key]

    def has(self, name: str) -> bool:
        return name not in self._drawn if self.is_whole else self.source_of(name) is not None

    def read(self, name: str) -> torch.Tensor:
        """What PEFT would find in the loaded model. Do not write to it."""
        return self.tensors[name].detach() if self.is_whole else self.read_files(name)

    def read_files(self, name: str) -> torch.Tensor:
        """What the files give, in their own type, before PEFT has rewritten any. Do not write to it."""
        if name not in self._round_trips:
            return self.read_unquantized(name)
        if name not in self._requantized:
            self._requantized = {}
            self._requantized = {name: self._round_trips[name](self.read_unquantized(name))}
        return self._requantized[name]

    def read_unquantized(self, name: str) -> torch.Tensor:
        """The same, without repeating training's quantization."""
        source = self.source_of(name)
        assert source is not None
        if source in self.keys.plain:
            return self.read_key(self.keys.plain[source])
        if source not in self._converted:
            self._converted = {}
            conversion = self.keys.conversions[source]
            try:
                self._converted = conversion.run({k: k for k in conversion.keys}, self.outline, self.read_key)
            except (SafeSaveError, MemoryError):
                raise
            except Exception as error:  # Some conversions need more than a model without weights.
                raise CannotStream(f"converting {source} failed ({error!r:.200})") from None
        if source not in self._converted or self._converted[source].shape != self.tensors[name].shape:
            raise CannotStream(f"converting its files does not give {source}")
        return self._converted[source]

    def read_key(self, key: str) -> torch.Tensor:
        """One of `files`. Do not write to it."""
        if key not in self._unpackers:
            return read_stored(self.files[key])
        weight = self._unpackers[key]()
        return weight.T if key in self._transposed else weight

    def _stored(self, name: str) -> StoredTensor:
        return self.files[self.keys.plain[name]]

    def _load(self) -> None:
        # Given the folder, transformers would keep these weights quantized.
        vars(self.model.config).pop("quantization_config", None)
        state = {"state_dict": {key: self.read_key(key) for key in self.files}} if self._unpackers else {}
        try:
            self.model, outcome = type(self.model).from_pretrained(
                None if state else self.folder,
                **state,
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
        for name, round_trip in self._round_trips.items():
            weight = self.model.get_parameter(name)
            weight.data = round_trip(weight.data).float().contiguous()


def tied_groups(tensors: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """The names of each tensor that has several."""
    groups: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        groups.setdefault(id(tensor), []).append(name)
    return [group for group in groups.values() if len(group) > 1]


def _open_files(folder: Path) -> tuple[dict[str, StoredTensor], dict[str, Callable[[], torch.Tensor]]]:
    """The tensors, and a reader for each that is stored quantized."""
    entry = next(iter(layout.full_model_files(folder)), None)
    if entry is None:
        message = "The base has no model.safetensors, pytorch_model.bin or index of shards."
        raise fail(Code.CANNOT_CHECK, message, file=folder)
    if layout.holds_adapter(folder):
        message = "The base's folder holds an adapter too, which transformers would apply. Move it out."
        raise fail(Code.BESIDE_FULL_MODEL, message, file=folder)
    files = tensors_of_state(entry)
    if not any(tensor.dtype in FLOATS for tensor in files.values()):
        raise fail(Code.NO_TENSORS, "The base's files have no weights.", file=entry)
    files, unpackers = unpacked(files, _main_dtype(t for k, t in files.items() if not k.endswith(".SCB")))
    if any(key.endswith(".weight") and tensor.dtype not in FLOATS for key, tensor in files.items()):
        raise stored_quantized(folder)
    return files, unpackers


def _main_dtype(tensors: Iterable[StoredTensor]) -> str:
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[tensor.dtype] += tensor.size if tensor.dtype in FLOATS else 0
    return sizes.most_common()[0][0]
