"""The first round of a meeting, which finds out whether every rank has come."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from hf_safe_save.distributed import heartbeat
from hf_safe_save.distributed.store import Link, Round
from hf_safe_save.errors import SafeSaveError, failure
from hf_safe_save.findings import Code, Finding, Severity, name_ranks


def roll_call(link: Link, purpose: str, timeout: float, advice: str) -> str:
    """Every rank calls this, and gets the meeting's name in the store. Raises if some do not come."""
    if link.rank == 0 and purpose not in link.purposes:
        # Ranks from before a restart may have answered the call that is open. The living answer again.
        link.purposes.add(purpose)
        _Call(link, purpose, timeout).close({})
    while True:
        call = _Call(link, purpose, timeout)
        outcome = call.answer()
        if "missing" in outcome:
            raise missing_ranks(outcome["missing"], timeout, advice)
        if "notes" in outcome:
            # Notes that rank 0 left before this meeting were not meant for any later save.
            link.notes = outcome["notes"]
            return call.name


def calling(purpose: str) -> str:
    """The kind of counter that rank 0 raises for as long as it waits for the others to answer."""
    return f"{purpose}/calling"


def missing_ranks(missing: list[int], timeout: float, advice: str) -> SafeSaveError:
    message = f"Waited {timeout:g} s for {name_ranks(missing)}, and wrote nothing. {advice}"
    return failure(Finding(Code.RANKS_MISSING, Severity.ERROR, message, ranks=tuple(missing)))


class _Call:
    """Its number comes from the store, so a call that only some ranks made leaves none out of step."""

    def __init__(self, link: Link, purpose: str, timeout: float) -> None:
        self._link, self._purpose, self._interval = link, purpose, heartbeat.beat_interval(timeout)
        self._number = link.store.add(f"{purpose}/next", 0)
        self.name = f"{purpose}/{self._number}"
        self._round = Round(link, f"{self.name}/0")
        # A rank that is still writing another save is on its way.
        self._workers = heartbeat.Listener(link, "working", timeout)
        self._caller = heartbeat.Listener(link, calling(purpose), timeout)

    def answer(self) -> dict[str, Any]:
        try:
            self._round.post("")
            if self._link.rank != 0:
                outcome = self._round.outcome(self._interval, self._watch_leader)
            else:
                self._call_out()
                self._round.collect(self._interval, self._watch_others)
                # If the call was cut short, that outcome stands.
                outcome = self.close({"notes": self._link.notes})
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
