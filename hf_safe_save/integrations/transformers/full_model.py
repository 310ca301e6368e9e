"""A model without adapters. The Trainer and the backend write its weights, and they are then checked."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import transformers.modeling_utils
from transformers import Trainer

from hf_safe_save.adapter.peft_root import unwrap
from hf_safe_save.checkpointing import divergence
from hf_safe_save.checkpointing.full_model import Outline, load_weights
from hf_safe_save.checkpointing.loop_files import stage_file
from hf_safe_save.checkpointing.stand_ins import standing_in
from hf_safe_save.checkpointing.store.part import Checkpoint, Part
from hf_safe_save.distributed import heartbeat
from hf_safe_save.distributed.coordinator import Coordinator, announce_solo_save, await_solo_save, coordinate
from hf_safe_save.errors import SafeSaveError, fail, failure
from hf_safe_save.findings import Code, errors_in, warning
from hf_safe_save.formats.seal import MODEL, Seal
from hf_safe_save.formats.weights import shards_of
from hf_safe_save.integrations.transformers.patching import has_own_save_pretrained, is_stock
from hf_safe_save.integrations.transformers.run import TrainerRun
from hf_safe_save.storage import layout


class FullModel(Part):
    """It comes before the Trainer's files, so that a model with NaN is not even written."""

    name = MODEL

    def __init__(self, run: TrainerRun) -> None:
        self._run, self._has_exploded = run, False
        self._check: Callable[[Path], None] | None = None

    def write(self, checkpoint: Checkpoint) -> None:
        if self._check is None:
            self._has_exploded = divergence.require_finite(self._run, checkpoint.coordinator)
            self._check = checkpoint.coordinator.agree(lambda: _checker(self._run))

    def prove(self, checkpoint: Checkpoint) -> None:
        assert self._check is not None
        self._check(checkpoint.folder)
        # A backend with files of its own resumes from those.
        if not layout.holds_backend_files(checkpoint.folder):
            files = layout.full_model_files(checkpoint.folder)[:1]
            self.files = sorted({path.name for file in files for path in (file, *shards_of(file))})

    def describe(self, seal: Seal) -> Seal:
        return replace(seal, has_exploded=self._has_exploded)

    def restore(self, folder: Path, coordinator: Coordinator) -> None:
        complete_loading(self._run, folder)


def complete_loading(run: TrainerRun, checkpoint: Path) -> None:
    """After the Trainer's own loading, which passes over the tensors that `save_pretrained` has renamed."""
    if not run.backend.loads_own_files:
        load_weights(run.model, checkpoint, only_renamed=True)


def save_full_model(run: TrainerRun, folder: Path, stock_save: Callable[[], object]) -> None:
    """The guard's `save_model`. Rank 0 waits for no other rank, so a script may still call it there alone."""
    if run.awaiting_model:
        with _staging(run):
            stock_save()
        return
    try:
        # The other ranks see that this one is at work.
        with coordinate("save_model", run.timeout, "", together=False), heartbeat.working():
            stock_save()
            Coordinator().agree(lambda: _checker(run)(folder))
    except Exception as error:
        if run.args.process_index == 0:
            announce_solo_save(error)
        raise
    if run.args.process_index == 0:
        announce_solo_save()
        return
    try:
        await_solo_save("save_model", run.timeout, "")
    except SafeSaveError as error:
        if error.findings[0].code is not Code.RANKS_MISSING:
            raise


@contextlib.contextmanager
def _staging(run: TrainerRun) -> Iterator[None]:
    checkpoint = run.checkpoint
    if checkpoint.staging is None or checkpoint.other_code.helps_write or not _is_stock(run):
        if checkpoint.staging:
            run.warn_of_foreground(
                "the Trainer or the model saves them in a way of its own", "The weights are"
            )
        yield
        return

    def stage(save: Callable[..., None], tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        # ZeRO-3 writes an empty file, and deletes it at once.
        staging = checkpoint.staging if tensors else None
        stage_file(run, checkpoint.folder, staging, save, tensors, os.fspath(filename), *args, **kwargs)

    with (
        standing_in(transformers.modeling_utils, "safe_save_file", stage),
        standing_in(safetensors.torch, "save_file", stage),
    ):
        yield


def _is_stock(run: TrainerRun) -> bool:
    return not (run.has_extras() or has_own_save_pretrained(unwrap(run.model))) and is_stock(
        Trainer.save_model
    )


def _checker(run: TrainerRun) -> Callable[[Path], None]:
    """Gives a function that raises unless a folder holds the model as it is now. Any thread may call that."""
    if not run.writes:
        return lambda _: None
    return functools.partial(
        _check, run, Outline(run.model), _is_stock(run), run.backend.saves_full_state_dict
    )


def _check(run: TrainerRun, outline: Outline, is_stock: bool, is_gathered: bool, folder: Path) -> None:
    findings = [
        replace(finding, file=str(folder)) for finding in outline.problems_in(folder, is_stock=is_stock)
    ]
    if errors := errors_in(findings):
        raise failure(*errors)
    if not layout.full_model_files(folder):
        if is_stock and is_gathered:
            raise fail(Code.WEIGHTS_MISSING, "The model's weights were not written.", file=folder)
        findings.append(warning(Code.NOT_LOADABLE, _why_not_loadable(run, folder, is_gathered)))
    for finding in findings:
        run.warn_once(replace(finding, file=None))


def _why_not_loadable(run: TrainerRun, folder: Path, is_gathered: bool) -> str:
    if is_gathered:
        return "The script saves the model in files of its own, which are not checked against the live model."
    if run.backend.file_format == "zero":
        return (
            "The weights are only in DeepSpeed's own files, which from_pretrained cannot load. Convert them "
            "with the zero_to_fp32.py beside them, or set stage3_gather_16bit_weights_on_model_save."
        )
    what = "The weights are only in FSDP's shards, which from_pretrained cannot load."
    if not layout.holds_backend_files(folder):
        what = "FSDP's sharded save_model() writes no weights. They are only in the checkpoints."
    return f"{what} Join them with `accelerate merge-weights`, or set state_dict_type to FULL_STATE_DICT."
