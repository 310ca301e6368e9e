"""Putting a checkpoint's weights and portable state into a model and its optimizer, with no collective.

A checkpoint of another model or optimizer is refused before anything is loaded. Then each rank reads one
tensor at a time, and keeps its own part.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from hf_safe_save.adapter.parameters import Parameters
from hf_safe_save.adapter.peft_root import find_roots
from hf_safe_save.backends.base import OptimizerShard
from hf_safe_save.distributed.coordinator import global_rank
from hf_safe_save.distributed.shards import LocalShard
from hf_safe_save.errors import fail, failure
from hf_safe_save.findings import Code, error, sample
from hf_safe_save.formats.optimizer_index import MASTER, WEIGHT, Index, key_of
from hf_safe_save.formats.tensors import TO_TORCH, StoredTensor
from hf_safe_save.formats.weights import open_tensors, tensors_of_state
from hf_safe_save.optimizer.live import LiveOptimizer, counter
from hf_safe_save.optimizer.settings import restore_settings
from hf_safe_save.storage import layout, names
from hf_safe_save.storage.layout import weights_in


class StateLoader:
    """Making one checks everything and changes nothing. The ranks agree on that before they call `load`."""

    def __init__(self, live: LiveOptimizer, checkpoint: Path, index: Index) -> None:
        require_model_fits(checkpoint, index, live.parameters)
        _require_optimizer_fits(checkpoint, index, live)
        saved = index.stepped()
        known = [s._replace(parts=[part for part in s.parts if part.name in saved]) for s in live.shards]
        self._live = live._replace(shards=[shard for shard in known if shard.parts])
        self._checkpoint, self._index = checkpoint, index
        self._stored = _portable_tensors(checkpoint, index)
        self._weights = _trained_weights(checkpoint, index, self._stored, self._live.groups())
        self._lost: list[str] = []

    def load(self) -> list[str]:
        """Gives a sentence for each thing that did not carry over."""
        for shard in self._live.shards:
            self._restore_weights(shard)
            self._restore_state(shard)
        if absent := _restore_wrapper(self._checkpoint, self._live.parameters, self._weights):
            self._lost.append(
                f"The checkpoint has no whole copy of {sample(absent)}, outside the PEFT model, which keep "
                "the values that this run gave them."
            )
        return [*dict.fromkeys(self._lost), *restore_settings(self._live, self._index)]

    def _restore_weights(self, shard: OptimizerShard) -> None:
        for part in shard.parts:
            value, weight = _read(self._weights[part.name]), self._live.parameters.local_shard(part.name)
            _put(weight, value)
            if shard.is_copy:
                _put(part.within(shard.tensor), value)
            if value.dtype.itemsize > shard.tensor.dtype.itemsize:
                self._lost.append(
                    f"Weights and optimizer state are rounded from {value.dtype} to {shard.tensor.dtype}."
                )

    def _restore_state(self, shard: OptimizerShard) -> None:
        saved = [self._index.parameters[part.name] for part in shard.parts]
        state: dict[str, Any] = {}
        dtype = torch.float32 if getattr(shard.optimizer, "fp32_optimizer_states", False) else None
        for part, parameter in zip(shard.parts, saved, strict=True):
            for key in sorted(parameter.tensors.keys() - {MASTER, WEIGHT}):
                if key not in state:
                    # Zero is also right for a parameter that has had no gradient yet.
                    state[key] = torch.zeros_like(shard.tensor, dtype=dtype)
                if (held := part.within(state[key])).local.numel():
                    _put(held, _read(self._stored[key_of(part.name, key)]))
        counters = max((parameter.counters for parameter in saved), key=lambda counts: counts.get("step", 0))
        if any(parameter.counters != counters for parameter in saved):
            self._lost.append(
                "Parameters that had taken different numbers of steps now share the highest count."
            )
        state.update({key: counter(shard, value) for key, value in counters.items()})
        # FSDP1 keeps no state for a parameter of which this rank holds nothing.
        if state and shard.tensor.numel():
            shard.optimizer.state[shard.tensor] = state


def load_weights(parameters: Parameters, checkpoint: Path, index: Index | None) -> list[str]:
    """Loads all that the adapters' files may lack, and no optimizer state.

    `index` is None without portable files. Gives the names of what training changes and no file holds.
    """
    weights = {}
    if index is not None:
        wanted = index.stepped().keys() & parameters.slots.keys()
        weights = _trained_weights(checkpoint, index, _portable_tensors(checkpoint, index), wanted)
    for name, stored in weights.items():
        _put(parameters.local_shard(name), _read(stored))
    return [
        name
        for name in _restore_wrapper(checkpoint, parameters, weights)
        if parameters.local_shard(name).trainable or not parameters.slots[name].is_parameter
    ]


def require_model_fits(checkpoint: Path, index: Index, parameters: Parameters) -> None:
    """Needs no optimizer, and works before and after the model is sharded."""
    live = {name: parameters.local_shard(name) for name in parameters.names}
    trained = index.stepped()
    misfits = {
        "were trained, and the model does not have them": [name for name in trained if name not in live],
        "are trainable now, and were not then": [
            name for name, held in live.items() if held.trainable and name not in index.parameters
        ],
        "have another shape than they had": [
            f"{name} {list(saved.shape)} -> {list(live[name].shape)}"
            for name, saved in trained.items()
            if name in live and live[name].shape != saved.shape
        ],
    }
    advice = (
        "Nothing was loaded. Build the model as the saved run did: base model, adapter config and vocabulary."
    )
    _refuse(checkpoint, "model", misfits, advice)


def _require_optimizer_fits(checkpoint: Path, index: Index, live: LiveOptimizer) -> None:
    advice = "Its state was not loaded. Set the optimizer up as the saved run did."
    if live.family != index.optimizer:
        message = (
            f"The checkpoint has the state of {index.optimizer}, and this run's optimizer is "
            f"{type(live.inner).__name__} ({live.family}). {advice}"
        )
        raise failure(error(Code.CHECKPOINT_MISFIT, message, file=checkpoint))
    stepped, saved = live.groups(), index.stepped()
    # DeepSpeed leaves frozen parameters out of the optimizer, and torch does not.
    trainable = {name for name in {*stepped, *saved} if live.parameters.local_shard(name).trainable}
    misfits = {
        "were in the optimizer, and are not now": [
            name for name in saved if name not in stepped and (name in trainable or saved[name].tensors)
        ],
        "are in the optimizer now, and were not then": [
            name for name in stepped if name not in saved and name in trainable
        ],
    }
    _refuse(checkpoint, "optimizer", misfits, advice)


def _refuse(checkpoint: Path, subject: str, misfits: Mapping[str, list[str]], advice: str) -> None:
    findings = [
        error(
            Code.CHECKPOINT_MISFIT,
            f"The checkpoint does not fit the {subject}: {len(names)} parameters {reason}. {advice}",
            file=checkpoint,
            tensors=names,
        )
        for reason, names in misfits.items()
        if names
    ]
    if findings:
        raise failure(*findings)


def _portable_tensors(checkpoint: Path, index: Index) -> dict[str, StoredTensor]:
    files = (checkpoint / names.PORTABLE / file.name for file in index.files)
    return {key: tensor for file in files for key, tensor in open_tensors(file).tensors.items()}


def _trained_weights(
    checkpoint: Path, index: Index, stored: Mapping[str, StoredTensor], wanted: Iterable[str]
) -> dict[str, StoredTensor]:
    """The most exact copy of each: a master, else the weight, wherever the index says that it is."""
    adapters: dict[str, dict[str, StoredTensor]] = {}
    weights = {}
    for name in wanted:
        saved = index.parameters[name]
        found = stored.get(key_of(name, MASTER)) or stored.get(key_of(name, WEIGHT))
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


def _restore_wrapper(checkpoint: Path, parameters: Parameters, done: Collection[str]) -> list[str]:
    """Loads what a module around the PEFT model has of its own, from the Trainer's file of its state.

    Gives the names that are neither `done` nor in that file.
    """
    inside = tuple(f"{root.path}." if root.path else "" for root in find_roots(parameters.modules[0]))
    own = {slot.source for slot in parameters.slots.values()} - set(done)
    own = {name for name in own if not name.startswith(inside)}
    files = layout.full_model_files(checkpoint) if own else []
    saved = tensors_of_state(files[0]) if files else {}
    for name, slot in parameters.slots.items():
        # Of tied tensors, the file may have any one name.
        if slot.source in own and name in saved and saved[name].shape == parameters.local_shard(name).shape:
            _put(parameters.local_shard(name), _read(saved[name]))
            own.remove(slot.source)
    return sorted(own)


def _read(stored: StoredTensor) -> torch.Tensor:
    dtype = getattr(torch, TO_TORCH[stored.dtype])
    if not stored.size:
        return torch.empty(stored.shape, dtype=dtype, device="cpu")
    return torch.frombuffer(stored.read(), dtype=dtype).view(stored.shape)


def _put(held: LocalShard, value: torch.Tensor) -> None:
    held.assign(value, global_rank())
