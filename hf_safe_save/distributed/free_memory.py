"""How much of the host's memory this process may still take."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import psutil

_GROUPS = Path("/sys/fs/cgroup")
# For versions 2 and 1 of Linux's control groups: the files of the limit and of what is used, and the entry of
# memory.stat for cached files, which the kernel gives up when it must.
_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def free_memory() -> int:
    """In bytes: this rank's share of what the host, and any container or job around it, has left."""
    free = [psutil.virtual_memory().available]
    for group in _own_groups():
        for limit, used, cached in _FILES:
            # Without a limit, the file is absent or says "max".
            with contextlib.suppress(OSError, ValueError, KeyError):
                room = int((group / limit).read_text()) - int((group / used).read_text())
                stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                free.append(room + int(stat[cached]))
    return int(min(free)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _own_groups() -> set[Path]:
    """With those above them, as Slurm sets its limit on the job and not on the task."""
    groups = {_GROUPS, _GROUPS / "memory"}
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, kinds, path = line.split(":", 2)
            if kinds in ("", "memory"):
                own = Path(path.lstrip("/"))
                groups |= {_GROUPS / kinds / part for part in (own, *own.parents)}
    return groups
