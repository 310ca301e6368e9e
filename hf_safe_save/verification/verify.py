"""`verify`: a report on a file, an adapter, a checkpoint or all of a run.

Each checkpoint, and each adapter outside one, is a row. A row has the findings on its adapters, and those
on the seal, the other files and how far training had come. `CheckpointStatus` says whether it resumes.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from hf_safe_save.base.finding import BaseName, base_of
from hf_safe_save.checks.against_base import check_against_base
from hf_safe_save.checks.keys import with_right_keys
from hf_safe_save.checks.servers import changes_for, require_server
from hf_safe_save.errors import fail, failure
from hf_safe_save.findings import Code, Finding, Report, Severity, error, errors_in, note, sample, warning
from hf_safe_save.formats.tensors import Advance
from hf_safe_save.formats.trainer_state import History, read_history
from hf_safe_save.storage import layout, names
from hf_safe_save.storage.layout import weights_in
from hf_safe_save.storage.remote import without_secrets
from hf_safe_save.verification.adapter import Examined, examine, examine_plain_file, reported
from hf_safe_save.verification.advice import advise
from hf_safe_save.verification.copies import is_elsewhere, local_copy, renamed
from hf_safe_save.verification.discovery import Unit, find_units, not_an_adapter
from hf_safe_save.verification.full_model import check_full_model, weight_files
from hf_safe_save.verification.merged import check_merged
from hf_safe_save.verification.resume_files import SavedFiles, is_for_resuming
from hf_safe_save.verification.status import CheckpointStatus
from hf_safe_save.verification.surroundings import (
    check_recorded_files,
    check_surroundings,
    has_new_tokens,
    standing_caveats,
    tokenizer_size,
)

if TYPE_CHECKING:
    from hf_safe_save.base.stored import StoredBase

PathLike = str | os.PathLike[str]
_NEVER_WEIGHTS = (".json", ".md", ".txt", ".yaml", ".yml", ".jinja", ".py")
_OF_AN_ADAPTER = (names.WEIGHTS, names.PICKLED_WEIGHTS, names.CONFIG)


@dataclass
class _Row:
    folder: Path
    history: History
    adapters: list[Examined]
    # Those about no one adapter.
    findings: list[Finding] = field(default_factory=list)
    # None unless it is a checkpoint.
    status: CheckpointStatus | None = None
    # Whether it is a merged or a full model whose weights match their digests.
    is_proven_model: bool = False

    def report(self) -> Report:
        findings = (*self.findings, *(f for adapter in self.adapters for f in adapter.findings))
        return Report(
            str(self.folder),
            findings,
            proven=self.is_proven_model or (bool(self.adapters) and all(a.proven for a in self.adapters)),
            resumable=self.status.verdict.resumable if self.status else None,
        )


def verify(path: PathLike, *, base: PathLike | None = None, server: str | None = None) -> Report:
    """Says what is wrong with an adapter's file or folder, a checkpoint, or a whole run. Never writes.

    `path` may also be an fsspec URL or, if no such path exists, a Hub id. Their files are downloaded.
    `base` is a model's folder or Hub id, against whose config names and shapes are checked too.
    `server`, which is "vllm" or "llama.cpp", adds what `export` would change for that server.
    Whatever is wrong with the files is in the report; only a wrong argument raises.
    """
    return verify_with_progress(path, base, server, lambda total: None)


def verify_with_progress(
    path: PathLike, base: PathLike | None, server: str | None, begin: Callable[[int], Advance | None]
) -> Report:
    """`begin` is given the number of bytes to read, and may answer with a function to tell as they are."""
    if server is not None:
        require_server(server)
    root = as_path(path, "path")
    base_name = None if base is None else str(as_path(base, "base"))
    if not is_elsewhere(path):
        return replace(_verify_here(root, base_name, server, begin, advises=True), path=os.fspath(path))
    shown, findings = without_secrets(str(path)).rstrip("/"), list[Finding]()
    with reported(findings, shown), local_copy(str(path)) as copy:
        # The advice would be a command to repair the copy.
        return renamed(_verify_here(copy, base_name, server, begin, advises=False), copy, shown)
    return Report(shown, tuple(findings))


def _verify_here(
    root: Path,
    base_name: str | None,
    server: str | None,
    begin: Callable[[int], Advance | None],
    *,
    advises: bool,
) -> Report:
    findings: list[Finding] = []
    rows: list[_Row] = []
    bases: dict[Path, StoredBase] = {}
    with reported(findings, root):
        rows = _rows_under(root, findings, begin)
        bases = _open_bases(rows, base_name) if base_name is not None else {}
    adapters = [adapter for row in rows for adapter in row.adapters]
    known = {adapter.folder: adapter for adapter in adapters if adapter.weights != root}
    for adapter in adapters if advises else ():
        advise(adapter, known)
    for adapter in adapters:
        with reported(adapter.findings, adapter.folder):
            adapter.findings += _further_checks(adapter, bases.get(adapter.folder), server)
    parts = tuple(row.report() for row in rows)
    findings += [finding for part in parts for finding in part.findings]
    if unproven := [adapter for adapter in adapters if adapter.ok and not adapter.proven]:
        findings.append(_unproven(unproven, root, has_base=bool(bases)))
    return Report(
        str(root),
        tuple(findings),
        parts,
        proven=bool(parts) and all(part.proven for part in parts),
        resumable=parts[0].resumable if rows and rows[0].folder == root else None,
    )


def _open_bases(rows: list[_Row], given: str) -> dict[Path, StoredBase]:
    """By each adapter's folder. One that names this very base gets the revision that it was trained on."""
    from hf_safe_save.base.stored import StoredBase

    adapters = [adapter for row in rows for adapter in row.adapters]
    named = {a.folder: base_of(a.config.fields, a.record, given=given) or BaseName(given) for a in adapters}
    opened = {base: StoredBase(base.fetch(weights=False), given) for base in set(named.values())}
    return {folder: opened[base] for folder, base in named.items()}


