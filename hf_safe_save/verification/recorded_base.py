"""Checks of what an adapter's record says about the base that it was trained on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hf_safe_save.checks.adapter_config import same_arithmetic
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code, Finding, error, note
from hf_safe_save.formats.digests import BaseRecord, DigestRecord
from hf_safe_save.formats.fingerprint import mismatches
from hf_safe_save.formats.model_weights import FLOATS, model_weights_in, stored_sample
from hf_safe_save.formats.safetensors import read_digests
from hf_safe_save.formats.tensors import StoredTensor, adapter_digest
from hf_safe_save.storage import names
from hf_safe_save.verification.base_hint import local_base


def standing_caveats(record: DigestRecord, config: Mapping[str, Any]) -> list[Finding]:
    """What the save recorded, less what it said of a config that has been edited since."""
    keys = [tensor.name for tensor in record.tensors]
    is_edited = record.caveats and not same_arithmetic(record.config, config, keys)
    outdated = (Code.CONFIG_DIFFERS, Code.SCALING_DIFFERS) if is_edited else ()
    return [caveat for caveat in record.caveats if caveat.code not in outdated]


def check_recorded_base(recorded: BaseRecord, folder: Path, base: str | None) -> Iterator[Finding]:
    """`folder` is the adapter's, and `base` the folder or Hub id that the user gave."""
    if (
        recorded.initial_adapter
        and _digest_of(path := folder / names.INITIAL_WEIGHTS) != recorded.initial_adapter
    ):
        message = (
            "This file is gone or damaged, and the adapter can be neither converted nor resumed without it. "
            "Copy it from another checkpoint of the same run."
        )
        yield error(Code.WEIGHTS_MISSING, message, file=path)
    if base is None or not recorded.fingerprint:
        return
    home = local_base(base)
    stored = model_weights_in(home) if home else {}
    # A model with a head, or with a second tower, has one more level in its names than a model without.
    candidates: dict[str, list[StoredTensor]] = {}
    for name, tensor in stored.items():
        for known_as in (name, name.partition(".")[2]) if tensor.dtype in FLOATS else ():
            candidates.setdefault(known_as, []).append(tensor)
    samples = {
        name: [stored_sample(tensor) for tensor in tensors]
        for name in recorded.fingerprint
        if (tensors := candidates.get(name) or _exactly(stored, name.partition(".")[2]))
    }
    changed = [
        n for n, found in samples.items() if all(mismatches(recorded.fingerprint, {n: s}) for s in found)
    ]
    if not samples:
        message = (
            "The base model's weights are not on this machine under known names, so they were not compared."
        )
        yield note(Code.BASE_UNKNOWN, message, file=base)
    elif changed:
        message = (
            f"The adapter was trained on another base than {base}: {len(changed)} of {len(samples)} sampled "
            "tensors have other values. Name the base, and the revision of it, that training loaded."
        )
        yield error(Code.BASE_MISMATCH, message, file=folder, tensors=changed)


def _exactly(stored: Mapping[str, StoredTensor], name: str) -> list[StoredTensor]:
    return [stored[name]] if name in stored and stored[name].dtype in FLOATS else []


def _digest_of(path: Path) -> str | None:
    try:
        return adapter_digest(read_digests(path).tensors)
    except (OSError, SafeSaveError):
        return None
