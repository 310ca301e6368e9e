"""The base layer: callback events, which work in any loop that drives callbacks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from hf_safe_save.checkpointing import start
from hf_safe_save.checkpointing.checkpoint import CheckpointSave, seal_pending
from hf_safe_save.checkpointing.context import Memory, RunContext
from hf_safe_save.checkpointing.final import FinalSave
from hf_safe_save.checkpointing.options import Options
from hf_safe_save.checkpointing.restore import confirm_restored, drop_stray_adapters
from hf_safe_save.checkpointing.termination import noting_sigterm
from hf_safe_save.distributed import heartbeat
from hf_safe_save.findings import Code, warning
from hf_safe_save.formats.checkpoints import checkpoint_at
from hf_safe_save.integrations.transformers.callers import resumed_from, trainer_of


class Hooks(TrainerCallback):  # type: ignore[misc]
    """Each `around_*` has a part before the other callbacks and a part after them.

    The guard runs the others in between. Without it, both parts run at this callback's place in the list.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        # By TrainingArguments, as one callback may serve several Trainers.
        self._memories: dict[int, Memory] = {}
        # The runs whose current event the guard is handling.
        self._led: set[int] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_memories": {}, "_led": set()}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if id(args) not in self._led:
            with self._around_train_begin(self._run_for(args, state, kwargs), kwargs.get("optimizer")):
                pass

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        memory = self._memory(args)
        memory.progress.before_step(kwargs.get("optimizer"))
        seal_pending(memory)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        memory = self._memory(args)
        # A callback ahead of this one, such as that for SIGTERM, may have saved this step already.
        memory.progress.after_step(kwargs.get("optimizer"), is_saved=memory.sealed_step == state.global_step)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if id(args) not in self._led and (run := self._run_for(args, state, kwargs)).targets:
            with self._around_save(run):
                pass

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if id(args) not in self._led and (run := self._run_for(args, state, kwargs)).targets:
            with self._around_train_end(run, others_follow=False):
                pass

    def _memory(self, args: Any) -> Memory:
        if id(args) not in self._memories:
            self._memories[id(args)] = Memory()
        return self._memories[id(args)]

    def _run_for(self, args: Any, state: Any, kwargs: dict[str, Any]) -> RunContext:
        processing_class = kwargs.get("processing_class", kwargs.get("tokenizer"))
        trainer = trainer_of(self, args)
        # The handler's model is stale after a script has replaced the Trainer's.
        model = getattr(trainer, "model", kwargs.get("model"))
        return RunContext(self._options, self._memory(args), args, state, model, processing_class, trainer)

    def _run_of(self, trainer: Any) -> RunContext:
        args, processing_class = trainer.args, getattr(trainer, "processing_class", None)
        return RunContext(
            self._options, self._memory(args), args, trainer.state, trainer.model, processing_class, trainer
        )

    def _prepare(self, run: RunContext) -> None:
        """Called when training begins, on a model that has adapters."""

    @contextlib.contextmanager
    def _around_train_begin(self, run: RunContext, optimizer: Any) -> Iterator[None]:
        run.memory.end()
        run.memory = self._memories[id(run.args)] = Memory(warned=run.memory.warned)
        if not run.targets:
            message = "The model has no PEFT adapter, so SafeAdapterSave leaves its saves to the Trainer."
            run.warn_once(warning(Code.NO_ADAPTER, message))
            yield
            return
        self._prepare(run)
        with run.coordinate("begin") as coordinator:
            # Before other callbacks, which may change the weights on purpose.
            if run.state.global_step > 0:
                checkpoint = resumed_from(run.trainer)
                seal = checkpoint_at(checkpoint).seal if checkpoint else None
                run.memory.resumed_sequence = seal.sequence if seal else 0
                coordinator.agree(lambda: drop_stray_adapters(run, checkpoint))
                confirm_restored(run, coordinator, checkpoint, trains_on=True)
            yield
            start.begin(run, coordinator, optimizer)
        # After other callbacks, which may have installed a handler.
        memory = run.memory
        memory.until_end.enter_context(noting_sigterm(lambda: memory.note_sigterm(run.state.global_step)))

    @contextlib.contextmanager
    def _around_save(self, run: RunContext) -> Iterator[None]:
        checkpoint = run.memory.checkpoint or CheckpointSave(run, run.checkpoint_folder(), guarded=False)
        try:
            yield
        except BaseException as exception:
            if isinstance(exception, SystemExit):
                checkpoint.seal_before_exit()
            checkpoint.close(exception)
            raise
        with checkpoint.abandoned_on_error():
            checkpoint.seal()

    @contextlib.contextmanager
    def _around_train_end(self, run: RunContext, *, others_follow: bool) -> Iterator[FinalSave]:
        with contextlib.ExitStack() as stack:
            stack.callback(run.memory.end)
            seal_pending(run.memory)
            coordinator = stack.enter_context(run.coordinate("end"))
            if getattr(run.args, "load_best_model_at_end", False) and not run.memory.has_own_best:
                best = run.state.best_model_checkpoint
                confirm_restored(run, coordinator, Path(best) if best else None, trains_on=False)
            confirms = coordinator.decide(lambda: others_follow, any)
            final = FinalSave(run, coordinator)
            final.save()
            yield final
            # A callback may have ended the process group.
            if confirms and (coordinator.size == 1 or heartbeat.is_distributed()):
                final.confirm()
