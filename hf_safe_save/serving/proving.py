"""`verify --run` and `verify --url`: whether a folder or a server computes the model that was trained."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from hf_safe_save.base.finding import SMALL_FILES, local_folder, result_in
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code, Finding, Report, error, note
from hf_safe_save.formats.outputs import Outputs, read_outputs
from hf_safe_save.serving.client import Server
from hf_safe_save.storage import layout, names
from hf_safe_save.verification.adapter import examine, reported
from hf_safe_save.verification.outputs import judge, outputs_for


def prove(
    report: Report, path: str, base: str | None, runs: bool, url: str | None, model: str | None
) -> Report:
    """Adds the verdicts to `report`, which `verify` gave for `path`. `runs` is whether to load it here."""
    server = None if url is None else Server(url)
    findings: list[Finding] = []
    with reported(findings, report.path):
        folder = _folder_at(path)
        record = _record_for(folder)
        if runs:
            # Only this needs torch.
            from hf_safe_save.serving import local

            if record:
                findings.append(judge(record, *local.values_for(folder, base, record), "The folder", folder))
            elif server and layout.holds_adapter(folder):
                record = local.record_now(folder, base)
                message = (
                    "No outputs were recorded in training, so the server is held to the folder as it loads."
                )
                findings.append(note(Code.UNPROVEN, message, file=folder))
        if record is None:
            message = (
                "No outputs were recorded for these weights. SafeAdapterSave records them in "
                f"{names.FINAL_ADAPTER}/ when training ends, and merge and export carry them along. For "
                "another adapter, --run and --url together compare a server with it as it loads here."
            )
            raise fail(Code.CANNOT_CHECK, message, file=folder)
        if server:
            findings.append(_ask(server, model, record))
    return replace(report, findings=tuple(dict.fromkeys([*report.findings, *findings])))


def _folder_at(path: str) -> Path:
    """The adapter or the model that `path` stands for."""
    if "://" in path:
        raise fail(Code.CANNOT_CHECK, "--run and --url take a local folder or a Hub id. Copy it here first.")
    folder = local_folder(
        path, [*SMALL_FILES, "*.safetensors", "*adapter_model.bin"], ignore_patterns=["checkpoint-*"]
    )
    return result_in(folder) if folder.is_dir() else folder.parent


def _record_for(folder: Path) -> Outputs | None:
    saved = [examine(home) for home in (folder, *layout.subfolders(folder)) if layout.holds_adapter(home)]
    digests = [adapter.digest or "" for adapter in saved]
    if not (folder / names.OUTPUTS).is_file():
        return outputs_for(folder, digests[:1]) if saved else None
    record = read_outputs(folder)
    # A later save of ours has replaced the weights on purpose. Any other change is there to be found.
    is_replaced = saved and all(a.proven for a in saved) and not set(record.adapters) <= set(digests)
    return None if is_replaced else record


def _ask(server: Server, model: str | None, record: Outputs) -> Finding:
    if not record.tokens:
        message = "--url compares next tokens, so it needs a causal language model. Use --run for this one."
        return error(Code.CANNOT_CHECK, message, file=server.url)
    subject = f"The server's model {server.choose(model)!r}"
    recorded = iter(zip(record.trained, record.base, strict=True))
    values: list[tuple[float, float, float]] = []
    for prompt, tokens in zip(record.prompts, record.tokens, strict=True):
        listed, own = server.likeliest(prompt), [next(recorded) for _ in tokens]
        # Of a token that it does not list, all that is known is that it is less likely than the listed ones.
        # So anything below that limit counts as the limit, in the record too.
        limit = min(listed.values())
        for token, (trained, base) in zip(tokens, own, strict=True):
            values.append((listed.get(token, limit), max(trained, limit), max(base, limit)))
        # This differs also where a wholly different model's limit hides all the rest.
        values.append((max(listed.values()), max(t for t, _ in own), max(b for _, b in own)))
    found, as_trained, as_base = map(list, zip(*values, strict=True))
    # A server does not say how it rounds.
    return judge(replace(record, trained=as_trained, base=as_base), found, "quantized", subject, server.url)
