"""For TRL. Its Trainers need only the callback; `save_rollouts` is for PPO in two stages."""

from hf_safe_save.integrations.trl.rollouts import save_rollouts

__all__ = ["save_rollouts"]
