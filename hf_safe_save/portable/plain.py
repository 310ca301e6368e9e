"""The settings of optimizers and schedulers as strict JSON."""

from __future__ import annotations

import math
from typing import Any

# JSON has no infinity, which a scheduler's best metric starts at.
_FLOAT = "$float"
# Stands for what is neither a number, text, nor a list or dict of those. The resumed run keeps its own.
_OPAQUE = "$opaque"


def encode(value: Any) -> Any:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {_FLOAT: str(value)}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, (list, tuple)):
        return [encode(item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: encode(item) for key, item in value.items()}
    return {_OPAQUE: type(value).__name__}


def decode(saved: Any, live: Any) -> Any:
    """`saved` in the form of `live`, which is the value that it replaces."""
    if isinstance(saved, list):
        matches = isinstance(live, (list, tuple)) and len(live) == len(saved)
        items = [decode(item, live[place] if matches else None) for place, item in enumerate(saved)]
        return tuple(items) if isinstance(live, tuple) else items
    if isinstance(saved, dict):
        if _OPAQUE in saved:
            return live
        if _FLOAT in saved:
            return float(saved[_FLOAT])
        present = live if isinstance(live, dict) else {}
        return {**present, **{key: decode(item, present.get(key)) for key, item in saved.items()}}
    return live.new_tensor(saved) if hasattr(live, "new_tensor") and saved is not None else saved
