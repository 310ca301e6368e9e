"""The first half of every save, on all ranks that take part: gather the adapters, and check them.

`take_sound_snapshot` does both. What it gives needs no model and no other rank to be written.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hf_safe_save.adapter import live_base
from hf_safe_save.adapter.state import AdapterState, make_state, stage_tensors, write_states
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.adapter.warnings import adapter_warnings
from hf_safe_save.checks.tensors import exploded
from hf_safe_save.distributed import host_memory, replicas
from hf_safe_save.distributed.coordinator import Coordinator, is_distributed
from hf_safe_save.distributed.gather import Gather
from hf_safe_save.distributed.host_memory import HostTensor
from hf_safe_save.distributed.shards import LocalShard
from hf_safe_save.distributed.staging import Staging
from hf_safe_save.errors import SafeSaveError, fail, failure
from hf_safe_save.findings import Code, Finding, Severity, warning
from hf_safe_save.storage import names
from hf_safe_save.storage.atomic import Transaction

# Tensors that stand in for live ones, by their live names.
Overrides = Mapping[str, torch.Tensor]


class Health(NamedTuple):
    """What the ranks found in their tensors. The same on every rank."""

    # Those that hold NaN, or infinity where that is damage.
    unsound: list[str]
    drift: replicas.Differences = replicas.ALIKE


@dataclass(frozen=True)
class Snapshot:
    """A model's adapters at one moment, as bytes on the host. It holds no reference to the model.

    Every rank that takes part gets one, and a writer's has the bytes. Those of a tensor that lies unsharded
    on the CPU are not copied, so a snapshot that is to outlast the next step must be taken with a `Staging`.
    """

    # By adapter, its folder relative to the one that is saved to.
    folders: dict[str, str]
    # How many ranks took part, and when the save began by `time.perf_counter`.
    ranks: int
    started: float
    health: Health
    # The rest is empty but on writers. By adapter, what goes into its folder.
    states: dict[str, AdapterState] = field(default_factory=dict)
    # By live name, the tensors that the states were made from, and the base's buffers among them.
    tensors: dict[str, HostTensor] = field(default_factory=dict)
    buffers: list[str] = field(default_factory=list)

    @property
    def adapters(self) -> list[str]:
        return list(self.folders)

    def write(self, directory: Path, *, pickled: bool = False, model_card: bytes | None = None) -> None:
        """Writes the states, and reads every file back before any takes its name. Any thread may call it."""
        states = {directory / self.folders[name]: state for name, state in self.states.items()}
        with Transaction() as transaction:
            if model_card is not None:
                transaction.stage_bytes(directory / names.MODEL_CARD, model_card)
            write_states(transaction, states, pickled=pickled)


def take_sound_snapshot(
    coordinator: Coordinator,
    view: ModelView,
    adapters: list[str],
    writes: bool,
    aside: Path,
    overrides: Overrides | None = None,
    staging: Staging | None = None,
) -> Snapshot:
    """All ranks call this, and all raise for NaN, infinity or drifted replicas, which are kept `aside`."""
    snapshot = take_snapshot(coordinator, view, adapters, writes, overrides, staging)
    _require_sound(coordinator, view, snapshot, aside)
    return snapshot


def take_snapshot(
    coordinator: Coordinator,
    view: ModelView,
    adapters: list[str],
    writes: bool,
    overrides: Overrides | None = None,
    staging: Staging | None = None,
) -> Snapshot:
    """All ranks call this. What is wrong with the values it only notes, in `health`."""
    overrides = overrides or {}
    if coordinator.size == 1 and not writes:
        # Nobody compares with this rank. It looks at its copy all the same, so that all raise for NaN.
        needs = (name for name in view.needs(adapters) if name not in overrides)
        health = Health([name for name in needs if not _is_sound_here(coordinator, view, name)])
        return Snapshot(view.folders(adapters), 1, view.created, health)
    shards: dict[str, LocalShard]
    gather: Gather
    snapshot: Snapshot

    # Round 1: the ranks have the same adapters, and room to gather them.
    def allocate() -> list[Any]:
        nonlocal gather, shards
        if changed:
            view.update_plan()
        needs = (name for name in view.needs(adapters) if coordinator.size > 1 or name not in overrides)
        shards = {name: _readable(coordinator, view, name) for name in needs}
        gather = Gather(shards, coordinator.rank, writes, staging)
        return [[view.plan.digest, adapters], writes, [] if changed else live_base.watch_base(view)]

    def admit(answers: list[Any]) -> tuple[list[int], list[str]]:
        plans, writing, reports = zip(*answers, strict=True)
        if not (changed := sorted(set().union(*reports))):
            _require_same_plans(plans)
        return list(itertools.compress(coordinator.ranks, writing)), changed

    changed: list[str] = []
    writers, changed = coordinator.decide(allocate, admit)
    if changed:
        # Frozen tensors have changed in training, so the files get them too.
        live_base.adopt_changes(view, changed, is_shared=coordinator.size > 1 or not is_distributed())
        writers, _ = coordinator.decide(allocate, admit)
    gather.run(writers)
    # Buffers may rightly differ between ranks.
    parameters = {name: shard for name, shard in shards.items() if view.plan.slots[name].is_parameter}

    # Round 2: writers hash and check what they got, and every rank hashes its replicas.
    def check() -> list[Any]:
        nonlocal snapshot
        tensors = {
            name: HostTensor.from_bytes(
                data, shards[name].shape, shards[name].dtype, view.may_be_infinite(name)
            )
            for name, data in gather.finish().items()
        }
        summary = replicas.summarize(coordinator, parameters, {n: t.digest for n, t in tensors.items()})
        snapshot = Snapshot(view.folders(adapters), coordinator.size, view.created, Health([]))
        if writes:
            buffers = live_base.changed_buffers(view)
            further = {name: view.shard(name).local.clone() for name in buffers} | dict(overrides)
            snapshot = _assembled(view, replace(snapshot, tensors=tensors, buffers=buffers), further)
        return [summary, snapshot.health.unsound]

    def unite(answers: list[Any]) -> tuple[bool, list[str]]:
        summaries, unsound = zip(*answers, strict=True)
        return replicas.are_alike(summaries), sorted(set().union(*unsound))

    are_alike, unsound = coordinator.decide(check, unite)
    drift = replicas.ALIKE if are_alike else replicas.compare(coordinator, parameters)
    return replace(snapshot, health=Health(unsound, drift))


def overridden(view: ModelView, snapshot: Snapshot, overrides: Overrides) -> Snapshot:
    """A writer's sound snapshot with `overrides` in place of live tensors. Raises unless these are sound."""
    snapshot = _assembled(view, snapshot, overrides)
    _require_sound(Coordinator(), view, snapshot, None)
    return snapshot


