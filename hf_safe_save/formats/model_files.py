"""Writes a full model's weights as transformers reads them, one tensor at a time."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from hf_safe_save.formats.safetensors import stream_tensors
from hf_safe_save.formats.tensors import TensorInfo
from hf_safe_save.storage import atomic

SHARD_BYTES = 2_000_000_000
ONE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"


def write_model(
    folder: Path, tensors: Sequence[TensorInfo], bytes_of: Callable[[str], memoryview]
) -> dict[str, tuple[int, str]]:
    """Gives the size and the digest of each shard, as read back.

    `bytes_of` is asked once for each tensor, in the given order if wider types come before narrower ones.
    """
    shards = list(_shards(tensors))
    files = [f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors" for number in range(len(shards))]
    written = {}
    for name, shard in zip(files if len(shards) > 1 else [ONE_FILE], shards, strict=True):
        with atomic.Transaction() as transaction:
            written[name] = stream_tensors(transaction, folder / name, shard, bytes_of)
            transaction.commit()
    if len(shards) > 1:
        index = {
            "metadata": {"total_size": sum(tensor.size for tensor in tensors)},
            "weight_map": {t.name: name for name, shard in zip(files, shards, strict=True) for t in shard},
        }
        atomic.write_bytes(folder / INDEX, json.dumps(index, indent=2, sort_keys=True).encode())
    return written


def _shards(tensors: Iterable[TensorInfo]) -> Iterator[list[TensorInfo]]:
    shard: list[TensorInfo] = []
    size = 0
    for tensor in tensors:
        if shard and size + tensor.size > SHARD_BYTES:
            yield shard
            shard, size = [], 0
        shard.append(tensor)
        size += tensor.size
    yield shard
