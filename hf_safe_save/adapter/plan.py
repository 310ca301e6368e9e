"""What each adapter's file must hold, and where each tensor comes from.

Making a plan walks the model by name and runs PEFT's filters, which is most of what a stock save
spends its time on. So a plan is kept, and made again when the model changes.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from torch import nn

from hf_safe_save.adapter import shadow_model
from hf_safe_save.adapter.base_model import (
    BaseTensor,
    base_paths,
    find_base_tensors,
)
from hf_safe_save.adapter.history import History
from hf_safe_save.adapter.peft_root import Ownership, Slot, find_owners, slots_of
from hf_safe_save.adapter.state_hooks import has_state_hooks, with_hooks
from hf_safe_save.backends import Holdings
from hf_safe_save.base.building import embedding_layers, name_in_model, vocabulary_of
from hf_safe_save.distributed.host_memory import describe
from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.tensors import TensorInfo
from hf_safe_save.storage.atomic import digest_of

# An integer buffer this large is a packed weight or a mask, and its module's buffers do not train.
_PACKED_ELEMENTS = 65536


@dataclass(frozen=True)
class Contents:
    """The user's choices of what goes into an adapter's file."""

    save_embedding_layers: bool | Literal["auto"] = "auto"
    save_trained_base_weights: bool = True

    def __post_init__(self) -> None:
        if self.save_embedding_layers not in (True, False, "auto"):
            message = (
                f'save_embedding_layers must be True, False or "auto", not {self.save_embedding_layers!r}.'
            )
            raise fail(Code.BAD_ARGUMENT, message)
        require_flag("save_trained_base_weights", self.save_trained_base_weights)


def require_flag(name: str, value: object) -> None:
    if value not in (True, False):
        raise fail(Code.BAD_ARGUMENT, f"{name} must be True or False, not {value!r}.")


@dataclass(frozen=True)
class AdapterPlan:
    name: str
    # The file's tensors, by key.
    expected: dict[str, TensorInfo]
    # For each key that is a live tensor as it is, that tensor's name. PEFT computes the others.
    sources: dict[str, str]
    # The live tensors that must be gathered.
    needs: tuple[str, ...]
    # The keys that hold tensors of the base model which are trained, or which loading does not give.
    base_keys: tuple[str, ...]
    embeddings: bool | str
    config: dict[str, Any]
    # By name, what a subclass of PEFT's config writes beside it.
    config_files: dict[str, bytes]
    # Whether the file has its names and tensors from the model's `state_dict` hooks.
    is_hooked: bool

    @property
    def is_computed(self) -> bool:
        return len(self.sources) < len(self.expected)


@dataclass(frozen=True)
class Plan:
    """Tensors go by live name, which is the one in an unwrapped model's state dict. It holds none."""

    adapters: dict[str, AdapterPlan]
    slots: dict[str, Slot]
    # The shape and type of each tensor that is a slot's source.
    kinds: dict[str, tuple[tuple[int, ...], torch.dtype]]
    adapter_of: dict[str, str]
    # Buffers of the base model that training may change.
    watched_buffers: tuple[str, ...]
    # By their place among the modules, with their path in the base model.
    tuner_layers: dict[int, str]
    base: dict[str, BaseTensor]
    # The type of most of its weights, the weights that a layer adapts, and tensors that only hooks make.
    base_dtype: torch.dtype | None
    adapted_weights: tuple[str, ...]
    made_by_hooks: frozenset[str]
    # The 16-bit type of the buffers that no file holds, if a cast of the whole model has rounded them.
    tables_dtype: torch.dtype | None
    embedding_rows: int | None
    # The embeddings that are saved only because the base model's vocabulary is unknown.
    saved_in_doubt: tuple[str, ...]
    # The same on all ranks that hold the same model.
    digest: str

    def size_of(self, name: str) -> int:
        shape, dtype = self.kinds[name]
        return math.prod(shape) * dtype.itemsize

    def additions(self) -> set[str]:
        """The tensors that we save and stock PEFT would not."""
        trained = {adapter.sources[key] for adapter in self.adapters.values() for key in adapter.base_keys}
        return trained | set(self.saved_in_doubt)

    def placeholders(self, value: float) -> dict[str, torch.Tensor]:
        return {name: shadow_model.placeholder(*kind, value) for name, kind in self.kinds.items()}


