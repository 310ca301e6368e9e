"""Which checkpoint a run resumes from, in output_dir or in the mirror. All ranks call everything here."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hf_safe_save.checkpointing.store import slots
from hf_safe_save.checkpointing.store.disks import clear_transit, find_disk, transit_folder
from hf_safe_save.checkpointing.store.earlier import EarlierRuns
from hf_safe_save.checkpointing.store.part import Part
from hf_safe_save.checkpointing.store.runs import Wish, identify, list_mirror
from hf_safe_save.checkpointing.store.settings import Settings
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.final_record import FinalRecord
from hf_safe_save.formats.identity import Identity
from hf_safe_save.log import logger
from hf_safe_save.storage import atomic, layout, names
from hf_safe_save.storage.hashing import share_of
from hf_safe_save.storage.remote import Storage
from hf_safe_save.verification.final import find_final_record, is_intact
from hf_safe_save.verification.latest import (
    choose_among,
    identities,
    in_order,
    list_checkpoints,
    list_earlier,
)
from hf_safe_save.verification.status import CheckpointStatus, Verdict

# How often a search starts over because a job that is still running has changed the mirror meanwhile.
_MOST_LISTINGS = 10


class _Source(NamedTuple):
    # Where it is or will be, inside output_dir.
    folder: str
    # Its folder in the mirror. Empty for one that is in output_dir.
    mirrored: str = ""
    is_finished_in_mirror: bool = False

    @property
    def name(self) -> str:
        return self.folder.rpartition("/")[2]


class Search:
    """Gives every rank the same checkpoint. The verdict on each is the worst that any node comes to."""

    def __init__(
        self, settings: Settings, coordinator: Coordinator, wish: Wish, *, auto_resume: bool
    ) -> None:
        """Raises unless the run may resume.

        With `auto_resume`, one that has no checkpoint starts from step 0.
        """
        self._settings, self._coordinator, self._auto_resume = settings, coordinator, auto_resume
        self._directory = directory = settings.directory
        coordinator.in_turn(
            settings.writes, lambda: _settle(settings, wish if isinstance(wish, Path) else None)
        )
        if isinstance(wish, Path) and layout.real(wish.parent) == layout.real(directory / names.REPLACED):
            # `latest` named it where it waited, and it has just been put back.
            wish = directory / wish.name
        self._wish, self.run = wish, identify(settings, coordinator, wish)
        self._storage = coordinator.agree(lambda: self.run.storage(settings))
        # What has been read of each checkpoint so far, so that nothing is read twice.
        self._read: dict[Path, CheckpointStatus] = {}
        self._verdicts: dict[str, Verdict] = {}
        # On the ranks that put them there, the folders that came from the mirror.
        self.downloaded: list[Path] = []

    def find(self) -> CheckpointStatus | None:
        """The checkpoint that was named, or else the newest that can be resumed, downloaded if need be.

        None if there is nothing to resume. Raises if there is, and none of it can be.
        """
        chosen = self._named(self._wish) if isinstance(self._wish, Path) else self._newest()
        return None if chosen is None else self._read[chosen]

    def fetch(self, name: str) -> Path | None:
        """The run's checkpoint of this name, if it is sound on the disk or in the mirror."""
        chosen = self._choose([source for source in self._sources if source.name == name])[0]
        return chosen and self._directory / chosen.folder

    def find_final(self, resumed: CheckpointStatus | None, max_steps: int) -> Path | None:
        """The run's final adapter, if that is intact and may be the end of the job that saved `resumed`.

        `max_steps` is 0 if it is not known yet.
        """
        directory, final, coordinator = self._directory, self._settings.final, self._coordinator
        is_newest = not isinstance(self._wish, Path) or self._wish.name == next(
            (s.name for s in self._sources), None
        )
        # To name an earlier checkpoint is to ask for its steps again.
        if self.run.saved is None or not is_newest:
            return None

        step, began = resumed.step if resumed else 0, resumed.seal.began if resumed and resumed.seal else 0

        def is_own(run: Path | Storage, folder: str) -> FinalRecord | None:
            record = find_final_record(run, folder)
            is_ours = (
                record
                and record.identity.id == self.run.identity.id
                # A later job has gone back to an earlier checkpoint, and on from there.
                and record.began >= began
                and record.is_the_end_of(step, max_steps)
            )
            return record if is_ours else None

        def on_the_disk() -> str | None:
            places = [directory, *reversed(list_earlier(directory))]
            found = (
                p / final for p in places if (record := is_own(p, final)) and is_intact(p / final, record)
            )
            return next(map(str, found), None)

        if found := coordinator.from_leader(on_the_disk):
            return Path(found)
        if (storage := self._storage) is None:
            return None
        copies = (final, f"{names.REPLACED}/{final}")
        for folder in coordinator.from_leader(lambda: [copy for copy in copies if is_own(storage, copy)]):
            if not self._download(
                final, functools.partial(_download_final, storage, folder), names.FINAL_RECORD
            ):
                return directory / final
        return None

    def _newest(self, instead_of: Path | None = None) -> Path | None:
        """With `instead_of`, the mirror's copy of that checkpoint or else the newest before it."""
        starts = self._auto_resume
        for _ in range(_MOST_LISTINGS):
            sources = listed = self._sources
            if instead_of is not None:
                last = names.step_of(instead_of) or 0
                earlier = (source for source in listed if (names.step_of(Path(source.name)) or 0) <= last)
                sources = [source for source in earlier if source != _Source(instead_of.name)]
            chosen, skipped = self._choose(sources)
            if not any(source.mirrored for source, _ in skipped):
                break
            del self._sources
            if {source for source in self._sources if source.mirrored} <= set(listed):
                break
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
                logger.warning("Skipped %s: %s.", self._directory / source.folder, reason)
            if chosen is not None:
                logger.info("Resuming from %s", self._directory / chosen.folder)
        return None if chosen is None else self._directory / chosen.folder

    def _named(self, checkpoint: Path) -> Path | None:
        directory, coordinator = self._directory, self._coordinator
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
            directory, own = self._directory, self.run.saved
            # Runs without an identity cannot be told apart, so none is looked for among the earlier ones.
            places = [*(list_earlier(directory) if own and own.id else ()), directory]
            local = [c for place in places for c in _of_the_run(list_checkpoints(place), own)]
            found = in_order(
                [*(_of_the_run(list_mirror(self._storage), own) if self._storage else ()), *local]
            )
            if self._storage:
                found.sort(key=lambda checkpoint: not _lacks_shards(checkpoint))
            return [
                _Source(c.path.name, c.path.as_posix(), c.sealed or bool(c.seal_error))
                if c.storage
                else _Source(c.path.relative_to(directory).as_posix().removeprefix(f"{names.REPLACED}/"))
                for c in reversed(found)
            ]

        return [_Source(*source) for source in self._coordinator.from_leader(list_both)]

    def _choose(self, sources: list[_Source]) -> tuple[_Source | None, list[tuple[_Source, str]]]:
        def download(folder: str, target: Path) -> str:
            # All of it: DeepSpeed looks for every rank's shard on each node, and FSDP may read any.
            return CheckpointStatus(Path(folder), self._storage).download(target)

        def verdict_on(source: _Source) -> Verdict:
            # One that was only doubted may yet be taken, so nothing is downloaded over it.
            if source.folder not in self._verdicts or not self._verdicts[source.folder].resumable:
                damage = source.mirrored and self._download(
                    source.folder, functools.partial(download, source.mirrored), names.SEAL
                )
                self._verdicts[source.folder] = (
                    Verdict(damage) if damage else self._verdict_on(self._directory / source.folder)
                )
            return self._verdicts[source.folder]

        return choose_among(sources, verdict_on)

    def _verdict_on(self, checkpoint: Path) -> Verdict:
        status = self._read[checkpoint] = read_together(self._coordinator, checkpoint)
        leads_node = self._settings.leads_node
        return Verdict(*self._coordinator.decide(lambda: status.verdict if leads_node else None, _worst))

    def _download(self, folder: str, download: Callable[[Path], str], last: str) -> str:
        """Puts a folder of the mirror on every disk, its file `last` last. If it is damaged, says how."""
        coordinator, directory = self._coordinator, self._directory
        is_kept_here = find_disk(coordinator, directory, self._settings.leads_node).is_kept_here
        staged, target = transit_folder(directory), directory / folder

        def fetch() -> str:
            clear_transit(directory)
            if coordinator.leads:
                logger.info("Downloading %s from the mirror.", folder)
            return download(staged)

        def put_in_place() -> None:
            EarlierRuns(self._settings, self.run.identity.id).rescue([target])
            if names.step_of(target) is not None:
                slots.set_aside(target)
            self.downloaded += [target] * (not target.exists())
            atomic.commit_folder(staged, target, last=last)

        try:
            damage: str = coordinator.decide(
                fetch if is_kept_here else str, lambda found: next(filter(None, found), "")
            )
            coordinator.agree(lambda: put_in_place() if is_kept_here and not damage else None)
        finally:
            atomic.remove_folder(staged)
        return damage and f"in the mirror, {damage}"

    def _was_any_finished(self) -> bool:
        """Whether a save ever ran to its end on every node, whatever has happened to it since."""

        def look() -> list[tuple[str, bool, bool]]:
            found = list_checkpoints(self._directory) if self._settings.leads_node else []
            # If rank 0 is on a new machine, it knows of no run, and other nodes may have one.
            if self.run.saved or self.run.identity.follows is not None:
                found = _of_the_run(found, self.run.saved)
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


