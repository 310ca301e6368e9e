"""What storing merged weights in a narrow type costs, as a share of what the adapter changed."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from hf_safe_save.findings import Code, Finding, note, warning

# The shares past which it is a warning: of all changed weights together, and of any one.
_LARGE, _LARGE_IN_ONE = 0.1, 0.5
# About this many evenly spaced values of a larger tensor are measured.
_MEASURED = 16384


class RoundingCost:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = str(dtype).removeprefix("torch.")
        # For each changed tensor, the sums of squares of the error and of the update.
        self._squares: dict[str, tuple[float, float]] = {}

    def add(self, name: str, before: torch.Tensor, exact: torch.Tensor, stored: torch.Tensor) -> None:
        """`before` is the base's tensor, `exact` the merged one, and `stored` that one rounded."""
        # An even step would keep to a few columns.
        step = exact.numel() // _MEASURED | 1
        before, exact, stored = (tensor.reshape(-1)[::step].float() for tensor in (before, exact, stored))
        error, update = (step * float((other - exact).square().sum()) for other in (stored, before))
        if update:
            self._squares[name] = error, update

    def findings(self) -> Iterator[Finding]:
        if not self._squares:
            return
        errors, updates = zip(*self._squares.values(), strict=True)
        overall = math.sqrt(sum(errors) / sum(updates))
        worst, name = max(
            (math.sqrt(error / update), name) for name, (error, update) in self._squares.items()
        )
        message = (
            f"Rounding to {self._dtype} adds an error of {overall:.1%} of the adapter's update, and "
            f"{worst:.1%} in the worst layer."
        )
        if overall > _LARGE or worst > _LARGE_IN_ONE:
            message += " To keep the update, merge with --dtype float32 and load the model in that type."
            yield warning(Code.ROUNDING, message, tensors=[name])
        else:
            yield note(Code.ROUNDING, message, tensors=[name] if worst else [])