def make_plan(modules: list[nn.Module], holdings: Holdings, history: History, contents: Contents) -> Plan:
    return _Planner(modules, holdings, history, contents).plan()


class _Planner:
    def __init__(self, modules: list[nn.Module], holdings: Holdings, history: History, contents: Contents):
        _refuse_undeclared_sharding(modules)
        self.modules, self.history, self.contents = modules, history, contents
        self.slots = {slot.name: slot for slot in slots_of(modules, holdings)}
        self.kinds, self.trainable = {}, set()
        for name, slot in self.slots.items():
            if name == slot.source:
                shard = holdings.hold(modules[slot.module], slot.attribute)
                self.kinds[name] = shard.shape, shard.dtype
                if shard.trainable and slot.is_parameter:
                    self.trainable.add(name)
        values = {name: shadow_model.placeholder(*kind) for name, kind in self.kinds.items()}
        self.shadow = shadow_model.build(modules, list(self.slots.values()), values)
        self.source_of = {id(tensor): self.slots[name].source for name, tensor in self.shadow.state.items()}
        self.model = self.shadow.model
        self.owners: Ownership = find_owners(
            self.model, list(self.slots.values()), list(self.model.peft_config)
        )
        self.owned = {self.slots[name].source for name in self.owners.adapter_of}
        self.saved_in_doubt: set[str] = set()
        self.base = find_base_tensors(modules, self.slots.values(), self.kinds, self.owners.adapter_of)
        # By live name, the other name that the model's hooks give a tensor.
        self.renamed: dict[str, str] = {}
        self.has_hooks, self.made_by_hooks = has_state_hooks(modules), frozenset[str]()
        if self.has_hooks:
            with with_hooks(self.shadow, modules) as state:
                self._follow_hooks(state)

    def plan(self) -> Plan:
        rows = self._embedding_rows()
        self.history.first_rows = self.history.first_rows or rows
        vocabulary = vocabulary_of(getattr(self.model, "config", None))
        known = self.history.base_vocabulary
        self.resized = rows != self.history.first_rows or (known is not None and vocabulary != known)
        self.in_doubt = not self.resized and vocabulary is not None and known is None
        self.history.trained |= self.trainable - self.owned
        adapters = {name: self._plan_adapter(name) for name in self.model.peft_config}
        summary = [(name, [(n, self.kinds[n]) for n in adapter.needs]) for name, adapter in adapters.items()]
        paths = base_paths(self.modules)
        return Plan(
            adapters,
            self.slots,
            self.kinds,
            self.owners.adapter_of,
            self._watched_buffers(),
            {
                i: paths[i] or ""
                for i, module in enumerate(self.modules)
                if isinstance(module, BaseTunerLayer)
            },
            self.base,
            self._base_dtype(),
            tuple(name for name, tensor in self.base.items() if ".base_layer." in tensor.live),
            self.made_by_hooks,
            self._tables_dtype(),
            rows,
            tuple(sorted(self.saved_in_doubt)),
            digest_of(repr(summary).encode()),
        )

    def _follow_hooks(self, state: dict[str, torch.Tensor]) -> None:
        """Gives the base's tensors the names that the hooks give them, as its files have those."""
        prefix = shadow_model.key_prefix(self.model)
        new = {
            n: t
            for n, t in state.items()
            if n not in self.slots and (prefix + n).startswith(shadow_model.PEFT_PREFIX)
        }
        self.renamed = {self.source_of[id(t)]: name for name, t in new.items() if id(t) in self.source_of}
        self.made_by_hooks = frozenset(
            name_in_model(prefix + n) for n, t in new.items() if id(t) not in self.source_of
        )
        remaining = {self.source_of.get(id(tensor)) for tensor in state.values()} | state.keys()
        tensors = (
            t._replace(names=(name_in_model(prefix + self.renamed[t.live]), *t.names[1:]))
            if t.live in self.renamed
            else t
            for t in self.base.values()
            if t.live in remaining or not self.made_by_hooks
        )
        self.base = {tensor.names[0]: tensor for tensor in tensors}

    def _base_dtype(self) -> torch.dtype | None:
        sizes: Counter[torch.dtype] = Counter()
        for tensor in self.base.values():
            shape, dtype = self.kinds[tensor.live]
            sizes[dtype] += 0 if tensor.is_quantized or not dtype.is_floating_point else math.prod(shape)
        return next((dtype for dtype, size in sizes.most_common() if size), None)

    def _tables_dtype(self) -> torch.dtype | None:
        tables = (m._buffers.get(name) for m in self.modules for name in m._non_persistent_buffers_set)
        dtypes = {table.dtype for table in tables if table is not None and table.is_floating_point()}
        return dtypes.pop() if dtypes in ({torch.bfloat16}, {torch.float16}) else None

    def _plan_adapter(self, adapter: str) -> AdapterPlan:
        plain = self._plan_from(self.shadow.state, adapter)
        if not self.has_hooks:
            return plain
        try:
            with with_hooks(self.shadow, self.modules) as state:
                hooked = self._plan_from(state, adapter)
            # A hook that takes PEFT's own prefix away is not meant for its files.
            if any(
                not key.startswith("base_model.") for key in hooked.expected.keys() - plain.expected.keys()
            ):
                return plain
        except (SafeSaveError, KeyError):
            # With these hooks PEFT would lose tensors. Newer releases do if a hook moves a whole module.
            hooked = self._with_modules_moved(plain)
        if (hooked.expected, hooked.sources) == (plain.expected, plain.sources):
            return plain
        return replace(hooked, needs=tuple(sorted({*hooked.needs, *plain.needs})), is_hooked=True)

    def _with_modules_moved(self, plain: AdapterPlan) -> AdapterPlan:
        prefix, keys = shadow_model.key_prefix(self.model), {key: key for key in plain.expected}
        for key, name in plain.sources.items():
            if name in self.renamed and not plain.is_computed:
                # The key is the live name less the adapter's, so the same is taken out of the new name.
                keys[key] = _without(prefix + self.renamed[name], prefix + name, key)
        return replace(
            plain,
            expected={keys[key]: info._replace(name=keys[key]) for key, info in plain.expected.items()},
            sources={keys[key]: name for key, name in plain.sources.items()},
            base_keys=tuple(keys[key] for key in plain.base_keys),
        )

    def _plan_from(self, state: dict[str, torch.Tensor], adapter: str) -> AdapterPlan:
        tensors, embeddings = self._file_tensors(state, adapter)
        sources = {key: self.source_of[id(t)] for key, t in tensors.items() if id(t) in self.source_of}
        own = [self.slots[name] for name, owner in self.owners.adapter_of.items() if owner == adapter]
        is_computed = len(sources) < len(tensors)
        self._require_complete(adapter, own, tensors, sources)

        base_keys = []
        saved = set(sources.values())
        for name in sorted(self._of_the_base() - saved) if self.contents.save_trained_base_weights else ():
            key = shadow_model.key_prefix(self.model) + (
                name if name in state else self.renamed.get(name, name)
            )
            if name in self.kinds and self.slots[name].is_parameter and key not in tensors:
                tensors[key], sources[key] = self.shadow.state[name], name
                base_keys.append(key)
        needs = {*sources.values(), *(slot.source for slot in own if is_computed)}
        config, config_files = shadow_model.saved_config(self.model, adapter)
        return AdapterPlan(
            adapter,
            {key: describe(key, tensor) for key, tensor in tensors.items()},
            sources,
            tuple(sorted(needs)),
            tuple(base_keys),
            embeddings,
            config | self.history.config_edits.get(adapter, {}),
            config_files,
            is_hooked=False,
        )

    def _of_the_base(self) -> set[str]:
        """The tensors that loading the base model does not give back."""
        carried = (
            [self.base[name] for name in self.history.base.carried if name in self.base]
            if self.history.base
            else []
        )
        wants_embeddings = self.contents.save_embedding_layers is not False
        return self.history.trained | {t.live for t in carried if wants_embeddings or not t.is_embedding}

    def _file_tensors(
        self, state: dict[str, torch.Tensor], adapter: str
    ) -> tuple[dict[str, torch.Tensor], bool | str]:
        def ask(embeddings: bool | str) -> dict[str, torch.Tensor]:
            return shadow_model.file_tensors(self.model, state, adapter, self.owners.adapter_of, embeddings)

        embeddings: bool | str = self.contents.save_embedding_layers
        tensors = ask(embeddings)
        if embeddings is False or not (self.resized or self.in_doubt):
            return tensors, embeddings
        layers = [layer for layer in embedding_layers(self.model) if isinstance(layer, nn.Module)]
        weights = {self.source_of[id(p)]: layer for layer in layers for p in layer.parameters()}
        weights = {name: layer for name, layer in weights.items() if name not in self.owned}
        before = {self.source_of.get(id(tensor)) for tensor in tensors.values()}
        replaced = {n for n, layer in weights.items() if adapter in getattr(layer, "modules_to_save", ())}
        if not weights or (self.in_doubt and weights.keys() <= replaced | before):
            return tensors, embeddings
        if not before & weights.keys():
            embeddings = True
            tensors = ask(embeddings)
        # With an adapter on the input embedding, PEFT leaves out a plain output layer that grew as well.
        saved = {self.source_of.get(id(tensor)) for tensor in tensors.values()}
        for name in weights.keys() - saved - replaced:
            tensors[shadow_model.key_prefix(self.model) + name] = self.shadow.state[name]
        if self.in_doubt and self.contents.save_embedding_layers == "auto":
            self.saved_in_doubt |= weights.keys() - before
        return tensors, embeddings

    def _require_complete(
        self, adapter: str, own: list[Slot], tensors: dict[str, torch.Tensor], sources: dict[str, str]
    ) -> None:
        # PEFT may still give embeddings, biases or shared projections of an adapter that was unloaded.
        is_unloaded = (
            isinstance(self.model._modules.get("base_model"), BaseTuner)
            and not any(isinstance(module, BaseTunerLayer) for module in self.modules)
            and not any(".modules_to_save." in slot.name for slot in own)
        )
        if is_unloaded or not tensors:
            raise fail(
                Code.NO_TENSORS,
                f"PEFT finds no tensor of the adapter {adapter!r} in the model. After merge_and_unload() or "
                "unload(), save the model that the call returned.",
            )
        saved = set(sources.values())
        absent = [
            slot
            for slot in own
            if slot.source not in saved
            and (slot.source in self.trainable or slot.name in self.owners.essential)
        ]
        # A tensor may be in the file in another form, under a name that starts as its own does.
        computed = [key for key in tensors if key not in sources]
        config = self.model.peft_config[adapter]
        if config.is_prompt_learning and (computed or config.inference_mode):
            absent = [slot for slot in absent if not slot.name.startswith("prompt_encoder.")]
        stems = tuple(computed)
        prefix = shadow_model.key_prefix(self.model)
        lost = [
            slot.name
            for slot in absent
            if not any(key.startswith(prefix + slot.name.rpartition(f".{adapter}")[0]) for key in stems)
        ]
        if lost:
            message = f"PEFT would leave {len(lost)} tensors of the adapter {adapter!r} out of its file."
            raise fail(Code.TENSORS_MISSING, message, tensors=lost)

    def _embedding_rows(self) -> int | None:
        layer = embedding_layers(self.model)[0]
        parts = layer.modules() if isinstance(layer, nn.Module) else ()
        return next((len(part.weight) for part in parts if isinstance(part, nn.Embedding)), None)

    def _watched_buffers(self) -> tuple[str, ...]:
        buffers = [self.slots[name] for name in self.kinds if not self.slots[name].is_parameter]
        packed = {
            slot.module
            for slot in buffers
            if self.kinds[slot.name][1].itemsize == 1 or not self.kinds[slot.name][1].is_floating_point
            if math.prod(self.kinds[slot.name][0]) >= _PACKED_ELEMENTS
        }
        return tuple(
            slot.name for slot in buffers if slot.module not in packed and slot.name not in self.owned
        )


def _without(name: str, longer: str, shorter: str) -> str:
    """`name` less its last parts that `longer` has and `shorter` lacks."""
    parts = name.split(".")[::-1]
    for part in (Counter(longer.split(".")) - Counter(shorter.split("."))).elements():
        if part in parts:
            parts.remove(part)
    return ".".join(parts[::-1])


def _refuse_undeclared_sharding(modules: list[nn.Module]) -> None:
    """These leave each rank plain tensors, which look unsharded and are only part of the adapter."""
    layout = getattr(getattr(modules[0], "config", None), "distributed_config", None)
    if (getattr(layout, "pp_size", None) or 1) > 1:
        raise fail(Code.UNSUPPORTED_SETUP, "Pipeline parallelism (pp_size) is not supported.")
    if any("_tp_info" in vars(module) for module in modules):
        raise fail(
            Code.UNSUPPORTED_SETUP,
            "This release of transformers does tensor parallelism without DTensors. Upgrade transformers.",
        )
