"""Putting a checkpoint's weights and portable state into a Trainer, on one rank and with no collective.

Each rank reads one tensor at a time, and keeps its own part.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from hf_safe_save.findings import sample
from hf_safe_save.portable.fit import require_model_fits, require_optimizer_fits
from hf_safe_save.portable.index import MASTER, WEIGHT, Index, key_of
from hf_safe_save.portable.loss_scale import restore_loss_scale
from hf_safe_save.portable.optimizers import counter, live_optimizer
from hf_safe_save.portable.save import ENGINE_COUNTERS
from hf_safe_save.portable.schedule import restore_schedule
from hf_safe_save.portable.stepped import Stepped
from hf_safe_save.portable.weights import portable_tensors, put, read, restore_wrapper, trained_weights


class Load:
    """Making one checks everything and changes nothing; agree on that before calling `run`."""

    def __init__(self, trainer: Any, checkpoint: Path, index: Index) -> None:
        self._trainer, self._checkpoint, self._index = trainer, checkpoint, index
        self._live = live_optimizer(trainer)
        require_model_fits(checkpoint, index, self._live.parameters)
        require_optimizer_fits(checkpoint, index, self._live)
        saved = index.stepped()
        known = [
            s._replace(parts=[part for part in s.parts if part.name in saved]) for s in self._live.stepped
        ]
        self._live = self._live._replace(stepped=[stepped for stepped in known if stepped.parts])
        self._stored = portable_tensors(checkpoint, index)
        self._weights = trained_weights(checkpoint, index, self._stored, self._live.groups())
        self._lost: dict[str, None] = {}

    def run(self) -> list[str]:
        """Gives a sentence for each thing that did not carry over."""
        trainer, index, live = self._trainer, self._index, self._live
        for stepped in live.stepped:
            self._restore_weights(stepped)
            self._restore_state(stepped)
        if absent := restore_wrapper(self._checkpoint, live.parameters, self._weights):
            sentence = (
                f"The checkpoint has no whole copy of {sample(absent)}, outside the PEFT model, which keep "
                "the values that this run gave them."
            )
            self._lost[sentence] = None
        if index.loss_scale:
            restore_loss_scale(trainer, live.wrapper, index.loss_scale)
        if trainer.is_deepspeed_enabled:
            # DeepSpeed names its folder in a checkpoint by its own count of steps.
            counted = {"global_steps": index.step, "global_samples": index.step * index.global_batch}
            for name in ENGINE_COUNTERS:
                setattr(trainer.model_wrapped, name, index.engine.get(name, counted.get(name, 0)))
        return [*self._lost, *restore_schedule(trainer, live, index)]

    def _restore_weights(self, stepped: Stepped) -> None:
        for part in stepped.parts:
            value, weight = read(self._weights[part.name]), self._live.parameters.held(part.name)
            put(weight, value)
            if stepped.is_copy:
                put(part.within(stepped.tensor), value)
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
                    put(held, read(self._stored[key_of(part.name, key)]))
        counters = max((parameter.counters for parameter in saved), key=lambda counts: counts.get("step", 0))
        if any(parameter.counters != counters for parameter in saved):
            sentence = "Parameters that had taken different numbers of steps now share the highest count."
            self._lost[sentence] = None
        state.update({key: counter(stepped, value) for key, value in counters.items()})
        # FSDP1 keeps no state for a parameter of which this rank holds nothing.
        if state and stepped.tensor.numel():
            stepped.optimizer.state[stepped.tensor] = state
