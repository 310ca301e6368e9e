"""A live model at one moment: its modules, its plan, and what this rank holds."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from hf_safe_save.adapter.base_model import vocabulary_of
from hf_safe_save.adapter.history import history_of
from hf_safe_save.adapter.peft_root import PeftRoot, modules_of
from hf_safe_save.adapter.plan import Contents, Plan, make_plan
from hf_safe_save.backends import Holdings
from hf_safe_save.distributed.shards import LocalShard
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code


class ModelView:
    """Local to one rank, and good until the model is next used."""

    def __init__(self, root: PeftRoot, contents: Contents) -> None:
        self.model: Any = root.model
        self.contents = contents
        self.history = history_of(root)
        self.modules = modules_of(root.model)
        around = [module for reference in self.history.ancestors if (module := reference()) is not None]
        self.holdings = Holdings(around + self.modules)
        self._held: dict[str, LocalShard] = {}
        outline = _outline(self.model, self.modules)
        known_outline, plan = self.history.plans.get(contents, (None, None))
        if known_outline != outline or not self._fits(plan):
            self._held.clear()
            plan = make_plan(self.modules, self.holdings, self.history, contents)
            self.history.plans[contents] = outline, plan
        self.plan: Plan = plan

    def held(self, name: str) -> LocalShard:
        if name not in self._held:
            self._held[name] = self.hold(name)
        return self._held[name]

    def hold(self, name: str) -> LocalShard:
        """Unlike `held`, it keeps nothing: a tensor that was offloaded to the disk is read for this."""
        slot = self.plan.slots[name]
        return self.holdings.hold(self.modules[slot.module], slot.attribute)

    def needs(self, adapters: Iterable[str]) -> list[str]:
        return sorted({name for adapter in adapters for name in self.plan.adapters[adapter].needs})

    def is_whole(self, name: str) -> bool:
        held = self.held(name)
        return len(held.peers) == 1 or held.gathered is not None

    def is_sharded(self, adapters: Iterable[str]) -> bool:
        """Whatever happens to be gathered at the moment."""
        return any(len(self.held(name).peers) > 1 for name in self.needs(adapters))

    def is_synchronized(self, name: str) -> bool:
        """Whether anything keeps the replicas of a tensor alike.

        Nothing does for a frozen one. Nor for a tensor-parallel one that was added to a model which
        transformers had already sharded over data-parallel ranks as well: it averages no DTensor's gradient.
        """
        held = self.held(name)
        by_transformers = getattr(self.model, "is_distributed_loading_by_transformers", False)
        return held.trainable and not (held.on_submesh and by_transformers) and not self.history.drift_cause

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

    def _fits(self, plan: Plan) -> bool:
        self.plan = plan
        return all(self.held(name)[:2] == plan.kinds[name] for name in self.needs(plan.adapters))


def _outline(model: Any, modules: list[nn.Module]) -> object:
    """Changes when an adapter is added, a layer resized or replaced, or a parameter unfrozen."""
    parameters = [
        (name, parameter.requires_grad, getattr(parameter, "ds_shape", None) or parameter.shape)
        for module in modules
        if module._parameters
        for name, parameter in module._parameters.items()
        if parameter is not None
    ]
    configs = [(name, repr(vars(config))) for name, config in model.peft_config.items()]
    return list(map(id, modules)), parameters, configs, vocabulary_of(getattr(model, "config", None))
