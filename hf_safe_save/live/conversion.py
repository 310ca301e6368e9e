"""`path_initial_model_for_weight_conversion`: PiSSA and its like, as a plain LoRA on the original base.

Training began from W - B0 A0, so the change is B A - B0 A0: one LoRA of twice the rank. PEFT's own
conversion loads a second adapter into the live model, which a sharded model does not allow.
"""

from __future__ import annotations

import json
import math
from pathlib import Path

import torch

from hf_safe_save.disk import atomic, bounded_json, names
from hf_safe_save.disk.weights import weights_in
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.live.image import Image, value_from
from hf_safe_save.live.peft_format import config_text
from hf_safe_save.live.write import load_tensors


def convert(image: Image, initial: Path) -> Image:
    config = dict(image.config)
    if config["peft_type"] != "LORA":
        raise fail(Code.BAD_ARGUMENT, f"Only a LoRA can be converted, and this is {config['peft_type']}.")
    if config.get("use_rslora") and (config.get("rank_pattern") or config.get("alpha_pattern")):
        raise fail(
            Code.BAD_ARGUMENT, "A LoRA with use_rslora and a rank or alpha pattern cannot be converted."
        )
    weights = weights_in(initial)
    if weights is None:
        raise fail(Code.BAD_ARGUMENT, "The folder of the initial adapter holds no weights.", file=initial)
    first = load_tensors(weights)
    values = dict(image.values)
    for key, value in image.values.items():
        if ".lora_A." in key or ".lora_B." in key:
            if key not in first or first[key].shape != value.shape:
                message = "The initial adapter does not match the live one."
                raise fail(Code.SHAPE_MISMATCH, message, file=weights, tensors=[key])
            is_a = ".lora_A." in key
            joined = torch.cat([value.tensor(), first[key] if is_a else -first[key]], dim=0 if is_a else 1)
            values[key] = value_from(joined)
    if unsound := [key for key, value in values.items() if not value.is_sound]:
        raise fail(
            Code.NOT_FINITE, "The initial adapter holds NaN or infinity.", file=weights, tensors=unsound
        )

    config["init_lora_weights"] = True
    config["r"] *= 2
    config["lora_alpha"] *= math.sqrt(2) if config.get("use_rslora") else 2
    for pattern in ("rank_pattern", "alpha_pattern"):
        if config.get(pattern):
            config[pattern] = {key: 2 * number for key, number in config[pattern].items()}
    _mark_as_plain(initial / names.CONFIG)
    return image.changed(values, config)


def _mark_as_plain(path: Path) -> None:
    """As PEFT does: loading the initial adapter must not decompose the base a second time."""
    if path.is_file():
        fields = json.loads(bounded_json.read_bytes(path))
        if fields.get("init_lora_weights") is not True:
            atomic.write_bytes(path, config_text({**fields, "init_lora_weights": True}))
