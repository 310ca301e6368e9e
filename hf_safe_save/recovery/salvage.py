"""What a damaged adapter still tells: which tensors it should have, and which of its own are sound."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hf_safe_save.checks import methods, values
from hf_safe_save.checks.adapter_config import AdapterConfig
from hf_safe_save.checks.keys import right_names
from hf_safe_save.checks.subject import BaseHint, Subject
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code
from hf_safe_save.formats.digests import DigestRecord, read_record
from hf_safe_save.formats.seal import read_seal
from hf_safe_save.formats.tensors import Scanned, StoredTensor, adapter_digest, scan_stored
from hf_safe_save.formats.weights import open_start_of, open_tensors
from hf_safe_save.storage import layout
from hf_safe_save.verification.adapter import Examined

_SPOILS_VALUES = (Code.CHECKSUM_MISMATCH, Code.DIGEST_MISMATCH, Code.TENSORS_ZEROED)


@dataclass
class Remains:
    names: set[str] = field(default_factory=set)
    sound: dict[str, tuple[StoredTensor, Scanned]] = field(default_factory=dict)
    # False when other tensors are slices: then one that looks whole may be a slice too.
    can_fill_in: bool = True
    record: DigestRecord | None = None
    sealed_digests: tuple[str, ...] = ()

    @property
    def has_digests(self) -> bool:
        return bool(self.record or self.sealed_digests)

    def are_digests_of(self, tensors: Mapping[str, Scanned]) -> bool:
        digests = (adapter_digest(self.record.tensors),) if self.record else self.sealed_digests
        return adapter_digest(tensor.info for tensor in tensors.values()) in digests


def find_remains(damaged: Examined, config: AdapterConfig, hint: BaseHint) -> Remains:
    remains = Remains(sealed_digests=_sealed_digests(damaged.folder))
    if damaged.weights is None:
        return remains
    try:
        stored, metadata, lost = _whatever_can_be_read(damaged.weights)
        scanned = dict(damaged.subject.tensors) if damaged.subject else scan_stored(stored)
    except (SafeSaveError, OSError):
        return remains
    try:
        record = read_record(metadata, damaged.weights)
    except SafeSaveError:
        return remains
    if remains.sealed_digests:
        claimed = record.tensors if record else [tensor.info for tensor in scanned.values()]
        if adapter_digest(claimed) not in remains.sealed_digests:
            # Another file has taken the sealed one's place, and says nothing about it.
            return remains
    if record:
        recorded = set(record.tensors)
        remains.record, remains.names = record, {tensor.name for tensor in record.tensors}
        remains.sound = {
            name: (stored[name], found) for name, found in scanned.items() if found.info in recorded
        }
        return remains

    codes = {finding.code for finding in damaged.findings}
    spoiled = {
        name for finding in damaged.findings if finding.code in _SPOILS_VALUES for name in finding.tensors
    }
    right = right_names([*stored, *lost], config, hint)
    copies = methods.inner_copies(right)
    scanned = {key: found for key, found in scanned.items() if key in right and key not in copies}
    remains.names = {
        name
        for key, name in right.items()
        if key not in copies and not methods.is_redundant(name) and not key.endswith("_flat_param")
    }
    remains.can_fill_in = Code.NOT_GATHERED not in codes
    # An untrained file is a stale copy, whose A matrices are no longer the model's either.
    if Subject("", {right[key]: found for key, found in scanned.items()}, config).is_untrained:
        return remains
    names = list(right.values())
    is_shared = len(set(names)) < len(names)
    for key, found in scanned.items():
        is_plausible = found.is_finite and found.info.size and not values.is_mostly_zero_block(found)
        if is_plausible and key not in spoiled and (not is_shared or key == right[key]):
            remains.sound[right[key]] = stored[key], found
    return remains


def changes_with_every_step(name: str, config: AdapterConfig) -> bool:
    """A frozen tensor is the same at every step, and A may be frozen. A B that is not zero was trained."""
    found = methods.split(name, config.prefix)
    return found is not None and found.part in methods.STARTS_AT_ZERO


def _whatever_can_be_read(path: Path) -> tuple[dict[str, StoredTensor], dict[str, str], list[str]]:
    """The tensors, the metadata, and the names of the tensors that are past the end of the file."""
    try:
        return *open_tensors(path, whatever_its_name=True), []
    except SafeSaveError as refusal:
        finding = refusal.findings[0]
        if finding.code is Code.NOT_GATHERED:
            return {}, {}, list(finding.tensors)
        if finding.code is not Code.FILE_TRUNCATED or path.suffix != ".safetensors":
            raise
    tensors, metadata = open_start_of(path)
    size = path.stat().st_size
    whole = {name: tensor for name, tensor in tensors.items() if tensor.start + tensor.size <= size}
    return whole, metadata, [name for name in tensors if name not in whole]


def _sealed_digests(folder: Path) -> tuple[str, ...]:
    for checkpoint in (folder, layout.folder_above(folder)):
        with contextlib.suppress(SafeSaveError):
            seal = read_seal(checkpoint)
            for adapter in seal.adapters if seal else ():
                if layout.real(checkpoint / adapter.folder) == layout.real(folder):
                    return adapter.digest, adapter.live_digest
    return ()
