"""What a merge starts from: an adapter that is sound, and the base on which it was trained."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from hf_safe_save.adapter.base_comparison import is_loaded_at_random, settings_in
from hf_safe_save.adapter.base_model import config_file
from hf_safe_save.adapter.warnings import CHANGED_IN_TRAINING
from hf_safe_save.checks import methods
from hf_safe_save.errors import SafeSaveError, fail, failure
from hf_safe_save.findings import Code, Finding, Severity, error, errors_in, note, warning
from hf_safe_save.formats.digests import BaseRecord
from hf_safe_save.formats.fingerprint import FLOATS, mismatches, stored_sample
from hf_safe_save.formats.tensors import LazyTensor
from hf_safe_save.formats.weights import open_tensors
from hf_safe_save.merging.base import Adapter, BaseWeights
from hf_safe_save.recovery.conversion import converted, read_initial
from hf_safe_save.recovery.repair import TRAINED_BESIDE
from hf_safe_save.storage import layout, names
from hf_safe_save.storage.hub import local_folder
from hf_safe_save.verification.adapter import examine
from hf_safe_save.verification.verify import PathLike, verify

# What is downloaded besides weights: configs, and the files of a tokenizer or a processor.
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.model.v*", "*.jinja", "*.spm", "*.tiktoken", "*.codes"]
# `verify` says these of what a merge does not need, or deals with itself.
_NO_CONCERN = (Code.NOT_RESUMABLE, Code.PORTABLE_DAMAGED, Code.NEEDS_CONVERSION, Code.UNPROVEN)
_NO_WEIGHTS = methods.PROMPT_METHODS | {"ADAPTION_PROMPT", "SHADOW", "XLORA"}


def open_adapter(location: PathLike, findings: list[Finding]) -> Adapter:
    """Raises unless the adapter is sound. `findings` gets what else there is to say of it."""
    folder = local_folder(location, [*_SMALL_FILES, "adapter_model.*", names.INITIAL_WEIGHTS])
    if not folder.is_dir():
        raise fail(Code.BAD_ARGUMENT, "This is a file. Name the adapter's folder.", file=folder)
    weights = layout.weights_in(folder)
    if not weights and (inside := [path for path in layout.subfolders(folder) if layout.weights_in(path)]):
        example = next((path for path in inside if path.name == names.FINAL_ADAPTER), inside[-1])
        message = f"The adapters are in its subfolders. Name one of them, such as {example}."
        raise fail(Code.NOT_AN_ADAPTER, message, file=folder)
    if not weights and (folder / names.MERGE_RECORD).exists():
        raise fail(Code.NOT_AN_ADAPTER, "This is a model that is merged already.", file=folder)
    # A checkpoint's seal counts. Any other folder may have a whole run below it, which does not.
    report = verify(folder if not weights or layout.is_checkpoint(folder) else weights)
    said = [finding for finding in report.findings if finding.code not in _NO_CONCERN]
    if errors_in(said):
        raise failure(*said)
    examined = examine(folder)
    assert weights and examined.subject and examined.digest
    record, fields = examined.record, dict(examined.config.fields)
    if examined.config.method in _NO_WEIGHTS or fields.get("layer_replication"):
        what = "layer_replication" if fields.get("layer_replication") else examined.config.method
        message = f"An adapter with {what} adds to the model what its weights cannot hold. Load it with PEFT."
        raise fail(Code.NOT_MERGEABLE, message, file=folder)
    stored = open_tensors(weights).tensors
    tensors = {key: LazyTensor.of(tensor) for key, tensor in stored.items()}
    if record and record.base.initial_adapter:
        tensors, fields = converted(tensors, fields, read_initial(folder, record.base.initial_adapter))
    elif is_loaded_at_random(fields):
        message = (
            f"init_lora_weights={fields['init_lora_weights']!r:.40} rewrote the base before training, in a "
            "way that cannot be repeated here. If you kept that base, name it with --base and set the field "
            "to true. With SafeAdapterSave, the save keeps what is needed."
        )
        raise fail(Code.NEEDS_CONVERSION, message, file=folder)
    findings += [finding for finding in said if finding.code is not Code.BASE_DIFFERS]
    for name in TRAINED_BESIDE:
        if (folder / name).exists():
            message = "This was trained beside the adapter, and the merged model does not have it."
            findings.append(warning(Code.TRAINED_NOT_SAVED, message, file=folder / name))
    return Adapter(folder, examined.subject, examined.digest, fields, tensors)


def find_base(adapter: Adapter, given: PathLike | None) -> Path:
    """The folder of the base that was given, or else of the one that the adapter names."""
    if given is not None:
        return _download(given)
    name, revision = (adapter.subject.config.text(key) for key in ("base_model_name_or_path", "revision"))
    advice = "Name the base with --base."
    if not name:
        raise fail(Code.CANNOT_CHECK, f"The adapter's config names no base. {advice}", file=adapter.folder)
    record = adapter.subject.record
    # The Hub's main branch may have moved on since training.
    for commit in filter(None, (record and record.base_revision, revision)):
        if (config := config_file(name, str(commit))) and layout.full_model_files(config.parent):
            return config.parent
    if revision not in (None, "main") and not os.path.isdir(name):
        command = shlex.join(["hf", "download", name, "--revision", str(revision)])
        message = f"The adapter names a revision of its base that is not on this machine. Run: {command}"
        raise fail(Code.CANNOT_CHECK, message, file=adapter.folder)
    try:
        return _download(name)
    except SafeSaveError as refusal:
        prefix = "The adapter names this as its base."
        raise failure(
            *(replace(f, message=f"{prefix} {f.message} {advice}") for f in refusal.findings)
        ) from None


def _download(location: PathLike) -> Path:
    folder = local_folder(location, [*_SMALL_FILES, "model.safetensors", "model*-of-*.safetensors"])
    return folder if layout.full_model_files(folder) else local_folder(location, ["pytorch_model*.bin"])


def compare_base(adapter: Adapter, base: BaseWeights) -> Iterator[Finding]:
    """`base` against what the adapter's save recorded of the one that it was trained on."""
    record, folder = adapter.subject.record, adapter.folder
    recorded = record.base if record else BaseRecord()
    samples = {
        name: stored_sample(stored)
        for name in recorded.fingerprint
        if (stored := base.stored_as_is(name)) and stored.dtype in FLOATS
    }
    changed = mismatches(recorded.fingerprint, samples)
    settings = dict(settings_in(base.model.config.to_dict()))
    edited = [key for key, value in recorded.settings.items() if settings.get(key, value) != value]
    is_same = bool(samples) and not changed and not edited
    caveats = [caveat for caveat in record.caveats if caveat.code is Code.BASE_DIFFERS] if record else []
    for caveat in caveats:
        # The fingerprint is of the base as it was changed, so it tells whether that base was saved and given.
        is_telling = (
            not samples.keys().isdisjoint(caveat.tensors) if caveat.tensors else bool(recorded.settings)
        )
        if is_same and is_telling and caveat.message != CHANGED_IN_TRAINING:
            continue
        advice = "To merge, name a saved copy of the changed base with --base."
        yield replace(caveat, severity=Severity.ERROR, message=f"{caveat.message} {advice}")
    if changed:
        message = (
            f"The adapter was trained on another base: {len(changed)} of {len(samples)} sampled tensors have "
            "other values. Name the base that training loaded, in that revision, with --base."
        )
        yield error(Code.BASE_MISMATCH, message, file=base.folder, tensors=changed)
    elif edited and not caveats:
        key = edited[0]
        message = f"The base's config has {key}={settings[key]}, and training had {recorded.settings[key]}."
        yield warning(Code.BASE_DIFFERS, message, file=base.folder)
    if not record:
        message = (
            "The adapter has no digests, so nothing proves that its values are those that were trained, or "
            "that this is its base. SafeAdapterSave writes digests with each save."
        )
        yield note(Code.UNPROVEN, message, file=folder)
    elif not samples:
        message = (
            "The adapter has no fingerprint of this base's tensors, so nothing proves that it is its base."
        )
        yield note(Code.UNPROVEN, message, file=folder)
    if recorded.dtype == "quantized":
        message = (
            "The adapter was trained on a quantized copy of the base, and has partly learnt to make up for "
            "that. The merged model computes something a little different, so evaluate it."
        )
        yield warning(Code.TRAINED_QUANTIZED, message, file=folder)
