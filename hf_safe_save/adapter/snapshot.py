"""Steps 2 and 3 of a save, on every rank that takes part: gather, compare replicas, check values."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from hf_safe_save.adapter import live_base
from hf_safe_save.adapter.history import BaseChanges
from hf_safe_save.adapter.live_base import changed_buffers
from hf_safe_save.adapter.state import AdapterState, Value, make_image, may_be_infinite, value_from, value_of
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.adapter.warnings import adapter_warnings
from hf_safe_save.distributed import host_memory, replicas
from hf_safe_save.distributed.coordinator import Coordinator, is_distributed
from hf_safe_save.distributed.gather import Gather
from hf_safe_save.distributed.shards import LocalShard, unsharded
from hf_safe_save.errors import SafeSaveError, fail, failure
from hf_safe_save.findings import Code, Finding, Severity, warning
from hf_safe_save.formats.safetensors import stage_weights
from hf_safe_save.storage import names
from hf_safe_save.storage.atomic import Transaction


@dataclass
class Snapshot:
    """Only writers have `live` and `images`. These may be the model's own memory: use them at once."""

    view: ModelView
    adapters: list[str]
    ranks: int
    live: dict[str, Value] = field(default_factory=dict)
    images: dict[str, AdapterState] = field(default_factory=dict)
    buffers: list[str] = field(default_factory=list)
    # The rest is the same on every rank. For each parameter, the ranks whose replica is not the first's.
    drifted: dict[str, list[int]] = field(default_factory=dict)
    # Those of `drifted` that differ by no more than rounding.
    rounded: list[str] = field(default_factory=list)
    unsound: list[str] = field(default_factory=list)

    def assemble(self) -> None:
        self.images = {name: make_image(self.view, name, self.live, self.buffers) for name in self.adapters}

    def unsound_names(self) -> list[str]:
        found = [name for name, value in self.live.items() if not value.is_sound]
        return found or [key for i in self.images.values() for key, v in i.values.items() if not v.is_sound]

    def warnings(self) -> list[Finding]:
        findings = adapter_warnings(self.view, self.adapters, self.buffers)
        if self.drifted and self.drifted.keys() <= set(self.rounded):
            findings.append(replicas.rounding_warning(len(self.rounded)))
        elif self.drifted:
            message = "These tensors differ between ranks, and nothing synchronizes them. Rank 0's are saved."
            if cause := self.view.history.drift_cause:
                message += f" {cause}"
            elif any(self.view.held(name).trainable for name in self.drifted):
                message += (
                    " Each data-parallel group is training its own copy: transformers does not average the "
                    "gradients of a tensor-parallel adapter. Use tp_size or fsdp_size alone."
                )
            findings.append(warning(Code.REPLICAS_DIFFER, message, tensors=self.drifted))
        return findings


def take_snapshot(
    coordinator: Coordinator,
    view: ModelView,
    adapters: list[str],
    writes: bool,
    given: Mapping[str, torch.Tensor] | None = None,
) -> Snapshot:
    """`given` tensors, by live name, stand in for the live ones. A rank alone must hold the rest."""
    given = given or {}
    snapshot = Snapshot(view, adapters, coordinator.size)
    needs = [name for name in view.needs(adapters) if coordinator.size > 1 or name not in given]
    if coordinator.size == 1 and not writes:
        # Nobody compares with this rank. It looks at its copy all the same, so that all raise for NaN.
        snapshot.unsound = [name for name in needs if not _is_sound_here(coordinator, view, name)]
        return snapshot
    held: dict[str, LocalShard] = {}
    gathers: list[Gather] = []

    def allocate() -> list[Any]:
        held.update({name: _to_read(coordinator, view, name) for name in needs})
        gathers.append(Gather(held, coordinator.rank, writes))
        return [[[view.plan.digest, adapters], writes], live_base.base_changes_here(view)]

    def agree_on(answers: list[Any]) -> tuple[list[int], BaseChanges]:
        plans, reports = zip(*answers, strict=True)
        return _writers(coordinator, list(plans)), live_base.join_base_changes(view, list(reports))

    writers, changed = coordinator.decide(allocate, agree_on)
    live_base.remember_base_changes(view, changed)
    gathers[0].run(writers)
    # Buffers may rightly differ between ranks.
    parameters = {name: tensor for name, tensor in held.items() if view.plan.slots[name].is_parameter}

    def check() -> dict[str, Any]:
        for name, data in gathers[0].finish().items():
            tensor = held[name]
            snapshot.live[name] = value_of(data, tensor.dtype, tensor.shape, may_be_infinite(view, name))
        summary = replicas.summarize(coordinator, parameters, {n: v.digest for n, v in snapshot.live.items()})
        if writes:
            snapshot.buffers = changed_buffers(view)
            local = {name: view.held(name).local for name in snapshot.buffers}
            for name, other in {**local, **given}.items():
                snapshot.live[name] = value_from(other, may_be_infinite(view, name))
            snapshot.assemble()
        return {"replicas": summary, "unsound": snapshot.unsound_names()}

    are_alike, snapshot.unsound = coordinator.decide(check, _verdict)
    if not are_alike:
        snapshot.drifted, snapshot.rounded = replicas.compare(coordinator, parameters)
    return snapshot


