"""LLaMA-Factory's automatic resuming, and resuming a model with a value head, which it cannot do itself."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer

from hf_safe_save.adapter.restore import assign
from hf_safe_save.adapter.write import load_tensors
from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.checkpointing.restore import load_adapters
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.errors import SafeSaveError, fail, failure
from hf_safe_save.findings import Code, errors_in
from hf_safe_save.integrations.llamafactory.value_head import HEAD_FILES, live_head
from hf_safe_save.integrations.llamafactory.workflow import chose_checkpoint_itself
from hf_safe_save.integrations.transformers.callers import resumed_from
from hf_safe_save.integrations.transformers.trainer import protected_run
from hf_safe_save.verification.adapter import examine_plain_file
from hf_safe_save.verification.resume_files import holds_backend_weights


class ResumingNewest(Trainer):  # type: ignore[misc]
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


class ResumingWithValueHead(ResumingNewest):
    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        """The Trainer would look for the wrapper's state, in the file that LLaMA-Factory has split."""
        run, checkpoint = protected_run(self), Path(resume_from_checkpoint)
        if not run or self.is_fsdp_enabled or not Coordinator().agree(lambda: load_adapters(run, checkpoint)):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)


def prepare_to_resume(run: RunContext) -> None:
    """Every rank calls this before the backend loads a checkpoint, and again once it has."""
    wrapper: Any = run.targets[0].root.ancestors[-1]
    if _forgive_missing_keys not in wrapper._load_state_dict_post_hooks.values():
        wrapper.register_load_state_dict_post_hook(_forgive_missing_keys)
    if run.trainer is None or run.state.global_step == 0 or (checkpoint := resumed_from(run.trainer)) is None:
        return
    # DeepSpeed has the adapter in its optimizer's copies alone, and only ZeRO-3 passes them on by itself.
    if run.backend() in ("zero1", "zero2"):
        run.trainer.model_wrapped.optimizer.update_lp_params()
    with run.coordinate("value_head") as coordinator:
        if run.backend() == "zero0":
            coordinator.agree(lambda: load_adapters(run, checkpoint))
        _restore_head(run, coordinator, checkpoint)


def _forgive_missing_keys(wrapper: Any, keys: Any) -> None:
    """The wrapper's `state_dict` leaves out the PeftModel, so DeepSpeed's strict loading cannot succeed."""
    keys.missing_keys[:] = [key for key in keys.missing_keys if "pretrained_model." not in key]


def _restore_head(run: RunContext, coordinator: Coordinator, checkpoint: Path) -> None:
    """The leader reads it. It is one row of numbers, which the meeting can carry to the others."""
    live = live_head(run, coordinator).held

    def read() -> dict[str, Any]:
        file = next((checkpoint / name for name in HEAD_FILES if (checkpoint / name).exists()), None)
        if file is None and holds_backend_weights(checkpoint):
            return {}
        if file is None:
            raise fail(Code.RESTORED_WRONGLY, "The checkpoint has no value head.", file=checkpoint)
        if problems := errors_in(examine_plain_file(file)):
            raise failure(*problems)
        saved = load_tensors(file)
        if unfit := [name for name in live if name not in saved or saved[name].shape != live[name].shape]:
            raise fail(
                Code.RESTORED_WRONGLY, "It does not fit the live value head.", file=file, tensors=unfit
            )
        return {name: saved[name].tolist() for name in live}

    for name, numbers in coordinator.from_leader(read).items():
        assign(live[name], torch.tensor(numbers, dtype=live[name].dtype), coordinator.rank)
