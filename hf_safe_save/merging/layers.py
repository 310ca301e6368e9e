"""The merged model's tensors, each worked out when it is asked for, by PEFT's own code and in fp32."""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from hf_safe_save.adapter.peft_root import is_pefts
from hf_safe_save.base.building import name_in_model, put_adapter, reason_of
from hf_safe_save.base.keys import read_stored
from hf_safe_save.checks import methods
from hf_safe_save.checks.against_base import check_against_base
from hf_safe_save.distributed.host_memory import HostTensor
from hf_safe_save.errors import SafeSaveError, fail, failure
from hf_safe_save.findings import Code, Finding, errors_in, warning
from hf_safe_save.formats.tensors import LazyTensor
from hf_safe_save.loading.adapters import Adapter
from hf_safe_save.merging.base import BaseWeights, CannotStream
from hf_safe_save.merging.placeholders import PlaceholderWatch

# Of a layer's output. In fp32, the order of operations changes it by about a millionth.
_TOLERANCE = 1e-3
_WRONG_BASE = (
    "Likely cause: the adapter was trained on another model, which you can name with --base, or with a "
    "release of transformers that names the modules otherwise."
)


class MergedWeights:
    """`adapter` on `base`. Raises unless each of the adapter's tensors has a place, and each place a tensor.

    Tensors go by their names in the base model. It keeps the last layer that it merged, and no other.
    """

    def __init__(self, base: BaseWeights, adapter: Adapter) -> None:
        self.base, self.adapter = base, adapter
        self.findings: list[Finding] = []
        # Tensors of the base that the adapter's file brings with it.
        self._carried: dict[str, torch.Tensor] = {}
        self._merged: dict[str, torch.Tensor] = {}
        self._probed: set[tuple[type, type]] = set()
        watch = PlaceholderWatch(base.tensors.values())
        model = self._build(watch)
        self._tuner = model.base_model
        # PEFT's outermost modules by their paths, and that path for each tensor of the base inside one.
        self._layers = dict(_layers_in(base.model))
        self._paths = {
            name: path for name in base.tensors for path in _parents_of(name) if path in self._layers
        }
        self._names: dict[str, list[str]] = {path: [] for path in self._layers}
        for name, path in self._paths.items():
            self._names[path].append(name)
        loaded = self._load(model)
        if not base.is_whole and (obstacle := watch.obstacle(self._layers.values(), loaded)):
            raise CannotStream(obstacle)
        self.names = self._available()

    def is_adapted(self, name: str) -> bool:
        """False for a tensor that is the base's own."""
        return name in self._paths or self._carried_for(name) is not None

    def get(self, name: str) -> torch.Tensor:
        """Do not write to it."""
        if name not in self._paths:
            return self._unmerged(name)
        if name not in self._merged:
            self._merged = {}
            self._merged = self._merge(self._paths[name])
        return self._merged[name]

    def _carried_for(self, name: str) -> torch.Tensor | None:
        aliases = (name, *self.base.ties.get(name, ()))
        return next((self._carried[alias] for alias in aliases if alias in self._carried), None)

    def _unmerged(self, name: str) -> torch.Tensor:
        carried = self._carried_for(name)
        return self.base.read(name) if carried is None else carried

    def _build(self, watch: PlaceholderWatch) -> Any:
        base = self.base
        try:
            with watch:
                model = put_adapter(base.model, self.adapter.fields)
        except MemoryError:
            raise
        except Exception as error:  # PEFT's methods raise all kinds.
            subject = self.adapter.subject
            misfits = errors_in(check_against_base(subject, base.stored.describe_for(subject), 0))
            if misfits := [finding for finding in misfits if finding.code is not Code.BASE_VOCABULARY]:
                raise failure(*misfits) from None
            if not base.is_whole:
                raise CannotStream("PEFT cannot build this adapter without the base's values") from None
            raise self._refusal(f"PEFT cannot build the adapter on this base: {reason_of(error)}") from None
        return model.eval()

    def _load(self, model: Any) -> set[int]:
        """Gives the ids of the tensors for which the file has values."""
        tensors, file = self.adapter.tensors, self.adapter.subject.file
        own = {id(tensor) for tensor in self.base.tensors.values()}
        loaded: set[int] = set()

        def set_base_aside(state: dict[str, Any], *_: Any) -> None:
            """Sees the keys as PEFT has renamed them. A placeholder cannot be written to."""
            live = model.state_dict(keep_vars=True)
            for key in [key for key in state if key in live]:
                loaded.add(id(live[key]))
                if id(live[key]) in own:
                    if state[key].shape != live[key].shape:
                        raise RuntimeError(f"size mismatch for {key}")
                    self._carried[name_in_model(key)] = state.pop(key)

        twice = {key for key in methods.inner_copies(tensors) if ".modules_to_save." in key}
        state = {key: _as_tensor(tensor) for key, tensor in tensors.items() if key not in twice}
        model._register_load_state_dict_pre_hook(set_base_aside)
        try:
            unused = peft.set_peft_model_state_dict(model, state).unexpected_keys
        except KeyError as error:
            message = f"The config selects a module whose tensors the file lacks. {_WRONG_BASE}"
            raise fail(Code.TENSORS_MISSING, message, file=file, tensors=map(str, error.args)) from None
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            message = f"The adapter does not fit the base. {reason_of(error)} {_WRONG_BASE}"
            raise fail(Code.BASE_SHAPE, message, file=file) from None
        live = model.state_dict()
        # Older PEFT saves some tensors that it does not load: a saved module's original, VeRA's projections.
        drawn = {key for key in unused if key in state and _are_equal(state[key], live.get(f"{key}.default"))}
        if unused := [key for key in unused if key not in drawn and not methods.is_redundant(key)]:
            message = f"{len(unused)} tensors of the adapter have no place in the base. {_WRONG_BASE}"
            raise fail(Code.BASE_LACKS_MODULE, message, file=file, tensors=unused)
        # Of a saved module's original, PEFT may leave a bias trainable that nothing uses.
        trained = {
            n: p for n, p in model.named_parameters() if p.requires_grad and ".original_module." not in n
        }
        if missing := [name for name, parameter in trained.items() if id(parameter) not in loaded]:
            message = (
                f"The file lacks {len(missing)} tensors that its config trains on this base. Likely cause: "
                "only some were saved, or the adapter is for a smaller model."
            )
            raise fail(Code.TENSORS_MISSING, message, file=file, tensors=missing)
        return loaded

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

    def _merge(self, path: str) -> dict[str, torch.Tensor]:
        """Runs `merge_and_unload` on a model that has only a copy of this layer, with real weights."""
        layer, names = self._layers[path], self._names[path]
        # The copy shares the adapter's tensors, and the tables of hooks, which would take most of the time.
        hooks = (
            table for m in layer.modules() for key, table in vars(m).items() if "hooks" in key and not table
        )
        memo: dict[int, Any] = {
            id(shared): shared for shared in (*layer.parameters(), *layer.buffers(), *hooks)
        }
        for name in (name for name in names if not self._is_replaced(name)):
            own = self.base.tensors[name]
            value = self._unmerged(name).to(own.dtype, memory_format=torch.contiguous_format, copy=True)
            memo[id(own)] = (
                nn.Parameter(value, requires_grad=False) if isinstance(own, nn.Parameter) else value
            )
        tuner, layer = copy.copy(self._tuner), copy.deepcopy(layer, memo)
        tuner._modules = {**tuner._modules, "model": nn.ModuleDict({"0": layer})}
        probe = self._probe(layer)
        try:
            result = tuner.merge_and_unload()["0"]
        except MemoryError:
            raise
        except Exception as error:  # Methods refuse with all kinds.
            raise self._refusal(f"PEFT cannot merge this adapter: {reason_of(error)}") from None
        merged = result.state_dict(prefix=f"{path}.")
        shapes = {name: self.base.tensors[name].shape for name in names}
        if {name: tensor.shape for name, tensor in merged.items()} != shapes:
            raise self._refusal(f"Merging gives {path} tensors for which the base's class has no place.")
        if probe and (result(probe[0]) - probe[1]).norm() > _TOLERANCE * probe[1].norm():
            raise self._refusal(
                f"Merged by PEFT {peft.__version__}, {path} does not compute what it did with the adapter. "
                "A newer release may merge it correctly."
            )
        return dict(merged)

    def _probe(self, layer: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
        """An input and the unmerged layer's output, for the first layer of each kind, if it takes one."""
        inner = layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else None
        if (kind := (type(layer), type(inner))) in self._probed:
            return None
        self._probed.add(kind)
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

    def _refusal(self, message: str) -> SafeSaveError:
        return fail(Code.NOT_MERGEABLE, message, file=self.adapter.folder)


def _layers_in(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module._modules.items():
        if child is not None and is_pefts(type(child)):
            yield prefix + name, child
        elif child is not None:
            yield from _layers_in(child, f"{prefix}{name}.")


def _parents_of(name: str) -> Iterator[str]:
    return (name[: dot.start()] for dot in re.finditer(r"\.", name))


def _are_equal(saved: torch.Tensor, live: torch.Tensor | None) -> bool:
    return live is not None and torch.equal(saved, live.to(saved.dtype))


def _as_tensor(tensor: LazyTensor) -> torch.Tensor:
    """A view of the file where that is possible, which takes memory only once it is read."""
    if tensor.stored:
        return read_stored(tensor.stored[0])
    return HostTensor.read(tensor).tensor()
