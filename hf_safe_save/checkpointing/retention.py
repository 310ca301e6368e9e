"""Which checkpoints may go, now that a newer one is sealed. This decides; the caller deletes."""

from __future__ import annotations

from pathlib import Path

from hf_safe_save.formats.checkpoints import Checkpoint
from hf_safe_save.formats.seal import COMPLETE


def expired(oldest_first: list[Checkpoint], limit: int | None, newest: Path, best: str | None) -> list[Path]:
    """Like the Trainer, keeps `limit` checkpoints, the newest and the best always among them."""
    if limit is None or limit <= 0:
        return []
    kept = {newest.name}
    # By name: the best one's path may be from before the run was moved, or from another node.
    kept |= {
        checkpoint.path.name
        for checkpoint in oldest_first
        if best and checkpoint.path.name == Path(best).name
    }
    for checkpoint in reversed(oldest_first):
        # What a killed save left takes no good checkpoint's place.
        is_sealed = checkpoint.seal is not None and checkpoint.seal.state == COMPLETE
        if len(kept) < limit and (is_sealed or checkpoint.finished):
            kept.add(checkpoint.path.name)
    # Without a seal or a state, it may be an adapter that the script saved under such a name.
    for checkpoint in reversed(oldest_first):
        if len(kept) < limit and checkpoint.seal is None:
            kept.add(checkpoint.path.name)
    return [checkpoint.path for checkpoint in oldest_first if checkpoint.path.name not in kept]
