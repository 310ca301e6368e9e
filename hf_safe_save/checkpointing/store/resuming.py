"""Which checkpoint a run resumes from, in output_dir or in the mirror. All ranks call everything here."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hf_safe_save.checkpointing.store import slots
from hf_safe_save.checkpointing.store.disks import clear_transit, find_disk, transit_folder
from hf_safe_save.checkpointing.store.part import Part
from hf_safe_save.checkpointing.store.settings import Settings
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.log import logger
from hf_safe_save.storage import atomic, layout, names
from hf_safe_save.storage.hashing import share_of
from hf_safe_save.storage.remote import Storage
from hf_safe_save.verification.latest import choose_among, in_order, list_checkpoints
from hf_safe_save.verification.status import CheckpointStatus, Verdict


class _Source(NamedTuple):
    name: str
    # Its folder in the mirror. Empty for one that is in output_dir.
    mirrored: str = ""
    is_finished_in_mirror: bool = False


class Search:
    """Gives every rank the same checkpoint. The verdict on each is the worst that any node comes to."""

    def __init__(self, settings: Settings, coordinator: Coordinator, *, auto_resume: bool) -> None:
        """With `auto_resume`, a run that never finished a checkpoint starts from step 0."""
        self._settings, self._coordinator, self._auto_resume = settings, coordinator, auto_resume
        self._directory, url = settings.directory, settings.mirror
        self._storage = None if url is None else coordinator.agree(lambda: Storage(url))
        # What has been read of each checkpoint so far, so that nothing is read twice.
        self._read: dict[Path, CheckpointStatus] = {}

    def find(self, named: Path | None = None) -> CheckpointStatus | None:
        """The checkpoint that was `named`, or else the newest that can be resumed, downloaded if need be.

        None if there is nothing to resume. Raises if there is, and none of it can be.
        """
        self._coordinator.in_turn(self._settings.writes, lambda: _settle(self._directory, named))
        chosen = self._newest() if named is None else self._named(named)
        return None if chosen is None else self._read[chosen]

    def fetch(self, name: str) -> bool:
        """Whether output_dir has a sound checkpoint of this name, once the mirror has been asked for it."""
        return self._choose([source for source in self._sources if source.name == name])[0] is not None

    def _newest(self, instead_of: Path | None = None) -> Path | None:
        """With `instead_of`, the mirror's copy of that checkpoint or else the newest before it."""
        sources, starts = self._sources, self._auto_resume
        if instead_of is not None:
            last = names.step_of(instead_of) or 0
            earlier = (source for source in sources if (names.step_of(Path(source.name)) or 0) <= last)
            sources = [source for source in earlier if source != _Source(instead_of.name)]
        chosen, skipped = self._choose(sources)
        if chosen is None and (self._was_any_finished() if starts else skipped):
            reasons = "; ".join(f"{source.name}: {reason}" for source, reason in skipped)
            reasons = reasons or (
                f"none is older than {instead_of.name}" if instead_of else "rank 0 has none"
            )
            advice = "move them away" if starts else "call train() without resume_from_checkpoint"
            message = (
                f"None of the checkpoints can be resumed ({reasons}). `hf-safe-save verify` says more. To "
                f"start again from step 0, {advice}."
            )
            raise fail(Code.NOT_RESUMABLE, message, file=self._directory)
        if self._coordinator.leads:
            for source, reason in skipped:
                logger.warning("Skipped %s: %s.", self._directory / source.name, reason)
            if chosen is not None:
                logger.info("Resuming from %s", self._directory / chosen.name)
            elif starts:
                logger.info("No checkpoint was ever finished, so training starts from step 0.")
        return None if chosen is None else self._directory / chosen.name

    def _named(self, checkpoint: Path) -> Path | None:
        directory, coordinator = self._directory, self._coordinator
        if layout.real(checkpoint.parent) == layout.real(directory / names.REPLACED):
            # `latest` named it where it waited, and it has just been put back.
            checkpoint = directory / checkpoint.name
        if not (obstacle := self._verdict_on(checkpoint).obstacle):
            return checkpoint
        is_inside = coordinator.from_leader(lambda: layout.real(checkpoint.parent) == layout.real(directory))
        # A name that neither output_dir nor the mirror has is a mistake, and no damage.
        if self._auto_resume and is_inside and any(s.name == checkpoint.name for s in self._sources):
            if coordinator.leads:
                logger.warning("Skipped %s: %s.", checkpoint, obstacle)
            return self._newest(instead_of=checkpoint)
        advice = coordinator.from_leader(lambda: _instead_of(checkpoint))
        raise fail(
            Code.NOT_RESUMABLE, f"The checkpoint cannot be resumed: {obstacle}.{advice}", file=checkpoint
        )

    @functools.cached_property
    def _sources(self) -> list[_Source]:
        """Newest first, and of two copies the local one. Raises if the mirror cannot be reached."""

        def list_both() -> list[_Source]:
            mirrored, local = (
                list_checkpoints(self._storage) if self._storage else [],
                list_checkpoints(self._directory),
            )
            found = in_order(mirrored + local)
            if self._storage:
                found.sort(key=lambda checkpoint: not _lacks_shards(checkpoint))
            return [
                _Source(c.path.name, c.path.as_posix(), c.sealed or bool(c.seal_error))
                if c.storage
                else _Source(c.path.name)
                for c in reversed(found)
            ]

        return [_Source(*source) for source in self._coordinator.from_leader(list_both)]

    def _choose(self, sources: list[_Source]) -> tuple[_Source | None, list[tuple[_Source, str]]]:
        verdicts: dict[str, Verdict] = {}

        def verdict_on(source: _Source) -> Verdict:
            # One that was only doubted may yet be taken, so nothing is downloaded over it.
            if source.name not in verdicts or not verdicts[source.name].resumable:
                damage = self._download(source)
                verdicts[source.name] = (
                    Verdict(damage) if damage else self._verdict_on(self._directory / source.name)
                )
            return verdicts[source.name]

        return choose_among(sources, verdict_on)

    def _verdict_on(self, checkpoint: Path) -> Verdict:
        status = self._read[checkpoint] = read_together(self._coordinator, checkpoint)
        leads_node = self._settings.leads_node
        return Verdict(*self._coordinator.decide(lambda: status.verdict if leads_node else None, _worst))

    def _download(self, source: _Source) -> str:
        """Puts a mirrored checkpoint on every disk. If it is damaged, says how, and changes nothing."""
        storage, coordinator, directory = self._storage, self._coordinator, self._directory
        if storage is None or not source.mirrored:
            return ""
        is_kept_here = find_disk(coordinator, directory, self._settings.leads_node).is_kept_here
        staged = transit_folder(directory)

        def download() -> str:
            clear_transit(directory)
            checkpoint = CheckpointStatus(Path(source.mirrored), storage)
            if coordinator.leads and checkpoint.sealed:
                logger.info("Downloading %s", storage.url_of(source.mirrored))
            # All of it: DeepSpeed looks for every rank's shard on each node, and FSDP may read any.
            return checkpoint.download(staged)

        def put_in_place() -> None:
            slots.set_aside(directory / source.name)
            atomic.commit_folder(staged, directory / source.name, last=names.SEAL)

        try:
            damage: str = coordinator.decide(
                download if is_kept_here else str, lambda found: next(filter(None, found), "")
            )
            coordinator.agree(lambda: put_in_place() if is_kept_here and not damage else None)
        finally:
            atomic.remove_folder(staged)
        return damage and f"in the mirror, {damage}"

    def _was_any_finished(self) -> bool:
        """Whether a save ever ran to its end on every node, whatever has happened to it since."""

        def look() -> list[tuple[str, bool, bool]]:
            found = list_checkpoints(self._directory) if self._settings.leads_node else []
            return [(status.path.name, _was_finished(status), status.writing) for status in found]

        def conclude(nodes: list[list[tuple[str, bool, bool]]]) -> bool:
            seen = list(itertools.chain(*nodes))
            unfinished = {name for name, _, is_writing in seen if is_writing}
            return any(was_finished and name not in unfinished for name, was_finished, _ in seen)

        is_mirrored = any(source.is_finished_in_mirror for source in self._sources)
        return is_mirrored or self._coordinator.decide(look, conclude)


