"""This rank's connection to the c10d store, and one round of messages through it.

`Coordinator` is built on these. Nothing here uses a collective.
"""

from __future__ import annotations

import contextlib
import queue
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch.distributed as dist

# Signs of life end a wait, not the store's clock. It counts milliseconds in 32 bits.
_FOREVER = timedelta(days=20)
_TO_CONNECT = timedelta(seconds=10)
# The kinds of counter that every rank has.
HEARTBEATS = ("alive", "working")
_ABSENT = b"?"
# Its type stubs leave out the stores.
_c10d: Any = dist


class Store(Protocol):
    """The requests that we make of a `torch.distributed.Store`. Only `get` and `multi_get` wait for keys."""

    def get(self, key: str) -> bytes: ...
    def set(self, key: str, value: str | bytes) -> None: ...
    def add(self, key: str, amount: int) -> int: ...
    def append(self, key: str, value: str) -> None: ...
    def check(self, keys: list[str]) -> bool: ...
    def compare_set(self, key: str, expected: str | bytes, value: str | bytes) -> bytes: ...
    def delete_key(self, key: str) -> bool: ...
    def multi_get(self, keys: list[str]) -> list[bytes]: ...
    def multi_set(self, keys: list[str], values: list[str]) -> None: ...


class Link:
    """One rank's connection, for one default process group. Making one needs no other rank.

    A launcher's store outlives a restart of the workers, so it may hold keys of processes that are gone.
    Nothing in the environment tells attempts apart: each node's agent counts restarts in its own way.
    """

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        # Several jobs may share a store, each under a prefix that a second connection would not know.
        prefix = store.compare_set("hf_safe_save", "", f"hf_safe_save/{uuid.uuid4().hex}").decode()
        while isinstance(store, _c10d.PrefixStore):
            store = store.underlying_store
        self.store: Store = _c10d.PrefixStore(prefix, store)
        self._waiter: _Waiter | None = None
        # It waits for one key at a time. A second thread polls, lest each hold up what the other waits for.
        self._waiter_in_use = threading.Lock()
        # torch looks up the server's name for each connection, which can take seconds. No rank waits for it.
        self.connecting = threading.Thread(target=self._connect, args=(store, prefix), daemon=False)
        self.connecting.start()
        if rank == 0:
            # `multi_get` would wait for a counter that nobody has touched yet.
            counters = [f"{kind}/{other}" for kind in HEARTBEATS for other in range(size)]
            self.store.multi_set(counters, ["0"] * len(counters))
        # On rank 0, the purposes for which this process has called the roll.
        self.purposes: set[str] = set()
        # How many saves that rank 0 may have made alone this rank is past.
        self.solo_saves = 0
        # Rank 0 numbers the attempts. The others learn the number when they wait for a solo save.
        self.attempt: int | None = self.store.add("attempt", 1) if rank == 0 else None

    def peek(self, key: str) -> bytes | None:
        """The key's value, in one request that never waits. Not for keys that ranks `read`: it wakes them."""
        value = self.store.compare_set(key, _ABSENT, _ABSENT)
        return None if value == _ABSENT else value

    def counts(self, kind: str, ranks: Sequence[int]) -> list[int]:
        """The counters `kind/RANK`, in one request. Only rank 0 may ask for several, of HEARTBEATS."""
        if self.rank != 0:
            (rank,) = ranks
            return [self.store.add(f"{kind}/{rank}", 0)]
        return [int(count) for count in self.store.multi_get([f"{kind}/{rank}" for rank in ranks])]

    def read(self, key: str, interval: float, meanwhile: Callable[[], object]) -> bytes:
        """Waits for the key, and calls `meanwhile` every `interval` seconds. That gives up by setting it."""
        if self._waiter is not None and self._waiter_in_use.acquire(blocking=False):
            try:
                return self._waiter.read(key, interval, meanwhile)
            except BaseException:
                # As after Ctrl-C. Its thread may still be waiting, and no later wait must queue behind that.
                self._waiter = None
                raise
            finally:
                self._waiter_in_use.release()
        called = 0.0
        for waited in waiting_turns():
            if self.store.check([key]):
                break
            if waited - called >= interval:
                called = waited
                meanwhile()
        return self.store.get(key)

    def _connect(self, store: Any, prefix: str) -> None:
        """Until this is done, and for good if it fails or the store is of another kind, `read` polls."""
        if isinstance(store, _c10d.TCPStore):
            with contextlib.suppress(RuntimeError):
                self._waiter = _Waiter(store, prefix)


