"""One row of `verify`'s report: a checkpoint with its adapters, or an adapter on its own.

To the findings on each adapter it adds those on the seal, the other files, and how far training had come.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from hf_safe_save.findings import Code, Finding, Report, error, errors_in, note, sample, warning
from hf_safe_save.formats.tensors import Advance
from hf_safe_save.formats.trainer_state import History, read_history
from hf_safe_save.storage import layout, names
from hf_safe_save.verification.adapter import Examined, examine, examine_plain_file, reported
from hf_safe_save.verification.discovery import Unit
from hf_safe_save.verification.resume_files import SavedFiles, is_for_resuming
from hf_safe_save.verification.status import CheckpointStatus

_OF_AN_ADAPTER = (names.WEIGHTS, names.PICKLED_WEIGHTS, names.CONFIG)


@dataclass
class Judged:
    folder: Path
    history: History
    adapters: list[Examined]
    # Those about no one adapter.
    findings: list[Finding] = field(default_factory=list)
    # None unless it is a checkpoint.
    status: CheckpointStatus | None = None

    def report(self) -> Report:
        findings = (*self.findings, *(f for adapter in self.adapters for f in adapter.findings))
        return Report(
            str(self.folder),
            findings,
            proven=bool(self.adapters) and all(adapter.proven for adapter in self.adapters),
            resumable=self.status.verdict.resumable if self.status else None,
        )


def judge_unit(unit: Unit, advance: Advance | None) -> Judged:
    folder = unit.folder
    above = layout.folder_above(folder)
    in_checkpoint = not unit.is_checkpoint and layout.is_checkpoint(above)
    history = read_history(above if in_checkpoint else folder)
    status = CheckpointStatus(folder) if unit.is_checkpoint else None
    judged = Judged(folder, history, [], status=status)
    if status:
        _examine_adapters(judged, status, unit.adapters, advance)
    else:
        judged.adapters += [examine(path, advance=advance) for path in unit.adapters or [folder]]
    judged.findings += _check_training(judged)
    if status:
        with reported(judged.findings, folder):
            judged.findings += _check_checkpoint(judged, status, advance)
    return judged


def _examine_adapters(
    judged: Judged, status: CheckpointStatus, found: list[Path], advance: Advance | None
) -> None:
    """Those that were found in a checkpoint, and those that its seal lists."""
    folder = status.path
    judged.findings += status.seal_error.findings if status.seal_error else ()
    sealed = {folder / adapter.folder: adapter for adapter in status.seal.adapters} if status.seal else {}
    if outside := status.linked_outside():
        message = f"The seal names {outside[0]}, which is a link that leads outside the checkpoint."
        judged.findings.append(error(Code.SEAL_UNREADABLE, message, file=folder / names.SEAL))
    for path in [path for path in dict.fromkeys([*found, *sealed]) if path not in outside] or [folder]:
        examined = status.adapter(path, advance)
        judged.adapters.append(examined)
        if path in sealed and examined.ok:
            examined.proven = examined.digest == sealed[path].digest
            examined.findings += [] if examined.proven else [_replaced(examined.weights)]


def check_successive(checkpoints: Sequence[Judged]) -> None:
    """Warns in each checkpoint whose adapters are those of the one before it."""
    previous: dict[Path, Judged] = {}
    for judged in checkpoints:
        before, previous[judged.folder.parent] = previous.get(judged.folder.parent), judged
        if not before or before.history.step in (None, judged.history.step):
            continue
        if not all(a.ok and a.subject for a in judged.adapters) or _all_untrained(judged):
            continue
        is_same = [a.digest for a in before.adapters] == [a.digest for a in judged.adapters]
        if is_same and not judged.history.is_idle_after(before.history.step or 0):
            message = (
                f"The adapter is bit for bit that of {before.folder.name}. Likely cause: a stale copy of the "
                "weights was saved, or the optimizer does not hold the adapter's parameters."
            )
            judged.findings.append(warning(Code.ADAPTER_UNCHANGED, message, file=judged.folder))


def _replaced(weights: Path | None) -> Finding:
    message = (
        "The file is not the one that the checkpoint was sealed with. Likely cause: it was overwritten with "
        f"another step's or another run's weights, or converted. If that was meant, delete {names.SEAL}."
    )
    return error(Code.DIGEST_MISMATCH, message, file=weights)


def _check_checkpoint(judged: Judged, status: CheckpointStatus, advance: Advance | None) -> Iterator[Finding]:
    folder, files, obstacle = status.path, status.files, status.verdict.obstacle
    if status.writing:
        message = "The checkpoint was never finished: its save was killed or failed, or is still running."
        yield error(Code.CHECKPOINT_INCOMPLETE, message, file=folder)
        return
    if status.awaits_callbacks:
        message = (
            "The seal is from before the other callbacks had finished, as in a copy that one of them made."
        )
        yield note(Code.CHECKPOINT_INCOMPLETE, message, file=folder)
    # An error that is in the report already is not quoted again.
    if obstacle and not any(f.code.value in obstacle for f in errors_in(judged.report().findings)):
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


def _all_untrained(judged: Judged) -> bool:
    return all(adapter.subject and adapter.subject.is_untrained for adapter in judged.adapters)


def _values(adapter: Examined) -> list[str]:
    """Whatever the keys are."""
    return sorted(str(t.info.digest) for t in adapter.subject.tensors.values()) if adapter.subject else []


def _may_be_frozen(judged: Judged) -> bool:
    """Whether it is one more adapter of the model that was saved above it, such as TRL's `ref`."""
    above = layout.folder_above(judged.folder)
    if judged.status or layout.is_second_copy(judged.folder):
        return False
    if layout.is_checkpoint(above):
        return True
    # PEFT writes a model card only into the folder that it was asked to save to.
    if (judged.folder / names.MODEL_CARD).exists() or not layout.holds_adapter(above):
        return False
    main = examine(above).subject
    return main is not None and not main.is_untrained


def _check_training(judged: Judged) -> Iterator[Finding]:
    step, first = judged.history.step, judged.adapters[0]
    if _all_untrained(judged):
        is_early = step is not None and (step <= 1 or judged.history.is_idle_after(0))
        if not is_early and not _may_be_frozen(judged):
            when = "" if step is None else f" after {step} steps"
            message = (
                f"Every B matrix is zero{when}, so the adapter changes nothing. If it was trained, likely "
                "causes: a stale copy was saved, or no gradient reached it, as with gradient checkpointing "
                "without enable_input_require_grads()."
            )
            is_certain = judged.history.is_surely_trained and not any(a.proven for a in judged.adapters)
            report = error if is_certain else warning
            yield report(Code.UNTRAINED, message, file=first.weights)
        return
    if first.folder == judged.folder and first.subject and first.ok and not first.subject.is_untrained:
        for other in judged.adapters[1:]:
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
