"""The Trainer's methods that load a checkpoint, as the guard takes them over.

`train` makes a `ResumePlan`, which the other methods follow. Under a plan with portable files, none of the
Trainer's own loading runs but that of the random state, as those files are another backend's.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import json
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerState

from hf_safe_save.checkpointing import restore, schedule_free
from hf_safe_save.checkpointing.portable import PortableResume
from hf_safe_save.checkpointing.resume import plan_resume
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.findings import Code, sample, warning
from hf_safe_save.formats.trainer_state import read_trainer_state
from hf_safe_save.integrations.transformers.hooks import guarded_memory, protected_run
from hf_safe_save.integrations.transformers.patching import rebind_globals
from hf_safe_save.integrations.transformers.run import TrainerRun
from hf_safe_save.log import logger
from hf_safe_save.storage import names

# The Trainer calls this function, and no method, to load DeepSpeed's files. Older releases do so in
# `_inner_training_loop`, and newer ones in `_prepare_for_training`.
DEEPSPEED_LOADER = "deepspeed_load_checkpoint"


def resuming_with(trainer: Any, train: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `train` with the checkpoint that it is to resume from, in place of the one that was asked for."""
    run = protected_run(trainer)
    asked = args[0] if args else kwargs.get("resume_from_checkpoint")
    if run is None or not (asked or run.options.auto_resume):
        return train(*args, **kwargs)
    memory, outer = run.memory, (run.memory.resume_plan, run.memory.has_sought_checkpoint)
    if memory.has_sought_checkpoint and asked == (memory.resume_plan and str(memory.resume_plan.checkpoint)):
        # A function around this method has been here already.
        return train(*args, **kwargs)
    plan = plan_resume(run, Path(trainer.args.output_dir), asked or True)
    # Asked to resume when there is no checkpoint at all, the Trainer says so itself.
    chosen = str(plan.checkpoint) if plan else None if run.options.auto_resume else asked
    if args:
        args = (chosen, *args[1:])
    elif chosen != asked:
        kwargs = {**kwargs, "resume_from_checkpoint": chosen}
    memory.resume_plan, memory.has_sought_checkpoint = plan, True
    try:
        with _dropping_unknown_state(run, plan.checkpoint) if plan else contextlib.nullcontext():
            return train(*args, **kwargs)
    finally:
        memory.resume_plan, memory.has_sought_checkpoint = outer


