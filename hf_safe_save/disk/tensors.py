"""The description of a tensor that all rules work on, whether it is live, in a file or in a shard."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import xxhash

from hf_safe_save.errors import fail
from hf_safe_save.findings import Code

# safetensors' name for each type, with its width in bits.
BITS = {
    "BOOL": 8, "U8": 8, "I8": 8, "U16": 16, "I16": 16, "U32": 32, "I32": 32, "U64": 64, "I64": 64,
    "F4": 4, "F6_E2M3": 6, "F6_E3M2": 6,
    "F8_E4M3": 8, "F8_E4M3FNUZ": 8, "F8_E5M2": 8, "F8_E5M2FNUZ": 8, "F8_E8M0": 8,
    "F16": 16, "BF16": 16, "F32": 32, "F64": 64, "C64": 64,
}  # fmt: skip

FROM_TORCH = {
    "bool": "BOOL", "uint8": "U8", "int8": "I8", "uint16": "U16", "int16": "I16",
    "uint32": "U32", "int32": "I32", "uint64": "U64", "int64": "I64",
    "float8_e4m3fn": "F8_E4M3", "float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ", "float8_e8m0fnu": "F8_E8M0",
    "float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64", "complex64": "C64",
}  # fmt: skip

# Of one file. LoRA on every expert of a trillion-parameter model has 140,000 tensors.
MAX_TENSORS = 200_000
MAX_NAME = 500
MAX_ALL_NAMES = 25_000_000


def check_names(names: Collection[str], file: object) -> None:
    """Each name is taken apart and copied several times, so these limits bound the memory of every check."""
    lengths = [len(name) for name in names]
    if len(lengths) > MAX_TENSORS or max(lengths, default=0) > MAX_NAME or sum(lengths) > MAX_ALL_NAMES:
        message = (
            f"The file is over the limit of {MAX_TENSORS:,} tensors, {MAX_NAME} characters in a name, or "
            f"{MAX_ALL_NAMES:,} in all names."
        )
        raise fail(Code.OVER_LIMIT, message, file=file)


class TensorInfo(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    digest: str | None = None

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * BITS[self.dtype] // 8


def digest_of(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def adapter_digest(tensors: Iterable[TensorInfo]) -> str:
    """One digest for a whole adapter, whatever the order or the format of its file."""
    lines = sorted(f"{t.name} {t.dtype} {list(t.shape)} {t.digest}\n" for t in tensors)
    return digest_of("".join(lines).encode("utf-8", "backslashreplace"))
