"""A full model's weights as transformers stores them, read in parts and without torch."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.adapter_config import read_object
from hf_safe_save.formats.fingerprint import Sample, positions
from hf_safe_save.formats.tensors import BITS, StoredTensor, span
from hf_safe_save.formats.weights import open_tensors
from hf_safe_save.storage import layout

# The types that hold a weight as it is. Narrower ones and integers need a scale.
FLOATS = frozenset({"BF16", "F16", "F32", "F64"})


def model_weights_in(folder: Path) -> dict[str, StoredTensor]:
    """The tensors that transformers would load from `folder`. Empty if there are none that can be read."""
    try:
        return next(map(tensors_of_state, layout.full_model_files(folder)), {})
    except (OSError, SafeSaveError):
        return {}


def tensors_of_state(path: Path) -> dict[str, StoredTensor]:
    """`path` is a model's only file, or its index."""
    files = [path]
    if path.suffix == ".json":
        placed = read_object(path).get("weight_map")
        if not isinstance(placed, dict) or not all(is_plain_name(name) for name in placed.values()):
            message = "The index is unreadable, or names files outside its folder."
            raise fail(Code.SOURCE_REJECTED, message, file=path)
        files = [path.parent / name for name in sorted(set(placed.values()))]
    return {
        name: t for file in files for name, t in open_tensors(file, whatever_its_name=True).tensors.items()
    }


def is_plain_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and not {"/", "\\"} & set(name)


def mapped(tensor: StoredTensor) -> npt.NDArray[Any]:
    """The elements as unsigned integers. Only the pages in use are read, and they go with the array."""
    kind = np.dtype(f"<u{BITS[tensor.dtype] // 8}")
    count = math.prod(tensor.shape) if tensor.strides is None else span(tensor.shape, tensor.strides)
    if not count:
        return np.empty(tensor.shape, kind)
    # Copy-on-write, because torch takes no read-only array.
    data = np.memmap(str(tensor.path), kind, "c", tensor.start, count)
    strides = tensor.strides and [step * kind.itemsize for step in tensor.strides]
    return np.ndarray(tensor.shape, kind, data, strides=strides)


def stored_sample(tensor: StoredTensor) -> Sample:
    """`tensor` has one of the types in FLOATS."""
    bits = mapped(tensor).flat[positions(math.prod(tensor.shape))]
    if tensor.dtype == "BF16":
        return Sample(tensor.shape, (bits.astype("<u4") << 16).view("<f4"))
    with np.errstate(over="ignore"):
        return Sample(tensor.shape, bits.view(f"<f{bits.itemsize}").astype(np.float32))
