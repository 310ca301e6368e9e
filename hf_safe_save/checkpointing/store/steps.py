"""The steps of `CheckpointStore.saving`, in their order.

A checkpoint's safe_save.json says how far they have come: "writing" is the mark, "saved" means that all files
are there, and "complete" is the seal, once they are synced, proven and hashed.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hf_safe_save.checkpointing.store import slots
from hf_safe_save.checkpointing.store.failures import taken_away
from hf_safe_save.checkpointing.store.part import Checkpoint, OtherCode
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.seal import COMPLETE, SAVED, write_seal
from hf_safe_save.storage.hashing import Hashed, files_in, hash_files, share_of, sizes_in, sync_files


def agree_and_mark(checkpoint: Checkpoint) -> None:
    """All ranks call this. Gives the checkpoint the run's next number, and marks its folder as unfinished."""
    settings, coordinator, output_dir = checkpoint.settings, checkpoint.coordinator, checkpoint.output_dir

    def arrive() -> list[Any]:
        output_dir.list_once(settings)
        return [checkpoint.step, output_dir.last_sequence, settings.writes, checkpoint.other_code]

    def lead(arrivals: list[Any]) -> list[Any]:
        steps, sequences, writers, other_code = zip(*arrivals, strict=True)
        if min(steps) != max(steps):
            raise fail(
                Code.RANKS_DISAGREE, f"The ranks have come to steps from {min(steps)} to {max(steps)}."
            )
        on_any_rank = [any(flags) for flags in zip(*other_code, strict=True)]
        plan: list[Any] = [output_dir.run_id, max(sequences) + 1, any(writers[1:]), on_any_rank]
        adopt(*plan)
        begin()
        return plan

    def adopt(run_id: str, sequence: int, has_several_writers: bool, other_code: list[bool]) -> None:
        output_dir.run_id, output_dir.last_sequence = run_id, sequence
        checkpoint.has_several_writers, checkpoint.other_code = has_several_writers, OtherCode(*other_code)
        checkpoint.seal = replace(
            checkpoint.seal,
            run_id=run_id,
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
        checkpoint.has_begun = True

    adopt(*coordinator.decide(arrive, lead))
    if checkpoint.has_several_writers:
        coordinator.agree(lambda: None if coordinator.leads else begin())


def mark(checkpoint: Checkpoint) -> None:
    """From here until the seal, nothing takes the folder for a checkpoint. It needs no other rank."""
    if checkpoint.writes and not checkpoint.is_marked:
        # Another node's writer finds it done, if they share the folder.
        if checkpoint.output_dir.claim(checkpoint.folder, checkpoint.seal):
            # Once the checkpoint has begun, what lies in the folder is this save's.
            if not checkpoint.has_begun:
                slots.make_room(checkpoint.folder)
            write_seal(checkpoint.folder, checkpoint.seal)
        checkpoint.is_marked = True


def release(checkpoint: Checkpoint) -> None:
    """All ranks call this when they have written. Unless staged, a copy of the folder can now resume."""

    def say_saved(checkpoint: Checkpoint) -> None:
        _require_own(checkpoint)
        sizes = sizes_in(checkpoint.folder)
        _write(
            checkpoint,
            SAVED,
            {name: sizes[name] for name in files_in(checkpoint.folder) if name in sizes},
            {},
        )

    if checkpoint.staging is None:
        on_writers(checkpoint, say_saved)
    else:
        checkpoint.coordinator.agree(lambda: None)


def require_present(checkpoint: Checkpoint) -> None:
    """All ranks call this. Ends the save, with no error, if other code has skipped it or taken it away."""
    checkpoint.coordinator.from_leader(lambda: _require_files(checkpoint))


def on_writers(
    checkpoint: Checkpoint,
    *steps: Callable[[Checkpoint], object],
    first: Callable[[Checkpoint], dict[str, Hashed]] = lambda _: {},
) -> None:
    """Every rank runs `first`, whose hashes go to the writers. Those then take each of `steps` together."""
    coordinator = checkpoint.coordinator

    def lead(shares: list[dict[str, Any]]) -> dict[str, Any]:
        checkpoint.hashed = {name: file for share in shares for name, file in share.items()}
        if checkpoint.has_several_writers:
            return checkpoint.hashed
        # The usual case, in which rank 0 does it all within this one round.
        for step in steps if checkpoint.writes else ():
            step(checkpoint)
        return {}

    checkpoint.hashed = coordinator.decide(lambda: first(checkpoint), lead)
    for step in steps if checkpoint.has_several_writers else ():
        coordinator.in_turn(checkpoint.writes, functools.partial(step, checkpoint))


def sync_and_hash(checkpoint: Checkpoint) -> dict[str, Hashed]:
    """Each node syncs its disk. Each rank hashes the files named after it, which are in its node's cache."""
    folder, coordinator = checkpoint.folder, checkpoint.coordinator
    if checkpoint.settings.leads_node:
        sync_files(folder)
    return hash_files(folder, share_of(folder, coordinator.rank, coordinator.size), {})


def seal(checkpoint: Checkpoint) -> None:
    """On a writer: has each part prove its files, hashes those that no rank has, and writes the seal."""
    try:
        for part in checkpoint.parts:
            part.prove(checkpoint)
    except Exception:
        # An uploader may be moving the files away, one after another.
        if not all((checkpoint.folder / name).exists() for name in checkpoint.seal.files):
            _require_own(checkpoint)
            raise taken_away() from None
        raise
    known = {name: Hashed(*file) for name, file in checkpoint.hashed.items()}
    hashed = hash_files(checkpoint.folder, files_in(checkpoint.folder), known)
    _require_files(checkpoint)
    _write(
        checkpoint, COMPLETE, {n: f.size for n, f in hashed.items()}, {n: f.digest for n, f in hashed.items()}
    )


def retire(checkpoint: Checkpoint) -> None:
    """On a writer, once all have sealed: deletes older checkpoints, and lets the parts push this one."""
    # Whatever fails from here on, the checkpoint stays.
    checkpoint.outcome, checkpoint.output_dir.newest = "sealed", checkpoint.folder
    if not checkpoint.other_code.has_written:
        slots.settle_replaced(checkpoint.folder.parent)
        checkpoint.output_dir.delete_expired(checkpoint.limit, checkpoint.folder.name, checkpoint.seal.best)
    for part in checkpoint.parts:
        part.after_seal(checkpoint)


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
    write_seal(checkpoint.folder, seal)
    checkpoint.seal = seal


@functools.cache
def library_versions() -> dict[str, str]:
    """For the seal: those of the libraries that this process has imported."""
    libraries = ("hf_safe_save", "torch", "transformers", "peft", "accelerate", "deepspeed", "safetensors")
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in libraries}
    return {name: str(version) for name, version in versions.items() if version}
