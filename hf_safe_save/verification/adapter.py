"""One adapter: the weights file that PEFT would load, and its config."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from hf_safe_save.checks import rules
from hf_safe_save.checks.adapter_config import AdapterConfig, check_fields
from hf_safe_save.checks.proof import compare
from hf_safe_save.checks.subject import Subject
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code, Finding, Report, error, errors_in
from hf_safe_save.formats.adapter_config import read_config
from hf_safe_save.formats.digests import DigestRecord, read_record
from hf_safe_save.formats.tensors import Advance, StoredTensor, adapter_digest, failing_checksums, scan_stored
from hf_safe_save.formats.weights import open_tensors
from hf_safe_save.storage import layout, names
from hf_safe_save.storage.layout import weights_in
from hf_safe_save.verification.surroundings import find_base_hint


@dataclass
class Examined:
    folder: Path
    weights: Path | None
    config: AdapterConfig = field(default_factory=AdapterConfig)
    findings: list[Finding] = field(default_factory=list)
    # None when the weights could not be read.
    subject: Subject | None = None
    record: DigestRecord | None = None
    proven: bool = False

    @property
    def ok(self) -> bool:
        return not errors_in(self.findings)

    @property
    def digest(self) -> str | None:
        return adapter_digest(t.info for t in self.subject.tensors.values()) if self.subject else None

    def report(self, path: Path | None = None) -> Report:
        return Report(str(path or self.folder), tuple(self.findings), proven=self.proven)


def verify_adapter(folder: Path) -> Report:
    """`folder` alone: no subfolders and no seal. Whatever is wrong with the files is in the report."""
    return examine(Path(folder)).report()


def examine(folder: Path, weights: Path | None = None, advance: Advance | None = None) -> Examined:
    """`weights` is the file to judge in place of the one that PEFT would load."""
    examined = Examined(folder, weights)
    findings, config_file = examined.findings, folder / names.CONFIG
    with reported(findings, folder):
        weights = examined.weights = weights or weights_in(folder)
        fields, problem = read_config(config_file)
        config = examined.config = AdapterConfig(fields or {})
        findings += [problem] if problem else []
        findings += check_fields(config, config_file) if fields is not None else []
        if weights is None:
            findings.append(_no_weights(folder))
            return examined
        stored, metadata = open_tensors(weights)
        findings += check_checksums(stored, weights)
        scanned = scan_stored(stored, advance)
        with reported(findings, weights):
            examined.record = read_record(metadata, weights)
        if examined.record and weights.suffix != ".safetensors":
            # torch.save keeps the record of a dict that was loaded and edited. Damage fails the checksums.
            is_edited = compare(examined.record.tensors, (tensor.info for tensor in scanned.values()))
            examined.record = None if is_edited else examined.record
        hint = find_base_hint(config, examined.record, folder)
        examined.subject = Subject(str(weights), scanned, config, hint, examined.record, config_file)
        findings += rules.judge(examined.subject)
        examined.proven = bool(examined.record) and all(f.code is not Code.DIGEST_MISMATCH for f in findings)
    return examined


def examine_plain_file(path: Path, advance: Advance | None = None) -> list[Finding]:
    """Tensors that no config describes, such as a value head."""
    findings: list[Finding] = []
    with reported(findings, path):
        stored, metadata = open_tensors(path)
        scanned = scan_stored(stored, advance)
        subject = Subject(str(path), scanned, AdapterConfig(), record=read_record(metadata, path))
        findings += rules.judge_without_config(subject)
    return findings


def check_checksums(stored: dict[str, StoredTensor], file: Path) -> list[Finding]:
    failing = failing_checksums(stored.values())
    if changed := [name for name, tensor in stored.items() if (tensor.path, tensor.member) in failing]:
        message = (
            f"{len(changed)} tensors differ from the checksums that torch.save recorded, which torch.load "
            "does not check. Likely cause: faulty storage or a bad copy."
        )
        return [error(Code.CHECKSUM_MISMATCH, message, file=file, tensors=changed)]
    return []


@contextmanager
def reported(findings: list[Finding], path: Path | str) -> Iterator[None]:
    """Turns a refusal to read into findings."""
    try:
        yield
    except SafeSaveError as refusal:
        findings += [replace(finding, file=finding.file or str(path)) for finding in refusal.findings]
    except MemoryError:
        findings.append(error(Code.OVER_LIMIT, "There is not enough memory to check it.", file=path))
    except OSError as refusal:
        message = f"It cannot be read: {refusal.strerror or refusal}."
        findings.append(error(Code.CANNOT_CHECK, message, file=refusal.filename or path))


def _no_weights(folder: Path) -> Finding:
    present = os.listdir(folder) if folder.is_dir() else []
    if any(name.startswith("pytorch_model_fsdp") for name in present):
        cause = "FSDP's sharded state dict writes none: the weights are in its own files."
    elif any(name.startswith("global_step") for name in present):
        cause = "ZeRO-3 writes none unless it gathers on save: the weights are in DeepSpeed's own files."
    elif layout.full_model_files(folder):
        cause = "There are full model weights instead, which may have the adapter among them."
    elif names.WEIGHTS in present or names.PICKLED_WEIGHTS in present:
        cause = "Its name is a link to a file that is gone: copy the folder with `cp -L`."
    elif any(name.startswith("adapter_model") for name in present):
        cause = "PEFT loads no other name, and no adapter that is split into several files."
    else:
        cause = "Likely cause: the save was killed or crashed, or this is not the adapter's folder."
    message = f"There is neither {names.WEIGHTS} nor {names.PICKLED_WEIGHTS}. {cause}"
    return error(Code.WEIGHTS_MISSING, message, file=folder)
