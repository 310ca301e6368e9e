"""What the store is told about a run."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hf_safe_save.distributed.coordinator import DEFAULT_TIMEOUT, Coordinator, coordinate
from hf_safe_save.formats.keep import Keep
from hf_safe_save.storage import names


@dataclass(frozen=True)
class Settings:
    """The defaults are those of one process."""

    # Where the checkpoints go.
    directory: Path
    keep: Keep = field(default_factory=Keep)
    # When a checkpoint is due beside those that the loop asks for.
    save_minutes: float | None = None
    saves_on_sigterm: bool = False
    # Whether parts may copy their state to memory, and leave the writing to the thread.
    background: bool = False
    # Whether training goes on after a checkpoint has failed.
    trains_on: bool = False
    # A URL, which may hold a password.
    mirror: str | None = field(default=None, repr=False)
    # Models in `directory` without which no checkpoint can be loaded. The mirror gets them first.
    bases: tuple[Path, ...] = ()
    # The final adapter's folder, inside `directory`.
    final: str = names.FINAL_ADAPTER
    # The folders inside `directory` to which the script may save its result, as `save_model()` does.
    results: tuple[str, ...] = ()
    # Patterns of the files that hold the weights of such a result.
    result_weights: tuple[str, ...] = ()

    # What tells this experiment from another, as text, and whether `auto_resume` may go on with another.
    experiment: Mapping[str, str] = field(default_factory=dict)
    resumes_other_experiments: bool = False
    # Whether what earlier runs have left in `directory` may be deleted and overwritten.
    overwrites: bool = False
    # A folder in which the processes of one command note which places in a mirror they have taken.
    shared: Path | None = None

    world_size: int = 1
    # True on the ranks that write seals: rank 0, or the first rank of each node.
    writes: bool = True
    leads_node: bool = True
    # Seconds to wait for a rank that gives no sign of life.
    timeout: float = DEFAULT_TIMEOUT
    # False if no part runs a collective of the backend's, in which a rank could hang when another has failed.
    has_collectives: bool = True
    # For the seal: how the model is spread over the ranks, and the settings that reorder the backend's files.
    backend: str = "single"
    ordered_by: tuple[str, ...] = ()

    def coordinate(self, purpose: str) -> contextlib.AbstractContextManager[Coordinator]:
        """All ranks call this with the same `purpose`."""
        advice = (
            "All ranks must come to a save: see their logs, and set control.should_save alike on all. "
            "If they were only slow, pass a larger timeout."
        )
        return coordinate(purpose, self.timeout, advice, together=self.world_size > 1)
