"""`merge`: checks an adapter and its base, then writes them as one model.

1. `inputs` verifies the adapter, and finds and compares its base.
2. `base` builds that model with placeholders for weights, and reads any one of them on demand.
3. `layers` has PEFT put the adapter on it, and merge one layer whenever that is asked for.
4. `output` decides the files' keys, types and ties, and gives each tensor's bytes as the writer comes to it.
"""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

import torch

from hf_safe_save.base.building import undisturbed
from hf_safe_save.errors import fail, failure
from hf_safe_save.findings import Code, Finding, Report, Severity, errors_in, note, printable, size_text
from hf_safe_save.formats.merge_record import MergeRecord, files_with_digests, write_merge_record
from hf_safe_save.formats.model_files import INDEX, ONE_FILE, write_model
from hf_safe_save.formats.tensors import FROM_TORCH
from hf_safe_save.loading.adapters import Adapter, find_base
from hf_safe_save.log import logger
from hf_safe_save.merging.base import BaseWeights, CannotStream
from hf_safe_save.merging.companions import find_companions
from hf_safe_save.merging.inputs import compare_for_merging, open_for_merging
from hf_safe_save.merging.layers import MergedWeights
from hf_safe_save.merging.output import Output
from hf_safe_save.recovery.search import Begin
from hf_safe_save.storage import atomic
from hf_safe_save.storage.new_folder import check_output, check_room, new_folder
from hf_safe_save.verification.adapter import reported
from hf_safe_save.verification.verify import PathLike, as_path

DTYPES = ("bfloat16", "float16", "float32")
# These are raised. All else that is wrong is in the report.
_NOT_OF_THE_INPUTS = (Code.BAD_ARGUMENT, Code.WRITE_FAILED, Code.READ_BACK_DIFFERS)


def merge(
    adapter: PathLike,
    output: PathLike,
    *,
    base: PathLike | None = None,
    dtype: str | torch.dtype | None = None,
) -> Report:
    """Merges `adapter` into its base model, in the new folder `output`. Changes neither.

    `adapter` and `base` are folders or Hub ids, and `base` defaults to the one that the adapter names.
    `dtype` is bfloat16, float16 or float32, and by default the base's.
    If the report is not `ok`, nothing was written, and it says why. It is `proven` if digests prove the
    adapter and its base. A wrong argument or an output that cannot be written raises SafeSaveError.
    """
    return merge_with_progress(adapter, output, base, dtype, lambda total: None)


def merge_with_progress(
    adapter: PathLike, output: PathLike, base: PathLike | None, dtype: str | torch.dtype | None, begin: Begin
) -> Report:
    """`begin` is given the number of bytes to write, and may answer with a function to tell as they are."""
    source, target = as_path(adapter, "adapter"), as_path(output, "output")
    folders = [source] if base is None else [source, as_path(base, "base")]
    dtype_name = None if dtype is None else str(dtype).removeprefix("torch.")
    if dtype_name not in (None, *DTYPES):
        raise fail(Code.BAD_ARGUMENT, f"`dtype` is {dtype!r:.100}. The choices are: {', '.join(DTYPES)}.")
    findings: list[Finding] = []
    with reported(findings, source), undisturbed(), torch.no_grad():
        check_output(target, folders, "merge")
        opened = open_for_merging(adapter, findings)
        folder = find_base(opened, base, "--base", source=adapter)
        check_output(target, [opened.folder, folder], "merge")
        weights = BaseWeights(folder, opened)
        findings += compare_for_merging(opened, weights)
        if not errors_in(findings):
            findings = _merge(opened, weights, target, FROM_TORCH.get(dtype_name or ""), findings, begin)
    if errors := errors_in(findings):
        if raised := [finding for finding in errors if finding.code in _NOT_OF_THE_INPUTS]:
            raise failure(*raised)
        return Report(os.fspath(adapter), tuple(findings))
    is_proven = all(finding.code is not Code.UNPROVEN for finding in findings)
    return Report(os.fspath(output), tuple(findings), proven=is_proven)


def _merge(
    adapter: Adapter, base: BaseWeights, target: Path, dtype: str | None, said: list[Finding], begin: Begin
) -> list[Finding]:
    """Gives `said` with what the merge adds to it."""
    try:
        return _write(Output(MergedWeights(base, adapter), dtype), adapter, target, said, begin)
    except CannotStream as obstacle:
        message = (
            f"The base cannot be read a module at a time, because {obstacle}. It is loaded whole, which "
            f"takes {size_text(base.size_in_fp32)} of memory."
        )
    # Said beforehand too, since the system may kill a process that takes too much.
    logger.info(printable(message))
    said = [*said, note(Code.LOADED_WHOLE, message)]
    whole = BaseWeights(base.folder, adapter, whole=True)
    return _write(Output(MergedWeights(whole, adapter), dtype), adapter, target, said, begin)


def _write(model: Output, adapter: Adapter, target: Path, said: list[Finding], begin: Begin) -> list[Finding]:
    companions = find_companions(adapter.folder, model.base.folder)
    total = sum(tensor.size for tensor in model.tensors)
    with new_folder(target, last=[ONE_FILE, INDEX]) as staging:
        check_room(
            staging,
            total + sum(path.stat().st_size for path in companions.values()),
            "The merged model",
            target,
        )
        advance = begin(total)

        def bytes_of(key: str) -> memoryview:
            data = model.bytes_of(key)
            if advance:
                advance(len(data))
            return data

        written = write_model(staging, model.tensors, bytes_of)
        for name, path in companions.items():
            atomic.copy_file(path, staging / name)
        # After the weights: without it, what a killed merge leaves does not load.
        model.config.save_pretrained(staging)
        findings = [*said, *model.findings()]
        findings = [replace(finding, file=finding.file or str(target)) for finding in findings]
        caveats = (f for f in findings if f.severity is Severity.WARNING or f.code is Code.UNPROVEN)
        write_merge_record(
            staging, MergeRecord(files_with_digests(staging, written), adapter.digest, tuple(caveats))
        )
    return findings
