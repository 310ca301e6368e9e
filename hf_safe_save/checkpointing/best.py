"""`load_best_model_at_end`, where another backend or world size wrote the best checkpoint."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.checkpointing.restore import confirm_restored
from hf_safe_save.checkpointing.resume_plan import best_is_foreign, best_needs_adapter_file
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.findings import Code, Finding, warning
from hf_safe_save.formats.optimizer_index import read_index
from hf_safe_save.log import SeenWarnings
from hf_safe_save.optimizer.live import Parameters
from hf_safe_save.optimizer.load import load_weights
from hf_safe_save.verification.status import CheckpointStatus


class _PuttingRightIsThePlan(SeenWarnings):
    def is_new(self, finding: Finding) -> bool:
        return finding.code != Code.RESTORED_WRONGLY and super().is_new(finding)


def load_foreign_best(run: RunContext, coordinator: Coordinator, best: Path) -> bool:
    """Every rank calls this. False where the Trainer can load it as well as we can."""
    if not coordinator.from_leader(lambda: best_is_foreign(run, best)):
        return False
    is_portable = coordinator.decide(
        lambda: not run.leads_node or CheckpointStatus(best).files.has_undamaged_portable, all
    )
    if not (is_portable or coordinator.from_leader(lambda: best_needs_adapter_file(run, best))):
        return False
    lost = coordinator.decide(lambda: _load(run, best, is_portable), lambda found: max(found, key=len))
    if lost:
        message = "The best checkpoint has no copy of these that this run can read. They are the last step's."
        run.warn_once(warning(Code.RESUME_INEXACT, message, file=best, tensors=lost))
    quiet = dataclasses.replace(run, warned=_PuttingRightIsThePlan())
    confirm_restored(quiet, coordinator, best, trains_on=False)
    return True


def _load(run: RunContext, best: Path, is_portable: bool) -> list[str]:
    return load_weights(Parameters(run.model), best, read_index(best) if is_portable else None)