def warnings_of(view: ModelView, snapshot: Snapshot) -> list[Finding]:
    """What the user should know about a sound snapshot. Any rank may ask, before the model is next used."""
    findings, drift = adapter_warnings(view, snapshot.adapters, snapshot.buffers), snapshot.health.drift
    if drift.beyond_rounding:
        message = "These tensors differ between ranks, and nothing synchronizes them. Rank 0's are saved."
        if cause := view.history.drift_cause:
            message += f" {cause}"
        elif any(view.shard(name).trainable for name in drift.ranks):
            message += (
                " Each data-parallel group is training its own copy: transformers does not average the "
                "gradients of a tensor-parallel adapter. Use tp_size or fsdp_size alone."
            )
        findings.append(warning(Code.REPLICAS_DIFFER, message, tensors=drift.ranks))
    elif drift.rounded:
        findings.append(replicas.rounding_warning(len(drift.rounded)))
    if huge := [key for state in snapshot.states.values() for key in state.exploded]:
        findings.append(exploded(huge))
    return findings


def _assembled(view: ModelView, snapshot: Snapshot, further: Overrides) -> Snapshot:
    """On a writer: adds `further` to the tensors, and makes the states from them."""
    added = {name: HostTensor.of(tensor, view.may_be_infinite(name)) for name, tensor in further.items()}
    tensors = snapshot.tensors | added
    states = {
        name: make_state(view, name, tensors, snapshot.buffers, snapshot.adapters)
        for name in snapshot.adapters
    }
    # Sound live tensors may still give an unsound one that PEFT computes from them.
    unsound = [name for name, tensor in tensors.items() if not tensor.is_sound] or [
        key for state in states.values() for key, tensor in state.tensors.items() if not tensor.is_sound
    ]
    return replace(snapshot, health=Health(unsound), states=states, tensors=tensors)


