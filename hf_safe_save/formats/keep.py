"""The settings that say which checkpoints a run keeps. Each seal records them, so that `list` can explain."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple


class Keep(NamedTuple):
    # `save_total_limit`. None keeps all.
    limit: int | None = None
    # Beyond the limit: those whose step is a multiple of `every`, and the `best` few by `metric`.
    every: int | None = None
    best: int | None = None
    metric: str = ""
    greater_is_better: bool = False

    def to_fields(self) -> dict[str, Any]:
        return {
            "save_total_limit": self.limit,
            "keep_every": self.every,
            "keep_best": self.best,
            "metric": self.metric,
            "greater_is_better": self.greater_is_better,
        }

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Keep:
        limit, every, best = (
            None if fields[key] is None else int(fields[key])
            for key in ("save_total_limit", "keep_every", "keep_best")
        )
        return cls(limit, every, best, str(fields["metric"]), bool(fields["greater_is_better"]))
