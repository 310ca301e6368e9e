"""Gives callbacks their state back on a resume, such as the patience that early stopping has used up."""

from __future__ import annotations

import collections
from pathlib import Path
from typing import Any

from transformers.trainer_callback import ExportableState

from hf_safe_save.checkpointing.store.part import Part
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.integrations.transformers.run import TrainerRun
from hf_safe_save.verification.status import CheckpointStatus


class CallbackStates(Part):
    """The Trainer writes them into its own state.

    Its option to restore them also brings back the old settings.
    """

    name = "callbacks"

    def __init__(self, run: TrainerRun) -> None:
        self._run = run

    def restore(self, folder: Path, coordinator: Coordinator) -> None:
        run, by_name = self._run, collections.defaultdict[str, list[Any]](list)
        for callback in getattr(getattr(run.trainer, "callback_handler", None), "callbacks", ()):
            if isinstance(callback, ExportableState):
                by_name[type(callback).__name__].append(callback)
        saved = getattr(run.state, "stateful_callbacks", {})
        if by_name and getattr(run.args, "eval_on_start", False):
            # They would count an evaluation that the unbroken run never had.
            run.args.eval_on_start = False
            run.memory.between_epochs.callback(setattr, run.args, "eval_on_start", True)
        for name, callbacks in by_name.items():
            # The Trainer would fail at its next save over one that the script has added since.
            states = saved.setdefault(name, [] if len(callbacks) > 1 else {})
            # For several of one class, each save appends to a list.
            latest = states[-len(callbacks) :] if isinstance(states, list) else [states]
            for callback, state in zip(callbacks, latest, strict=False):
                for attribute, value in state.get("attributes", {}).items():
                    if attribute not in state.get("args", {}):
                        setattr(callback, attribute, value)
        # It has no final adapter to say so, or was killed before it had one.
        run.memory.has_stopped_early = coordinator.from_leader(
            lambda: bool(
                run.options.auto_resume and (seal := CheckpointStatus(folder).seal) and seal.stopped_early
            )
        )
