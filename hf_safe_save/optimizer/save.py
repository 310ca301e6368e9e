"""Adding portable/ to a checkpoint. Every rank calls this, and goes through these steps:

1. Describe the state that it has of each parameter. The ranks agree on the union.
2. For each file in turn: gather its tensors, which a writer writes, syncs and reads back.
3. A writer writes the index.

With a `Staging`, the tensors are gathered into it, and the writing is left with it.
"""

from __future__ import annotations

import copy
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hf_safe_save.backends.base import OptimizerShard
from hf_safe_save.distributed import host_memory
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.distributed.gather import Gather
from hf_safe_save.distributed.shards import LocalShard
from hf_safe_save.distributed.staging import Staging, now_or_later
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.formats import optimizer_index as on_disk
from hf_safe_save.formats.optimizer_index import MASTER, WEIGHT, File, Index, Parameter, key_of
from hf_safe_save.formats.safetensors import write_tensors
from hf_safe_save.formats.tensors import TensorInfo
from hf_safe_save.optimizer.live import COUNTERS, LiveOptimizer
from hf_safe_save.optimizer.settings import (
    describe_engine,
    describe_groups,
    describe_loss_scale,
    describe_scheduler,
)
from hf_safe_save.storage import names
from hf_safe_save.storage.atomic import digest_of

# Also bounds a writer's extra memory. A larger tensor gets a file of its own.
MAX_FILE_BYTES = 1_000_000_000


class _Contents(NamedTuple):
    """`parameters` places its tensors in `files`, which has what this rank holds of them."""

    parameters: dict[str, Parameter]
    files: list[dict[str, LocalShard]]


def require_savable(live: LiveOptimizer) -> None:
    """Raises now what the first save would raise. Each rank calls this by itself."""
    json.dumps([describe_groups(live), describe_scheduler(live)])


def save_state(
    coordinator: Coordinator,
    live: LiveOptimizer,
    checkpoint: Path,
    in_adapters: Mapping[str, tuple[str, str]],
    *,
    step: int,
    run_id: str,
    writes: bool,
    staging: Staging | None = None,
) -> None:
    """`in_adapters` has the folder and key of each tensor that an adapter's file holds as it is, by name."""
    outlines, writers = coordinator.decide(lambda: [_summary(live), writes, _outlines(live)], _unite)
    # A rank on its own is not always rank 0.
    writers = writers if coordinator.size > 1 else [coordinator.rank] * writes
    contents = coordinator.agree(lambda: _lay_out(live, outlines, in_adapters))
    folder = checkpoint / names.PORTABLE
    written: list[File] = []
    for place, held in enumerate(contents.files):
        gather = coordinator.agree(functools.partial(Gather, held, coordinator.rank, writes, staging))
        gather.run(writers)
        path = folder / on_disk.file_name(place)
        coordinator.agree(functools.partial(_write, gather, held, path, written, staging))
        # Its memory goes before the next file's is taken.
        del gather

    def finish(index: Index) -> None:
        on_disk.write_index(checkpoint, index)
        for path in folder.iterdir():
            if on_disk.FILE_NAME.fullmatch(path.name) and path.name not in {file.name for file in written}:
                path.unlink(missing_ok=True)

    def describe() -> None:
        index = _index(live, step, run_id, written, contents.parameters)
        now_or_later(staging, lambda: finish(index))

    coordinator.agree(describe if writes else lambda: None)


def _summary(live: LiveOptimizer) -> str:
    return digest_of(json.dumps([live.family, *live.groups().items()]).encode())


def _outlines(live: LiveOptimizer) -> dict[str, list[int]]:
    """Each distinct outline of a state, as JSON, with the places of the optimizer's shards that have it."""
    outlines: dict[str, list[int]] = {}
    for place, shard in enumerate(live.shards):
        if state := _state_of(shard):
            outline = {key: _outline_of(shard, key, value) for key, value in sorted(state.items())}
            outlines.setdefault(json.dumps(outline), []).append(place)
    return outlines


def _state_of(shard: OptimizerShard) -> dict[str, Any]:
    state = shard.optimizer.state.get(shard.tensor, {})
    return {key: value for key, value in state.items() if value is not None}


