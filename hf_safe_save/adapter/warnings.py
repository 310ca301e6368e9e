"""What an adapter's file records about its base, and why the two may not give back the live model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from hf_safe_save.adapter.rebuilt_model import config_caveats, scaling_caveats
from hf_safe_save.adapter.shadow_model import key_prefix
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.findings import Code, Finding, size_text, warning
from hf_safe_save.formats.digests import BaseRecord
from hf_safe_save.storage import names

CHANGED_IN_TRAINING = (
    "Frozen tensors of the base model changed during training, as when an adapter is merged into it. On the "
    "original base this adapter is another model. Save the merged model too."
)


def base_record(view: ModelView, adapter: str) -> BaseRecord:
    known = view.history.base
    if known is None:
        return BaseRecord()
    record, changed = known.record, known.watch.changed
    if adapter != known.rewritten_by:
        record = replace(record, initial_adapter=None)
    # A tensor that has been unfrozen since no longer tells one base from another.
    stale = (
        {name for name, t in view.plan.base.items() if t.live in view.history.trained}
        if view.history.trained
        else ()
    )
    entries = {**record.fingerprint, **changed}
    return replace(record, fingerprint={n: text for n, text in entries.items() if text and n not in stale})


def caveats_of(view: ModelView, adapter: str, buffers: Iterable[str]) -> list[Finding]:
    """`buffers` are those of the base model that are saved with the adapter."""
    return [
        *_of_the_base(view, adapter, buffers),
        *config_caveats(view, adapter),
        *scaling_caveats(view, adapter),
    ]


def _of_the_base(view: ModelView, adapter: str, buffers: Iterable[str]) -> Iterator[Finding]:
    known = view.history.base
    if known is None:
        return
    yield from known.differences
    saved = {*view.plan.adapters[adapter].sources.values(), *buffers} if known.carried else ()
    if lost := [
        name for name in known.carried if name in view.plan.base and view.plan.base[name].live not in saved
    ]:
        message = (
            f"Loading the base model does not give {len(lost)} of its live tensors, and the adapter's file "
            "leaves them out, so it loads as another model. They are saved unless save_trained_base_weights "
            "or save_embedding_layers is False."
        )
        yield warning(Code.BASE_DIFFERS, message, tensors=lost[:256])
    if known.watch.changed:
        yield warning(Code.BASE_DIFFERS, CHANGED_IN_TRAINING, tensors=known.watch.changed)
    if known.rewritten_by not in (None, adapter):
        message = (
            f"The initialization of the adapter {known.rewritten_by!r} rewrote the base model, so "
            f"{adapter!r} alone on the original base is another model. Train them in separate runs."
        )
        yield warning(Code.BASE_DIFFERS, message, tensors=known.rewritten[:256])
    elif known.initial:
        yield warning(
            Code.NEEDS_CONVERSION,
            f"The adapter's initialization rewrote {len(known.rewritten)} weights of the base model, and "
            f"loading does not repeat that. {names.FINAL_ADAPTER}/ is converted to a LoRA of twice the rank "
            f"that is exact on the original base. Any other saved folder is not: it keeps "
            f"{names.INITIAL_WEIGHTS}, with which `hf-safe-save repair FOLDER --output NEW` converts it.",
        )


# MERGED: Warnings about a file that is right, but will not mean what the user may think.
def adapter_warnings(view: ModelView, adapters: Iterable[str], buffers: list[str]) -> list[Finding]:
    """`buffers` are those of the base model that are saved, or are expected to be."""
    findings = [*_in_doubt(view), *_base_tensors(view, buffers)]
    caveats = (caveat for adapter in adapters for caveat in caveats_of(view, adapter, buffers))
    return [*findings, *_merged(view), *dict.fromkeys(caveats)]


def tokenizer_warnings(view: ModelView, processing_class: Any) -> list[Finding]:
    tokenizer, rows = getattr(processing_class, "tokenizer", processing_class), view.plan.embedding_rows
    if rows is None or not hasattr(tokenizer, "__len__") or len(tokenizer) <= rows:
        return []
    message = (
        f"The tokenizer has {len(tokenizer)} tokens and the embedding has {rows} rows, so the last tokens "
        "cannot be used. If you added them, call model.resize_token_embeddings(len(tokenizer))."
    )
    return [warning(Code.TOKENIZER_TOO_LARGE, message)]


def _in_doubt(view: ModelView) -> Iterator[Finding]:
    if names := view.plan.saved_in_doubt:
        yield warning(
            Code.VOCABULARY_UNKNOWN,
            "The base model's config is neither local nor cached, so it is unknown whether the vocabulary "
            f"was resized. The embeddings ({size_text(sum(map(view.plan.size_of, names)))}) are saved with "
            "the adapter. If it was not, pass save_embedding_layers=False.",
        )


def _base_tensors(view: ModelView, buffers: Iterable[str]) -> Iterator[Finding]:
    plan = view.plan
    names = sorted({*(a.sources[key] for a in plan.adapters.values() for key in a.base_keys), *buffers})
    if not names:
        return
    yield warning(
        Code.BASE_TENSORS_SAVED,
        f"{len(names)} tensors ({size_text(sum(map(plan.size_of, names)))}) outside the adapter are trained, "
        "or are not what loading the base model gives. They go into the adapter's file, from which PEFT "
        "loads them; servers such as vLLM refuse such files. Pass save_trained_base_weights=False to leave "
        "them out.",
        tensors=names,
    )
    if beside := [name for name in names if not (key_prefix(view.model) + name).startswith("base_model.")]:
        yield warning(
            Code.TRAINED_NOT_SAVED,
            "These trained tensors are attached to the PeftModel and not to the base model. They are in the "
            "adapter's file, but PEFT loads them only if these modules are attached before load_adapter().",
            tensors=beside,
        )


def _merged(view: ModelView) -> Iterator[Finding]:
    if merged := view.merged_adapters():
        yield warning(
            Code.ADAPTER_MERGED,
            f"The adapter {', '.join(merged)} is merged into the live base model. Its file belongs with the "
            "original base; on the merged weights it would count twice. Call unmerge_adapter() first.",
        )
