"""Reads the live base model without gathering it: samples of its weights, and which of its buffers changed.

Each rank reads the sampled elements that it holds, and they travel through the store as text. The base is
sampled once to compare it with the stored one, and again at each save to see whether training changed it.
"""

from __future__ import annotations

import base64
import math
from collections.abc import Collection, Iterable, Mapping

import numpy as np
import torch

from hf_safe_save.adapter.history import BaseWatch, SamplePart
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.distributed import host_memory
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.distributed.shards import LocalShard
from hf_safe_save.formats.fingerprint import (
    Floats,
    Sample,
    in_fixed_shuffle,
    is_rounded_from,
    positions,
    rounding_of,
)

_ENTRY = np.dtype([("place", "<u2"), ("value", "<f4")])
# Of a base with more tensors, the others are compared by name and shape alone.
_SAMPLED = 4096
# A save looks at this many tensors, and the next at the next, so its cost does not grow with the base.
_WINDOW = 320
# Each save looks at this many adapted weights, as merging changes those together.
_ADAPTED = 32
# In rounding steps: errors that add up to more than the first are told, and past the second they are saved.
_DRIFTED, _SURELY_OTHER = 1, 8


def sample_part(held: LocalShard, rank: int) -> SamplePart | None:
    """The elements of a tensor's sample that `rank` holds, or None if it can read none."""
    if held.strides is not None or held.local.is_meta or held.local.layout is not torch.strided:
        return None
    region = held.region(held.peers.index(rank))
    wanted = positions(math.prod(held.shape))
    if not region.count or not wanted.size:
        return None
    is_here, offsets = np.ones(len(wanted), bool), np.zeros(len(wanted), np.int64)
    axes = np.unravel_index(wanted, region.frame) if region.frame else ()
    for along, index, length in zip(axes, region.index, region.shape, strict=True):
        if isinstance(index, slice):
            local = along - (index.start or 0)
            is_here &= (local >= 0) & (local < length)
        else:
            matches = along[:, None] == index.reshape(-1)
            local = matches.argmax(axis=1)
            is_here &= matches.any(axis=1)
        offsets = offsets * length + local
    return SamplePart(np.flatnonzero(is_here), offsets[is_here], region.count) if is_here.any() else None


def read_parts(parts: Mapping[str, tuple[LocalShard, SamplePart]]) -> dict[str, Floats]:
    """The values of each, with one copy to and one from each device."""
    by_device: dict[torch.device, list[str]] = {}
    for name, (held, _) in parts.items():
        by_device.setdefault(held.local.device, []).append(name)
    values: dict[str, Floats] = {}
    for device, names in by_device.items():
        counts = [len(parts[name][1].offsets) for name in names]
        offsets = torch.from_numpy(np.concatenate([parts[name][1].offsets for name in names])).to(device)
        with torch.no_grad():
            split = zip(names, torch.split(offsets, counts), strict=True)
            picked = torch.cat([parts[name][0].local.reshape(-1).index_select(0, own) for name, own in split])
        data, start = host_memory.host_bytes(picked.float()).view(np.float32), 0
        for name, count in zip(names, counts, strict=True):
            values[name], start = data[start : start + count], start + count
    return values


def encode_part(part: SamplePart, values: Floats) -> str:
    """As text for the store, which `join_parts` reads."""
    entries = np.empty(len(values), _ENTRY)
    entries["place"], entries["value"] = part.places, values
    return base64.b64encode(entries.tobytes()).decode()


def join_parts(shape: tuple[int, ...], parts: Iterable[str]) -> Sample:
    """The sample that several ranks' encoded parts make up."""
    values = np.full(len(positions(math.prod(shape))), np.nan, np.float32)
    for part in parts:
        entries = np.frombuffer(base64.b64decode(part), _ENTRY)
        values[entries["place"]] = entries["value"]
    return Sample(shape, values)


def sample_of(tensor: torch.Tensor) -> Sample:
    """The sample of an unsharded tensor."""
    values = tensor.detach().reshape(-1)[torch.from_numpy(positions(tensor.numel()))]
    return Sample(tuple(tensor.shape), values.float().cpu().numpy())


def sample_base(view: ModelView, coordinator: Coordinator) -> tuple[dict[str, str], BaseWatch]:
    """This rank's encoded parts of the base's samples, and a watch over those of the frozen parameters.

    Every rank calls this. Of replicas, only the leader's is read.
    """
    encoded, in_memory, watch = {}, {}, BaseWatch()
    buffers = set(view.plan.watched_buffers)
    for name in in_fixed_shuffle(view.plan.base)[:_SAMPLED]:
        tensor = view.plan.base[name]
        slot = view.plan.slots[tensor.live]
        if tensor.is_quantized or not (slot.is_parameter or slot.name in buffers):
            continue
        module, held = view.modules[slot.module], view.read_shard(slot.name)
        part = sample_part(held, coordinator.rank) if coordinator.leader in held.peers else None
        if part is None or held.dtype.is_complex:
            continue
        is_offloaded = getattr(module._parameters.get(slot.attribute), "is_meta", False)
        if slot.is_parameter and not is_offloaded:
            in_memory[name] = held, part
        else:
            # At once, so that only one offloaded tensor is in memory at a time.
            encoded[name] = encode_part(part, read_parts({name: (held, part)})[name])
    for name, values in read_parts(in_memory).items():
        part = in_memory[name][1]
        encoded[name] = encode_part(part, values)
        if not view.plan.base[name].is_replaced:
            watch.first[name] = part, values
    return encoded, watch


