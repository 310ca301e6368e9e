"""What a merge starts from: adapters that are sound, what was trained beside them, and their base."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hf_safe_save.base.stored import StoredBase
from hf_safe_save.checks import methods
from hf_safe_save.errors import SafeSaveError, fail, failure
from hf_safe_save.findings import Code, Finding, Severity, errors_in, note
from hf_safe_save.formats.outputs import Outputs
from hf_safe_save.formats.tensors import LazyTensor, StoredTensor
from hf_safe_save.formats.weights import holds_only_a_head, open_tensors
from hf_safe_save.loading.adapters import ANOTHER_MODEL, Adapter, compare_base, download, open_all
from hf_safe_save.merging.companions import TRAINED_BASE_FILES
from hf_safe_save.merging.downloads import complete_download
from hf_safe_save.recovery.repair import TRAINED_BESIDE
from hf_safe_save.storage import layout, names
from hf_safe_save.verification.adapter import examine_plain_file
from hf_safe_save.verification.outputs import outputs_for
from hf_safe_save.verification.verify import PathLike

_NO_WEIGHTS = methods.PROMPT_METHODS | {"ADAPTION_PROMPT", "SHADOW", "XLORA"}


class Inputs(NamedTuple):
    # Those that were active, by name, in the order in which they were applied.
    adapters: dict[str, Adapter]
    # The folders with what was saved along with them, the nearest first.
    folders: list[Path]
    # TRL's, which it reads from a full model's own files.
    value_head: dict[str, StoredTensor]

    @property
    def first(self) -> Adapter:
        """All were saved from one model, so any of them describes it."""
        return next(iter(self.adapters.values()))


def open_inputs(location: PathLike, findings: list[Finding]) -> Inputs:
    """Raises unless the adapters are sound and can be merged. `findings` gets what else there is to say."""
    said: list[Finding] = []
    given = download(location)
    adapters, _ = open_all(given, said, only_active=True)
    for name, adapter in adapters.items():
        method = adapter.subject.config.method
        if method in _NO_WEIGHTS or adapter.fields.get("layer_replication"):
            what = "layer_replication" if adapter.fields.get("layer_replication") else method
            message = (
                f"The adapter {name!r} has {what}, which adds to the model what its weights cannot hold. "
                "Load it with PEFT."
            )
            raise fail(Code.NOT_MERGEABLE, message, file=adapter.folder)
    findings += map(_refusing, said)
    name, first = next(iter(adapters.items()))
    for folder in (folders := _folders_of(first, given)):
        complete_download(folder, findings)
    beside = [folder / file for folder in folders for file in TRAINED_BESIDE if (folder / file).exists()]
    heads = [path for folder in folders for path in layout.full_model_files(folder) if _is_a_head(path)][:1]
    if damage := errors_in(finding for path in (*beside, *heads) for finding in examine_plain_file(path)):
        raise failure(*damage)
    trained = {
        f"base_model.model.{methods.in_base(key)}": LazyTensor.of(tensor)
        for path in beside
        if path.name in TRAINED_BASE_FILES
        for key, tensor in open_tensors(path).tensors.items()
    }
    adapters[name] = first._replace(tensors=trained | first.tensors)
    return Inputs(adapters, folders, open_tensors(heads[0]).tensors if heads else {})


def recorded_outputs(inputs: Inputs, findings: list[Finding]) -> Outputs | None:
    """What the model with these adapters computed when training ended, if that was recorded."""
    try:
        return outputs_for(inputs.first.folder, [adapter.digest for adapter in inputs.adapters.values()])
    except SafeSaveError as damage:
        findings += [replace(finding, severity=Severity.WARNING) for finding in damage.findings]
        return None


def compare_for_merging(adapter: Adapter, base: StoredBase) -> Iterator[Finding]:
    """`base` against what the adapter's save recorded of the one that it was trained on."""
    yield from (
        _refusing(f) for f in compare_base(adapter, base, "--base") if f.code is not Code.BASE_UNKNOWN
    )
    if not adapter.subject.record:
        message = (
            "The adapter has no digests, so nothing proves that its values are those that were trained, or "
            "that this is its base. SafeAdapterSave writes digests with each save."
        )
        yield note(Code.UNPROVEN, message, file=adapter.folder)
    elif not base.samples_for(adapter.subject):
        message = (
            "The adapter has no fingerprint of this base's tensors, so nothing proves that it is its base."
        )
        yield note(Code.UNPROVEN, message, file=adapter.folder)


def _refusing(finding: Finding) -> Finding:
    """An error if the result would be another model, unless the user edited the config to get one."""
    is_refused = finding.code in ANOTHER_MODEL and finding.code is not Code.CONFIG_EDITED
    return replace(finding, severity=Severity.ERROR) if is_refused else finding


def _folders_of(adapter: Adapter, given: Path) -> list[Path]:
    """A named adapter, or a second copy, lies one level below what was saved with it."""
    folder, above = adapter.folder, layout.folder_above(adapter.folder)
    is_a_save = above == given or layout.is_checkpoint(above) or above.name == names.FINAL_ADAPTER
    # The folder above may be any, such as the user's home, unless it has the tokenizer that this one lacks.
    has_tokenizer = [(place / "tokenizer_config.json").exists() for place in (folder, above)]
    is_a_save |= has_tokenizer == [False, True] and not layout.full_model_files(above)
    stands_alone = layout.is_checkpoint(folder) or folder.name == names.FINAL_ADAPTER
    return [folder, above] if is_a_save and not stands_alone else [folder]


def _is_a_head(path: Path) -> bool:
    return path.suffix != ".json" and holds_only_a_head(path)
