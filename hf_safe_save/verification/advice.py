"""Ends each error with where the weights still are, and the command to run next."""

from __future__ import annotations

import os
import shlex
from dataclasses import replace
from pathlib import Path

from hf_safe_save.checks.adapter_config import WRONG_CONFIG, lost_orders, same_arithmetic
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code, Severity
from hf_safe_save.storage import layout, names
from hf_safe_save.verification.adapter import Examined, examine
from hf_safe_save.verification.nearby import Match, places_near, run_of

# Their messages already say what to do, or repair cannot help.
_SELF_CONTAINED = frozenset(
    {Code.CANNOT_CHECK, Code.FORMAT_TOO_NEW, Code.OVER_LIMIT, Code.LFS_POINTER, Code.OLD_LAYOUT}
    | {Code.BASE_VOCABULARY, Code.BASE_SHAPE, Code.BASE_LACKS_MODULE}
)
_NEEDS_CONFIG = WRONG_CONFIG | {Code.CONFIG_MISSING}
_MENDABLE = frozenset({Code.KEYS_MALFORMED, Code.CONFIG_UNREADABLE})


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