def _of_the_run(oldest_first: list[CheckpointStatus], run: Identity | None) -> list[CheckpointStatus]:
    """Leaves out the finished checkpoints of other runs.

    With no `run`, that is all that have a readable seal.
    """
    owners = identities(oldest_first).items()
    return [c for c, owner in owners if not c.finished or c.seal_error or (run and owner.id == run.id)]


def _download_final(storage: Storage, folder: str, target: Path) -> str:
    files = storage.files(folder).keys() - {names.UPLOADING}
    with contextlib.suppress(FileNotFoundError):
        storage.side_by_side(
            [functools.partial(storage.download, f"{folder}/{f}", target / f) for f in files]
        )
    record = find_final_record(target, ".")
    return "" if record and is_intact(target, record) else "the final adapter is damaged"


def _worst(answers: list[Any]) -> Verdict:
    found = {rank: Verdict(*answer) for rank, answer in enumerate(answers) if answer}
    for rank, verdict in found.items():
        if verdict.obstacle:
            return Verdict(f"on the node of rank {rank}, {verdict.obstacle}") if rank else verdict
    return next((verdict for verdict in found.values() if verdict.doubt), Verdict())


def _settle(settings: Settings, named: Path | None) -> None:
    """Of a checkpoint and the one that it was to replace, keeps the one that `latest` would take."""

    def choose(successor: Path, old: Path) -> Path | None:
        is_old_named = named is not None and layout.real(named) == layout.real(old)
        candidates = [old, successor] if is_old_named else [successor, old]
        return choose_among(candidates, lambda path: CheckpointStatus(path).verdict)[0]

    for old in (settings.directory / names.REPLACED).glob("checkpoint-*"):
        successor = CheckpointStatus(settings.directory / old.name)
        if successor.seal and choose(successor.path, old) == successor.path:
            EarlierRuns(settings, successor.seal.identity.id).rescue([old])
    slots.settle_replaced(settings.directory, choose)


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
