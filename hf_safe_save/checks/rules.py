"""Which checks judge a saved adapter, and in what order.

To add a check, write a function from a Subject to findings and name it in one of the two lists below.
`verify`, `repair`, `latest` and resuming then all apply it.
"""

from __future__ import annotations

from collections.abc import Iterable

from hf_safe_save.checks import adapter_config, completeness, experts, keys, proof, tensors
from hf_safe_save.checks.subject import Check, Subject
from hf_safe_save.findings import Code, Finding, error

# For every file that has tensors, unless it has changed since it was saved.
ALWAYS: tuple[Check, ...] = (tensors.check_finite, tensors.check_exploded, experts.check_expert_layout)

# For a file without digests, with its keys put right. These infer from convention, which would only raise
# false alarms about a file that was compared with the live model.
WITHOUT_DIGESTS: tuple[Check, ...] = (
    tensors.check_empty,
    tensors.check_gathered,
    tensors.check_odd_ones_out,
    tensors.check_ranks,
    completeness.check_own_tensors,
    completeness.check_partners,
    completeness.check_saved_modules,
    completeness.check_layers,
    tensors.check_zero_blocks,
    tensors.check_zeroed,
)


def judge(subject: Subject) -> list[Finding]:
    """Everything that is wrong with an adapter's tensors, given its config."""
    return _by_digests(subject) if subject.record else _by_convention(subject)


def judge_without_config(subject: Subject) -> list[Finding]:
    """For tensors that no config describes, such as a value head."""
    return _by_digests(subject) if subject.record else _run((tensors.check_empty, *ALWAYS), subject)


def _run(checks: Iterable[Check], subject: Subject) -> list[Finding]:
    return [finding for check in checks for finding in check(subject)]


def _by_digests(subject: Subject) -> list[Finding]:
    findings = list(proof.check_digests(subject))
    if not findings:
        findings += [*_run(ALWAYS, subject), *keys.check_wrapped_twice(subject.tensors, subject.file)]
    if edits := list(proof.check_config_unchanged(subject)):
        findings += [*edits, *tensors.check_ranks(subject)]
        if subject.record and subject.config.method != subject.record.config.get("peft_type"):
            findings += completeness.check_own_tensors(subject)
    return findings


def _by_convention(subject: Subject) -> list[Finding]:
    findings = adapter_config.check_alpha(subject.config, subject.config_file)
    findings += adapter_config.check_method(subject.config, subject.config_file)
    if not subject.tensors:
        message = (
            "The file has no tensors. PEFT writes that when it finds none of the adapter's keys: the model "
            "was compiled or wrapped, its state_dict was overridden, or ZeRO-3 did not gather it."
        )
        return [*findings, error(Code.NO_TENSORS, message, file=subject.file)]
    findings += _run(ALWAYS, subject)
    if subject.is_xlora_expert:
        return [*findings, *tensors.check_empty(subject)]
    # With the keys put right, wrong keys do not also show as missing tensors.
    subject, wrong_keys = keys.with_right_keys(subject)
    if old := list(tensors.check_old_layout(subject)):
        # The checks below would blame the config.
        return findings + old
    # Wrong keys may be those of several adapters, or match no pattern for that reason alone.
    if not any(finding.code is Code.KEYS_MALFORMED for finding in wrong_keys):
        findings += completeness.check_unexpected(subject)
    return findings + wrong_keys + _run(WITHOUT_DIGESTS, subject)
