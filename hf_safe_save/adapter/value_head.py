"""The value head that TRL's wrapper keeps beside a PeftModel. It is trained, and PEFT does not know of it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hf_safe_save.adapter.history import history_of
from hf_safe_save.adapter.peft_root import PeftRoot, modules_of, slots_of
from hf_safe_save.adapter.state import AdapterState, Value, value_from, value_of
from hf_safe_save.adapter.write import stage_pickle
from hf_safe_save.backends import Holdings
from hf_safe_save.distributed import host_memory, replicas
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.distributed.gather import Gather
from hf_safe_save.distributed.shards import LocalShard
from hf_safe_save.errors import fail, failure
from hf_safe_save.findings import Code, Finding, Severity
from hf_safe_save.formats.digests import DigestRecord
from hf_safe_save.formats.safetensors import stage_weights
from hf_safe_save.formats.tensors import TensorInfo
from hf_safe_save.formats.weights import MODULE, holds_only_a_head
from hf_safe_save.storage import layout
from hf_safe_save.storage.atomic import Transaction


def has_value_head(root: PeftRoot) -> bool:
    return _head_module(root) is not None


class ValueHead:
    """What this rank holds of it, good until the model is next used. Empty for a model without one."""

    def __init__(self, root: PeftRoot, state_dict: Mapping[str, Any] | None = None) -> None:
        """Whole tensors in `state_dict` stand in for the live ones."""
        self._host = root
        self.held: dict[str, LocalShard] = {}
        if (head := _head_module(root)) is not None:
            modules = modules_of(head)
            holdings = Holdings([*root.ancestors, *modules])
            for slot in slots_of(modules, holdings):
                self.held[f"{MODULE}.{slot.name}"] = holdings.hold(modules[slot.module], slot.attribute)
        self._given = {
            name: tensor
            for name, held in self.held.items()
            for key, tensor in (state_dict or {}).items()
            if f".{key}".endswith(f".{name}") and type(tensor) is torch.Tensor and tensor.shape == held.shape
        }

    @property
    def is_whole(self) -> bool:
        return all(self._whole(name) is not None for name in self.held)

    def gather(self, coordinator: Coordinator, writes: bool) -> dict[str, Value]:
        """Every rank of the meeting calls this, and raises for NaN or drift. Writers get the values."""
        if not self.held:
            return {}
        values: dict[str, Value] = {}
        gather = None
        if coordinator.size > 1:
            writers = coordinator.decide(lambda: writes, lambda flags: [r for r, f in enumerate(flags) if f])
            gather = coordinator.agree(lambda: Gather(self.held, coordinator.rank, writes))
            gather.run(writers)

        def look() -> dict[str, Any]:
            if gather is None:
                values.update({name: value_from(self._required(name)) for name in self.held})
                return {"unsound": [n for n, value in values.items() if not value.is_sound], "replicas": {}}
            for name, data in gather.finish().items():
                held, given = self.held[name], self._given.get(name)
                values[name] = value_of(data, held.dtype, held.shape) if given is None else value_from(given)
            unsound = [name for name, value in values.items() if name in self._given and not value.is_sound]
            unsound += [name for name, held in self.held.items() if not value_from(held.local).is_sound]
            return {"unsound": unsound, "replicas": replicas.summarize(coordinator, self.held, {})}

        if not coordinator.decide(look, _judge):
            differences = replicas.compare(coordinator, self.held)
            coordinator.from_leader(lambda: _require_rounding(differences))
            history_of(self._host).warn_once(replicas.rounding_warning(len(differences.rounded)))
        return values if writes else {}

    def _whole(self, name: str) -> torch.Tensor | None:
        held = self.held[name]
        return self._given.get(name, held.local.view(held.shape) if len(held.peers) == 1 else held.gathered)

    def _required(self, name: str) -> torch.Tensor:
        if (tensor := self._whole(name)) is None:
            message = "The value head is sharded over ranks that take no part in this save."
            raise fail(Code.RANKS_MISSING, message, tensors=[name])
        return tensor


@contextlib.contextmanager
def writing_head(path: Path, values: Mapping[str, Value]) -> Iterator[None]:
    """On a writer, around the adapter's writing: the head is proven before it, and put in place after."""
    with Transaction() as transaction:
        record = DigestRecord(describe_head(values))
        if path.suffix == ".safetensors":
            stage_weights(transaction, path, record, {name: v.data.data for name, v in values.items()})
        else:
            stage_pickle(transaction, path, AdapterState(MODULE, dict(values), {}, record))
        yield
        transaction.commit()


def trl_head_file(directory: Path) -> Path:
    """Where TRL's `from_pretrained` looks for the head: under the name of a full model's weights."""
    present = [directory / name for name in layout.FULL_MODELS if (directory / name).is_file()]
    for path in present:
        if not holds_only_a_head(path):
            message = (
                "TRL keeps the value head under this name, which other weights have. Save to another folder."
            )
            raise fail(Code.BESIDE_FULL_MODEL, message, file=path)
    # It prefers an older model.safetensors, and itself writes the other.
    return present[0] if present else directory / layout.FULL_MODELS[1]


def describe_head(values: Mapping[str, Value]) -> tuple[TensorInfo, ...]:
    return tuple(
        TensorInfo(name, host_memory.dtype_name(v.dtype), v.shape, v.digest) for name, v in values.items()
    )


def _head_module(root: PeftRoot) -> nn.Module | None:
    wrappers = (module for module in reversed(root.ancestors) if "pretrained_model" in module._modules)
    return next((wrapper._modules.get(MODULE) for wrapper in wrappers), None)


def _judge(answers: list[dict[str, Any]]) -> bool:
    """Raises for NaN and infinity. True if the replicas are alike."""
    if tensors := sorted({name for answer in answers for name in answer["unsound"]}):
        ranks = tuple(rank for rank, answer in enumerate(answers) if answer["unsound"] and len(answers) > 1)
        message = (
            "The value head holds NaN or infinity, so nothing was saved. Likely cause: training diverged."
        )
        raise failure(Finding(Code.NOT_FINITE, Severity.ERROR, message, None, tuple(tensors), ranks))
    return replicas.are_alike(answer["replicas"] for answer in answers)


def _require_rounding(differences: replicas.Differences) -> None:
    if tensors := sorted(differences.ranks.keys() - differences.rounded):
        ranks = tuple(sorted({rank for name in tensors for rank in differences.ranks[name]}))
        message = (
            "The value head differs from its replica on rank 0 or its peers, so nothing was saved. Likely "
            "cause: gradients are not synchronized."
        )
        raise failure(Finding(Code.REPLICAS_DIFFER, Severity.ERROR, message, None, tuple(tensors), ranks))
