"""A run's adapters in one folder, such as a checkpoint: written, and proven to be the live model's.

1. `snapshot_of`, on all ranks, gathers and checks them.
2. `write`, on a writer, writes them and reads them back. It gives a `Proof` of each.
3. `confirm`, on a writer, holds the files against their proofs, once other code has had its turn.
4. `mend`, on a writer, holds files that have no proof against a snapshot, and saves again what is wrong.

`confirm_or_mend` is steps 3 and 4 on all ranks, which gather again only if they must.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from hf_safe_save.adapter.history import history_of
from hf_safe_save.adapter.save import write_snapshot
from hf_safe_save.adapter.snapshot import Snapshot, take_sound_snapshot, warnings_of
from hf_safe_save.adapter.state import describe_file
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.adapter.warnings import tokenizer_warnings
from hf_safe_save.checkpointing.context import RunContext, Target
from hf_safe_save.checkpointing.divergence import raise_with_advice
from hf_safe_save.checks.adapter_config import reordered_fields
from hf_safe_save.checks.proof import compare
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.distributed.staging import Staging
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code, errors_in, warning
from hf_safe_save.formats import bounded_json
from hf_safe_save.formats.digests import KEY, DigestRecord, arithmetic_fields
from hf_safe_save.formats.safetensors import read_header
from hf_safe_save.formats.tensors import TensorInfo, adapter_digest
from hf_safe_save.log import logger
from hf_safe_save.storage import names
from hf_safe_save.storage.atomic import digest_of
from hf_safe_save.storage.layout import full_model_files, weights_in
from hf_safe_save.verification.adapter import verify_adapter


class Proof(NamedTuple):
    """What one adapter's folder is known to hold."""

    adapter: str
    # Of the live adapter at the save.
    record: DigestRecord
    # The digest of the file's tensors. Not the record's when a sound replacement was kept.
    digest: str
    has_exploded: bool


# By each adapter's own folder. Empty on ranks that do not write.
Proofs = dict[Path, Proof]


def snapshot_of(
    run: RunContext,
    coordinator: Coordinator,
    target: Target,
    view: ModelView | None = None,
    staging: Staging | None = None,
) -> Snapshot:
    """All of a model's adapters. All ranks call this, and all raise unless the values are sound."""
    view = view or coordinator.agree(lambda: run.view(target))
    try:
        snapshot = take_sound_snapshot(
            coordinator, view, list(view.plan.adapters), run.writes, run.failed_folder, staging=staging
        )
    except SafeSaveError as error:
        if not coordinator.broken and any(finding.code is Code.NOT_FINITE for finding in error.findings):
            coordinator.from_leader(functools.partial(raise_with_advice, run, error))
        raise
    if coordinator.rank == 0:
        for finding in warnings_of(view, snapshot) + tokenizer_warnings(view, run.processing_class):
            view.history.warn_once(finding)
    return snapshot


def write(
    run: RunContext, target: Target, snapshot: Snapshot, folder: Path, staging: Staging | None = None
) -> Proofs:
    """Writes the adapters, whatever is in `folder`, or leaves that with `staging`. A writer calls this."""
    write_snapshot(target.root, snapshot, folder, pickled=run.pickles, staging=staging)
    return _proofs_for(snapshot, folder)


def confirm(run: RunContext, target: Target, proofs: Proofs, *, keep_sound: bool) -> Proofs:
    """Those of `proofs` that still hold. A writer calls this, and needs no other rank.

    With `keep_sound`, so do those whose files other code has replaced by a sound variant, such as a cast.
    """
    verdicts = {
        path: _compare_with_live(run, target, path, proof.record, keep_sound)
        for path, proof in proofs.items()
    }
    return {path: proofs[path]._replace(digest=v.digest) for path, v in verdicts.items() if not v.damage}


def mend(
    run: RunContext,
    target: Target,
    snapshot: Snapshot,
    folder: Path,
    *,
    keep_sound: bool,
    confirmed: Proofs | None = None,
) -> Proofs:
    """Writes the adapters that are damaged or absent, or that lack digests. A writer calls this."""
    proofs, confirmed = _proofs_for(snapshot, folder), confirmed or {}
    again, complaints = {}, []
    for path, proof in proofs.items():
        if path in confirmed:
            proofs[path] = confirmed[path]
            continue
        verdict = _compare_with_live(run, target, path, proof.record, keep_sound)
        # A model's own `save_pretrained` may have described the file, as by its hash.
        is_theirs = verdict.is_replacement or run.saves_own_way(target)
        if verdict.damage or (not is_theirs and _lacks_digests(path)):
            again[proof.adapter] = snapshot.states[proof.adapter]
            complaints += [f"{path}: {verdict.damage}"] if verdict.damage else []
        else:
            proofs[path] = proof._replace(digest=verdict.digest)
    if again:
        write(run, target, replace(snapshot, states=again), folder)
    if complaints:
        message = f"Saved the adapter again from the live model. What was there: {' '.join(complaints)}"
        logger.warning("%s", warning(Code.ADAPTER_RESAVED, message))
    return proofs


