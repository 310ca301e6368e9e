"""Which checkpoints stay: deleting old ones, and moving replaced and failed ones out of the way.

One rank for each file system calls these.
"""

from __future__ import annotations

import contextlib
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.checkpointing.output_dir import OutputDir
from hf_safe_save.formats.seal import Seal
from hf_safe_save.storage import atomic, names
from hf_safe_save.storage.names import OF_A_FILE_MANAGER
from hf_safe_save.verification.latest import list_checkpoints
from hf_safe_save.verification.resume_files import is_for_resuming
from hf_safe_save.verification.status import CheckpointStatus

# The old checkpoint's weights and markers, which a resume would take for the new one's.
_SUPERSEDED = re.compile(
    r"(adapter_model|model|pytorch_model|value_head)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    rf"|{names.CONFIG}|{names.INITIAL_WEIGHTS}|{names.SIGTERM_MARKER}|{names.TEMPORARY_PREFIX}.*"
)


class Listed(NamedTuple):
    """What `expired` asks of a `CheckpointStatus`, for a checkpoint that is not on the disk."""

    path: Path
    seal: Seal | None
    sealed: bool
    finished: bool
    exploded: bool


def delete_expired(run: RunContext, output_dir: OutputDir) -> None:
    """Applies `save_total_limit`, once this step's checkpoint is sealed. Running jobs keep theirs."""
    if run.save_total_limit and run.save_total_limit > 0:
        others = output_dir.other_jobs()
        present = [c for c in list_checkpoints(run.directory) if not (c.seal and c.seal.run_id in others)]
        for path in expired(
            present, run.save_total_limit, run.checkpoint_folder, run.state.best_model_checkpoint
        ):
            atomic.remove_folder(path)


def expired(
    oldest_first: Sequence[CheckpointStatus | Listed], limit: int, newest: Path, best: str | None
) -> list[Path]:
    """Like the Trainer, keeps `limit` checkpoints, the newest and the best always among them."""
    kept = {newest.name}
    # By name: the best one's path may be from before the run was moved, or from another node.
    kept |= {
        checkpoint.path.name
        for checkpoint in oldest_first
        if best and checkpoint.path.name == Path(best).name
    }
    if any(checkpoint.exploded and checkpoint.path.name == newest.name for checkpoint in oldest_first):
        # So is the last one from before the weights exploded.
        kept.update([c.path.name for c in oldest_first if (c.sealed or c.finished) and not c.exploded][-1:])
    for checkpoint in reversed(oldest_first):
        # What a killed save left takes no good checkpoint's place.
        if len(kept) < limit and (checkpoint.sealed or checkpoint.finished):
            kept.add(checkpoint.path.name)
    # Without a seal or a state, it may be an adapter that the script saved under such a name.
    for checkpoint in reversed(oldest_first):
        if len(kept) < limit and checkpoint.seal is None:
            kept.add(checkpoint.path.name)
    return [checkpoint.path for checkpoint in oldest_first if checkpoint.path.name not in kept]


def make_room(folder: Path) -> None:
    """A finished checkpoint of the same name may be the last good one, so it waits aside until the seal."""
    settle_replaced(folder.parent)
    if CheckpointStatus(folder).finished:
        atomic.move_folder(folder, folder.parent / names.REPLACED / folder.name)
    elif folder.is_dir():
        # Left by a save that was killed, perhaps under another backend or world size.
        for entry in folder.iterdir():
            if is_for_resuming(entry.name):
                shutil.rmtree(entry, ignore_errors=True) if entry.is_dir() else atomic.remove_quietly(entry)


def is_vacant(folder: Path) -> bool:
    """True if the folder is gone, or holds nothing but our mark."""
    entries = folder.iterdir() if folder.is_dir() else ()
    return all(entry.name == names.SEAL or OF_A_FILE_MANAGER.fullmatch(entry.name) for entry in entries)


def give_up_room(folder: Path) -> None:
    """Undoes `make_room`, for a checkpoint that other code has taken away."""
    if is_vacant(folder):
        atomic.remove_folder(folder)
    settle_replaced(folder.parent)


def settle_replaced(run: Path, choose: Callable[[Path, Path], Path | None] = lambda *_: None) -> None:
    """Drops each waiting checkpoint whose successor was sealed, and puts the others back.

    `choose` is given the successor and the waiting one, and may name the one to keep.
    """
    waiting = run / names.REPLACED
    for old in sorted(waiting.iterdir()) if waiting.is_dir() else ():
        slot = CheckpointStatus(run / old.name)
        kept = choose(slot.path, old)
        is_sealed = slot.finished and not slot.awaits_callbacks
        if kept == slot.path or (kept is None and is_sealed):
            _carry_over(old, slot.path)
            atomic.remove_folder(old)
        elif CheckpointStatus(old).finished:
            atomic.remove_folder(slot.path)
            atomic.move_folder(old, slot.path)
        else:
            atomic.remove_folder(old)
    with contextlib.suppress(OSError):
        waiting.rmdir()


def set_aside(folder: Path, step: int) -> None:
    """Keeps the latest failure only, under a name that no tool takes for a checkpoint."""
    failed = folder.parent / names.FAILED
    if folder.exists():
        for older in failed.glob("step-*"):
            atomic.remove_folder(older)
        try:
            atomic.move_folder(folder, failed / f"step-{step}")
        except OSError:
            # A full disk has no room for even a folder's name.
            if not CheckpointStatus(folder).finished:
                atomic.remove_folder(folder)
    settle_replaced(folder.parent)


def _carry_over(old: Path, new: Path) -> None:
    """The Trainer would have written over the old checkpoint, and so kept files that a user put there."""
    seal = CheckpointStatus(old).seal
    adapters = {adapter.folder for adapter in seal.adapters} if seal else set()
    for entry in old.iterdir():
        is_superseded = (
            is_for_resuming(entry.name) or entry.name in adapters or _SUPERSEDED.fullmatch(entry.name)
        )
        if not (is_superseded or (new / entry.name).exists()):
            shutil.move(entry, new / entry.name)
