"""For the length of one `train()`, keeps the Trainer from loading another backend's files.

Like the guard, it gives the one Trainer a subclass. That lies behind the Trainer's own class, so a
subclass's overrides still run, and their `super()` calls land here.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, SupportsIndex

from transformers import Trainer

from hf_safe_save.checkpointing.best import load_foreign_best
from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.checkpointing.portable import Resume
from hf_safe_save.checkpointing.restore import load_added_adapters
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.integrations.transformers import patching
from hf_safe_save.integrations.transformers.guard import Back, run_that_loads_adapters
from hf_safe_save.integrations.transformers.hooks import protected_run
from hf_safe_save.integrations.transformers.patching import rebind_globals

# The Trainer calls this function, and no method, to load DeepSpeed's files.
DEEPSPEED_LOADER = "deepspeed_load_checkpoint"


class _BestFromElsewhere(Back):
    """It derives from the guard's last layer in order to come before it."""

    _resumed_run: RunContext

    def _load_best_model(self) -> None:
        run = protected_run(self) or self._resumed_run
        with run.coordinate("best") as coordinator:
            if load_foreign_best(run, coordinator, Path(self.state.best_model_checkpoint)):
                return
        super()._load_best_model()


class _FromPortableFiles(_BestFromElsewhere):
    _resume: Resume

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        # Older Trainers take the batch size from the checkpoint, whatever the arguments say.
        if not self.args.auto_find_batch_size:
            batch_size = self._train_batch_size = self.args.train_batch_size
        return super()._inner_training_loop(batch_size, *args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        """The trained weights come with the optimizer's state. Frozen ones are put right after that."""
        if run := run_that_loads_adapters(self):
            Coordinator().agree(lambda: load_added_adapters(run, Path(resume_from_checkpoint)))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with self._resumed_run.coordinate("portable") as coordinator:
            self._resume.load(self._resumed_run, coordinator)

    def _load_scaler(self, checkpoint: str | None) -> None:
        """The loss scale came with the optimizer's state."""

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._resume.has_random_state:
            super()._load_rng_state(checkpoint)


@contextlib.contextmanager
def taken_over(run: RunContext, resume: Resume | None) -> Iterator[None]:
    """Without `resume`, only the loading of the best checkpoint is taken over."""
    trainer: Any = run.trainer
    guarded = trainer.__class__
    layers = [_FromPortableFiles, _without_deepspeed_loader()] if resume else [_BestFromElsewhere]

    def __reduce_ex__(self: Any, protocol: SupportsIndex) -> Any:
        # Copies and pickles are of the class that outlasts this call.
        self.__class__ = guarded
        try:
            return self.__reduce_ex__(protocol)
        finally:
            self.__class__ = temporary

    members = {"_resumed_run": run, "_resume": resume, "__reduce_ex__": __reduce_ex__}
    identity = {"__module__": guarded.__module__, patching.ORIGINAL: patching.original_class(trainer)}
    temporary = type(guarded)(guarded.__name__, (guarded, *layers), {**members, **identity})
    trainer.__class__ = temporary
    try:
        yield
    finally:
        if trainer.__class__ is temporary:
            trainer.__class__ = guarded


def loading_methods() -> dict[str, types.FunctionType]:
    """The Trainer's methods that load DeepSpeed's files when it resumes. They differ between releases."""
    return {
        name: function
        for name, function in vars(Trainer).items()
        if isinstance(function, types.FunctionType)
        and DEEPSPEED_LOADER in function.__code__.co_names
        and name != "_load_best_model"
    }


def _without_deepspeed_loader() -> type:
    """Twins of those methods, to which that function does nothing."""
    idle = {DEEPSPEED_LOADER: lambda *args, **kwargs: None}
    twins = {name: rebind_globals(function, idle) for name, function in loading_methods().items()}
    return type("WithoutDeepSpeedLoader", (Trainer,), twins)
