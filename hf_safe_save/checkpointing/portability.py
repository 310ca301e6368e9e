"""Where `portable=True` enters a run. The package that does the work is imported only when it is needed."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.checkpointing.resume_plan import best_is_foreign, choose_route
from hf_safe_save.checkpointing.same_model import require_same_configs
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.formats.trainer_state import read_trainer_state
from hf_safe_save.storage import atomic, names
from hf_safe_save.verification.status import CheckpointStatus

if TYPE_CHECKING:
    from hf_safe_save.checkpointing.portable import Resume

# The Trainers that are inside `resuming`. None stands for a resume from the backend's own files.
_RESUMING: weakref.WeakKeyDictionary[Any, Resume | None] = weakref.WeakKeyDictionary()


def check_at_start(run: RunContext, coordinator: Coordinator, checkpoint: Path | None) -> None:
    """Every rank calls this when training begins."""
    resume = None
    if run.trainer is not None and run.trainer in _RESUMING:
        resume = _RESUMING[run.trainer]
    elif checkpoint:
        # No guard was there when the Trainer resumed. Finding no optimizer.pt, it goes on without a word.
        resume = _plan(run, coordinator, checkpoint)
    if resume:
        resume.begin(run, coordinator)
    if run.options.portable:
        from hf_safe_save.checkpointing.portable import require_portable

        coordinator.agree(lambda: require_portable(run))


def add_to_checkpoint(
    run: RunContext, coordinator: Coordinator, folder: Path, run_id: str, *, guarded: bool
) -> None:
    """Every rank calls this once per checkpoint, after the Trainer's files and before the seal."""
    if run.options.portable:
        from hf_safe_save.checkpointing.portable import save_portable

        save_portable(run, coordinator, folder)
    elif not guarded:
        # The Trainer has written over an earlier checkpoint of this name, to which they belonged.
        is_stale = run.writes and CheckpointStatus(folder).files.has_portable
        coordinator.in_turn(is_stale, lambda: atomic.remove_folder(folder / names.PORTABLE))


@contextlib.contextmanager
def resuming(run: RunContext, checkpoint: Path) -> Iterator[None]:
    """On every rank, around a `train()` that resumes from `checkpoint`."""
    with run.coordinate("route") as coordinator:
        resume = _plan(run, coordinator, checkpoint)
        require_same_configs(run, coordinator, checkpoint)
        takes_over = resume is not None or coordinator.from_leader(lambda: _best_is_foreign(run, checkpoint))
    with contextlib.ExitStack() as stack:
        if takes_over:
            from hf_safe_save.integrations.transformers.takeover import taken_over

            stack.enter_context(taken_over(run, resume))
        _RESUMING[run.trainer] = resume
        stack.callback(_RESUMING.pop, run.trainer, None)
        yield


def _plan(run: RunContext, coordinator: Coordinator, checkpoint: Path) -> Resume | None:
    route = choose_route(run, coordinator, checkpoint)
    if not coordinator.decide(lambda: CheckpointStatus(checkpoint).files.has_portable, any):
        return None
    from hf_safe_save.checkpointing.portable import plan_resume

    return plan_resume(run, coordinator, checkpoint, route)


def _best_is_foreign(run: RunContext, checkpoint: Path) -> bool:
    if not getattr(run.args, "load_best_model_at_end", False):
        return False
    best = read_trainer_state(checkpoint).get("best_model_checkpoint")
    return isinstance(best, str) and best_is_foreign(run, Path(best))
