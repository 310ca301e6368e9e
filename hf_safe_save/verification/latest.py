"""The checkpoints of a run: which is newer than which, and which to resume from. It never writes.

Steps cannot tell the order, because an earlier run may have left higher ones. Times cannot, because
copying changes them. So each seal says which job wrote it, and takes the next number of its folder and run.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.identity import Identity
from hf_safe_save.storage import names
from hf_safe_save.storage.remote import Storage, is_remote
from hf_safe_save.verification.status import CheckpointStatus, Verdict

T = TypeVar("T")


def latest_checkpoint(output_dir: str | os.PathLike[str]) -> str | None:
    """The newest checkpoint in `output_dir` that can be resumed, or None.

    For a mirror's URL it gives a URL without secrets, after downloading that checkpoint to check it.
    """
    return find_latest(output_dir)[0]


def find_latest(run: str | os.PathLike[str]) -> tuple[str | None, list[tuple[CheckpointStatus, str]]]:
    """The same, and the newer checkpoints that were passed over, each with the reason."""
    found = list_checkpoints(Storage(str(run)) if is_remote(run) else Path(run))
    chosen, skipped = choose_among(reversed(found), lambda checkpoint: checkpoint.verdict)
    if chosen is None:
        return None, skipped
    return chosen.storage.url_of(chosen.path.as_posix()) if chosen.storage else str(chosen.path), skipped


def list_checkpoints(run: Path | Storage, *, quick: bool = False) -> list[CheckpointStatus]:
    """Oldest first. Includes one that was moved aside for a save of the same name that was then killed."""
    if isinstance(run, Storage):
        folders = run.folders()
        waiting = run.folders(names.REPLACED) if names.REPLACED in folders else []
        paths = [*(Path(names.REPLACED, name) for name in waiting), *map(Path, folders)]
        wanted = (path for path in paths if names.step_of(path) is not None)
        return in_order(
            run.side_by_side([functools.partial(CheckpointStatus, p, run, quick=quick) for p in wanted])
        )
    try:
        paths = [
            path for parent in (run / names.REPLACED, run) if parent.is_dir() for path in parent.iterdir()
        ]
        return in_order(
            [CheckpointStatus(p, quick=quick) for p in paths if names.step_of(p) is not None and p.is_dir()]
        )
    except OSError as error:
        raise fail(Code.BAD_ARGUMENT, f"The folder cannot be listed: {error}.", file=run) from error


def in_order(found: list[CheckpointStatus]) -> list[CheckpointStatus]:
    """Oldest first. Copies of one checkpoint stay in the order in which they are given."""
    seals = [checkpoint.seal for checkpoint in found if checkpoint.seal]

    def age(checkpoint: CheckpointStatus) -> tuple[tuple[int, int], bool, int]:
        if checkpoint.seal:
            return checkpoint.seal.age, False, checkpoint.step
        # One without a seal follows the sealed ones with lower steps, unless they say that it was there
        # first.
        earlier = [seal for seal in seals if seal.step < checkpoint.step]
        digest = checkpoint.state_digest() if any(seal.outdates for seal in earlier) else ""
        follows = [seal.age for seal in earlier if seal.outdates.get(checkpoint.path.name) != digest]
        return max(follows, default=(0, 0)), True, checkpoint.step

    return sorted(found, key=age)


def identities(oldest_first: list[CheckpointStatus]) -> dict[CheckpointStatus, Identity]:
    """The run of each. One without a seal is taken to continue the run of the one before it."""
    found, identity = {}, Identity()
    for checkpoint in oldest_first:
        identity = found[checkpoint] = checkpoint.seal.identity if checkpoint.seal else identity
    return found


def list_earlier(run: Path) -> list[Path]:
    """The folders that earlier runs were moved to, oldest first. Each is laid out like an output_dir."""
    places = (place for place in (run / names.EARLIER).glob("run-*") if place.is_dir())
    return sorted(places, key=lambda place: (len(place.name), place.name))


def choose_among(
    newest_first: Iterable[T], verdict_on: Callable[[T], Verdict]
) -> tuple[T | None, list[tuple[T, str]]]:
    """The first that is beyond doubt, or else the first that can be resumed at all.

    Also gives those that were passed over, each with the reason.
    """
    skipped: list[tuple[T, str]] = []
    last_resort = None
    for candidate in newest_first:
        verdict = verdict_on(candidate)
        if verdict.resumable and not verdict.doubt:
            return candidate, skipped
        last_resort = last_resort or (candidate if verdict.resumable else None)
        skipped.append((candidate, verdict.obstacle or verdict.doubt))
    return last_resort, [entry for entry in skipped if entry[0] != last_resort]
