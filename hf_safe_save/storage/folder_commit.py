"""Gives a folder that was written under a temporary name its final name, over one that may be there."""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import sys
from collections.abc import Collection
from pathlib import Path

from hf_safe_save.disk import atomic

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def commit_folder(staged: Path, target: Path, *, last: str, obsolete: Collection[Path] = ()) -> None:
    """Moves all that is in `staged` to `target`, in one step where the file system can.

    What only `target` has stays, except for the relative paths in `obsolete`. Where it takes several
    steps, each file is still replaced whole, and the one called `last` is absent until all others are new.
    """
    entries = sorted(path.relative_to(staged) for path in staged.rglob("*"))
    for path in (*(staged / entry for entry in entries), staged):
        if path.exists():
            atomic.sync_path(path)
    target = Path(os.path.realpath(target))
    target.parent.mkdir(parents=True, exist_ok=True)
    if _exchange(staged, target, obsolete) if target.exists() else _rename(staged, target):
        atomic.sync_path(target.parent)
    else:
        _copy_each(staged, target, sorted(entries, key=lambda entry: entry == Path(last)), last)
        for entry in obsolete:
            (target / entry).unlink(missing_ok=True)
    atomic.remove_folder(staged)


def _rename(staged: Path, target: Path) -> bool:
    try:
        atomic.rename(staged, target)
    except OSError as error:
        if error.errno not in atomic.UNSUPPORTED:
            raise
        return False
    return True


def _exchange(staged: Path, target: Path, obsolete: Collection[Path]) -> bool:
    """Linux can swap two folders. Two renames would leave a moment in which neither has the name."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if swap is None:
        return False

    def keep(old: str, new: str) -> None:
        if not os.path.lexists(new) and Path(new).relative_to(staged) not in obsolete:
            os.link(old, new)

    with contextlib.suppress(OSError):
        shutil.copytree(target, staged, symlinks=True, copy_function=keep, dirs_exist_ok=True)
        # The copy has the old folder's time, by which it would be taken for abandoned.
        os.utime(staged)
        for folder, _, _ in os.walk(staged):
            atomic.sync_path(Path(folder))
        return bool(swap(_AT_FDCWD, bytes(staged), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) == 0)
    return False


def _copy_each(staged: Path, target: Path, entries: list[Path], last: str) -> None:
    with atomic.Transaction() as transaction:
        for entry in entries:
            if (staged / entry).is_dir():
                (target / entry).mkdir(parents=True, exist_ok=True)
            else:
                transaction.stage_copy(staged / entry, target / entry)
        (target / last).unlink(missing_ok=True)
        transaction.commit()
