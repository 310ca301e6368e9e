"""One training run as the steps of a save see it, whether or not there is a Trainer."""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers.trainer_utils import has_length

from hf_safe_save.adapter.peft_root import PeftRoot, find_roots
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.backends import Setup, find_backend
from hf_safe_save.checkpointing.options import Options
from hf_safe_save.checkpointing.output_dir import OutputDir
from hf_safe_save.checkpointing.progress import Progress
from hf_safe_save.distributed import heartbeat
from hf_safe_save.distributed.coordinator import Coordinator, coordinate
from hf_safe_save.findings import Code, Finding, warning
from hf_safe_save.integrations.transformers import frameworks
from hf_safe_save.log import SeenWarnings, logger
from hf_safe_save.storage import atomic, names


class Target(NamedTuple):
    root: PeftRoot
    # Relative to the folder that is saved to. Not "." only when several models have adapters that train.
    folder: str


@dataclass
class Memory:
    """What lasts from one event of a run to the next."""

    run_id: str = ""
    backend: str = ""
    # That of the checkpoint which the run resumed from. It may lie in another folder than the new ones.
    resumed_sequence: int = 0
    sealed_step: int | None = None
    progress: Progress = field(default_factory=Progress)
    # The checkpoint that is being saved, between the Trainer's save and the end of `on_save`.
    checkpoint: Any = None
    # True while the Trainer's `_save_checkpoint`, or what replaces it, is running.
    in_save_checkpoint: bool = False
    # The step at which SIGTERM last came.
    sigterm_step: int | None = None
    # The step whose checkpoint was set aside. Callbacks do not hear of it.
    abandoned_step: int | None = None
    # The Trainer's record of the best checkpoint, as of the last one that was sealed.
    best: dict[str, Any] = field(default_factory=dict)
    # True once a subclass has loaded the best model in its own way.
    has_own_best: bool = False
    # True where a framework saves what trains outside the PEFT model, or leaves it out on purpose.
    outside_is_handled: bool = False
    # On writers, once training has begun.
    output_dir: OutputDir | None = None
    warned: SeenWarnings = field(default_factory=SeenWarnings)
    # What is to be undone when training ends.
    until_end: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def note_sigterm(self, step: int) -> None:
        self.sigterm_step = step

    def end(self) -> None:
        """Gives back what the run holds while it trains. May be called again and again."""
        self.until_end.close()
        if self.output_dir is not None:
            self.output_dir.leave()


@dataclass
class RunContext:
    options: Options
    memory: Memory
    args: Any
    state: Any
    model: Any
    processing_class: Any
    trainer: Any | None

    @functools.cached_property
    def targets(self) -> list[Target]:
        roots = find_roots(self.model) if isinstance(self.model, torch.nn.Module) else []
        roots = frameworks.saved_roots(self.trainer, roots)
        if len(roots) > 1:
            roots = [root for root in roots if any(p.requires_grad for p in root.model.parameters())] or roots
        return [Target(root, root.path if len(roots) > 1 else ".") for root in roots]

    @property
    def writes(self) -> bool:
        return bool(self.args.should_save)

    @property
    def leads_node(self) -> bool:
        return self.writes or self.args.local_process_index == 0

    @property
    def timeout(self) -> float:
        """Unless told otherwise, a late rank gets as long as the run's own collectives would give it."""
        return self.options.timeout or max(self.options.call_timeout, getattr(self.args, "ddp_timeout", 0))

    def coordinate(self, purpose: str) -> contextlib.AbstractContextManager[Coordinator]:
        advice = (
            "All ranks must come to a save: see their logs, and set control.should_save alike on all. "
            "If they were only slow, pass a larger timeout."
        )
        return coordinate(purpose, self.timeout, advice, together=self.args.world_size > 1)

    def view(self, target: Target) -> ModelView:
        return ModelView(target.root, self.options.contents)

    def directory(self) -> Path:
        """Where the checkpoints go: output_dir, or a trial's folder in a hyperparameter search."""
        if hasattr(self.trainer, "hp_search_backend") and hasattr(self.trainer, "_get_output_dir"):
            assert self.trainer is not None
            return Path(self.trainer._get_output_dir(trial=getattr(self.trainer, "_trial", None)))
        return Path(self.args.output_dir)

    def output_dir(self) -> OutputDir:
        """On a writer."""
        known = self.memory.output_dir
        if known is None or known.path != self.directory():
            known = self.memory.output_dir = OutputDir(self.directory(), self.memory.run_id)
        return known

    def checkpoint_folder(self) -> Path:
        return self.directory() / f"checkpoint-{self.state.global_step}"

    def final_folder(self) -> Path:
        return self.directory() / (self.options.subdir or names.FINAL_ADAPTER)

    def aside(self) -> Path:
        return self.directory() / names.FAILED

    def warn_once(self, finding: Finding) -> None:
        if self.memory.warned.is_new(finding) and heartbeat.global_rank() == 0:
            logger.warning("%s", finding)

    def deepspeed_config(self) -> dict[str, Any] | None:
        accelerator = getattr(self.trainer, "accelerator", None)
        plugin = getattr(getattr(accelerator, "state", None), "deepspeed_plugin", None)
        plugin = plugin or getattr(self.args, "deepspeed_plugin", None)
        return None if plugin is None else dict(plugin.deepspeed_config)

    def zero_config(self) -> dict[str, Any]:
        return dict((self.deepspeed_config() or {}).get("zero_optimization", {}))

    def ordered_by(self) -> tuple[str, ...]:
        """The settings in use that reorder the backend's own files, which it would load in any order."""
        setting, zero = "round_robin_gradients", self.zero_config()
        reorders = zero.get(setting) and zero.get("stage") in (1, 2) and self.args.world_size > 1
        return (setting,) if reorders else ()

    def backend(self) -> str:
        """Its name in the seal. FSDP is told by the model, so this is right once training has begun."""
        if not self.memory.backend:
            self.memory.backend = self._find_backend()
        return self.memory.backend

    def _find_backend(self) -> str:
        return find_backend(self.model, Setup(self.args.world_size, self.deepspeed_config())).name

    def save_companions(self, folder: Path) -> None:
        """What the Trainer puts beside a model."""
        collator = getattr(self.trainer, "data_collator", None)
        processor: Any = self.processing_class
        if processor is None:
            processor = getattr(collator, "tokenizer", None)
        # A script that never has the Trainer save may have given it things that cannot be saved.
        if hasattr(processor, "save_pretrained"):
            processor.save_pretrained(str(folder))
        self.save_arguments(folder)

    def save_arguments(self, folder: Path) -> None:
        pickled = io.BytesIO()
        try:
            torch.save(self.args, pickled)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            reason = " ".join(str(error).split())
            message = f"{names.TRAINING_ARGUMENTS} is left out, as the arguments cannot be pickled: {reason}"
            self.warn_once(warning(Code.STEP_FAILED, message, file=folder))
        else:
            atomic.write_bytes(folder / names.TRAINING_ARGUMENTS, pickled.getvalue())


def batches_per_epoch(trainer: Any) -> int | None:
    """On each rank, once training has begun. None for data of unknown length."""
    loader = getattr(getattr(trainer, "callback_handler", None), "train_dataloader", None)
    return len(loader) if loader is not None and has_length(loader) else None
