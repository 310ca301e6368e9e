"""Which training jobs are running in a folder.

Each job locks a file of its own there, and the operating system lifts the lock when the process ends. No
job ever waits for a lock, so one that outlives its job, as on NFS after a crash, cannot block a restart.
"""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import sys
from pathlib import Path
from typing import BinaryIO

# The Trainer pushes nothing to the Hub whose name starts with an underscore.
_PREFIX = "_safe_save_job."
# On Windows nobody else can read locked bytes, so the lock lies past the end of the text.
_LOCKED_BYTE = 4096

# By process, as a fork inherits this table and none of its locks.
_HELD: dict[tuple[int, str], tuple[Path, BinaryIO]] = {}


def lock_file(folder: Path, run_id: str) -> Path:
    return folder / f"{_PREFIX}{run_id}"


def announce(folder: Path, run_id: str) -> None:
    """Until `withdraw`, other processes see the job. Does nothing on a file system without locks."""
    path = lock_file(folder, run_id)
    # The file exists if another node of this job shares the folder. The first save reports other failures.
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        file = open(path, "xb", buffering=0)  # noqa: SIM115
        _HELD[os.getpid(), run_id] = path.absolute(), file
        try:
            _lock(file)
            file.seek(0)
            file.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
        except OSError:
            withdraw(run_id)


def withdraw(run_id: str) -> None:
    if held := _HELD.pop((os.getpid(), run_id), None):
        path, file = held
        with contextlib.suppress(OSError):
            file.close()
            path.unlink()


def announced(folder: Path) -> set[str]:
    """The run ids of jobs that are running, or that were killed."""
    return {path.name.removeprefix(_PREFIX) for path in folder.glob(f"{_PREFIX}*")}


def running_jobs(folder: Path) -> dict[str, str]:
    """The process and host of each job that another process runs, by run id. Clears dead jobs' files."""
    jobs = {}
    for path in folder.glob(f"{_PREFIX}*"):
        run_id = path.name.removeprefix(_PREFIX)
        # Opening and closing a file of our own would lift its lock.
        if (os.getpid(), run_id) in _HELD or not path.is_file():
            continue
        with contextlib.suppress(OSError):
            with open(path, "r+b", buffering=0) as file:
                holder = file.read(200).decode(errors="replace")
                if _is_locked(file):
                    jobs[run_id] = holder
                    continue
            path.unlink()
    return jobs


def _is_locked(file: BinaryIO) -> bool:
    try:
        _lock(file)
    except OSError as refusal:
        return refusal.errno in (errno.EACCES, errno.EAGAIN)
    return False


def _lock(file: BinaryIO) -> None:
    """Not flock, which forked data loaders would inherit, and keep after their trainer was killed."""
    if sys.platform == "win32":
        import msvcrt

        file.seek(_LOCKED_BYTE)
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _LOCKED_BYTE)
