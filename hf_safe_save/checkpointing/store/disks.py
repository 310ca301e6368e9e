"""The mirror's side on the disks: which ranks see the same output_dir, and folders for files in transit."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.storage import atomic, names


class Disk(NamedTuple):
    """The one that this rank sees."""

    # True on one of its ranks, which moves its files to and from the mirror.
    is_kept_here: bool
    is_the_only_one: bool


def find_disk(coordinator: Coordinator, directory: Path, leads_node: bool) -> Disk:
    """All ranks call this. Each node leaves a file in `directory`, and each rank says which it sees first.

    `save_on_each_node` cannot tell, as it also works on a shared disk.
    """
    if coordinator.size == 1:
        return Disk(True, True)
    rank, stem = coordinator.rank, coordinator.from_leader(lambda: atomic.temporary_name(Path()).name)

    def leave_sign() -> bool:
        if leads_node:
            directory.mkdir(parents=True, exist_ok=True)
            (directory / f"{stem}.{rank}").touch()
        return leads_node

    try:
        nodes = coordinator.decide(
            leave_sign, lambda left: [r for r, has_left in enumerate(left) if has_left]
        )
        keepers: list[int] = coordinator.decide(
            lambda: next((node for node in nodes if (directory / f"{stem}.{node}").exists()), rank), list
        )
    finally:
        atomic.remove_quietly(directory / f"{stem}.{rank}")
    return Disk(keepers[rank] == rank, len(set(keepers)) == 1)


def transit_folder(directory: Path) -> Path:
    return Path(f"{atomic.temporary_name(directory)}{names.IN_TRANSIT}")


def clear_transit(directory: Path) -> None:
    """A job that was killed, perhaps on another machine, may have left whole checkpoints in these."""
    for folder in directory.glob(f"{names.TEMPORARY_PREFIX}*{names.IN_TRANSIT}"):
        atomic.remove_folder(folder)
