"""Which ranks see the same output_dir. `save_on_each_node` does not say, as it also works on one disk."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.storage import atomic


class Disk(NamedTuple):
    """The one that this rank sees."""

    # True on one of its ranks, which moves its files to and from the mirror.
    is_kept_here: bool
    is_the_only_one: bool


def find_disk(coordinator: Coordinator, directory: Path, leads_node: bool) -> Disk:
    """All ranks call this. Each node leaves a file in `directory`, and each rank says which it sees first."""
    if coordinator.size == 1:
        return Disk(True, True)
    rank, stem = coordinator.rank, coordinator.from_leader(lambda: atomic.temporary_name(Path()).name)

    def leave_sign() -> bool:
        if leads_node:
            atomic.write_bytes(directory / f"{stem}.{rank}", b"", syncs=False)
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
