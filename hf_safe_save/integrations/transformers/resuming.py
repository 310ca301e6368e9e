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
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import transformers.trainer
from transformers import Trainer, TrainerState

from hf_safe_save.checkpointing import restore, schedule_free
from hf_safe_save.checkpointing.data.generators import keeping_global_state
from hf_safe_save.checkpointing.portable import PortableResume
from hf_safe_save.checkpointing.resume import plan_resume
from hf_safe_save.checkpointing.stand_ins import standing_in
from hf_safe_save.checkpointing.store.runs import Wish
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code, sample, warning
from hf_safe_save.formats.trainer_state import read_trainer_state
from hf_safe_save.integrations.transformers.full_model import complete_loading
from hf_safe_save.integrations.transformers.hooks import guarded_memory, protected_run
from hf_safe_save.integrations.transformers.run import TrainerRun
from hf_safe_save.storage import names

# The Trainer calls this function, and no method, to load DeepSpeed's files.
DEEPSPEED_LOADER = "deepspeed_load_checkpoint"


def resuming_with(trainer: Any, train: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `train` with the checkpoint that it is to resume from, in place of the one that was asked for."""
    run = protected_run(trainer)
    asked = args[0] if args else kwargs.get("resume_from_checkpoint")
    if run is None or not (asked or run.options.auto_resume):
        return train(*args, **kwargs)
    memory, outer = run.memory, run.memory.start
    if outer and asked == (outer.plan and str(outer.plan.checkpoint)):
        # A function around this method has been here already.
        return train(*args, **kwargs)
    memory.experiment = None
    wish: Wish = "newest" if asked is True else Path(asked) if asked else "auto"
    start = plan_resume(run, Path(trainer.args.output_dir), wish, max(trainer.args.max_steps, 0))
    plan = start.plan
    # Asked to resume when there is no checkpoint at all, the Trainer says so itself.
    chosen = str(plan.checkpoint) if plan else None if run.options.auto_resume else asked
    if args:
        args = (chosen, *args[1:])
    elif chosen != asked:
        kwargs = {**kwargs, "resume_from_checkpoint": chosen}
    if plan and run.targets and not any(parameter.requires_grad for parameter in run.model.parameters()):
        raise _not_trainable(plan.checkpoint)
    if plan:
        run.framework.before_resume(run, plan.checkpoint)
    memory.start = start
    try:
        with _dropping_unknown_state(run, plan.checkpoint) if plan else contextlib.nullcontext():
            return train(*args, **kwargs)
    finally:
        memory.start = outer


class Resuming(Trainer):  # type: ignore[misc]
    """A base of the guard's `Back`, so a subclass's overrides still run, and their `super()` calls land here.

    All ranks call every method.
    """

    def train(self, *args: Any, **kwargs: Any) -> Any:
        return resuming_with(self, super().train, *args, **kwargs)

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        # Older Trainers take the batch size from the checkpoint, whatever the arguments say.
        if _portable_resume(self) and not self.args.auto_find_batch_size:
            batch_size = self._train_batch_size = self.args.train_batch_size
        with _skipping_deepspeed_files(self, super()._inner_training_loop):
            return super()._inner_training_loop(batch_size, *args, **kwargs)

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
        with schedule_free.loading(self.optimizer), _blaming_frozen_adapters(run, Path(checkpoint)):
            if portable := _portable_resume(self):
                with run.coordinate("portable") as coordinator:
                    portable.load(run, coordinator)
            elif message := run.backend.load_optimizer(self.optimizer, Path(checkpoint), stock_load):
                run.warn_once(warning(Code.RESUME_INEXACT, message, file=checkpoint))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        portable = _portable_resume(self)
        feed = memory.feed if (memory := guarded_memory(self)) else None
        if portable is None or portable.has_random_state:
            # The Trainer has fetched the next step's batches by now, and would undo what those have drawn.
            with keeping_global_state() if feed and feed.has_restored else contextlib.nullcontext():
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
            if not run.targets:
                complete_loading(run, best)
        # What the subclass does to the weights after this is meant, so they are compared now.
        if run.has_own_best_loading:
            with run.coordinate("best") as coordinator:
                restore.confirm_restored(run, coordinator, best, trains_on=False)

    # Only where the Trainer has it, as scripts tell its releases apart by its methods.
    if hasattr(Trainer, "_load_scaler"):

        def _load_scaler(self, checkpoint: str | None) -> None:
            # Portable files bring the loss scale with the optimizer's state.
            if not _portable_resume(self):
                super()._load_scaler(checkpoint)


def _not_trainable(checkpoint: Path) -> SafeSaveError:
    message = (
        "The adapter is frozen, so training cannot resume. It was loaded for inference: pass "
        "is_trainable=True to from_pretrained."
    )
    return fail(Code.NOTHING_TRAINABLE, message, file=checkpoint)


@contextlib.contextmanager
def _blaming_frozen_adapters(run: TrainerRun, checkpoint: Path) -> Iterator[None]:
    """Where something else still trains, such as a head, only the optimizer's state shows the mistake."""
    try:
        yield
    except ValueError as error:
        configs = [config for target in run.targets for config in target.root.model.peft_config.values()]
        if "parameter group" in str(error) and configs and all(config.inference_mode for config in configs):
            raise _not_trainable(checkpoint) from error
        raise


def _portable_resume(trainer: Any) -> PortableResume | None:
    memory = guarded_memory(trainer)
    return memory.resume_plan.portable if memory and memory.resume_plan else None


def lacks_for_portable(trainer: Any) -> str | None:
    """A name that resuming from portable files needs, and that this release does not have."""
    needed: list[tuple[object, str]] = [(Trainer, "_inner_training_loop"), (Trainer, "_load_rng_state")]
    needed += [(transformers.trainer, DEEPSPEED_LOADER)] if trainer.is_deepspeed_enabled else []
    return next((name for owner, name in needed if not hasattr(owner, name)), None)


def _skipping_deepspeed_files(trainer: Any, loop: Any) -> contextlib.AbstractContextManager[None]:
    """Around the Trainer's `loop`, in which DeepSpeed must resume nothing if portable files are loaded."""
    if not (_portable_resume(trainer) and trainer.is_deepspeed_enabled):
        return contextlib.nullcontext()
    is_resuming = True

    def load(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # A later call is for the best checkpoint.
        nonlocal is_resuming
        skips, is_resuming = is_resuming, False
        return None if skips else stock(*args, **kwargs)

    # Some frameworks run a copy of the loop in a module of their own.
    return standing_in(inspect.getmodule(inspect.unwrap(loop)), DEEPSPEED_LOADER, load)


def _run_that_loads_adapters(trainer: Any) -> TrainerRun | None:
    """None where the Trainer must load: a backend's own files, or the state of a module around the model."""
    run = protected_run(trainer)
    return (
        None
        if run is None or not run.targets or run.targets[0].root.path or run.backend.loads_own_files
        else run
    )


def _load_adapters(trainer: Any, checkpoint: Path) -> bool:
    run = _run_that_loads_adapters(trainer)
    return run is not None and Coordinator().agree(lambda: restore.load_adapters(run, checkpoint))


@contextlib.contextmanager
def _dropping_unknown_state(run: TrainerRun, checkpoint: Path) -> Iterator[None]:
    """Around `train()`, which raises TypeError for a key of trainer_state.json that its release lacks."""
    unknown = sorted(
        read_trainer_state(checkpoint).keys() - {field.name for field in dataclasses.fields(TrainerState)}
    )
    if not unknown:
        yield
        return
    message = f"This release of transformers does not know {sample(unknown)}. Training resumes without."
    run.warn_once(warning(Code.RESUME_INEXACT, message, file=checkpoint / names.TRAINER_STATE))

    def load(_: object, json_path: str) -> Any:
        state = json.loads(Path(json_path).read_text(encoding="utf-8"))
        return TrainerState(**{key: value for key, value in state.items() if key not in unknown})

    # The Trainer names this class itself, so a subclass of ours would never be asked.
    with standing_in(TrainerState, "load_from_json", load):
        yield
