"""Whether a checkpoint's portable files are whole, and are its own. Reads files only."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path

from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code, Finding, error, note
from hf_safe_save.formats.history import read_history
from hf_safe_save.formats.optimizer_index import File, Index, key_of, read_index
from hf_safe_save.formats.seal import Seal
from hf_safe_save.formats.weights import open_tensors
from hf_safe_save.storage import names
from hf_safe_save.storage.atomic import file_digest
from hf_safe_save.storage.names import PORTABLE_INDEX

_CONSEQUENCE = (
    "The adapter is not affected, but only the backend's own files can resume from here. Copy the file "
    "again, or use an earlier checkpoint."
)


def check_portable(
    checkpoint: Path, seal: Seal | None, advance: Callable[[int], object] | None = None
) -> list[Finding]:
    """For a checkpoint that has portable files, or was sealed with them."""
    folder = checkpoint / names.PORTABLE
    if not folder.exists():
        message = "The portable files were deleted, so only the backend's own files can resume from here."
        return [note(Code.PORTABLE_DAMAGED, message, file=folder)]
    return [
        dataclasses.replace(finding, message=f"{finding.message} {_CONSEQUENCE}")
        if finding.code is Code.PORTABLE_DAMAGED
        else finding
        for finding in portable_damage(checkpoint, seal, advance)
    ]


def portable_damage(
    checkpoint: Path, seal: Seal | None, advance: Callable[[int], object] | None = None
) -> list[Finding]:
    try:
        index = read_index(checkpoint)
    except SafeSaveError as refusal:
        return [_as_damage(refusal.findings[0])]
    step = seal.step if seal else read_history(checkpoint).step
    if step not in (None, index.step) or (seal and seal.run_id != index.run_id):
        message = (
            f"These files belong to another checkpoint: step {index.step} of the run {index.run_id[:32]}."
        )
        return [error(Code.PORTABLE_DAMAGED, message, file=checkpoint / PORTABLE_INDEX)]
    findings = []
    for place, file in enumerate(index.files):
        path = checkpoint / names.PORTABLE / file.name
        try:
            _check_file(path, file, _shapes_in(index, place))
        except SafeSaveError as refusal:
            findings.append(_as_damage(refusal.findings[0]))
        except OSError as refusal:
            message = f"It cannot be read: {refusal.strerror or refusal}."
            findings.append(error(Code.CANNOT_CHECK, message, file=path))
        if advance:
            advance(file.size)
    return findings


def _shapes_in(index: Index, place: int) -> dict[str, tuple[int, ...]]:
    return {
        key_of(name, tensor): parameter.shape
        for name, parameter in index.parameters.items()
        for tensor, file in parameter.tensors.items()
        if file == place
    }


def _check_file(path: Path, file: File, shapes: dict[str, tuple[int, ...]]) -> None:
    tensors = open_tensors(path).tensors
    if path.stat().st_size != file.size or file_digest(path) != file.digest:
        raise fail(Code.PORTABLE_DAMAGED, "The file's bytes are not those that were saved.", file=path)
    if {key: tensor.shape for key, tensor in tensors.items()} != shapes:
        raise fail(
            Code.PORTABLE_DAMAGED, "The file does not hold the tensors that the index lists.", file=path
        )


def _as_damage(finding: Finding) -> Finding:
    if finding.code is Code.FORMAT_TOO_NEW:
        return finding
    return dataclasses.replace(finding, code=Code.PORTABLE_DAMAGED)
