"""Writing a safetensors file with its digests, and reading the digests of one.

We write the format ourselves: the library's writer renames before anything is synced or proven, sets
mode 0600, fails on mounts without chmod, and puts the metadata in random order.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import xxhash

from hf_safe_save.disk import names
from hf_safe_save.disk.atomic import READ_BLOCK, Transaction, write_eagerly
from hf_safe_save.disk.digests import DigestRecord
from hf_safe_save.disk.header import Header, encode_header, read_header
from hf_safe_save.disk.tensors import BITS, TensorInfo
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code


def weights_in(folder: Path) -> Path | None:
    """The file that PEFT would load from `folder`."""
    candidates = (folder / name for name in (names.WEIGHTS, names.PICKLED_WEIGHTS))
    return next((path for path in candidates if path.exists()), None)


def stage_weights(
    transaction: Transaction, path: Path, record: DigestRecord, data: Mapping[str, bytes | memoryview]
) -> None:
    """`data` has the bytes of each tensor in `record`, against whose digests the file is read back."""
    # Widest type first keeps every tensor aligned.
    tensors = sorted(record.tensors, key=lambda tensor: (-BITS[tensor.dtype], tensor.name))
    header = encode_header(tensors, record.to_metadata())

    def write(file: BinaryIO) -> None:
        write_eagerly(file, [header, *(data[tensor.name] for tensor in tensors)])

    def prove(temporary: Path) -> None:
        with open(temporary, "rb") as file:
            same_header = file.read(len(header)) == header
            wrong = [t.name for t, found in zip(tensors, _hash(file, tensors), strict=True) if found != t]
            too_long = bool(file.read(1))
        if wrong or too_long or not same_header:
            raise fail(
                Code.READ_BACK_DIFFERS,
                "The bytes read back are not those that were written, so the file was not replaced. "
                "The storage is faulty: use another.",
                file=path,
                tensors=wrong,
            )

    transaction.stage(path, write, prove)


def read_digests(path: Path) -> Header:
    """The header of `path`, with each tensor's digest computed from its bytes."""
    with open(path, "rb") as file:
        header = read_header(file, path)
        return header._replace(tensors=_hash(file, header.tensors))


def _hash(file: BinaryIO, tensors: list[TensorInfo]) -> list[TensorInfo]:
    block = memoryview(bytearray(READ_BLOCK))
    hashed = []
    for tensor in tensors:
        digest, left = xxhash.xxh3_64(), tensor.size
        while left and (count := file.readinto(block[:left])):  # type: ignore[attr-defined]
            digest.update(block[:count])
            left -= count
        hashed.append(TensorInfo(tensor.name, tensor.dtype, tensor.shape, digest.hexdigest()))
    return hashed
