"""`state_dict=accelerator.get_state_dict(model)` gives rank 0 everything and the other ranks nothing.

Rank 0 then saves alone. The others cannot tell that from a save that needs them, so it leaves a note.
"""

from __future__ import annotations

import json

from hf_safe_save.errors import failure
from hf_safe_save.findings import Finding
from hf_safe_save.live import pulse
from hf_safe_save.live.meeting import NOTES_READ, findings_of, leader_has_come, missing_ranks


def leave_note(error: Exception | None = None) -> None:
    """Every rank calls this when it has finished, alone, a save to which a state dict was passed."""
    if pulse.is_distributed():
        store, rank = pulse.open_store(), pulse.global_rank()
        number = store.add(f"{NOTES_READ}/{rank}", 1)
        if rank == 0:
            store.set(
                f"notes/{number}", json.dumps([f.to_dict() for f in findings_of(error)] if error else [])
            )


def saved_by_first_rank(purpose: str, timeout: float, advice: str) -> bool:
    """True once rank 0 has saved alone, False once it has called the roll for `purpose`."""
    if pulse.global_rank() == 0:
        return False
    store = pulse.open_store()
    count = f"{NOTES_READ}/{pulse.global_rank()}"
    note = f"notes/{store.add(count, 0) + 1}"
    listener = pulse.Listener(store, "working", timeout)
    for _ in pulse.waiting_turns():
        if leader_has_come(store, purpose) and not store.check([note]):
            return False
        if store.check([note]):
            break
        if listener.is_due() and listener.silent([0]):
            raise missing_ranks([0], timeout, advice)
    store.add(count, 1)
    if findings := json.loads(store.get(note)):
        raise failure(*map(Finding.from_dict, findings))
    return True
