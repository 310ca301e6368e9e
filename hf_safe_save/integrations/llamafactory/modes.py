"""LLaMA-Factory's switches, and the ways of training among them that cannot be protected."""

from __future__ import annotations

import os
from typing import Any

from hf_safe_save.errors import fail
from hf_safe_save.findings import Code

# By the variable or key that selects them. These save through code that is not the Trainer's.
_UNPROTECTED_MODES = {
    "USE_RAY": "Ray",
    "USE_MCA": "the Megatron backend",
    "USE_KT": "KTransformers",
    "use_mca": "the Megatron backend",
    "use_kt": "KTransformers",
    "use_hyper_parallel": "HyperParallel",
}


def is_enabled(variable: str, default: str = "0") -> bool:
    return os.environ.get(variable, default).lower() in ("true", "y", "1")


def _is_on(config: dict[str, Any] | list[str], key: str) -> bool:
    if isinstance(config, dict):
        return bool(config.get(key))
    words = [part for word in config for part in word.split("=", 1)]
    values = [value for word, value in zip(words, [*words[1:], ""], strict=True) if word == f"--{key}"]
    return bool(values) and values[-1].lower() not in ("false", "no", "f", "n", "0")


def refuse_unprotected_modes(config: dict[str, Any] | list[str], way_out: str) -> None:
    for switch, mode in _UNPROTECTED_MODES.items():
        if is_enabled(switch) if switch.isupper() else _is_on(config, switch):
            message = (
                f"Saves cannot be proven under {mode} ({switch}). Turn it off, or {way_out} to train without "
                "protection."
            )
            raise fail(Code.UNSUPPORTED_SETUP, message)
