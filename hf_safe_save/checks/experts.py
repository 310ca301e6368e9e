"""Which way round LoRA's factors lie on a stack of experts. PEFT changed that in 0.19.0, and in 0.19.1."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hf_safe_save.checks.adapter_config import AdapterConfig
from hf_safe_save.checks.subject import Subject
from hf_safe_save.findings import Code, Finding, warning

_VERSION = re.compile(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})(\.dev)?")
# Architectures whose experts transformers marks as `is_transposed`: (experts, inputs, outputs).
_TRANSPOSED = ("gpt_oss", "aria", "aria_text")


def a_spans_last_axis(config: AdapterConfig, is_transposed: bool) -> bool | None:
    """Whether the release that wrote `config` makes A as long as the stack's last axis. None if unknown."""
    # PEFT has written its version since 0.18.
    version = _VERSION.match(config.text("peft_version") or "0.17.0")
    if version is None:
        return None
    release = tuple(map(int, version.groups()[:3]))
    # These were built from the main branch, before or after a change.
    if version[4] and (0, 18, 2) <= release <= (0, 19, 1):
        return None
    return release >= (0, 19, 0) and is_transposed == (release == (0, 19, 0))


def check_expert_layout(subject: Subject) -> Iterator[Finding]:
    config = subject.config
    if not config.names("target_parameters"):
        return
    is_transposed = subject.hint.fields.get("model_type") in _TRANSPOSED
    if a_spans_last_axis(config, is_transposed) == (not is_transposed):
        return
    # A stack has the rank once for each expert.
    stacked = [
        a.info.name
        for module, parts in subject.modules.items()
        if (a := parts.get("lora_A.weight")) and a.info.shape[:1] > (max(config.ranks_of(module), default=0),)
    ]
    if stacked:
        message = (
            f"PEFT {config.text('peft_version') or '0.17'} saved this LoRA on stacked experts "
            "(`target_parameters`). For most models, 0.19.1 and later read its two factors the other way "
            "round: they fail with a size mismatch, or silently compute another model. Load it with the "
            "release that saved it, or use `hf_safe_save.load` or `hf-safe-save merge`, which allow for that."
        )
        yield warning(Code.OLD_LAYOUT, message, file=subject.file, tensors=stacked)