def as_path(value: PathLike, name: str) -> Path:
    text = os.fspath(value) if isinstance(value, (str, os.PathLike)) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise fail(Code.BAD_ARGUMENT, f"`{name}` must be a path, and is {value!r:.100}.")
    return Path(os.path.expanduser(text))


def _rows_under(root: Path, findings: list[Finding], begin: Callable[[int], Advance | None]) -> list[_Row]:
    if not os.path.lexists(root):
        raise fail(Code.CANNOT_CHECK, "There is no such file or folder.")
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
        return [_Row(root, read_history(root.parent), [examined])]
    units = find_units(root, findings)
    files = [weights_in(folder) for unit in units for folder in unit.adapters]
    files += [file for unit in units if unit.is_merged for file in unit.folder.glob("*.safetensors")]
    advance = begin(sum(map(_size, files)))
    rows = [_row_of(unit, advance) for unit in units]
    _check_successive([row for row in rows if row.status])
    return rows


def _size(file: Path | None) -> int:
    return file.stat().st_size if file and file.is_file() else 0


def _further_checks(adapter: Examined, base: StoredBase | None, server: str | None) -> Iterator[Finding]:
    subject = adapter.subject
    if subject is None or not subject.tensors:
        return
    # Here and not in `examine`: the file is what was saved, so resuming and repair can use it.
    if adapter.record:
        found = {finding.code for finding in adapter.findings}
        yield from (c for c in standing_caveats(adapter.record, adapter.config.fields) if c.code not in found)
        yield from check_recorded_files(adapter.record, adapter.folder)
    yield from check_surroundings(adapter.folder, subject, base.folder if base else None)
    if server and subject.config.method:
        named = base_of(subject.config.fields, subject.record, adapter.folder)
        adds_tokens = has_new_tokens(adapter.folder, base.folder if base else named and named.find())
        changes = changes_for(server, replace(subject, hint=base.hint) if base else subject, adds_tokens)
        yield from (change.finding(server, subject.file) for change in changes)
    if base and not subject.is_xlora_expert:
        subject = subject if adapter.record else with_right_keys(subject)[0]
        yield from (replace(finding, file=str(adapter.folder)) for finding in base.compare(subject))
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


def _row_of(unit: Unit, advance: Advance | None) -> _Row:
    folder = unit.folder
    if unit.is_merged:
        findings = check_merged(folder, advance)
        return _Row(folder, read_history(folder), [], findings, is_proven_model=not errors_in(findings))
    above = layout.folder_above(folder)
    in_checkpoint = not unit.is_checkpoint and layout.is_checkpoint(above)
    history = read_history(above if in_checkpoint else folder)
    status = CheckpointStatus(folder) if unit.is_checkpoint else None
    row = _Row(folder, history, [], status=status)
    if status and status.seal and status.seal.is_without_adapters and not unit.adapters:
        with reported(row.findings, folder):
            row.findings += check_full_model(status)
            row.is_proven_model = status.sealed and not errors_in(row.findings)
    elif status:
        _examine_adapters(row, status, unit.adapters, advance)
    else:
        row.adapters += [examine(path, advance=advance) for path in unit.adapters or [folder]]
    row.findings += _check_training(row) if row.adapters else ()
    if status:
        with reported(row.findings, folder):
            row.findings += _check_checkpoint(row, status, advance)
    return row


