"""Sources that hold whole tensors: adapter files, full models, and FSDP's full state."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code
from hf_safe_save.formats.digests import read_record
from hf_safe_save.formats.weights import open_tensors, tensors_of_state
from hf_safe_save.recovery.lazy_tensor import LazyTensor, Source, unusable
from hf_safe_save.storage import layout, names

Opener = Callable[[], Source]

# The last is what a save that was killed leaves on a mount without rename.
_ADAPTER_FILES = (names.WEIGHTS, names.PICKLED_WEIGHTS, names.BACKUP_PREFIX + names.WEIGHTS)


def adapter_files(folder: Path) -> Iterator[tuple[Path, Opener]]:
    for name in _ADAPTER_FILES:
        if (path := folder / name).is_file():
            yield path, partial(open_adapter_file, path)


def full_models(folder: Path) -> Iterator[tuple[Path, Opener]]:
    for path in layout.full_model_files(folder):
        yield path, partial(_open_state, path, "the full model's weights")


def fsdp_full_state(folder: Path) -> Iterator[tuple[Path, Opener]]:
    if (path := folder / "pytorch_model_fsdp.bin").is_file():
        yield path, partial(_open_state, path, "FSDP's full state")


def open_adapter_file(path: Path) -> Source:
    tensors, metadata = open_tensors(path, whatever_its_name=True)
    try:
        record = read_record(metadata, path)
    except SafeSaveError as refusal:
        if refusal.findings[0].code is Code.FORMAT_TOO_NEW:
            raise
        raise unusable("Its header has changed since the save, so its tensors may have too.", path) from None
    pieces = {name: LazyTensor.of(tensor) for name, tensor in tensors.items()}
    return Source(path, path.name, pieces, is_adapter_file=True, record=record)


def _open_state(path: Path, description: str) -> Source:
    return Source(path, description, {name: LazyTensor.of(t) for name, t in tensors_of_state(path).items()})
