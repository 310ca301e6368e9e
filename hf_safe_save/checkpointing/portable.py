"""One resume from portable files. Every rank calls every method."""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path
from typing import Any

from hf_safe_save.checkpointing.confirm import adapter_home
from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.checkpointing.resume_plan import Route, describe_setup
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code, warning
from hf_safe_save.formats.optimizer_index import Index, read_index
from hf_safe_save.integrations.transformers.patching import derives_from
from hf_safe_save.log import logger
from hf_safe_save.optimizer.live import Optimization, Parameters, live_optimizer
from hf_safe_save.optimizer.load import StateLoader, require_model_fits
from hf_safe_save.optimizer.save import require_savable, save_state
from hf_safe_save.verification.status import CheckpointStatus


def optimization_of(run: RunContext) -> Optimization:
    trainer: Any = run.trainer
    if trainer is None:
        message = "portable=True needs the Trainer's optimizer and scheduler, and no Trainer is calling."
        raise fail(Code.UNSUPPORTED_SETUP, message)
    if derives_from(trainer, "trl", "PPOTrainer"):
        message = "portable=True is of no use to a PPOTrainer, which cannot resume. Drop the option."
        raise fail(Code.UNSUPPORTED_SETUP, message)
    args, batches = trainer.args, run.batches_per_epoch
    if hasattr(trainer, "get_total_train_batch_size"):
        global_batch = trainer.get_total_train_batch_size(args)
    else:
        global_batch = trainer._train_batch_size * args.gradient_accumulation_steps * args.world_size
    return Optimization(
        model=trainer.model,
        backend=run.backend,
        optimizer=trainer.optimizer,
        scheduler=trainer.lr_scheduler,
        grad_scaler=getattr(trainer.accelerator, "scaler", None),
        engine=trainer.model_wrapped if trainer.is_deepspeed_enabled else None,
        optimizer_option=getattr(args.optim, "value", args.optim),
        global_batch=int(global_batch),
        steps_per_epoch=None if batches is None else math.ceil(batches / args.gradient_accumulation_steps),
    )


def require_portable(run: RunContext) -> None:
    """Raises now what the first checkpoint would raise."""
    require_savable(live_optimizer(optimization_of(run)))


def save_portable(run: RunContext, coordinator: Coordinator, checkpoint: Path) -> None:
    live, in_adapters = coordinator.agree(
        lambda: (live_optimizer(optimization_of(run)), _in_adapters(run, checkpoint))
    )
    step, run_id = run.state.global_step, run.manager.run_id
    save_state(coordinator, live, checkpoint, in_adapters, step=step, run_id=run_id, writes=run.writes)


def _in_adapters(run: RunContext, checkpoint: Path) -> dict[str, tuple[str, str]]:
    """The folder and key of each tensor that an adapter's file holds as it is."""
    found: dict[str, tuple[str, str]] = {}
    for target in run.targets:
        view, prefix = run.view(target), f"{target.root.path}." if target.root.path else ""
        for adapter, relative in view.folders().items():
            folder = (adapter_home(checkpoint) / target.folder / relative).relative_to(checkpoint).as_posix()
            for key, name in view.plan.adapters[adapter].sources.items():
                found.setdefault(prefix + name, (folder, key))
    return found


@dataclasses.dataclass
class Resume:
    checkpoint: Path
    index: Index
    # Whether the Trainer's files of random state are there, one for each of this run's ranks.
    has_random_state: bool
    is_loaded: bool = False
    _lost: list[str] = dataclasses.field(default_factory=list)

    def load(self, run: RunContext, coordinator: Coordinator) -> None:
        """Once the optimizer and the scheduler exist."""
        loader = coordinator.agree(
            lambda: StateLoader(live_optimizer(optimization_of(run)), self.checkpoint, self.index)
        )
        self._lost = coordinator.agree(loader.load)
        self.is_loaded = True

    def begin(self, run: RunContext, coordinator: Coordinator) -> None:
        """When training begins."""
        trainer: Any = run.trainer
        # The Trainer's own loading did not come by: there is no guard, or a subclass has replaced it.
        if not self.is_loaded:
            self.load(run, coordinator)
        # Older Trainers impose the batch size of this record on whoever resumes from a later checkpoint.
        run.state.train_batch_size = trainer._train_batch_size
        if coordinator.leads:
            logger.warning("%s", warning(Code.BACKEND_CHANGED, self._notice(run), file=self.checkpoint))

    def _notice(self, run: RunContext) -> str:
        loop = optimization_of(run)
        index, batch, steps = self.index, loop.global_batch, loop.steps_per_epoch
        sentences = [
            f"Resumed from the portable files: saved {describe_setup(index.backend, index.world_size)}, and "
            f"going on {describe_setup(run.backend.name, run.args.world_size)}.",
            "Per-rank random state is restored, but another backend may draw other dropout masks from it."
            if self.has_random_state
            else "Per-rank random state cannot carry over, so dropout and other noise will differ.",
        ]
        if batch != index.global_batch:
            sentences.append(
                f"The global batch was {index.global_batch} and is now {batch}, so the data order cannot "
                "carry over: some samples are repeated or skipped. gradient_accumulation_steps can make up "
                "the difference."
            )
        elif steps and index.steps_per_epoch not in (None, steps):
            sentences.append(
                f"An epoch had {index.steps_per_epoch} steps and now has {steps}, so the data order cannot "
                "carry over: some samples are repeated or skipped. The data has another length, or "
                "dataloader_drop_last drops other samples with this gradient_accumulation_steps."
            )
        elif _groups_by_length(run.args):
            sentences.append("Batches are grouped by length, so the data order does not carry over.")
        seal = CheckpointStatus(self.checkpoint).seal
        if seal and any(adapter.digest != adapter.live_digest for adapter in seal.adapters):
            sentences.append(
                "Another callback replaced the adapter's file, and training goes on from that file."
            )
        return " ".join(sentences + self._lost)


def plan_resume(run: RunContext, coordinator: Coordinator, checkpoint: Path, route: Route) -> Resume | None:
    """Refuses a checkpoint of another model, also where the backend's own files are the ones to be used."""
    indexes: list[Index] = []

    def look() -> tuple[str, int] | None:
        try:
            index = read_index(checkpoint)
        except SafeSaveError:
            if route.is_portable:
                raise
            return None
        require_model_fits(checkpoint, index, Parameters(run.model))
        indexes.append(index)
        return index.run_id, index.step

    if len({tuple(found) for found in coordinator.decide(look, list) if found}) > 1 and route.is_portable:
        message = "The nodes have different checkpoints under this name. Copy one of them to all nodes."
        raise fail(Code.RANKS_DISAGREE, message, file=checkpoint.name)
    return Resume(checkpoint, indexes[0], route.has_random_state) if route.is_portable else None


def _groups_by_length(args: Any) -> bool:
    strategy = getattr(args, "train_sampling_strategy", None)
    return bool(getattr(args, "group_by_length", False)) or strategy in ("group_by_length", "batch_rebalance")