def _require_sound(coordinator: Coordinator, view: ModelView, snapshot: Snapshot, aside: Path | None) -> None:
    unsound, drift = snapshot.health
    # The ranks have the same health, so either all leave here or none.
    if not unsound and not drift.beyond_rounding:
        return

    def look() -> dict[str, Any]:
        suspects = {*unsound, *drift.beyond_rounding} & view.plan.slots.keys() if coordinator.size > 1 else ()
        bad = [name for name in suspects if not _is_sound_here(coordinator, view, name)]
        drifted = [name for name in drift.beyond_rounding if view.is_synchronized(name)]
        return {"bad": bad, "drifted": drifted, "kept": bool(unsound or drifted) and _keep(snapshot, aside)}

    def judge(answers: list[dict[str, Any]]) -> None:
        # Ranks that each save alone give the same words, and so name no rank.
        is_kept = (coordinator.size == 1 and is_distributed()) or any(answer["kept"] for answer in answers)
        kept = f" The refused weights are kept in {aside}." if is_kept and aside else ""
        findings = []
        if bad := sorted({*unsound, *(name for answer in answers for name in answer["bad"])}):
            holders = tuple(rank for rank, answer in enumerate(answers) if answer["bad"])
            message = (
                f"{len(bad)} tensors hold NaN or infinity, so nothing was saved. Likely cause: training "
                f"diverged.{kept}"
            )
            findings.append(Finding(Code.NOT_FINITE, Severity.ERROR, message, None, tuple(bad), holders))
        if drifted := tuple(sorted({name for answer in answers for name in answer["drifted"]} - set(bad))):
            message = (
                f"{len(drifted)} tensors differ from their replicas on rank 0 or its peers, so nothing was "
                "saved. Likely cause: gradients are not synchronized, as when the forward pass goes round "
                f"DDP, or code changes weights on some ranks only.{kept}"
            )
            others = drift.ranks_of(drifted)
            findings.append(Finding(Code.REPLICAS_DIFFER, Severity.ERROR, message, None, drifted, others))
        if findings:
            raise failure(*findings)

    coordinator.decide(look, judge)


def _require_same_plans(plans: tuple[object, ...]) -> None:
    if odd := tuple(rank for rank, plan in enumerate(plans) if plan != plans[0]):
        message = (
            "The adapters or their tensors are not those of rank 0. Add adapters, resize embeddings and "
            "unfreeze parameters alike on every rank, and pass the same arguments to the save."
        )
        raise failure(Finding(Code.RANKS_DISAGREE, Severity.ERROR, message, ranks=odd))


def _readable(coordinator: Coordinator, view: ModelView, name: str) -> LocalShard:
    """This rank's part of a tensor, such that the ranks that take part have all of it between them."""
    shard = view.shard(name)
    if shard.local.is_meta:
        message = "A tensor of the adapter is on the meta device, and has no value to save."
        raise fail(Code.TENSORS_EMPTY, message, tensors=[name])
    readable = shard if coordinator.size > 1 else shard.on_its_own(coordinator.rank)
    if readable is None:
        message = "The tensor is sharded over ranks that take no part in this save."
        raise fail(Code.RANKS_MISSING, message, tensors=[name])
    return readable


def _is_sound_here(coordinator: Coordinator, view: ModelView, name: str) -> bool:
    local = _readable(coordinator, view, name).local
    data = host_memory.host_bytes(local)
    return host_memory.is_sound(data, local.dtype, may_be_infinite=view.may_be_infinite(name))


def _keep(snapshot: Snapshot, aside: Path | None) -> bool:
    """Writes refused weights where nothing takes them for an adapter. False if this rank did not."""
    if aside is None or not snapshot.states:
        return False
    # The refusal matters more than the copy, for which there may be no room.
    with contextlib.suppress(OSError, SafeSaveError), Transaction() as transaction:
        for adapter, state in snapshot.states.items():
            prefix = f"{adapter}." if len(snapshot.states) > 1 else ""
            stage_tensors(transaction, aside / (prefix + names.REFUSED_WEIGHTS), state.tensors, state.record)
        transaction.commit()
        return True
    return False
