"""What an adapter's file records about its base, and why the two may not give back the live model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from hf_safe_save.adapter.config_check import config_caveats, scaling_caveats
from hf_safe_save.disk import names
from hf_safe_save.disk.digests import BaseRecord
from hf_safe_save.findings import Code, Finding, warning
from hf_safe_save.live.view import View

CHANGED_IN_TRAINING = (
    "Frozen tensors of the base model changed during training, as when an adapter is merged into it. On the "
    "original base this adapter is another model. Save the merged model too."
)


def base_record(view: View, adapter: str) -> BaseRecord:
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


def caveats_of(view: View, adapter: str, buffers: Iterable[str]) -> list[Finding]:
    """`buffers` are those of the base model that are saved with the adapter."""
    return [
        *_of_the_base(view, adapter, buffers),
        *config_caveats(view, adapter),
        *scaling_caveats(view, adapter),
    ]


def _of_the_base(view: View, adapter: str, buffers: Iterable[str]) -> Iterator[Finding]:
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
