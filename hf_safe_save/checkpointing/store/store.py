"""The store of a run's checkpoints. `CheckpointStore.saving` is one save, from top to bottom."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from hf_safe_save.checkpointing.store import steps
from hf_safe_save.checkpointing.store.background import BackgroundWork
from hf_safe_save.checkpointing.store.failures import abandoning_on_error
from hf_safe_save.checkpointing.store.mirror import Mirror
from hf_safe_save.checkpointing.store.output_dir import OutputDir
from hf_safe_save.checkpointing.store.part import Checkpoint, OtherCode, Part
from hf_safe_save.checkpointing.store.runs import Run
from hf_safe_save.checkpointing.store.settings import Settings
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.distributed.staging import Staging
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.storage import atomic
from hf_safe_save.verification.status import CheckpointStatus


class CheckpointStore:
    """Every rank has one for a run, and calls `open`, then `save` for each checkpoint, `wait` and `close`.

    Before that, `resuming.Search` finds the run and its checkpoint, and `resuming.restore` loads the parts.
    One checkpoint is in flight at a time. The next one waits for it, and raises its failure.
    """

    def __init__(self, settings: Settings) -> None:
        # The caller may replace them between two checkpoints.
        self.settings = settings
        self.output_dir = OutputDir()
        self.mirror: Mirror | None = None
        # The latest checkpoint, whether or not it is done.
        self.last: Checkpoint | None = None
        self._staging = Staging()
        # The thread that finishes it, until `wait` has told the parts how that went and raised its failure.
        self._thread: BackgroundWork | None = None

    def open(
        self, coordinator: Coordinator, run: Run, resumed_from: Path | None, *, will_save: bool = True
    ) -> None:
        """Before the first step. Raises unless checkpoints can be written, also to the mirror."""
        settings, output_dir = self.settings, self.output_dir
        output_dir.run_id, output_dir.identity = (
            coordinator.from_leader(lambda: output_dir.run_id),
            run.identity,
        )
        coordinator.agree(lambda: output_dir.list_once(settings))
        coordinator.in_turn(settings.writes, output_dir.enter)
        # The checkpoint that the run resumed from may lie in another folder than the new ones.
        output_dir.follow([CheckpointStatus(resumed_from).seal] if resumed_from else [])
        if storage := coordinator.agree(lambda: run.storage(settings)):
            self.mirror = Mirror(settings, coordinator, storage, output_dir, will_save=will_save)
            self.mirror.catch_up(coordinator, resumed_from)
        if run.saved is None:
            coordinator.from_leader(output_dir.earlier.copy_results)

    def save(self, step: int, parts: Sequence[Part], *, is_timed: bool = False) -> None:
        """Saves checkpoint-`step`. Returns once training may go on, while a thread seals it."""
        with self.saving(step, parts, OtherCode(), is_timed=is_timed):
            pass

    @contextlib.contextmanager
    def saving(
        self, step: int, parts: Sequence[Part], other_code: OtherCode, *, is_timed: bool = False
    ) -> Iterator[Checkpoint]:
        """The same, with a block in which other code may use the folder before it is sealed.

        A save that ends early without raising, as `abandoning_on_error` allows, has its `outcome` set.
        """
        self.wait()
        with contextlib.ExitStack() as meeting:
            coordinator = meeting.enter_context(self.settings.coordinate("checkpoint"))
            checkpoint = Checkpoint(
                step, parts, other_code, self.settings, coordinator, self.output_dir, is_timed
            )
            self.last, folder = checkpoint, checkpoint.folder

            # 1. While training waits: agree on the step, mark the folder, and write each part.
            with abandoning_on_error(checkpoint), atomic.syncing_later(folder):
                steps.agree_and_mark(checkpoint)
                if self.settings.background and not checkpoint.other_code.needs_files:
                    checkpoint.staging = self._staging.cleared()
                for part in parts:
                    part.write(checkpoint)
                steps.declare_saved(checkpoint)

            # 2. Other code has its turn, and the parts put right what it has damaged.
            try:
                yield checkpoint
            except SystemExit:
                self._seal_before_exit(checkpoint)
                raise
            if checkpoint.other_code.reads and checkpoint.outcome is None:
                with abandoning_on_error(checkpoint), atomic.syncing_later(folder):
                    steps.require_present(checkpoint)
                    for part in parts:
                        part.mend(checkpoint)
                    steps.declare_saved(checkpoint)

            # 3. In the thread: sync, hash, prove and seal. Only then delete older ones, push and mirror.
            def finish(meeting: contextlib.ExitStack) -> None:
                with meeting, abandoning_on_error(checkpoint, is_behind_training=True):
                    if checkpoint.staging is not None:
                        coordinator.agree(checkpoint.staging.write)
                    then = [steps.prove, steps.seal, steps.retire]
                    steps.on_every_rank(checkpoint, steps.sync_and_hash, then_on_writers=then)
                    checkpoint.outcome = "sealed"
                    if self.mirror:
                        self.mirror.send(coordinator, folder.name, checkpoint.seal.best)

            if checkpoint.outcome is None:
                # The ranks stay met until the thread is done.
                self._thread = BackgroundWork(functools.partial(finish, meeting.pop_all()))
            else:
                checkpoint.conclude()
        if checkpoint.other_code.waits:
            self.wait()

    @property
    def has_failed(self) -> bool:
        """Whether `wait` is already known to raise. One rank may learn of that before another."""
        return self._thread is not None and self._thread.has_failed

    def join(self) -> None:
        """Waits until no checkpoint is in flight. Any rank may call it alone, as it changes nothing."""
        if self._thread:
            self._thread.join()

    def wait(self, *, raises: bool = True) -> None:
        """Waits for the checkpoint in flight, and raises its failure or leaves that for the next call."""
        failure = self._thread.join() if self._thread else None
        if self.last:
            self.last.conclude()
            # Ranks that are out of step can do nothing more together.
            raises |= self.last.coordinator.broken
        if raises:
            self._thread = None
            if failure is not None:
                raise failure

    def close(self) -> None:
        """Waits for the thread and the uploads, without raising. Local to this rank, and may be repeated."""
        self.join()
        if self.mirror:
            self.mirror.join()
        if self.last:
            self.last.conclude()
        self._thread, self.mirror, self._staging = None, None, Staging()
        self.output_dir.leave()

    def _seal_before_exit(self, checkpoint: Checkpoint) -> None:
        """For a callback that ends the program at a save, as time limits do. It waits for no other rank."""
        if checkpoint.writes and checkpoint.staging is None and checkpoint.outcome is None:
            with contextlib.suppress(OSError, SafeSaveError):
                steps.sync_and_hash(checkpoint)
                steps.prove(checkpoint)
                steps.seal(checkpoint)
                if self.mirror:
                    self.mirror.send_alone(checkpoint.folder.name, checkpoint.seal.best)
