"""Other folders that may hold the same adapter at the same step."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from hf_safe_save.formats.history import read_history
from hf_safe_save.storage import layout, names
from hf_safe_save.storage.names import step_of


class Match(Enum):
    """How sure the layout alone is that a place holds the same adapter at the same step."""

    CERTAIN = "certain"
    # A second copy outside any checkpoint, where nothing records the step.
    PRESUMED = "presumed"
    # It may be another adapter or another step. Only equal digests or equal trained values can tell.
    DOUBTFUL = "doubtful"


class Place(NamedTuple):
    folder: Path
    description: str
    match: Match


def places_near(folder: Path) -> Iterator[Place]:
    """The surest first."""
    above = layout.folder_above(folder)
    is_inside = not layout.is_checkpoint(folder) and (
        layout.is_checkpoint(above)
        or layout.holds_adapter(above)
        or layout.is_second_copy(folder)
        or _is_run(above)
    )
    top = above if is_inside else folder
    same = Match.CERTAIN if layout.is_checkpoint(top) else Match.PRESUMED
    if is_inside and not layout.is_second_copy(folder):
        same = Match.DOUBTFUL
    places = [Place(above, "the folder above", same)] if is_inside else []
    history = read_history(top)
    for other in reversed(layout.subfolders(top) if top.is_dir() else []):
        if layout.real(other) == layout.real(folder):
            continue
        if layout.is_checkpoint(other):
            # With a best checkpoint, the final adapter may be that one and not the last.
            is_same_step = history.step is not None and step_of(other) == history.step
            is_certain = is_same_step and not history.has_best_checkpoint and same is not Match.DOUBTFUL
            places.append(Place(other, other.name, Match.CERTAIN if is_certain else Match.DOUBTFUL))
        elif layout.holds_adapter(other):
            # Outside a checkpoint, two folders side by side may be two experiments.
            is_copy = layout.is_second_copy(other) and (not is_inside or same is Match.CERTAIN)
            match = same if is_copy else Match.DOUBTFUL
            places.append(Place(other, f"the {'folder' if is_inside else 'subfolder'} {other.name}", match))
    if layout.is_checkpoint(top) and (run := layout.folder_above(top)).is_dir():
        # The final adapter may be the last checkpoint's.
        finals = [path for path in (run, run / names.FINAL_ADAPTER) if layout.holds_adapter(path)]
        places += [Place(path, str(path), Match.DOUBTFUL) for path in finals]
    yield from sorted(places, key=lambda place: list(Match).index(place.match))


def run_of(folder: Path) -> Path:
    """The folder whose checkpoints are those of the same run."""
    above = layout.folder_above(folder)
    if layout.is_checkpoint(folder):
        return above
    if layout.is_checkpoint(above):
        return layout.folder_above(above)
    return folder if _is_run(folder) else above


def _is_run(folder: Path) -> bool:
    return any(step_of(path) is not None for path in folder.glob("checkpoint-*"))
