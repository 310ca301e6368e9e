"""Checking the files that a resume will load, with the reading shared among the ranks."""

from __future__ import annotations

import contextlib
import weakref
from pathlib import Path
from typing import Any

from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.storage.hashing import share_of
from hf_safe_save.verification.status import CheckpointStatus

# By Trainer, what was read in choosing its checkpoint. Choosing the route, which comes next, takes it.
_CHOSEN: weakref.WeakKeyDictionary[Any, CheckpointStatus] = weakref.WeakKeyDictionary()


def read_together(run: RunContext, coordinator: Coordinator, checkpoint: Path) -> CheckpointStatus:
    """Every rank calls this, and reads the files that are named after it, as it is about to load them.

    Each node's first rank reads the others when it asks about them, since nodes may have disks of their own.
    """
    chosen = _CHOSEN.pop(run.trainer, None) if run.trainer is not None else None
    if chosen is not None and chosen.path == checkpoint:
        return chosen
    status = CheckpointStatus(checkpoint)
    files = status.files

    def read_share() -> dict[str, bool]:
        # A file that cannot be read is left to the first rank, which says why.
        with contextlib.suppress(OSError):
            files.changed_for_resuming(share_of(checkpoint, coordinator.rank, coordinator.size))
        return files.intact

    found = coordinator.decide(
        read_share, lambda shares: {k: v for share in shares for k, v in share.items()}
    )
    files.intact.update(found)
    return status


def keep_for_route(run: RunContext, status: CheckpointStatus) -> None:
    _CHOSEN[run.trainer] = status
