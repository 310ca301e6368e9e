"""Reading and writing safetensors: an 8-byte length, a header in JSON, then the tensors back to back.

We write the format ourselves: the library's writer renames before anything is synced or proven, sets
mode 0600, fails on mounts without chmod, and puts the metadata in random order.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import xxhash

from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code, size_text
from hf_safe_save.formats import bounded_json
from hf_safe_save.formats.digests import DigestRecord
from hf_safe_save.formats.tensors import BITS, TensorInfo, check_names
from hf_safe_save.storage.atomic import READ_BLOCK, Transaction, write_eagerly

# safetensors' own limit.
MAX_HEADER_BYTES = 100_000_000
MAX_DIMENSIONS = 64


class Header(NamedTuple):
    """`tensors` are in file order: the first starts at `data_start`, and each follows the last."""

    tensors: list[TensorInfo]
    metadata: dict[str, str]
    data_start: int


def read_header(file: BinaryIO, path: Path, *, allow_cut_short: bool = False) -> Header:
    """Reads from the start of `file` up to the tensors. Refuses what safetensors would refuse."""
    size = os.fstat(file.fileno()).st_size
    if size == 0:
        raise fail(
            Code.FILE_EMPTY, "The file has 0 bytes: its save was killed, or the disk was full.", file=path
        )
    if size < 8:
        raise _cut_short(path, size, 8)
    length = int.from_bytes(file.read(8), "little")
    if length > MAX_HEADER_BYTES:
        raise _invalid(path, f"claims to be longer than the limit of {size_text(MAX_HEADER_BYTES)}")
    if 8 + length > size:
        raise _cut_short(path, size, 8 + length)
    try:
        entries = bounded_json.parse(file.read(length), path)
    except ValueError:
        raise _invalid(path, "is not JSON") from None
    if not isinstance(entries, dict):
        raise _invalid(path, "is not a JSON object")
    metadata = entries.pop("__metadata__", None)
    if metadata is None:
        metadata = {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise _invalid(path, "has metadata that is not text")

    check_names(entries, path)
    placed = sorted(_parse_entry(name, entry, path) for name, entry in entries.items())
    offset = 0
    for start, end, _ in placed:
        if start != offset:
            raise _invalid(path, "leaves a gap or an overlap between tensors")
        offset = end
    if size < 8 + length + offset and not allow_cut_short:
        raise _cut_short(path, size, 8 + length + offset)
    if size > 8 + length + offset:
        raise _invalid(path, f"does not account for the last {size_text(size - 8 - length - offset)}")
    return Header([tensor for _, _, tensor in placed], metadata, 8 + length)


def _parse_entry(name: str, entry: Any, path: Path) -> tuple[int, int, TensorInfo]:
    try:
        dtype, shape, (start, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        sound = (
            dtype in BITS
            and isinstance(shape, list)
            and len(shape) <= MAX_DIMENSIONS
            and all(type(number) is int and 0 <= number < 2**63 for number in (*shape, start, end))
        )
    except (TypeError, KeyError, ValueError):
        sound = False
    if not sound:
        raise _invalid(path, f"has a malformed entry for {name[:200]}")
    tensor = TensorInfo(name, dtype, tuple(shape))
    if end - start != tensor.size:
        raise _invalid(path, f"gives {name[:200]} a length that does not fit its shape")
    return start, end, tensor


def _invalid(path: Path, reason: str) -> SafeSaveError:
    return fail(
        Code.HEADER_INVALID,
        f"The safetensors header {reason}. Likely cause: several processes wrote the file at once, "
        "or it was damaged in a copy.",
        file=path,
    )


def _cut_short(path: Path, size: int, expected: int) -> SafeSaveError:
    return fail(
        Code.FILE_TRUNCATED,
        f"The file is cut short: {size:,} of at least {expected:,} bytes. Likely cause: its save or copy "
        "was killed, or the disk was full.",
        file=path,
    )


def stage_weights(
    transaction: Transaction, path: Path, record: DigestRecord, data: Mapping[str, bytes | memoryview]
) -> None:
    """`data` has the bytes of each tensor in `record`, against whose digests the file is read back."""
    tensors, header = _lay_out(record.tensors, record.to_metadata())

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


def write_tensors(
    path: Path, tensors: Iterable[TensorInfo], data: Mapping[str, bytes | memoryview]
) -> tuple[int, str]:
    """For tensors without digests of their own. Gives the size and the digest of the file, as read back."""
    tensors, header = _lay_out(tensors, {"format": "pt"})
    with Transaction() as transaction:
        digest = transaction.stage_chunks(path, [header, *(data[tensor.name] for tensor in tensors)])
        transaction.commit()
    return len(header) + sum(tensor.size for tensor in tensors), digest


def stream_tensors(
    transaction: Transaction, path: Path, tensors: Iterable[TensorInfo], bytes_of: Callable[[str], memoryview]
) -> tuple[int, str]:
    """For tensors that do not fit into memory together. Gives the size and the digest of the file.

    `bytes_of` is asked for each tensor while the one before it is written, in the given order among those of
    one width.
    """
    tensors, header = _lay_out(tensors, {"format": "pt"}, by_name=False)
    chunks = chain([memoryview(header)], (bytes_of(tensor.name) for tensor in tensors))
    digest = transaction.stage_chunks(path, chunks, overlapped=True)
    return len(header) + sum(tensor.size for tensor in tensors), digest


def _lay_out(
    tensors: Iterable[TensorInfo], metadata: Mapping[str, str], *, by_name: bool = True
) -> tuple[list[TensorInfo], bytes]:
    """The tensors in file order, and the header. Widest type first keeps every tensor aligned."""
    tensors = sorted(tensors, key=lambda tensor: (-BITS[tensor.dtype], tensor.name if by_name else ""))
    entries: dict[str, Any] = {"__metadata__": dict(sorted(metadata.items()))}
    offset = 0
    for tensor in tensors:
        end = offset + tensor.size
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (offset, end)}
        offset = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return tensors, len(text).to_bytes(8, "little") + text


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
