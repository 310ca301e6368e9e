"""What the user is told about a save that succeeded, and what its file records about the base model.

A caveat says why the file and the stored base do not give back the live model. Caveats are stored in the
file, so that `verify` repeats them. The other warnings are about a file that is right, but may surprise.
Nothing here involves other ranks.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import peft

from hf_safe_save.adapter.history import KnownBase
from hf_safe_save.adapter.scaling import scaling_warnings
from hf_safe_save.adapter.shadow_model import PEFT_PREFIX, key_prefix
from hf_safe_save.adapter.stored_base import (
    RebuiltModel,
    key_in_file,
    live_parameters,
    rebuild,
    rebuild_key,
    rebuilt_for,
)
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.base.building import saved_shapes
from hf_safe_save.checks.keys import check_wrapped_twice
from hf_safe_save.findings import Code, Finding, error, size_text, warning
from hf_safe_save.formats.digests import BaseRecord

# Files of earlier releases have this very text, by which it is known.
CHANGED_IN_TRAINING = (
    "Frozen tensors of the base model changed during training, as when an adapter is merged into it. On the "
    "original base this adapter is another model. Save the merged model too."
)
_DRIFTED = (
    "Rounding errors have added up in the frozen base, as when an adapter is merged and unmerged at every "
    "step in a 16-bit type. They are no part of what was learnt, so the adapter is saved for the base "
    "without them."
)


def base_record(view: ModelView) -> BaseRecord:
    """What an adapter's file says about the base as it is now. It is empty if the base was not checked."""
    known, trained = view.history.base, view.history.trained
    if known is None:
        return BaseRecord()
    # A tensor that has been unfrozen or changed since no longer tells one base from another.
    tensors = view.plan.base
    entries = known.record.fingerprint.items()
    kept = {n: text for n, text in entries if n not in tensors or tensors[n].live not in trained}
    # Nor does it matter any more how a weight began that is saved as it now is.
    is_outgrown = bool(known.rewritten) and all(
        n in tensors and tensors[n].live in trained for n in known.rewritten
    )
    return replace(
        known.record, fingerprint=kept, repeated_init=None if is_outgrown else known.record.repeated_init
    )


def caveats_of(view: ModelView, adapter: str, buffers: Iterable[str]) -> list[Finding]:
    """The caveats for the adapter's file. `buffers` are those of the base model that are saved with it."""
    known = view.history.base
    if known is None:
        return [*_other_layers(view, adapter, None), *scaling_warnings(view, adapter, mended=False)]
    rebuilt, version = rebuilt_for(view, adapter), (rebuild_key(view, adapter), view.plan.digest)
    if version not in known.config_caveats:
        known.config_caveats[version] = [
            *_other_layers(view, adapter, rebuilt),
            *_tensors_not_loaded(view, adapter, rebuilt),
        ]
    return [
        *_other_base(view, adapter, known, buffers),
        *known.config_caveats[version],
        *scaling_warnings(view, adapter, mended=False),
    ]


def _other_base(view: ModelView, adapter: str, known: KnownBase, buffers: Iterable[str]) -> Iterator[Finding]:
    yield from known.differences
    saved = (
        {*view.plan.adapters[adapter].sources.values(), *buffers}
        if known.carried or known.watch.changed
        else ()
    )
    if lost := [
        name for name in known.carried if name in view.plan.base and view.plan.base[name].live not in saved
    ]:
        message = (
            f"Loading the base model does not give {len(lost)} of its live tensors, and the adapter's file "
            "leaves them out, so it loads as another model. They are saved unless save_trained_base_weights "
            "or save_embedding_layers is False."
        )
        yield warning(Code.BASE_DIFFERS, message, tensors=lost[:256])
    changed = (name for name in sorted(known.watch.changed) if name in view.plan.base)
    if unsaved := [name for name in changed if view.plan.base[name].live not in saved]:
        yield warning(Code.BASE_DIFFERS, CHANGED_IN_TRAINING, tensors=unsaved[:256])
    if known.watch.has_drifted:
        yield warning(Code.ROUNDING, _DRIFTED)
    if known.rewritten_by not in (None, adapter):
        message = (
            f"The initialization of the adapter {known.rewritten_by!r} rewrote the base model, so "
            f"{adapter!r} alone on the original base is another model. Train them in separate runs."
        )
        yield warning(Code.BASE_DIFFERS, message, tensors=known.rewritten[:256])


