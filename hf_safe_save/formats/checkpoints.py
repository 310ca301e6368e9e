"""The checkpoints of a run, and which is newer than which.

Steps cannot tell, because an earlier run may have left higher ones. Times cannot, because copying
changes them. So each seal takes the next sequence number of its folder and of its run.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from hf_safe_save.errors import SafeSaveError
from hf_safe_save.formats.seal import WRITING, Seal, read_seal
from hf_safe_save.storage import names
from hf_safe_save.storage.atomic import file_digest
from hf_safe_save.storage.names import step_of


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    # None also when the seal is unreadable.
    seal: Seal | None

    @property
    def finished(self) -> bool:
        """Whether its save ran to the end. It may have been damaged since."""
        has_state = (self.path / names.TRAINER_STATE).is_file()
        return has_state and (self.seal is None or self.seal.state != WRITING)

    def state_digest(self) -> str:
        try:
            return file_digest(self.path / names.TRAINER_STATE) if self.finished else ""
        except OSError:
            return ""


def checkpoint_at(path: Path) -> Checkpoint:
    try:
        seal = read_seal(path)
    except SafeSaveError:
        seal = None
    return Checkpoint(path, step_of(path) or 0, seal)


def list_checkpoints(run: Path) -> list[Checkpoint]:
    """Oldest first. Includes one that was moved aside for a save of the same name that was then killed."""
    found = [
        checkpoint_at(path)
        for parent in (run / names.REPLACED, run)
        if parent.is_dir()
        for path in parent.iterdir()
        if step_of(path) is not None and path.is_dir()
    ]
    seals = [checkpoint.seal for checkpoint in found if checkpoint.seal]

    def age(checkpoint: Checkpoint) -> tuple[int, bool, int]:
        if checkpoint.seal:
            return checkpoint.seal.sequence, False, checkpoint.step
        earlier = [seal for seal in seals if seal.step < checkpoint.step]
        digest = checkpoint.state_digest() if any(seal.outdates for seal in earlier) else ""
        follows = [seal.sequence for seal in earlier if seal.outdates.get(checkpoint.path.name) != digest]
        return max(follows, default=0), True, checkpoint.step

    return sorted(found, key=age)
