"""The optimizers whose state can be cut anywhere: one value for each element, and counters."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch

from hf_safe_save.backends import Setup, find_backend
from hf_safe_save.backends.base import OptimizerShard
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.optimizer.shards import Parameters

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


class LiveOptimizer(NamedTuple):
    """What one rank has of the Trainer's optimizer. Made anew for each use: backends swap their tensors."""

    # The torch optimizer inside accelerate's and DeepSpeed's wrappers.
    inner: Any
    # DeepSpeed's wrapper, if there is one.
    wrapper: Any | None
    family: str
    parameters: Parameters
    stepped: list[OptimizerShard]

    def groups(self) -> dict[str, int]:
        """The group of each parameter."""
        return {part.name: stepped.group for stepped in self.stepped for part in stepped.parts}


def live_optimizer(trainer: Any) -> LiveOptimizer:
    """Raises, with its name, for an optimizer that cannot be carried."""
    inner = trainer.optimizer
    while type(inner).__module__.startswith("accelerate.") and hasattr(inner, "optimizer"):
        inner = inner.optimizer
    backend = find_backend(
        trainer.model, Setup(deepspeed_config={} if trainer.is_deepspeed_enabled else None)
    )
    outer, inner = inner, backend.inner_optimizer(inner)
    wrapper = None if outer is inner else outer
    family = _family(inner, trainer.args)
    parameters = Parameters(trainer.model)
    stepped = backend.optimizer_shards(outer, parameters)
    return LiveOptimizer(inner, wrapper, family, parameters, stepped)


def counter(stepped: OptimizerShard, value: float) -> object:
    """`value` in the form in which this optimizer keeps a counter."""
    if not _implementation(stepped.optimizer).startswith("torch."):
        return int(value)
    group = stepped.optimizer.param_groups[stepped.group]
    on_device = group.get("fused") or group.get("capturable")
    return torch.tensor(value, dtype=torch.float32, device=stepped.tensor.device if on_device else "cpu")


def _implementation(optimizer: object) -> str:
    step: Any = inspect.unwrap(getattr(type(optimizer), "step", object))
    return f"{step.__module__}.{step.__qualname__.removesuffix('.step')}"


def _family(optimizer: Any, args: Any) -> str:
    family = _FAMILIES.get(_implementation(optimizer))
    if family is None:
        kind, option = type(optimizer), getattr(args.optim, "value", args.optim)
        asked = "" if option.startswith("adamw_torch") and "bit" not in option else f" (optim={option!r})"
        message = (
            f"portable=True cannot carry the state of {kind.__module__}.{kind.__name__}{asked}. Quantized, "
            "paged and factored state depends on how the parameters are sharded, and that of an unknown "
            "optimizer may. Use AdamW or SGD, or drop the option."
        )
        raise fail(Code.UNSUPPORTED_SETUP, message)
    # These keep one more tensor, and do not make it for state that they find.
    extras = [option for option in ("amsgrad", "centered") if optimizer.param_groups[0].get(option)]
    return "+".join([family, *extras])
