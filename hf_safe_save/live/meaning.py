"""Warnings about a file that is right, but will not mean what the user may think."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from hf_safe_save.adapter.caveats import caveats_of
from hf_safe_save.findings import Code, Finding, size_text, warning
from hf_safe_save.live.peft_format import key_prefix
from hf_safe_save.live.view import View


def meaning_warnings(view: View, adapters: Iterable[str], buffers: list[str]) -> list[Finding]:
    """`buffers` are those of the base model that are saved, or are expected to be."""
    findings = [*_in_doubt(view), *_base_tensors(view, buffers)]
    caveats = (caveat for adapter in adapters for caveat in caveats_of(view, adapter, buffers))
    return [*findings, *_merged(view), *dict.fromkeys(caveats)]


def tokenizer_warnings(view: View, processing_class: Any) -> list[Finding]:
    tokenizer, rows = getattr(processing_class, "tokenizer", processing_class), view.plan.embedding_rows
    if rows is None or not hasattr(tokenizer, "__len__") or len(tokenizer) <= rows:
        return []
    message = (
        f"The tokenizer has {len(tokenizer)} tokens and the embedding has {rows} rows, so the last tokens "
        "cannot be used. If you added them, call model.resize_token_embeddings(len(tokenizer))."
    )
    return [warning(Code.TOKENIZER_TOO_LARGE, message)]


def _in_doubt(view: View) -> Iterator[Finding]:
    if names := view.plan.saved_in_doubt:
        yield warning(
            Code.VOCABULARY_UNKNOWN,
            "The base model's config is neither local nor cached, so it is unknown whether the vocabulary "
            f"was resized. The embeddings ({size_text(sum(map(view.plan.size_of, names)))}) are saved with "
            "the adapter. If it was not, pass save_embedding_layers=False.",
        )


def _base_tensors(view: View, buffers: Iterable[str]) -> Iterator[Finding]:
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


def _merged(view: View) -> Iterator[Finding]:
    if merged := view.merged_adapters():
        yield warning(
            Code.ADAPTER_MERGED,
            f"The adapter {', '.join(merged)} is merged into the live base model. Its file belongs with the "
            "original base; on the merged weights it would count twice. Call unmerge_adapter() first.",
        )
