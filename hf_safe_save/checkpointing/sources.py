"""Where a resume may find checkpoints: in output_dir and in the mirror. All ranks call every method."""

from __future__ import annotations

import functools
import itertools
from pathlib import Path
from typing import NamedTuple

from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.checkpointing.disks import Disk, clear_transit, find_disk, transit_folder
from hf_safe_save.checkpointing.retention import set_aside
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.formats.seal import Seal
from hf_safe_save.log import logger
from hf_safe_save.storage import atomic, names
from hf_safe_save.storage.remote import Storage
from hf_safe_save.verification.latest import list_checkpoints, newest_first
from hf_safe_save.verification.mirrored import fetch, list_mirrored, look_at
from hf_safe_save.verification.status import CheckpointStatus


class Source(NamedTuple):
    name: str
    # Its folder in the mirror. Empty for one that is in output_dir.
    mirrored: str = ""
    is_finished_in_mirror: bool = False


class Sources:
    def __init__(self, run: RunContext, coordinator: Coordinator, directory: Path) -> None:
        self._run, self._coordinator, self.directory = run, coordinator, directory
        url = run.options.mirror
        self._storage = None if url is None else coordinator.agree(lambda: Storage(url))

    @functools.cached_property
    def newest_first(self) -> list[Source]:
        """Of two copies, the local one comes first. Raises if the mirror cannot be reached."""
        return [Source(*source) for source in self._coordinator.from_leader(self._list)]

    def was_any_finished(self) -> bool:
        """Whether a save ever ran to its end on every node, whatever has happened to it since."""

        def look() -> list[tuple[str, bool, bool]]:
            found = list_checkpoints(self.directory) if self._run.leads_node else []
            return [(status.path.name, _was_finished(status), status.writing) for status in found]

        def conclude(nodes: list[list[tuple[str, bool, bool]]]) -> bool:
            seen = list(itertools.chain(*nodes))
            unfinished = {name for name, _, is_writing in seen if is_writing}
            return any(was_finished and name not in unfinished for name, was_finished, _ in seen)

        is_mirrored = any(source.is_finished_in_mirror for source in self.newest_first)
        return is_mirrored or self._coordinator.decide(look, conclude)

    def bring(self, source: Source) -> str:
        """Puts a mirrored checkpoint on every disk. If it is damaged, says how, and changes nothing."""
        storage, coordinator = self._storage, self._coordinator
        if storage is None or not source.mirrored:
            return ""
        disk, target = self._disk, self.directory / source.name
        staged = transit_folder(self.directory)

        def download() -> str:
            clear_transit(self.directory)
            checkpoint = look_at(storage, source.mirrored)
            if coordinator.leads and checkpoint.whole:
                logger.info("Downloading %s", storage.url_of(source.mirrored))
            # All of it: DeepSpeed looks for every rank's shard on each node, and FSDP may read any.
            return fetch(storage, checkpoint, staged)

        def put_in_place() -> None:
            set_aside(target, names.step_of(target) or 0)
            atomic.commit_folder(staged, target, last=names.SEAL)

        try:
            damage: str = coordinator.decide(
                download if disk.is_kept_here else str, lambda found: next(filter(None, found), "")
            )
            coordinator.agree(lambda: put_in_place() if disk.is_kept_here and not damage else None)
        finally:
            atomic.remove_folder(staged)
        return damage and f"in the mirror, {damage}"

    @functools.cached_property
    def _disk(self) -> Disk:
        return find_disk(self._coordinator, self.directory, self._run.leads_node)

    def _list(self) -> list[Source]:
        local = newest_first(self.directory)
        if self._storage is None:
            return [Source(path.name) for path in local]
        ages, sequence = [], 0.0
        for path in reversed(local):
            # One without a seal stays right after the sealed one before it.
            sequence = seal.sequence if (seal := CheckpointStatus(path).seal) else sequence
            ages.append((-1 if seal and _lacks_shards(seal) else sequence, True, Source(path.name)))
        for found in list_mirrored(self._storage):
            # Without a seal it has no place, and no use. It comes first, so that the user hears of it.
            source = Source(found.name, found.folder, found.whole or found.seal_error is not None)
            ages.append((found.sequence if found.seal else float("inf"), False, source))
        return [source for _, _, source in sorted(ages, key=lambda age: age[:2])[::-1]]


def _was_finished(status: CheckpointStatus) -> bool:
    if status.seal or status.seal_error:
        return not status.writing
    return status.finished and not (status.path / names.SIGTERM_MARKER).exists()


def _lacks_shards(seal: Seal) -> bool:
    """Whether other nodes' disks have the rest. Newer DeepSpeed refuses that, so the mirror comes first."""
    return 0 < sum(name.endswith("optim_states.pt") for name in seal.files) < seal.world_size
