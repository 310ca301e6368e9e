"""The metrics that a plain loop gives to `save`, as the seal records them."""

from __future__ import annotations

import math
from collections.abc import Mapping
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


def with_metric(keep: Keep, values: Mapping[str, float], greater_is_better: bool | None) -> Keep:
    """Settles what `keep_best` goes by, once the loop has given metrics."""
    if not (keep.best and values):
        return keep
    obvious = [name for name in ("eval_loss", "val_loss") if name in values] or list(values)
    if not keep.metric and len(obvious) > 1:
        message = f"keep_best could go by any of {', '.join(values)}. Name one with metric_for_best_model."
        raise fail(Code.BAD_ARGUMENT, message)
    metric = keep.metric or obvious[0]
    # As the Trainer decides it.
    is_greater = not metric.endswith("loss") if greater_is_better is None else greater_is_better
    return keep._replace(metric=metric, greater_is_better=is_greater)


def _number(name: object, value: Any) -> float:
    try:
        return math.nan if value is None else float(getattr(value, "detach", lambda: value)())
    except (TypeError, ValueError, RuntimeError):
        raise fail(Code.BAD_ARGUMENT, f"metrics[{name!r}] must be one number, not {value!r:.60}.") from None
