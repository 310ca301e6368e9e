"""FSDP's sharded state, in the format of torch.distributed.checkpoint.

`.metadata` lists each tensor's chunks with their offsets. Each chunk is a torch.save archive inside
one rank's .distcp file.
"""

from __future__ import annotations

import io
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from hf_safe_save.formats import bounded_json, inert_pickle
from hf_safe_save.formats.tensors import BITS, FROM_TORCH, LazyTensor, as_array, as_bytes, failing_checksums
from hf_safe_save.formats.torch_archive import MALFORMED, TorchFile, dimensions
from hf_safe_save.formats.weights import is_plain_name
from hf_safe_save.recovery.sources import Source, SourceKind, unusable

_MALFORMED = "Its files are not laid out as torch.distributed.checkpoint's are."


class _Chunk(NamedTuple):
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    path: Path
    start: int
    size: int


def _find(folder: Path) -> Iterator[Path]:
    if (shards := folder / "pytorch_model_fsdp_0").is_dir():
        yield shards


def _open(shards: Path) -> Source:
    index = shards / ".metadata"
    if not index.is_file():
        raise unusable(
            "It has no .metadata: the save did not finish, or a copy left out hidden files.", shards
        )
    data = bounded_json.read_bytes(index, inert_pickle.MAX_BYTES)
    try:
        metadata = inert_pickle.load(io.BytesIO(data), index).state
        return Source(shards, "FSDP's sharded state", dict(_tensors(metadata, shards)))
    except MALFORMED:
        raise unusable(_MALFORMED, shards) from None


def _tensors(metadata: dict[str, Any], shards: Path) -> Iterator[tuple[str, LazyTensor]]:
    places = {}
    for key, value in metadata["storage_data"].items():
        place = value.state
        if not is_plain_name(place["relative_path"]) or not isinstance(key.state["fqn"], str):
            raise unusable("Its .metadata names a file outside its folder.", shards)
        corner = dimensions(key.state.get("offset") or ())
        start, size = dimensions([place["offset"], place["length"]])
        places[key.state["fqn"], corner] = shards / place["relative_path"], start, size
    for name, entry in metadata["state_dict_metadata"].items():
        if not entry.name.endswith(".TensorStorageMetadata"):
            continue
        properties = entry.state["properties"].state
        named_type = properties["dtype"] if isinstance(properties, dict) else properties[0]
        dtype, shape = FROM_TORCH[named_type.name.removeprefix("torch.")], dimensions(entry.state["size"])
        boxes = {
            dimensions(c.state["offsets"]): dimensions(c.state["sizes"])
            for c in entry.state["chunks"]
            if all(dimensions(c.state["sizes"]))
        }
        chunks = [_Chunk(corner, sizes, *places[name, corner]) for corner, sizes in boxes.items()]
        # accelerate saves {"model": state_dict}.
        yield (
            name.removeprefix("model."),
            LazyTensor(dtype, shape, partial(_assemble, name, dtype, shape, chunks)),
        )


def _assemble(name: str, dtype: str, shape: tuple[int, ...], chunks: list[_Chunk]) -> memoryview:
    if not math.prod(shape):
        return memoryview(b"")
    gap = unusable(f"Its shards do not cover all of {name}.", chunks[0].path.parent if chunks else None)
    if sum(math.prod(chunk.shape) for chunk in chunks) != math.prod(shape):
        raise gap
    try:
        # Every chunk is found in its file before memory is taken for the size that .metadata claims.
        stored = []
        for chunk in chunks:
            file = TorchFile(chunk.path, chunk.start, chunk.size)
            tensor = file.tensor(file.root)
            if (
                not tensor
                or (tensor.dtype, tensor.shape) != (dtype, chunk.shape)
                or failing_checksums([tensor])
            ):
                raise unusable(f"Its part of {name} is damaged.", chunk.path)
            stored.append(tensor)
        joined, covered = numpy.empty(shape, f"<u{BITS[dtype] // 8}"), numpy.zeros(shape, bool)
        for chunk, tensor in zip(chunks, stored, strict=True):
            box = tuple(slice(at, at + n) for at, n in zip(chunk.corner, chunk.shape, strict=True))
            joined[box], covered[box] = as_array(tensor.read(), dtype, chunk.shape), True
    except MALFORMED:
        raise unusable(_MALFORMED, chunks[0].path.parent) from None
    if not covered.all():
        raise gap
    return as_bytes(joined)


FSDP_SHARDS = SourceKind(_find, _open, folder_prefixes=("pytorch_model_fsdp",))
