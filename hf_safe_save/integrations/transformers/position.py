"""Has a `Feed` follow the Trainer's data loader, and skip in the Trainer's place on a resume."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers.trainer
from torch.utils.data import DataLoader

from hf_safe_save.checkpointing.data.feed import Feed, can_follow
from hf_safe_save.checkpointing.data.part import read_position
from hf_safe_save.checkpointing.stand_ins import standing_in
from hf_safe_save.checkpointing.store.sigterm import iterate_sheltered
from hf_safe_save.findings import Code, warning
from hf_safe_save.formats.identity import MODEL
from hf_safe_save.integrations.transformers import patching
from hf_safe_save.integrations.transformers.run import TrainerRun
from hf_safe_save.log import logger
from hf_safe_save.verification.status import CheckpointStatus


def follow_data(run: TrainerRun, resumed_from: Path | None) -> None:
    """All ranks call this when training begins. It lasts until `RunMemory.while_training` is closed."""
    memory, trainer = run.memory, run.trainer
    loader = memory.loader = getattr(trainer.callback_handler, "train_dataloader", None)
    if run.options.auto_resume or memory.stops:
        memory.while_training.enter_context(standing_in(DataLoader, "__iter__", iterate_sheltered))
    if loader is None or run.framework.is_ppo(trainer):
        return
    skips = resumed_from is not None and not run.args.ignore_data_skip
    if not can_follow(loader):
        if skips:
            message = (
                "The position in the data is left to the Trainer, as the loader is a "
                f"{type(loader).__name__} that reads in a way of its own. A stream, or data that draws "
                "random numbers, may differ from here on."
            )
            run.warn_once(warning(Code.RESUME_INEXACT, message, file=resumed_from))
        return

    def warn(message: str) -> None:
        finding = warning(Code.RESUME_INEXACT, message, file=resumed_from)
        # Another rank may be alone with its trouble, and cannot ask in the middle of a step.
        if run.warned.is_new(finding) and (run.writes or run.args.process_index == 1):
            logger.warning("%s", finding)

    feed = memory.feed = Feed(loader, warn)
    memory.while_training.enter_context(standing_in(DataLoader, "__iter__", feed.iterate))
    if resumed_from is None or not skips:
        return
    with run.coordinate("position") as coordinator:
        is_same = coordinator.from_leader(lambda: _is_same_experiment(run, resumed_from))
        saved = coordinator.agree(lambda: read_position(resumed_from, coordinator.rank) if is_same else None)
        if coordinator.decide(lambda: saved is not None and saved["setup"] == feed.setup, all):
            feed.saved = saved
    batches, accumulated = run.batches_per_epoch, run.args.gradient_accumulation_steps
    is_later = run.state.global_step >= batches // accumulated if batches else saved and saved["pass"]
    if run.straddles_epochs and is_later:
        feed.saved = None if batches else feed.saved
        warn(
            "transformers 4.46 loses its place after an epoch whose batches gradient_accumulation_steps does "
            "not divide, so a few batches may be repeated or skipped. Upgrade transformers."
        )

    def skip(stock: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
        if dataloader is not loader:
            return stock(dataloader, num_batches)
        feed.skips = num_batches
        return loader

    # Some frameworks run a copy of the loop in a module of their own.
    loop = getattr(patching.original_class(trainer), "_inner_training_loop", None)
    for module in {transformers.trainer, loop and inspect.getmodule(inspect.unwrap(loop))}:
        memory.while_training.enter_context(standing_in(module, "skip_first_batches", skip))


def _is_same_experiment(run: TrainerRun, checkpoint: Path) -> bool:
    """Otherwise the user is warned of that, and the Trainer's count of batches is all there is to go by."""
    seal = CheckpointStatus(checkpoint).seal
    return seal is None or (
        seal.world_size == run.world_size and seal.identity.differences(run.experiment).keys() <= {MODEL}
    )
