"""Signs of life through the c10d store, so that a slow rank is told from a lost one."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Iterator, Sequence

import torch.distributed as dist

from hf_safe_save.distributed.store import Link, default_link

_LONGEST_INTERVAL = 0.5


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def global_rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def beat_interval(timeout: float) -> float:
    return min(timeout / 5, _LONGEST_INTERVAL)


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
    if link not in _HEARTS:
        _HEARTS[link] = _Heart(link)
    with _HEARTS[link].beating(beat_interval(timeout)):
        yield


class _Heart:
    """A thread that lasts as long as the link, and touches the store only during a save."""

    def __init__(self, link: Link) -> None:
        self._link = weakref.ref(link)
        # One for each save that is going on.
        self._intervals: list[float] = []
        self._lock, self._hurry = threading.Lock(), threading.Event()
        threading.Thread(target=self._run, name="hf_safe_save pulse", daemon=True).start()

    @contextlib.contextmanager
    def beating(self, interval: float) -> Iterator[None]:
        self._intervals.append(interval)
        if interval < _LONGEST_INTERVAL:
            self._hurry.set()
        try:
            yield
        finally:
            # No request may be under way once the save is over: the process may be about to end.
            with self._lock:
                self._intervals.remove(interval)

    def _run(self) -> None:
        while self._link() is not None:
            self._hurry.wait(min(self._intervals, default=_LONGEST_INTERVAL))
            self._hurry.clear()
            # If the store is gone, the main thread learns of it by itself.
            with self._lock, contextlib.suppress(RuntimeError):
                self._beat()

    def _beat(self) -> None:
        if self._intervals and (link := self._link()):
            link.store.add(f"alive/{link.rank}", 1)
            if _steps_running:
                link.store.add(f"working/{link.rank}", 1)


_HEARTS: weakref.WeakKeyDictionary[Link, _Heart] = weakref.WeakKeyDictionary()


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
