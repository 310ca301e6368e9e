"""Notices between checkpoints that training has diverged, and says where to go back to.

The logged numbers cannot tell. By default the Trainer replaces a loss that is not finite with the mean so
far, DeepSpeed masks such a gradient norm, and fp16 logs one for each step that it merely skipped. So the
ranks look at the weights.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from hf_safe_save.adapter.peft_root import modules_of
from hf_safe_save.backends import Holdings
from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.checks.tensors import exploded
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.distributed.gather import on_any_rank
from hf_safe_save.errors import SafeSaveError, fail, failure
from hf_safe_save.findings import Code
from hf_safe_save.optimizer.live import Parameters
from hf_safe_save.storage import names
from hf_safe_save.verification.latest import choose_among, list_checkpoints
from hf_safe_save.verification.status import CheckpointStatus

_EXPLODED = 2.0**20
_EXTREME_AT_START: weakref.WeakKeyDictionary[torch.nn.Module, set[str]] = weakref.WeakKeyDictionary()


def is_suspected(run: RunContext) -> bool:
    """All ranks call this. True if the norm of a trained tensor is not finite on any. It gathers nothing."""
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    is_finite = True
    # What cannot be read here is left to the next save, which says why on every rank.
    with contextlib.suppress(RuntimeError), torch.no_grad():
        for part in _trained_parts(run.model):
            by_device.setdefault(part.device, []).append(part)
        is_finite = all(torch.stack(torch._foreach_norm(t)).isfinite().all() for t in by_device.values())
    return on_any_rank(not is_finite, by_device) if run.world_size > 1 else not is_finite


def require_finite(run: RunContext, coordinator: Coordinator) -> bool:
    """For the weights outside adapters. All ranks call this, and raise on NaN. True if they have exploded."""

    def conclude(found: list[Any]) -> list[str]:
        bad, large = (sorted({name for each in found for name in each[kind]}) for kind in (0, 1))
        if bad:
            message = f"{len(bad)} trained tensors hold NaN or infinity. Likely cause: training diverged."
            raise_with_advice(run, fail(Code.NOT_FINITE, message, tensors=bad))
        return large

    def look() -> list[list[str]]:
        known = _EXTREME_AT_START.get(run.model, set())
        largest = {
            name: value for name, value in _extreme(run).items() if name not in known or math.isnan(value)
        }
        return [[name for name, value in largest.items() if not math.isfinite(value)], list(largest)]

    if large := coordinator.decide(look, conclude):
        run.warn_once(exploded(large))
    return bool(large)


def note_extremes(run: RunContext) -> None:
    """Before a new run. A model may be built with infinity in it, as for a mask."""
    _EXTREME_AT_START.setdefault(run.model, set(_extreme(run)))


def norms_of(run: RunContext) -> dict[str, float]:
    """By name, of this rank's part of each trained tensor."""
    parameters = Parameters(run.model)
    parts = {
        n: s.local for n in parameters.names if (s := parameters.local_shard(n)).trainable and s.local.numel()
    }
    with torch.no_grad():
        norms = torch._foreach_norm(list(parts.values())) if parts else ()
    return dict(zip(parts, map(float, norms), strict=True))


def _extreme(run: RunContext) -> dict[str, float]:
    """The largest magnitude in each of those outside adapters that has one of over a million, or NaN."""
    inside = tuple(f"{target.root.path}." if target.root.path else "" for target in run.targets)
    if "" in inside:
        return {}
    suspects = [
        name for name, norm in norms_of(run).items() if not norm < _EXPLODED and not name.startswith(inside)
    ]
    parameters = Parameters(run.model) if suspects else None
    largest = {n: float(parameters.local_shard(n).local.detach().abs().max()) for n in suspects if parameters}
    return {name: value for name, value in largest.items() if not value < _EXPLODED}


def _trained_parts(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    modules = modules_of(model)
    holdings = Holdings(modules)
    for module in modules:
        for name in holdings.parameters(module):
            # To hold a frozen one that was offloaded is to read it from the disk.
            is_frozen = not getattr(module._parameters.get(name), "requires_grad", True)
            if not is_frozen and (shard := holdings.hold(module, name)).trainable:
                yield shard.local


def raise_with_advice(run: RunContext, error: SafeSaveError) -> None:
    """Adds the step and the way back to an error about NaN. The leader calls this, and reads its disk."""
    advice = f"Training had come to step {run.state.global_step}. {_way_back(run)}"
    raise failure(
        *(
            replace(finding, message=f"{finding.message} {advice}")
            if finding.code is Code.NOT_FINITE
            else finding
            for finding in error.findings
        )
    )


def _way_back(run: RunContext) -> str:
    good = _last_good(run)
    if good is None:
        return f"{run.directory} has no good checkpoint. Start again with a lower learning rate."
    # One that waits for its replacement is about to be put back.
    folder = run.directory / good.path.name
    known = f"The last good checkpoint is {folder}. A resume would keep its learning rate, so"
    if not run.targets:
        return f"{known} start a new run from its weights, with a lower one and in another output_dir."
    if any(c.is_prompt_learning for target in run.targets for c in target.root.model.peft_config.values()):
        return f"{known} start again with a lower one: PEFT cannot train a loaded prompt adapter."
    adapter = Path(good.seal.adapters[0].folder if good.seal and good.seal.adapters else ".")
    source, first = folder / adapter, ""
    if (good.path / adapter / names.INITIAL_WEIGHTS).exists():
        source, first = Path("converted"), f" `hf-safe-save repair {source} --output converted`, and then"
    return (
        f"{known} start a new run with a lower one, in another output_dir, from{first} "
        f"`PeftModel.from_pretrained(base, {str(source)!r}, is_trainable=True)`."
    )


def _last_good(run: RunContext) -> CheckpointStatus | None:
    with contextlib.suppress(SafeSaveError):
        # Without the guard, the Trainer has already written this step's, which has no seal to condemn it.
        found = [
            c
            for c in reversed(list_checkpoints(run.directory))
            if c.sealed or c.path != run.checkpoint_folder
        ]
        chosen = choose_among(found, lambda checkpoint: checkpoint.verdict)[0]
        return chosen if chosen and not chosen.exploded else None
    return None
