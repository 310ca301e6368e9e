"""DeepSpeed's global_step folders.

The model state names the trained parameters and gives their shapes and live types. Under ZeRO-1 and -2
it holds their values too. Otherwise those are in each rank's optimizer state, as flat master weights:

    ZeRO-3     each parameter is cut into equal slices; a rank's vector is its slice of each, in order
    ZeRO-1, 2  a group's parameters are joined into one vector; each rank has one stretch of it
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from hf_safe_save.findings import Code, Finding, sample, warning
from hf_safe_save.formats import bounded_json
from hf_safe_save.formats.inert_pickle import Named
from hf_safe_save.formats.tensors import BITS, LazyTensor, StoredTensor, can_cast, cast
from hf_safe_save.formats.torch_archive import MALFORMED, TorchFile, dimensions
from hf_safe_save.formats.trainer_state import read_history
from hf_safe_save.recovery.sources import Source, SourceKind, unusable
from hf_safe_save.storage import layout

_TAG = re.compile(r"global_step([0-9]+)")
_OPTIMIZER_STATE = re.compile(r"(?:bf16_)?zero_pp_rank_([0-9]+)_mp_rank_00_optim_states\.pt")

Shapes = dict[str, tuple[int, ...]]
# A parameter's name, with its shape and the parts of the shards that hold it.
Located = tuple[str, tuple[tuple[int, ...], list[StoredTensor]]]


def _tags(folder: Path) -> dict[int, Path]:
    return {int(match[1]): path for path in folder.iterdir() if (match := _TAG.fullmatch(path.name))}


def _find(folder: Path) -> Iterator[Path]:
    """The newest tag stands for all in the folder: `_open` chooses among them."""
    if tags := _tags(folder):
        yield tags[max(tags)]


def _open(newest: Path) -> Source:
    shards, caveats = _of_this_step(newest.parent)
    try:
        return _read(shards)._replace(caveats=tuple(caveats))
    except MALFORMED:
        raise unusable("Its files are not laid out as DeepSpeed's ZeRO checkpoints are.", shards) from None


def _of_this_step(folder: Path) -> tuple[Path, list[Finding]]:
    tags, step = _tags(folder), read_history(folder).step
    if step in tags:
        return tags[step], []
    latest = folder / "latest"
    named = bounded_json.read_bytes(latest, 200).decode(errors="replace").strip() if latest.is_file() else ""
    number = next((number for number, path in tags.items() if path.name == named), None)
    if step is None and (number is not None or len(tags) == 1):
        return tags[max(tags) if number is None else number], []
    # DeepSpeed's count falls a little behind the Trainer's when an epoch ends within an accumulation.
    lags = number is not None and step is not None and 0.8 * step <= number < step
    if number is None or not lags or (layout.folder_above(folder) / f"checkpoint-{number}").exists():
        raise unusable(
            f"DeepSpeed's files are of step {sample(sorted(map(str, tags)))}, not of this one.", folder
        )
    message = f"DeepSpeed counts {number} steps and the Trainer {step}. The file `latest` names these shards."
    return tags[number], [warning(Code.RECOVERED, message, file=tags[number])]


def _read(shards: Path) -> Source:
    states = sorted(shards.glob("*mp_rank_*_model_states.pt"))
    if not states:
        raise unusable("DeepSpeed's model state, which names the parameters, is missing.", shards)
    if any("mp_rank_00_" not in path.name for path in states):
        raise unusable("The model was split by DeepSpeed's tensor, pipeline or expert parallelism.", shards)
    model = TorchFile(states[0])
    live = {name: t for name, value in (model.root["module"] or {}).items() if (t := model.tensor(value))}
    groups = model.root.get("param_shapes") or []
    groups = [groups] if isinstance(groups, dict) else groups
    trained = [{name: dimensions(shape) for name, shape in group.items()} for group in groups]
    if not all(isinstance(name, str) for name in chain(live, *trained)):
        raise ValueError("a name is not text")
    tensors = {name: LazyTensor.of(tensor) for name, tensor in live.items()}
    is_unsharded = not states[0].name.startswith("zero_pp_rank_") and all(
        name in live and live[name].shape == shape for group in trained for name, shape in group.items()
    )
    if is_unsharded:
        return Source(shards, "DeepSpeed's model state", tensors, trained=frozenset(chain(*trained)))

    stage, ranks = _optimizer_states(shards)
    masters = dict(_slices_of_stage_3(ranks, trained) if stage == 3 else _stretches(ranks, trained))
    for name, (shape, parts) in masters.items():
        dtype = live[name].dtype if name in live else _configured_type(model.root)
        if not all(can_cast(part.dtype, dtype) for part in parts):
            raise unusable(
                f"{name} has the type {dtype}, which cannot be rebuilt from master weights.", shards
            )
        tensors[name] = LazyTensor(dtype, shape, partial(_join, parts, dtype), tuple(parts))
    frozen = dict(_frozen_of_stage_3(model, len(ranks))) if stage == 3 else {}
    tensors.update(frozen)
    for alias, name in dict(model.root.get("shared_params") or {}).items():
        if isinstance(alias, str) and (name in masters or name in frozen):
            tensors[alias] = tensors[name]
    count = f"{len(ranks)} rank{'s' if len(ranks) > 1 else ''}"
    description = f"DeepSpeed's ZeRO-{stage} shards of {count} (rounded to the live model's types)"
    return Source(shards, description, tensors, trained=frozenset(masters))


def _optimizer_states(shards: Path) -> tuple[int, list[TorchFile]]:
    paths = {
        int(match[1]): path for path in shards.iterdir() if (match := _OPTIMIZER_STATE.fullmatch(path.name))
    }
    if not paths:
        raise unusable("DeepSpeed's optimizer shards, which hold the weights, have been deleted.", shards)
    first = TorchFile(paths[min(paths)])
    state = first.root["optimizer_state_dict"]
    count, stage = state["partition_count"], state.get("zero_stage", 1)
    world_size = max(map(_whole_number, count)) if isinstance(count, list) else _whole_number(count)
    if missing := [str(rank) for rank in range(min(world_size, 100_000)) if rank not in paths]:
        raise unusable(
            f"The shards of rank {sample(missing)} of {world_size} are missing. If each node had a disk of "
            "its own, copy every node's files into this folder.",
            shards,
        )
    stage = _whole_number(stage.arguments[0] if isinstance(stage, Named) else stage)
    return stage, [first, *(TorchFile(paths[rank]) for rank in range(1, world_size))]


def _whole_number(value: Any) -> int:
    if type(value) is not int or value < 1:
        raise ValueError("not a count")
    return value


def _vectors(rank: TorchFile, key: str) -> list[StoredTensor]:
    vectors = [rank.tensor(value) for value in rank.root["optimizer_state_dict"][key]]
    flat = [vector for vector in vectors if vector and len(vector.shape) == 1 and vector.strides is None]
    if len(flat) < len(vectors):
        raise unusable("The master weights are not in the shard, as happens with NVMe offload.", rank.path)
    return flat


def _slices_of_stage_3(ranks: list[TorchFile], groups: list[Shapes]) -> Iterator[Located]:
    vectors = [_vectors(rank, "fp32_flat_groups") for rank in ranks]
    offset = 0
    for name, shape in (entry for group in groups for entry in group.items()):
        count = math.prod(shape)
        width = -(-count // len(ranks))
        # The last slices end in padding, or are nothing else.
        lengths = (min(width, count - index * width) for index in range(len(ranks)))
        yield (
            name,
            (shape, [p for own, n in zip(vectors, lengths, strict=True) for p in _cut(own, offset, n)]),
        )
        offset += width
    if any(sum(vector.shape[0] for vector in own) != offset for own in vectors):
        raise unusable("The shards' sizes do not add up to the parameters' sizes.", ranks[0].path.parent)


def _frozen_of_stage_3(first: TorchFile, world_size: int) -> Iterator[tuple[str, LazyTensor]]:
    """Each rank's model state has its slices of them, unless the Trainer took the model for a PeftModel."""
    shapes = first.root.get("frozen_param_shapes")
    paths = [first.path.with_name(f"zero_pp_rank_{r}_mp_rank_00_model_states.pt") for r in range(world_size)]
    if not shapes or not all(path.is_file() for path in paths):
        return
    states = [first if path == first.path else TorchFile(path) for path in paths]
    for name, size in shapes.items():
        slices = [state.tensor(state.root["frozen_param_fragments"][name]) for state in states]
        flat = [part for part in slices if part and len(part.shape) == 1 and part.strides is None]
        shape = dimensions(size)
        count = math.prod(shape)
        if isinstance(name, str) and len(flat) == world_size and count:
            parts, dtype = _cut(flat, 0, count), flat[0].dtype
            yield name, LazyTensor(dtype, shape, partial(_join, parts, dtype), tuple(parts))


