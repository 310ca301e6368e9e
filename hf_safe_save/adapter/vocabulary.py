"""The base model's vocabulary size, from the disk alone. PEFT asks the Hub at every save."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from hf_safe_save.storage import names


def vocabulary_of(config: Any) -> int | None:
    size = getattr(config, "vocab_size", None)
    if size is None and hasattr(config, "get_text_config"):
        try:
            size = getattr(config.get_text_config(), "vocab_size", None)
        except ValueError:
            # The model has several text configs, and so no one vocabulary.
            return None
    return size if isinstance(size, int) else None


def base_vocabulary(config: Any, locations: list[str]) -> int | None:
    """As in the config.json of the first of `locations` that is a folder or in the Hub's cache."""
    for location in locations:
        try:
            path = config_file(location, getattr(config, "_commit_hash", None))
            if path is not None:
                fields = json.loads(path.read_text(encoding="utf-8"))
                size = fields.get("vocab_size")
                # A config file leaves out what is at its class's default.
                return (
                    size
                    if isinstance(size, int)
                    else vocabulary_of(type(config).from_pretrained(path.parent))
                )
        except Exception:  # A name that is no repository, or a config that its class refuses: unknown.
            continue
    return None


def config_file(location: str, revision: str | None) -> Path | None:
    """The config.json of a model in a folder or in the Hub's cache."""
    local = Path(location, names.MODEL_CONFIG)
    if os.path.isfile(local):
        return local
    try:
        cached = try_to_load_from_cache(location, names.MODEL_CONFIG, revision=revision)
    except ValueError:  # Not the name of a repository.
        return None
    return Path(cached) if isinstance(cached, str) else None


def embedding_layers(model: Any) -> list[Any]:
    layers = []
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        try:
            layers.append(getattr(model, getter)())
        except (AttributeError, NotImplementedError):
            layers.append(None)
    return layers
