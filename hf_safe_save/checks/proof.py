"""Tensors against what they are known to be: the live model's, or the record that was saved in the file.

These checks infer nothing, so they hold for every method and architecture.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from hf_safe_save.checks.adapter_config import reordered_fields
from hf_safe_save.checks.subject import Subject
from hf_safe_save.findings import Code, Finding, error, sample, warning
from hf_safe_save.formats.digests import arithmetic_fields
from hf_safe_save.formats.tensors import TensorInfo

_WORDS = {
    Code.TENSORS_MISSING: "are missing",
    Code.TENSORS_UNEXPECTED: "have names that the live adapter does not have",
    Code.TENSORS_EMPTY: "are empty, as when ZeRO-3 or FSDP parameters are saved without gathering",
    Code.SHAPE_MISMATCH: "have another shape than the live ones",
    Code.DTYPE_MISMATCH: "have another type than the live ones",
    Code.VALUES_DIFFER: "have other values than the live ones",
}


def compare(
    expected: Iterable[TensorInfo], found: Iterable[TensorInfo], file: object = None
) -> list[Finding]:
    """One finding for each kind of difference. Values are compared where both sides have a digest."""
    wanted = {tensor.name: tensor for tensor in expected}
    present = {tensor.name: tensor for tensor in found}
    if wanted == present:
        return []
    if wanted and not present:
        return [
            error(Code.NO_TENSORS, f"It has none of the live adapter's {len(wanted)} tensors.", file=file)
        ]
    kinds: dict[Code, list[str]] = {}
    for name in sorted(wanted.keys() | present.keys()):
        if code := _difference(wanted.get(name), present.get(name)):
            kinds.setdefault(code, []).append(name)
    return [
        error(code, f"{len(names)} of {len(wanted)} tensors {_WORDS[code]}.", file=file, tensors=names)
        for code, names in kinds.items()
    ]


def _difference(wanted: TensorInfo | None, found: TensorInfo | None) -> Code | None:
    if found is None:
        return Code.TENSORS_MISSING
    if wanted is None:
        return Code.TENSORS_UNEXPECTED
    if found.shape != wanted.shape:
        return Code.SHAPE_MISMATCH if found.size else Code.TENSORS_EMPTY
    if found.dtype != wanted.dtype:
        return Code.DTYPE_MISMATCH
    if found.digest and wanted.digest and found.digest != wanted.digest:
        return Code.VALUES_DIFFER
    return None


def check_digests(subject: Subject) -> Iterator[Finding]:
    if subject.record is None:
        return
    recorded = {tensor.name: tensor for tensor in subject.record.tensors}
    found = {name: tensor.info for name, tensor in subject.tensors.items()}
    changes = {
        "differ from their digests": [n for n in recorded if n in found and found[n] != recorded[n]],
        "were saved and are gone": [name for name in recorded if name not in found],
        "were not there when it was saved": [name for name in found if name not in recorded],
    }
    if changed := [name for names in changes.values() for name in names]:
        what = ", and ".join(f"{len(names)} tensors {how}" for how, names in changes.items() if names)
        message = (
            f"The file changed after it was saved: {what}. Likely cause: faulty storage, a bad copy, or a "
            "tool that edited the tensors and kept the metadata."
        )
        yield error(Code.DIGEST_MISMATCH, message, file=subject.file, tensors=changed)


def edited_fields(subject: Subject) -> dict[str, Any]:
    """The fields of the config that change the arithmetic and are not as saved, with their saved values."""
    if (record := subject.record) is None:
        return {}
    now = arithmetic_fields(subject.config.fields)
    # Another release of PEFT drops the fields that it does not know, which were mostly unset.
    edited = [key for key, was in record.config.items() if (now[key] != was if key in now else was)]
    edited += reordered_fields(record.config, now, subject.tensors) if record.version > 1 else []
    return {key: record.config[key] for key in edited}


def check_config_unchanged(subject: Subject) -> Iterator[Finding]:
    if subject.config.fields and (edited := edited_fields(subject)):
        now = arithmetic_fields(subject.config.fields)
        changes = [
            f"{key} is in another order, and the first entry that matches a layer wins"
            if was == now.get(key)
            else f"{key} was {was!r:.60} and is {now.get(key)!r:.60}"
            for key, was in edited.items()
        ]
        message = (
            f"The config was edited after the save: {sample(changes)}. Unless that was meant, the adapter no "
            "longer computes what was trained."
        )
        yield warning(Code.CONFIG_EDITED, message, file=subject.config_file)
