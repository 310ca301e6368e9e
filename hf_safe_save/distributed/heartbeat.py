"""Tells a slow rank from a lost one: by signs of life in the c10d store, and a roll call before a save.

During a save, each rank's thread raises two counters: "alive", and "working" while it runs a step of ours.
"""

from __future__ import annotations

import contextlib
import json
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from hf_safe_save.distributed.store import Link, Round
from hf_safe_save.errors import SafeSaveError, failure
from hf_safe_save.findings import Code, Finding, Severity, name_ranks

_LONGEST_INTERVAL = 0.5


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
def beating(link: Link, timeout: float) -> Iterator[None]:
    """While this lasts, the other ranks see that this one is in a save."""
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
        threading.Thread(target=self._run, name="hf_safe_save heartbeat", daemon=True).start()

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


def roll_call(link: Link, purpose: str, timeout: float, advice: str) -> str:
    """Every rank calls this, and gets a prefix for this save's keys. Raises if some do not come."""
    if link.rank == 0 and purpose not in link.purposes:
        # Ranks from before a restart may have answered the call that is open. The living answer again.
        link.purposes.add(purpose)
        _Call(link, purpose, timeout).close({})
    while True:
        call = _Call(link, purpose, timeout)
        outcome = call.answer()
        if "missing" in outcome:
            raise missing_ranks(outcome["missing"], timeout, advice)
        if "solo_saves" in outcome:
            # What rank 0 saved alone before this call answers no later save.
            link.solo_saves = outcome["solo_saves"]
            return call.name


def calling(purpose: str) -> str:
    """The kind of counter that rank 0 raises for as long as it waits for the others to answer."""
    return f"{purpose}/calling"


def missing_ranks(missing: list[int], timeout: float, advice: str) -> SafeSaveError:
    message = f"Waited {timeout:g} s for {name_ranks(missing)}, and wrote nothing. {advice}"
    return failure(Finding(Code.RANKS_MISSING, Severity.ERROR, message, ranks=tuple(missing)))


class _Call:
    """One roll call. The store numbers it, so one that only some ranks made leaves none out of step."""

    def __init__(self, link: Link, purpose: str, timeout: float) -> None:
        self._link, self._purpose, self._interval = link, purpose, beat_interval(timeout)
        self._number = link.store.add(f"{purpose}/next", 0)
        self.name = f"{purpose}/{self._number}"
        self._round = Round(link, f"{self.name}/0")
        # A rank that is still writing another save is on its way.
        self._workers = Listener(link, "working", timeout)
        self._caller = Listener(link, calling(purpose), timeout)

    def answer(self) -> dict[str, Any]:
        try:
            self._round.post("")
            if self._link.rank != 0:
                outcome = self._round.outcome(self._interval, self._watch_leader)
            else:
                self._call_out()
                self._round.collect(self._interval, self._watch_others)
                # If the call was cut short, that outcome stands.
                outcome = self.close({"solo_saves": self._link.solo_saves})
                self._round.forget_messages()
        except BaseException:
            # As after Ctrl-C. The others must not count on this rank.
            with contextlib.suppress(RuntimeError):
                self.close({"missing": [self._link.rank]})
            raise
        fields: dict[str, Any] = json.loads(outcome)
        return fields

    def close(self, outcome: dict[str, Any]) -> bytes:
        # In this order, so that no rank joins a call that has an outcome.
        self._link.store.compare_set(f"{self._purpose}/next", str(self._number), str(self._number + 1))
        return self._round.cut_short(json.dumps(outcome))

    def _call_out(self) -> None:
        self._link.store.add(f"{calling(self._purpose)}/0", 1)

    def _watch_others(self) -> None:
        self._call_out()
        absent = self._round.absent()
        if absent and self._workers.silent(absent) == absent:
            self.close({"missing": absent})

    def _watch_leader(self) -> None:
        if all([self._workers.silent([0]), self._caller.silent([0])]):
            self.close({"missing": sorted({0, *self._round.absent()})})