def _examine_adapters(
    row: _Row, status: CheckpointStatus, found: list[Path], advance: Advance | None
) -> None:
    """Those that were found in a checkpoint, and those that its seal lists."""
    folder = status.path
    row.findings += status.seal_error.findings if status.seal_error else ()
    sealed = {folder / adapter.folder: adapter for adapter in status.seal.adapters} if status.seal else {}
    if outside := status.linked_outside():
        message = f"The seal names {outside[0]}, which is a link that leads outside the checkpoint."
        row.findings.append(error(Code.SEAL_UNREADABLE, message, file=folder / names.SEAL))
    for path in [path for path in dict.fromkeys([*found, *sealed]) if path not in outside] or [folder]:
        examined = status.adapter(path, advance)
        row.adapters.append(examined)
        if path in sealed and examined.ok:
            examined.proven = examined.digest == sealed[path].digest
            examined.findings += [] if examined.proven else [_replaced(examined.weights)]


def _check_successive(checkpoints: Sequence[_Row]) -> None:
    """Warns in each checkpoint whose adapters are those of the one before it."""
    previous: dict[Path, _Row] = {}
    for row in checkpoints:
        before, previous[row.folder.parent] = previous.get(row.folder.parent), row
        if not before or before.history.step in (None, row.history.step):
            continue
        if not all(a.ok and a.subject for a in row.adapters) or _all_untrained(row):
            continue
        is_same = [a.digest for a in before.adapters] == [a.digest for a in row.adapters]
        if is_same and not row.history.is_idle_after(before.history.step or 0):
            message = (
                f"The adapter is bit for bit that of {before.folder.name}. Likely cause: a stale copy of the "
                "weights was saved, or the optimizer does not hold the adapter's parameters."
            )
            row.findings.append(warning(Code.ADAPTER_UNCHANGED, message, file=row.folder))


def _replaced(weights: Path | None) -> Finding:
    message = (
        "The file is not the one that the checkpoint was sealed with. Likely cause: it was overwritten with "
        f"another step's or another run's weights, or converted. If that was meant, delete {names.SEAL}."
    )
    return error(Code.DIGEST_MISMATCH, message, file=weights)


def _check_checkpoint(row: _Row, status: CheckpointStatus, advance: Advance | None) -> Iterator[Finding]:
    folder, files, obstacle = status.path, status.files, status.verdict.obstacle
    if status.writing:
        message = "The checkpoint was never finished: its save was killed or failed, or is still running."
        yield error(Code.CHECKPOINT_INCOMPLETE, message, file=folder)
        return
    if status.awaits_seal:
        message = "The checkpoint was written but not sealed, as in a copy that another callback made."
        yield note(Code.CHECKPOINT_INCOMPLETE, message, file=folder)
    # An error that is in the report already is not quoted again.
    if obstacle and not any(f.code.value in obstacle for f in errors_in(row.report().findings)):
        yield note(Code.NOT_RESUMABLE, f"Training cannot resume from here: {obstacle}.", file=folder)
    if not files.is_of_a_run:
        yield from _check_other_files(files)
    yield from status.state_warnings()
    yield from _check_value_head(files, advance)
    if files.was_portable:
        yield from _check_portable(files)


def _check_other_files(files: SavedFiles) -> Iterator[Finding]:
    """Those that are no longer what was saved, and that no other check is about."""
    homes = [adapter.folder for adapter in files.seal.adapters] if files.seal else []
    apart = {str(PurePosixPath(home, name)) for home in homes for name in _OF_AN_ADAPTER}
    apart |= {names.TRAINER_STATE, names.VALUE_HEAD, "latest"}
    apart.update(weight_files(files.seal) if files.seal and files.seal.is_without_adapters else ())
    others = [name for name in files.names if name not in apart and not name.startswith(f"{names.PORTABLE}/")]
    if files.seal is None:
        others = [name for name in others if is_for_resuming(name)]
    # People delete optimizer state to save room.
    if gone := [name for name in others if not files.is_present(name) and not is_for_resuming(name)]:
        message = f"The checkpoint was sealed with {sample(gone)}, which it has lost."
        yield warning(Code.FILE_CHANGED, message, file=files.folder)
    changed = files.changed(others)
    edited = [name for name in changed if _looks_edited(files, name)]
    if damaged := [name for name in changed if name not in edited]:
        message = (
            f"{sample(damaged)} was cut short or changed after it was saved. Unless that was meant, likely "
            "cause: faulty storage or a bad copy."
        )
        yield warning(Code.FILE_CHANGED, message, file=files.folder)
    if edited:
        yield note(Code.FILE_CHANGED, f"{sample(edited)} was edited after the seal.", file=files.folder)


