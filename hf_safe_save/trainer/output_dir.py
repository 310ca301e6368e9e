"""What a run knows of the folder that its checkpoints go to: what lay there first, and who else uses it."""

from __future__ import annotations

from pathlib import Path

from hf_safe_save.disk.checkpoints import list_checkpoints
from hf_safe_save.disk.seal import Seal
from hf_safe_save.findings import Code, warning
from hf_safe_save.log import logger
from hf_safe_save.storage import job_locks


class OutputDir:
    """Writers have one for each `train()`. It lists the folder once, so a save's cost does not grow."""

    def __init__(self, path: Path, run_id: str) -> None:
        self.path, self.run_id = path, run_id
        found = list_checkpoints(path)
        self._first_seals = {(c.seal.run_id, c.seal.sequence) for c in found if c.seal}
        self._unsealed = [(c.path.name, c.step, c.state_digest()) for c in found if c.seal is None]
        self.last_sequence = max((sequence for _, sequence in self._first_seals), default=0)

    def enter(self) -> bool:
        """Shows other jobs that this one is running. Warns, and gives False, if one of them is too."""
        job_locks.announce(self.path, self.run_id)
        others = self.other_jobs()
        for run_id, holder in others.items():
            message = (
                f"Another job ({holder}) is training into this folder, and the two would replace each "
                "other's checkpoints. Give each its own output_dir. If that job has died with its machine, "
                f"delete {job_locks.lock_file(self.path, run_id).name}."
            )
            logger.warning("%s", warning(Code.FOLDER_IN_USE, message, file=self.path))
        return not others

    def leave(self) -> None:
        job_locks.withdraw(self.run_id)

    def other_jobs(self) -> dict[str, str]:
        return {
            run_id: at for run_id, at in job_locks.running_jobs(self.path).items() if run_id != self.run_id
        }

    def is_from_another_job(self, seal: Seal | None) -> bool:
        """Whether another job wrote `seal` while this one ran. This needs no locks."""
        if seal is None or seal.run_id == self.run_id:
            return False
        return (seal.run_id, seal.sequence) not in self._first_seals

    def outdated_by(self, step: int) -> dict[str, str]:
        """The unsealed checkpoints with higher steps that were here first, for `Seal.outdates`."""
        return {name: digest for name, their_step, digest in self._unsealed if their_step > step}
