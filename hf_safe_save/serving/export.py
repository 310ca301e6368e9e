"""`export`: writes an adapter as the plain LoRA that a server takes, with a new base if it needs one.

It opens and checks the adapter and its base as `merge` does. Then `renaming` fits the keys to the base,
`splitting` divides the model into a LoRA and its base, `plain_adapter` writes the one and `merging` the
other, and `commands` says how to serve them.
"""

from __future__ import annotations

import functools
import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from hf_safe_save.base.building import undisturbed
from hf_safe_save.base.finding import snapshot_of
from hf_safe_save.base.stored import StoredBase
from hf_safe_save.checks import servers
from hf_safe_save.findings import Code, Finding, Report, Severity, errors_in, note
from hf_safe_save.formats.bounded_json import read_object
from hf_safe_save.formats.outputs import PRECISIONS, write_outputs
from hf_safe_save.formats.tensors import TO_TORCH
from hf_safe_save.loading.adapters import find_base
from hf_safe_save.merging import twice
from hf_safe_save.merging.base import BaseWeights
from hf_safe_save.merging.companions import copy_companions, find_companions
from hf_safe_save.merging.downloads import complete_download
from hf_safe_save.merging.inputs import Inputs, compare_for_merging, open_inputs, recorded_outputs
from hf_safe_save.merging.merge import report_of
from hf_safe_save.merging.output import Output
from hf_safe_save.merging.quantization import quantization_to_repeat
from hf_safe_save.merging.rounding import on_one_thread
from hf_safe_save.merging.writing import streamed_or_whole, write_folder
from hf_safe_save.probing.running import is_causal
from hf_safe_save.recovery.search import Begin
from hf_safe_save.serving.commands import Written, commands_for
from hf_safe_save.serving.plain_adapter import write_plain_adapter
from hf_safe_save.serving.renaming import with_served_names
from hf_safe_save.serving.splitting import SplitWeights, no_exact_form
from hf_safe_save.storage import atomic, names
from hf_safe_save.storage.new_folder import check_output, new_folder
from hf_safe_save.verification.adapter import reported
from hf_safe_save.verification.surroundings import has_new_tokens
from hf_safe_save.verification.verify import PathLike, as_path

_TEMPLATE = "chat_template.jinja"


class _Job(NamedTuple):
    inputs: Inputs
    target: Path
    server: str
    # Whether a new base is needed, whatever the adapter does to the tensors.
    needs_base: bool
    # The digests of the adapters that the base holds already.
    held: tuple[str, ...]
    begin: Begin


def export(adapter: PathLike, output: PathLike, *, server: str, base: PathLike | None = None) -> Report:
    """Writes `adapter` into the new folder `output`, so that `server` computes the model that was trained.

    `server` is "vllm" or "llama.cpp". `adapter` and `base` are folders or Hub ids, and are never changed.
    What the server cannot take in an adapter goes into a new base, `output/base`. The findings with the code
    `serve-with` are the shell commands that serve the result.
    If the report is not `ok`, nothing was written, and it says why. A wrong argument or an output that cannot
    be written raises SafeSaveError.
    """
    return export_with_progress(adapter, output, server, base, lambda total: None)


def export_with_progress(
    adapter: PathLike, output: PathLike, server: str, base: PathLike | None, begin: Begin
) -> Report:
    """`begin` is as in `merge_with_progress`, and is called only for a new base."""
    source, target = as_path(adapter, "adapter"), as_path(output, "output")
    given = [] if base is None else [as_path(base, "base")]
    servers.require_server(server)
    findings: list[Finding] = []
    with reported(findings, source), undisturbed(), torch.no_grad():
        check_output(target, given, "export")
        inputs = open_inputs(adapter, findings)
        stored = StoredBase(find_base(inputs.first, base, "--base", source=adapter))
        homes = [*inputs.folders, *(each.folder for each in inputs.adapters.values()), stored.folder]
        check_output(target, homes, "export")
        held = twice.held_by_record(stored.folder, inputs)
        adds_tokens = any(has_new_tokens(folder, stored.folder) for folder in inputs.folders)
        changes = [
            (change, each.subject.file)
            for each in inputs.adapters.values()
            for change in servers.changes_for(server, replace(each.subject, hint=stored.hint), adds_tokens)
        ]
        inputs = inputs._replace(
            adapters={n: with_served_names(a, stored) for n, a in inputs.adapters.items()}
        )
        # It would advise an option that only `merge` has. `changes` says the same.
        quantization = quantization_to_repeat(inputs.first, stored.folder, False, [])
        findings += [f for each in inputs.adapters.values() for f in compare_for_merging(each, stored)]
        if not errors_in(findings):
            job = _Job(inputs, target, server, any(change.needs_base for change, _ in changes), held, begin)
            cured = [
                replace(change.finding(server, file), severity=Severity.INFO) for change, file in changes
            ]
            open_base = functools.partial(BaseWeights, stored, inputs.first.subject, quantization)
            findings = streamed_or_whole(
                functools.partial(_write, job), open_base(), open_base, findings + cured
            )
    return report_of(adapter, output, list(map(_in_exports_words, findings)))


