"""Which checkpoint of a run can be resumed. Reads files only, and never writes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from hf_safe_save.checks.completeness import may_be_a_wrong_task
from hf_safe_save.disk import names
from hf_safe_save.disk.checkpoints import list_checkpoints
from hf_safe_save.disk.header import read_header
from hf_safe_save.disk.resume_files import holds_backend_weights, resume_obstacles
from hf_safe_save.disk.seal import SAVED, WRITING, Seal, read_seal
from hf_safe_save.disk.value_head import are_of_a_head
from hf_safe_save.disk.weights import weights_in
from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code, Finding, errors_in, printable
from hf_safe_save.verification import verify_adapter
from hf_safe_save.verification.adapter import examine
from hf_safe_save.verification.checkpoint import examine_value_head

_Damage = Callable[[Iterable[Finding]], list[Finding]]


class Choice(NamedTuple):
    checkpoint: Path | None
    # Newer checkpoints, each with the reason why it was passed over.
    skipped: list[tuple[Path, str]]


def latest_checkpoint(output_dir: str | os.PathLike[str]) -> str | None:
    """The newest checkpoint in `output_dir` that can be resumed, or None."""
    chosen = choose_checkpoint(Path(output_dir)).checkpoint
    return None if chosen is None else str(chosen)


def choose_checkpoint(run: Path, excluding: frozenset[str] = frozenset()) -> Choice:
    try:
        newest_first = list_checkpoints(run)[::-1]
    except OSError as error:
        raise fail(Code.BAD_ARGUMENT, f"The folder cannot be listed: {error}.", file=run) from error
    skipped: list[tuple[Path, str]] = []
    last_resort = None
    for checkpoint in newest_first:
        if checkpoint.path.name in excluding:
            continue
        reason = why_not_resumable(checkpoint.path, doubts_count=True)
        if reason and not last_resort and not why_not_resumable(checkpoint.path):
            last_resort = checkpoint.path
        if not reason and checkpoint.seal and checkpoint.seal.state == SAVED:
            last_resort = last_resort or checkpoint.path
            reason = "the other callbacks had not finished with it"
        if not reason:
            return Choice(checkpoint.path, skipped)
        skipped.append((checkpoint.path, reason))
    return Choice(last_resort, [entry for entry in skipped if entry[0] != last_resort])


def why_not_resumable(checkpoint: Path, *, doubts_count: bool = False) -> str | None:
    """A task's head that is absent is only a doubt. The live model settles it when the run resumes."""

    def damage(findings: Iterable[Finding]) -> list[Finding]:
        return [f for f in errors_in(findings) if doubts_count or not may_be_a_wrong_task(f)]

    try:
        if not checkpoint.is_dir():
            return "there is no such folder"
        seal = read_seal(checkpoint)
        if seal and seal.state == WRITING:
            return "its save did not finish"
        # The cheap questions first: the adapters take a full read.
        reasons = resume_obstacles(checkpoint, seal) or (
            _sealed_damage(checkpoint, seal, damage)
            if seal and seal.adapters
            else _unsealed_damage(checkpoint, damage)
        )
        reasons = reasons or _value_head_damage(checkpoint, seal)
    except (SafeSaveError, OSError) as error:
        reasons = [str(error)]
    return printable("; ".join(reason.rstrip(".") for reason in reasons)) or None


def adapter_folders(checkpoint: Path) -> list[Path]:
    """The folders from which the Trainer would load adapters."""
    folders = [checkpoint, *sorted(path for path in checkpoint.iterdir() if path.is_dir())]
    return [folder for folder in folders if weights_in(folder) or (folder / names.CONFIG).exists()]


def _sealed_damage(checkpoint: Path, seal: Seal, damage: _Damage) -> list[str]:
    reasons = []
    for adapter in seal.adapters:
        if adapter.copy:
            continue
        examined = examine(checkpoint / adapter.folder)
        if problems := damage(examined.findings):
            reasons.append(str(problems[0]))
        elif examined.digest != adapter.digest:
            reasons.append(f"{examined.weights} is not the adapter that was sealed")
    return reasons


def _unsealed_damage(checkpoint: Path, damage: _Damage) -> list[str]:
    folders = adapter_folders(checkpoint)
    # Beside an adapter at the top, a subfolder may be anything that a callback left.
    folders = [checkpoint] if checkpoint in folders else folders
    problems = [finding for folder in folders for finding in damage(verify_adapter(folder).findings)]
    if holds_backend_weights(checkpoint):
        # These backends do not read the adapter, and often saved it empty. NaN there is NaN in their files.
        return [str(finding) for finding in problems if finding.code is Code.NOT_FINITE]
    if folders:
        return [str(finding) for finding in problems[:1]]
    full_model = [*checkpoint.glob("model*.safetensors"), *checkpoint.glob("pytorch_model*.bin")]
    for path in full_model:
        if path.suffix == ".safetensors":
            with open(path, "rb") as file:
                if are_of_a_head(tensor.name for tensor in read_header(file, path).tensors):
                    return ["it holds no adapter"]
    return [] if full_model else ["it holds no weights"]


def _value_head_damage(checkpoint: Path, seal: Seal | None) -> list[str]:
    head = checkpoint / names.VALUE_HEAD
    if head.exists():
        return [str(finding) for finding in errors_in(examine_value_head(head, seal))[:1]]
    return ["it has lost its value head"] if seal and names.VALUE_HEAD in seal.files else []
