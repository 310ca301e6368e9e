"""The guard closes what hooks cannot reach, by giving single objects a subclass of their own class.

They are the Trainer that calls the callback, its callback handler, its SIGTERM callback and its live
model. No shared class or module is changed.
"""

from __future__ import annotations

from transformers import Trainer

from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.integrations.transformers.handler import guard_handler
from hf_safe_save.integrations.transformers.model import guard_models
from hf_safe_save.integrations.transformers.sigterm import guard_sigterm
from hf_safe_save.integrations.transformers.trainer import guard_trainer
from hf_safe_save.upstream import GUARD_NEEDS


def install(run: RunContext) -> str | None:
    """May be called again and again. Gives the obstacle if the guard cannot be installed."""
    trainer = run.trainer
    if trainer is None:
        return "No Trainer is calling this callback"
    for name in GUARD_NEEDS:
        if not callable(getattr(Trainer, name, None)) or not callable(getattr(trainer, name, None)):
            return f"This Trainer has no method {name}"
    if not callable(getattr(trainer.callback_handler, "call_event", None)):
        return "This Trainer's callback handler has no method call_event"
    guard_trainer(trainer)
    guard_handler(trainer.callback_handler)
    guard_sigterm(trainer.callback_handler.callbacks)
    guard_models(run)
    return None
