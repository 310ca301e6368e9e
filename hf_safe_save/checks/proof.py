"""A file against the record of digests that was saved in it."""

from __future__ import annotations

from collections.abc import Iterator

from hf_safe_save.checks.adapter_config import reordered_fields
from hf_safe_save.checks.subject import Subject
from hf_safe_save.findings import Code, Finding, error, sample, warning
from hf_safe_save.formats.digests import DigestRecord, arithmetic_fields


def check_digests(subject: Subject, record: DigestRecord) -> Iterator[Finding]:
    recorded = {tensor.name: tensor for tensor in record.tensors}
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


def edited_fields(subject: Subject, record: DigestRecord) -> list[str]:
    """The fields of the config that change the arithmetic, and are not as they were saved."""
    now = arithmetic_fields(subject.config.fields)
    # Another release of PEFT drops the fields that it does not know, which were mostly unset.
    edited = [key for key, was in record.config.items() if (now[key] != was if key in now else was)]
    return edited + (reordered_fields(record.config, now, subject.tensors) if record.version > 1 else [])


def check_config_unchanged(subject: Subject, record: DigestRecord, file: object) -> Iterator[Finding]:
    if edited := edited_fields(subject, record):
        was, now = record.config, arithmetic_fields(subject.config.fields)
        changes = [
            f"{key} is in another order, and the first entry that matches a layer wins"
            if was[key] == now.get(key)
            else f"{key} was {was[key]!r:.60} and is {now.get(key)!r:.60}"
            for key in edited
        ]
        message = (
            f"The config was edited after the save: {sample(changes)}. Unless that was meant, the adapter no "
            "longer computes what was trained."
        )
        yield warning(Code.CONFIG_EDITED, message, file=file)
