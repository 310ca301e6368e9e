"""The metrics that a plain loop gives to `save`, as the seal records them."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from hf_safe_save.checkpointing.store.part import Part
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.keep import Keep
from hf_safe_save.formats.metrics import Metrics
from hf_safe_save.formats.seal import Seal


class Scores(Part):
    """It has no file. The loop loads no best checkpoint, so none is named: `keep_best` goes by the values."""

    name = "metrics"

    def __init__(self, step: int, metrics: Mapping[str, Any] | None) -> None:
        self.values = {str(name): _number(name, value) for name, value in (metrics or {}).items()}
        self._step = step if self.values else None

    def describe(self, seal: Seal) -> Seal:
        return replace(seal, metrics=Metrics(self.values.get("loss"), self.values, self._step))


def with_metric(
    keep: Keep, known: Collection[str], named: str | None, greater_is_better: bool | None
) -> Keep:
    """Settles what `keep_best` goes by.

    `known` are the names of all metrics that the loop has given so far.
    """
    wanted = (named, f"eval_{named}") if named else ("eval_loss", "val_loss")
    choices = [name for name in wanted if name in known][:1] or ([named] if named else sorted(known))
    if not (keep.best and choices):
        return keep
    if choices[1:]:
        message = f"keep_best could go by any of {', '.join(choices)}. Name one with metric_for_best_model."
        raise fail(Code.BAD_ARGUMENT, message)
    # As the Trainer decides it.
    is_greater = not choices[0].endswith("loss") if greater_is_better is None else greater_is_better
    return keep._replace(metric=choices[0], greater_is_better=is_greater)


def _number(name: object, value: Any) -> float:
    try:
        return math.nan if value is None else float(getattr(value, "detach", lambda: value)())
    except (TypeError, ValueError, RuntimeError):
        raise fail(Code.BAD_ARGUMENT, f"metrics[{name!r}] must be one number, not {value!r:.60}.") from None
