"""What torch.save wrote, with each tensor left in the file as a StoredTensor."""

from __future__ import annotations

import io
import math
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code, size_text
from hf_safe_save.formats import inert_pickle
from hf_safe_save.formats.inert_pickle import Named
from hf_safe_save.formats.safetensors import MAX_DIMENSIONS
from hf_safe_save.formats.tensors import BITS, FROM_TORCH, Member, StoredTensor, span
from hf_safe_save.storage.atomic import READ_BLOCK

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "Double": "F64", "Float": "F32", "Half": "F16", "BFloat16": "BF16", "Long": "I64", "Int": "I32",
    "Short": "I16", "Char": "I8", "Byte": "U8", "Bool": "BOOL", "ComplexFloat": "C64", "Untyped": "U8",
}  # fmt: skip
# An expanded view takes no room in the file, and all of its size when it is read.
_MAX_EXPANDED_BYTES = 16_000_000

# What reading a field of an unexpected type or a damaged archive raises.
MALFORMED = (
    ValueError, TypeError, LookupError, AttributeError, ArithmeticError, EOFError, NotImplementedError,
    struct.error, zipfile.BadZipFile, zlib.error,
)  # fmt: skip


class _Storage(NamedTuple):
    key: str
    dtype: str


class TorchFile:
    """`root` is the saved object. `start` and `size` pick one archive out of a file that has several."""

    def __init__(self, path: Path, start: int = 0, size: int | None = None) -> None:
        self.path = path
        self._members: dict[str, Member] = {}
        if not path.is_file():
            raise fail(Code.WEIGHTS_MISSING, "The file is missing.", file=path)
        with open(path, "rb") as file:
            window = _Window(file, start, path.stat().st_size - start if size is None else size)
            try:
                is_archive = window.read(2) == b"PK"
                self.root = self._read_archive(window) if is_archive else self._read_legacy(window)
            except MALFORMED:
                raise fail(
                    Code.FILE_TRUNCATED,
                    "The file is cut short or damaged: torch.load cannot read it. Likely cause: its save or "
                    "copy was killed, or the disk was full.",
                    file=path,
                ) from None

    def tensor(self, value: Any) -> StoredTensor | None:
        """None if `value` is no plain tensor."""
        try:
            while isinstance(value, Named) and (inner := _unwrapped(value)):
                # A pickle can make an object its own argument only through its state, which is not followed.
                value = inner
            is_tensor = isinstance(value, Named) and value.name.startswith("torch._utils._rebuild_tensor")
            return self._locate(value) if is_tensor else None
        except MALFORMED:
            raise fail(
                Code.HEADER_INVALID, "The pickle describes a tensor wrongly.", file=self.path
            ) from None

    def _locate(self, value: Named) -> StoredTensor:
        storage, offset, shape, strides = value.arguments[:4]
        dtype = storage.dtype
        if value.name.endswith("_v3"):
            dtype = FROM_TORCH[value.arguments[6].name.removeprefix("torch.")]
        shape, strides = dimensions(shape), dimensions(strides)
        member, width, count = self._members[storage.key], BITS[dtype] // 8, math.prod(shape)
        if count and (dimensions([offset])[0] + span(shape, strides)) * width > member.size:
            raise ValueError("outside its storage")
        if count * width > max(member.size, _MAX_EXPANDED_BYTES):
            raise inert_pickle.over_limit(f"{size_text(_MAX_EXPANDED_BYTES)} for an expanded view", self.path)
        in_order = not count or all(
            shape[axis] == 1 or step == math.prod(shape[axis + 1 :]) for axis, step in enumerate(strides)
        )
        start = member.start + (offset * width if count else 0)
        return StoredTensor(self.path, start, dtype, shape, None if in_order else strides, member)

    def _read_archive(self, window: _Window) -> Any:
        with zipfile.ZipFile(window) as archive:
            entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "data.pkl" not in entries:
            raise fail(
                Code.WRONG_FORMAT, "The file is a zip archive that torch did not write.", file=self.path
            )
        members = {}
        for name, entry in entries.items():
            if entry.compress_type != zipfile.ZIP_STORED and name.startswith("data"):
                message = "The archive was recompressed. Load it with torch and save it again."
                raise fail(Code.CANNOT_CHECK, message, file=self.path)
            window.seek(entry.header_offset)
            start = entry.header_offset + 30 + sum(struct.unpack("<26xHH", window.read(30)))
            if start + entry.compress_size > window.size:
                raise EOFError
            members[name] = Member(window.start + start, entry.compress_size, entry.CRC)
        self._members = {name.removeprefix("data/"): member for name, member in members.items()}
        pickle = members["data.pkl"]
        if pickle.size > inert_pickle.MAX_BYTES:
            raise inert_pickle.over_limit(size_text(inert_pickle.MAX_BYTES), self.path)
        window.seek(pickle.start - window.start)
        data = window.read(pickle.size)
        if pickle.checksum not in (0, zlib.crc32(data)):
            raise ValueError("changed since it was written")
        return inert_pickle.load(io.BytesIO(data), self.path, _storage)

    def _read_legacy(self, window: _Window) -> Any:
        """Five pickles, then each storage after its length."""
        window.seek(0)
        stream, types = io.BytesIO(window.read(inert_pickle.MAX_BYTES)), {}

        def remember(reference: Any) -> _Storage:
            storage = _storage(reference)
            types[storage.key] = storage.dtype
            return storage

        if inert_pickle.load(stream, self.path) != _LEGACY_MAGIC:
            message = (
                "The file is a plain pickle, which torch.load refuses. Likely cause: pickle.dump wrote it."
            )
            raise fail(Code.WRONG_FORMAT, message, file=self.path)
        for _ in range(2):  # The protocol's version, and the system's sizes.
            inert_pickle.load(stream, self.path)
        root = inert_pickle.load(stream, self.path, remember)
        keys = inert_pickle.load(stream, self.path, max_operations=inert_pickle.MAX_OPERATIONS // 10)
        at = stream.tell()
        for key in keys:
            window.seek(at)
            size = struct.unpack("<Q", window.read(8))[0] * BITS[types[_text(key)]] // 8
            self._members[key] = Member(window.start + at + 8, size, 0)
            if (at := at + 8 + size) > window.size:
                raise EOFError
        return root


def fails_checksums(path: Path) -> bool:
    """torch.save records a CRC-32 of all that it writes, which torch.load never looks at.

    A shard of torch.distributed.checkpoint is many archives back to back. Each says where it starts.
    """
    with open(path, "rb") as file:
        end = path.stat().st_size if file.read(2) == b"PK" else 0
        try:
            while end:
                end = _check_last_archive(_Window(file, 0, end))
        except (*MALFORMED, SafeSaveError):
            return True
    return False


def _check_last_archive(window: _Window) -> int:
    """Gives the position at which it starts."""
    with zipfile.ZipFile(window) as archive:
        entries = archive.infolist()
    start = position = min(entry.header_offset for entry in entries)
    for entry in sorted(entries, key=lambda entry: entry.header_offset):
        if entry.header_offset < position:
            raise ValueError("its members overlap")
        window.seek(entry.header_offset)
        signature, *lengths = struct.unpack("<4s22xHH", window.read(30))
        position = window.seek(sum(lengths), 1) + entry.compress_size
        if signature != b"PK\x03\x04" or position > window.size:
            raise ValueError("a member is not where the directory says")
        # The checksum is 0 where torch was told not to compute it.
        if entry.CRC and entry.compress_type == zipfile.ZIP_STORED:
            checksum = 0
            while block := window.read(min(READ_BLOCK, position - window.tell())):
                checksum = zlib.crc32(block, checksum)
            if checksum != entry.CRC:
                raise ValueError("changed since it was written")
    return start


def dimensions(value: Any) -> tuple[int, ...]:
    """A tuple of sizes, or a pickled torch.Size."""
    numbers = value.arguments[0] if isinstance(value, Named) else value
    if len(numbers) > MAX_DIMENSIONS or not all(type(n) is int and 0 <= n < 2**63 for n in numbers):
        raise ValueError("not a shape")
    return tuple(numbers)


def is_distributed(value: Any) -> bool:
    """A pickled DTensor or ShardedTensor: one rank's part of a tensor."""
    parts = [value]
    if isinstance(value, Named) and isinstance(value.arguments, tuple):
        parts += value.arguments
    return any(isinstance(part, Named) and part.name.startswith("torch.distributed.") for part in parts)


def _unwrapped(value: Named) -> Any:
    """The plain tensor in a Parameter, or in a tensor that carries attributes, as DeepSpeed's do."""
    if value.name.startswith("torch._utils._rebuild_parameter") and isinstance(value.arguments, tuple):
        return value.arguments[0]
    if value.name == "torch._tensor._rebuild_from_type_v2" and isinstance(value.arguments, tuple):
        return Named(value.arguments[0].name, tuple(value.arguments[2]))
    return None


def _storage(reference: Any) -> _Storage:
    kind = reference[1].name.rpartition(".")[2].removesuffix("Storage")
    return _Storage(_text(reference[2]), _STORAGES[kind])


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("not text")
    return value


class _Window(io.RawIOBase):
    """A range of a file, as a file."""

    def __init__(self, file: BinaryIO, start: int, size: int) -> None:
        self.file, self.start, self.size, self.position = file, start, size, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self.position, self.size)[whence]
        if whence == 0 and position < 0:
            raise ValueError("before the start of the archive")
        self.position = max(0, position)
        return self.position

    def tell(self) -> int:
        return self.position

    def read(self, size: int = -1) -> bytes:
        left = self.size - self.position
        if left <= 0:
            return b""
        size = left if size < 0 else min(size, left)
        # zipfile reads an archive's directory at once, and makes an object of each entry.
        if size > inert_pickle.MAX_BYTES:
            raise inert_pickle.over_limit(size_text(inert_pickle.MAX_BYTES), self.file.name)
        self.file.seek(self.start + self.position)
        data = self.file.read(size)
        self.position += len(data)
        return data
