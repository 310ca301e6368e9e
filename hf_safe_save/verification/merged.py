"""A folder that `merge` wrote, against the record that it left there."""

from __future__ import annotations

from pathlib import Path

from hf_safe_save.findings import Code, Finding, error, warning
from hf_safe_save.formats.merge_record import read_merge_record
from hf_safe_save.formats.tensors import Advance
from hf_safe_save.formats.weights import open_tensors, shards_of
from hf_safe_save.storage import atomic, layout, names
from hf_safe_save.verification.adapter import reported


def check_merged(folder: Path, advance: Advance | None = None) -> list[Finding]:
    findings: list[Finding] = []
    with reported(findings, folder):
        record = read_merge_record(folder)
        for name, (size, digest) in record.files.items():
            with reported(findings, folder / name):
                findings += _check_file(folder / name, size, digest)
            if advance:
                advance(size)
        for entry in layout.full_model_files(folder)[:1]:
            if entry.name not in record.files or any(s.name not in record.files for s in shards_of(entry)):
                message = "transformers loads this in place of the merged weights. Move it out of the folder."
                findings.append(error(Code.DIGEST_MISMATCH, message, file=entry))
        findings += record.caveats
    return findings


def _check_file(path: Path, size: int, digest: str) -> list[Finding]:
    holds_weights = ".safetensors" in path.suffixes
    if not path.is_file():
        message = "This file of the merged model is gone. Likely cause: an incomplete copy."
        if holds_weights or path.name == names.MODEL_CONFIG:
            return [error(Code.WEIGHTS_MISSING if holds_weights else Code.CONFIG_MISSING, message, file=path)]
        return [warning(Code.FILE_CHANGED, message, file=path)]
    if path.stat().st_size == size and atomic.file_digest(path) == digest:
        return []
    if not holds_weights:
        # People edit configs and chat templates.
        return [warning(Code.FILE_CHANGED, "This file was changed after the merge.", file=path)]
    if path.suffix == ".safetensors":
        # It raises with the cause, if the file is cut short or is something else.
        open_tensors(path)
    message = (
        "This is not the file that the merge wrote. Likely cause: faulty storage, a bad copy, or another "
        "model was saved over it. Copy or merge it again."
    )
    return [error(Code.DIGEST_MISMATCH, message, file=path)]
