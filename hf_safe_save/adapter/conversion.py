"""Converts a live LoRA whose initialization rewrote its base to a plain one on the original base.

PEFT's own conversion loads a second adapter into the live model, which a sharded model does not allow.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from hf_safe_save.adapter.shadow_model import config_text
from hf_safe_save.adapter.state import AdapterState, describe_values, piece_of, value_from, value_in
from hf_safe_save.adapter.write import load_tensors
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.formats import bounded_json
from hf_safe_save.recovery.conversion import converted, converted_record
from hf_safe_save.recovery.lazy_tensor import LazyTensor
from hf_safe_save.storage import atomic, names
from hf_safe_save.storage.layout import weights_in


def on_original_base(image: AdapterState) -> AdapterState:
    """The same image, unless it needs converting."""
    return _converted(image, image.initial) if image.initial else image


def convert(image: AdapterState, initial: Path) -> AdapterState:
    """`path_initial_model_for_weight_conversion`: `initial` is the folder of the adapter before training."""
    config = image.config
    if config["peft_type"] != "LORA":
        raise fail(Code.BAD_ARGUMENT, f"Only a LoRA can be converted, and this is {config['peft_type']}.")
    weights = weights_in(initial)
    if weights is None:
        raise fail(Code.BAD_ARGUMENT, "The folder of the initial adapter holds no weights.", file=initial)
    first = {key: value_from(tensor) for key, tensor in load_tensors(weights).items()}
    factors = [key for key in image.values if ".lora_A." in key or ".lora_B." in key]
    if unfit := [key for key in factors if key not in first or first[key].shape != image.values[key].shape]:
        message = "The initial adapter does not match the live one."
        raise fail(Code.SHAPE_MISMATCH, message, file=weights, tensors=unfit)
    if unsound := [key for key in factors if not first[key].is_sound]:
        raise fail(
            Code.NOT_FINITE, "The initial adapter holds NaN or infinity.", file=weights, tensors=unsound
        )
    _mark_as_plain(initial / names.CONFIG)
    return _converted(image, {key: piece_of(first[key]) for key in factors})


def factors_in(initial: Path | None) -> dict[str, LazyTensor]:
    """The LoRA factors of the adapter in the folder `initial`. `convert` says what is wrong with it."""
    weights = weights_in(initial) if initial else None
    tensors = load_tensors(weights) if weights else {}
    factors = (key for key in tensors if key.endswith((".lora_A.weight", ".lora_B.weight")))
    return {key: piece_of(value_from(tensors[key].clone())) for key in factors}


def _converted(image: AdapterState, initial: Mapping[str, LazyTensor]) -> AdapterState:
    before = {key: piece_of(value) for key, value in image.values.items()}
    after, config = converted(before, image.config, initial)
    values = {
        key: image.values[key] if piece is before[key] else value_in(piece) for key, piece in after.items()
    }
    return AdapterState(
        image.adapter, values, config, converted_record(image.record, describe_values(values), config)
    )


def _mark_as_plain(path: Path) -> None:
    """As PEFT does: loading the initial adapter must not decompose the base a second time."""
    if path.is_file():
        fields = json.loads(bounded_json.read_bytes(path))
        if fields.get("init_lora_weights") is not True:
            atomic.write_bytes(path, config_text({**fields, "init_lora_weights": True}))
