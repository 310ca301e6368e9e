"""TRL's Trainer-based PPOTrainer, whose `model` is the backend's wrapper around a policy and a value model.

Its `save_model` puts the policy in that place and calls the Trainer's, where the guard takes over.
"""

from __future__ import annotations

from typing import Any

from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer

from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.integrations.transformers import patching
from hf_safe_save.integrations.transformers.trainer import Back, Front


def guard_ppo(run: RunContext) -> None:
    trainer = run.trainer
    if trainer is None or not run.targets:
        return
    if isinstance(trainer.model, DistributedDataParallel):
        # TRL looks for these on the wrapper. Set as usual, the policy would become a second submodule.
        vars(trainer.model).update(policy=trainer.model.module.policy, config=trainer.model.module.config)
    if trainer.is_deepspeed_enabled:
        # TRL sets them once training has begun, and its `save_model` needs them before that too.
        trainer.deepspeed = trainer.model_wrapped = trainer.model
    # TRL leaves the value model out on purpose: nothing loads it, as its PPO cannot resume.
    run.memory.outside_is_handled = True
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
