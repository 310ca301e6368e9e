"""Choosing the checkpoint to resume from. Every rank calls this, and all take the same one."""

from __future__ import annotations

import os
from pathlib import Path

from hf_safe_save.disk import names
from hf_safe_save.disk.checkpoints import checkpoint_at
from hf_safe_save.disk.seal import SAVED
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code, warning
from hf_safe_save.latest import choose_checkpoint, latest_checkpoint, why_not_resumable
from hf_safe_save.live.meeting import Meeting
from hf_safe_save.log import logger
from hf_safe_save.trainer.folders import settle_replaced
from hf_safe_save.trainer.run import Run


def checkpoint_to_resume(run: Run, requested: bool | str | os.PathLike[str]) -> Path | None:
    """None if the newest was asked for and there is none at all, which the Trainer reports itself."""
    directory = Path(run.args.output_dir)
    with run.meet("resume") as meeting:
        meeting.in_turn(run.writes, lambda: settle_replaced(directory))
        if isinstance(requested, bool):
            chosen = _newest(run, meeting, directory)
        else:
            chosen = Path(requested)
            meeting.agree(lambda: _require_resumable(chosen) if run.leads_node else None)
    seal = checkpoint_at(chosen).seal if chosen and meeting.leads else None
    if seal is not None and seal.state == SAVED:
        message = (
            "This checkpoint was copied or interrupted while other callbacks ran. Their files may be missing."
        )
        run.warn_once(warning(Code.CHECKPOINT_INCOMPLETE, message, file=chosen))
    return chosen


def _newest(run: Run, meeting: Meeting, directory: Path) -> Path | None:
    refused: dict[str, str] = {}

    def propose() -> str | None:
        choice = choose_checkpoint(directory, frozenset(refused))
        refused.update({path.name: reason for path, reason in choice.skipped})
        if choice.checkpoint is None and refused:
            reasons = "; ".join(f"{name}: {reason}" for name, reason in refused.items())
            message = (
                f"None of the checkpoints can be resumed ({reasons}). `hf-safe-save verify` says more. To "
                "start again from step 0, call train() without resume_from_checkpoint."
            )
            raise fail(Code.NOT_RESUMABLE, message, file=directory)
        return None if choice.checkpoint is None else choice.checkpoint.name

    while (name := meeting.from_leader(propose)) is not None:
        # Other nodes may have disks of their own.
        objection = why_not_resumable(directory / name) if run.leads_node and not meeting.leads else None
        objections: list[str | None] = meeting.decide(lambda: objection, list)  # noqa: B023
        if not any(objections):
            break
        refused[name] = next(
            f"on the node of rank {rank}, {text}" for rank, text in enumerate(objections) if text
        )
    if meeting.leads and name is not None:
        for skipped, reason in refused.items():
            logger.warning("Skipped %s: %s.", directory / skipped, reason)
        logger.info("Resuming from %s", directory / name)
    return None if name is None else directory / name


def _require_resumable(checkpoint: Path) -> None:
    if reason := why_not_resumable(checkpoint):
        newest = latest_checkpoint(checkpoint.parent)
        advice = f" The newest one that can is {newest}." if newest else ""
        if (checkpoint / names.CONFIG).exists():
            advice += (
                " To go on from a sound adapter alone, load it with is_trainable=True and start a new run."
            )
        raise fail(
            Code.NOT_RESUMABLE, f"The checkpoint cannot be resumed: {reason}.{advice}", file=checkpoint
        )
