"""Signs of life through the c10d store, so that a slow rank is told from a lost one."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence

import torch.distributed as dist

from hf_safe_save.distributed.link import Link, default_link


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def global_rank() -> int:
    return dist.get_rank() if is_distributed() else 0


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
def beating(timeout: float, link: Link | None = None) -> Iterator[None]:
    """While this lasts, the other ranks see that this one is in a save."""
    if link is None and not is_distributed():
        yield
        return
    link = link or default_link()
    store, rank, done = link.store, link.rank, threading.Event()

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


class Listener:
    """Finds the ranks whose counter of some kind, such as "alive", has stood still for `timeout` seconds.

    Rank 0 listens to the others, and they only to rank 0, so that a late rank costs each one request.
    """

    def __init__(self, link: Link, kind: str, timeout: float) -> None:
        self._link, self._kind, self._timeout = link, kind, timeout
        self._start = time.monotonic()
        self._heard: dict[int, tuple[int, float]] = {}

    def silent(self, ranks: Sequence[int]) -> list[int]:
        now = time.monotonic()
        for rank, count in zip(ranks, self._link.counts(self._kind, ranks) if ranks else (), strict=True):
            if self._heard.setdefault(rank, (count, self._start))[0] != count:
                self._heard[rank] = (count, now)
        return [rank for rank in ranks if now - self._heard[rank][1] >= self._timeout]
