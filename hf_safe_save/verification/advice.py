"""Where a damaged adapter's weights may still be.

`places_near` lists the folders that may hold the same adapter at the same step, which `repair` searches.
`advise` ends each error of `verify` with the best of them, and the command to run next.
"""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from hf_safe_save.checks.adapter_config import WRONG_CONFIG, lost_orders, same_arithmetic
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code, Severity
from hf_safe_save.formats.trainer_state import read_history
from hf_safe_save.storage import layout, names
from hf_safe_save.storage.names import step_of
from hf_safe_save.verification.adapter import Examined, examine

# Their messages already say what to do, or repair cannot help.
_SELF_CONTAINED = frozenset(
    {Code.CANNOT_CHECK, Code.FORMAT_TOO_NEW, Code.OVER_LIMIT, Code.LFS_POINTER, Code.OLD_LAYOUT}
    | {Code.BASE_VOCABULARY, Code.BASE_SHAPE, Code.BASE_LACKS_MODULE}
)
_NEEDS_CONFIG = WRONG_CONFIG | {Code.CONFIG_MISSING}
_MENDABLE = frozenset({Code.KEYS_MALFORMED, Code.CONFIG_UNREADABLE})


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


def advise(examined: Examined, known: dict[Path, Examined]) -> None:
    """`known` has the adapters that were examined already."""
    errors = [f for f in examined.findings if f.severity is Severity.ERROR and f.code not in _SELF_CONTAINED]
    if not errors:
        return
    try:
        source = _source_for(examined, known)
    except (OSError, SafeSaveError):
        source = None
    folder = examined.folder
    command = (
        f"hf-safe-save repair {shlex.quote(str(folder))} --output {shlex.quote(str(_output_for(folder)))}"
    )
    codes = {finding.code for finding in errors}
    if not examined.config.fields or codes & _NEEDS_CONFIG:
        is_recorded = _record_has_the_config(examined)
        needs_config = not is_recorded and not (source or "").startswith("A good copy")
        command += f" --config path/to/the/right/{names.CONFIG}" if needs_config else ""
    if source or codes <= _MENDABLE | _NEEDS_CONFIG:
        advice = f"{source or ''} Run: {command}".strip()
    else:
        advice = f"No sure copy is in sight. To search on, or find the last sound checkpoint, run: {command}"
    examined.findings[:] = [
        replace(finding, message=f"{finding.message} {advice}") if finding in errors else finding
        for finding in examined.findings
    ]


def _record_has_the_config(examined: Examined) -> bool:
    try:
        return examined.record is not None and not lost_orders(examined.record, examined.config.fields)
    except SafeSaveError:
        return False


def _source_for(examined: Examined, known: dict[Path, Examined]) -> str | None:
    folder = examined.folder
    pickled = folder / names.PICKLED_WEIGHTS
    if examined.weights != pickled and pickled.exists() and examine(folder, pickled).ok:
        return f"A good copy is in {pickled.name}, which PEFT passes over for this file."
    places = [place for place in places_near(folder) if place.match is not Match.DOUBTFUL]
    for place in places:
        if layout.holds_adapter(place.folder):
            other = known.get(place.folder) or known.setdefault(place.folder, examine(place.folder))
            own, keys = examined.config.fields, other.subject.tensors if other.subject else ()
            if other.ok and (
                not own or same_arithmetic(own, other.config.fields, keys) or other.digest == examined.digest
            ):
                return f"A good copy is in {place.description}."
    for where, name in [(folder, "this folder"), *((place.folder, place.description) for place in places)]:
        if where.is_dir() and layout.holds_backend_files(where):
            return f"DeepSpeed's or FSDP's own files in {name} may still have the weights."
        if full := layout.full_model_files(where):
            return f"{full[0].name} in {name} may still have the weights."
    return None


def _output_for(folder: Path) -> Path:
    """Beside the folder or its checkpoint, under a name that the Trainer does not take for a checkpoint."""
    above = layout.folder_above(folder)
    name = os.path.basename(os.path.abspath(folder))
    if layout.is_checkpoint(above) and not layout.is_checkpoint(folder):
        return run_of(folder) / f"repaired-{os.path.basename(os.path.abspath(above))}-{name}"
    return above / f"repaired-{name}"