def _write(job: _Job, base: BaseWeights, said: list[Finding]) -> list[Finding]:
    """Gives `said` with what the export adds to it."""
    inputs, findings, shown = job.inputs, list(said), Path(os.path.abspath(job.target))
    weights = SplitWeights(base, inputs.adapters)
    twice.refuse_by_values(weights)
    weights.split()
    rank = _servable_rank(weights, job.server)
    has_new_base = job.needs_base or bool(weights.moved)
    base_folder = shown / names.EXPORTED_BASE if has_new_base else Path(os.path.abspath(base.folder))
    complete_download(base.folder, findings)
    with new_folder(job.target, last=[names.CONFIG]) as staging:
        if has_new_base:
            (inside := staging / names.EXPORTED_BASE).mkdir()
            model = Output(weights, inputs, None)
            findings = write_folder(inside, base_folder, model, inputs, job.held, job.begin, findings)
            message = "This adapter needs a base of its own. On the original one it computes another model."
            findings.append(note(Code.BASE_DIFFERS, message, file=base_folder, tensors=weights.moved))
        copy_companions(find_companions(inputs.folders, findings), staging)
        # A Hub id stays right on another machine, as the cache's path does not.
        snapshot = snapshot_of(base_folder)
        name = snapshot[0] if snapshot and snapshot[2] == base_folder else str(base_folder)
        with on_one_thread():
            digest = write_plain_adapter(staging, weights, inputs.first, rank, name, has_new_base)
        if outputs := recorded_outputs(inputs, findings):
            # A new base is rounded to the stored one's type, whatever type it is run in.
            rounded = TO_TORCH[base.main_dtype] if has_new_base else None
            precision = next(p for p in reversed(PRECISIONS) if p in (outputs.precision, rounded))
            write_outputs(staging, replace(outputs, adapters=(digest,), precision=precision))
        template = shown / _TEMPLATE if not has_new_base and _put_template(staging) else None
    mixes_experts = bool(weights.stacks) and servers.vllm_wants_stacks(base.stored.hint)
    commands = commands_for(
        job.server,
        Written(
            shown, base_folder, rank, template, outputs is not None, is_causal(base.outline), mixes_experts
        ),
    )
    return [*findings, *(note(Code.SERVE_WITH, command) for command in commands)]


def _servable_rank(weights: SplitWeights, server: str) -> int:
    """The one rank that all layers get. Raises if the server cannot take the LoRA."""
    rank = max((factors.rank for factors in weights.factors.values()), default=0)
    if not rank:
        raise no_exact_form("All that it changes would have to go into a new base.")
    if server == servers.VLLM and servers.vllm_rank_limit(rank) is None:
        raise no_exact_form(f"It needs a rank of {rank}, and vLLM takes up to {servers.VLLM_RANKS[-1]}.")
    if server == servers.LLAMA_CPP and weights.has_conv1d:
        raise no_exact_form("llama.cpp cannot convert a LoRA on Conv1D layers.")
    return rank


def _put_template(folder: Path) -> bool:
    """Whether `folder` has a chat template, now in a file of its own. The servers look only at the base's."""
    inline = read_object(folder / "tokenizer_config.json").get("chat_template")
    if isinstance(inline, str) and not (folder / _TEMPLATE).exists():
        atomic.write_bytes(folder / _TEMPLATE, inline.encode(errors="replace"))
    return (folder / _TEMPLATE).exists()


def _in_exports_words(finding: Finding) -> Finding:
    if finding.code is not Code.NOT_MERGEABLE:
        return finding
    message = f"It cannot be exported, for the reason that also stops `hf-safe-save merge`. {finding.message}"
    return replace(finding, code=Code.NOT_EXPORTABLE, message=message)
