"""Keeps `hub_token` out of training_args.bin, which goes to the Hub and the mirror with the adapter."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import torch
from transformers import TrainingArguments

from hf_safe_save.checkpointing.stand_ins import standing_in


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
