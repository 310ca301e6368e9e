"""A `Part` is one thing that a checkpoint holds. A `Checkpoint` is what a part is given while it is saved."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from hf_safe_save.checkpointing.store.output_dir import OutputDir
from hf_safe_save.checkpointing.store.settings import Settings
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.distributed.staging import Staging
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.seal import WRITING, Seal


class Part:
    """To add a part, give it a `name`, its `files`, `write` and `restore`. The other methods are optional.

    They are listed in the order in which `CheckpointStore.saving` calls them. Whatever they raise fails the
    checkpoint on every rank.
    """

    # As the seal records it.
    name: str
    # Paths inside the checkpoint. It is not resumed unless these are exactly as they were sealed.
    files: Sequence[str] = ()

    def write(self, checkpoint: Checkpoint) -> None:
        """Writes into `checkpoint.folder`, without syncing. Every rank calls this, while training waits.

        A file that all ranks share is written only where `checkpoint.writes` is true. If there is a
        `checkpoint.staging`, the part may copy its state there and leave the writing with `staging.later`.
        It may be called a second time, if a subclass of the Trainer needs the folder complete sooner.
        """

    def mend(self, checkpoint: Checkpoint) -> None:
        """Puts right what other code, such as a callback, has done to the files since they were written.

        Every rank calls this if there was such code, while training still waits.
        """

    def prove(self, checkpoint: Checkpoint) -> None:
        """Raises unless the files hold what was written. Writers call this in the thread, after the sync.

        Training has gone on by now, so this must not look at the live model.
        """
        if missing := [name for name in self.files if not (checkpoint.folder / name).is_file()]:
            message = f"The part {self.name!r} did not write {missing[0]}."
            raise fail(Code.WRITE_FAILED, message, file=checkpoint.folder)

    def describe(self, seal: Seal) -> Seal:
        """Gives `seal` with what this part has to add. Writers call this, in either thread."""
        return seal

    def after_seal(self, checkpoint: Checkpoint) -> None:
        """For what must never happen to an unsealed checkpoint. Writers call this in the thread."""

    def conclude(self, checkpoint: Checkpoint) -> None:
        """Learns `checkpoint.outcome`. Every rank calls this in the thread that trains."""

    def restore(self, folder: Path, coordinator: Coordinator) -> None:
        """Gives the live objects the state that the checkpoint in `folder` holds. Every rank calls this."""


class OtherCode(NamedTuple):
    """What code that is no part, such as a user's callback, does with a checkpoint on any rank."""

    # It may make the folder itself, and fail if that exists. So the caller calls `steps.mark` later.
    makes_folder: bool = False
    # It takes part in writing the files, so it is not known what they hold.
    helps_write: bool = False
    # It needs the files as soon as they are written, and may change them.
    reads: bool = False
    # It needs the seal before training goes on.
    waits: bool = False
    # It has written the folder, and deleted older ones, before the store was asked.
    has_written: bool = False

    @property
    def needs_files(self) -> bool:
        """Whether the writing must not be left to the thread."""
        return self.reads or self.waits


# "failed": nothing takes the folder for this run's checkpoint. "left": it is not sealed, because other code
# took it away, or because it failed and stays as the only one there is.
Outcome = Literal["sealed", "failed", "left"]


class Checkpoint:
    """One checkpoint while it is being saved."""

    def __init__(
        self,
        step: int,
        parts: Sequence[Part],
        other_code: OtherCode,
        settings: Settings,
        coordinator: Coordinator,
        output_dir: OutputDir,
        is_timed: bool,
    ) -> None:
        self.step, self.folder = step, settings.directory.absolute() / f"checkpoint-{step}"
        # The ranks that save it. Put what may fail on one rank alone inside `coordinator.agree`.
        self.coordinator = coordinator
        # True on the ranks that write the files which all ranks share.
        self.writes = settings.writes
        # Memory that outlasts the step. None unless the writing may be left to the thread.
        self.staging: Staging | None = None
        # Which checkpoints stay once this one is sealed. A part that deletes them itself lifts the limit.
        self.keep = settings.keep
        # None while it is being saved.
        self.outcome: Outcome | None = None

        # The rest is for the store's steps.
        self.parts, self.other_code, self.settings, self.output_dir = parts, other_code, settings, output_dir
        # What safe_save.json says, or is about to.
        self.seal = Seal(
            WRITING,
            step,
            output_dir.run_id,
            0,
            settings.world_size,
            settings.backend,
            keep=settings.keep,
            timed=is_timed,
        )
        # Whether ranks other than rank 0 write, as with `save_on_each_node`.
        self.has_several_writers = False
        # Whether no earlier checkpoint of this name is in the folder any more, and whether it has our mark.
        self.owns_folder = self.is_marked = False
        # On writers, the files that any rank has hashed.
        self.hashed: dict[str, Any] = {}

    def conclude(self) -> None:
        """Tells the parts the outcome, once. Then lets go of them, as they hold the model."""
        parts, self.parts, self.staging = self.parts, (), None
        for part in parts:
            part.conclude(self)
