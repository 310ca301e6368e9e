"""Each rank's position in the data, in its file data_state_RANK.pth."""

from __future__ import annotations

from pathlib import Path

import torch

from hf_safe_save.checkpointing.data.feed import Feed, Position
from hf_safe_save.checkpointing.storable import read_state, storable
from hf_safe_save.checkpointing.store.part import Checkpoint, Part

VERSION = 1


class DataPosition(Part):
    """It is restored by the `Feed`, which is given `read_position` before the loop begins to read.

    Its files are among those for resuming that `CheckpointStatus` knows, as a node may have only its own.
    """

    name = "data"

    def __init__(self, feed: Feed | None) -> None:
        self._feed = feed

    def write(self, checkpoint: Checkpoint) -> None:
        if self._feed and (position := self._feed.position()):
            checkpoint.folder.mkdir(parents=True, exist_ok=True)
            with open(_file(checkpoint.folder, checkpoint.coordinator.rank), "wb") as file:
                torch.save(storable({"format_version": VERSION, **position}), file)

    def mend(self, checkpoint: Checkpoint) -> None:
        # A callback may have drawn random numbers, as it does to generate a sample.
        self.write(checkpoint)


def read_position(checkpoint: Path, rank: int) -> Position | None:
    """None if the checkpoint has none."""
    return read_state(path, VERSION) if (path := _file(checkpoint, rank)).is_file() else None


def _file(checkpoint: Path, rank: int) -> Path:
    return checkpoint / f"data_state_{rank}.pth"
