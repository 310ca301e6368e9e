"""Comparing live adapters with a checkpoint's, and putting right what was restored wrongly."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hf_safe_save.adapter.peft_root import PeftRoot
from hf_safe_save.adapter.plan import Contents
from hf_safe_save.adapter.shadow_model import key_prefix
from hf_safe_save.adapter.snapshot import Snapshot, take_snapshot
from hf_safe_save.adapter.state import load_tensors
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.distributed import gather
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.digests import read_record
from hf_safe_save.formats.weights import open_tensors


class SavedAdapter(NamedTuple):
    weights: Path
    # The digest that the live adapter had at the save, if that is known.
    live_digest: str | None


class Differences(NamedTuple):
    """The same on every rank, but for `values`, which only the leader has."""

    view: ModelView
    # Live tensors that are not the checkpoint's.
    wrong: list[str]
    # Adapters whose file is computed from their tensors, and differs from what these give now.
    inexact: list[str]
    values: dict[str, torch.Tensor]


def find_differences(
    coordinator: Coordinator, root: PeftRoot, contents: Contents, saved: Mapping[str, SavedAdapter]
) -> Differences:
    """Every rank calls this. Only the leader's `saved` counts, and only it reads the files."""
    adapters, base_keys, unlabelled = coordinator.from_leader(lambda: (list(saved), *_base_keys(saved)))

    def look() -> ModelView:
        view, prefix = ModelView(root, contents), key_prefix(root.model)
        # What the run before saved of the base stays part of the adapter's file, frozen now or not.
        trained = {key.removeprefix(prefix) for key in base_keys}
        further = set(unlabelled).difference(*(adapter.expected for adapter in view.plan.adapters.values()))
        trained |= {tensor.live for tensor in view.plan.base.values() if prefix + tensor.live in further}
        if trained <= view.history.trained:
            return view
        view.history.trained |= trained
        view.history.plans.clear()
        return ModelView(root, contents)

    view = coordinator.agree(look)
    snapshot = take_snapshot(coordinator, view, adapters, coordinator.leads)
    values: dict[str, torch.Tensor] = {}
    wrong, inexact = coordinator.from_leader(lambda: _compare(view, snapshot, saved, values))
    return Differences(view, wrong, inexact, values)


def put_right(
    coordinator: Coordinator, view: ModelView, names: list[str], values: Mapping[str, torch.Tensor]
) -> None:
    """Writes unsharded tensors into the live model. Every rank calls this, and only the leader has `values`.

    The leader sends each, as other nodes may not see the checkpoint.
    """
    shards = {name: view.shard(name) for name in names}
    for name, value in gather.from_leader(coordinator, shards, values):
        shards[name].assign(value, coordinator.rank)


def _base_keys(saved: Mapping[str, SavedAdapter]) -> tuple[list[str], list[str]]:
    """The keys that are recorded as the base's, and all keys of pickles, which have no record."""
    recorded: list[str] = []
    unlabelled: list[str] = []
    for weights, _ in saved.values():
        tensors, metadata = open_tensors(weights)
        record = read_record(metadata, weights)
        recorded += record.base_tensors if record else ()
        unlabelled += tensors if weights.suffix != ".safetensors" else ()
    return recorded, unlabelled


def _compare(
    view: ModelView, snapshot: Snapshot, saved: Mapping[str, SavedAdapter], values: dict[str, torch.Tensor]
) -> list[Any]:
    drifted, inexact = snapshot.health.drift.ranks, set()
    for adapter, (weights, live_digest) in saved.items():
        state = snapshot.states[adapter]
        if state.digest == live_digest and not drifted:
            continue
        plan, tensors = view.plan.adapters[adapter], load_tensors(weights)
        buffers = {key_prefix(view.model) + name: name for name in snapshot.buffers}
        lacking = [k for k, n in plan.sources.items() if k not in tensors and n in view.plan.adapter_of]
        misshapen = [k for k, v in state.tensors.items() if k in tensors and tensors[k].shape != v.shape]
        if unfit := lacking + [key for key in misshapen if key in plan.sources]:
            message = f"The file does not fit the adapter {adapter!r}: it lacks tensors or has other shapes."
            raise fail(Code.RESTORED_WRONGLY, message, file=weights, tensors=unfit)
        for key, value in state.tensors.items():
            name = plan.sources.get(key) or buffers.get(key)
            if key not in tensors or (name not in drifted and _same(value.tensor(), tensors[key])):
                continue
            if name is None:
                inexact.add(adapter)
            else:
                values[name] = tensors[key]
    return [sorted(values), sorted(inexact)]


def _same(live: torch.Tensor, saved: torch.Tensor) -> bool:
    if live.shape != saved.shape:
        return False
    if live.dtype == saved.dtype or not live.is_floating_point():
        return torch.equal(live, saved)
    # The run goes on in another precision, so one side is the other rounded.
    coarse = max(torch.finfo(live.dtype), torch.finfo(saved.dtype), key=lambda info: info.eps)
    smallest = max(torch.finfo(dtype).tiny * torch.finfo(dtype).eps for dtype in (live.dtype, saved.dtype))
    return torch.allclose(live.float(), saved.float(), rtol=coarse.eps, atol=smallest)