def _other_layers(view: ModelView, adapter: str, rebuilt: RebuiltModel | None) -> Iterator[Finding]:
    """Whether the adapter's config, applied to a new base, fails to build the live adapter's layers."""
    advice = "Build the adapter once, on a new base model, and do not edit its config afterwards."
    if rebuilt and rebuilt.refusal:
        message = f"PEFT cannot build the adapter {adapter!r} from its config ({rebuilt.refusal}). {advice}"
        yield error(Code.CONFIG_DIFFERS, message)
    plan = view.plan.adapters[adapter]
    yield from (twice := list(check_wrapped_twice(plan.expected, None)))
    if twice or not (rebuilt and rebuilt.parameters and (live := live_parameters(view, adapter))):
        return
    built = rebuilt.parameters
    if plan.is_hooked:
        # The live names say nothing then.
        built = saved_shapes((rebuild(view, adapter, in_full=True) or rebuilt).model, adapter)
        others = {key for key, name in plan.sources.items() if name not in view.plan.adapter_of}
        live = {key: t.shape for key, t in plan.expected.items() if key in built or key not in others}
    dropped = [name for name in live if name not in built]
    unfilled = [
        name for name in built if name not in live and key_in_file(name, adapter) not in plan.expected
    ]
    # What PEFT computes for the file, such as AdaLoRA's slices, has other shapes than the live tensors.
    misshapen = [name for name in live if built.get(name, live[name]) != live[name] and not plan.is_computed]
    counts = {
        "has no place for {} live tensors": dropped,
        "builds {} tensors that the live adapter lacks": unfilled,
        "gives {} tensors other shapes": misshapen,
    }
    if causes := [text.format(len(names)) for text, names in counts.items() if names]:
        # Whoever loads a head of another size may build the base with one, as with `num_labels`.
        is_refused = any(".modules_to_save." not in name for name in misshapen)
        outcome = "PEFT cannot load it" if is_refused else "on the stored base it is another model"
        message = f"The config of the adapter {adapter!r} {' and '.join(causes)}, so {outcome}. {advice}"
        tensors = (dropped + unfilled + misshapen)[:256]
        yield (error if is_refused else warning)(Code.CONFIG_DIFFERS, message, tensors=tensors)


def _tensors_not_loaded(view: ModelView, adapter: str, rebuilt: RebuiltModel | None) -> Iterator[Finding]:
    """Of the base's tensors in the file. PEFT renames keys as it loads, and another adapter's wrappers may
    be in the live names.
    """
    plan, carried = view.plan.adapters[adapter], view.history.base.carried if view.history.base else ()
    saved = set(plan.sources.values())
    needed = {
        name: tensor.names
        for name, tensor in view.plan.base.items()
        if tensor.live in saved and not tensor.is_replaced
        if tensor.live in view.history.trained or name in carried
    }
    if not (needed and rebuilt and rebuilt.model):
        return
    rebuilt = rebuild(view, adapter, in_full=True) or rebuilt
    loaded = rebuilt.loaded_by({key: tensor.shape for key, tensor in plan.expected.items()}, adapter)
    if loaded is None:
        return
    copies = {key_in_file(name, adapter).removeprefix(PEFT_PREFIX) for name in rebuilt.parameters}
    known = rebuilt.origins.keys() - copies
    if lost := [name for name, names in needed.items() if name in known and loaded.isdisjoint(names)]:
        message = (
            f"The file of the adapter {adapter!r} has {len(lost)} tensors of the base that PEFT "
            f"{peft.__version__} would not load from it, so it loads as another model. List their modules "
            "in modules_to_save."
        )
        yield warning(Code.CONFIG_DIFFERS, message, tensors=lost[:256])


def adapter_warnings(view: ModelView, adapters: Iterable[str], buffers: list[str]) -> list[Finding]:
    """All warnings and caveats of a save. `buffers` are the base's that are saved, or are expected to be."""
    findings = [*_unknown_vocabulary(view), *_base_tensors_saved(view, buffers)]
    findings += _merged(view)
    for adapter in adapters:
        findings += [*scaling_warnings(view, adapter, mended=True), *caveats_of(view, adapter, buffers)]
    return list(dict.fromkeys(findings))


def tokenizer_warnings(view: ModelView, processing_class: Any) -> list[Finding]:
    """Warns if the tokenizer, or a processor's, has more tokens than the embedding has rows."""
    tokenizer, rows = getattr(processing_class, "tokenizer", processing_class), view.plan.embedding_rows
    if rows is None or not hasattr(tokenizer, "__len__") or len(tokenizer) <= rows:
        return []
    message = (
        f"The tokenizer has {len(tokenizer)} tokens and the embedding has {rows} rows, so the last tokens "
        "cannot be used. If you added them, call model.resize_token_embeddings(len(tokenizer))."
    )
    return [warning(Code.TOKENIZER_TOO_LARGE, message)]


def _unknown_vocabulary(view: ModelView) -> Iterator[Finding]:
    if names := view.plan.saved_in_doubt:
        yield warning(
            Code.VOCABULARY_UNKNOWN,
            "The base model's config is neither local nor cached, so it is unknown whether the vocabulary "
            f"was resized. The embeddings ({size_text(sum(map(view.plan.size_of, names)))}) are saved with "
            "the adapter. If it was not, pass save_embedding_layers=False.",
        )


def _base_tensors_saved(view: ModelView, buffers: Iterable[str]) -> Iterator[Finding]:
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