def restore(coordinator: Coordinator, checkpoint: Path, parts: Sequence[Part]) -> None:
    """Has each part give the live objects their state from `checkpoint`. If any rank fails, all raise."""
    for part in parts:
        coordinator.outside(functools.partial(part.restore, checkpoint, coordinator))
        coordinator.agree(lambda: None)


def read_together(coordinator: Coordinator, checkpoint: Path) -> CheckpointStatus:
    """Each rank checks the files that are named after it, as it is about to load them.

    Each node's first rank reads the others when it asks about them.
    """
    status = CheckpointStatus(checkpoint)
    files = status.files

    def read_share() -> dict[str, bool]:
        # A file that cannot be read is left to the first rank, which says why.
        with contextlib.suppress(OSError):
            files.changed_for_resuming(share_of(checkpoint, coordinator.rank, coordinator.size))
        return files.intact

    found = coordinator.decide(read_share, lambda shares: {k: v for s in shares for k, v in s.items()})
    files.intact.update(found)
    return status


def _worst(answers: list[Any]) -> Verdict:
    found = {rank: Verdict(*answer) for rank, answer in enumerate(answers) if answer}
    for rank, verdict in found.items():
        if verdict.obstacle:
            return Verdict(f"on the node of rank {rank}, {verdict.obstacle}") if rank else verdict
    return next((verdict for verdict in found.values() if verdict.doubt), Verdict())


def _settle(directory: Path, named: Path | None) -> None:
    """Of a checkpoint and the one that it was to replace, keeps the one that `latest` would take."""

    def choose(successor: Path, old: Path) -> Path | None:
        is_old_named = named is not None and layout.real(named) == layout.real(old)
        candidates = [old, successor] if is_old_named else [successor, old]
        return choose_among(candidates, lambda path: CheckpointStatus(path).verdict)[0]

    slots.settle_replaced(directory, choose)


def _instead_of(refused: Path) -> str:
    others = (found for found in reversed(list_checkpoints(refused.parent)) if found.path != refused)
    newest = choose_among(others, lambda checkpoint: checkpoint.verdict)[0]
    advice = f" The newest one that can is {newest.path}." if newest else ""
    if (refused / names.CONFIG).exists():
        advice += " To go on from a sound adapter alone, load it with is_trainable=True and start a new run."
    return advice


def _was_finished(status: CheckpointStatus) -> bool:
    if status.seal or status.seal_error:
        return not status.writing
    return status.finished and not (status.path / names.SIGTERM_MARKER).exists()


def _lacks_shards(checkpoint: CheckpointStatus) -> bool:
    """Whether other nodes' disks have the rest. Newer DeepSpeed refuses that, so the mirror comes first."""
    seal = None if checkpoint.storage else checkpoint.seal
    return (
        seal is not None
        and 0 < sum(name.endswith("optim_states.pt") for name in seal.files) < seal.world_size
    )
