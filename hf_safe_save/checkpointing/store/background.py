"""The threads that finish and upload checkpoints while training goes on, and that SIGTERM waits for."""

from __future__ import annotations

import atexit
import os
import signal
import threading
from collections.abc import Callable
from concurrent import futures
from types import FrameType

from hf_safe_save.checkpointing.store.sigterm import default_again

# No lock guards these, since the code that a signal interrupts might hold it.
_running: set[BackgroundWork] = set()
_deferred_signals: list[int] = []
if hasattr(os, "register_at_fork"):
    # A forked child, such as a pool's worker, has the handler and not the threads.
    os.register_at_fork(after_in_child=_running.clear)
    os.register_at_fork(after_in_child=_deferred_signals.clear)


class BackgroundWork:
    """The thread that trains makes one, or other such work does. No method involves another rank."""

    def __init__(self, work: Callable[[], object], name: str = "checkpoint") -> None:
        self._outcome: futures.Future[BaseException | None] = futures.Future()
        _running.add(self)
        # A script's own handler decides for itself when to stop, and the end of training waits.
        _swap_sigterm_handler(signal.SIG_DFL, _defer)
        # A daemon, so that it can be given up. `_wait_for_all` makes the interpreter's exit wait for it.
        threading.Thread(target=self._run, args=(work,), name=f"hf_safe_save {name}", daemon=True).start()

    def join(self) -> BaseException | None:
        """Waits for the work, and gives what it raised."""
        error = self._outcome.result()
        _tidy_up()
        return error

    def is_done_within(self, seconds: float) -> bool:
        return bool(futures.wait([self._outcome], seconds).done)

    def give_up(self) -> None:
        """From now on, neither SIGTERM nor the interpreter's exit waits for it."""
        _running.discard(self)
        _tidy_up()

    @property
    def has_failed(self) -> bool:
        return self._outcome.done() and self._outcome.result() is not None

    def _run(self, work: Callable[[], object]) -> None:
        error = None
        try:
            work()
        except BaseException as raised:
            error = raised
        _running.discard(self)
        _end_if_due()
        self._outcome.set_result(error)


def stop_if_signalled() -> None:
    """After SIGTERM, training stops here. It might otherwise make new work faster than it is done."""
    while _deferred_signals and (running := list(_running)):
        running[0].join()
    _tidy_up()


@atexit.register
def _wait_for_all() -> None:
    while running := list(_running):
        running[0].join()


def _tidy_up() -> None:
    """Removes our handler once all work is done: none runs on a rank that hangs in a collective."""
    if not _running:
        _swap_sigterm_handler(_defer, signal.SIG_DFL)


def _defer(number: int, frame: FrameType | None) -> None:
    """It stays in place, because a worker may be signalled both by the scheduler and by its launcher."""
    _deferred_signals.append(number)
    _end_if_due()


def _end_if_due() -> None:
    if _deferred_signals and not _running:
        default_again()
        os.kill(os.getpid(), signal.SIGTERM)
        # A container's first process outlives it.
        _deferred_signals.clear()


def _swap_sigterm_handler(old: object, new: signal.Handlers | Callable[..., None]) -> None:
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == old:
        signal.signal(signal.SIGTERM, new)
