"""Compares the adapters in a folder with the live ones, and saves again what is wrong."""

from __future__ import annotations

import functools
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hf_safe_save.adapter.history import History, history_of
from hf_safe_save.adapter.save import log_saved
from hf_safe_save.adapter.snapshot import Snapshot, require_sound, take_snapshot
from hf_safe_save.adapter.state import AdapterState
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.adapter.warnings import tokenizer_warnings
from hf_safe_save.adapter.write import describe_file, write_adapters
from hf_safe_save.checkpointing.context import RunContext, Target
from hf_safe_save.checks.adapter_config import reordered_fields
from hf_safe_save.checks.proof import compare
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code, errors_in, warning
from hf_safe_save.formats import bounded_json
from hf_safe_save.formats.digests import KEY, DigestRecord, arithmetic_fields
from hf_safe_save.formats.safetensors import read_header
from hf_safe_save.formats.tensors import TensorInfo, adapter_digest
from hf_safe_save.log import logger
from hf_safe_save.storage import names
from hf_safe_save.storage.atomic import digest_of
from hf_safe_save.storage.layout import weights_in
from hf_safe_save.verification.adapter import verify_adapter


class Proof(NamedTuple):
    """What an adapter's folder holds, or should."""

    adapter: str
    record: DigestRecord
    # The digest of the file's tensors. Not the record's when a sound replacement was kept.
    digest: str

    @classmethod
    def of(cls, image: AdapterState) -> Proof:
        return cls(image.adapter, image.record, image.digest)


# By each adapter's own folder. Empty on ranks that do not write.
Proofs = dict[Path, Proof]


class _Verdict(NamedTuple):
    # Why the adapter must be saved again; empty if it need not be.
    damage: str = ""
    digest: str = ""
    is_replaced: bool = False


def sound_snapshot(
    run: RunContext, coordinator: Coordinator, target: Target, view: ModelView | None = None
) -> Snapshot:
    """Every rank of the meeting calls this."""
    view = view or coordinator.agree(lambda: run.view(target))
    snapshot = take_snapshot(coordinator, view, list(view.plan.adapters), run.writes)
    require_sound(coordinator, snapshot, run.failed_folder)
    if coordinator.rank == 0:
        for finding in snapshot.warnings() + tokenizer_warnings(view, run.processing_class):
            view.history.warn_once(finding)
    return snapshot


def was_unloaded(error: SafeSaveError) -> bool:
    """Whether a snapshot failed only because the adapter was merged and unloaded."""
    return {finding.code for finding in error.findings} == {Code.NO_TENSORS}


def write_all(run: RunContext, snapshot: Snapshot, folder: Path, started: float) -> Proofs:
    """On a writer."""
    images = {relative: snapshot.images[name] for name, relative in snapshot.view.folders().items()}
    write_adapters(snapshot.view, folder, images, pickled=run.pickles)
    log_saved(folder, images.values(), snapshot.ranks, started)
    return {folder / relative: Proof.of(image) for relative, image in images.items()}


class Confirmation:
    """The adapters in `folder` against `known`, what the save has just written there. Every rank has one."""

    def __init__(
        self, run: RunContext, target: Target, folder: Path, known: Proofs, *, keep_sound: bool
    ) -> None:
        self._run, self._target, self._folder = run, target, folder
        self._known, self._keep_sound = known, keep_sound
        self._started = time.perf_counter()
        history = history_of(target.root)
        self._verdicts = {path: _judge(path, p.record, history, keep_sound) for path, p in known.items()}
        is_damaged = any(verdict.damage for verdict in self._verdicts.values())
        self.needs_live_model = run.writes and (not known or is_damaged)

    def accept(self) -> Proofs:
        """If no rank needs the live model."""
        return {path: _kept(self._run, path, p, self._verdicts[path]) for path, p in self._known.items()}

    def against_live_model(self, coordinator: Coordinator) -> Proofs:
        """Every rank calls this, if any needs the live model."""
        run = self._run
        snapshot = sound_snapshot(run, coordinator, self._target)
        arguments = self._folder, self._started, self._keep_sound, self._verdicts
        return coordinator.agree(lambda: mend(run, snapshot, *arguments) if run.writes else {})


