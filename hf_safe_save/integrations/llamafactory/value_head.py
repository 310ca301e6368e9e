"""The stages rm and ppo, whose model is TRL's wrapper around a PeftModel and a value head.

LLaMA-Factory saves the wrapper's state to model.safetensors, under ZeRO-3 with the whole base in it, and
rank 0 later splits that file. Here all ranks save the adapter and the head, as the split would leave them.
It cannot resume such a model either, so that is done here too.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from hf_safe_save.adapter.save import Request
from hf_safe_save.adapter.snapshot import Snapshot
from hf_safe_save.adapter.state import describe_file, load_tensors
from hf_safe_save.adapter.value_head import ValueHead, writing_head
from hf_safe_save.checkpointing import adapters
from hf_safe_save.checkpointing.adapters import Proofs
from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.checkpointing.restore import load_adapters
from hf_safe_save.checkpointing.store.part import Checkpoint, OtherCode, Part
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.distributed.host_memory import HostTensor, describe_all
from hf_safe_save.errors import fail, failure
from hf_safe_save.findings import Code, errors_in, warning
from hf_safe_save.formats.keep import Keep
from hf_safe_save.integrations.llamafactory.workflow import (
    calling_run,
    coordinate_save,
    resealing_output,
    seal_output,
)
from hf_safe_save.integrations.transformers.checkpoint import begin_checkpoint
from hf_safe_save.integrations.transformers.hooks import protected_run
from hf_safe_save.integrations.transformers.model import guard_models, intercepting
from hf_safe_save.integrations.transformers.run import TrainerRun
from hf_safe_save.log import logger
from hf_safe_save.storage import layout, names
from hf_safe_save.verification.adapter import examine_plain_file

Values = Mapping[str, HostTensor]

# In the order of layout.FULL_MODELS: with `save_safetensors`, and without.
_HEAD_FILES = (names.VALUE_HEAD, "value_head.bin")
# By trainer, what is left to do once the workflow has split the final save.
_AFTER_SPLIT: weakref.WeakKeyDictionary[Any, contextlib.ExitStack] = weakref.WeakKeyDictionary()


class WithValueHead(Trainer):  # type: ignore[misc]
    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        run = protected_run(self)
        if run is None:
            super().save_model(output_dir, *args, **kwargs)
            return
        guard_models(run)
        folder, is_ppo = Path(output_dir or self.args.output_dir), hasattr(self, "ppo_train")
        if run.awaiting_model:
            _save_adapter_of_checkpoint(run)
        elif not run.memory.is_saving and is_ppo and folder == run.checkpoint_folder:
            _save_ppo_checkpoint(run)
        elif any(args) or kwargs.get("_internal_call"):
            _save_outside_checkpoint(run, folder)
        else:
            head = _save_outside_checkpoint(run, folder)
            if self.args.push_to_hub and not is_ppo:
                self.push_to_hub(commit_message="Model save")
            if output_dir is None and run.writes:
                Coordinator().agree(lambda: _await_split(run, head))

    def save_state(self) -> None:
        """The workflow's next call after the split."""
        super().save_state()
        if run := protected_run(self):
            with coordinate_save(run) as coordinator:
                coordinator.agree(_AFTER_SPLIT.pop(self, contextlib.ExitStack()).close)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        """The Trainer would look for the wrapper's state, in the file that LLaMA-Factory has split."""
        run, checkpoint = protected_run(self), Path(resume_from_checkpoint)
        if not run or self.is_fsdp_enabled or not Coordinator().agree(lambda: load_adapters(run, checkpoint)):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)


class HeadCallback(TrainerCallback):  # type: ignore[misc]
    """In front of LLaMA-Factory's FixValueHeadModelCallback, which has nothing left to split."""

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        return None if calling_run(args) else super().on_save(args, state, control, **kwargs)


class ValueHeadFile(Part):
    """The head in a checkpoint."""

    name = "value_head"

    def __init__(self, run: TrainerRun) -> None:
        self._run = run
        self._head: Values = {}

    def write(self, checkpoint: Checkpoint) -> None:
        run, coordinator = self._run, checkpoint.coordinator
        self._head = {
            name: value.copy()
            for name, value in _live_head(run, coordinator).gather(coordinator, run.writes).items()
        }
        coordinator.agree(lambda: self._write_unless_right(checkpoint))

    def mend(self, checkpoint: Checkpoint) -> None:
        if checkpoint.coordinator.agree(lambda: self._write_unless_right(checkpoint)):
            message = "Saved the value head again: other code had changed or removed its file."
            logger.warning(
                "%s", warning(Code.ADAPTER_RESAVED, message, file=_head_file(self._run, checkpoint.folder))
            )

    def prove(self, checkpoint: Checkpoint) -> None:
        if not _holds(path := _head_file(self._run, checkpoint.folder), self._head):
            raise fail(Code.READ_BACK_DIFFERS, "The value head is not the one that was written.", file=path)

    def restore(self, folder: Path, coordinator: Coordinator) -> None:
        _restore_head(self._run, coordinator, folder)

    def _write_unless_right(self, checkpoint: Checkpoint) -> bool:
        run, folders = self._run, [checkpoint.folder]
        folders += [checkpoint.folder / run.options.subdir] if run.options.subdir else []
        wrong = [
            folder for folder in folders if run.writes and not _holds(_head_file(run, folder), self._head)
        ]
        for folder in wrong:
            _write_head(_head_file(run, folder), self._head)
        return checkpoint.folder in wrong


