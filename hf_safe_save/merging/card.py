"""The merged model's README.md: what it was made from, and how to load it."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from huggingface_hub import metadata_load

from hf_safe_save.base.finding import snapshot_of
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code, Finding, Severity, as_code
from hf_safe_save.formats import bounded_json
from hf_safe_save.formats.final_record import parse_final_record
from hf_safe_save.formats.trainer_state import read_history
from hf_safe_save.merging.base import BaseWeights
from hf_safe_save.merging.inputs import Inputs
from hf_safe_save.storage import layout, names

# What whoever gets the model should know, besides the warnings.
_TOLD = (Code.TRAINED_QUANTIZED, Code.ROUNDING)


def card_text(inputs: Inputs, base: BaseWeights, findings: Iterable[Finding]) -> bytes:
    kind, record = type(base.model).__name__, inputs.first.subject.record
    options = (
        ', attn_implementation="eager"' if record and record.model and record.model.eager_attention else ""
    )
    step = _step_of(inputs)
    lines = [
        "---",
        # JSON is YAML too, and keeps any text a text.
        *(f"{key}: {json.dumps(value)}" for key, value in _metadata(base.folder)),
        "---",
        "",
        "# Merged model",
        "",
        "A base model with its PEFT adapter merged in. It loads without PEFT.",
        "",
        f"- Base: {_place(base.folder)}",
        *(
            f"- Adapter {as_code(name)}: {_place(adapter.folder)}, with the digest `{adapter.digest}`"
            for name, adapter in inputs.adapters.items()
        ),
        f"- Training step: {'not recorded' if step is None else step}",
        "",
        "```python",
        f"from transformers import {kind}",
        "",
        f'model = {kind}.from_pretrained("path/to/this/folder"{options})',
        "```",
    ]
    for finding in findings:
        if finding.severity is Severity.WARNING or finding.code in _TOLD:
            label = "Warning" if finding.severity is Severity.WARNING else "Note"
            lines += ["", f"**{label}:** {as_code(finding.message)}"]
    return "\n".join([*lines, ""]).encode()


def _metadata(base: Path) -> Iterator[tuple[str, str]]:
    yield "library_name", "transformers"
    # The Hub refuses a card whose base is a local path.
    if (snapshot := snapshot_of(base)) and snapshot[2] == base:
        yield "base_model", snapshot[0]
    try:
        theirs = metadata_load(base / names.MODEL_CARD) or {}
    except Exception:  # There is no card, or its header is not YAML.
        return
    # The base's licence holds for its weights here too.
    keys = ("license", "license_name", "license_link")
    yield from ((key, theirs[key]) for key in keys if isinstance(theirs.get(key), str))


def _place(folder: Path) -> str:
    if snapshot := snapshot_of(folder):
        repository, commit, top = snapshot
        return f"{as_code((repository / folder.relative_to(top)).as_posix())} at commit `{commit}`"
    return as_code(os.fspath(folder))


def _step_of(inputs: Inputs) -> int | None:
    # A script's own save into the run's folder is usually the final adapter again.
    for folder in (*inputs.folders, inputs.first.folder / names.FINAL_ADAPTER):
        with contextlib.suppress(OSError, SafeSaveError):
            path = folder / names.FINAL_RECORD
            record = parse_final_record(bounded_json.read_bytes(path), path)
            # A later save into the folder leaves the record behind.
            if inputs.first.digest in record.adapters.values():
                return record.step
        if layout.is_checkpoint(folder):
            return read_history(folder).step
    return None
