"""Moving checkpoints out of the way and back. One rank per file system calls these."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path

from hf_safe_save.disk import atomic, names
from hf_safe_save.disk.checkpoints import checkpoint_at
from hf_safe_save.disk.resume_files import is_for_resuming
from hf_safe_save.disk.seal import COMPLETE
from hf_safe_save.latest import adapter_folders


def make_room(folder: Path) -> None:
    """A finished checkpoint of the same name may be the last good one, so it waits aside until the seal."""
    settle_replaced(folder.parent)
    if checkpoint_at(folder).finished:
        atomic.move_folder(folder, folder.parent / names.REPLACED / folder.name)
    elif folder.is_dir():
        # Left by a save that was killed, perhaps under another backend or world size.
        for entry in folder.iterdir():
            if is_for_resuming(entry.name):
                shutil.rmtree(entry, ignore_errors=True) if entry.is_dir() else atomic.remove_quietly(entry)


def is_vacant(folder: Path) -> bool:
    return not folder.is_dir() or all(entry.name == names.SEAL for entry in folder.iterdir())


def give_up_room(folder: Path) -> None:
    if is_vacant(folder):
        atomic.remove_folder(folder)
    settle_replaced(folder.parent)


def settle_replaced(run: Path) -> None:
    """Drops each waiting checkpoint whose successor was sealed, and puts the others back."""
    waiting = run / names.REPLACED
    for old in sorted(waiting.iterdir()) if waiting.is_dir() else ():
        slot = checkpoint_at(run / old.name)
        if slot.finished and (slot.seal is None or slot.seal.state == COMPLETE):
            _carry_over(old, slot.path)
            atomic.remove_folder(old)
        elif checkpoint_at(old).finished:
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
            atomic.remove_folder(folder)
    settle_replaced(folder.parent)


def _carry_over(old: Path, new: Path) -> None:
    """The Trainer would have written over the old checkpoint, and so kept files that a user put there."""
    adapters = adapter_folders(old)
    for entry in old.iterdir():
        is_state = is_for_resuming(entry.name) or entry in adapters or entry.name == names.SIGTERM_MARKER
        is_weights = entry.name.startswith(("adapter_", "model", "pytorch_model", names.TEMPORARY_PREFIX))
        if not (is_state or is_weights or (new / entry.name).exists()):
            shutil.move(entry, new / entry.name)
