"""Writes a full model's weights as transformers reads them, one tensor at a time."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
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
    with contextlib.ExitStack() as transactions, ThreadPoolExecutor(1, "hf_safe_save disk") as pool:
        # A shard is synced and read back while the next one is made.
        committing = pool.submit(lambda: None)
        for name, shard in zip(files if len(shards) > 1 else [ONE_FILE], shards, strict=True):
            transaction = transactions.enter_context(atomic.Transaction())
            written[name] = stream_tensors(transaction, folder / name, shard, bytes_of)
            committing.result()
            committing = pool.submit(transaction.commit)
        committing.result()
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
