"""The handler for SIGTERM while a run trains, and what keeps its data loaders' workers alive meanwhile."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

# A scheduler signals every process, and a launcher then passes its own signal on. That is still one signal.
_ECHO_SECONDS = 0.3


class Sigterm:
    """Calls `on_signal`, and then the script's handler if there is one."""

    def __init__(self, on_signal: Callable[[], object], *, saves: bool, overrules: bool) -> None:
        """With `saves`, a checkpoint follows the signal.

        With `overrules`, the handler in place is a library's.
        """
        self._on_signal, self._theirs, self._pid = on_signal, signal.getsignal(signal.SIGTERM), os.getpid()
        is_main = threading.current_thread() is threading.main_thread()
        self._has_theirs = is_main and callable(self._theirs)
        self.saves = saves and (self._has_theirs or (is_main and self._theirs == signal.SIG_DFL))
        # Whether it is for us to end the process.
        self.ends_process = self.saves and (overrules or not self._has_theirs)
        self.has_come = self._is_news = False

    @property
    def must_end(self) -> bool:
        return self.has_come and self.ends_process

    def take_news(self) -> bool:
        """Whether the signal has come since the last call."""
        is_news, self._is_news = self._is_news, False
        return is_news

    def install(self) -> None:
        if self.saves or self._has_theirs:
            signal.signal(signal.SIGTERM, self._handle)

    def remove(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._theirs)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._pid:
            if self.ends_process and not self.has_come:
                timer = threading.Timer(_ECHO_SECONDS, default_again)
                timer.daemon = True
                timer.start()
            self.has_come = self._is_news = True
            self._on_signal()
        elif self.ends_process:
            # A forked child, such as a pool's worker, has inherited this handler.
            end_process()
        if callable(self._theirs):
            self._theirs(number, frame)


def default_again() -> None:
    """From now on SIGTERM ends the process, also if it hangs.

    Unlike `signal.signal`, this works in any thread.
    """
    # The null pointer is SIG_DFL.
    ctypes.pythonapi.PyOS_setsig(int(signal.SIGTERM), None)


def end_process() -> NoReturn:
    """Ends by SIGTERM, so that no scheduler takes the job for finished."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    default_again()
    signal.raise_signal(signal.SIGTERM)
    # A container's first process outlives it.
    os._exit(128 + signal.SIGTERM)


def iterate_sheltered(iterate: Callable[[Any], Any], loader: Any) -> Any:
    """Stands in for `DataLoader.__iter__`, and starts workers that take SIGTERM from this process alone.

    torchrun and Slurm signal the workers too, and torch ends training when one dies.
    """
    if not loader.num_workers or not hasattr(signal, "sigwaitinfo"):
        return iterate(loader)
    theirs = loader.worker_init_fn
    loader.worker_init_fn = functools.partial(_shelter, os.getpid(), theirs)
    # The workers inherit this, so that they are safe from their first moment.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        return iterate(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        loader.worker_init_fn = theirs


def _shelter(trainer: int, theirs: Callable[[int], object] | None, worker: int) -> None:
    def listen() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != trainer:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=listen, name="hf_safe_save sigterm", daemon=True).start()
    if theirs is not None:
        theirs(worker)