def _stretches(ranks: list[TorchFile], groups: list[Shapes]) -> Iterator[Located]:
    vectors = [_vectors(rank, "single_partition_of_fp32_groups") for rank in ranks]
    paddings = ranks[0].root["optimizer_state_dict"].get("param_alignment_paddings")
    for index, group in enumerate(groups):
        joined, offset = [own[index] for own in vectors], 0
        gaps = [dimensions([gap])[0] for gap in paddings[index]] if paddings else [0] * len(group)
        for (name, shape), gap in zip(group.items(), gaps, strict=True):
            yield name, (shape, _cut(joined, offset, math.prod(shape)))
            offset += math.prod(shape) + gap
        # The vector is padded to a multiple of twice the number of ranks.
        if abs(sum(vector.shape[0] for vector in joined) - offset) >= 2 * len(ranks):
            raise unusable("The shards' sizes do not add up to the parameters' sizes.", ranks[0].path.parent)


def _cut(vectors: Sequence[StoredTensor], offset: int, count: int) -> list[StoredTensor]:
    """`count` elements from `offset` on, of the vectors laid end to end."""
    parts = []
    for vector in vectors:
        taken = min(count, vector.shape[0] - offset)
        if taken > 0:
            parts.append(
                vector._replace(start=vector.start + offset * BITS[vector.dtype] // 8, shape=(taken,))
            )
            count -= taken
        offset = max(0, offset - vector.shape[0])
    if count > 0:
        raise ValueError("past the end of the shard")
    return parts


def _join(parts: list[StoredTensor], dtype: str) -> memoryview:
    return memoryview(b"".join(cast(part.read(), part.dtype, dtype) for part in parts))


def _configured_type(state: dict[str, Any]) -> str:
    """For a model whose state_dict was overridden, so that DeepSpeed saved no tensor under this name."""
    config = state.get("ds_config") or {}
    for section, dtype in (("bf16", "BF16"), ("bfloat16", "BF16"), ("fp16", "F16")):
        if (config.get(section) or {}).get("enabled") is True:
            return dtype
    return "F32"


ZERO_SHARDS = SourceKind(_find, _open, folder_prefixes=("global_step",))
