"""Frees the name checkpoint-N for a save, by moving a replaced or a failed checkpoint out of the way.

One rank for each file system calls these.
"""

from __future__ import annotations

import contextlib
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from hf_safe_save.storage import atomic, names
from hf_safe_save.storage.names import OF_A_FILE_MANAGER
from hf_safe_save.verification.resume_files import is_for_resuming
from hf_safe_save.verification.status import CheckpointStatus

# The old checkpoint's weights and markers, which a resume would take for the new one's.
_SUPERSEDED = re.compile(
    r"(adapter_model|model|pytorch_model|value_head)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    rf"|{names.CONFIG}|{names.INITIAL_WEIGHTS}|{names.SIGTERM_MARKER}|{names.TEMPORARY_PREFIX}.*"
)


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
        is_sealed = slot.finished and not slot.awaits_seal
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


def set_aside(folder: Path) -> None:
    """Keeps the latest failure only, under a name that no tool takes for a checkpoint."""
    failed = folder.parent / names.FAILED
    if folder.exists():
        for older in failed.glob("step-*"):
            atomic.remove_folder(older)
        try:
            atomic.move_folder(folder, failed / f"step-{names.step_of(folder)}")
        except OSError:
            # A full disk has no room for even a folder's name.
            if not CheckpointStatus(folder).finished:
                atomic.remove_folder(folder)
    settle_replaced(folder.parent)


def _carry_over(old: Path, new: Path) -> None:
    """The Trainer would have written over the old checkpoint, and so kept files that a user put there."""
    seal = CheckpointStatus(old).seal
    of_parts = {adapter.folder for adapter in seal.adapters} if seal else set()
    of_parts |= {name.partition("/")[0] for files in (seal.parts.values() if seal else ()) for name in files}
    for entry in old.iterdir():
        is_superseded = (
            is_for_resuming(entry.name) or entry.name in of_parts or _SUPERSEDED.fullmatch(entry.name)
        )
        if not (is_superseded or (new / entry.name).exists()):
            shutil.move(entry, new / entry.name)
