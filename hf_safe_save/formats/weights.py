"""Opening files of named tensors: an adapter's, a value head's, or a full model's with its shards.

A file is opened in the format that its name promises, or the error says what it is instead.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.bounded_json import read_object
from hf_safe_save.formats.safetensors import read_header
from hf_safe_save.formats.tensors import StoredTensor, check_names
from hf_safe_save.storage import layout

# The module of a value head, whose file TRL keeps under the name of a full model's weights.
MODULE = "v_head"
# The usual head is one row of floats, as wide as the model.
LARGEST_HEAD_BYTES = 1_000_000
_LFS_POINTER = b"version https://git-lfs"


class TensorFile(NamedTuple):
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]


def open_tensors(path: Path, *, whatever_its_name: bool = False) -> TensorFile:
    if not path.is_file():
        what = "a link to a file that is gone" if path.is_symlink() and not path.exists() else "not a file"
        raise fail(Code.WEIGHTS_MISSING, f"This is {what}. Likely cause: an incomplete copy.", file=path)
    with open(path, "rb") as file:
        start = file.read(512)
    if start[8:].startswith(b'{},"__metadata__"'):
        message = "The file has no tensors, for which old releases of safetensors wrote an invalid header."
        raise fail(Code.NO_TENSORS, f"{message} PEFT found none of the adapter's keys to save.", file=path)
    named = "safetensors" if path.suffix == ".safetensors" else "torch"
    found = _format_of(start, path) or named
    if found != named and not whatever_its_name:
        raise fail(
            Code.WRONG_FORMAT,
            f"This is a {found} file under the name of a {named} file. Likely cause: it was renamed, or "
            "written with the other library's function.",
            file=path,
        )
    return _open_safetensors(path) if found == "safetensors" or not start else _open_pickled(path)


def placeholder_error(start: bytes, path: Path) -> SafeSaveError | None:
    """The error for what a failed download leaves under a file's name."""
    if start.startswith(_LFS_POINTER):
        return fail(
            Code.LFS_POINTER,
            "This is a Git LFS pointer, not the file. The repository was cloned without LFS: run "
            "`git lfs pull` in it.",
            file=path,
        )
    text = start[:512].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(
        (b"<!doctype", b"<html", b"<?xml", b"<head", b"<body", b'{"error', b"entry not found")
    ):
        return fail(
            Code.WRONG_FORMAT,
            "This is an HTML page or a server's error message. The download failed: download it again, "
            "with a token if the repository is private.",
            file=path,
        )
    return None


def _format_of(start: bytes, path: Path) -> str | None:
    # First, because a header's length may begin with the bytes of any other format.
    if start[4:8] == b"\0\0\0\0" and start[8:].lstrip().startswith(b"{"):
        return "safetensors"
    if error := placeholder_error(start, path):
        raise error
    # A damaged safetensors header may start with 0x80 too, but its length ends in zeros.
    is_pickle = start[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05") and any(start[2:4])
    if start.startswith(b"PK\x03\x04") or is_pickle:
        return "torch"
    others = {b"GGUF": "GGUF", b"\x1f\x8b\x08": "gzip", b"\x93NUMPY": "NumPy", b"\x89HDF": "HDF5"}
    for magic, name in others.items():
        if start.startswith(magic):
            message = f"This is a {name} file, which PEFT cannot load. Likely cause: it was renamed."
            raise fail(Code.WRONG_FORMAT, message, file=path)
    return None


def open_start_of(path: Path) -> TensorFile:
    """A safetensors file that is cut short after its header. Its last tensors lie past its end."""
    return _open_safetensors(path, cut_short=True)


def _open_safetensors(path: Path, *, cut_short: bool = False) -> TensorFile:
    with open(path, "rb") as file:
        header = read_header(file, path, allow_cut_short=cut_short)
    tensors, start = {}, header.data_start
    for tensor in header.tensors:
        tensors[tensor.name] = StoredTensor(path, start, tensor.dtype, tensor.shape)
        start += tensor.size
    return TensorFile(tensors, header.metadata)


def _open_pickled(path: Path) -> TensorFile:
    # Imported here so that checking a safetensors file starts sooner.
    from hf_safe_save.formats.torch_archive import TorchFile, is_distributed

    file = TorchFile(path)
    entries: dict[Any, Any] = file.root if isinstance(file.root, dict) else {None: None}
    if not all(isinstance(name, str) for name in entries):
        message = "The file does not map names to tensors. Likely cause: another object was saved as it."
        raise fail(Code.WRONG_FORMAT, message, file=path)
    check_names(entries, path)
    if sliced := [name for name, value in entries.items() if is_distributed(value)]:
        raise fail(
            Code.NOT_GATHERED,
            f"{len(sliced)} tensors are pickled DTensors or ShardedTensors, which hold one rank's slice. "
            "They were saved under FSDP or tensor parallelism without gathering.",
            file=path,
            tensors=sliced,
        )
    tensors = {name: tensor for name, value in entries.items() if (tensor := file.tensor(value))}
    # Modules may keep any object as their extra state.
    if others := [name for name in entries if name not in tensors and not name.endswith("_extra_state")]:
        raise fail(
            Code.WRONG_FORMAT,
            f"{len(others)} entries are not tensors with data. Likely cause: a training state was saved in "
            "place of the adapter, or the model was on the meta device.",
            file=path,
            tensors=others,
        )
    attributes = getattr(entries, "attributes", {})
    return TensorFile(tensors, {key: text for key, text in attributes.items() if isinstance(text, str)})


def are_of_a_head(keys: Iterable[str]) -> bool:
    return all(key.startswith(f"{MODULE}.") for key in keys)


def holds_only_a_head(path: Path) -> bool:
    """A damaged file counts as one if it is too small for anything else."""
    try:
        return are_of_a_head(open_tensors(path).tensors)
    except SafeSaveError:
        return path.stat().st_size <= LARGEST_HEAD_BYTES


def model_weights_in(folder: Path) -> dict[str, StoredTensor]:
    """The tensors that transformers would load from `folder`. Empty if there are none that can be read."""
    try:
        return next(map(tensors_of_state, layout.full_model_files(folder)), {})
    except (OSError, SafeSaveError):
        return {}


def tensors_of_state(path: Path) -> dict[str, StoredTensor]:
    """`path` is a model's only file, or its index."""
    files = (open_tensors(file, whatever_its_name=True) for file in shards_of(path))
    return {name: tensor for file in files for name, tensor in file.tensors.items()}


def shards_of(path: Path) -> list[Path]:
    """The files that a model's index names, or else `path` itself."""
    if path.suffix != ".json":
        return [path]
    placed = read_object(path).get("weight_map")
    if not isinstance(placed, dict) or not all(is_plain_name(name) for name in placed.values()):
        message = "The index is unreadable, or names files outside its folder."
        raise fail(Code.SOURCE_REJECTED, message, file=path)
    return [path.parent / name for name in sorted(set(placed.values()))]


def is_plain_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and not {"/", "\\"} & set(name)
