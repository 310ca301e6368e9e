"""`merge`: checks an adapter and its base, then writes them as one model.

1. `inputs` verifies the active adapters, and compares their base. `twice` refuses one that holds them.
2. `base` builds that model with placeholders for weights, and reads any one of them on demand, through
   `quantization` if training saw it quantized.
3. `attaching` has PEFT put the adapters on it, and `layers` merges one layer whenever that is asked for.
4. `output` decides the files' keys, types and ties, and gives each tensor's bytes as the writer comes to it.
5. `writing` fills the folder. `companions`, `configs` and `card` add all that is not weights.
"""

from __future__ import annotations

import functools
import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from hf_safe_save.base.building import undisturbed
from hf_safe_save.base.stored import StoredBase
from hf_safe_save.errors import fail, failure
from hf_safe_save.findings import Code, Finding, Report, errors_in
from hf_safe_save.formats.model_files import INDEX, ONE_FILE
from hf_safe_save.formats.outputs import write_outputs
from hf_safe_save.formats.tensors import FROM_TORCH
from hf_safe_save.loading.adapters import find_base
from hf_safe_save.merging import twice
from hf_safe_save.merging.base import BaseWeights
from hf_safe_save.merging.card import card_text
from hf_safe_save.merging.downloads import complete_download
from hf_safe_save.merging.inputs import Inputs, compare_for_merging, open_inputs, recorded_outputs
from hf_safe_save.merging.layers import MergedWeights
from hf_safe_save.merging.output import Output
from hf_safe_save.merging.quantization import quantization_to_repeat
from hf_safe_save.merging.writing import streamed_or_whole, write_folder
from hf_safe_save.recovery.search import Begin
from hf_safe_save.storage import atomic, names
from hf_safe_save.storage.new_folder import check_output, new_folder
from hf_safe_save.verification.adapter import reported
from hf_safe_save.verification.verify import PathLike, as_path

DTYPES = ("bfloat16", "float16", "float32")
# These are raised. All else that is wrong is in the report.
_NOT_OF_THE_INPUTS = (Code.BAD_ARGUMENT, Code.WRITE_FAILED, Code.READ_BACK_DIFFERS)


class _Job(NamedTuple):
    inputs: Inputs
    target: Path
    # One of safetensors' names, or None for the base's own.
    dtype: str | None
    # The digests of the adapters that the base holds already.
    held: tuple[str, ...]
    begin: Begin


def merge(
    adapter: PathLike,
    output: PathLike,
    *,
    base: PathLike | None = None,
    dtype: str | torch.dtype | None = None,
    original_base: bool = False,
) -> Report:
    """Merges `adapter` into its base model, in the new folder `output`. Changes neither.

    `adapter` and `base` are folders or Hub ids, and `base` defaults to the one that the adapter names.
    `dtype` is bfloat16, float16 or float32, and by default the base's. If training saw the base quantized,
    the adapter is merged into those values, or with `original_base` into the unquantized ones.
    If the report is not `ok`, nothing was written, and it says why. It is `proven` if the adapter matches
    its digests, and samples of the base its fingerprint. A wrong argument or an output that cannot be written
    raises SafeSaveError.
    """
    return merge_with_progress(adapter, output, base, dtype, lambda total: None, original_base=original_base)


def merge_with_progress(
    adapter: PathLike,
    output: PathLike,
    base: PathLike | None,
    dtype: str | torch.dtype | None,
    begin: Begin,
    *,
    original_base: bool = False,
) -> Report:
    """`begin` is given the number of bytes to write, and may answer with a function to tell as they are."""
    source, target = as_path(adapter, "adapter"), as_path(output, "output")
    given = [] if base is None else [as_path(base, "base")]
    dtype_name = None if dtype is None else str(dtype).removeprefix("torch.")
    if dtype_name not in (None, *DTYPES):
        raise fail(Code.BAD_ARGUMENT, f"`dtype` is {dtype!r:.100}. The choices are: {', '.join(DTYPES)}.")
    if not isinstance(original_base, bool):
        raise fail(
            Code.BAD_ARGUMENT, f"`original_base` is {original_base!r:.100}, and must be True or False."
        )
    findings: list[Finding] = []
    with reported(findings, source), undisturbed(), torch.no_grad():
        check_output(target, given, "merge")
        inputs = open_inputs(adapter, findings)
        folder = find_base(inputs.first, base, "--base", source=adapter)
        check_output(
            target, [*inputs.folders, *(a.folder for a in inputs.adapters.values()), folder], "merge"
        )
        held = twice.held_by_record(folder, inputs)
        # These are true only of a merge that succeeds.
        notes: list[Finding] = []
        stored = StoredBase(folder)
        quantization = quantization_to_repeat(inputs.first, folder, original_base, notes)
        open_base = functools.partial(BaseWeights, stored, inputs.first.subject, quantization)
        weights = open_base()
        findings += [f for each in inputs.adapters.values() for f in compare_for_merging(each, stored)]
        if not errors_in(findings):
            complete_download(folder, findings)
            job = _Job(inputs, target, FROM_TORCH.get(dtype_name or ""), held, begin)
            write = functools.partial(_write, job)
            findings = streamed_or_whole(write, weights, open_base, [*findings, *notes])
    return report_of(adapter, output, findings)


def report_of(adapter: PathLike, output: PathLike, findings: list[Finding]) -> Report:
    """About the output if it was written, else the adapter. Raises for what is not the inputs' fault."""
    findings = list(dict.fromkeys(findings))
    if errors := errors_in(findings):
        if raised := [finding for finding in errors if finding.code in _NOT_OF_THE_INPUTS]:
            raise failure(*raised)
        return Report(os.fspath(adapter), tuple(findings))
    is_proven = all(finding.code is not Code.UNPROVEN for finding in findings)
    return Report(os.fspath(output), tuple(findings), proven=is_proven)


def _write(job: _Job, base: BaseWeights, said: list[Finding]) -> list[Finding]:
    """Gives `said` with what the merge adds to it."""
    inputs = job.inputs
    weights = MergedWeights(base, inputs.adapters)
    twice.refuse_by_values(weights)
    model = Output(weights, inputs, job.dtype)
    with new_folder(job.target, last=[ONE_FILE, INDEX]) as staging:
        if outputs := recorded_outputs(inputs, said):
            write_outputs(staging, replace(outputs, adapters=()))
        findings = write_folder(staging, job.target, model, inputs, job.held, job.begin, said)
        # After the record, which leaves it out: the card is there to be edited.
        atomic.write_bytes(staging / names.MODEL_CARD, card_text(inputs, base, findings))
    return findings
