"""What the guard adds for LLaMA-Factory's trainers: the final seal, automatic resuming, and value heads."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import Any

from transformers import Trainer

from hf_safe_save.adapter.value_head import has_value_head
from hf_safe_save.checkpointing.store.part import Part
from hf_safe_save.errors import SafeSaveError, failure
from hf_safe_save.findings import Code
from hf_safe_save.integrations.llamafactory.modes import refuse_unprotected_modes
from hf_safe_save.integrations.llamafactory.pissa import PissaOnEveryRank
from hf_safe_save.integrations.llamafactory.value_head import (
    HeadCallback,
    ValueHeadFile,
    WithValueHead,
    prepare_to_resume,
)
from hf_safe_save.integrations.llamafactory.workflow import (
    chose_checkpoint_itself,
    coordinate_save,
    resealing_output,
    running_config,
    unseal_output,
)
from hf_safe_save.integrations.transformers import patching
from hf_safe_save.integrations.transformers.guard import Back, Front
from hf_safe_save.integrations.transformers.hooks import protected_run
from hf_safe_save.integrations.transformers.run import Framework, TrainerRun

_CALLBACKS = {"FixValueHeadModelCallback": HeadCallback, "PissaConvertCallback": PissaOnEveryRank}


class LlamaFactory(Framework):
    def matches(self, trainer: Any) -> bool:
        return patching.derives_from(trainer, "llamafactory")

    def accounts_for_wrapper(self, run: TrainerRun) -> bool:
        """A value head is trained outside the PeftModel, and is saved."""
        return has_value_head(run.targets[0].root)

    def is_ppo(self, trainer: Any) -> bool:
        return patching.derives_from(trainer, "trl", "PPOTrainer")

    def parts(self, run: TrainerRun) -> list[Part]:
        return [ValueHeadFile(run)] if isinstance(run.trainer, WithValueHead) else []

    def guard(self, run: TrainerRun) -> None:
        refuse_unprotected_modes(running_config() or {}, "start LLaMA-Factory by itself")
        has_head = bool(run.targets) and has_value_head(run.targets[0].root)
        patching.wrap(run.trainer, front=_ValueHeadFront if has_head else _PlainFront, back=Back)
        if has_head:
            prepare_to_resume(run)
        if run.writes and run.args.push_to_hub and run.args.do_train:
            # Each push of a checkpoint copies its adapter over the one that was sealed.
            unseal_output(run)
        for callback in run.trainer.callback_handler.callbacks if run.targets else ():
            for name, layer in _CALLBACKS.items():
                if patching.derives_from(callback, "llamafactory", name):
                    patching.wrap(callback, front=layer)


class _ResumingNewest(Trainer):  # type: ignore[misc]
    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not (resume_from_checkpoint and protected_run(self) and chose_checkpoint_itself()):
            return super().train(resume_from_checkpoint, *args, **kwargs)
        try:
            return super().train(True, *args, **kwargs)
        except SafeSaveError as error:
            if [finding.code for finding in error.findings] != [Code.NOT_RESUMABLE]:
                raise
            message = f"{error.findings[0].message} In LLaMA-Factory that is `overwrite_output_dir: true`."
            raise failure(dataclasses.replace(error.findings[0], message=message)) from None


class _Sealing(Trainer):  # type: ignore[misc]
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        save = functools.partial(super().save_model, output_dir, _internal_call=_internal_call)
        run, folder = protected_run(self), Path(self.args.output_dir)
        if run is None or not run.targets or (output_dir is not None and Path(output_dir) != folder):
            save()
            return
        with coordinate_save(run) as coordinator, resealing_output(run, coordinator, folder):
            # It agrees on the outcome of its own collectives, so no rank is left behind in one.
            coordinator.agree(save)


class _PlainFront(Front, _ResumingNewest, _Sealing):
    pass


class _ValueHeadFront(Front, _ResumingNewest, WithValueHead):
    pass
