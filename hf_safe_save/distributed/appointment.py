"""Lets any rank have all ranks meet between two steps, where most steps have no meeting.

One key in the c10d store holds the number of the last step that any rank has left behind. A rank that asks
for a meeting adds a mark to that number. The next step's number can then no longer replace it, and so every
rank learns of the meeting at the end of that very step. This costs each rank one request a step.
"""

from __future__ import annotations

from hf_safe_save.distributed.store import Link

_MARK = "!"


class Appointment:
    """Every rank makes one with the same `key`, and no rank uses it before all have."""

    def __init__(self, link: Link, key: str) -> None:
        self._store, self._key, self._steps = link.store, key, 0
        if link.rank == 0:
            self._store.set(key, "0")

    def ask(self) -> None:
        """For a meeting after the first step that no rank has left behind."""
        seen = str(self._steps)
        while not (found := self._store.compare_set(self._key, seen, seen + _MARK).decode()).endswith(_MARK):
            seen = found

    def arrive(self) -> bool:
        """Every rank calls this after every step. True if they meet now, and then one must call `clear`."""
        last, self._steps = str(self._steps), self._steps + 1
        return self._store.compare_set(self._key, last, str(self._steps)).decode() == last + _MARK

    def clear(self) -> None:
        """Once all have arrived, and before any leaves."""
        self._store.set(self._key, str(self._steps))
