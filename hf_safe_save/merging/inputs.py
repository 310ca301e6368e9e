"""What a merge starts from: an adapter that is sound, and the base on which it was trained."""

from __future__ import annotations

from collections.abc import Iterator

from hf_safe_save.checks import methods
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code, Finding, note, warning
from hf_safe_save.loading.adapters import Adapter, compare_base, download, open_adapter
from hf_safe_save.merging.base import BaseWeights
from hf_safe_save.recovery.repair import TRAINED_BESIDE
from hf_safe_save.verification.verify import PathLike

_NO_WEIGHTS = methods.PROMPT_METHODS | {"ADAPTION_PROMPT", "SHADOW", "XLORA"}


def open_for_merging(location: PathLike, findings: list[Finding]) -> Adapter:
    """Raises unless the adapter is sound and can be merged. `findings` gets what else there is to say."""
    adapter = open_adapter(download(location), findings)
    method, folder = adapter.subject.config.method, adapter.folder
    if method in _NO_WEIGHTS or adapter.fields.get("layer_replication"):
        what = "layer_replication" if adapter.fields.get("layer_replication") else method
        message = f"An adapter with {what} adds to the model what its weights cannot hold. Load it with PEFT."
        raise fail(Code.NOT_MERGEABLE, message, file=folder)
    for name in TRAINED_BESIDE:
        if (folder / name).exists():
            message = "This was trained beside the adapter, and the merged model does not have it."
            findings.append(warning(Code.TRAINED_NOT_SAVED, message, file=folder / name))
    return adapter


def compare_for_merging(adapter: Adapter, base: BaseWeights) -> Iterator[Finding]:
    """`base` against what the adapter's save recorded of the one that it was trained on."""
    record, folder = adapter.subject.record, adapter.folder
    yield from (f for f in compare_base(adapter, base.stored, "--base") if f.code is not Code.BASE_UNKNOWN)
    if not record:
        message = (
            "The adapter has no digests, so nothing proves that its values are those that were trained, or "
            "that this is its base. SafeAdapterSave writes digests with each save."
        )
        yield note(Code.UNPROVEN, message, file=folder)
    elif not base.stored.samples_for(adapter.subject):
        message = (
            "The adapter has no fingerprint of this base's tensors, so nothing proves that it is its base."
        )
        yield note(Code.UNPROVEN, message, file=folder)
    if record and record.base.dtype == "quantized":
        message = (
            "The adapter was trained on a quantized copy of the base, and has partly learnt to make up for "
            "that. The merged model computes something a little different, so evaluate it."
        )
        yield warning(Code.TRAINED_QUANTIZED, message, file=folder)
