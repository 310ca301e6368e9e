"""What `verify` says of the weights in a sealed checkpoint that has no adapters."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hf_safe_save.findings import Code, Finding, error, note, warning
from hf_safe_save.formats.seal import Seal
from hf_safe_save.storage import names
from hf_safe_save.verification.resume_files import has_loadable_weights
from hf_safe_save.verification.status import CheckpointStatus

_LOADABLE = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?|config\.json")
_OF_A_BACKEND = re.compile(r"(global_step\d+/|pytorch_model_fsdp).*")


def weight_files(seal: Seal) -> list[str]:
    """Those that transformers loads, or else the backend's own."""
    return list(filter((_LOADABLE if has_loadable_weights(seal) else _OF_A_BACKEND).fullmatch, seal.files))


def check_full_model(status: CheckpointStatus) -> Iterator[Finding]:
    seal, files, folder = status.seal, status.files, status.path
    if seal is None or status.writing:
        return
    weights = weight_files(seal)
    for name in weights:
        if not files.is_present(name):
            yield error(Code.WEIGHTS_MISSING, "The checkpoint was sealed with this file.", file=folder / name)
    for name in files.changed(weights):
        message = "The file is not the one that was sealed. Likely cause: faulty storage or a bad copy."
        # People edit a config on purpose.
        report = warning if name == names.MODEL_CONFIG else error
        yield report(Code.FILE_CHANGED, message, file=folder / name)
    if not has_loadable_weights(seal):
        tool = (
            "the zero_to_fp32.py beside them"
            if seal.backend.startswith("zero")
            else "`accelerate merge-weights`"
        )
        advice = f" The weights are in the backend's own files. Convert them with {tool}." if weights else ""
        yield note(
            Code.NOT_LOADABLE, f"There is no model here that from_pretrained loads.{advice}", file=folder
        )
