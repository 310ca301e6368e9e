"""What the guard adds for LLaMA-Factory's trainers: the final seal, automatic resuming, and value heads."""

from __future__ import annotations

import functools
from pathlib import Path

from transformers import Trainer

from hf_safe_save.adapter.value_head import has_value_head
from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.integrations.llamafactory.output import seal_output, unseal_output
from hf_safe_save.integrations.llamafactory.pissa import PissaOnEveryRank
from hf_safe_save.integrations.llamafactory.resuming import (
    ResumingNewest,
    ResumingWithValueHead,
    prepare_to_resume,
)
from hf_safe_save.integrations.llamafactory.value_head import HeadCallback, WithValueHead
from hf_safe_save.integrations.llamafactory.workflow import coordinate_save
from hf_safe_save.integrations.transformers import patching
from hf_safe_save.integrations.transformers.frameworks import derives_from
from hf_safe_save.integrations.transformers.trainer import Back, Front, protected_run

_CALLBACKS = {"FixValueHeadModelCallback": HeadCallback, "PissaConvertCallback": PissaOnEveryRank}


def guard_llamafactory(run: RunContext) -> None:
    trainer = run.trainer
    if trainer is None or not run.targets:
        return
    has_head = has_value_head(run.targets[0].root)
    patching.wrap(trainer, front=_ValueHeadFront if has_head else _PlainFront, back=Back)
    if has_head:
        # The head is trained outside the PeftModel, and is saved.
        run.memory.outside_is_handled = True
        prepare_to_resume(run)
    if run.writes and run.args.push_to_hub and run.args.do_train:
        # Each push of a checkpoint copies its adapter over the one that was sealed.
        unseal_output(run)
    for callback in trainer.callback_handler.callbacks:
        for name, layer in _CALLBACKS.items():
            if derives_from(callback, "llamafactory", name):
                patching.wrap(callback, front=layer)


class _Sealing(Trainer):  # type: ignore[misc]
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        save = functools.partial(super().save_model, output_dir, _internal_call=_internal_call)
        run = protected_run(self)
        if run is None or (output_dir is not None and Path(output_dir) != Path(self.args.output_dir)):
            save()
            return
        with coordinate_save(run) as coordinator:
            coordinator.agree(lambda: unseal_output(run) if run.writes else None)
            # It agrees on the outcome of its own collectives, so no rank is left behind in one.
            coordinator.agree(save)
            coordinator.agree(lambda: seal_output(run) if run.writes else None)


class _PlainFront(Front, ResumingNewest, _Sealing):
    pass


class _ValueHeadFront(Front, ResumingWithValueHead, WithValueHead):
    pass
