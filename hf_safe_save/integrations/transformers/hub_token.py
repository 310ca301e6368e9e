"""Keeps `hub_token` out of the files that go to the Hub and the mirror with the adapter."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from hf_safe_save.checkpointing.stand_ins import standing_in
from hf_safe_save.storage import atomic

_TEXT_FILES = (".json", ".yaml", ".yml", ".toml", ".md", ".txt")
# A shorter one is a placeholder, and may well be a word in the tokenizer's files.
_SHORTEST_TOKEN = 16


def tokens_of(args: Any) -> list[str]:
    found = (getattr(args, name, None) for name in ("hub_token", "push_to_hub_token"))
    return [token for token in found if token and isinstance(token, str)]


def without_tokens(args: Any) -> Any:
    """A copy of `args` in which each token is None, also in settings such as `model_init_kwargs`."""

    def cleared(value: Any) -> Any:
        if type(value) is dict:
            return {key: cleared(item) for key, item in value.items()}
        return None if isinstance(value, str) and value in tokens else value

    if not (tokens := tokens_of(args)):
        return args
    twin = copy.copy(args)
    vars(twin).update(cleared(vars(args)))
    return twin


def hiding_tokens(args: Any) -> contextlib.AbstractContextManager[None]:
    """Around the Trainer's or a script's code that may pickle the arguments."""

    def save(stock: Callable[..., None], /, obj: object, *rest: Any, **options: Any) -> None:
        stock(without_tokens(obj) if isinstance(obj, TrainingArguments) else obj, *rest, **options)

    return standing_in(torch, "save", save) if tokens_of(args) else contextlib.nullcontext()


def mask_tokens(args: Any, folder: Path) -> None:
    """In a folder that has just been saved. ms-swift, for one, copies all its settings there as JSON."""
    for token in (token.encode() for token in tokens_of(args) if len(token) >= _SHORTEST_TOKEN):
        for path in folder.rglob("*"):
            if path.suffix in _TEXT_FILES and path.is_file() and token in (text := path.read_bytes()):
                atomic.write_bytes(path, text.replace(token, b"<HUB_TOKEN>"))
