"""What one rank has of a model's optimizer, by parameter name. Needs no collective.

Only optimizers whose state can be cut anywhere are accepted: one value for each element, and counters.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from hf_safe_save.adapter.parameters import Parameters
from hf_safe_save.backends import Backend
from hf_safe_save.backends.base import OptimizerShard
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code

# The entries of a parameter's state that are one number.
COUNTERS = ("step", "mu_product")

# By the module that defines `step`. A subclass with a step of its own may keep state of any kind.
_FAMILIES = {
    "torch.optim.adam.Adam": "adam",
    "torch.optim.adamw.AdamW": "adam",
    "transformers.optimization.AdamW": "adam",
    "deepspeed.ops.adam.cpu_adam.DeepSpeedCPUAdam": "adam",
    "deepspeed.ops.adam.fused_adam.FusedAdam": "adam",
    "torch.optim.sgd.SGD": "sgd",
    "torch.optim.adadelta.Adadelta": "adadelta",
    "torch.optim.adagrad.Adagrad": "adagrad",
    "torch.optim.adamax.Adamax": "adamax",
    "torch.optim.nadam.NAdam": "nadam",
    "torch.optim.radam.RAdam": "radam",
    "torch.optim.rmsprop.RMSprop": "rmsprop",
}


@dataclass(frozen=True)
class Optimization:
    """How a training loop steps its model: all that this package is told about the loop."""

    model: nn.Module
    backend: Backend
    # These two may be inside accelerate's wrappers.
    optimizer: Any
    scheduler: Any | None
    # torch's GradScaler, under fp16.
    grad_scaler: Any | None
    # DeepSpeed's engine, which counts the steps itself.
    engine: Any | None
    # The Trainer's `optim`, for messages.
    optimizer_option: str
    # The samples in one rank's batch, and in one step of all ranks.
    batch_size: int
    global_batch: int
    # None for data of unknown length.
    steps_per_epoch: int | None
    # True if samples are batched by length, in an order that depends on the number of ranks.
    groups_by_length: bool


class LiveOptimizer(NamedTuple):
    """An `Optimization` with its wrappers taken off. Make one for each use: backends swap their tensors."""

    loop: Optimization
    # The torch optimizer inside all wrappers.
    inner: Any
    # The backend's wrapper, if there is one.
    wrapper: Any | None
    # None also for a placeholder that has no state.
    scheduler: Any
    # What the state is, whichever implementation keeps it.
    family: str
    parameters: Parameters
    shards: list[OptimizerShard]

    def groups(self) -> dict[str, int]:
        """The group of each parameter."""
        return {part.name: shard.group for shard in self.shards for part in shard.parts}


def live_optimizer(loop: Optimization) -> LiveOptimizer:
    """Raises, with its name, for an optimizer that cannot be carried."""
    outer = _inside_accelerate(loop.optimizer, "optimizer")
    inner = loop.backend.inner_optimizer(outer)
    scheduler = _inside_accelerate(loop.scheduler, "scheduler")
    family, parameters = _family(inner, loop.optimizer_option), Parameters(loop.model)
    return LiveOptimizer(
        loop,
        inner,
        None if outer is inner else outer,
        scheduler if hasattr(scheduler, "state_dict") else None,
        family,
        parameters,
        loop.backend.optimizer_shards(outer, parameters),
    )


def counter(shard: OptimizerShard, value: float) -> object:
    """`value` in the form in which this optimizer keeps a counter."""
    if not _implementation(shard.optimizer).startswith("torch."):
        return int(value)
    group = shard.optimizer.param_groups[shard.group]
    on_device = group.get("fused") or group.get("capturable")
    return torch.tensor(value, dtype=torch.float32, device=shard.tensor.device if on_device else "cpu")


def _inside_accelerate(wrapped: Any, attribute: str) -> Any:
    while type(wrapped).__module__.startswith("accelerate.") and hasattr(wrapped, attribute):
        wrapped = getattr(wrapped, attribute)
    return wrapped


def _implementation(optimizer: object) -> str:
    step: Any = inspect.unwrap(getattr(type(optimizer), "step", object))
    return f"{step.__module__}.{step.__qualname__.removesuffix('.step')}"


def _family(optimizer: Any, option: str) -> str:
    family = _FAMILIES.get(_implementation(optimizer))
    if family is None:
        kind = type(optimizer)
        asked = "" if option.startswith("adamw_torch") and "bit" not in option else f" (optim={option!r})"
        message = (
            f"portable=True cannot carry the state of {kind.__module__}.{kind.__name__}{asked}. Quantized, "
            "paged and factored state depends on how the parameters are sharded, and that of an unknown "
            "optimizer may. Use AdamW or SGD, or drop the option."
        )
        raise fail(Code.UNSUPPORTED_SETUP, message)
    # These keep one more tensor, and do not make it for state that they find.
    extras = [extra for extra in ("amsgrad", "centered") if optimizer.param_groups[0].get(extra)]
    return "+".join([family, *extras])
