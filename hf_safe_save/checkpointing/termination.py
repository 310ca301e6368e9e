"""Notices SIGTERM, so that a run which stopped for it is not taken for one that finished."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


@contextlib.contextmanager
def noting_sigterm(note: Callable[[], object]) -> Iterator[None]:
    """Calls `note` ahead of the handler in place. Without one, the signal ends the process as ever."""
    theirs = signal.getsignal(signal.SIGTERM)
    if not callable(theirs) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def ours(number: int, frame: FrameType | None) -> None:
        note()
        theirs(number, frame)

    signal.signal(signal.SIGTERM, ours)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is ours:
            signal.signal(signal.SIGTERM, theirs)
