"""The parts that a run with adapters puts into each checkpoint, beside the training loop's own files."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from hf_safe_save.checkpointing import portable, resume
from hf_safe_save.checkpointing.adapters import (
    Proof,
    Proofs,
    adapter_home,
    confirm,
    confirm_or_mend,
    snapshot_of,
    write,
)
from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.checkpointing.progress import Progress
from hf_safe_save.checkpointing.restore import confirm_restored, drop_stray_adapters
from hf_safe_save.checkpointing.store.part import Checkpoint, Part
from hf_safe_save.checkpointing.store.resuming import read_together
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.distributed.staging import now_or_later
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.seal import Seal, SealedAdapter
from hf_safe_save.formats.tensors import adapter_digest
from hf_safe_save.storage import atomic, names
from hf_safe_save.storage.layout import weights_in
from hf_safe_save.verification.status import CheckpointStatus


class Adapters(Part):
    """The model's adapters, and the second copy that `subdir` asks for. `write` may be called again."""

    name = "adapters"

    def __init__(self, run: RunContext, progress: Progress, *, writes_itself: bool = False) -> None:
        """Unless it `writes_itself`, the loop's own code is expected to have written them."""
        self._writes_itself = writes_itself
        self._run, self._progress, self._folder = run, progress, run.checkpoint_folder.absolute()
        # By a target's folder, what its files are known to hold.
        self._proofs: dict[str, Proofs] = {}

    def adopt(self, proofs: Proofs) -> None:
        """For a loop that has written the adapters amid its own files, with `adapters.write` on all ranks."""
        self._proofs["."] = proofs

    def write(self, checkpoint: Checkpoint) -> None:
        run, coordinator, staging = self._run, checkpoint.coordinator, checkpoint.staging
        for target in run.targets if self._writes_itself else ():
            snapshot = snapshot_of(run, coordinator, target, staging=staging)
            save = functools.partial(write, run, target, snapshot, self._folder / target.folder, staging)
            self._proofs[target.folder] = coordinator.agree(save if run.writes else dict)
        if self._proofs and not checkpoint.other_code.helps_write:
            self._copy_into_subdir(checkpoint)
        else:
            if checkpoint.staging and not self._proofs:
                reason = "the Trainer or the model saves it in a way of its own"
                self._run.warn_of_foreground(reason, "The adapter is")
            self.mend(checkpoint)
        records = {
            (home, p.adapter): p.record for home, proofs in self._proofs.items() for p in proofs.values()
        }
        self._progress.after_save(self._run, records)

    def mend(self, checkpoint: Checkpoint) -> None:
        # Where the loop has saved unguarded, nothing says that other weights than the live ones were meant.
        keep_sound = not checkpoint.other_code.has_written
        for target in self._run.targets:
            known = self._proofs.get(target.folder, {})
            self._proofs[target.folder] = confirm_or_mend(
                self._run, checkpoint.coordinator, target, self._folder, known, keep_sound=keep_sound
            )
        self._copy_into_subdir(checkpoint)

    def prove(self, checkpoint: Checkpoint) -> None:
        for target in self._run.targets:
            written = self._proofs[target.folder]
            self._proofs[target.folder] = confirm(self._run, target, written, keep_sound=True)
            if len(self._proofs[target.folder]) < len(written):
                message = (
                    "The adapter that was read back is not the one that was written. Either the storage is "
                    "faulty, or other code changed the files before the checkpoint was sealed."
                )
                raise fail(Code.READ_BACK_DIFFERS, message, file=self._folder)

    def describe(self, seal: Seal) -> Seal:
        adapters = []
        for path, proof, second in self._with_second_folders():
            relative, live = path.relative_to(self._folder).as_posix(), adapter_digest(proof.record.tensors)
            adapters.append(
                SealedAdapter(proof.adapter, relative, proof.digest, live, exploded=proof.has_exploded)
            )
            adapters += [replace(adapters[-1], folder=second.as_posix(), copy=True)] if second else []
        return replace(seal, adapters=tuple(adapters))

    def restore(self, folder: Path, coordinator: Coordinator) -> None:
        coordinator.agree(lambda: drop_stray_adapters(self._run, folder))
        confirm_restored(self._run, coordinator, folder, trains_on=True)

    def _with_second_folders(self) -> Iterator[tuple[Path, Proof, Path | None]]:
        """Each adapter's folder, with that of its second copy relative to the checkpoint."""
        subdir, top = self._run.options.subdir, adapter_home(self._folder)
        for proofs in self._proofs.values():
            for path, proof in proofs.items():
                is_copied = subdir is not None and path.is_relative_to(top)
                yield path, proof, Path(subdir or "", path.relative_to(top)) if is_copied else None

    def _copy_into_subdir(self, checkpoint: Checkpoint) -> None:
        run, folder = self._run, self._folder
        if (subdir := run.options.subdir) is None:
            return

        def copy() -> None:
            for path, _, second in self._with_second_folders():
                if second and (weights := weights_in(path)):
                    _copy_present(path, folder / second, [names.CONFIG, weights.name])
            for target in run.targets:
                _copy_present(
                    adapter_home(folder) / target.folder, folder / subdir / target.folder, [names.MODEL_CARD]
                )
                run.save_companions(folder / subdir / target.folder)

        checkpoint.coordinator.agree(lambda: now_or_later(checkpoint.staging, copy) if run.writes else None)


class PortableState(Part):
    """With `portable=True`, the optimizer's state by parameter name. `write` may be called again."""

    name = "portable"

    def __init__(self, run: RunContext, plan: resume.ResumePlan | None) -> None:
        """`plan` is for restoring. There is none if the loop has resumed unguarded."""
        self._run, self._plan, self._is_written = run, plan, False

    def write(self, checkpoint: Checkpoint) -> None:
        run, folder = self._run, checkpoint.folder
        if run.options.portable and not self._is_written:
            portable.add_to_checkpoint(run, checkpoint)
        elif not run.options.portable and checkpoint.other_code.has_written:
            # The loop has written over an earlier checkpoint of this name, to which they belonged.
            is_stale = run.writes and CheckpointStatus(folder).files.has_portable
            checkpoint.coordinator.in_turn(is_stale, lambda: atomic.remove_folder(folder / names.PORTABLE))
        self._is_written = True

    def restore(self, folder: Path, coordinator: Coordinator) -> None:
        if self._plan:
            chosen = self._plan.portable
        else:
            # Finding no optimizer state that it knows, the Trainer has gone on without a word.
            chosen = resume.choose_files(self._run, coordinator, read_together(coordinator, folder).files)
        if chosen:
            chosen.complete(self._run, coordinator)


def _copy_present(source: Path, target: Path, files: list[str]) -> None:
    """Leaves alone those that are there already."""
    for name in files:
        old, new = source / name, target / name
        if old.is_file() and not (new.is_file() and atomic.file_digest(old) == atomic.file_digest(new)):
            atomic.copy_file(old, new)
