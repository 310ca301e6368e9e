"""`verify`: a file, an adapter, a checkpoint or all of a run."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hf_safe_save.checks.against_base import check_against_base
from hf_safe_save.checks.keys import with_right_keys
from hf_safe_save.checks.vllm import check_for_vllm
from hf_safe_save.errors import fail, failure
from hf_safe_save.findings import Code, Finding, Report, Severity, note
from hf_safe_save.formats.tensors import Advance
from hf_safe_save.formats.trainer_state import read_history
from hf_safe_save.storage import layout, names
from hf_safe_save.storage.layout import weights_in
from hf_safe_save.verification.adapter import Examined, examine, reported
from hf_safe_save.verification.advice import advise
from hf_safe_save.verification.checkpoint import Judged, check_successive, judge_unit
from hf_safe_save.verification.discovery import find_units, not_an_adapter
from hf_safe_save.verification.surroundings import (
    check_recorded_base,
    check_surroundings,
    standing_caveats,
    tokenizer_size,
)

if TYPE_CHECKING:
    from hf_safe_save.verification.base_model import Base

PathLike = str | os.PathLike[str]
SERVERS = {"vllm": check_for_vllm}
_NEVER_WEIGHTS = (".json", ".md", ".txt", ".yaml", ".yml", ".jinja", ".py")


def verify(path: PathLike, *, base: PathLike | None = None, server: str | None = None) -> Report:
    """Says what is wrong with an adapter's file or folder, a checkpoint, or a whole run. Never writes.

    `base` is a model's folder or Hub id, against whose config names and shapes are checked too.
    `server="vllm"` adds warnings for what that server refuses or ignores.
    Whatever is wrong with the files is in the report; only a wrong argument raises.
    """
    return verify_with_progress(path, base, server, lambda total: None)


def verify_with_progress(
    path: PathLike, base: PathLike | None, server: str | None, begin: Callable[[int], Advance | None]
) -> Report:
    """`begin` is given the number of bytes to read, and may answer with a function to tell as they are."""
    if server is not None and server not in SERVERS:
        raise fail(
            Code.BAD_ARGUMENT, f"server={server!r} is not known. The choices are: {', '.join(SERVERS)}."
        )
    root = as_path(path, "path")
    base_name = None if base is None else str(as_path(base, "base"))
    findings: list[Finding] = []
    judged: list[Judged] = []
    model = None
    with reported(findings, root):
        judged = _judge(root, findings, begin)
        if base_name is not None:
            from hf_safe_save.verification.base_model import Base

            model = Base(base_name)
    adapters = [adapter for unit in judged for adapter in unit.adapters]
    known = {adapter.folder: adapter for adapter in adapters if adapter.weights != root}
    for adapter in adapters:
        advise(adapter, known)
    for adapter in adapters:
        with reported(adapter.findings, adapter.folder):
            adapter.findings += _further_checks(adapter, model, server)
    parts = tuple(unit.report() for unit in judged)
    findings += [finding for part in parts for finding in part.findings]
    if unproven := [adapter for adapter in adapters if adapter.ok and not adapter.proven]:
        findings.append(_unproven(unproven, root, has_base=model is not None))
    return Report(
        os.fspath(path),
        tuple(findings),
        parts,
        proven=bool(parts) and all(part.proven for part in parts),
        resumable=parts[0].resumable if judged and judged[0].folder == root else None,
    )


def as_path(value: PathLike, name: str) -> Path:
    text = os.fspath(value) if isinstance(value, (str, os.PathLike)) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise fail(Code.BAD_ARGUMENT, f"`{name}` must be a path, and is {value!r:.100}.")
    return Path(os.path.expanduser(text))


def _judge(root: Path, findings: list[Finding], begin: Callable[[int], Advance | None]) -> list[Judged]:
    if not os.path.lexists(root):
        raise fail(
            Code.CANNOT_CHECK, "There is no such file or folder. Download an adapter from the Hub first."
        )
    if not root.is_dir():
        if root.suffix in _NEVER_WEIGHTS and root.name != names.CONFIG:
            raise fail(Code.CANNOT_CHECK, "This is not a file of weights. Name the adapter's folder.")
        if foreign := not_an_adapter(root):
            raise failure(foreign)
        weights = None if root.name == names.CONFIG else root
        examined = examine(root.parent, weights, begin(_size(weights or weights_in(root.parent))))
        if weights and (loaded := weights_in(root.parent)) != weights:
            instead = f"{loaded.name}, not this file" if loaded else f"only a file named {names.WEIGHTS}"
            examined.findings.append(
                note(Code.WRONG_FORMAT, f"From this folder PEFT loads {instead}.", file=root)
            )
        return [Judged(root, read_history(root.parent), [examined])]
    units = find_units(root, findings)
    advance = begin(sum(_size(weights_in(folder)) for unit in units for folder in unit.adapters))
    judged = [judge_unit(unit, advance) for unit in units]
    check_successive([unit for unit in judged if unit.status])
    return judged


def _size(file: Path | None) -> int:
    return file.stat().st_size if file and file.is_file() else 0


def _further_checks(adapter: Examined, base: Base | None, server: str | None) -> Iterator[Finding]:
    subject = adapter.subject
    if subject is None or not subject.tensors:
        return
    # Here and not in `examine`: the file is what was saved, so resuming and repair can use it.
    if adapter.record:
        found = {finding.code for finding in adapter.findings}
        yield from (c for c in standing_caveats(adapter.record, adapter.config.fields) if c.code not in found)
        yield from check_recorded_base(adapter.record.base, adapter.folder, base.name if base else None)
    yield from check_surroundings(adapter.folder, subject, base.name if base else None)
    if server and subject.config.method:
        yield from SERVERS[server](replace(subject, hint=base.hint) if base else subject)
    if base and not subject.is_xlora_expert:
        subject = subject if adapter.record else with_right_keys(subject)[0]
        tokens = tokenizer_size(adapter.folder) or tokenizer_size(layout.folder_above(adapter.folder))
        certain = list(check_against_base(subject, base.describe_for(subject), tokens))
        # The base settles what was only suspected.
        settled = () if adapter.record else (Code.TENSORS_MISSING, Code.KEYS_MALFORMED, Code.SHAPE_MISMATCH)
        adapter.findings[:] = [
            f for f in adapter.findings if f.severity is not Severity.WARNING or f.code not in settled
        ]
        reported_missing = any(finding.code is Code.TENSORS_MISSING for finding in adapter.findings)
        yield from (f for f in certain if not (reported_missing and f.code is Code.TENSORS_MISSING))


def _unproven(adapters: list[Examined], root: Path, *, has_base: bool) -> Finding:
    subject = "The adapter has" if len(adapters) == 1 else f"{len(adapters)} adapters have"
    fit = "" if has_base else ", or that every layer is there and fits the base (`--base MODEL` checks that)"
    message = (
        f"{subject} no digests, so nothing proves that the values are those that were trained{fit}. "
        "SafeAdapterSave writes digests with each save."
    )
    return note(Code.UNPROVEN, message, file=root)
