"""Keeps a mirror up with a run, without ever making training wait. `uploads` does the writing.

Each sealed checkpoint makes an order: to have that checkpoint and the best one in the mirror, and any
that the run keeps on purpose and the mirror lacks. A thread works
through the orders, and drops each that has a newer one behind it. So at most two orders hold files on the
disk. If all ranks share a disk, rank 0 works alone, and can finish after the others have died. Otherwise
every rank's thread takes each order together with the others.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from hf_safe_save.checkpointing.store.background import BackgroundWork
from hf_safe_save.checkpointing.store.disks import clear_transit, find_disk, transit_folder
from hf_safe_save.checkpointing.store.output_dir import OutputDir
from hf_safe_save.checkpointing.store.settings import Settings
from hf_safe_save.checkpointing.store.uploads import OnDisk, Uploads, pin
from hf_safe_save.distributed.coordinator import Coordinator, coordinate, findings_of
from hf_safe_save.errors import SafeSaveError, failure
from hf_safe_save.findings import Code, error, warning
from hf_safe_save.log import logger
from hf_safe_save.storage import atomic, layout, names
from hf_safe_save.storage.remote import Storage
from hf_safe_save.verification.status import CheckpointStatus

_SECONDS_UNTIL_TOLD = 1.0


@dataclass
class _Order:
    # Every rank that gets orders counts them alike.
    number: int
    # By name, and the best first: a checkpoint is of less use without it.
    checkpoints: dict[str, OnDisk | None]
    best: str | None
    final: Path | None
    # The folder of links that keeps the checkpoints' files.
    pins: Path
    is_dropped: bool = False


class Mirror:
    """Every rank has one for a run, and calls every method."""

    def __init__(
        self,
        settings: Settings,
        coordinator: Coordinator,
        storage: Storage,
        job: OutputDir,
        *,
        will_save: bool,
    ) -> None:
        """Raises unless each disk can write to `storage`.

        The checkpoints of `job` will follow those there.
        """
        self._directory = directory = settings.directory
        self._settings, self._leads = settings, coordinator.leads
        self._disk = disk = find_disk(coordinator, directory, settings.leads_node)
        self._uploads = uploads = Uploads(storage, job)
        coordinator.agree(lambda: clear_transit(directory) if disk.is_kept_here else None)
        probes = disk.is_kept_here and will_save
        coordinator.agree(lambda: uploads.require_writable(directory, coordinator.rank) if probes else None)
        coordinator.from_leader(uploads.survey)
        self._job, self._sent = job, set[str]()
        self._newest: str | None = None
        # Those that the mirror has not got yet.
        self._bases = list(settings.bases)
        self._numbers = itertools.count()
        self._lock, self._waiting = threading.Lock(), collections.deque[_Order]()
        self._work: BackgroundWork | None = None
        self._is_working = self._is_given_up = False
        # Of the last order that was not dropped.
        self._failure: SafeSaveError | None = None

    def catch_up(self, coordinator: Coordinator, resumed_from: Path | None) -> None:
        """The job before may have died between a seal and the end of its upload."""

        def find_unsent() -> tuple[str, str | None] | None:
            if resumed_from is None or layout.real(resumed_from.parent) != layout.real(self._directory):
                return None
            seal = CheckpointStatus(resumed_from).seal if names.step_of(resumed_from) is not None else None
            return (resumed_from.name, seal.best) if seal and seal.age > self._uploads.newest_age else None

        if unsent := coordinator.from_leader(find_unsent):
            self._order(*unsent, [])

    def send(self, coordinator: Coordinator, name: str, best: str | None) -> None:
        """Orders the sealed checkpoint `name` and rank 0's `best`, and does not wait for the mirror."""
        deciding = Coordinator() if self._disk.is_the_only_one else coordinator
        self._order(name, *deciding.from_leader(lambda: (best, self._overdue())))

    def send_alone(self, name: str, best: str | None) -> None:
        """For a rank that cannot know what the others do. Several disks would have to send it together."""
        if self._disk.is_the_only_one:
            self._order(name, best, self._overdue())

    def finish(self, coordinator: Coordinator, best: str | None, final: Path | None) -> None:
        """Waits until the mirror has the newest checkpoint, the best and the `final` folder, or raises."""
        best, overdue = coordinator.from_leader(lambda: (best, self._overdue()))

        def send_the_rest() -> None:
            # First, as an order that still waits would be dropped for the next.
            self.join()
            self._order(self._newest, best, overdue, final)
            self.join()
            if self._failure and self._leads:
                message = f"The mirror lacks the end of this run. All of it is in {self._directory}."
                behind = error(Code.MIRROR_BEHIND, message, file=self._uploads.storage.url)
                raise failure(behind, *self._failure.findings)

        coordinator.agree(send_the_rest)

    def join(self) -> None:
        """Waits for the uploads. Ctrl-C gives them up, here and in any later call. Local to this rank."""
        if self._work is None or self._is_given_up:
            return
        try:
            if not self._work.is_done_within(_SECONDS_UNTIL_TOLD) and self._leads:
                logger.info(
                    "Waiting for the upload to %s. Ctrl-C ends the wait; all is saved in %s.",
                    self._uploads.storage.url,
                    self._directory,
                )
            self._work.join()
        except KeyboardInterrupt:
            self._is_given_up = True
            self._work.give_up()
            raise

    def _overdue(self) -> list[str]:
        """Checkpoints that must not be skipped, and whose own order may have been dropped or have failed."""
        return [name for name in self._job.irreplaceable if name not in self._sent]

    def _order(
        self, name: str | None, best: str | None, overdue: list[str], final: Path | None = None
    ) -> None:
        self._newest, best = name, best if names.step_of(Path(best or "")) is not None else None
        if self._disk.is_the_only_one and not self._disk.is_kept_here:
            return
        pins = transit_folder(self._directory)
        checkpoints = {
            wanted: self._pin(wanted, pins) for wanted in dict.fromkeys((best, name, *overdue)) if wanted
        }
        with self._lock:
            if self._waiting:
                self._drop(self._waiting[-1])
            self._waiting.append(_Order(next(self._numbers), checkpoints, best, final, pins))
            if not self._is_working:
                self._is_working, self._work = True, BackgroundWork(self._work_through, "mirror")

    def _pin(self, name: str, pins: Path) -> OnDisk | None:
        if not self._disk.is_kept_here:
            return OnDisk({}, None)
        return pin(self._directory / name, pins / name, is_sealed_here=self._settings.writes)

    def _drop(self, order: _Order) -> None:
        order.is_dropped = True
        atomic.remove_folder(order.pins)
        self._warn(f"Uploads are slower than checkpoints, so the mirror skips to {self._newest}.")

    def _work_through(self) -> None:
        while order := self._next_order():
            try:
                while self._carry_out(order):
                    pass
            except Exception as exception:
                self._note(failure(*findings_of(exception)), "A checkpoint")
            finally:
                atomic.remove_folder(order.pins)

    def _next_order(self) -> _Order | None:
        with self._lock:
            self._is_working = bool(self._waiting) and not self._is_given_up
            return self._waiting.popleft() if self._is_working else None

    def _carry_out(self, order: _Order) -> bool:
        """True if it must be tried again, as another node was still at an order that this one gave up."""
        uploads = self._uploads
        with self._coordinate() as coordinator:
            numbers, is_dropped = coordinator.decide(
                lambda: (order.number, order.is_dropped),
                lambda orders: (sorted({n for n, _ in orders}), any(dropped for _, dropped in orders)),
            )
            if len(numbers) > 1 or is_dropped:
                return len(numbers) > 1 and order.number == numbers[-1]
            self._failure = None
            # First, as no checkpoint can be loaded without.
            while self._bases and self._leads and self._failure is None:
                self._attempt(self._bases[0].name, lambda: uploads.send_own_base(self._bases[0]))
                self._bases = self._bases if self._failure else self._bases[1:]
            for name, here in order.checkpoints.items():
                self._attempt(name, functools.partial(uploads.send_checkpoint, coordinator, name, here))
            self._sent.update(order.checkpoints if self._failure is None else ())
        if self._leads:
            self._conclude(order)
        return False

    def _conclude(self, order: _Order) -> None:
        uploads = self._uploads
        if self._failure is None:
            try:
                uploads.delete_expired(order.best)
            except SafeSaveError as refusal:
                logger.warning("An old checkpoint stays in the mirror.\n%s", refusal)
        if final := order.final:
            name = final.relative_to(self._directory).as_posix()
            self._attempt(name, lambda: uploads.send_final(final, name))

    def _coordinate(self) -> contextlib.AbstractContextManager[Coordinator]:
        if self._disk.is_the_only_one:
            return contextlib.nullcontext(Coordinator())
        return coordinate("mirror", self._settings.timeout, "Every node must send its files to the mirror.")

    def _attempt(self, name: str, upload: Callable[[], object]) -> None:
        try:
            upload()
        except SafeSaveError as refusal:
            self._note(refusal, name)

    def _note(self, refusal: SafeSaveError, what: str) -> None:
        self._failure = refusal
        self._warn(f"{what} did not reach the mirror. {refusal}")

    def _warn(self, message: str) -> None:
        if self._leads:
            logger.warning("%s", warning(Code.MIRROR_BEHIND, message, file=self._uploads.storage.url))
