"""What is known from being called by LLaMA-Factory's own workflow, under `run_exp`."""

from __future__ import annotations

import contextlib
import sys
from types import FrameType
from typing import Any

from hf_safe_save.adapter.save import every_rank_advice
from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.distributed.coordinator import Coordinator, coordinate
from hf_safe_save.integrations.transformers.callers import calling_trainers
from hf_safe_save.integrations.transformers.trainer import protected_run


def calling_run(args: Any) -> RunContext | None:
    """For one of its callbacks. None if the trainer that calls it is not guarded."""
    return next((protected_run(trainer) for trainer, _ in calling_trainers() if trainer.args is args), None)


def chose_checkpoint_itself() -> bool:
    """Its parser takes the highest number in output_dir, and passes that on as if the user had named it."""
    config = _running_config()
    if isinstance(config, dict):
        return config.get("resume_from_checkpoint") is None
    return config is not None and not any(word.replace("-", "_").startswith("__resume") for word in config)


def coordinate_save(
    run: RunContext, *, is_sharded: bool = False
) -> contextlib.AbstractContextManager[Coordinator]:
    """The workflow saves on every rank. A script that drives a trainer itself may save on one."""
    if _running_config() is not None:
        return run.coordinate("llamafactory")
    advice = every_rank_advice("trainer.save_model()")
    return coordinate("llamafactory", run.options.call_timeout, advice, together=is_sharded)


def _running_config() -> Any:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        is_theirs = frame.f_globals.get("__name__") == "llamafactory.train.tuner"
        if is_theirs and frame.f_code.co_name == "_training_function" and "args" in frame.f_locals:
            return frame.f_locals["args"]
        frame = frame.f_back
    return None