def mend(
    run: RunContext,
    snapshot: Snapshot,
    folder: Path,
    started: float,
    keep_sound: bool,
    verdicts: Mapping[Path, _Verdict] | None = None,
) -> Proofs:
    """On a writer. Writes the adapters that are damaged or absent, or that lack digests."""
    proofs, images, complaints = {}, {}, []
    for name, relative in snapshot.view.folders().items():
        path, image = folder / relative, snapshot.images[name]
        verdict = (verdicts or {}).get(path) or _judge(path, image.record, snapshot.view.history, keep_sound)
        if verdict.damage or (not verdict.is_replaced and _lacks_digests(path)):
            images[relative], proofs[path] = image, Proof.of(image)
            complaints += [f"{path}: {verdict.damage}"] if verdict.damage else []
        else:
            proofs[path] = _kept(run, path, Proof.of(image), verdict)
    if images:
        write_adapters(snapshot.view, folder, images, pickled=run.pickles)
        if complaints:
            message = f"Saved the adapter again from the live model. What was there: {' '.join(complaints)}"
            logger.warning("%s", warning(Code.ADAPTER_RESAVED, message))
        log_saved(folder, images.values(), snapshot.ranks, started)
    return proofs


def adapter_home(folder: Path) -> Path:
    """Where an adapter goes that the Trainer itself would not have put into `folder`."""
    has_full_model = (folder / names.MODEL_CONFIG).exists() and any(
        any(folder.glob(pattern)) for pattern in ("model*.safetensors", "pytorch_model[-.]*bin")
    )
    return folder / names.BESIDE_FULL_MODEL if has_full_model and not weights_in(folder) else folder


def _kept(run: RunContext, path: Path, proof: Proof, verdict: _Verdict) -> Proof:
    if verdict.is_replaced:
        message = (
            "Other code replaced the adapter with a sound one that is not the live model's, such as a cast, "
            "averaged weights or one with more tensors. It is kept."
        )
        run.warn_once(warning(Code.ADAPTER_REPLACED, message, file=path))
    return proof._replace(digest=verdict.digest)


def _judge(folder: Path, live: DigestRecord, history: History, keep_sound: bool) -> _Verdict:
    weights = weights_in(folder)
    if weights is None:
        return _Verdict("There was no weights file.")
    try:
        found = describe_file(weights)
    except Exception as error:  # A damaged pickle can raise anything.
        findings = getattr(error, "findings", ())
        return _Verdict(findings[0].message if findings else f"The weights file was unreadable ({error}).")
    differences = compare(live.tensors, found)
    config = _read_config(folder)
    if config is None:
        return _Verdict(f"{names.CONFIG} was missing or not JSON.")
    changed = sorted(key for key, value in live.config.items() if config.get(key) != value)
    changed += reordered_fields(live.config, config, [tensor.name for tensor in live.tensors])
    if not differences and not changed:
        return _Verdict(digest=adapter_digest(found))

    damage = [
        f"{finding.message[:-1]} (as {finding.tensors[0]})." if finding.tensors else finding.message
        for finding in differences
    ]
    damage += [f"The config had another {', '.join(changed)}."] if changed else []
    # A config that changes what the same weights compute is no sound replacement.
    kinds = {finding.code for finding in differences}
    is_variant = kinds <= {Code.DTYPE_MISMATCH, Code.VALUES_DIFFER} and not changed
    if keep_sound and is_variant and not _was_zeroed(live, found):
        damage = [finding.message for finding in errors_in(verify_adapter(folder).findings)]
    elif (
        keep_sound and Code.TENSORS_MISSING not in kinds and adapter_digest(found) in history.saved_on_request
    ):
        # The script asked for more, such as embeddings, or for a converted adapter with its own config.
        is_meant = kinds & {Code.TENSORS_UNEXPECTED, Code.SHAPE_MISMATCH}
        damage = [] if is_meant and not verify_adapter(folder).findings else damage
    return _Verdict(" ".join(damage), adapter_digest(found), is_replaced=not damage)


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
