"""Buffers of the base model that training changed, such as BatchNorm statistics.

Ranks may rightly differ in them, so each writer decides for itself and saves its own.
"""

from __future__ import annotations

import torch

from hf_safe_save.adapter.view import ModelView


def remember_buffers(view: ModelView) -> None:
    """Call it when training begins: by then the backend has cast them and synchronized the ranks."""
    first = view.history.first_buffers or {}
    for name in view.plan.watched_buffers:
        buffer = view.held(name).local
        # safetensors cannot store a sparse one.
        if name not in first and not buffer.is_meta and buffer.layout is torch.strided:
            first[name] = buffer.detach().to("cpu", copy=True)
    view.history.first_buffers = first


def running_statistics(view: ModelView) -> list[str]:
    """The buffers that a forward pass in training mode is known to change."""
    slots = [view.plan.slots[name] for name in view.plan.watched_buffers]
    return [slot.name for slot in slots if vars(view.modules[slot.module]).get("track_running_stats")]


def changed_buffers(view: ModelView) -> list[str]:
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
            and differs_beyond_casts(first, view.held(name).local)
        ):
            history.trained.add(name)
            kept.add(name)
    return [name for name in view.plan.watched_buffers if name in kept]


def differs_beyond_casts(first: torch.Tensor, now: torch.Tensor) -> bool:
    """`first` is on the host."""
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
