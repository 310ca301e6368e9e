"""The file of a value head, which TRL keeps under the name of a full model's weights."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from hf_safe_save.disk.tensor_files import open_tensors
from hf_safe_save.errors import SafeSaveError

MODULE = "v_head"
# The usual head is one row of floats, as wide as the model.
_LARGEST_BYTES = 1_000_000


def are_of_a_head(keys: Iterable[str]) -> bool:
    return all(key.startswith(f"{MODULE}.") for key in keys)


def holds_only_a_head(path: Path) -> bool:
    """A damaged file counts as one if it is too small for anything else."""
    try:
        return are_of_a_head(open_tensors(path).tensors)
    except SafeSaveError:
        return path.stat().st_size <= _LARGEST_BYTES
