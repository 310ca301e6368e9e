"""Where `portable=True` enters a run: adding portable files to a checkpoint, and resuming from them.

All ranks call everything here. `optimizer` does the work, and is imported only by runs that need it.
"""

from __future__ import annotations

import re
from pathlib import Path

from hf_safe_save.adapter.parameters import Parameters
from hf_safe_save.checkpointing.adapters import adapter_home
from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.checkpointing.store.part import Checkpoint
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code, warning
from hf_safe_save.formats.optimizer_index import Index, read_index
from hf_safe_save.log import logger
from hf_safe_save.verification.status import CheckpointStatus

_SPELLINGS = {"single": "", "replicated": "", "zero": "ZeRO", "zero0": "DeepSpeed"}


def rehearse(run: RunContext, coordinator: Coordinator) -> None:
    """When training begins. Raises what `add_to_checkpoint` would raise about this optimizer."""
    if run.options.portable:
        from hf_safe_save.optimizer.live import live_optimizer
        from hf_safe_save.optimizer.save import require_savable

        coordinator.agree(lambda: require_savable(live_optimizer(run.optimization())))


def add_to_checkpoint(run: RunContext, checkpoint: Checkpoint) -> None:
    """Once for each checkpoint, after the adapters."""
    from hf_safe_save.optimizer.live import live_optimizer
    from hf_safe_save.optimizer.save import save_state

    live, in_adapters = checkpoint.coordinator.agree(
        lambda: (live_optimizer(run.optimization()), _in_adapters(run, checkpoint.folder))
    )
    save_state(
        checkpoint.coordinator,
        live,
        checkpoint.folder,
        in_adapters,
        step=checkpoint.step,
        run_id=checkpoint.seal.run_id,
        writes=run.writes,
        staging=checkpoint.staging,
    )


def read_fitting_index(
    run: RunContext, coordinator: Coordinator, checkpoint: Path, *, is_needed: bool
) -> Index | None:
    """Refuses a checkpoint of another model, also where the backend's own files are the ones to be loaded.

    An index that is not needed may be unreadable, which gives None.
    """
    from hf_safe_save.optimizer.load import require_model_fits

    index: Index | None = None

    def read() -> tuple[str, int] | None:
        nonlocal index
        try:
            index = read_index(checkpoint)
        except SafeSaveError:
            if is_needed:
                raise
            return None
        require_model_fits(checkpoint, index, Parameters(run.model))
        return index.run_id, index.step

    if len({tuple(found) for found in coordinator.decide(read, list) if found}) > 1 and is_needed:
        message = "The nodes have different checkpoints under this name. Copy one of them to all nodes."
        raise fail(Code.RANKS_DISAGREE, message, file=checkpoint.name)
    return index


class PortableResume:
    """One resume from portable files: `load` in place of the loop's own loading, and then `complete`."""

    def __init__(self, checkpoint: Path, index: Index, has_random_state: bool) -> None:
        self._checkpoint, self._index = checkpoint, index
        # Whether the loop's files of random state are there, one for each of this run's ranks.
        self.has_random_state = has_random_state
        # A sentence for each thing that did not carry over. None until the files are loaded.
        self._lost: list[str] | None = None

    def load(self, run: RunContext, coordinator: Coordinator) -> None:
        """Loads the trained weights and the optimizer's state, once the optimizer and the scheduler exist."""
        from hf_safe_save.optimizer.live import live_optimizer
        from hf_safe_save.optimizer.load import StateLoader

        loader = coordinator.agree(
            lambda: StateLoader(live_optimizer(run.optimization()), self._checkpoint, self._index)
        )
        self._lost = coordinator.agree(loader.load)

    def complete(self, run: RunContext, coordinator: Coordinator) -> None:
        """When training begins. Tells the user what did not carry over."""
        # There is no guard, or a subclass has replaced the loading in which it calls `load`.
        if self._lost is None:
            self.load(run, coordinator)
        # Older Trainers impose the batch size of this record on whoever resumes from a later checkpoint.
        run.state.train_batch_size = run.optimization().batch_size
        if coordinator.leads:
            logger.warning("%s", warning(Code.BACKEND_CHANGED, self._notice(run), file=self._checkpoint))

    def _notice(self, run: RunContext) -> str:
        index, loop = self._index, run.optimization()
        sentences = [
            f"Resumed from the portable files: saved {describe_setup(index.backend, index.world_size)}, and "
            f"going on {describe_setup(run.backend.name, run.world_size)}.",
            "Per-rank random state is restored, but another backend may draw other dropout masks from it."
            if self.has_random_state
            else "Per-rank random state cannot carry over, so dropout and other noise will differ.",
        ]
        if loop.global_batch != index.global_batch:
            sentences.append(
                f"The global batch was {index.global_batch} and is now {loop.global_batch}, so the data "
                "order cannot carry over: some samples are repeated or skipped. gradient_accumulation_steps "
                "can make up the difference."
            )
        elif loop.steps_per_epoch and index.steps_per_epoch not in (None, loop.steps_per_epoch):
            sentences.append(
                f"An epoch had {index.steps_per_epoch} steps and now has {loop.steps_per_epoch}, so the data "
                "order cannot carry over: some samples are repeated or skipped. The data has another length, "
                "or dataloader_drop_last drops other samples with this gradient_accumulation_steps."
            )
        elif loop.groups_by_length:
            sentences.append("Batches are grouped by length, so the data order does not carry over.")
        seal = CheckpointStatus(self._checkpoint).seal
        if seal and any(adapter.digest != adapter.live_digest for adapter in seal.adapters):
            sentences.append(
                "Another callback replaced the adapter's file, and training goes on from that file."
            )
        return " ".join(sentences + (self._lost or []))


def load_beyond_adapters(run: RunContext, coordinator: Coordinator, best: Path, *, is_portable: bool) -> None:
    """Loads the weights of `best` that its adapters' files may lack, and warns of those that no file has."""
    from hf_safe_save.optimizer.load import load_weights

    def load() -> list[str]:
        return load_weights(Parameters(run.model), best, read_index(best) if is_portable else None)

    if lost := coordinator.decide(load, lambda found: max(found, key=len)):
        message = "The best checkpoint has no copy of these that this run can read. They are the last step's."
        run.warn_once(warning(Code.RESUME_INEXACT, message, file=best, tensors=lost))


def describe_setup(backend: str, world_size: int | None) -> str:
    """Such as "under ZeRO-3 on 8 ranks", from the backend's name as it is stored."""
    name = _SPELLINGS.get(backend, re.sub("ZERO", "ZeRO-", backend.upper()))
    where = "in one process" if world_size == 1 else f"on {world_size} ranks" if world_size else ""
    return " ".join(filter(None, [name and f"under {name}", where])) or "without sharding"


def _in_adapters(run: RunContext, checkpoint: Path) -> dict[str, tuple[str, str]]:
    """The folder and key of each tensor that an adapter's file holds as it is."""
    found: dict[str, tuple[str, str]] = {}
    for target in run.targets:
        view, prefix = run.view(target), f"{target.root.path}." if target.root.path else ""
        for adapter, relative in view.folders().items():
            if view.history.initial_factors(adapter):
                continue  # Its file is converted.
            folder = (adapter_home(checkpoint) / target.folder / relative).relative_to(checkpoint).as_posix()
            for key, name in view.plan.adapters[adapter].sources.items():
                found.setdefault(prefix + name, (folder, key))
    return found
