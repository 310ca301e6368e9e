"""The checkpoints of a run: which is newer than which, and which to resume from. It never writes.

Steps cannot tell the order, because an earlier run may have left higher ones. Times cannot, because
copying changes them. So each seal takes the next sequence number of its folder and of its run.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from hf_safe_save.errors import fail
from hf_safe_save.findings import Code, printable
from hf_safe_save.storage import names
from hf_safe_save.storage.remote import Storage, is_remote
from hf_safe_save.verification.mirrored import fetch, list_mirrored
from hf_safe_save.verification.status import CheckpointStatus, Verdict

ONLY_SEALED = "only a sealed checkpoint is resumed from a URL"


class Choice(NamedTuple):
    checkpoint: Path | None
    # Newer checkpoints, each with the reason why it was passed over.
    skipped: list[tuple[Path, str]]


def latest_checkpoint(output_dir: str | os.PathLike[str]) -> str | None:
    """The newest checkpoint in `output_dir` that can be resumed, or None.

    For a mirror's URL it gives a URL without secrets, after downloading that checkpoint to check it.
    """
    return find_latest(output_dir)[0]


def find_latest(run: str | os.PathLike[str]) -> tuple[str | None, list[tuple[Path, str]]]:
    """The same, and what was passed over."""
    if not is_remote(run):
        chosen, skipped = choose_among(newest_first(Path(run)))
        return None if chosen is None else str(chosen), skipped
    storage = Storage(str(run))
    found = {Path(checkpoint.folder): checkpoint for checkpoint in reversed(list_mirrored(storage))}

    def judge(folder: Path) -> Verdict:
        if found[folder].seal is None and not found[folder].seal_error:
            return Verdict(ONLY_SEALED)
        with tempfile.TemporaryDirectory(prefix="hf_safe_save.") as scratch:
            copy = Path(scratch, folder.name)
            damage = printable(fetch(storage, found[folder], copy))
            verdict = Verdict(damage) if damage else CheckpointStatus(copy).verdict
        return Verdict(*(text.replace(str(copy), storage.url_of(folder.as_posix())) for text in verdict))

    chosen, skipped = choose_among(found, judge)
    return None if chosen is None else storage.url_of(chosen.as_posix()), skipped


def list_checkpoints(run: Path) -> list[CheckpointStatus]:
    """Oldest first. Includes one that was moved aside for a save of the same name that was then killed."""
    found = [
        CheckpointStatus(path)
        for parent in (run / names.REPLACED, run)
        if parent.is_dir()
        for path in parent.iterdir()
        if names.step_of(path) is not None and path.is_dir()
    ]
    seals = [checkpoint.seal for checkpoint in found if checkpoint.seal]

    def age(checkpoint: CheckpointStatus) -> tuple[int, bool, int]:
        if checkpoint.seal:
            return checkpoint.seal.sequence, False, checkpoint.step
        earlier = [seal for seal in seals if seal.step < checkpoint.step]
        digest = checkpoint.state_digest() if any(seal.outdates for seal in earlier) else ""
        follows = [seal.sequence for seal in earlier if seal.outdates.get(checkpoint.path.name) != digest]
        return max(follows, default=0), True, checkpoint.step

    return sorted(found, key=age)


def newest_first(run: Path) -> list[Path]:
    try:
        return [checkpoint.path for checkpoint in reversed(list_checkpoints(run))]
    except OSError as error:
        raise fail(Code.BAD_ARGUMENT, f"The folder cannot be listed: {error}.", file=run) from error


def choose_among(
    candidates: Iterable[Path], judge: Callable[[Path], Verdict] = lambda path: CheckpointStatus(path).verdict
) -> Choice:
    """The first that is beyond doubt, or else the first that can be resumed at all."""
    skipped: list[tuple[Path, str]] = []
    last_resort = None
    for path in candidates:
        verdict = judge(path)
        if verdict.resumable and not verdict.doubt:
            return Choice(path, skipped)
        last_resort = last_resort or (path if verdict.resumable else None)
        skipped.append((path, verdict.obstacle or verdict.doubt))
    return Choice(last_resort, [entry for entry in skipped if entry[0] != last_resort])
