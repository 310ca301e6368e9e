"""The steps of `CheckpointStore.saving`, in their order.

A checkpoint's safe_save.json says how far they have come: "writing" is the mark, "saved" means that all files
are there, and "complete" is the seal, once they are synced, proven and hashed.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from hf_safe_save.checkpointing.store import slots
from hf_safe_save.checkpointing.store.failures import taken_away
from hf_safe_save.checkpointing.store.part import Checkpoint, OtherCode
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.identity import Identity
from hf_safe_save.formats.seal import COMPLETE, SAVED, seal_bytes, write_seal
from hf_safe_save.storage import atomic, names
from hf_safe_save.storage.hashing import (
    Hashed,
    files_in,
    hash_files,
    is_described,
    share_of,
    sizes_in,
    sync_files,
)
from hf_safe_save.verification.status import size_damage


def agree_and_mark(checkpoint: Checkpoint) -> None:
    """All ranks call this. Gives the checkpoint the run's next number, and marks its folder as unfinished."""
    settings, coordinator, output_dir = checkpoint.settings, checkpoint.coordinator, checkpoint.output_dir

    def arrive() -> list[Any]:
        output_dir.list_once(settings)
        return [
            checkpoint.step,
            output_dir.began,
            output_dir.last_sequence,
            settings.writes,
            checkpoint.other_code,
        ]

    def lead(arrivals: list[Any]) -> list[Any]:
        steps, began, sequences, writers, other_code = zip(*arrivals, strict=True)
        if min(steps) != max(steps):
            raise fail(
                Code.RANKS_DISAGREE, f"The ranks have come to steps from {min(steps)} to {max(steps)}."
            )
        on_any_rank = [any(flags) for flags in zip(*other_code, strict=True)]
        plan: list[Any] = [
            output_dir.run_id,
            output_dir.identity,
            max(began),
            max(sequences) + 1,
            any(writers[1:]),
            on_any_rank,
        ]
        adopt(*plan)
        begin()
        return plan

    def adopt(
        run_id: str,
        identity: Any,
        began: int,
        sequence: int,
        has_several_writers: bool,
        other_code: list[bool],
    ) -> None:
        output_dir.run_id, output_dir.last_sequence = run_id, sequence
        output_dir.identity, output_dir.began = Identity(*identity), began
        checkpoint.has_several_writers, checkpoint.other_code = has_several_writers, OtherCode(*other_code)
        checkpoint.seal = replace(
            checkpoint.seal,
            run_id=run_id,
            identity=output_dir.identity,
            began=began,
            sequence=sequence,
            versions=library_versions(),
            outdates=output_dir.outdated_by(checkpoint.step),
            ordered_by=settings.ordered_by,
        )

    def begin() -> None:
        other_code = checkpoint.other_code
        output_dir.watch_newest(but_for=checkpoint.folder)
        if not other_code.has_written and (checkpoint.folder.exists() or not other_code.makes_folder):
            mark(checkpoint)
        checkpoint.owns_folder = True

    adopt(*coordinator.decide(arrive, lead))
    if checkpoint.has_several_writers:
        coordinator.agree(lambda: None if coordinator.leads else begin())


def mark(checkpoint: Checkpoint) -> None:
    """From here until the seal, nothing takes the folder for a checkpoint. It needs no other rank."""
    if checkpoint.writes and not checkpoint.is_marked:
        # Another node's writer finds it done, if they share the folder.
        if checkpoint.output_dir.claim(checkpoint.folder, checkpoint.seal):
            # Otherwise what lies in the folder is this save's already.
            if not checkpoint.owns_folder:
                checkpoint.output_dir.earlier.rescue_replaced()
                slots.make_room(checkpoint.folder)
            write_seal(checkpoint.folder, checkpoint.seal)
        checkpoint.is_marked = True


def declare_saved(checkpoint: Checkpoint) -> None:
    """All ranks call this when they have written. Unless staged, a copy of the folder can now resume."""

    def write(checkpoint: Checkpoint) -> None:
        _require_own(checkpoint)
        checkpoint.folder.mkdir(exist_ok=True)
        sizes = {name: size for name, size in sizes_in(checkpoint.folder).items() if is_described(name)}
        _write(checkpoint, SAVED, dict(sorted(sizes.items())), {})

    on_every_rank(checkpoint, lambda _: {}, then_on_writers=[write] if checkpoint.staging is None else [])


def require_present(checkpoint: Checkpoint) -> None:
    """All ranks call this. Ends the save, with no error, if other code has skipped it or taken it away."""
    checkpoint.coordinator.from_leader(lambda: _require_files(checkpoint))


