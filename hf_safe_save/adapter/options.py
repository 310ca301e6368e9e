"""The choices that decide what goes into an adapter's file."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from hf_safe_save.errors import fail
from hf_safe_save.findings import Code

DEFAULT_TIMEOUT = 300.0


@dataclass(frozen=True)
class Contents:
    save_embedding_layers: bool | Literal["auto"] = "auto"
    save_trained_base_weights: bool = True

    def __post_init__(self) -> None:
        if self.save_embedding_layers not in (True, False, "auto"):
            message = (
                f'save_embedding_layers must be True, False or "auto", not {self.save_embedding_layers!r}.'
            )
            raise fail(Code.BAD_ARGUMENT, message)
        require_flag("save_trained_base_weights", self.save_trained_base_weights)


def require_flag(name: str, value: object) -> None:
    if value not in (True, False):
        raise fail(Code.BAD_ARGUMENT, f"{name} must be True or False, not {value!r}.")


def checked_timeout(timeout: object) -> float:
    if timeout is None:
        return DEFAULT_TIMEOUT
    if (
        isinstance(timeout, bool)
        or not isinstance(timeout, (int, float))
        or math.isnan(timeout)
        or timeout <= 0
    ):
        raise fail(Code.BAD_ARGUMENT, f"timeout must be a number of seconds above zero, not {timeout!r}.")
    return float(timeout)