def _write_adapter(run: RunContext, snapshot: Snapshot, folder: Path) -> Proofs:
    proofs = adapters.write(run, run.targets[0], snapshot, folder)
    run.save_companions(folder)
    return proofs


def _save_adapter_of_checkpoint(run: TrainerRun) -> None:
    coordinator, folder, saving = run.checkpoint.coordinator, run.checkpoint.folder, run.memory.saving
    assert saving is not None and saving.adapters is not None
    snapshot = adapters.snapshot_of(run, coordinator, run.targets[0])
    saving.adapters.adopt(
        coordinator.agree(lambda: _write_adapter(run, snapshot, folder) if run.writes else {})
    )


def _save_ppo_checkpoint(run: TrainerRun) -> None:
    """Its loop calls `save_model`, and then `on_save`. It keeps every checkpoint, and so do we."""

    def save() -> None:
        _save_adapter_of_checkpoint(run)
        state, file = run.trainer.state, str(run.checkpoint.folder / names.TRAINER_STATE)
        run.checkpoint.coordinator.agree(lambda: state.save_to_json(file) if run.writes else None)

    run.warn_of_foreground("LLaMA-Factory's PPO has a training loop of its own")
    begin_checkpoint(dataclasses.replace(run, keep=Keep()), save, OtherCode(reads=True))


def _save_outside_checkpoint(run: TrainerRun, folder: Path) -> Values:
    view = Coordinator().agree(lambda: run.view(run.targets[0]))
    is_sharded = view.is_sharded(view.plan.adapters) or ValueHead(run.targets[0].root).is_out_of_reach
    with (
        coordinate_save(run, is_sharded=is_sharded) as coordinator,
        resealing_output(run, coordinator, folder),
    ):
        snapshot = adapters.snapshot_of(run, coordinator, run.targets[0])
        head = _live_head(run, coordinator).gather(coordinator, run.writes)

        def write() -> None:
            with writing_head(_head_file(run, folder), head):
                _write_adapter(run, snapshot, folder)
            if run.pickles:
                # LLaMA-Factory would load an older safetensors file in place of this one.
                (folder / _HEAD_FILES[0]).unlink(missing_ok=True)

        coordinator.agree(write if run.writes else lambda: None)
        return head


def _await_split(run: TrainerRun, head: Values) -> None:
    """On a writer. The workflow's next line splits the final save, by a function that nothing can replace.

    So it gets a file with the head alone. Its save of the adapter is answered with the one that is there.
    """
    directory, after = Path(run.args.output_dir), contextlib.ExitStack()
    _AFTER_SPLIT.pop(run.trainer, contextlib.ExitStack()).close()
    unsplit = directory / layout.FULL_MODELS[run.pickles]
    _write_head(unsplit, head)
    # These run from last to first.
    after.callback(seal_output, dataclasses.replace(run, trainer=weakref.proxy(run.trainer)))
    after.callback(_write_head, _head_file(run, directory), head)
    after.callback(functools.partial(unsplit.unlink, missing_ok=True))
    answered = False

    def is_the_splits(request: Request) -> bool:
        """It saves once, just after it has removed the file."""
        nonlocal answered
        if answered or request.directory != directory or unsplit.exists():
            return False
        answered = True
        return True

    after.enter_context(intercepting(run.targets[0].root.model, is_the_splits))
    _AFTER_SPLIT[run.trainer] = after


def _live_head(run: RunContext, coordinator: Coordinator) -> ValueHead:
    return coordinator.agree(lambda: ValueHead(run.targets[0].root))


def _head_file(run: RunContext, folder: Path) -> Path:
    return folder / _HEAD_FILES[run.pickles]


def _write_head(path: Path, head: Values) -> None:
    with writing_head(path, head):
        pass


def _holds(path: Path, head: Values) -> bool:
    try:
        return set(describe_file(path)) == set(describe_all(head))
    except Exception:  # A damaged pickle can raise anything.
        return False


def prepare_to_resume(run: TrainerRun) -> None:
    """Every rank calls this before the backend loads a checkpoint, and again once it has."""
    wrapper: Any = run.targets[0].root.ancestors[-1]
    if _forgive_missing_keys not in wrapper._load_state_dict_post_hooks.values():
        wrapper.register_load_state_dict_post_hook(_forgive_missing_keys)
    if (checkpoint := run.resumed_from) is None:
        return
    # The backend's own files have the adapter in the optimizer's copies alone, if at all.
    run.backend.copy_masters_to_model(run.trainer.model_wrapped)
    if run.backend.restores_from_state_dict_only:
        with run.coordinate("value_head") as coordinator:
            coordinator.agree(lambda: load_adapters(run, checkpoint))


def _forgive_missing_keys(wrapper: Any, keys: Any) -> None:
    """The wrapper's `state_dict` leaves out the PeftModel, so DeepSpeed's strict loading cannot succeed."""
    keys.missing_keys[:] = [key for key in keys.missing_keys if "pretrained_model." not in key]


def _restore_head(run: TrainerRun, coordinator: Coordinator, checkpoint: Path) -> None:
    """The leader reads it. It is one row of numbers, which the coordinator can carry to the others."""
    live = _live_head(run, coordinator).shards

    def read() -> dict[str, Any]:
        file = next((checkpoint / name for name in _HEAD_FILES if (checkpoint / name).exists()), None)
        if file is None and layout.holds_backend_files(checkpoint):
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
        live[name].assign(torch.tensor(numbers, dtype=live[name].dtype), coordinator.rank)
