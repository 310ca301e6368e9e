"""Establishes whether the live frozen base is what a new process gets from the base that the adapter names.

Each rank samples its own part, the leader compares the samples with the stored weights, and each rank
compares its own part of the embeddings in full. All ranks keep the outcome as a `KnownBase`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_safe_save.adapter import sampling
from hf_safe_save.adapter.base_verdict import Judge
from hf_safe_save.adapter.buffers import differs_beyond_casts
from hf_safe_save.adapter.config_check import key_of
from hf_safe_save.adapter.history import History
from hf_safe_save.adapter.known_base import KnownBase, Watch
from hf_safe_save.adapter.restore import put_right
from hf_safe_save.adapter.rewriting import lora_layers
from hf_safe_save.adapter.same_run import Resumed
from hf_safe_save.adapter.snapshot import Snapshot, take_snapshot
from hf_safe_save.adapter.source import as_tensor
from hf_safe_save.adapter.state import piece_of
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.findings import Finding
from hf_safe_save.formats.digests import BaseRecord
from hf_safe_save.formats.fingerprint import in_fixed_shuffle
from hf_safe_save.formats.tensors import StoredTensor, adapter_digest
from hf_safe_save.recovery.conversion import described
from hf_safe_save.recovery.pieces import Piece

# Of a base with more tensors, the others are compared by name and shape alone.
_SAMPLED = 4096
_BLOCK_ELEMENTS = 1 << 22


def forget_unless_shared(coordinator: Coordinator, history: History) -> None:
    """Every rank calls this before its View. One that saved alone may know what the others do not."""
    if not coordinator.decide(lambda: history.base is not None, all) and history.base is not None:
        history.base = None
        history.plans.clear()


def check_base(
    coordinator: Coordinator,
    snapshot: Snapshot,
    resumed: Resumed | None = None,
    *,
    is_before_training: bool = False,
    first_factors: Mapping[str, Piece] | None = None,
) -> list[Finding]:
    """Every rank of the meeting calls this, and makes a new View afterwards. The leader must be a writer.

    Gives what the user should hear now and no file records: on a resume, how the base has changed.
    """
    view, watch = snapshot.view, Watch()
    earlier = view.history.base
    initial = dict(resumed.initial if resumed else earlier.initial if earlier else first_factors or {})
    judges: list[Judge] = []

    own: dict[str, str] = {}

    def sample() -> dict[str, str]:
        own.update(_own_samples(view, coordinator, watch))
        # A whole replica's may be more than the store takes in one message.
        return {} if coordinator.leads else own

    def compare(parts: list[dict[str, str]]) -> dict[str, Any]:
        judges.append(
            Judge(snapshot, [own, *parts], resumed, initial, is_before_training and earlier is None)
        )
        return judges[0].embeddings()

    embeddings = coordinator.decide(sample, compare)
    verdict = coordinator.decide(
        lambda: [name for name, where in embeddings.items() if _was_edited(view, coordinator, name, where)],
        lambda edited: judges[0].verdict({name for names in edited for name in names}),
    )
    known = KnownBase(
        BaseRecord(**verdict["record"]),
        verdict["carried"],
        [Finding.from_dict(fields) for fields in verdict["differences"]],
        verdict["rewritten"],
        verdict["rewritten_by"],
        watch=watch,
    )
    if known.rewritten_by is not None and known.record.repeated_init is None:
        # Where a node cannot see the checkpoint, it has none, and does not write.
        known.initial = initial if verdict["knew_initial"] else _initial_factors(coordinator, view, known)
        known.record = replace(known.record, initial_adapter=adapter_digest(described(known.initial)))
    for name in verdict["outdated"]:
        # One at a time: together they are as large as the base.
        live, values = view.plan.base[name].live, {}
        if coordinator.leads:
            values[live] = judges[0].rewritten_again(name)
        put_right(coordinator, view, [live], values)
    if verdict["outdated"]:
        coordinator.agree(lambda: _own_samples(view, coordinator, watch))
    if judges:
        known.rebuilt[key_of(view, judges[0].adapter)] = judges[0].comparison.rebuilt
    if known.carried != (earlier.carried if earlier else []):
        view.history.plans.clear()
    for name in known.carried:
        watch.first.pop(name, None)
    view.history.base = known
    return [Finding.from_dict(fields) for fields in verdict["notices"]]


def _own_samples(view: ModelView, coordinator: Coordinator, watch: Watch) -> dict[str, str]:
    """Of replicas, only the leader's is read. The watch is left with the parameters that are in memory."""
    watch.first.clear()
    names, encoded = in_fixed_shuffle(view.plan.base)[:_SAMPLED], {}
    in_memory, buffers = {}, set(view.plan.watched_buffers)
    for name in names:
        tensor = view.plan.base[name]
        slot = view.plan.slots[tensor.live]
        if tensor.is_quantized or not (slot.is_parameter or slot.name in buffers):
            continue
        module, held = view.modules[slot.module], view.hold(slot.name)
        share = sampling.share_of(held, coordinator.rank) if coordinator.leader in held.peers else None
        if share is None or held.dtype.is_complex:
            continue
        is_offloaded = getattr(module._parameters.get(slot.attribute), "is_meta", False)
        if slot.is_parameter and not is_offloaded:
            in_memory[name] = held, share
        else:
            encoded[name] = sampling.encode(share, sampling.read_shares({name: (held, share)})[name])
    for name, values in sampling.read_shares(in_memory).items():
        encoded[name] = sampling.encode(in_memory[name][1], values)
        if not view.plan.base[name].is_replaced:
            watch.first[name] = in_memory[name][1], values
    return encoded


def _was_edited(view: ModelView, coordinator: Coordinator, name: str, where: list[Any]) -> bool:
    """Whether this rank's part of an embedding differs from the stored one in any element."""
    held = view.held(view.plan.base[name].live)
    path, start, dtype, strides = where
    stored = StoredTensor(Path(path), start, dtype, held.shape, strides and tuple(strides))
    if (
        coordinator.leader not in held.peers
        or held.strides
        or held.local.is_meta
        or not stored.path.is_file()
    ):
        return False
    region = held.region(held.peers.index(coordinator.rank))
    local = held.local.detach().reshape(region.shape)
    step = max(_BLOCK_ELEMENTS // max(math.prod(region.shape[1:]), 1), 1)
    blocks = (slice(row, min(row + step, len(local))) for row in range(0, len(local), step))
    return any(
        differs_beyond_casts(as_tensor(stored, region.rows(rows).index, region.frame), local[rows])
        for rows in blocks
    )


def _initial_factors(coordinator: Coordinator, view: ModelView, known: KnownBase) -> dict[str, Piece]:
    """Every rank keeps a copy, as any may be asked to write."""
    assert known.rewritten_by is not None
    values = take_snapshot(coordinator, view, [known.rewritten_by], True).images[known.rewritten_by].values
    layers = lora_layers(view, known.rewritten_by)
    keys = (key for name in known.rewritten for key in layers[name][:2])
    return {key: piece_of(values[key]._replace(data=values[key].data.copy())) for key in keys}
