"""Trainers of other frameworks that need code of their own, which is imported only for them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hf_safe_save.adapter.peft_root import PeftRoot, unwrap

if TYPE_CHECKING:
    from hf_safe_save.checkpointing.context import RunContext


def adapt(run: RunContext) -> None:
    """Called before the guard is installed, perhaps more than once."""
    if derives_from(run.trainer, "llamafactory"):
        from hf_safe_save.integrations.llamafactory.trainers import guard_llamafactory

        guard_llamafactory(run)
    elif _is_trl_ppo(run.trainer):
        from hf_safe_save.integrations.trl.ppo import guard_ppo

        guard_ppo(run)


def saved_roots(trainer: Any, roots: list[PeftRoot]) -> list[PeftRoot]:
    """TRL's PPO saves the policy alone, also when its value model has an adapter too."""
    if not _is_trl_ppo(trainer):
        return roots
    return [root for root in roots if root.model is unwrap(trainer.policy_model)]


def derives_from(instance: object, package: str, name: str | None = None) -> bool:
    """By name, so that the package is never imported, and its classes may move between releases."""
    return any(
        kind.__module__.startswith(f"{package}.") and name in (None, kind.__name__)
        for kind in type(instance).__mro__
    )


def _is_trl_ppo(trainer: Any) -> bool:
    return hasattr(trainer, "policy_model") and derives_from(trainer, "trl", "PPOTrainer")
