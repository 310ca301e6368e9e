"""A live model at one moment: its modules, its plan, and what this rank holds."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from hf_safe_save.adapter.history import history_of
from hf_safe_save.adapter.peft_root import PeftRoot, modules_of
from hf_safe_save.adapter.plan import Contents, Plan, make_plan
from hf_safe_save.backends import Holdings, dtensor
from hf_safe_save.base.building import vocabulary_of
from hf_safe_save.checks.keys import WRAPPERS
from hf_safe_save.distributed.shards import LocalShard
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code

_WRAPPERS = re.compile(rf"(?<![^.])({'|'.join(WRAPPERS)})\.")


class ModelView:
    """All that a save reads of the live model. Local to one rank, and good until the model is next used."""

    def __init__(self, root: PeftRoot, contents: Contents) -> None:
        self.created = time.perf_counter()
        self.root, self.model, self.contents = root, root.model, contents
        self.history = history_of(root)
        self.modules = modules_of(root.model)
        around = [module for reference in self.history.ancestors if (module := reference()) is not None]
        self.holdings = Holdings(around + self.modules)
        self._shards: dict[str, LocalShard] = {}
        self.update_plan()

    def update_plan(self) -> None:
        """Takes the plan that was kept, unless the model has changed or its history has dropped the plans."""
        outline, contents = _outline(self.model, self.modules), self.contents
        known_outline, plan = self.history.plans.get(contents, (None, None))
        if known_outline != outline or not self._fits(plan):
            self._shards.clear()
            plan = make_plan(self.modules, self.holdings, self.history, contents)
            self.history.plans[contents] = outline, plan
        self.plan: Plan = plan

    def shard(self, name: str) -> LocalShard:
        """This rank's part of the tensor with this live name."""
        if name not in self._shards:
            self._shards[name] = self.read_shard(name)
        return self._shards[name]

    def read_shard(self, name: str) -> LocalShard:
        """Unlike `shard`, it keeps nothing: a tensor that was offloaded to the disk is read for this."""
        slot = self.plan.slots[name]
        return self.holdings.hold(self.modules[slot.module], slot.attribute)

    def needs(self, adapters: Iterable[str]) -> list[str]:
        """The live tensors from which these adapters' files are made."""
        return sorted({name for adapter in adapters for name in self.plan.adapters[adapter].needs})

    def out_of_reach(self, adapters: Iterable[str]) -> set[str]:
        """The adapters' tensors that this rank cannot read alone at the moment."""
        shards = {name: self.shard(name) for name in self.needs(adapters)}
        return {name for name, shard in shards.items() if len(shard.peers) > 1 and shard.gathered is None}

    def is_sharded(self, adapters: Iterable[str]) -> bool:
        """Whether any of their tensors is sharded, whatever happens to be gathered at the moment."""
        return any(len(self.shard(name).peers) > 1 for name in self.needs(adapters))

    def is_synchronized(self, name: str) -> bool:
        """Whether anything keeps the replicas of a tensor alike.

        Nothing does for a frozen one. Nor for a tensor-parallel one that was added to a model which
        transformers had already sharded over data-parallel ranks as well: it averages no DTensor's gradient.
        """
        shard = self.shard(name)
        by_transformers = getattr(self.model, "is_distributed_loading_by_transformers", False)
        return shard.trainable and not (shard.on_submesh and by_transformers) and not self.history.drift_cause

    def may_be_infinite(self, name: str) -> bool:
        """Masks and observers' bounds are buffers. VB-LoRA fills a loaded top-k with -inf."""
        return not self.plan.slots[name].is_parameter or ".vblora_logits" in name

    def active_adapters(self) -> list[str]:
        active = self.model.active_adapters
        return [name for name in (active() if callable(active) else active) if name in self.plan.adapters]

    def merged_adapters(self) -> list[str]:
        layers = (self.modules[index] for index in self.plan.tuner_layers)
        return sorted({name for layer in layers for name in vars(layer).get("merged_adapters", ())})

    def folders(self, selected: Iterable[str] | None = None) -> dict[str, str]:
        """For each adapter, its folder relative to the one that is saved to."""
        names = list(self.plan.adapters if selected is None else selected)
        if not names or not self.plan.adapters.keys() >= set(names):
            message = (
                f"selected_adapters is {names}, and the model's adapters are {list(self.plan.adapters)}."
            )
            raise fail(Code.BAD_ARGUMENT, message)
        # transformers puts the active adapter at the top, and PEFT the one called "default".
        on_top = "default" if not callable(self.model.active_adapters) else self.active_adapters()[0]
        return {name: "." if name == on_top else name for name in names}

    def overrides_in(
        self, state_dict: Mapping[str, object] | None, adapters: list[str]
    ) -> dict[str, torch.Tensor]:
        """The tensors of a state dict that the user passed to a save, which stand in for the live ones.

        By live name. What was never gathered is left out, and so is taken from the live model.
        """
        if not state_dict:
            return {}
        plan = self.plan
        wanted = {*self.needs(adapters), *plan.watched_buffers}
        source_of = {name: slot.source for name, slot in plan.slots.items()}
        if len(adapters) == 1:
            # The output of get_peft_model_state_dict, which stock PEFT would filter down to nothing.
            source_of = {**plan.adapters[adapters[0]].sources, **source_of}
        overrides, mentioned, misshapen = {}, set(), []
        for key, tensor in state_dict.items():
            key = _WRAPPERS.sub("", key)
            name = _lookup(source_of, key)
            if name is None or name not in wanted or not isinstance(tensor, torch.Tensor):
                continue
            mentioned.add(name)
            shape = plan.kinds[name][0]
            if dtensor.manages(tensor) or tensor.is_meta or hasattr(tensor, "local_shards"):
                continue
            if tensor.shape == shape:
                overrides[name] = tensor
            elif tensor.numel() and not (
                tensor.numel() < math.prod(shape) and len(self.shard(name).peers) > 1
            ):
                misshapen.append(key)
        if misshapen:
            message = "The state_dict's shapes are not the live ones. Pass none, to save the live model."
            raise fail(Code.SHAPE_MISMATCH, message, tensors=misshapen)
        # Filling these in would mix two sets of weights. Frozen ones are the same in both.
        missing = [
            name
            for name in sorted(wanted - mentioned)
            if name in plan.adapter_of and self.shard(name).trainable
        ]
        if missing:
            message = (
                "The state_dict lacks trained tensors of the adapter. Pass none, to save the live model."
            )
            raise fail(Code.TENSORS_MISSING, message, tensors=missing)
        return overrides

    def _fits(self, plan: Plan) -> bool:
        self.plan = plan
        return all(self.shard(name)[:2] == plan.kinds[name] for name in self.needs(plan.adapters))


def _outline(model: Any, modules: list[nn.Module]) -> object:
    """Changes with a new adapter or hook, a layer resized or replaced, or a parameter unfrozen or cast."""
    parameters = [
        (
            name,
            parameter.requires_grad,
            getattr(parameter, "ds_shape", None) or parameter.shape,
            parameter.dtype,
        )
        for module in modules
        if module._parameters
        for name, parameter in module._parameters.items()
        if parameter is not None
    ]
    configs = [(name, repr(vars(config))) for name, config in model.peft_config.items()]
    hooks = [index for index, module in enumerate(modules) if module._state_dict_hooks]
    return list(map(id, modules)), parameters, configs, hooks, vocabulary_of(getattr(model, "config", None))


def _lookup(source_of: Mapping[str, str], key: str) -> str | None:
    """The state dict may be that of a wrapper around the model, such as DDP."""
    unwrapped = key[key.index("base_model.") :] if "base_model." in key else key.removeprefix("module.")
    return source_of.get(key) or source_of.get(unwrapped)