def _looks_edited(files: SavedFiles, name: str) -> bool:
    """A model card is there to be edited, and damage does not make a file longer, as logging does."""
    if files.seal is None or is_for_resuming(name):
        return False
    has_grown = (files.folder / name).stat().st_size > files.seal.files[name]
    return has_grown or PurePosixPath(name).name == names.MODEL_CARD


def _check_portable(files: SavedFiles) -> Iterator[Finding]:
    if not (folder := files.folder / names.PORTABLE).exists():
        message = "The portable files were deleted, so only the backend's own files can resume from here."
        yield note(Code.PORTABLE_DAMAGED, message, file=folder)
        return
    for finding in files.portable_damage:
        message = (
            f"{finding.message} The adapter is not affected, but only the backend's own files can resume "
            "from here. Copy the file again, or use an earlier checkpoint."
        )
        yield replace(finding, message=message) if finding.code is Code.PORTABLE_DAMAGED else finding


def _check_value_head(files: SavedFiles, advance: Advance | None) -> list[Finding]:
    path = files.folder / names.VALUE_HEAD
    if not path.exists():
        message = "The value head that the checkpoint was sealed with is gone. The adapter does not need it."
        return [warning(Code.WEIGHTS_MISSING, message, file=path)] if path.name in files.names else []
    findings = examine_plain_file(path, advance)
    is_replaced = not errors_in(findings) and files.changed([path.name])
    return [*findings, _replaced(path)] if is_replaced else findings


def _all_untrained(row: _Row) -> bool:
    # ReLoRA moves what was learnt into the adapted weights, and begins again at zero.
    saved = (key for adapter in row.adapters if adapter.record for key in adapter.record.base_tensors)
    is_folded = any(key.endswith(".base_layer.weight") for key in saved)
    return not is_folded and all(adapter.subject and adapter.subject.is_untrained for adapter in row.adapters)


def _values(adapter: Examined) -> list[str]:
    """Whatever the keys are."""
    return sorted(str(t.info.digest) for t in adapter.subject.tensors.values()) if adapter.subject else []


def _may_be_frozen(row: _Row) -> bool:
    """Whether it is one more adapter of the model that was saved above it, such as TRL's `ref`."""
    above = layout.folder_above(row.folder)
    if row.status or layout.is_second_copy(row.folder):
        return False
    if layout.is_checkpoint(above):
        return True
    # PEFT writes a model card only into the folder that it was asked to save to.
    if (row.folder / names.MODEL_CARD).exists() or not layout.holds_adapter(above):
        return False
    main = examine(above).subject
    return main is not None and not main.is_untrained


def _check_training(row: _Row) -> Iterator[Finding]:
    step, first = row.history.step, row.adapters[0]
    if _all_untrained(row):
        is_early = step is not None and (step <= 1 or row.history.is_idle_after(0))
        if not is_early and not _may_be_frozen(row):
            when = "" if step is None else f" after {step} steps"
            message = (
                f"Every B matrix is zero{when}, so the adapter changes nothing. If it was trained, likely "
                "causes: a stale copy was saved, or no gradient reached it, as with gradient checkpointing "
                "without enable_input_require_grads()."
            )
            is_certain = row.history.is_surely_trained and not any(a.proven for a in row.adapters)
            report = error if is_certain else warning
            yield report(Code.UNTRAINED, message, file=first.weights)
        return
    if first.folder == row.folder and first.subject and first.ok and not first.subject.is_untrained:
        for other in row.adapters[1:]:
            if (
                not other.proven
                and _values(other) == _values(first)
                and not layout.is_second_copy(other.folder)
            ):
                message = (
                    "This adapter is bit for bit the one in the folder above. Unless it is meant as a copy: "
                    "under ZeRO-3 the Trainer writes the trained adapter's weights for a frozen one too."
                )
                yield warning(Code.ADAPTERS_IDENTICAL, message, file=other.weights)
