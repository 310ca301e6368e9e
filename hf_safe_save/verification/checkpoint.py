"""What a checkpoint adds to its adapters: the seal, the files for resuming, and how far training had come."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hf_safe_save.findings import Code, Finding, Report, error, errors_in, note, warning
from hf_safe_save.formats.history import History, read_history
from hf_safe_save.formats.seal import SAVED, WRITING, read_seal
from hf_safe_save.storage import layout, names
from hf_safe_save.verification.adapter import Advance, Examined, examine, examine_plain_file, reported
from hf_safe_save.verification.changed_files import check_files
from hf_safe_save.verification.resume_files import SavedFiles, was_portable
from hf_safe_save.verification.status import CheckpointStatus, linked_outside, status_of
from hf_safe_save.verification.walk import Unit


@dataclass
class Judged:
    folder: Path
    history: History
    adapters: list[Examined]
    # Those about no one adapter.
    findings: list[Finding] = field(default_factory=list)
    is_checkpoint: bool = False
    status: CheckpointStatus | None = None

    def report(self) -> Report:
        findings = (*self.findings, *(f for adapter in self.adapters for f in adapter.findings))
        return Report(
            str(self.folder),
            findings,
            proven=bool(self.adapters) and all(adapter.proven for adapter in self.adapters),
            resumable=self.status.resumable if self.status else None,
        )


def judge_unit(unit: Unit, advance: Advance | None) -> Judged:
    folder = unit.folder
    above = layout.folder_above(folder)
    in_checkpoint = not unit.is_checkpoint and layout.is_checkpoint(above)
    history = read_history(above if in_checkpoint else folder)
    judged = Judged(folder, history, [], is_checkpoint=unit.is_checkpoint)
    findings, seal = judged.findings, None
    with reported(findings, folder):
        seal = read_seal(folder) if unit.is_checkpoint else None
    sealed = {folder / adapter.folder: adapter for adapter in seal.adapters} if seal else {}
    if outside := linked_outside(folder, seal) if seal else []:
        message = f"The seal names {outside[0]}, which is a link that leads outside the checkpoint."
        findings.append(error(Code.SEAL_UNREADABLE, message, file=folder / names.SEAL))
    folders = [path for path in dict.fromkeys([*unit.adapters, *sealed]) if path not in outside]
    for path in folders or [folder]:
        examined = examine(path, advance=advance)
        judged.adapters.append(examined)
        if path in sealed and examined.ok:
            examined.proven = examined.digest == sealed[path].digest
            examined.findings += [] if examined.proven else [_replaced(examined.weights)]
    findings += _check_training(judged)
    if unit.is_checkpoint:
        files, examined_in = (
            SavedFiles(folder, seal),
            {adapter.folder: adapter for adapter in judged.adapters},
        )
        judged.status = status_of(folder, files, lambda path: examined_in.get(path) or examine(path))
        with reported(findings, folder):
            findings += _check_checkpoint(judged, files, advance)
    return judged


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


def _check_checkpoint(judged: Judged, files: SavedFiles, advance: Advance | None) -> Iterator[Finding]:
    folder, seal = files.folder, files.seal
    if seal and seal.state == WRITING:
        message = "The checkpoint was never finished: its save was killed or failed, or is still running."
        yield error(Code.CHECKPOINT_INCOMPLETE, message, file=folder)
        return
    if seal and seal.state == SAVED:
        message = (
            "The seal is from before the other callbacks had finished, as in a copy that one of them made."
        )
        yield note(Code.CHECKPOINT_INCOMPLETE, message, file=folder)
    obstacle = judged.status.obstacle if judged.status else ""
    # An error that is in the report already is not quoted again.
    if obstacle and not any(f.code.value in obstacle for f in errors_in(judged.report().findings)):
        yield note(Code.NOT_RESUMABLE, f"Training cannot resume from here: {obstacle}.", file=folder)
    yield from check_files(files)
    yield from _check_value_head(files, advance)
    if was_portable(folder, seal):
        from hf_safe_save.verification.portable import check_portable

        yield from check_portable(folder, seal, advance)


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
    if judged.is_checkpoint or layout.is_second_copy(judged.folder):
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