def require_sound(coordinator: Coordinator, snapshot: Snapshot, aside: Path | None) -> None:
    """Raises on every rank for NaN, infinity or drifted replicas. A writer leaves its weights in `aside`."""
    view = snapshot.view
    apart = snapshot.drifted.keys() - snapshot.rounded
    drifted = [name for name in apart if view.is_synchronized(name)]
    # Ranks agree on `unsound` and `apart`, so either all leave here or none.
    if not snapshot.unsound and not apart:
        return

    def look() -> dict[str, Any]:
        suspects = {*snapshot.unsound, *apart} & view.plan.slots.keys() if coordinator.size > 1 else ()
        bad = [name for name in suspects if not _is_sound_here(coordinator, view, name)]
        is_refused = bool(snapshot.unsound or drifted)
        return {"bad": bad, "drifted": drifted, "kept": _keep(snapshot, aside) if is_refused else False}

    def judge(answers: list[dict[str, Any]]) -> None:
        # Ranks that each save alone give the same words, and so name no rank.
        is_alone = coordinator.size == 1 and is_distributed()
        is_kept = is_alone or any(answer["kept"] for answer in answers)
        kept = f" The refused weights are kept in {aside}." if is_kept and aside else ""
        findings = []
        if bad := sorted({*snapshot.unsound, *(name for answer in answers for name in answer["bad"])}):
            holders = tuple(rank for rank, answer in enumerate(answers) if answer["bad"])
            message = (
                f"{len(bad)} tensors hold NaN or infinity, so nothing was saved. Likely cause: training "
                f"diverged. Resume from the last checkpoint with a lower learning rate.{kept}"
            )
            findings.append(Finding(Code.NOT_FINITE, Severity.ERROR, message, None, tuple(bad), holders))
        if differing := sorted({name for answer in answers for name in answer["drifted"]} - set(bad)):
            others = tuple(sorted({rank for name in differing for rank in snapshot.drifted[name]}))
            message = (
                f"{len(differing)} tensors differ from their replicas on rank 0 or its peers, so nothing was "
                "saved. Likely cause: gradients are not synchronized, as when the forward pass goes round "
                f"DDP, or code changes weights on some ranks only.{kept}"
            )
            findings.append(
                Finding(Code.REPLICAS_DIFFER, Severity.ERROR, message, None, tuple(differing), others)
            )
        if findings:
            raise failure(*findings)

    coordinator.decide(look, judge)


def _writers(coordinator: Coordinator, answers: list[Any]) -> list[int]:
    if coordinator.size == 1:
        return [coordinator.rank] if answers[0][1] else []
    if odd := tuple(rank for rank, (summary, _) in enumerate(answers) if summary != answers[0][0]):
        message = (
            "The adapters or their tensors are not those of rank 0. Add adapters, resize embeddings and "
            "unfreeze parameters alike on every rank, and pass the same arguments to the save."
        )
        raise failure(Finding(Code.RANKS_DISAGREE, Severity.ERROR, message, ranks=odd))
    return [rank for rank, (_, writes) in enumerate(answers) if writes]


def _to_read(coordinator: Coordinator, view: ModelView, name: str) -> LocalShard:
    held = view.held(name)
    if held.local.is_meta:
        message = "A tensor of the adapter is on the meta device, and has no value to save."
        raise fail(Code.TENSORS_EMPTY, message, tensors=[name])
    if coordinator.size > 1:
        return held
    if held.gathered is not None:
        return unsharded(held.gathered, held.trainable, coordinator.rank)
    if len(held.peers) > 1:
        message = "The tensor is sharded over ranks that take no part in this save."
        raise fail(Code.RANKS_MISSING, message, tensors=[name])
    return held


def _verdict(answers: list[dict[str, Any]]) -> tuple[bool, list[str]]:
    unsound = sorted({name for answer in answers for name in answer["unsound"]})
    return replicas.are_alike(answer["replicas"] for answer in answers), unsound


def _is_sound_here(coordinator: Coordinator, view: ModelView, name: str) -> bool:
    local = _to_read(coordinator, view, name).local
    return host_memory.is_sound(
        host_memory.host_bytes(local), local.dtype, may_be_infinite=may_be_infinite(view, name)
    )


def _keep(snapshot: Snapshot, aside: Path | None) -> bool:
    if aside is None or not snapshot.images:
        return False
    # The refusal matters more than the copy, for which there may be no room.
    with contextlib.suppress(OSError, SafeSaveError), Transaction() as transaction:
        for adapter, image in snapshot.images.items():
            name = (
                names.REFUSED_WEIGHTS if len(snapshot.images) == 1 else f"{adapter}.{names.REFUSED_WEIGHTS}"
            )
            stage_weights(
                transaction, aside / name, image.record, {k: v.data.data for k, v in image.values.items()}
            )
        transaction.commit()
        return True
    return False
