"""Putting a checkpoint's weights and portable state into a Trainer, on one rank and with no collective.

Each rank reads one tensor at a time, and keeps its own part.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from hf_safe_save.disk import names
from hf_safe_save.disk.stored import StoredTensor
from hf_safe_save.disk.tensor_files import open_tensors
from hf_safe_save.disk.tensors import FROM_TORCH
from hf_safe_save.disk.weights import weights_in
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.live.backends.held import Held
from hf_safe_save.live.pulse import global_rank
from hf_safe_save.live.restore import assign
from hf_safe_save.portable.fit import require_model_fits, require_optimizer_fits
from hf_safe_save.portable.index import MASTER, WEIGHT, Index, key_of
from hf_safe_save.portable.loss_scale import restore_loss_scale
from hf_safe_save.portable.optimizers import counter, live_optimizer
from hf_safe_save.portable.save import ENGINE_COUNTERS
from hf_safe_save.portable.schedule import restore_schedule
from hf_safe_save.portable.stepped import Stepped

_DTYPES = {stored: name for name, stored in FROM_TORCH.items()}


class Load:
    """Making one checks everything and changes nothing; agree on that before calling `run`."""

    def __init__(self, trainer: Any, checkpoint: Path, index: Index) -> None:
        self._trainer, self._index = trainer, index
        self._live = live_optimizer(trainer)
        require_model_fits(checkpoint, index, self._live.parameters)
        require_optimizer_fits(checkpoint, index, self._live)
        saved = index.stepped()
        known = [
            s._replace(parts=[part for part in s.parts if part.name in saved]) for s in self._live.stepped
        ]
        self._live = self._live._replace(stepped=[stepped for stepped in known if stepped.parts])
        self._stored: dict[str, StoredTensor] = {}
        for file in index.files:
            self._stored.update(open_tensors(checkpoint / names.PORTABLE / file.name).tensors)
        self._weights = self._find_weights(checkpoint)
        self._lost: dict[str, None] = {}

    def run(self) -> list[str]:
        """Gives a sentence for each thing that did not carry over."""
        trainer, index, live = self._trainer, self._index, self._live
        for stepped in live.stepped:
            self._restore_weights(stepped)
            self._restore_state(stepped)
        if index.loss_scale:
            restore_loss_scale(trainer, live.wrapper, index.loss_scale)
        if trainer.is_deepspeed_enabled:
            # DeepSpeed names its folder in a checkpoint by its own count of steps.
            counted = {"global_steps": index.step, "global_samples": index.step * index.global_batch}
            for name in ENGINE_COUNTERS:
                setattr(trainer.model_wrapped, name, index.engine.get(name, counted.get(name, 0)))
        return [*self._lost, *restore_schedule(trainer, live, index)]

    def _find_weights(self, checkpoint: Path) -> dict[str, StoredTensor]:
        adapters: dict[str, dict[str, StoredTensor]] = {}
        weights = {}
        for name in self._live.groups():
            saved = self._index.parameters[name]
            found = self._stored.get(key_of(name, MASTER)) or self._stored.get(key_of(name, WEIGHT))
            if found is None and saved.adapter:
                folder, key = saved.adapter
                if folder not in adapters:
                    path = weights_in(checkpoint / folder)
                    adapters[folder] = open_tensors(path).tensors if path else {}
                found = adapters[folder].get(key)
            if found is None or found.shape != saved.shape:
                message = "The adapter's file no longer holds a parameter that was trained."
                raise fail(Code.CHECKPOINT_MISFIT, message, file=checkpoint, tensors=[name])
            weights[name] = found
        return weights

    def _restore_weights(self, stepped: Stepped) -> None:
        for part in stepped.parts:
            value, weight = _read(self._weights[part.name]), self._live.parameters.held(part.name)
            _put(weight, value)
            if stepped.is_copy:
                _put(part.within(stepped.tensor), value)
            if value.dtype.itemsize > stepped.tensor.dtype.itemsize:
                sentence = (
                    f"Weights and optimizer state are rounded from {value.dtype} to {stepped.tensor.dtype}."
                )
                self._lost[sentence] = None

    def _restore_state(self, stepped: Stepped) -> None:
        saved = [self._index.parameters[part.name] for part in stepped.parts]
        state: dict[str, Any] = {}
        dtype = torch.float32 if getattr(stepped.optimizer, "fp32_optimizer_states", False) else None
        for part, parameter in zip(stepped.parts, saved, strict=True):
            for key in sorted(parameter.tensors.keys() - {MASTER, WEIGHT}):
                if key not in state:
                    # Zero is also right for a parameter that has had no gradient yet.
                    state[key] = torch.zeros_like(stepped.tensor, dtype=dtype)
                if (held := part.within(state[key])).local.numel():
                    _put(held, _read(self._stored[key_of(part.name, key)]))
        counters = max((parameter.counters for parameter in saved), key=lambda counts: counts.get("step", 0))
        if any(parameter.counters != counters for parameter in saved):
            sentence = "Parameters that had taken different numbers of steps now share the highest count."
            self._lost[sentence] = None
        state.update({key: counter(stepped, value) for key, value in counters.items()})
        # FSDP1 keeps no state for a parameter of which this rank holds nothing.
        if state and stepped.tensor.numel():
            stepped.optimizer.state[stepped.tensor] = state


def _read(stored: StoredTensor) -> torch.Tensor:
    dtype = getattr(torch, _DTYPES[stored.dtype])
    if not stored.size:
        return torch.empty(stored.shape, dtype=dtype, device="cpu")
    return torch.frombuffer(stored.read(), dtype=dtype).view(stored.shape)


def _put(held: Held, value: torch.Tensor) -> None:
    assign(held, value, global_rank())