# A key to wait for, and where to put its value.
_Request = tuple[str, "queue.SimpleQueue[bytes | Exception]"]


class _Waiter:
    """A thread with a connection of its own, on which the server answers once a key is set.

    A wait on the shared connection would hold its lock, and silence this rank's heartbeat and torch's
    watchdog. In the caller's thread it would be deaf to Ctrl-C.
    """

    def __init__(self, shared: Any, prefix: str) -> None:
        own = _c10d.TCPStore(shared.host, shared.port, timeout=_TO_CONNECT, wait_for_workers=False)
        own.set_timeout(_FOREVER)
        self._requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        arguments = (_c10d.PrefixStore(prefix, own), self._requests)
        threading.Thread(target=_serve, args=arguments, name="hf_safe_save waiter", daemon=True).start()
        # Not at exit: a thread that wakes while the interpreter shuts down can abort the process.
        weakref.finalize(self, self._requests.put, None).atexit = False

    def read(self, key: str, interval: float, meanwhile: Callable[[], object]) -> bytes:
        answers: queue.SimpleQueue[bytes | Exception] = queue.SimpleQueue()
        self._requests.put((key, answers))
        while True:
            with contextlib.suppress(queue.Empty):
                answer = answers.get(timeout=interval)
                if isinstance(answer, Exception):
                    raise answer
                return answer
            meanwhile()


def _serve(store: Store, requests: queue.SimpleQueue[_Request | None]) -> None:
    for key, answers in iter(requests.get, None):
        try:
            answers.put(store.get(key))
        except Exception as error:
            answers.put(error)


_LINKS: weakref.WeakKeyDictionary[Any, Link] = weakref.WeakKeyDictionary()


def default_link() -> Link:
    """The link of the default process group, for as long as the group lasts."""
    group = dist.group.WORLD
    if group not in _LINKS:
        store = dist.distributed_c10d._get_default_store()
        _LINKS[group] = Link(store, dist.get_rank(), dist.get_world_size())
    return _LINKS[group]


def waiting_turns() -> Iterator[float]:
    """For polling: sleeps between turns, longer as time goes on, and gives the seconds waited."""
    start = time.monotonic()
    while True:
        waited = time.monotonic() - start
        yield waited
        time.sleep(min(0.0002 + waited / 50, 0.1))


class Round:
    """One exchange: every rank posts a message, and every rank reads one outcome.

    Every rank calls `post`. Rank 0 then calls `collect` and `settle`, and the others `outcome`. It costs
    each rank the same few requests however many ranks there are, rank 0 included.
    Messages and outcomes are JSON text. Any rank may call `cut_short`, and the first outcome stands.
    """

    def __init__(self, link: Link, name: str) -> None:
        self._link, self._store = link, link.store
        self._log, self._count, self._full, self._outcome = (
            f"{name}/{key}" for key in ("log", "count", "full", "outcome")
        )

    def post(self, message: str) -> None:
        self._store.append(self._log, f"{self._link.rank} {message}\n")
        if self._store.add(self._count, 1) == self._link.size:
            self._store.set(self._full, "1")

    def absent(self) -> list[int]:
        posted = self._messages()
        return [rank for rank in range(self._link.size) if rank not in posted]

    def collect(self, interval: float, meanwhile: Callable[[], object]) -> list[bytes] | None:
        """The messages by rank, or None if the round was cut short before all had come."""
        self._link.read(self._full, interval, meanwhile)
        posted = self._messages()
        return [posted[rank] for rank in sorted(posted)] if len(posted) == self._link.size else None

    def outcome(self, interval: float, meanwhile: Callable[[], object]) -> bytes:
        return self._link.read(self._outcome, interval, meanwhile)

    def settle(self, outcome: str) -> bytes:
        """Gives the outcome that stands."""
        first = self._store.compare_set(self._outcome, "", outcome)
        # `compare_set` does not wake those who wait, on every kind of server.
        self._store.set(self._outcome, first)
        return first

    def cut_short(self, outcome: str) -> bytes:
        first = self.settle(outcome)
        if first == outcome.encode():
            self._store.set(self._full, "1")
        return first

    def forget_messages(self) -> None:
        for key in (self._log, self._count, self._full):
            self._store.delete_key(key)

    def forget_outcome(self) -> None:
        """Only once every rank has read it."""
        self._store.delete_key(self._outcome)

    def _messages(self) -> dict[int, bytes]:
        lines = (line.partition(b" ") for line in (self._link.peek(self._log) or b"").splitlines())
        return {int(rank): message for rank, _, message in lines}
