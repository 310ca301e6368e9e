"""Which checkpoints to keep. The same policy serves the disk and the mirror, and changes neither."""

from __future__ import annotations

from collections.abc import Sequence

from hf_safe_save.verification.status import CheckpointStatus


def expired(
    oldest_first: Sequence[CheckpointStatus], limit: int, newest: str, best: str | None
) -> list[CheckpointStatus]:
    """Like the Trainer, keeps `limit` checkpoints. Those named `newest` and `best` are always among them."""
    kept = {checkpoint.path.name for checkpoint in oldest_first if checkpoint.path.name in (newest, best)}
    if any(checkpoint.exploded and checkpoint.path.name == newest for checkpoint in oldest_first):
        kept.update(filter(None, [last_sane(oldest_first)]))
    # What a killed save left takes no good checkpoint's place. One with neither a seal nor the Trainer's
    # state may be an adapter that the script saved under such a name, and stays while there is room.
    finished = [checkpoint for checkpoint in reversed(oldest_first) if checkpoint.finished]
    unsealed = [checkpoint for checkpoint in reversed(oldest_first) if checkpoint.seal is None]
    for checkpoint in finished + unsealed:
        if len(kept) < limit:
            kept.add(checkpoint.path.name)
    return [checkpoint for checkpoint in oldest_first if checkpoint.path.name not in kept]


def last_sane(oldest_first: Sequence[CheckpointStatus]) -> str | None:
    """The name of the last checkpoint from before the weights exploded."""
    return next((c.path.name for c in reversed(oldest_first) if c.finished and not c.exploded), None)
