"""What happens when a step of a checkpoint fails: every rank learns of it, and the folder is set aside."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from hf_safe_save.checkpointing.store import slots
from hf_safe_save.checkpointing.store.part import Checkpoint, Outcome
from hf_safe_save.distributed.coordinator import PATIENCE_SECONDS
from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code, warning
from hf_safe_save.log import logger
from hf_safe_save.verification.status import CheckpointStatus

_TAKEN_AWAY = "Other code has moved, deleted or rewritten the checkpoint's files before the seal."


def taken_away() -> SafeSaveError:
    """Raising this ends a save on every rank, and is no failure: uploaders move checkpoints on purpose."""
    return fail(Code.CHECKPOINT_INCOMPLETE, _TAKEN_AWAY)


@contextlib.contextmanager
def abandoning_on_error(checkpoint: Checkpoint, *, is_behind_training: bool = False) -> Iterator[None]:
    """After an error in the block, sets `checkpoint.outcome` and raises on every rank.

    It does not raise if the folder was only taken away, or the user asked to train on and all ranks can.
    """
    settings, coordinator = checkpoint.settings, checkpoint.coordinator
    try:
        yield
    except Exception as cause:
        # Without a backend's collectives, the other ranks come as soon as their disks let them.
        will_come = settings.trains_on and not settings.has_collectives
        error = coordinator.share_failure(cause, settings.timeout if will_come else PATIENCE_SECONDS)
        if {finding.message for finding in error.findings} == {_TAKEN_AWAY} and not coordinator.broken:
            checkpoint.outcome = "left"
            if is_behind_training and coordinator.leads:
                sequel = "It is not mirrored, and no older one is deleted. Use a checkpoint in on_save."
                logger.warning(
                    "%s",
                    warning(Code.CHECKPOINT_INCOMPLETE, f"{_TAKEN_AWAY} {sequel}", file=checkpoint.folder),
                )
            coordinator.in_turn(checkpoint.writes, lambda: slots.give_up_room(checkpoint.folder))
            return
        _abandon(checkpoint, {finding.code for finding in error.findings})
        trains_on = settings.trains_on and not coordinator.broken
        if coordinator.leads and (trains_on or (is_behind_training and not checkpoint.other_code.waits)):
            logger.error(
                "The checkpoint of step %d %s. Training %s.\n%s",
                checkpoint.step,
                "failed and was set aside" if checkpoint.outcome == "failed" else "met a failure and stays",
                "goes on" if trains_on else "stops at the next logged step or checkpoint",
                error,
            )
        if not trains_on:
            raise error from (cause.__cause__ if error is cause else cause)


def _abandon(checkpoint: Checkpoint, codes: set[Code]) -> None:
    """Moves the folder to where nothing takes it for a checkpoint, unless there is a reason to leave it."""
    coordinator, output_dir, folder = checkpoint.coordinator, checkpoint.output_dir, checkpoint.folder

    def decide() -> tuple[Outcome, bool]:
        """The outcome, and whether to move the folder."""
        if checkpoint.outcome == "sealed":
            return "sealed", False
        if Code.FOLDER_IN_USE in codes or (checkpoint.writes and output_dir.is_anothers(folder)):
            return "failed", False
        is_the_only_one = checkpoint.other_code.has_written or output_dir.has_lost_newest
        if is_the_only_one and not codes & {Code.NOT_FINITE, Code.REPLICAS_DIFFER}:
            return "left", False
        # Until it was marked, the folder may still be the last good checkpoint of that name.
        return "failed", checkpoint.owns_folder or not CheckpointStatus(folder).finished

    outcome: Outcome = "failed"
    # The first error is the one to report.
    with contextlib.suppress(OSError, SafeSaveError):
        outcome, moves = decide() if coordinator.broken else coordinator.from_leader(decide)
        if moves and not coordinator.broken:
            coordinator.in_turn(checkpoint.settings.leads_node, lambda: slots.set_aside(folder))
        elif moves and checkpoint.writes:
            slots.set_aside(folder)
    checkpoint.outcome = outcome