def _outline_of(shard: OptimizerShard, key: str, value: Any) -> float | str:
    """A counter's value, or a tensor's type."""
    if key in COUNTERS:
        return float(value)
    if not torch.is_tensor(value) or key in (MASTER, WEIGHT):
        message = f"portable=True cannot carry the entry {key!r} of the optimizer's state."
        raise fail(Code.UNSUPPORTED_SETUP, message, tensors=[part.name for part in shard.parts])
    return str(value.dtype).removeprefix("torch.")


def _unite(answers: list[Any]) -> tuple[dict[str, list[int]], list[int]]:
    """FSDP1 leaves a rank without state for the parameters of which it holds nothing."""
    if any(summary != answers[0][0] for summary, *_ in answers):
        message = "The ranks' optimizers hold different parameters, so there is no one state to save."
        raise fail(Code.RANKS_DISAGREE, message)
    first: dict[int, str] = {}
    for *_, outlines in answers:
        for outline, places in outlines.items():
            first.update({place: outline for place in places if place not in first})
    united: dict[str, list[int]] = {}
    for place, outline in first.items():
        united.setdefault(outline, []).append(place)
    return united, [rank for rank, (_, writes, _) in enumerate(answers) if writes]


def _lay_out(
    live: LiveOptimizer, outlines: dict[str, list[int]], in_adapters: Mapping[str, tuple[str, str]]
) -> _Contents:
    outline_at = {place: json.loads(outline) for outline, places in outlines.items() for place in places}
    # Of tied parameters, the adapter's file may have any one name.
    by_source: dict[str, tuple[str, str]] = {}
    for name, where in in_adapters.items():
        if slot := live.parameters.slots.get(name):
            by_source.setdefault(slot.source, where)
    parameters: dict[str, Parameter] = {}
    files: list[dict[str, LocalShard]] = []
    filled = 0
    for place, shard in enumerate(live.shards):
        outline, own = outline_at.get(place, {}), _state_of(shard)
        counters = {key: value for key, value in outline.items() if key in COUNTERS}
        state = {
            key: own[key] if key in own else torch.zeros_like(shard.tensor, dtype=getattr(torch, dtype))
            for key, dtype in outline.items()
            if key not in COUNTERS
        }
        for part in shard.parts:
            weight, adapter = live.parameters.local_shard(part.name), None
            # An optimizer made from `model.parameters()` has the frozen base too.
            if not (weight.trainable or outline or part.name in by_source):
                continue
            tensors = {key: part.within(tensor) for key, tensor in state.items()}
            if shard.is_copy and shard.tensor.dtype != weight.dtype:
                tensors[MASTER] = part.within(shard.tensor)
            elif (adapter := by_source.get(part.name)) is None:
                tensors[WEIGHT] = weight
            places = {}
            for key, held in tensors.items():
                if not files or filled + held.size > MAX_FILE_BYTES:
                    files.append({})
                    filled = 0
                files[-1][key_of(part.name, key)] = held
                filled += held.size
                places[key] = len(files) - 1
            parameters[part.name] = Parameter(weight.shape, shard.group, counters, places, adapter)
    for name in live.parameters.names:
        if name not in parameters and (held := live.parameters.local_shard(name)).trainable:
            parameters[name] = Parameter(held.shape, None, {}, {}, None)
    return _Contents(parameters, files)


def _write(
    gather: Gather, held: dict[str, LocalShard], path: Path, written: list[File], staging: Staging | None
) -> None:
    """Adds the file to `written` once it is on the disk."""
    if data := {key: array.data for key, array in gather.finish().items()}:
        tensors = [TensorInfo(key, host_memory.dtype_name(t.dtype), t.shape) for key, t in held.items()]
        now_or_later(staging, lambda: written.append(File(path.name, *write_tensors(path, tensors, data))))


def _index(
    live: LiveOptimizer, step: int, run_id: str, files: list[File], parameters: dict[str, Parameter]
) -> Index:
    return Index(
        step=step,
        run_id=run_id,
        backend=live.loop.backend.name,
        world_size=live.loop.backend.setup.world_size,
        global_batch=live.loop.global_batch,
        optimizer=live.family,
        # They may hold the optimizer's and the scheduler's own lists.
        groups=copy.deepcopy(describe_groups(live)),
        scheduler=copy.deepcopy(describe_scheduler(live)),
        loss_scale=describe_loss_scale(live),
        engine=describe_engine(live),
        files=files,
        parameters=parameters,
        steps_per_epoch=live.loop.steps_per_epoch,
    )
