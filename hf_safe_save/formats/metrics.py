"""How well a run was doing at a checkpoint, as its seal records it and as the Trainer's log tells it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

_TIMINGS = ("_runtime", "_per_second", "_preparation_time")


class Metrics(NamedTuple):
    # The last training loss that was logged.
    loss: float | None = None
    # The metrics of the last step that was evaluated, by the Trainer's names.
    evaluation: Mapping[str, float] = {}
    evaluated_step: int | None = None
    # The name of the best checkpoint so far, such as "checkpoint-500", and the value that made it the best.
    best: str | None = None
    best_metric: float | None = None


def metrics_by_step(log: Iterable[Any]) -> dict[int, Metrics]:
    """For each step in the Trainer's `log_history`, the loss and the evaluation that were known by then."""
    found: dict[int, Metrics] = {}
    loss, evaluated = None, None
    evaluation: dict[str, float] = {}
    for entry in log:
        if isinstance(entry, dict) and type(step := entry.get("step")) is int:
            loss = entry["loss"] if _is_number(entry.get("loss")) else loss
            if new := {key: value for key, value in entry.items() if is_metric(key) and _is_number(value)}:
                # Each of several evaluation sets has an entry of its own.
                evaluation, evaluated = evaluation | new if evaluated == step else new, step
            found[step] = Metrics(loss, evaluation, evaluated)
    return found


def metrics_of(state: Mapping[str, Any]) -> Metrics:
    """`state` has the fields of the Trainer's state. What cannot be made out counts as absent."""
    best, value = state.get("best_model_checkpoint"), state.get("best_metric")
    last = next(reversed(metrics_by_step(state.get("log_history") or ()).values()), Metrics())
    return last._replace(best=name_of(best), best_metric=value if _is_number(value) else None)


def name_of(checkpoint: object) -> str | None:
    """The last part of a checkpoint's path, which may be from another machine or operating system."""
    return re.split(r"[/\\]", checkpoint.rstrip("/\\"))[-1] if isinstance(checkpoint, str) else None


def for_json(value: float | None) -> float | str | None:
    """JSON has no NaN or infinity, so they become text that `float` reads."""
    return value if value is None or math.isfinite(value) else str(value)


def is_metric(key: object) -> bool:
    return isinstance(key, str) and key.startswith("eval_") and not key.endswith(_TIMINGS)


def _is_number(value: object) -> bool:
    """JSON's integers may be too large for a float."""
    return isinstance(value, float) or (type(value) is int and abs(value) < 2**63)