def confirm_or_mend(
    run: RunContext,
    coordinator: Coordinator,
    target: Target,
    folder: Path,
    proofs: Proofs,
    *,
    keep_sound: bool,
) -> Proofs:
    """All ranks call this. `proofs` are of what this rank has written below `folder`, if it knows."""
    confirmed: Proofs = {}

    def is_in_doubt() -> bool:
        confirmed.update(confirm(run, target, proofs, keep_sound=keep_sound))
        return run.writes and (not proofs or len(confirmed) < len(proofs))

    if not coordinator.decide(is_in_doubt, any):
        return confirmed
    snapshot = snapshot_of(run, coordinator, target)

    def mend_here() -> Proofs:
        home = adapter_home(folder) / target.folder
        return mend(run, target, snapshot, home, keep_sound=keep_sound, confirmed=confirmed)

    return coordinator.agree(mend_here if run.writes else dict)


def adapter_home(folder: Path) -> Path:
    """Where adapters go in `folder`: at its top, unless a full model was saved there in their place."""
    has_full_model = (folder / names.MODEL_CONFIG).exists() and full_model_files(folder)
    return folder / names.BESIDE_FULL_MODEL if has_full_model and not weights_in(folder) else folder


def was_unloaded(error: SafeSaveError) -> bool:
    """Whether `snapshot_of` failed only because the adapter was merged and unloaded."""
    return {finding.code for finding in error.findings} == {Code.NO_TENSORS}


def _proofs_for(snapshot: Snapshot, folder: Path) -> Proofs:
    states = snapshot.states.items()
    return {
        folder / snapshot.folders[name]: Proof(name, state.record, state.digest, bool(state.exploded))
        for name, state in states
    }


class _Verdict(NamedTuple):
    # Why the adapter must be saved again; empty if it need not be.
    damage: str = ""
    digest: str = ""
    # True if it is sound, and not the live model's.
    is_replacement: bool = False


def _compare_with_live(
    run: RunContext, target: Target, folder: Path, live: DigestRecord, keep_sound: bool
) -> _Verdict:
    """Reads one adapter's folder and holds it against the live adapter. Warns of a replacement that stays."""
    weights = weights_in(folder)
    if weights is None:
        return _Verdict("There was no weights file.")
    try:
        found = describe_file(weights)
    except Exception as error:  # A damaged pickle can raise anything.
        findings = getattr(error, "findings", ())
        return _Verdict(findings[0].message if findings else f"The weights file was unreadable ({error}).")
    config = _read_config(folder)
    if config is None:
        return _Verdict(f"{names.CONFIG} was missing or not JSON.")
    differences, digest = compare(live.tensors, found), adapter_digest(found)
    changed = sorted(key for key, value in live.config.items() if config.get(key) != value)
    changed += reordered_fields(live.config, config, [tensor.name for tensor in live.tensors])
    if not differences and not changed:
        return _Verdict(digest=digest)

    damage = [f"{f.message[:-1]} (as {f.tensors[0]})." if f.tensors else f.message for f in differences]
    damage += [f"The config had another {', '.join(changed)}."] if changed else []
    kinds = {finding.code for finding in differences}
    # A config that changes what the same weights compute is no sound replacement.
    is_variant = kinds <= {Code.DTYPE_MISMATCH, Code.VALUES_DIFFER} and not changed
    if keep_sound and is_variant and not _was_zeroed(live, found):
        damage = [finding.message for finding in errors_in(verify_adapter(folder).findings)]
    elif keep_sound and _was_asked_for(target, digest, kinds) and not verify_adapter(folder).findings:
        damage = []
    if damage:
        return _Verdict(" ".join(damage))
    message = (
        "Other code replaced the adapter with a sound one that is not the live model's, such as a cast, "
        "averaged weights or one with more tensors. It is kept."
    )
    run.warn_once(warning(Code.ADAPTER_REPLACED, message, file=folder))
    return _Verdict(digest=digest, is_replacement=True)


def _was_asked_for(target: Target, digest: str, kinds: Collection[Code]) -> bool:
    """Whether the script had `save_pretrained` write more, such as embeddings, or a converted adapter."""
    has_more = Code.TENSORS_UNEXPECTED in kinds or Code.SHAPE_MISMATCH in kinds
    return (
        has_more and Code.TENSORS_MISSING not in kinds and digest in history_of(target.root).saved_on_request
    )


def _read_config(folder: Path) -> dict[str, Any] | None:
    try:
        return arithmetic_fields(json.loads(bounded_json.read_bytes(folder / names.CONFIG).decode()))
    except (OSError, ValueError, AttributeError, RuntimeError):
        return None


def _was_zeroed(live: DigestRecord, found: list[TensorInfo]) -> bool:
    zeros = functools.cache(lambda size: digest_of(bytes(size)))
    were_zero = {tensor.name for tensor in live.tensors if tensor.digest == zeros(tensor.size)}
    return any(tensor.digest == zeros(tensor.size) and tensor.name not in were_zero for tensor in found)


def _lacks_digests(folder: Path) -> bool:
    path = folder / names.WEIGHTS
    if not path.exists():
        return False
    with open(path, "rb") as file:
        return KEY not in read_header(file, path).metadata
