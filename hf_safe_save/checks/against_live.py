"""Tensors that are about to be saved, or were, against what the live model says they must be."""

from __future__ import annotations

from collections.abc import Iterable

from hf_safe_save.findings import Code, Finding, error
from hf_safe_save.formats.tensors import TensorInfo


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


_WORDS = {
    Code.TENSORS_MISSING: "are missing",
    Code.TENSORS_UNEXPECTED: "have names that the live adapter does not have",
    Code.TENSORS_EMPTY: "are empty, as when ZeRO-3 or FSDP parameters are saved without gathering",
    Code.SHAPE_MISMATCH: "have another shape than the live ones",
    Code.DTYPE_MISMATCH: "have another type than the live ones",
    Code.VALUES_DIFFER: "have other values than the live ones",
}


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
