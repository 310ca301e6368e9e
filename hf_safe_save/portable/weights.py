"""Putting a checkpoint's weights into a model that another backend holds, on one rank, with no collective."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import torch

from hf_safe_save.disk import layout, names
from hf_safe_save.disk.stored import StoredTensor
from hf_safe_save.disk.tensor_files import open_tensors
from hf_safe_save.disk.tensors import FROM_TORCH
from hf_safe_save.disk.weights import weights_in
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.model_weights import tensors_of_state
from hf_safe_save.live.backends.held import Held
from hf_safe_save.live.pulse import global_rank
from hf_safe_save.live.restore import assign
from hf_safe_save.live.tree import find_hosts
from hf_safe_save.portable.index import MASTER, WEIGHT, Index, key_of
from hf_safe_save.portable.stepped import Parameters

_DTYPES = {stored: name for name, stored in FROM_TORCH.items()}


def portable_tensors(checkpoint: Path, index: Index) -> dict[str, StoredTensor]:
    files = (checkpoint / names.PORTABLE / file.name for file in index.files)
    return {key: tensor for file in files for key, tensor in open_tensors(file).tensors.items()}


def trained_weights(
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


def restore_wrapper(checkpoint: Path, parameters: Parameters, done: Collection[str]) -> list[str]:
    """Loads what a module around the PEFT model has of its own, from the Trainer's file of its state.

    Gives the names that are neither `done` nor in that file.
    """
    inside = tuple(f"{host.path}." if host.path else "" for host in find_hosts(parameters.modules[0]))
    own = {slot.source for slot in parameters.slots.values()} - set(done)
    own = {name for name in own if not name.startswith(inside)}
    files = layout.full_model_files(checkpoint) if own else []
    saved = tensors_of_state(files[0]) if files else {}
    for name, slot in parameters.slots.items():
        # Of tied tensors, the file may have any one name.
        if slot.source in own and name in saved and saved[name].shape == parameters.held(name).shape:
            put(parameters.held(name), read(saved[name]))
            own.remove(slot.source)
    return sorted(own)


def read(stored: StoredTensor) -> torch.Tensor:
    dtype = getattr(torch, _DTYPES[stored.dtype])
    if not stored.size:
        return torch.empty(stored.shape, dtype=dtype, device="cpu")
    return torch.frombuffer(stored.read(), dtype=dtype).view(stored.shape)


def put(held: Held, value: torch.Tensor) -> None:
    assign(held, value, global_rank())
