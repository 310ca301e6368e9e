"""Translates a plain training loop into what checkpointing needs to know."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hf_safe_save.adapter.peft_root import modules_of
from hf_safe_save.backends import Backend, Setup, find_backend
from hf_safe_save.checkpointing.context import RunContext, Target
from hf_safe_save.checkpointing.loop.weights import own_tensors, write_weights
from hf_safe_save.checkpointing.store.settings import Settings
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.optimizer.live import Optimization
from hf_safe_save.storage import names


@dataclass
class LoopState:
    """As far as the loop has told it."""

    global_step: int = 0
    max_steps: int = 0
    train_batch_size: int | None = None
    best_model_checkpoint: str | None = None
    # When the loop has ended: whether its weights are not those of its last checkpoint, and of which step.
    is_unsaved: bool = False
    saved_step: int = 0
    # Whether an earlier job of this run has left a final folder, which must not stay behind.
    has_old_final: bool = False


def engine_of(model: Any) -> Any | None:
    """DeepSpeed's, if the model is inside one."""
    return next(
        (m for m in modules_of(model)[:3] if any(k.__name__ == "DeepSpeedEngine" for k in type(m).__mro__)),
        None,
    )


@dataclass(frozen=True)
class LoopRun(RunContext):
    state: LoopState
    output_dir: Path
    # The one whose state goes into portable files, if there are any.
    optimizer: Any

    @property
    def directory(self) -> Path:
        return self.output_dir

    @functools.cached_property
    def backend(self) -> Backend:
        engine = engine_of(self.model)
        return find_backend(self.model, Setup(self.world_size, engine and engine.config))

    @property
    def drift_cause(self) -> None:
        return None

    @functools.cached_property
    def experiment(self) -> Mapping[str, str]:
        return self.describe_model()

    @property
    def shared_folder(self) -> None:
        return None

    @property
    def final_name(self) -> str:
        return super().final_name if self.targets else self.options.subdir or names.FINAL_MODEL

    @property
    def is_sharded(self) -> bool:
        return self.backend.name not in ("single", "ddp")

    @property
    def is_past_step(self) -> bool:
        return self.state.is_unsaved and self.state.global_step == self.state.saved_step

    @property
    def saves_final_model(self) -> bool:
        return not self.targets and (self.state.is_unsaved or self.state.has_old_final)

    @property
    def settings(self) -> Settings:
        # A handler that the loop never asks about would only keep the process from ending.
        return replace(super().settings, saves_on_sigterm=False, has_collectives=self.world_size > 1)

    def optimization(self) -> Optimization:
        engine = engine_of(self.model)
        optimizer = engine.optimizer if engine else self.optimizer
        # The scheduler and the loss scaler are in the loop's own state.
        return Optimization(
            self.model, self.backend, optimizer, None, None, engine, "", 1, self.world_size, None, False
        )

    def save_companions(self, folder: Path) -> None:
        """The loop has told of no tokenizer and no arguments."""

    def save_model_card(self, folder: Path) -> None:
        """PEFT's own is written with the adapter."""

    def saves_own_way(self, target: Target) -> bool:
        return False

    def has_extras(self) -> bool:
        return bool(own_tensors(self))

    def save_extras(self, coordinator: Coordinator, folder: Path) -> bool:
        write_weights(self, coordinator, folder, None)
        return True
