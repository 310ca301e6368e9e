"""Stops a resume onto another model before a step is taken, and says what else the checkpoint overrides."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_safe_save.adapter.model_changes import config_changes
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.checkpointing.confirm import adapter_home
from hf_safe_save.checkpointing.context import RunContext, Target
from hf_safe_save.distributed.coordinator import Coordinator, global_rank
from hf_safe_save.errors import failure
from hf_safe_save.findings import Code, Finding, Severity, errors_in, warning
from hf_safe_save.log import logger


def require_same_configs(run: RunContext, coordinator: Coordinator, checkpoint: Path | None) -> None:
    """Every rank calls this, if possible before the Trainer loads tensors that may not fit."""
    # On every rank, as a view leaves its mark on what later saves hold.
    views = coordinator.agree(lambda: [run.view(target) for target in run.targets])

    def compare() -> list[dict[str, Any]]:
        return [
            finding.to_dict()
            for target, view in zip(run.targets, views, strict=True)
            for adapter, folder in adapter_folders(view, target, checkpoint).items()
            for finding in config_changes(view, adapter, folder)
        ]

    announce(run, map(Finding.from_dict, coordinator.from_leader(compare)))


def adapter_folders(view: ModelView, target: Target, checkpoint: Path | None) -> dict[str, Path]:
    if checkpoint is None:
        return {}
    home = adapter_home(checkpoint) / target.folder
    return {name: home / relative for name, relative in view.folders().items()}


def announce(run: RunContext, findings: Iterable[Finding]) -> None:
    """Every rank calls this with the same findings. Errors raise, unless the user allows them."""
    findings = list(findings)
    if run.options.on_changed_model == "raise" and (errors := errors_in(findings)):
        raise failure(*errors)
    for finding in findings:
        if finding.severity is not Severity.INFO:
            run.warn_once(replace(finding, severity=Severity.WARNING))
        elif global_rank() == 0:
            logger.info("%s", finding)


def notice_learning_rate(run: RunContext, optimizer: Any) -> None:
    """After a resume. The scheduler's state has the rate of the first run."""
    scheduler = getattr(run.trainer, "lr_scheduler", None)
    rates = getattr(getattr(scheduler, "scheduler", scheduler), "base_lrs", None)
    while (inner := getattr(optimizer, "optimizer", None)) is not None and inner is not optimizer:
        optimizer = inner
    wanted = getattr(run.args, "learning_rate", None)
    # A script's own optimizer never took its rate from the arguments.
    if not rates or wanted is None or getattr(optimizer, "defaults", {}).get("lr") != wanted:
        return
    if not any(math.isclose(rate, wanted) for rate in rates):
        message = (
            f"learning_rate={wanted:g} has no effect: the run goes on with the checkpoint's, {rates[0]:g}. "
            "To change it, load the checkpoint's adapter with is_trainable=True and start a new run."
        )
        run.warn_once(warning(Code.RESUME_INEXACT, message))
