"""Warnings about a file that is right, but will not mean what the user may think."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

from hf_safe_save.checks.keys import check_wrapped_twice
from hf_safe_save.findings import Code, Finding, size_text, warning
from hf_safe_save.live.peft_format import key_prefix
from hf_safe_save.live.tree import names_of
from hf_safe_save.live.view import View


def meaning_warnings(view: View, adapters: Iterable[str], buffers: Iterable[str]) -> list[Finding]:
    """`buffers` are those of the base model that are saved, or are expected to be."""
    findings = [*_in_doubt(view), *_base_tensors(view, buffers), *_wrapped_twice(view)]
    return [*findings, *_merged(view), *_scaling(view, adapters)]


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
        f"Training changes {len(names)} tensors ({size_text(sum(map(plan.size_of, names)))}) that are not "
        "part of an adapter. They go into the adapter's file, from which PEFT loads them; servers such as "
        "vLLM refuse such files. Pass save_trained_base_weights=False to leave them out.",
        tensors=names,
    )
    if beside := [name for name in names if not (key_prefix(view.model) + name).startswith("base_model.")]:
        yield warning(
            Code.TRAINED_NOT_SAVED,
            "These trained tensors are attached to the PeftModel and not to the base model. They are in the "
            "adapter's file, but PEFT loads them only if these modules are attached before load_adapter().",
            tensors=beside,
        )


def _wrapped_twice(view: View) -> Iterator[Finding]:
    keys = (key for adapter in view.plan.adapters.values() for key in adapter.expected)
    yield from check_wrapped_twice(keys, None)


def _merged(view: View) -> Iterator[Finding]:
    layers = (view.modules[index] for index in view.plan.tuner_layers)
    if merged := sorted({name for layer in layers for name in vars(layer).get("merged_adapters", ())}):
        yield warning(
            Code.ADAPTER_MERGED,
            f"The adapter {', '.join(merged)} is merged into the live base model. Its file belongs with the "
            "original base; on the merged weights it would count twice. Call unmerge_adapter() first.",
        )


def _scaling(view: View, adapters: Iterable[str]) -> Iterator[Finding]:
    for adapter in adapters:
        config = view.model.peft_config[adapter]
        alpha_field = {"LORA": "lora_alpha", "LOHA": "alpha", "LOKR": "alpha"}.get(config.peft_type.value)
        if alpha_field is None:
            continue
        differing = {}
        for index in view.plan.tuner_layers:
            layer = vars(view.modules[index])
            live = layer.get("scaling", {}).get(adapter)
            if not isinstance(live, (int, float)):
                continue
            alpha = layer[alpha_field][adapter] if config.alpha_pattern else getattr(config, alpha_field)
            rank = layer["r"][adapter] if config.rank_pattern else config.r
            expected = alpha / (math.sqrt(rank) if getattr(config, "use_rslora", False) else rank)
            if not math.isclose(live, expected, rel_tol=1e-6):
                differing[index] = live, expected
        if differing:
            names, (live, expected) = names_of(view.modules), next(iter(differing.values()))
            yield warning(
                Code.SCALING_DIFFERS,
                f"The live scaling of the adapter {adapter!r} is {live:g} where its config gives "
                f"{expected:g}, so the reloaded adapter will compute something else. Set {alpha_field} "
                "in the config to match.",
                tensors=[names[index] for index in differing],
            )
