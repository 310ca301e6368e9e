"""One exchange through the store: every rank posts a message, and every rank reads one outcome.

It costs each rank the same few requests however many ranks there are, rank 0 included.
"""

from __future__ import annotations

from collections.abc import Callable

from hf_safe_save.distributed.link import Link


class Round:
    """Every rank calls `post`. Rank 0 then calls `collect` and `settle`, and the others `outcome`.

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
        first: bytes = self._store.compare_set(self._outcome, "", outcome)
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