def on_every_rank(
    checkpoint: Checkpoint,
    first: Callable[[Checkpoint], dict[str, Hashed]],
    *,
    then_on_writers: Sequence[Callable[[Checkpoint], object]],
) -> None:
    """Every rank runs `first`, whose hashes go to the writers. These then take each further step together."""
    coordinator = checkpoint.coordinator

    def lead(shares: list[dict[str, Any]]) -> dict[str, Any]:
        checkpoint.hashed = {name: file for share in shares for name, file in share.items()}
        if checkpoint.has_several_writers:
            return checkpoint.hashed
        # The usual case, in which rank 0 does it all within this one round.
        for step in then_on_writers if checkpoint.writes else ():
            step(checkpoint)
        return {}

    checkpoint.hashed = coordinator.decide(lambda: first(checkpoint), lead)
    for step in then_on_writers if checkpoint.has_several_writers else ():
        coordinator.in_turn(checkpoint.writes, functools.partial(step, checkpoint))


def sync_and_hash(checkpoint: Checkpoint) -> dict[str, Hashed]:
    """Each node syncs its disk. Each rank hashes the files named after it, which are in its node's cache."""
    folder, coordinator = checkpoint.folder, checkpoint.coordinator
    if checkpoint.settings.leads_node:
        sync_files(folder)
    return hash_files(folder, share_of(folder, coordinator.rank, coordinator.size), {})


def prove(checkpoint: Checkpoint) -> None:
    """On a writer: has each part read its files back."""
    with _unless_disturbed(checkpoint):
        for part in checkpoint.parts:
            part.prove(checkpoint)


def seal(checkpoint: Checkpoint) -> None:
    """On a writer: hashes the files that no rank has, and writes the seal."""
    with _unless_disturbed(checkpoint):
        known = {name: Hashed(*file) for name, file in checkpoint.hashed.items()}
        hashed = hash_files(checkpoint.folder, files_in(checkpoint.folder), known)
        _require_files(checkpoint)
        # A file that other code has deleted meanwhile stays listed, so that a resume knows it to be lost.
        sizes = checkpoint.seal.files | {name: file.size for name, file in hashed.items()}
        _write(checkpoint, COMPLETE, sizes, {name: file.digest for name, file in hashed.items()})


def retire(checkpoint: Checkpoint) -> None:
    """On a writer, once all have sealed: deletes older checkpoints, and lets the parts push this one."""
    # Whatever fails from here on, the checkpoint stays.
    output_dir = checkpoint.output_dir
    checkpoint.outcome, output_dir.newest = "sealed", checkpoint.folder
    if not checkpoint.other_code.has_written:
        output_dir.earlier.rescue_replaced()
        slots.settle_replaced(output_dir.path)
        keep, seal = checkpoint.keep, checkpoint.seal
        # Otherwise all stay, and the folder need not be listed.
        if keep.limit or keep.best or keep.every or seal.timed or seal.exploded:
            output_dir.delete_expired(keep, checkpoint.folder.name, seal.best)
    for part in checkpoint.parts:
        part.after_seal(checkpoint)


@contextlib.contextmanager
def _unless_disturbed(checkpoint: Checkpoint) -> Iterator[None]:
    """An error in the block is no failure if other code has been moving or rewriting the files meanwhile."""
    try:
        yield
    except Exception:
        if size_damage(checkpoint.seal.files, sizes_in(checkpoint.folder)):
            _require_own(checkpoint)
            raise taken_away() from None
        raise


def _require_own(checkpoint: Checkpoint) -> None:
    if checkpoint.writes:
        checkpoint.output_dir.require_own(checkpoint.folder, checkpoint.seal, was_marked=checkpoint.is_marked)


def _require_files(checkpoint: Checkpoint) -> None:
    _require_own(checkpoint)
    if slots.is_vacant(checkpoint.folder):
        raise taken_away()


def _write(checkpoint: Checkpoint, state: str, sizes: dict[str, int], digests: dict[str, str]) -> None:
    parts = {part.name: tuple(part.files) for part in checkpoint.parts}
    seal = replace(checkpoint.seal, state=state, files=sizes, digests=digests, parts=parts)
    for part in checkpoint.parts:
        seal = part.describe(seal)
    # Other code may be copying the folder, and must see no temporary file come and go in it.
    with atomic.Transaction(temporaries=checkpoint.folder.parent) as transaction:
        transaction.stage_chunks(checkpoint.folder / names.SEAL, [seal_bytes(seal)])
        transaction.commit()
    checkpoint.seal = seal


@functools.cache
def library_versions() -> dict[str, str]:
    """For the seal: those of the libraries that this process has imported."""
    libraries = ("hf_safe_save", "torch", "transformers", "peft", "accelerate", "deepspeed", "safetensors")
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in libraries}
    return {name: str(version) for name, version in versions.items() if version}
