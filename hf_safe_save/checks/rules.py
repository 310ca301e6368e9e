"""Which rules judge an adapter. A new rule is a function from a Subject to findings, listed here."""

from __future__ import annotations

from dataclasses import replace

from hf_safe_save.checks import adapter_config, completeness, keys, layers, proof, selected, shapes, values
from hf_safe_save.checks.subject import Subject
from hf_safe_save.findings import Code, Finding, error
from hf_safe_save.formats.digests import DigestRecord
from hf_safe_save.formats.scan import Scanned

_XLORA_KEYS = ("base_model.internal_xlora_classifier.", "base_model.lora_model.")
# These infer from convention, so they are not asked about a file that was compared with the live model.
_INFERENCES = (
    shapes.check_empty,
    shapes.check_gathered,
    shapes.check_odd_ones_out,
    shapes.check_ranks,
    completeness.check_own_tensors,
    completeness.check_partners,
    completeness.check_saved_modules,
    layers.check_layers,
    values.check_zero_blocks,
    values.check_zeroed,
)


def judge_recorded(subject: Subject, record: DigestRecord, config_file: object) -> list[Finding]:
    findings = list(proof.check_digests(subject, record))
    if not findings:
        findings += values.check_finite(subject, set(record.may_be_infinite))
        findings += keys.check_wrapped_twice(subject.tensors, subject.file)
    if subject.config.fields and (edits := list(proof.check_config_unchanged(subject, record, config_file))):
        findings += [*edits, *shapes.check_ranks(subject)]
        if subject.config.method != record.config.get("peft_type"):
            findings += completeness.check_own_tensors(subject)
    return findings


def judge_unrecorded(subject: Subject, config_file: object) -> list[Finding]:
    findings = adapter_config.check_alpha(subject.config, config_file)
    findings += adapter_config.check_method(subject.config, config_file)
    if not subject.tensors:
        message = (
            "The file has no tensors. PEFT writes that when it finds none of the adapter's keys: the model "
            "was compiled or wrapped, its state_dict was overridden, or ZeRO-3 did not gather it."
        )
        return [*findings, error(Code.NO_TENSORS, message, file=subject.file)]
    findings += values.check_finite(subject, None)
    if is_xlora_expert(subject):
        return findings + list(shapes.check_empty(subject))
    # With the keys put right, wrong keys do not also show as missing tensors.
    subject, key_findings = with_right_keys(subject)
    if old := list(shapes.check_old_layout(subject)):
        # The rules below would blame the config.
        return findings + old
    # Wrong keys may be those of several adapters, or match no pattern for that reason alone.
    findings += (
        [] if any(f.code is Code.KEYS_MALFORMED for f in key_findings) else selected.check_selected(subject)
    )
    return findings + key_findings + [finding for rule in _INFERENCES for finding in rule(subject)]


def with_right_keys(subject: Subject) -> tuple[Subject, list[Finding]]:
    findings, right_names = keys.check_keys(subject)
    renamed: dict[str, Scanned] = {}
    for key, name in right_names.items():
        tensor = subject.tensors[key]
        if name not in renamed or name == key:
            renamed[name] = tensor._replace(info=tensor.info._replace(name=name))
    return replace(subject, tensors=renamed), findings


def is_xlora_expert(subject: Subject) -> bool:
    """Beside an X-LoRA adapter PEFT writes its experts, under keys that follow no rule."""
    return subject.config.method != "XLORA" and any(name.startswith(_XLORA_KEYS) for name in subject.tensors)
