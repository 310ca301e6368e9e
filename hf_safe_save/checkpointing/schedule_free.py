"""Schedule-free optimizers train at one point and are evaluated at another, the average of their steps.

Their `eval()` moves the model's weights to that average, which is what a save must hold, and `train()` moves
them back but for rounding. So the training weights wait in the optimizer's state meanwhile. They go into its
checkpoint with it, and both the run and a resumed one go on from them bit for bit.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

# The entry of each parameter's state.
_TRAINING_WEIGHTS = "weights_in_training"


def to_evaluation(optimizer: Any) -> bool:
    """Gives the model the weights that `evaluate()` scores. False if it has them already.

    Local to this rank.
    """
    optimizer = _schedule_free(optimizer)
    if optimizer is None or not optimizer.param_groups[0].get(
        "train_mode", getattr(optimizer, "train_mode", False)
    ):
        return False
    _keep_training_weights(optimizer)
    optimizer.eval()
    return True


def to_training(optimizer: Any) -> None:
    """Undoes `to_evaluation`, also that of the run which wrote the optimizer's checkpoint."""
    if kept := forget(optimizer):
        _schedule_free(optimizer).train()
        with torch.no_grad():
            for parameter, weights in kept:
                parameter.copy_(weights)


@contextlib.contextmanager
def loading(optimizer: Any) -> Iterator[None]:
    """Around the loading of the optimizer's checkpoint.

    FSDP takes an empty step to make the state that it loads into, and fills only the entries that are there.
    """
    with contextlib.ExitStack() as stack:
        if (optimizer := _schedule_free(optimizer)) is not None and not optimizer.state:
            # A new optimizer refuses to step. This leaves empty entries, for which no step would be taken.
            optimizer.train()
            optimizer.state.clear()
            stack.enter_context(optimizer.register_step_post_hook(_keep_training_weights))
        yield


def forget(optimizer: Any) -> list[tuple[Any, torch.Tensor]]:
    """Takes the training weights out of the optimizer's state. The model keeps the weights that it has."""
    optimizer = _schedule_free(optimizer)
    states = optimizer.state.items() if optimizer is not None else ()
    return [
        (parameter, state.pop(_TRAINING_WEIGHTS)) for parameter, state in states if _TRAINING_WEIGHTS in state
    ]


@contextlib.contextmanager
def as_evaluated(optimizer: Any) -> Iterator[None]:
    """For a save that may come at any point of a step."""
    has_moved = to_evaluation(optimizer)
    try:
        yield
    finally:
        if has_moved:
            to_training(optimizer)


def _keep_training_weights(optimizer: Any, *_: object) -> None:
    for parameter, state in optimizer.state.items():
        if state and isinstance(parameter, torch.Tensor):
            state[_TRAINING_WEIGHTS] = parameter.detach().clone()


def _schedule_free(optimizer: Any) -> Any:
    """None for any other.

    DeepSpeed's wrappers step copies, so there `evaluate()` moves no weight of the model.
    """
    while type(optimizer).__module__.startswith("accelerate."):
        optimizer = getattr(optimizer, "optimizer", None)
    has_modes = callable(getattr(optimizer, "eval", None)) and callable(getattr(optimizer, "train", None))
    return optimizer if has_modes and getattr(optimizer, "param_groups", None) else None
