"""The value head that TRL's wrapper keeps beside a PeftModel. It is trained, and PEFT does not know of it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hf_safe_save.adapter.history import history_of
from hf_safe_save.adapter.peft_root import PeftRoot, modules_of, slots_of
from hf_safe_save.adapter.state import stage_tensors
from hf_safe_save.backends import Holdings
from hf_safe_save.distributed import replicas
from hf_safe_save.distributed.coordinator import Coordinator, global_rank
from hf_safe_save.distributed.gather import Gather
from hf_safe_save.distributed.host_memory import HostTensor, describe_all
from hf_safe_save.distributed.shards import LocalShard, unsharded
from hf_safe_save.errors import fail, failure
from hf_safe_save.findings import Code, Finding, Severity
from hf_safe_save.formats.digests import DigestRecord
from hf_safe_save.formats.weights import MODULE, holds_only_a_head
from hf_safe_save.storage import layout
from hf_safe_save.storage.atomic import Transaction


def has_value_head(root: PeftRoot) -> bool:
    return _head_module(root) is not None


class ValueHead:
    """What this rank holds of it, good until the model is next used. Empty for a model without one."""

    def __init__(self, root: PeftRoot, state_dict: Mapping[str, Any] | None = None) -> None:
        """Unsharded tensors in `state_dict` stand in for the live ones."""
        self._root = root
        self.shards: dict[str, LocalShard] = {}
        if (head := _head_module(root)) is not None:
            modules = modules_of(head)
            holdings = Holdings([*root.ancestors, *modules])
            for slot in slots_of(modules, holdings):
                self.shards[f"{MODULE}.{slot.name}"] = holdings.hold(modules[slot.module], slot.attribute)
        self._overrides = {
            name: tensor
            for name, shard in self.shards.items()
            for key, tensor in (state_dict or {}).items()
            if f".{key}".endswith(f".{name}") and type(tensor) is torch.Tensor and tensor.shape == shard.shape
        }

    @property
    def is_out_of_reach(self) -> bool:
        """Whether this rank cannot read it alone at the moment."""
        return len(self._within_reach()) < len(self.shards)

    def gather(self, coordinator: Coordinator, writes: bool) -> dict[str, HostTensor]:
        """All ranks call this, and all raise for NaN, infinity or drift. Writers get the tensors."""
        if not self.shards:
            return {}
        shards = self.shards if coordinator.size > 1 else self._within_reach()
        if absent := self.shards.keys() - shards.keys():
            message = "The value head is sharded over ranks that take no part in this save."
            raise fail(Code.RANKS_MISSING, message, tensors=sorted(absent))
        writers = coordinator.decide(lambda: writes, lambda flags: list(compress(coordinator.ranks, flags)))
        gather = coordinator.agree(lambda: Gather(shards, coordinator.rank, writes))
        gather.run(writers)
        tensors: dict[str, HostTensor] = {}

        def look() -> dict[str, Any]:
            for name, data in gather.finish().items():
                tensors[name] = HostTensor.from_bytes(data, shards[name].shape, shards[name].dtype)
            overrides = {name: HostTensor.of(tensor) for name, tensor in self._overrides.items() if writes}
            tensors.update(overrides)
            unsound = [name for name, tensor in overrides.items() if not tensor.is_sound]
            unsound += [name for name, shard in shards.items() if not HostTensor.of(shard.local).is_sound]
            return {"unsound": unsound, "replicas": replicas.summarize(coordinator, shards, {})}

        if not coordinator.decide(look, _judge):
            drift = replicas.compare(coordinator, shards)
            coordinator.from_leader(lambda: _require_rounding(drift))
            history_of(self._root).warn_once(replicas.rounding_warning(len(drift.rounded)))
        return tensors

    def _within_reach(self) -> dict[str, LocalShard]:
        rank = global_rank()
        live = {name: own for name, shard in self.shards.items() if (own := shard.on_its_own(rank))}
        return live | {name: unsharded(tensor, False, rank) for name, tensor in self._overrides.items()}


@contextlib.contextmanager
def writing_head(path: Path, tensors: Mapping[str, HostTensor]) -> Iterator[None]:
    """On a writer, around the adapter's writing: the head is proven before it, and put in place after."""
    with Transaction() as transaction:
        stage_tensors(transaction, path, tensors, DigestRecord(describe_all(tensors)))
        transaction.prove()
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


def _require_rounding(drift: replicas.Differences) -> None:
    if tensors := drift.beyond_rounding:
        ranks = drift.ranks_of(tensors)
        message = (
            "The value head differs from its replica on rank 0 or its peers, so nothing was saved. Likely "
            "cause: gradients are not synchronized."
        )
        raise failure(Finding(Code.REPLICAS_DIFFER, Severity.ERROR, message, None, tuple(tensors), ranks))
