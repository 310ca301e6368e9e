"""Splits a trained model into a plain LoRA and the base that this LoRA needs.

Each merged weight is the new base's plus the product of two factors. A layer gives its own factors, if it has
any. For a plain LoRA they leave nothing over. What is left of a low rank, as for PiSSA or VeRA, gives more
factors. Anything else, as for DoRA, goes into the base. So there is no code for any one method.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from hf_safe_save.checks.servers import VLLM_RANKS, takes_lora
from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code
from hf_safe_save.loading.adapters import Adapter
from hf_safe_save.merging.base import BaseWeights
from hf_safe_save.merging.layers import MergedWeights
from hf_safe_save.merging.plain_lora import is_plain_lora
from hf_safe_save.merging.rounding import Block
from hf_safe_save.serving.factors import (
    Factors,
    agrees_with_peft,
    for_each_expert,
    joined,
    low_rank,
    own_factors,
)

# Of a weight's size: what merging it in fp32 may get wrong.
_MERGE_NOISE = 3e-7


class SplitWeights(MergedWeights):
    """`factors` is the LoRA, by module. The tensors that it gives are those of the base for that LoRA."""

    def __init__(self, base: BaseWeights, adapters: Mapping[str, Adapter]) -> None:
        super().__init__(base, adapters)
        self.factors: dict[str, Factors] = {}
        # For those that are single experts, the module in which transformers stacks them.
        self.stacks: dict[str, str] = {}
        # Whether any of those modules is a Conv1D, whose weight is transposed.
        self.has_conv1d = False
        # Tensors that are as in the base's files, and those that are as before merging.
        self._as_stored: set[str] = set()
        self._as_unmerged: set[str] = set()
        # For the other weights that have factors, what to take out of the merged weight.
        self._less: dict[str, tuple[Factors, bool]] = {}

    def split(self) -> None:
        """Until this is called, the tensors are the merged ones."""
        for path, layer in self._layers.items():
            if not isinstance(layer, BaseTunerLayer) or not takes_lora(path):
                continue
            if hasattr(layer, "parameter_name") and not isinstance(layer.get_base_layer(), nn.Linear):
                self._split_experts(path, layer)
            elif isinstance(layer.get_base_layer(), (nn.Linear, Conv1D)):
                self._split_linear(path, layer)
        # PEFT saves embeddings that were never trained.
        self._as_stored |= {
            name for name in self.names if self.is_adapted(name) and self._equals_stored(name)
        }

    @property
    def moved(self) -> list[str]:
        """The tensors in which the base that the LoRA needs differs from the stored one."""
        return [name for name in self.names if self.is_adapted(name)]

    def is_adapted(self, name: str) -> bool:
        if name in self._as_unmerged and name not in self._as_stored:
            return self._carried_for(name) is not None
        return name not in self._as_stored and super().is_adapted(name)

    def get(self, name: str) -> torch.Tensor:
        if name in self._as_stored:
            return self.base.read_files(name)
        if name in self._as_unmerged:
            return self._unmerged(name)
        if name not in self._less:
            return super().get(name)
        factors, is_transposed = self._less[name]
        return super().get(name) - (factors.product().T if is_transposed else factors.product())

    def blocks(self, name: str) -> Iterable[Block]:
        return [Block(self._before(name), self.get(name).reshape(-1))]

    def _split_linear(self, path: str, layer: Any) -> None:
        factors, name = own_factors(layer), f"{path}.weight"
        is_transposed = isinstance(layer.get_base_layer(), Conv1D)
        self.has_conv1d |= is_transposed
        # A base is loaded whole if building the adapter rewrites it.
        if factors and is_plain_lora(layer) and not self.base.is_whole:
            if not agrees_with_peft(layer, factors):
                raise no_exact_form(f"{path} does not compute the product of its two factors.")
            self._as_unmerged.update(self._names[path])
        elif (rest := self._low_rank_rest(name, factors, is_transposed)) is not None:
            self._as_stored.add(name)
            factors = joined([factors, rest])
        elif factors:
            self._less[name] = factors, is_transposed
        else:
            raise no_exact_form(f"Its change to {path} is not of a low rank.")
        if factors:
            self.factors[path] = factors

    def _low_rank_rest(self, name: str, factors: Factors | None, is_transposed: bool) -> Factors | None:
        """What PEFT's merge adds to the stored weight beyond `factors`, if more factors can hold that."""
        if self.base.source_of(name) is None:
            return None
        stored = self.base.read_files(name).float()
        rest = self.get(name) - stored
        rest = rest.T if is_transposed else rest
        limit = factors.rank if factors else VLLM_RANKS[-1]
        return low_rank(
            rest - factors.product() if factors else rest, limit, _MERGE_NOISE * float(stored.norm())
        )

    def _split_experts(self, path: str, outermost: Any) -> None:
        """The servers want a LoRA on every weight of an expert, or on none."""
        layers = {f"{path}.{layer.parameter_name}": layer for layer in _nested(outermost)}
        stacks = {name for name in self._names[path] if self.base.tensors[name].ndim == 3}
        if layers.keys() != stacks or not stacks <= self.base.keys.conversions.keys() or self.base.is_whole:
            return
        found = [for_each_expert(layers[n], self.base.keys.conversions[n], self.base.outline) for n in layers]
        if all(found):
            self._as_unmerged.update(self._names[path])
            single = {key.removesuffix(".weight"): f for stack in found for key, f in stack.items()}
            self.factors.update(single)
            self.stacks.update(dict.fromkeys(single, path))

    def _equals_stored(self, name: str) -> bool:
        if self.base.source_of(name) is None:
            return False
        value, stored = self.get(name), self.base.read_files(name)
        # Training may have loaded the base in a narrower type.
        return value.shape == stored.shape and torch.equal(value, stored.to(value.dtype))


def no_exact_form(reason: str) -> SafeSaveError:
    message = f"No LoRA for this server computes the model. {reason} Serve what `hf-safe-save merge` gives."
    return fail(Code.NOT_EXPORTABLE, message)


def _nested(layer: Any) -> Iterator[Any]:
    """PEFT wraps a module once for each parameter that it adapts."""
    while hasattr(layer, "parameter_name"):
        yield layer
        layer = layer.base_layer
