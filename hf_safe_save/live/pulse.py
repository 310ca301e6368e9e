"""Signs of life through the c10d store, so that a slow rank is told from a lost one."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def global_rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def open_store() -> Any:
    from torch._C._distributed_c10d import PrefixStore  # Not in builds without torch.distributed.

    # torchrun's store outlives a restart of the workers.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return PrefixStore(f"hf_safe_save/{attempt}", dist.distributed_c10d._get_default_store())


def beat_interval(timeout: float) -> float:
    return min(timeout / 5, 0.5)


_steps_running: list[None] = []


@contextlib.contextmanager
def working() -> Iterator[None]:
    """Around a step of our own. In other code a rank is alive, but may be stuck in a barrier."""
    _steps_running.append(None)
    try:
        yield
    finally:
        _steps_running.pop()


@contextlib.contextmanager
def beating(timeout: float) -> Iterator[None]:
    """While this lasts, the other ranks see that this one is in a save."""
    if not is_distributed():
        yield
        return
    store, rank, done = open_store(), dist.get_rank(), threading.Event()

    def beat() -> None:
        # If the store is gone, the main thread learns of it by itself.
        with contextlib.suppress(RuntimeError):
            while not done.wait(beat_interval(timeout)):
                store.add(f"alive/{rank}", 1)
                if _steps_running:
                    store.add(f"working/{rank}", 1)

    thread = threading.Thread(target=beat, name="hf_safe_save pulse", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def waiting_turns() -> Iterator[float]:
    """Sleeps between turns, longer as time goes on, and gives the seconds waited.

    Polling, because a blocking wait would hold the store's lock and silence this rank's own pulse.
    """
    start = time.monotonic()
    while True:
        waited = time.monotonic() - start
        yield waited
        time.sleep(min(0.0002 + waited / 50, 0.1))


class Listener:
    """Finds the ranks whose "alive" or "working" count has stood still for `timeout` seconds."""

    def __init__(self, store: Any, kind: str, timeout: float) -> None:
        self._store, self._kind, self._timeout = store, kind, timeout
        self._start = self._listened = time.monotonic()
        self._heard: dict[int, tuple[int, float]] = {}

    def is_due(self) -> bool:
        return time.monotonic() - self._listened >= beat_interval(self._timeout)

    def silent(self, ranks: Iterable[int]) -> list[int]:
        now = self._listened = time.monotonic()
        silent = []
        for rank in ranks:
            count = self._store.add(f"{self._kind}/{rank}", 0)
            if self._heard.setdefault(rank, (count, self._start))[0] != count:
                self._heard[rank] = (count, now)
            if now - self._heard[rank][1] >= self._timeout:
                silent.append(rank)
        return silent
