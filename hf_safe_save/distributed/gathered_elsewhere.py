"""`state_dict=accelerator.get_state_dict(model)` gives rank 0 everything and the other ranks nothing.

Rank 0 then saves alone. The others cannot tell that from a save that needs them, so it leaves a note:
a count of such saves, and the findings of those that failed.
"""

from __future__ import annotations

import json

from hf_safe_save.distributed import heartbeat
from hf_safe_save.distributed.coordinator import findings_of
from hf_safe_save.distributed.roll_call import calling, missing_ranks
from hf_safe_save.distributed.store import Link, default_link, waiting_turns
from hf_safe_save.errors import failure
from hf_safe_save.findings import Finding


def leave_note(error: Exception | None = None) -> None:
    """Every rank calls this when it has finished, alone, a save to which a state dict was passed."""
    if not heartbeat.is_distributed():
        return
    link = default_link()
    link.notes += 1
    if link.rank == 0:
        if error:
            findings = json.dumps([finding.to_dict() for finding in findings_of(error)])
            link.store.set(f"notes/{link.attempt}/{link.notes}", findings)
        link.store.set(f"notes/{link.attempt}", str(link.notes))


def saved_by_first_rank(purpose: str, timeout: float, advice: str) -> bool:
    """True once rank 0 has saved alone, False once it has called the roll for `purpose`."""
    if heartbeat.global_rank() == 0:
        return False
    link = default_link()
    listener, listened = heartbeat.Listener(link, "working", timeout), 0.0
    calls = link.counts(calling(purpose), [0])
    for waited in waiting_turns():
        # In this order: rank 0 may leave the note, and then call the roll for its next save.
        is_called = link.counts(calling(purpose), [0]) != calls
        if _follow_attempt(link) and int(link.peek(f"notes/{link.attempt}") or 0) > link.notes:
            break
        if is_called:
            return False
        if waited - listened >= heartbeat.beat_interval(timeout):
            listened = waited
            if listener.silent([0]):
                raise missing_ranks([0], timeout, advice)
    link.notes += 1
    if findings := link.peek(f"notes/{link.attempt}/{link.notes}"):
        raise failure(*map(Finding.from_dict, json.loads(findings)))
    return True


def _follow_attempt(link: Link) -> bool:
    """False while the newest notes are from before a restart, as an earlier process of this rank saw them."""
    attempt, seen = link.store.add("attempt", 0), f"notes/seen/{link.rank}"
    if attempt != link.attempt and attempt > link.store.add(seen, 0):
        link.attempt = attempt
        link.store.set(seen, str(attempt))
    return bool(attempt == link.attempt)