class Resuming(Trainer):  # type: ignore[misc]
    """A base of the guard's `Back`, so a subclass's overrides still run, and their `super()` calls land here.

    All ranks call every method.
    """

    def train(self, *args: Any, **kwargs: Any) -> Any:
        return resuming_with(self, super().train, *args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        # The Trainer looks at max_steps only after a step, so each restart of a finished run would take one.
        memory = guarded_memory(self) if self.state.global_step >= self.state.max_steps > 0 else None
        if memory and memory.resume_plan and (run := protected_run(self)) and run.options.auto_resume:
            if run.writes:
                logger.info("The run had reached its last step, so it is given no more batches.")
            self.control.should_training_stop = True
            return [], None
        return super().get_batch_samples(*args, **kwargs)

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        # Older Trainers take the batch size from the checkpoint, whatever the arguments say.
        if _portable_resume(self) and not self.args.auto_find_batch_size:
            batch_size = self._train_batch_size = self.args.train_batch_size
        return _skipping_deepspeed_files(self, super()._inner_training_loop)(batch_size, *args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        checkpoint = Path(resume_from_checkpoint)
        if _portable_resume(self):
            # The trained weights come with the optimizer's state. Frozen ones are put right after that.
            if run := _run_that_loads_adapters(self):
                Coordinator().agree(lambda: restore.load_added_adapters(run, checkpoint))
        elif not _load_adapters(self, checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        stock_load = functools.partial(super()._load_optimizer_and_scheduler, checkpoint)
        run = protected_run(self) if checkpoint else None
        if run is None or checkpoint is None:
            stock_load()
            return
        with schedule_free.loading(self.optimizer):
            if portable := _portable_resume(self):
                with run.coordinate("portable") as coordinator:
                    portable.load(run, coordinator)
            elif message := run.backend.load_optimizer(self.optimizer, Path(checkpoint), stock_load):
                run.warn_once(warning(Code.RESUME_INEXACT, message, file=checkpoint))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        portable = _portable_resume(self)
        if portable is None or portable.has_random_state:
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        run = protected_run(self)
        if run is None:
            super()._load_best_model()
            return
        best, plan = Path(self.state.best_model_checkpoint), run.memory.resume_plan
        if plan and plan.best_may_be_foreign:
            with run.coordinate("best") as coordinator:
                if restore.load_foreign_best(run, coordinator, best):
                    return
        if not _load_adapters(self, best):
            super()._load_best_model()
        # What the subclass does to the weights after this is meant, so they are compared now.
        if run.has_own_best_loading:
            with run.coordinate("best") as coordinator:
                restore.confirm_restored(run, coordinator, best, trains_on=False)

    # Only where the Trainer has them, as scripts tell its releases apart by its methods.
    if hasattr(Trainer, "_prepare_for_training"):

        def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
            return _skipping_deepspeed_files(self, super()._prepare_for_training)(*args, **kwargs)

    if hasattr(Trainer, "_load_scaler"):

        def _load_scaler(self, checkpoint: str | None) -> None:
            # Portable files bring the loss scale with the optimizer's state.
            if not _portable_resume(self):
                super()._load_scaler(checkpoint)


def _portable_resume(trainer: Any) -> PortableResume | None:
    memory = guarded_memory(trainer)
    return memory.resume_plan.portable if memory and memory.resume_plan else None


def _skipping_deepspeed_files(trainer: Any, method: Any) -> Any:
    """The Trainer's bound `method`, in which DeepSpeed loads nothing if portable files are loaded."""
    function = getattr(method, "__func__", None)
    if not (_portable_resume(trainer) and trainer.is_deepspeed_enabled and inspect.isfunction(function)):
        return method
    idle = {DEEPSPEED_LOADER: lambda *args, **kwargs: None}
    return types.MethodType(rebind_globals(function, idle), trainer)


def _run_that_loads_adapters(trainer: Any) -> TrainerRun | None:
    """None where the Trainer must load: a backend's own files, or the state of a module around the model."""
    run = protected_run(trainer)
    return None if run is None or run.targets[0].root.path or run.backend.loads_own_files else run


def _load_adapters(trainer: Any, checkpoint: Path) -> bool:
    run = _run_that_loads_adapters(trainer)
    return run is not None and Coordinator().agree(lambda: restore.load_adapters(run, checkpoint))


@contextlib.contextmanager
def _dropping_unknown_state(run: TrainerRun, checkpoint: Path) -> Iterator[None]:
    """Around `train()`, which raises TypeError for a key of trainer_state.json that its release lacks."""
    unknown = sorted(read_trainer_state(checkpoint).keys() - _fields_of(TrainerState))
    if not unknown:
        yield
        return
    message = f"This release of transformers does not know {sample(unknown)}. Training resumes without."
    run.warn_once(warning(Code.RESUME_INEXACT, message, file=checkpoint / names.TRAINER_STATE))

    def load(cls: Any, json_path: str) -> Any:
        state = json.loads(Path(json_path).read_text(encoding="utf-8"))
        return cls(**{key: state[key] for key in state.keys() & _fields_of(cls)})

    # The Trainer names this class itself, so a subclass of ours would never be asked.
    stock = vars(TrainerState)["load_from_json"]
    TrainerState.load_from_json = classmethod(load)
    try:
        yield
    finally:
        TrainerState.load_from_json = stock


def _fields_of(state_class: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(state_class)}
