"""Writes a base that was changed before training into output_dir, as an ordinary transformers model.

The ranks gather one tensor at a time, so memory does not grow with the base. The folder's name ends in a
digest of its files: a later run on another base cannot replace it, and one on the same base finds it there.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from hf_safe_save.adapter.base_model import base_model_of
from hf_safe_save.adapter.description import building_config, stored_config
from hf_safe_save.adapter.peft_root import plain_class
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.base.building import dtype_field
from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.checkpointing.store.disks import find_disk, transit_folder
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.distributed.gather import Gather
from hf_safe_save.distributed.host_memory import dtype_name
from hf_safe_save.errors import SafeSaveError, failure
from hf_safe_save.findings import Code, errors_in, size_text
from hf_safe_save.formats.merge_record import MergeRecord, files_with_digests, write_merge_record
from hf_safe_save.formats.model_files import write_model
from hf_safe_save.formats.tensors import BITS, TensorInfo
from hf_safe_save.log import logger
from hf_safe_save.recovery.repair import COMPANIONS
from hf_safe_save.storage import atomic, names
from hf_safe_save.storage.new_folder import check_room
from hf_safe_save.storage.remote import Storage
from hf_safe_save.verification.merged import check_merged


def write_own_base(
    run: RunContext, coordinator: Coordinator, view: ModelView, name: str | None = None
) -> Path:
    """All ranks call this, and get the folder. `name` is the one that earlier checkpoints know it by."""
    plan = view.plan
    tensors = [
        TensorInfo(key, dtype_name(plan.kinds[t.live][1]), plan.kinds[t.live][0])
        for key, t in plan.base.items()
    ]
    tensors.sort(key=lambda tensor: -BITS[tensor.dtype])
    size = sum(tensor.size for tensor in tensors)
    writes = find_disk(coordinator, run.directory, run.leads_node).is_kept_here and run.writes
    writers = coordinator.decide(
        lambda: writes, lambda flags: list(itertools.compress(coordinator.ranks, flags))
    )
    staged = atomic.temporary_name(run.directory)

    def prepare() -> None:
        staged.mkdir(parents=True)
        check_room(staged, size, "The base", run.directory)

    def bytes_of(key: str) -> memoryview:
        """All ranks call this for each tensor in turn."""
        gather = coordinator.agree(
            lambda: Gather({key: view.read_shard(plan.base[key].live)}, coordinator.rank, writes)
        )
        gather.run(writers)
        data = gather.finish()
        return data[key].data if writes else memoryview(b"")

    with _explained(size), contextlib.ExitStack() as cleanup:
        cleanup.callback(atomic.remove_folder, staged)
        coordinator.agree(prepare if writes else lambda: None)
        write = functools.partial(write_model, staged) if writes else _follow
        # A writer may fail between two tensors. The other ranks then raise as they come to the next.
        written = coordinator.outside(lambda: write(tensors, bytes_of))
        digest = coordinator.decide(
            lambda: _finish(view, staged, written) if writes else "", lambda all_: all_[0]
        )
        folder = (run.directory / (name or f"{names.OWN_BASE_PREFIX}{digest[:8]}")).absolute()
        coordinator.agree(lambda: _put_in_place(staged, folder) if writes else None)
    if coordinator.leads:
        logger.info(
            "The base was changed before training, so it is saved once (%s), and the adapter names it: %s",
            size_text(size),
            folder,
        )
    return folder


def fetch_own_base(mirror: Storage, folder: Path) -> None:
    """Downloads it to `folder`, if the mirror has all of it."""
    files, staged = mirror.files(folder.name), transit_folder(folder.parent)
    if names.MERGE_RECORD in files:
        try:
            mirror.side_by_side(
                [functools.partial(mirror.download, f"{folder.name}/{f}", staged / f) for f in files]
            )
            atomic.commit_folder(staged, folder, last=names.MERGE_RECORD)
        finally:
            atomic.remove_folder(staged)


def _follow(tensors: list[TensorInfo], bytes_of: Callable[[str], memoryview]) -> dict[str, tuple[int, str]]:
    for tensor in tensors:
        bytes_of(tensor.name)
    return {}


def _finish(view: ModelView, staged: Path, written: dict[str, tuple[int, str]]) -> str:
    """Adds the config, the tokenizer's files and the record. Gives the digest of them all."""
    adapter, base = next(iter(view.plan.adapters)), base_model_of(view.model)
    stored = stored_config(view, adapter)
    for path in stored.folder.iterdir() if stored else ():
        # A model that is not transformers' own has its code beside it.
        is_wanted = COMPANIONS.fullmatch(path.name) or (
            path.suffix == ".py" and stored and "auto_map" in stored.in_file
        )
        if is_wanted and path.name != names.MODEL_CARD and path.is_file():
            atomic.copy_file(path, staged / path.name)
    config = building_config(view, adapter)
    config.architectures = [plain_class(base).__name__]
    setattr(config, dtype_field(config), view.plan.base_dtype)
    atomic.write_bytes(staged / names.MODEL_CONFIG, config.to_json_string().encode())
    files = files_with_digests(staged, written)
    write_merge_record(staged, MergeRecord(files, adapter=""))
    return atomic.file_digest(staged / names.MERGE_RECORD)


def _put_in_place(staged: Path, folder: Path) -> None:
    if not folder.exists() or errors_in(check_merged(folder)):
        atomic.commit_folder(staged, folder, last=names.MERGE_RECORD)


@contextlib.contextmanager
def _explained(size: int) -> Iterator[None]:
    try:
        yield
    except SafeSaveError as refusal:
        advice = (
            "The base model was changed before training, so the adapter is of use only with a copy of it, "
            f"which takes {size_text(size)} in output_dir. Make room, or pass "
            "save_trained_base_weights=False to SafeAdapterSave if you can make the same base again."
        )
        findings = (
            replace(f, message=f"{f.message} {advice}") if f.code is Code.WRITE_FAILED else f
            for f in refusal.findings
        )
        raise failure(*findings) from refusal
