"""What a source of an adapter's weights is, and the sources that store each tensor in one tensor.

To add a kind of source, write a file that defines a SourceKind, and name that in search.SOURCES. A source
only offers tensors: picking the adapter out of them, and proving it the right one, is the same for all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code, Finding
from hf_safe_save.formats.digests import DigestRecord, read_record
from hf_safe_save.formats.tensors import LazyTensor
from hf_safe_save.formats.weights import open_tensors, tensors_of_state
from hf_safe_save.storage import layout, names

# The last is what a save that was killed leaves on a mount without rename.
_ADAPTER_FILES = (names.WEIGHTS, names.PICKLED_WEIGHTS, names.BACKUP_PREFIX + names.WEIGHTS)


class Source(NamedTuple):
    """An opened file or folder that may hold the adapter. None of its tensors has been read yet."""

    path: Path
    # Completes "12 tensors came from ...".
    description: str
    # Under the source's own keys, which may be a live model's.
    tensors: Mapping[str, LazyTensor]
    # An adapter's file has this adapter alone. A model's state may have others, and the base.
    is_adapter_file: bool = False
    record: DigestRecord | None = None
    caveats: tuple[Finding, ...] = ()
    # The keys that the source knows to have been trained, which may be the base's own.
    trained: frozenset[str] = frozenset()


class SourceKind(NamedTuple):
    """One way in which a run stores weights."""

    # The sources of this kind in a folder. It goes by names, and opens nothing.
    find: Callable[[Path], Iterable[Path]]
    # Raises `unusable(...)` with the reason, which the user sees if no other source serves.
    open: Callable[[Path], Source]
    # How the names of its files and folders begin. Asked to repair one, we repair the adapter beside it.
    file_prefixes: tuple[str, ...] = ()
    folder_prefixes: tuple[str, ...] = ()


def unusable(reason: str, file: object) -> SafeSaveError:
    return fail(Code.SOURCE_REJECTED, reason, file=file)


def _files_named(wanted: Iterable[str], folder: Path) -> list[Path]:
    return [folder / name for name in wanted if (folder / name).is_file()]


def _open_adapter_file(path: Path) -> Source:
    stored, metadata = open_tensors(path, whatever_its_name=True)
    try:
        record = read_record(metadata, path)
    except SafeSaveError as refusal:
        if refusal.findings[0].code is Code.FORMAT_TOO_NEW:
            raise
        raise unusable("Its header has changed since the save, so its tensors may have too.", path) from None
    tensors = {name: LazyTensor.of(tensor) for name, tensor in stored.items()}
    return Source(path, path.name, tensors, is_adapter_file=True, record=record)


def _open_state(description: str, path: Path) -> Source:
    return Source(path, description, {name: LazyTensor.of(t) for name, t in tensors_of_state(path).items()})


ADAPTER_FILE = SourceKind(partial(_files_named, _ADAPTER_FILES), _open_adapter_file)
FULL_MODEL = SourceKind(
    layout.full_model_files,
    partial(_open_state, "the full model's weights"),
    file_prefixes=layout.FULL_MODELS,
)
FSDP_FULL_STATE = SourceKind(
    partial(_files_named, ["pytorch_model_fsdp.bin"]),
    partial(_open_state, "FSDP's full state"),
    file_prefixes=("pytorch_model_fsdp",),
)
