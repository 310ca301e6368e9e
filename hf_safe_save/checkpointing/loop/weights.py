"""A plain loop's weights outside its adapters: all of a model without any, or a head beside a PEFT model."""

from __future__ import annotations

import copy
import functools
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from hf_safe_save.adapter.peft_root import find_roots, plain_class, unwrap
from hf_safe_save.adapter.save import can_generate
from hf_safe_save.checkpointing import divergence
from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.checkpointing.full_model import load_weights
from hf_safe_save.checkpointing.store.part import Checkpoint, Part
from hf_safe_save.distributed import host_memory
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.distributed.gather import Gather
from hf_safe_save.distributed.shards import LocalShard
from hf_safe_save.distributed.staging import Staging, now_or_later
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.safetensors import write_tensors
from hf_safe_save.formats.seal import MODEL, Seal
from hf_safe_save.formats.tensors import TensorInfo
from hf_safe_save.formats.weights import model_weights_in
from hf_safe_save.optimizer.live import Parameters
from hf_safe_save.optimizer.save import MAX_FILE_BYTES
from hf_safe_save.storage import names


class Weights(Part):
    """In the files that transformers has for a model. Its `from_pretrained` loads one without adapters."""

    name = MODEL

    def __init__(self, run: RunContext) -> None:
        self._run, self._has_exploded = run, False

    def write(self, checkpoint: Checkpoint) -> None:
        self._has_exploded = divergence.require_finite(self._run, checkpoint.coordinator)
        self.files = write_weights(self._run, checkpoint.coordinator, checkpoint.folder, checkpoint.staging)

    def describe(self, seal: Seal) -> Seal:
        return replace(seal, has_exploded=self._has_exploded)

    def restore(self, folder: Path, coordinator: Coordinator) -> None:
        folder /= _home(self._run)
        stored = {name: tensor.shape for name, tensor in model_weights_in(folder).items()}
        live = {name: held.shape for name, held in own_tensors(self._run).items()}
        if misfits := sorted({name for name, _ in stored.items() ^ live.items()}):
            message = "The checkpoint is of another model, whose tensors have other names or shapes."
            raise fail(Code.MODEL_CHANGED, message, file=folder, tensors=misfits)
        load_weights(self._run.model, folder)


def own_tensors(run: RunContext) -> dict[str, LocalShard]:
    """Under each of their names, so that a plain `load_state_dict` takes tied ones too."""
    inside = tuple(f"{root.path}." if root.path else "" for root in find_roots(run.model))
    if "" in inside:
        return {}
    parameters = Parameters(run.model)
    return {name: parameters.local_shard(name) for name in parameters.slots if not name.startswith(inside)}


def write_weights(
    run: RunContext, coordinator: Coordinator, folder: Path, staging: Staging | None
) -> list[str]:
    """All ranks call this. A sharded model comes to the writer one file at a time. Gives the files' names."""
    folder /= _home(run)
    files: list[dict[str, LocalShard]] = [{}]
    filled = 0
    for name, held in coordinator.agree(lambda: own_tensors(run)).items():
        if filled and filled + held.size > MAX_FILE_BYTES:
            files, filled = [*files, {}], 0
        files[-1][name], filled = held, filled + held.size
    coordinator.agree(lambda: folder.mkdir(parents=True, exist_ok=True) if run.writes else None)
    size = sum(held.size for file in files for held in file.values())
    if staging and not coordinator.from_leader(functools.partial(staging.has_room, size)):
        run.warn_of_foreground("the host has too little free memory for a copy", "The weights are")
        staging = None
    stems = [f"model-{n + 1:05}-of-{len(files):05}" for n in range(len(files))] if files[1:] else ["model"]
    named = {f"{stem}.safetensors": file for stem, file in zip(stems, files, strict=True)}

    def write(gather: Gather, name: str) -> None:
        if data := {key: array.data for key, array in gather.finish().items()}:
            tensors = [
                TensorInfo(key, host_memory.dtype_name(t.dtype), t.shape) for key, t in named[name].items()
            ]
            now_or_later(staging, lambda: write_tensors(folder / name, tensors, data))

    for name, file in named.items():
        gather = coordinator.agree(functools.partial(Gather, file, coordinator.rank, run.writes, staging))
        gather.run([coordinator.leader])
        coordinator.agree(functools.partial(write, gather, name))
        # Its memory goes before the next file's is taken.
        del gather
    index = ["model.safetensors.index.json"] if files[1:] else []

    def describe() -> None:
        placed = {key: name for name, file in named.items() for key in file}
        for name in index:
            (folder / name).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": placed}))
        if isinstance(model := unwrap(run.model), PreTrainedModel) and not run.targets:
            _save_configs(model, folder, next(iter(files[0].values())).dtype)

    coordinator.agree(describe if run.writes else lambda: None)
    return [(_home(run) / name).as_posix() for name in (*named, *index)]


def _home(run: RunContext) -> Path:
    """Beside an adapter, they would be taken for a full model."""
    return Path("other_weights" if run.targets else ".")


def _save_configs(model: Any, folder: Path, dtype: Any) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [plain_class(model).__name__]
    setattr(config, "dtype" if "dtype" in vars(config) else "torch_dtype", dtype)
    config.save_pretrained(folder)
    if can_generate(model):
        # One that transformers finds inconsistent must not cost a checkpoint.
        model.generation_config.to_json_file(folder / names.GENERATION_CONFIG)
