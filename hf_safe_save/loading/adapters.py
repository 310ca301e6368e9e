"""Opens a saved adapter for loading or merging, and holds it against a base."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from hf_safe_save.adapter.rewriting import is_loaded_at_random
from hf_safe_save.adapter.warnings import CHANGED_IN_TRAINING
from hf_safe_save.base.finding import (
    SMALL_FILES,
    BaseName,
    base_of,
    fetch_named,
    local_folder,
    result_in,
    snapshot_of,
)
from hf_safe_save.base.stored import StoredBase
from hf_safe_save.checks.subject import Subject
from hf_safe_save.errors import fail, failure
from hf_safe_save.findings import Code, Finding, Severity, errors_in
from hf_safe_save.formats.model_record import ModelRecord
from hf_safe_save.formats.tensors import LazyTensor
from hf_safe_save.formats.weights import open_tensors
from hf_safe_save.recovery.conversion import converted, read_initial
from hf_safe_save.storage import layout, names
from hf_safe_save.verification.adapter import examine
from hf_safe_save.verification.merged import check_merged
from hf_safe_save.verification.verify import PathLike, verify

# What is downloaded of a repository, at its top and in the folders of named adapters.
_FILES = [*SMALL_FILES, "*adapter_model.*", f"*{names.INITIAL_WEIGHTS}"]
_CHECKPOINTS = ["checkpoint-*", "last-checkpoint/*"]
# `verify` says these of what loading does not need, or deals with itself.
_NO_CONCERN = (
    Code.NOT_RESUMABLE,
    Code.PORTABLE_DAMAGED,
    Code.NEEDS_CONVERSION,
    Code.UNPROVEN,
    Code.BASE_UNKNOWN,
)
# With one of these, the folder gives another model than was trained.
ANOTHER_MODEL = (Code.BASE_DIFFERS, Code.CONFIG_DIFFERS, Code.SCALING_DIFFERS, Code.CONFIG_EDITED)


class Adapter(NamedTuple):
    """A verified adapter. `fields` and `tensors` are its config and weights, for the base as it is stored."""

    folder: Path
    subject: Subject
    digest: str
    fields: dict[str, Any]
    tensors: dict[str, LazyTensor]


def download(location: PathLike, subfolder: str = "", **hub_options: Any) -> Path:
    """The folder at a path, or a copy of what an adapter's repository on the Hub has of it."""
    skipped = [] if subfolder else _CHECKPOINTS
    patterns = [f"{subfolder}/*"] if subfolder else _FILES
    folder = local_folder(location, patterns, ignore_patterns=skipped, **hub_options) / subfolder
    if not folder.is_dir():
        what = "This is a file. Name the adapter's folder." if folder.exists() else "There is no such folder."
        raise fail(Code.BAD_ARGUMENT, what, file=folder)
    return folder


def open_all(
    folder: Path, findings: list[Finding], *, only_active: bool = False
) -> tuple[dict[str, Adapter], list[str]]:
    """The adapters that were saved together, by name, and the names of those that were active."""
    folder = result_in(folder)
    inside = [
        path
        for path in layout.subfolders(folder)
        if layout.holds_adapter(path) and not layout.is_checkpoint(path)
    ]
    records = (_record_in(path) for path in ([folder] if layout.holds_adapter(folder) else inside))
    record = next(filter(None, records), None)
    if record is None:
        is_only_one = (
            len(inside) == 1 and not layout.holds_adapter(folder) and not layout.is_checkpoint(folder)
        )
        return {"default": open_adapter(inside[0] if is_only_one else folder, findings)}, ["default"]
    homes = {name: folder / name for name in record.saved}
    if layout.holds_adapter(folder):
        # A named adapter's own subfolder stands for that adapter alone.
        is_alone = record.adapter != "default" and folder.resolve().name == record.adapter
        homes = ({} if is_alone else homes) | {record.adapter: folder}
    elif (beside := folder / names.BESIDE_FULL_MODEL) in inside and beside not in homes.values():
        return open_all(beside, findings, only_active=only_active)
    active = [name for name in record.active if name in homes] or list(homes)[:1]
    if lost := [name for name in active if not layout.holds_adapter(homes[name])]:
        message = f"The adapter {lost[0]!r} was active in training, and its subfolder is gone."
        raise fail(Code.WEIGHTS_MISSING, message, file=folder)
    # One that was not active, such as a reference for DPO, may have been deleted since.
    others = [] if only_active else [name for name in homes if layout.holds_adapter(homes[name])]
    return {name: open_adapter(homes[name], findings) for name in dict.fromkeys(active + others)}, active


