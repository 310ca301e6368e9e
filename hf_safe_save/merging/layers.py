"""The merged model's tensors, each worked out when it is asked for, by PEFT's own code and in fp32."""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from hf_safe_save.adapter.peft_root import is_pefts
from hf_safe_save.base.building import reason_of
from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code, Finding, warning
from hf_safe_save.loading.adapters import Adapter
from hf_safe_save.merging.attaching import Attached
from hf_safe_save.merging.base import BaseWeights, CannotStream
from hf_safe_save.merging.plain_lora import is_plain_lora, merged_rows
from hf_safe_save.merging.rounding import Block, new_tensor

# Of a layer's output. In fp32, the order of operations changes it by about a millionth.
_TOLERANCE = 1e-3


class _Unmergeable(Exception):
    """The text says why."""


class MergedWeights:
    """`adapters` on `base`. Tensors go by their names in the base model.

    It keeps the last layer that it merged, and no other.
    """

    def __init__(self, base: BaseWeights, adapters: Mapping[str, Adapter]) -> None:
        self.base, self.adapters = base, adapters
        self.findings: list[Finding] = []
        self._merged: dict[str, torch.Tensor] = {}
        self._probed: set[tuple[Any, ...]] = set()
        attached = Attached(base, adapters)
        self._tuner, self._carried = attached.model.base_model, attached.carried
        # PEFT's outermost modules by their paths, and that path for each tensor of the base inside one.
        self._layers = dict(_layers_in(base.model))
        self._paths = {
            name: path for name in base.tensors for path in _parents_of(name) if path in self._layers
        }
        self._names: dict[str, list[str]] = {path: [] for path in self._layers}
        for name, path in self._paths.items():
            self._names[path].append(name)
        if not base.is_whole and (
            obstacle := attached.watch.obstacle(self._layers.values(), attached.loaded)
        ):
            raise CannotStream(obstacle)
        self.names = self._available()

    def is_adapted(self, name: str) -> bool:
        """False for a tensor that is the base's own."""
        return name in self._paths or self._carried_for(name) is not None

    def is_updated(self, name: str) -> bool:
        """Whether the result is computed from the base's tensor, and does not simply take its place."""
        return name in self._paths and not self._is_replaced(name) and self._carried_for(name) is None

    def blocks(self, name: str) -> Iterable[Block]:
        """The tensor's values in order."""
        path = self._paths.get(name, "")
        layer = self._layers.get(path)
        # The first layer of each kind goes through PEFT, and is probed.
        is_plain = is_plain_lora(layer) and _kind_of(layer) in self._probed and name not in self._merged
        if is_plain and name == f"{path}.weight":
            return merged_rows(layer, self._unmerged(name))
        merged = self._unmerged(name) if is_plain else self.get(name)
        return [Block(self._before(name), merged.reshape(-1))]

    def merged_into(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        """What the tensor would be if the base had `weight` in its place."""
        return self._merge(self._paths[name], {name: weight})[name]

    def get(self, name: str) -> torch.Tensor:
        """Do not write to it."""
        if name not in self._paths:
            return self._unmerged(name)
        if name not in self._merged:
            self._merged = {}
            self._merged = self._merge(self._paths[name], {})
        return self._merged[name]

    def _carried_for(self, name: str) -> torch.Tensor | None:
        aliases = (name, *self.base.ties.get(name, ()))
        return next((self._carried[alias] for alias in aliases if alias in self._carried), None)

    def _unmerged(self, name: str) -> torch.Tensor:
        carried = self._carried_for(name)
        return self.base.read(name) if carried is None else carried

    def _before(self, name: str) -> torch.Tensor | None:
        try:
            return self.base.read_files(name).reshape(-1) if self.base.source_of(name) else None
        except CannotStream:  # Only transformers can read it, and PEFT may have rewritten what that gave.
            return None

    def _available(self) -> list[str]:
        """The names of all tensors but those that transformers makes itself as it loads."""
        base, model = self.base, self.base.model
        absent = [
            name
            for name in base.tensors
            if not (base.has(name) or self._carried_for(name) is not None or self._is_replaced(name))
        ]
        made = [*(model._keys_to_ignore_on_load_missing or ()), *(model._keys_to_ignore_on_save or ())]
        lacking = [
            name
            for name in absent
            if name in self._paths
            or (isinstance(base.tensors[name], nn.Parameter) and not any(re.search(p, name) for p in made))
        ]
        # An encoder that was pretrained without a pooler gets a random one, which few of its users call.
        if lacking and all(name.startswith("pooler.") and name not in self._paths for name in lacking):
            message = "Neither the base nor the adapter has a pooler, so loading draws one at random."
            self.findings.append(warning(Code.TENSORS_MISSING, message, tensors=lacking))
        elif lacking:
            # transformers may know a stored tensor of that shape by an older name.
            shapes = Counter(base.files[key].shape for key in base.keys.unclaimed.values())
            if not base.is_whole and any(shapes[tuple(base.tensors[name].shape)] for name in lacking):
                raise CannotStream("its files have tensors under names that only transformers knows")
            message = (
                f"Neither the base's files nor the adapter has {len(lacking)} tensors in the shape that the "
                "model needs, so they would be random. Likely cause: this is another base, or a new head or "
                "resized embeddings were not saved."
            )
            raise fail(Code.TENSORS_MISSING, message, file=base.folder, tensors=lacking)
        return [name for name in base.tensors if name not in absent]

    def _is_replaced(self, name: str) -> bool:
        return isinstance(self._layers.get(self._paths.get(name, "")), ModulesToSaveWrapper)

    def _merge(self, path: str, instead: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The layer's tensors, with all adapters. `instead` has tensors that stand in for the base's."""
        kind = _kind_of(self._layers[path])
        try:
            merged = self._merge_copy(path, instead, None, probes=kind not in self._probed)
        except _Unmergeable as obstacle:
            raise self._refusal(path, str(obstacle)) from None
        self._probed.add(kind)
        return merged

    def _merge_copy(
        self, path: str, instead: Mapping[str, torch.Tensor], alone: str | None, *, probes: bool
    ) -> dict[str, torch.Tensor]:
        """Runs `merge_and_unload` on a model that has only a copy of this layer, with real weights."""
        layer, names = self._layers[path], self._names[path]
        # The copy shares the adapter's tensors, and the tables of hooks, which would take most of the time.
        hooks = (
            table for m in layer.modules() for key, table in vars(m).items() if "hooks" in key and not table
        )
        # A layer that is tied to another keeps views of that one's factors here, which cannot be copied.
        options = (vars(module)["kwargs"] for module in layer.modules() if "kwargs" in vars(module))
        memo: dict[int, Any] = {
            id(shared): shared for shared in (*layer.parameters(), *layer.buffers(), *hooks, *options)
        }
        for name in (name for name in names if not self._is_replaced(name)):
            own = self.base.tensors[name]
            value = new_tensor(own.shape, own.dtype).copy_(
                instead[name] if name in instead else self._unmerged(name)
            )
            memo[id(own)] = (
                nn.Parameter(value, requires_grad=False) if isinstance(own, nn.Parameter) else value
            )
        tuner, layer = copy.copy(self._tuner), copy.deepcopy(layer, memo)
        tuner._modules = {**tuner._modules, "model": nn.ModuleDict({"0": layer})}
        if alone is not None:
            tuner.peft_config, tuner.active_adapter = {alone: tuner.peft_config[alone]}, alone
            for module in (module for module in layer.modules() if isinstance(module, BaseTunerLayer)):
                module.set_adapter(alone)
        probe = _probe(layer) if probes else None
        try:
            result = tuner.merge_and_unload()["0"]
        except MemoryError:
            raise
        except Exception as error:  # Methods refuse with all kinds.
            raise _Unmergeable(f"PEFT refuses: {reason_of(error)}") from None
        merged = result.state_dict(prefix=f"{path}.")
        shapes = {name: self.base.tensors[name].shape for name in names}
        if {name: tensor.shape for name, tensor in merged.items()} != shapes:
            raise _Unmergeable(f"Merging gives {path} tensors for which the base's class has no place.")
        if probe and (result(probe[0]) - probe[1]).norm() > _TOLERANCE * probe[1].norm():
            raise _Unmergeable(
                f"Merged by PEFT {peft.__version__}, {path} does not compute what it did with the adapter. "
                "A newer release may merge it correctly."
            )
        return dict(merged)

    def _refusal(self, path: str, reason: str) -> SafeSaveError:
        """Names the adapter that cannot be merged by itself either, or else all that the layer has."""
        held = [name for name in self.adapters if name in _adapters_in(self._layers[path])]
        for name in held if len(held) > 1 else ():
            try:
                self._merge_copy(path, {}, name, probes=True)
            except _Unmergeable as obstacle:
                held, reason = [name], str(obstacle)
                break
        held = held or list(self.adapters)
        who = " together with ".join(map(repr, held))
        message = f"The adapter {who} cannot be merged. {reason}"
        return fail(Code.NOT_MERGEABLE, message, file=self.adapters[held[0]].folder)


def _probe(layer: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """An input and the unmerged layer's output, if it takes one."""
    inner = layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else None
    if isinstance(inner, nn.Embedding):
        given = torch.randint(inner.num_embeddings, (1, 8))
    elif isinstance(inner, (nn.Linear, Conv1D)):
        given = torch.randn(1, 8, inner.weight.shape[isinstance(inner, nn.Linear)])
    else:
        return None
    try:
        return given, layer(given).detach()
    except Exception:  # It takes more than one tensor.
        return None


def _kind_of(layer: Any) -> tuple[Any, ...]:
    inner = layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else None
    return type(layer), type(inner), _adapters_in(layer)


def _adapters_in(layer: nn.Module) -> frozenset[str]:
    """PEFT keeps each adapter's part of a layer under the adapter's name."""
    tables = (table for table in layer.modules() if isinstance(table, (nn.ModuleDict, nn.ParameterDict)))
    return frozenset(name for table in tables for name in table)


def _layers_in(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module._modules.items():
        if child is not None and is_pefts(type(child)):
            yield prefix + name, child
        elif child is not None:
            yield from _layers_in(child, f"{prefix}{name}.")


def _parents_of(name: str) -> Iterator[str]:
    return (name[: dot.start()] for dot in re.finditer(r"\.", name))