def watch_base(view: ModelView, *, everything: bool = False) -> list[str]:
    """The frozen tensors that this rank has seen change, and of which other ranks may not know yet."""
    if view.history.base is None:
        return []
    watch = view.history.base.watch
    # A merged adapter is taken out again later, and has a warning of its own.
    if watch.first and not view.merged_adapters():
        names = list(watch.first)
        window = (names[watch.start :] + names[: watch.start])[:_WINDOW]
        watch.start = (watch.start + len(window)) % len(names)
        adapted = [n for n in view.plan.adapted_weights if n in watch.first][:_ADAPTED]
        looked_at = names if everything else list(dict.fromkeys([*window, *adapted]))
        if any(
            not is_rounded_from(now, watch.first[n][1]) for n, now in _moved(view, watch, looked_at).items()
        ):
            _sort_out(watch, _moved(view, watch, names))
    return sorted(watch.unshared)


def adopt_changes(view: ModelView, changed: Collection[str], *, is_shared: bool) -> None:
    """From now on these tensors are saved as trained ones are. The view must then update its plan.

    `is_shared` says that all ranks call this with the same names. A rank alone cannot save a sharded tensor.
    """
    if view.history.base is None:
        return
    watch, tensors = view.history.base.watch, view.plan.base
    watch.changed.update(changed)
    watch.unshared = set() if is_shared else set(changed)
    live = {tensors[name].live for name in changed if name in tensors}
    new = {n for n in live - view.history.trained if is_shared or len(view.read_shard(n).peers) == 1}
    view.history.trained |= new
    if new:
        view.history.plans.clear()


def _moved(view: ModelView, watch: BaseWatch, names: Iterable[str]) -> dict[str, Floats]:
    """The present samples of those among these frozen tensors that are not bit for bit what they were."""
    parts = {}
    for name in names:
        tensor, part = view.plan.base.get(name), watch.first[name][0]
        if tensor is not None and not tensor.is_quantized and tensor.live not in view.history.trained:
            held = view.shard(tensor.live)
            # Otherwise it was resized or sharded anew, and the same offsets are other elements.
            if held.local.numel() == part.local_count and not held.local.is_meta:
                parts[name] = held, part
    return {n: now for n, now in read_parts(parts).items() if now.tobytes() != watch.first[n][1].tobytes()}


def _sort_out(watch: BaseWatch, moved: Mapping[str, Floats]) -> None:
    """Notes whether the base was changed, or has only gathered rounding errors.

    Merging and unmerging at every step, as for vLLM, leaves errors that grow with each value's size and have
    no direction. An update is as large for small values as for large ones, or else scales them.
    """
    pairs = {name: (watch.first[name][1], now) for name, now in moved.items()}
    # A backend may have cast them all.
    pairs = {n: pair for n, pair in pairs.items() if differs_beyond_casts(*map(torch.from_numpy, pair))}
    if not pairs:
        return
    with np.errstate(all="ignore"):
        scales = [np.sqrt(np.square(was).mean()) + 1e-12 for was, _ in pairs.values()]
        first = np.concatenate([was / scale for (was, _), scale in zip(pairs.values(), scales, strict=True)])
        errors = [(now - was) / scale for (was, now), scale in zip(pairs.values(), scales, strict=True)]
        sizes = [np.sqrt(np.square(error).mean()) for error in errors]
        steps = np.max(
            [size / rounding_of(now) for size, (_, now) in zip(sizes, pairs.values(), strict=True)]
        )
        error = np.concatenate(errors)
        small, *_, large = map(np.linalg.norm, np.array_split(error[np.argsort(np.abs(first))], 4))
        is_scaled = abs(error @ first) > np.linalg.norm(error) * np.linalg.norm(first) / 2
    if steps <= _SURELY_OTHER and small < 0.7 * large and not is_scaled:
        watch.has_drifted |= bool(steps > _DRIFTED)
    else:
        watch.unshared.update(pairs)


def remember_buffers(view: ModelView) -> None:
    """Every rank calls this when training begins, once the backend has cast and synchronized the buffers."""
    first = view.history.first_buffers or {}
    for name in view.plan.watched_buffers:
        buffer = view.shard(name).local
        # safetensors cannot store a sparse one.
        if name not in first and not buffer.is_meta and buffer.layout is torch.strided:
            first[name] = buffer.detach().to("cpu", copy=True)
    view.history.first_buffers = first


def running_statistics(view: ModelView) -> list[str]:
    """The buffers that a forward pass in training mode is known to change."""
    slots = [view.plan.slots[name] for name in view.plan.watched_buffers]
    return [slot.name for slot in slots if vars(view.modules[slot.module]).get("track_running_stats")]


def changed_buffers(view: ModelView) -> list[str]:
    """The live names of the base's buffers that go into the adapter's file. A writer calls this."""
    history = view.history
    if not view.contents.save_trained_base_weights:
        return []
    kept = history.trained | {
        view.plan.base[n].live for n in (history.base.carried if history.base else ()) if n in view.plan.base
    }
    if history.first_buffers is None:
        kept.update(running_statistics(view))
    for name, first in (history.first_buffers or {}).items():
        if (
            name not in kept
            and name in view.plan.kinds
            and differs_beyond_casts(first, view.shard(name).local)
        ):
            history.trained.add(name)
            kept.add(name)
    return [name for name in view.plan.watched_buffers if name in kept]


def differs_beyond_casts(first: torch.Tensor, now: torch.Tensor) -> bool:
    """Whether no cast of `first`, which is on the host, gives `now`."""
    if first.shape != now.shape:
        # A cache that grew, which PEFT could not load into a new model.
        return False
    now = now.detach().cpu()
    # FSDP casts buffers at its first forward pass, and sometimes back.
    routes = (first.dtype, torch.bfloat16, torch.float16) if first.is_floating_point() else (first.dtype,)
    return not any(_equal(first.to(dtype).to(now.dtype), now) for dtype in routes)


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """NaN that has stayed where it was is no change."""
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())
