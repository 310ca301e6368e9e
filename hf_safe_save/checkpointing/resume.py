"""Choosing the checkpoint to resume from. Every rank calls this, and all take the same one."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import TrainerState

from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.checkpointing.reading import keep_for_route, read_together
from hf_safe_save.checkpointing.retention import settle_replaced
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code, sample, warning
from hf_safe_save.formats.trainer_state import read_trainer_state
from hf_safe_save.log import logger
from hf_safe_save.storage import layout, names
from hf_safe_save.verification.latest import choose_among, latest_checkpoint, newest_first
from hf_safe_save.verification.status import CheckpointStatus, Verdict


def checkpoint_to_resume(run: RunContext, requested: bool | str | os.PathLike[str]) -> Path | None:
    """None if the newest was asked for and there is none at all, which the Trainer reports itself."""
    directory = Path(run.args.output_dir)
    named = None if isinstance(requested, bool) else Path(requested)
    with run.coordinate("resume") as coordinator:
        coordinator.in_turn(run.writes, lambda: _settle(directory, named))
        judge = _Judge(run, coordinator)
        chosen = (
            _newest(coordinator, directory, judge)
            if named is None
            else _named(coordinator, directory, named, judge)
        )
    if chosen is None:
        return None
    status = judge.read[chosen]
    keep_for_route(run, status)
    for finding in status.state_warnings() if coordinator.leads else ():
        run.warn_once(finding)
    if status.awaits_callbacks:
        message = (
            "This checkpoint was copied or interrupted while other callbacks ran. Their files may be missing."
        )
        run.warn_once(warning(Code.CHECKPOINT_INCOMPLETE, message, file=chosen))
    return chosen


@contextlib.contextmanager
def loading_known_state(run: RunContext, checkpoint: Path) -> Iterator[None]:
    """Around `train()`, which raises TypeError for a key of trainer_state.json that its release lacks."""
    unknown = sorted(read_trainer_state(checkpoint).keys() - _fields_of(TrainerState))
    if not unknown:
        yield
        return
    message = f"This release of transformers does not know {sample(unknown)}. Training resumes without."
    run.warn_once(warning(Code.RESUME_INEXACT, message, file=checkpoint / names.TRAINER_STATE))

    def load(cls: Any, json_path: str) -> Any:
        state = json.loads(Path(json_path).read_text(encoding="utf-8"))
        return cls(**{key: state[key] for key in state.keys() & _fields_of(cls)})

    # The Trainer names this class itself, so a subclass of ours would never be asked.
    stock = vars(TrainerState)["load_from_json"]
    TrainerState.load_from_json = classmethod(load)
    try:
        yield
    finally:
        TrainerState.load_from_json = stock


def _fields_of(state_class: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(state_class)}


class _Judge:
    """Gives every rank the same status of a checkpoint: the worst that any node finds on its disk."""

    def __init__(self, run: RunContext, coordinator: Coordinator) -> None:
        self._run, self._meeting = run, coordinator
        self.read: dict[Path, CheckpointStatus] = {}

    def __call__(self, checkpoint: Path) -> Verdict:
        status = self.read[checkpoint] = read_together(self._run, self._meeting, checkpoint)
        judges = self._run.leads_node
        return Verdict(*self._meeting.decide(lambda: status.verdict if judges else None, _worst))


def _worst(statuses: list[Any]) -> Verdict:
    found = {rank: Verdict(*status) for rank, status in enumerate(statuses) if status}
    for rank, status in found.items():
        if status.obstacle:
            return Verdict(f"on the node of rank {rank}, {status.obstacle}") if rank else status
    return next((status for status in found.values() if status.doubt), Verdict())


def _settle(directory: Path, named: Path | None) -> None:
    """Of a checkpoint and the one that it was to replace, keeps the one that `latest` would take."""

    def choose(successor: Path, old: Path) -> Path | None:
        is_old_named = named is not None and layout.real(named) == layout.real(old)
        return choose_among([old, successor] if is_old_named else [successor, old]).checkpoint

    settle_replaced(directory, choose)


def _newest(coordinator: Coordinator, directory: Path, judge: _Judge) -> Path | None:
    candidates = coordinator.from_leader(lambda: [path.name for path in newest_first(directory)])
    chosen, skipped = choose_among((directory / name for name in candidates), judge)
    if chosen is None and skipped:
        reasons = "; ".join(f"{path.name}: {reason}" for path, reason in skipped)
        message = (
            f"None of the checkpoints can be resumed ({reasons}). `hf-safe-save verify` says more. To "
            "start again from step 0, call train() without resume_from_checkpoint."
        )
        raise fail(Code.NOT_RESUMABLE, message, file=directory)
    if coordinator.leads and chosen is not None:
        for path, reason in skipped:
            logger.warning("Skipped %s: %s.", path, reason)
        logger.info("Resuming from %s", chosen)
    return chosen


def _named(coordinator: Coordinator, directory: Path, checkpoint: Path, judge: _Judge) -> Path:
    if layout.real(checkpoint.parent) == layout.real(directory / names.REPLACED):
        # `latest` named it where it waited, and it has just been put back.
        checkpoint = directory / checkpoint.name
    if obstacle := judge(checkpoint).obstacle:
        advice = coordinator.from_leader(lambda: _advice(checkpoint))
        raise fail(
            Code.NOT_RESUMABLE, f"The checkpoint cannot be resumed: {obstacle}.{advice}", file=checkpoint
        )
    return checkpoint


def _advice(checkpoint: Path) -> str:
    newest = latest_checkpoint(checkpoint.parent)
    advice = f" The newest one that can is {newest}." if newest not in (None, str(checkpoint)) else ""
    if (checkpoint / names.CONFIG).exists():
        advice += " To go on from a sound adapter alone, load it with is_trainable=True and start a new run."
    return advice
