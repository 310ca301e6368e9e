"""The thread that finishes one checkpoint while training goes on, and that SIGTERM waits for."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from types import FrameType


class BackgroundWork:
    """The thread that trains makes one, and calls its methods. None of them involves another rank."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._outcome: Future[BaseException | None] = Future()
        self._process = os.getpid()
        # A script's own handler decides for itself when to stop, and the end of training waits.
        if threading.current_thread() is threading.main_thread() and _sigterm_handler() == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._end_when_done)
        # No daemon, so that the interpreter's exit waits for it.
        threading.Thread(target=self._run, args=(work,), name="hf_safe_save checkpoint", daemon=False).start()

    def join(self) -> BaseException | None:
        """Waits for the work, and gives what it raised."""
        error = self._outcome.result()
        self.tidy_up()
        return error

    def tidy_up(self) -> None:
        """Removes our handler once the work is done: none runs on a rank that hangs in a collective."""
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and self._outcome.done() and _sigterm_handler() == self._end_when_done:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _run(self, work: Callable[[], object]) -> None:
        try:
            work()
        except BaseException as error:
            self._outcome.set_result(error)
        else:
            self._outcome.set_result(None)

    def _end_when_done(self, number: int, frame: FrameType | None) -> None:
        """It must not wait here, since the code that it interrupted may hold a lock that the work needs."""
        signal.signal(number, signal.SIG_DFL)
        # A forked child, such as a pool's worker, has the handler and not the thread.
        if os.getpid() != self._process:
            os.kill(os.getpid(), number)
        self._outcome.add_done_callback(lambda _: os.kill(os.getpid(), number))


def _sigterm_handler() -> object:
    return signal.getsignal(signal.SIGTERM)
