"""The two factors of a plain LoRA layer: taking them from PEFT's layers, or finding them in a matrix."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from hf_safe_save.base.keys import Conversion

# Of an update's size. In fp32, the order of operations changes it by about a millionth.
_TOLERANCE = 2e-5


class Factors(NamedTuple):
    """They add `scaling * b @ a` to a weight of the shape (outputs, inputs)."""

    a: torch.Tensor
    b: torch.Tensor
    scaling: float = 1.0

    @property
    def rank(self) -> int:
        return len(self.a)

    def product(self) -> torch.Tensor:
        return self.scaling * self.b @ self.a

    def padded(self, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A and B as they are written: of this rank, and with the scaling inside B."""
        a, b, missing = self.a, self.b if self.scaling == 1 else self.scaling * self.b, rank - self.rank
        return (
            (nn.functional.pad(a, (0, 0, 0, missing)), nn.functional.pad(b, (0, missing)))
            if missing
            else (a, b)
        )


def joined(parts: Iterable[Factors | None]) -> Factors | None:
    """Factors that add what all of `parts` do. None if there are none."""
    found = [part for part in parts if part is not None and part.rank]
    if len(found) < 2:
        return next(iter(found), None)
    return Factors(torch.cat([p.a for p in found]), torch.cat([p.scaling * p.b for p in found], 1))


def own_factors(layer: Any) -> Factors | None:
    """Those of all active adapters in a layer of LoRA or of a variant. None for another method's layer."""
    parts = []
    for name in (name for name in layer.active_adapters if name in getattr(layer, "lora_A", ())):
        a, b = layer.lora_A[name], layer.lora_B[name]
        if type(a) is type(b) is nn.Linear and a.in_features == layer.in_features:
            parts.append(
                Factors(a.weight.detach().float(), b.weight.detach().float(), float(layer.scaling[name]))
            )
    return joined(parts)


def agrees_with_peft(layer: Any, factors: Factors) -> bool:
    """Whether the factors, as they are written, add to an output what PEFT's layer does."""
    given = torch.randn(4, factors.a.shape[1])
    # With this in place of the base's layer, none of the base's weights has to be read.
    alone = copy.copy(layer)
    alone._modules = {**layer._modules, "base_layer": _Zeros(len(factors.b))}
    a, b = factors.padded(factors.rank)
    return is_close(given @ a.T @ b.T, alone(given))


def low_rank(matrix: torch.Tensor, limit: int, noise: float) -> Factors | None:
    """The factors of the lowest rank, up to `limit`, that give `matrix` to within `noise`."""
    size = float(matrix.norm())
    if size <= noise:
        return Factors(matrix[:0].clone(), matrix[:, :0].clone())
    allowed, most = noise + _TOLERANCE * size, min(limit, min(matrix.shape) - 1)
    # Most updates have a small rank, which is far quicker to find.
    for tried in sorted({min(64, most), most}):
        left, values, right = torch.svd_lowrank(matrix, q=min(tried + 8, *matrix.shape))
        # What is lost if the factors end before each singular value.
        lost = values.square().flip(0).cumsum(0).flip(0).sqrt()
        rank = int((lost > allowed / 2).sum())
        roots = values[:rank].sqrt()
        factors = Factors((right[:, :rank] * roots).T.contiguous(), left[:, :rank] * roots)
        if rank <= tried and (factors.product() - matrix).norm() <= allowed:
            return factors
    return None


def for_each_expert(layer: Any, conversion: Conversion, outline: Any) -> dict[str, Factors]:
    """The LoRA on one stack of experts, by the keys of the single experts' weights in the base's files.

    `conversion` is how transformers stacks those. Empty unless that gives PEFT's own update.
    """
    count, active = layer.num_experts, [name for name in layer.active_adapters if name in layer.lora_A]
    groups = [
        [k for k, p in conversion.keys.items() if p == pattern]
        for pattern in conversion.converter.source_patterns
    ]
    if len(active) != 1 or any(len(group) != count for group in groups):
        return {}
    a, b = (factor[active[0]].weight.detach().float() for factor in (layer.lora_A, layer.lora_B))
    a, b = a.reshape(count, -1, a.shape[1]), b.reshape(len(b), -1, count).permute(2, 0, 1)
    if not getattr(layer, "_did_swap_in_out_features", False):
        a, b = b.mT, a.mT
    # The gate's and the up projection's outputs follow each other in one stack.
    found = {
        key: Factors(a[expert], part[expert], float(layer.scaling[active[0]]))
        for group, part in zip(groups, b.chunk(len(groups), 1), strict=True)
        for expert, key in enumerate(group)
    }
    stacked = conversion.run(found, outline, Factors.product)[conversion.names[0]]
    return found if is_close(stacked, layer.get_delta_weight(active[0])) else {}


def is_close(ours: torch.Tensor, pefts: torch.Tensor) -> bool:
    # Factors that nearly cancel, as those of a converted PiSSA do, lose some digits.
    return ours.shape == pefts.shape and bool((ours - pefts).norm() <= 1e-3 * pefts.norm() + 1e-5)


class _Zeros(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, given: torch.Tensor) -> torch.Tensor:
        return given.new_zeros(len(given), self.width)
