"""Which checkpoint of a run to resume from. Reads files only, and never writes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.checkpoints import list_checkpoints
from hf_safe_save.verification.status import CheckpointStatus, status_of


class Choice(NamedTuple):
    checkpoint: Path | None
    # Newer checkpoints, each with the reason why it was passed over.
    skipped: list[tuple[Path, str]]


def latest_checkpoint(output_dir: str | os.PathLike[str]) -> str | None:
    """The newest checkpoint in `output_dir` that can be resumed, or None."""
    chosen = choose_checkpoint(Path(output_dir)).checkpoint
    return None if chosen is None else str(chosen)


def choose_checkpoint(run: Path) -> Choice:
    return choose_among(newest_first(run))


def newest_first(run: Path) -> list[Path]:
    try:
        return [checkpoint.path for checkpoint in reversed(list_checkpoints(run))]
    except OSError as error:
        raise fail(Code.BAD_ARGUMENT, f"The folder cannot be listed: {error}.", file=run) from error


def choose_among(candidates: Iterable[Path], judge: Callable[[Path], CheckpointStatus] = status_of) -> Choice:
    """The first that is beyond doubt, or else the first that can be resumed at all."""
    skipped: list[tuple[Path, str]] = []
    last_resort = None
    for path in candidates:
        status = judge(path)
        if status.resumable and not status.doubt:
            return Choice(path, skipped)
        last_resort = last_resort or (path if status.resumable else None)
        skipped.append((path, status.obstacle or status.doubt))
    return Choice(last_resort, [entry for entry in skipped if entry[0] != last_resort])
