"""Comparing live adapters with a checkpoint's, and putting right what was restored wrongly."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hf_safe_save.adapter.history import history_of
from hf_safe_save.adapter.live_base import watch_base
from hf_safe_save.adapter.peft_root import PeftRoot
from hf_safe_save.adapter.plan import Contents
from hf_safe_save.adapter.shadow_model import key_prefix
from hf_safe_save.adapter.snapshot import Snapshot, take_snapshot
from hf_safe_save.adapter.state import halves, load_as_trained, record_of
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.base.building import name_in_model
from hf_safe_save.base.keys import read_stored
from hf_safe_save.distributed import gather
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.distributed.host_memory import HostTensor
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.weights import open_tensors
from hf_safe_save.recovery.conversion import rank_axis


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
        watch_base(view, everything=True)
        # What the run before saved of the base stays part of the adapter's file, frozen now or not.
        live_of = {name: tensor.live for tensor in view.plan.base.values() for name in tensor.names}
        keys = {key.removeprefix(prefix): name_in_model(key) for key in base_keys}
        # Under a hook's name, if the model does not have the key itself.
        trained = {key if key in view.plan.slots else live_of.get(name, key) for key, name in keys.items()}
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


def accept_converted_files(root: PeftRoot) -> None:
    """Lets other code load this run's files, which have twice the rank, into the live adapter.

    The Trainer does so without the guard, and scripts do with `load_adapter`. Local to this rank.
    """
    history, configs = history_of(root), root.model.peft_config
    is_named = any(isinstance(getattr(c, "init_lora_weights", None), str) for c in configs.values())
    if not history.accepts_converted and (is_named or any(map(history.initial_factors, configs))):
        history.accepts_converted = True
        root.model._register_load_state_dict_pre_hook(_take_trained_halves, with_module=True)


def _take_trained_halves(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Only where the other halves are this model's initial factors. Any other file stays a size mismatch."""
    live, history = dict(model.named_parameters()), history_of(PeftRoot(model, "", ()))
    for adapter in model.peft_config:
        # By their keys in the file.
        names = {
            key_prefix(model) + name.replace(f".{adapter}.", ".").removesuffix(f".{adapter}"): name
            for name in live
            if f".{adapter}." in f"{name}." and prefix + name in state
        }
        factors = {key: state[prefix + name] for key, name in names.items() if rank_axis(key) is not None}
        # ZeRO-3 loads empty placeholders into empty ones.
        if not factors or not all(
            0 < t.numel() == 2 * live[names[key]].numel() for key, t in factors.items()
        ):
            continue
        trained, initial = halves(factors)
        known = {
            key: HostTensor.read(lazy).tensor() for key, lazy in history.initial_factors(adapter).items()
        }
        own = known or {key: live[names[key]].detach() for key in initial}
        if initial and all(key in own and _same(own[key].cpu(), t.cpu()) for key, t in initial.items()):
            state.update({prefix + names[key]: tensor for key, tensor in trained.items()})


def _base_keys(saved: Mapping[str, SavedAdapter]) -> tuple[list[str], list[str]]:
    """The keys that are recorded as the base's, and all keys of pickles that have no record."""
    recorded: list[str] = []
    unlabelled: list[str] = []
    for weights, _ in saved.values():
        record = record_of(weights)
        recorded += record.base_tensors if record else ()
        unlabelled += open_tensors(weights).tensors if weights.suffix != ".safetensors" and not record else ()
    return recorded, unlabelled


def _compare(
    view: ModelView, snapshot: Snapshot, saved: Mapping[str, SavedAdapter], values: dict[str, torch.Tensor]
) -> list[Any]:
    drifted, inexact = snapshot.health.drift.ranks, set()
    for adapter, (weights, live_digest) in saved.items():
        state = snapshot.states[adapter]
        if state.digest == live_digest and not drifted:
            continue
        state, plan, tensors = (
            state.unconverted or state,
            view.plan.adapters[adapter],
            load_as_trained(weights),
        )
        tensors = _changed_since(view, adapter, weights, tensors) | tensors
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


def _changed_since(
    view: ModelView, adapter: str, weights: Path, saved: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """What the frozen tensors were that have changed since the file was saved, which therefore lacks them."""
    known, plan = view.history.base, view.plan.adapters[adapter]
    if known is None or not known.watch.changed or record_of(weights) is None:
        return {}
    name_of = {view.plan.base[name].live: name for name in known.watch.changed if name in view.plan.base}
    lacking = {key: name_of[n] for key, n in plan.sources.items() if n in name_of and key not in saved}
    if lost := [name for name in lacking.values() if name not in known.in_files or name in known.rewritten]:
        message = (
            "The base has changed since this checkpoint, and its files lack those tensors as they were. "
            "The checkpoint itself is sound: load it in a new model."
        )
        raise fail(Code.RESTORED_WRONGLY, message, file=weights, tensors=lost)
    return {key: read_stored(known.in_files[name]) for key, name in lacking.items()}


def _same(live: torch.Tensor, saved: torch.Tensor) -> bool:
    if live.shape != saved.shape:
        return False
    if live.dtype == saved.dtype or not live.is_floating_point():
        return torch.equal(live, saved)
    # The run goes on in another precision, so one side is the other rounded.
    coarse = max(torch.finfo(live.dtype), torch.finfo(saved.dtype), key=lambda info: info.eps)
    smallest = max(torch.finfo(dtype).tiny * torch.finfo(dtype).eps for dtype in (live.dtype, saved.dtype))
    return torch.allclose(live.float(), saved.float(), rtol=coarse.eps, atol=smallest)
