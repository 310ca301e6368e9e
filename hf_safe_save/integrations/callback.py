"""The one line that a user adds, and the list of frameworks that it knows."""

from __future__ import annotations

import os
from typing import Any, Literal

from transformers import Trainer

from hf_safe_save.adapter.plan import Contents
from hf_safe_save.adapter.restore import accept_converted_files
from hf_safe_save.checkpointing.context import Options, checked_mirror, checked_subdir
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.integrations.llamafactory.trainers import LlamaFactory
from hf_safe_save.integrations.transformers import guard
from hf_safe_save.integrations.transformers.callers import trainer_of
from hf_safe_save.integrations.transformers.hooks import Hooks
from hf_safe_save.integrations.transformers.run import TrainerRun
from hf_safe_save.integrations.trl.ppo import TrlPPO
from hf_safe_save.integrations.trl.reference import TrlWithReference

# The first that matches a Trainer has it.
FRAMEWORKS = (LlamaFactory(), TrlPPO(), TrlWithReference())


class SafeAdapterSave(Hooks):
    """After every save the folder holds the live model's adapter, bit for bit, or every rank raises.

    Args:
        subdir: A folder for a second copy in each checkpoint, and the name of the final adapter's folder.
        save_embedding_layers: As in PEFT, but "auto" never asks the network.
        save_trained_base_weights: Whether tensors of the base go into the adapter's file if they are
            trained, or are not what loading the base gives, and whether a base that was changed before
            training is written into output_dir.
        guard_trainer: False leaves the Trainer and the model as they are, and uses the hooks alone.
        on_checkpoint_failure: "continue" sets a failed checkpoint aside and trains on.
        timeout: Seconds to wait for a rank that has not come to a save. By default 300 for a save that
            the script calls, and the run's `ddp_timeout` for those that the Trainer makes.
        portable: Also save optimizer state that any backend and world size can resume.
        on_changed_model: "warn" allows a resume onto another base model, or with a config that computes
            something else, and training an adapter that its own config would not build again.
        background: Training waits only until a checkpoint is copied in memory, and a thread writes it.
        auto_resume: `train()` continues from the newest sound checkpoint, and starts if none was finished.
            SIGTERM saves one before it ends the process.
        mirror: An fsspec URL that receives each checkpoint and the final adapter. Resuming looks there.
        save_minutes: Also saves a checkpoint when this long has passed since the last one.
        keep_best: Beyond `save_total_limit`, keeps the weights of this many best checkpoints, by
            `metric_for_best_model`.
        keep_every: Beyond `save_total_limit`, keeps the weights of checkpoints whose step is a multiple
            of this.
    """

    def __init__(
        self,
        *,
        subdir: str | os.PathLike[str] | None = None,
        save_embedding_layers: bool | Literal["auto"] = "auto",
        save_trained_base_weights: bool = True,
        guard_trainer: bool = True,
        on_checkpoint_failure: Literal["raise", "continue"] = "raise",
        timeout: float | None = None,
        portable: bool = False,
        on_changed_model: Literal["raise", "warn"] = "raise",
        background: bool = False,
        auto_resume: bool = False,
        mirror: str | os.PathLike[str] | None = None,
        save_minutes: float | None = None,
        keep_best: int | None = None,
        keep_every: int | None = None,
    ) -> None:
        contents = Contents(save_embedding_layers, save_trained_base_weights)
        options = Options(
            checked_subdir(subdir),
            contents,
            guard_trainer,
            on_checkpoint_failure,
            timeout,
            portable,
            on_changed_model,
            background,
            auto_resume,
            checked_mirror(mirror),
            save_minutes,
            keep_best,
            keep_every,
        )
        super().__init__(options, FRAMEWORKS)

    def attach(self, trainer: Any) -> None:
        """For a Trainer that is already built. Unlike `add_callback`, it protects resuming as well."""
        if not isinstance(trainer, Trainer):
            raise fail(
                Code.BAD_ARGUMENT, f"attach() takes a transformers Trainer, not a {type(trainer).__name__}."
            )
        if not any(callback is self for callback in trainer.callback_handler.callbacks):
            trainer.add_callback(self)
        self._guard(self._run_of(trainer))

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (trainer := trainer_of(self, args)) is not None:
            self._guard(self._run_of(trainer))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_step_end(args, state, control, **kwargs)
        if control.should_save or control.should_evaluate:
            guard.renew(trainer_of(self, args))

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_epoch_end(args, state, control, **kwargs)
        guard.renew(trainer_of(self, args))

    def _guard(self, run: TrainerRun) -> list[str]:
        for target in run.targets:
            accept_converted_files(target.root)
        return guard.install(run)