def _record_in(folder: Path) -> ModelRecord | None:
    record = examine(folder).record
    return record.model if record else None


def open_adapter(folder: Path, findings: list[Finding]) -> Adapter:
    """Raises unless the adapter in `folder` is sound. `findings` gets what else there is to say of it."""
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
    tensors = {key: LazyTensor.of(tensor) for key, tensor in open_tensors(weights).tensors.items()}
    if record and record.base.initial_adapter:
        tensors, fields = converted(tensors, fields, read_initial(folder, record.base.initial_adapter))
    elif is_loaded_at_random(fields):
        message = (
            f"init_lora_weights={fields['init_lora_weights']!r:.40} rewrote the base before training, in a "
            "way that cannot be repeated here. If you kept that base, name it as the base and set the field "
            "to true. With SafeAdapterSave, the save keeps what is needed."
        )
        raise fail(Code.NEEDS_CONVERSION, message, file=folder)
    # `compare_base` and `experts` see to these.
    findings += [finding for finding in said if finding.code not in (Code.BASE_DIFFERS, Code.OLD_LAYOUT)]
    return Adapter(folder, examined.subject, examined.digest, fields, tensors)


def find_base(
    adapter: Adapter,
    given: PathLike | None,
    option: str,
    *,
    source: PathLike,
    revision: str | None = None,
    **options: Any,
) -> Path:
    """The folder of the base that was `given` with `option`, or else of the one that the adapter names.

    `source` is the path or Hub id from which the adapter came. `revision` takes the place of the one that it
    pins, and `options` go to `BaseName.fetch`.
    """
    record = adapter.subject.record
    own = record.base.own_folder if record and given is None else None
    if own and not os.path.lexists(os.path.expanduser(source)):
        # A push takes the run's own base along.
        hub_options = {key: value for key, value in options.items() if key != "code"}
        snapshot = snapshot_of(adapter.folder)
        local_folder(source, [f"{own}/*"], revision=snapshot and snapshot[1], **hub_options)
    base = base_of(adapter.subject.config.fields, record, adapter.folder, given)
    base = BaseName(base.name, revision) if base and revision else base
    if given is not None:
        return (base or BaseName(given)).fetch(**options)
    folder = fetch_named(base, adapter.folder, option, **options)
    if folder.name == own and (damage := errors_in(check_merged(folder))):
        raise failure(*damage)
    return folder


def compare_base(adapter: Adapter, base: StoredBase, option: str) -> Iterator[Finding]:
    """`base` against what the adapter's save recorded. `option` is how the user can name another."""
    record, found = adapter.subject.record, list(base.compare(adapter.subject))
    compared = base.samples_for(adapter.subject)
    caveats = [caveat for caveat in record.caveats if caveat.code is Code.BASE_DIFFERS] if record else []
    for caveat in caveats:
        # The fingerprint is of the base as it was changed, so it tells whether that base was saved and given.
        is_telling = not compared.keys().isdisjoint(caveat.tensors) if caveat.tensors else bool(compared)
        if found or not is_telling or caveat.message == CHANGED_IN_TRAINING:
            advice = f"Name a saved copy of the changed base with {option}."
            yield replace(caveat, severity=Severity.ERROR, message=f"{caveat.message} {advice}")
    yield from (finding for finding in found if finding.code is Code.BASE_MISMATCH or not caveats)
