"""What a damaged adapter still tells: which tensors it should have, and which of its own are sound.

That is how the right source is told from another step's or another adapter's.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hf_safe_save.checks import methods
from hf_safe_save.checks.adapter_config import AdapterConfig
from hf_safe_save.checks.keys import parse_key, right_names
from hf_safe_save.checks.subject import BaseHint, Subject
from hf_safe_save.checks.tensors import is_mostly_zero_block
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code, Finding, warning
from hf_safe_save.formats.digests import DigestRecord, read_record
from hf_safe_save.formats.seal import read_seal
from hf_safe_save.formats.tensors import Scanned, StoredTensor, adapter_digest, scan_stored
from hf_safe_save.formats.weights import open_start_of, open_tensors
from hf_safe_save.storage import layout, names
from hf_safe_save.storage.names import step_of
from hf_safe_save.verification.adapter import Examined, examine
from hf_safe_save.verification.surroundings import find_base_hint

DEFAULT_ADAPTER = "default"
_SPOILS_VALUES = (Code.CHECKSUM_MISMATCH, Code.DIGEST_MISMATCH, Code.TENSORS_ZEROED)


@dataclass
class Salvage:
    """What could be saved from the damaged file. By default, nothing."""

    names: set[str] = field(default_factory=set)
    sound: dict[str, tuple[StoredTensor, Scanned]] = field(default_factory=dict)
    # False when other tensors are slices: then one that looks complete may be a slice too.
    can_fill_in: bool = True
    record: DigestRecord | None = None
    sealed_digests: tuple[str, ...] = ()
    # Another adapter, whose weights were written into this one's file.
    intruder: str | None = None
    # Warnings that the file looks sound and is out of date.
    staleness: list[Finding] = field(default_factory=list)

    @property
    def has_digests(self) -> bool:
        return bool(self.record or self.sealed_digests)

    def are_digests_of(self, tensors: Mapping[str, Scanned]) -> bool:
        digests = (adapter_digest(self.record.tensors),) if self.record else self.sealed_digests
        return adapter_digest(tensor.info for tensor in tensors.values()) in digests

    def can_identify(self, config: AdapterConfig) -> bool:
        """Only digests or trained values can tell a doubtful source from the right one."""
        return self.has_digests or any(
            changes_with_every_step(name, config) and found.filled_rows
            for name, (_, found) in self.sound.items()
        )


@dataclass(frozen=True)
class Goal:
    """The adapter that is wanted from a source."""

    config: AdapterConfig
    hint: BaseHint
    salvage: Salvage
    is_surely_trained: bool


def salvage_from(damaged: Examined, name: str, config: AdapterConfig) -> Salvage:
    """`name` is that of the adapter that the folder should hold."""
    intruder = _other_adapter_in(damaged, name, config)
    salvage = Salvage(intruder=intruder) if intruder else _read(damaged, config)
    salvage.staleness = [] if salvage.has_digests else _signs_of_staleness(damaged)
    if salvage.staleness:
        # A stale copy's values say nothing about this step's.
        salvage.sound.clear()
    return salvage


def _read(damaged: Examined, config: AdapterConfig) -> Salvage:
    salvage = Salvage(sealed_digests=_sealed_digests(damaged.folder))
    if damaged.weights is None:
        return salvage
    try:
        stored, metadata, lost = _whatever_can_be_read(damaged.weights)
        scanned = dict(damaged.subject.tensors) if damaged.subject else scan_stored(stored)
    except (SafeSaveError, OSError):
        return salvage
    try:
        record = read_record(metadata, damaged.weights)
    except SafeSaveError:
        return salvage
    if salvage.sealed_digests:
        claimed = record.tensors if record else [tensor.info for tensor in scanned.values()]
        if adapter_digest(claimed) not in salvage.sealed_digests:
            # Another file has taken the sealed one's place, and says nothing about it.
            return salvage
    if record:
        recorded = set(record.tensors)
        salvage.record, salvage.names = record, {tensor.name for tensor in record.tensors}
        salvage.sound = {
            name: (stored[name], found) for name, found in scanned.items() if found.info in recorded
        }
        return salvage

    codes = {finding.code for finding in damaged.findings}
    spoiled = {
        name for finding in damaged.findings if finding.code in _SPOILS_VALUES for name in finding.tensors
    }
    right = right_names([*stored, *lost], config, find_base_hint(config))
    copies = methods.inner_copies(right)
    scanned = {key: found for key, found in scanned.items() if key in right and key not in copies}
    salvage.names = {
        name
        for key, name in right.items()
        if key not in copies and not methods.is_redundant(name) and not key.endswith("_flat_param")
    }
    salvage.can_fill_in = Code.NOT_GATHERED not in codes
    # An untrained file is a stale copy, whose A matrices are no longer the model's either.
    if Subject("", {right[key]: found for key, found in scanned.items()}, config).is_untrained:
        return salvage
    is_shared = len(set(right.values())) < len(right)
    for key, found in scanned.items():
        is_plausible = found.is_finite and found.info.size and not is_mostly_zero_block(found)
        if is_plausible and key not in spoiled and (not is_shared or key == right[key]):
            salvage.sound[right[key]] = stored[key], found
    return salvage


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
    present = {name: tensor for name, tensor in tensors.items() if tensor.start + tensor.size <= size}
    return present, metadata, [name for name in tensors if name not in present]


def _sealed_digests(folder: Path) -> tuple[str, ...]:
    for checkpoint in (folder, layout.folder_above(folder)):
        with contextlib.suppress(SafeSaveError):
            seal = read_seal(checkpoint)
            for adapter in seal.adapters if seal else ():
                if layout.real(checkpoint / adapter.folder) == layout.real(folder):
                    return adapter.digest, adapter.live_digest
    return ()


def _other_adapter_in(damaged: Examined, name: str, config: AdapterConfig) -> str | None:
    """The adapter beside this one that the file's keys name. A save of its own would have a model card."""
    if name == DEFAULT_ADAPTER or damaged.subject is None or (damaged.folder / names.MODEL_CARD).exists():
        return None
    hint, above = damaged.subject.hint, layout.folder_above(damaged.folder)
    named = {parse_key(key, config, hint).adapter for key in damaged.subject.tensors}
    others = sorted(other for other in named if other and layout.holds_adapter(layout.home_of(other, above)))
    return others[0] if others and name not in named else None


def _signs_of_staleness(damaged: Examined) -> list[Finding]:
    """Weights that look sound, but are the initial ones or the previous checkpoint's."""
    if damaged.subject is None:
        return []
    if damaged.subject.is_untrained:
        message = "Every B matrix is zero, so the adapter changes nothing. No source had other values."
        return [warning(Code.UNTRAINED, message, file=damaged.weights)]
    step = step_of(damaged.folder)
    if step is None or not damaged.ok:
        return []
    earlier = [
        path
        for path in layout.subfolders(layout.folder_above(damaged.folder))
        if (other := step_of(path)) is not None and other < step
    ]
    if earlier and examine(earlier[-1]).digest == damaged.digest:
        message = f"The adapter is bit for bit that of {earlier[-1].name}. No source had other values."
        return [warning(Code.ADAPTER_UNCHANGED, message, file=damaged.weights)]
    return []
