"""Which run a checkpoint or a final adapter belongs to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

# The entry of an experiment that names the kind of model. No resume can bridge a change in it.
MODEL = "model"
# A run that goes on keeps its own rate. So another one matters only where no step would be taken.
LEARNING_RATE = "learning rate"


class Identity(NamedTuple):
    """It lasts across resumes. `Identity()` stands for all that was saved without one."""

    id: str = ""
    # The id of the run that the same process had finished before it, in the same output_dir.
    follows: str | None = None
    # What tells this experiment from another, as text: the seed, the global batch and so on.
    experiment: Mapping[str, str] = {}

    def differences(self, now: Mapping[str, str], *, of_a_result: bool = False) -> dict[str, str]:
        """A clause for each entry that is otherwise `now`. What only one side knows is no difference."""
        return {
            key: f"the {key} was {value} and is now {now[key]}"
            for key, value in self.experiment.items()
            if now.get(key, value) != value and (of_a_result or key != LEARNING_RATE)
        }

    def to_fields(self) -> dict[str, Any]:
        return {"id": self.id, "follows": self.follows, "experiment": dict(self.experiment)}

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any] | None) -> Identity:
        if fields is None:
            return cls()
        follows = None if fields["follows"] is None else str(fields["follows"])
        return cls(
            str(fields["id"]), follows, {key: str(value) for key, value in fields["experiment"].items()}
        )
