"""Hashing the files of a checkpoint, so that ranks can share the work and no file is read twice."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from hf_safe_save.storage import atomic, names

# DeepSpeed's shards, the Trainer's random states and the shards of torch.distributed.checkpoint.
_RANK_IN_NAME = re.compile(
    r"(?:zero_pp_rank_|rng_state_|data_state_|loop_state_|/__(?=\d+_\d+\.distcp))([0-9]{1,9})"
)


class Hashed(NamedTuple):
    digest: str
    size: int
    # The file's times just before it was read. While they and the size stay, so does the digest.
    times: str


def rank_of(name: str) -> int | None:
    """The rank that writes and loads this file, if its name says."""
    match = _RANK_IN_NAME.search(name)
    return int(match[1]) if match else None


def share_of(checkpoint: Path, rank: int, world_size: int) -> list[str]:
    """The files named after `rank`, or after ranks past `world_size` that it stands in for."""
    paths = (Path(parent, name) for parent, _, files in os.walk(checkpoint) for name in files)
    # By name first: on a network file system, thousands of ranks must not each look at every file.
    found = (path.relative_to(checkpoint).as_posix() for path in paths)
    own = [name for name in found if (owner := rank_of(name)) is not None and owner % world_size == rank]
    return [name for name in own if (checkpoint / name).is_file()]


def hash_files(checkpoint: Path, files: Iterable[str], known: Mapping[str, Hashed]) -> dict[str, Hashed]:
    """Reads only those that are not in `known`, or have changed since."""
    hashed = {}
    for name in files:
        # On NFS, only an open file is sure to show what another node wrote.
        with contextlib.suppress(FileNotFoundError), open(checkpoint / name, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            stamp = status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}"
            is_known = name in known and known[name][1:] == stamp
            hashed[name] = known[name] if is_known else Hashed(atomic.file_digest(checkpoint / name), *stamp)
    return hashed


def files_in(checkpoint: Path) -> list[str]:
    """Relative paths of all that a seal describes. Pipes and dangling links are no files."""
    paths = (
        Path(parent, name) for parent, _, files in os.walk(checkpoint) for name in files if is_described(name)
    )
    return sorted(path.relative_to(checkpoint).as_posix() for path in paths if path.is_file())


def is_described(relative_path: str) -> bool:
    """False for the seal itself, and for files that come and go."""
    name = relative_path.rpartition("/")[2]
    is_passing = name.startswith(names.TEMPORARY_PREFIX) or names.OF_A_FILE_MANAGER.fullmatch(name)
    return name not in (names.SEAL, names.SIGTERM_MARKER) and not is_passing


def sizes_in(folder: Path) -> dict[str, int]:
    """The size of every file at any depth, by its relative path. Any may vanish meanwhile."""
    found: dict[str, int] = {}
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                if entry.is_file():
                    found[entry.name] = entry.stat().st_size
                elif entry.is_dir(follow_symlinks=False):
                    found |= {f"{entry.name}/{name}": size for name, size in sizes_in(Path(entry)).items()}
    return found


def sync_files(checkpoint: Path) -> None:
    """Syncs all that this node sees of `checkpoint`, and the folder above."""
    folders = [checkpoint.parent, *(Path(parent) for parent, _, _ in os.walk(checkpoint))]
    atomic.sync_paths([*(checkpoint / name for name in files_in(checkpoint)), *folders])
