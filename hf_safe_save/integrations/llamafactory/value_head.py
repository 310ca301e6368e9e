"""The stages rm and ppo, whose model is TRL's wrapper around a PeftModel and a value head.

LLaMA-Factory saves the wrapper's state to model.safetensors, under ZeRO-3 with the whole base in it, and
rank 0 later splits that file. Here all ranks save the adapter and the head, as the split would leave them.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from hf_safe_save.adapter.save import Request
from hf_safe_save.adapter.state import Value
from hf_safe_save.adapter.value_head import ValueHead, describe_head, writing_head
from hf_safe_save.adapter.write import describe_file
from hf_safe_save.checkpointing.checkpoint import CheckpointSave
from hf_safe_save.checkpointing.confirm import Proofs, sound_snapshot, write_all
from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.findings import Code, warning
from hf_safe_save.integrations.llamafactory.output import seal_output, unseal_output
from hf_safe_save.integrations.llamafactory.workflow import calling_run, coordinate_save
from hf_safe_save.integrations.transformers.handler import others_listen
from hf_safe_save.integrations.transformers.model import guard_models, intercepting
from hf_safe_save.integrations.transformers.trainer import protected_run
from hf_safe_save.log import logger
from hf_safe_save.storage import layout, names

Values = Mapping[str, Value]

# In the order of layout.FULL_MODELS: with `save_safetensors`, and without.
HEAD_FILES = (names.VALUE_HEAD, "value_head.bin")
# By trainer, what is left to do once the workflow has split the final save.
_AFTER_SPLIT: weakref.WeakKeyDictionary[Any, contextlib.ExitStack] = weakref.WeakKeyDictionary()


class WithValueHead(Trainer):  # type: ignore[misc]
    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        run = protected_run(self)
        if run is None:
            super().save_model(output_dir, *args, **kwargs)
            return
        guard_models(run)
        folder, checkpoint = Path(output_dir or self.args.output_dir), run.memory.checkpoint
        is_ppo = hasattr(self, "ppo_train")
        if checkpoint is not None and checkpoint.in_trainer:
            _save_checkpoint(checkpoint)
        elif checkpoint is None and is_ppo and folder == run.checkpoint_folder():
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


class HeadCallback(TrainerCallback):  # type: ignore[misc]
    """In front of LLaMA-Factory's FixValueHeadModelCallback, which has nothing left to split."""

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        return None if calling_run(args) else super().on_save(args, state, control, **kwargs)


def _save(run: RunContext, coordinator: Coordinator, folder: Path) -> tuple[Proofs, Values]:
    started = time.perf_counter()
    snapshot = sound_snapshot(run, coordinator, run.targets[0])
    head = live_head(run, coordinator).gather(coordinator, run.writes)

    def write() -> Proofs:
        with writing_head(_head_file(run, folder), head):
            proofs = write_all(run, snapshot, folder, started)
        if _is_pickled(run):
            # LLaMA-Factory would load an older safetensors file in place of this one.
            (folder / HEAD_FILES[0]).unlink(missing_ok=True)
        run.save_companions(folder)
        return proofs

    return coordinator.agree(lambda: write() if run.writes else {}), head


def _save_checkpoint(checkpoint: CheckpointSave) -> None:
    run, folder = checkpoint.run, checkpoint.folder
    checkpoint.proofs["."], head = _save(run, checkpoint.coordinator, folder)

    def confirm_head() -> None:
        path = _head_file(run, folder)
        if not _holds(path, head):
            _write_head(path, head)
            message = "Saved the value head again: other code had changed or removed its file."
            logger.warning("%s", warning(Code.ADAPTER_RESAVED, message, file=path))
        if run.options.subdir is not None:
            _write_head(_head_file(run, folder / run.options.subdir), head)

    checkpoint.confirm_extras = confirm_head


def _save_ppo_checkpoint(run: RunContext) -> None:
    """Its loop calls `save_model`, then `on_save`, which seals. It keeps every checkpoint, and so do we."""
    arguments = copy.copy(run.args)
    arguments.save_total_limit = None
    checkpoint = CheckpointSave(
        dataclasses.replace(run, args=arguments), run.checkpoint_folder(), guarded=True
    )
    state_file = str(checkpoint.folder / names.TRAINER_STATE)
    with checkpoint.abandoned_on_error():
        checkpoint.begin()
        _save_checkpoint(checkpoint)
        checkpoint.coordinator.agree(lambda: run.state.save_to_json(state_file) if run.writes else None)
        if run.trainer is not None and others_listen(run.trainer.callback_handler.callbacks, "on_save"):
            checkpoint.release()


def _save_outside_checkpoint(run: RunContext, folder: Path) -> Values:
    view = Coordinator().agree(lambda: run.view(run.targets[0]))
    is_sharded = view.is_sharded(view.plan.adapters) or not ValueHead(run.targets[0].root).is_whole
    seals = run.writes and folder == Path(run.args.output_dir)
    with coordinate_save(run, is_sharded=is_sharded) as coordinator:
        coordinator.agree(lambda: unseal_output(run) if seals else None)
        _, head = _save(run, coordinator, folder)
        coordinator.agree(lambda: seal_output(run) if seals else None)
    return head


def _await_split(run: RunContext, head: Values) -> None:
    """On a writer. The workflow's next line splits the final save, by a function that nothing can replace.

    So it gets a file with the head alone. Its save of the adapter is answered with the one that is there.
    """
    directory, after = Path(run.args.output_dir), contextlib.ExitStack()
    _AFTER_SPLIT.pop(run.trainer, contextlib.ExitStack()).close()
    unsplit = directory / layout.FULL_MODELS[_is_pickled(run)]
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


def live_head(run: RunContext, coordinator: Coordinator) -> ValueHead:
    return coordinator.agree(lambda: ValueHead(run.targets[0].root))


def _is_pickled(run: RunContext) -> bool:
    return not getattr(run.args, "save_safetensors", True)


def _head_file(run: RunContext, folder: Path) -> Path:
    return folder / HEAD_FILES[_is_pickled(run)]


def _write_head(path: Path, head: Values) -> None:
    with writing_head(path, head):
        pass


def _holds(path: Path, head: Values) -> bool:
    try:
        return set(describe_file(path)) == set(describe_head(head))
    except Exception:  # A damaged pickle can raise anything.
        return False
