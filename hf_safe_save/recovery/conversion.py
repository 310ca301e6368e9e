"""A LoRA whose initialization rewrote its base, as a plain LoRA on the original base.

Training began from W - B0 A0, so the change is B A - B0 A0: one LoRA of twice the rank.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy

from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.digests import DigestRecord, arithmetic_fields
from hf_safe_save.formats.tensors import (
    BITS,
    LazyTensor,
    TensorInfo,
    adapter_digest,
    as_array,
    as_bytes,
    cast,
    described,
)
from hf_safe_save.formats.weights import open_tensors
from hf_safe_save.storage import names

_FACTOR = re.compile(r"(?P<layer>.*)\.lora_(?:(?P<linear>[AB])\.weight|embedding_(?P<embedding>[AB]))")


def converted(
    tensors: Mapping[str, LazyTensor], config: Mapping[str, Any], initial: Mapping[str, LazyTensor]
) -> tuple[dict[str, LazyTensor], dict[str, Any]]:
    """The new tensors and config. A layer that `initial` lacks was not rewritten, and gets zeros."""
    result = dict(tensors)
    for key, piece in tensors.items():
        if match := _FACTOR.fullmatch(key):
            # A base weight in the file takes the place of the original, rewritten as it is.
            is_replaced = f"{match['layer']}.base_layer.weight" in tensors and match["linear"]
            result[key] = _joined(key, piece, None if is_replaced else initial.get(key), rank_axis(key) or 0)
    # So that the scaling stays.
    factor = math.sqrt(2) if config.get("use_rslora") else 2
    fields = {
        **without_initialization(config),
        "r": config["r"] * 2,
        "lora_alpha": config["lora_alpha"] * factor,
    }
    for pattern, times in (("rank_pattern", 2), ("alpha_pattern", factor)):
        if config.get(pattern):
            fields[pattern] = {key: times * number for key, number in config[pattern].items()}
    return result, fields


def without_initialization(config: Mapping[str, Any]) -> dict[str, Any]:
    """A LoRA's config with which loading leaves the base as it is."""
    # PEFT warns of the settings of an initialization that is not in use.
    unused = {f"{config.get('init_lora_weights')}_config"} & config.keys()
    return {**config, "init_lora_weights": True, **dict.fromkeys(unused)}


def rank_axis(key: str) -> int | None:
    """The axis along which `converted` doubles the tensor with this key. None if it is no factor."""
    match = _FACTOR.fullmatch(key)
    return int((match["linear"] or match["embedding"]) == "B") if match else None


def converted_record(
    record: DigestRecord, tensors: tuple[TensorInfo, ...], config: Mapping[str, Any]
) -> DigestRecord:
    fields = arithmetic_fields(config)
    before = {key: value for key, value in record.config.items() if fields.get(key) != value}
    return replace(
        record,
        tensors=tensors,
        config=fields,
        base=replace(record.base, initial_adapter=None, repeated_init=None, converted_from=before),
        caveats=tuple(caveat for caveat in record.caveats if caveat.code is not Code.NEEDS_CONVERSION),
    )


def read_initial(folder: Path, digest: str) -> dict[str, LazyTensor]:
    """The initial adapter in `folder`, in memory. Raises unless it has this digest."""
    path = folder / names.INITIAL_WEIGHTS
    try:
        pieces = {
            key: _in_memory(LazyTensor.of(stored)) for key, stored in open_tensors(path).tensors.items()
        }
    except SafeSaveError:
        pieces = {}
    if adapter_digest(described(pieces)) != digest:
        message = (
            "This file is gone or damaged, and without it the rewritten base that the adapter was trained on "
            "cannot be made again. Copy it from another checkpoint of the same run."
        )
        raise fail(Code.WEIGHTS_MISSING, message, file=path)
    return pieces


def _in_memory(piece: LazyTensor) -> LazyTensor:
    data = piece.read()
    return LazyTensor(piece.dtype, piece.shape, lambda: data)


def _joined(key: str, trained: LazyTensor, first: LazyTensor | None, axis: int) -> LazyTensor:
    if first is not None and first.shape != trained.shape:
        raise fail(Code.SHAPE_MISMATCH, "The initial adapter does not match the trained one.", tensors=[key])
    dtype = trained.dtype if first is None or first.dtype == trained.dtype else "F32"
    own = as_array(cast(trained.read(), trained.dtype, dtype), dtype, trained.shape)
    other = (
        numpy.zeros_like(own)
        if first is None
        else as_array(cast(first.read(), first.dtype, dtype), dtype, first.shape)
    )
    if first is not None and axis:
        other = other ^ other.dtype.type(1 << BITS[dtype] - 1)  # The sign's bit: -B0.
    joined = numpy.concatenate([own, other], axis)
    return LazyTensor(dtype, joined.shape, partial(as_bytes, joined))
