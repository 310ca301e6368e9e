"""TRL's Trainer-based PPOTrainer, whose `model` is the backend's wrapper around a policy and a value model.

Its `save_model` puts the policy in that place and calls the Trainer's, where the guard takes over.
"""

from __future__ import annotations

from typing import Any

from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer

from hf_safe_save.adapter.peft_root import PeftRoot, unwrap
from hf_safe_save.integrations.transformers import patching
from hf_safe_save.integrations.transformers.guard import Back, Front
from hf_safe_save.integrations.transformers.run import Framework, TrainerRun


class TrlPPO(Framework):
    def matches(self, trainer: Any) -> bool:
        return hasattr(trainer, "policy_model") and patching.derives_from(trainer, "trl", "PPOTrainer")

    def saved_roots(self, trainer: Any, roots: list[PeftRoot]) -> list[PeftRoot]:
        """The policy alone, also when the value model has an adapter too."""
        return [root for root in roots if root.model is unwrap(trainer.policy_model)]

    def accounts_for_wrapper(self, run: TrainerRun) -> bool:
        """TRL leaves the value model out on purpose: nothing loads it, as its PPO cannot resume."""
        return True

    def is_ppo(self, trainer: Any) -> bool:
        return True

    def guard(self, run: TrainerRun) -> None:
        trainer = run.trainer
        if isinstance(trainer.model, DistributedDataParallel):
            # TRL looks for these on the wrapper. Set as usual, the policy would become a second submodule.
            vars(trainer.model).update(policy=trainer.model.module.policy, config=trainer.model.module.config)
        if trainer.is_deepspeed_enabled:
            # TRL sets them once training has begun, and its `save_model` needs them before that too.
            trainer.deepspeed = trainer.model_wrapped = trainer.model
        patching.wrap(trainer, front=_PPOFront, back=Back)


class _KeepsItsModel(Trainer):  # type: ignore[misc]
    def save_model(self, *args: Any, **kwargs: Any) -> Any:
        # TRL swaps these and does not put them back after an error, from which training may go on.
        swapped = {name: vars(self)[name] for name in ("model", "deepspeed") if name in vars(self)}
        try:
            return super().save_model(*args, **kwargs)
        finally:
            for name, model in swapped.items():
                setattr(self, name, model)


class _PPOFront(Front, _KeepsItsModel):
    pass
