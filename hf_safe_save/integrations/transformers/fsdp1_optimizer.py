"""Resuming FSDP1's optimizer from a sharded checkpoint.

accelerate loads into the state that the optimizer already has. A new optimizer has none, so nothing is
loaded, and nothing is said.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import torch

from hf_safe_save.findings import Code, warning
from hf_safe_save.integrations.transformers.run import TrainerRun


def load_optimizer(run: TrainerRun, checkpoint: str | None, stock_load: Callable[[], object]) -> None:
    """Every rank calls this."""
    assert run.trainer is not None
    plugin = getattr(run.trainer.accelerator.state, "fsdp_plugin", None)
    is_sharded = getattr(plugin, "fsdp_version", 1) == 1 and "SHARDED" in str(
        getattr(plugin, "state_dict_type", "")
    )
    if not (is_sharded and checkpoint and Path(checkpoint, "optimizer_0").is_dir()):
        stock_load()
        return
    from torch.distributed.checkpoint.api import CheckpointException

    optimizer = getattr(run.trainer.optimizer, "optimizer", run.trainer.optimizer)
    _make_state(optimizer)
    try:
        stock_load()
    except CheckpointException:
        # Raised on every rank, as when a parameter never had a gradient and so has no state in the files.
        optimizer.state.clear()
        stock_load()
        message = "FSDP1 could not load the sharded optimizer state, so the optimizer starts afresh."
        run.warn_once(warning(Code.RESUME_INEXACT, message, file=checkpoint))


def _make_state(optimizer: torch.optim.Optimizer) -> None:
    """A step with no gradient and no learning rate changes no weight."""
    rates = [group["lr"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["lr"] = 0.0
        for parameter in group["params"]:
            # FSDP gives no gradient, and so no state, to a rank's empty slice.
            if parameter.requires_grad and parameter.numel():
                parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
