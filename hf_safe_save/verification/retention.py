"""Which checkpoints to keep, and why. This one policy serves the disk, the mirror and `list`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from hf_safe_save.formats.keep import Keep
from hf_safe_save.formats.metrics import metrics_of
from hf_safe_save.formats.trainer_state import read_trainer_state
from hf_safe_save.verification.latest import identities
from hf_safe_save.verification.status import CheckpointStatus

# The reasons, as `list` prints them.
LIMIT, BEST, TIMED, LAST_SANE = "save_total_limit", "best", "save_minutes", "last_sane"
KEEP_BEST, KEEP_EVERY = "keep_best", "keep_every"


class Retention(NamedTuple):
    # By name.
    reasons: dict[str, list[str]]
    expired: list[CheckpointStatus]
    # Sealed ones that are kept for their weights alone, and so need no optimizer state.
    for_weights: list[CheckpointStatus]

    @property
    def irreplaceable(self) -> list[str]:
        """Those for which no later checkpoint can stand in, so that a mirror must not skip them."""
        return [name for name, why in self.reasons.items() if {KEEP_BEST, KEEP_EVERY, LAST_SANE} & {*why}]


def retain(oldest_first: Sequence[CheckpointStatus], keep: Keep, newest: str, best: str | None) -> Retention:
    """The checkpoints named `newest` and `best` are always kept."""
    finished = [c for c in oldest_first if c.finished]
    resumable = [c for c in finished if not (c.seal and c.seal.dropped)]
    timed = [c for c in resumable if c.seal and c.seal.timed]
    last = next((c for c in reversed(oldest_first) if c.path.name == newest), None)
    runs = identities(list(oldest_first))
    own = [c for c in finished if last and runs[c].id == runs[last].id]
    chosen = {
        BEST: [c for c in oldest_first if c.path.name == best],
        LAST_SANE: [c for c in resumable if not c.exploded][-1:] if last and last.exploded else [],
        TIMED: timed[-1:],
        KEEP_BEST: _best(own, keep),
        KEEP_EVERY: [c for c in own if keep.every and c.step % keep.every == 0],
    }
    # Timed checkpoints come on top, and change nothing about the others.
    regular = [c for c in reversed(resumable) if c not in timed]
    latest = regular[:1] if last in timed else [last] if last else []
    # What a killed save left takes no good checkpoint's place. One with neither a seal nor the Trainer's
    # state may be an adapter that the script saved under such a name, and stays while there is room.
    candidates = regular + [c for c in reversed(oldest_first) if c.seal is None]
    if keep.limit and keep.limit > 0:
        taken = {c.path.name for c in (*latest, *chosen[BEST], *chosen[LAST_SANE]) if c not in timed}
        for checkpoint in candidates:
            if len(taken) < keep.limit and checkpoint.path.name not in taken:
                taken.add(checkpoint.path.name)
                latest.append(checkpoint)
    else:
        latest = [c for c in oldest_first if c not in timed]
    reasons: dict[str, list[str]] = {}
    for reason, checkpoints in {LIMIT: latest, **chosen}.items():
        for name in dict.fromkeys(checkpoint.path.name for checkpoint in checkpoints):
            reasons.setdefault(name, []).append(reason)
    kept = [c for c in oldest_first if c.path.name in reasons]
    return Retention(
        reasons,
        [c for c in oldest_first if c.path.name not in reasons],
        [
            c
            for c in kept
            if c.sealed and {*reasons[c.path.name]} <= {KEEP_BEST, KEEP_EVERY} and c is not finished[-1]
        ],
    )


def _best(oldest_first: list[CheckpointStatus], keep: Keep) -> list[CheckpointStatus]:
    """Among those that were evaluated at their own step. Of two that are as good, the older."""
    scores = {}
    for checkpoint in oldest_first if keep.best else ():
        seal = checkpoint.seal
        metrics = seal.metrics if seal else None
        if metrics is None and checkpoint.storage is None:
            metrics = metrics_of(read_trainer_state(checkpoint.path))
        if metrics and metrics.evaluated_step == checkpoint.step:
            value = metrics.evaluation.get(keep.metric, math.nan)
            if not math.isnan(value):
                scores[checkpoint] = -value if keep.greater_is_better else value
    return sorted(scores, key=scores.__getitem__)[: keep.best]
