"""Step 3 of a save, on a writer: name the gathered tensors as PEFT does, and check them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from hf_safe_save.adapter import shadow_model
from hf_safe_save.adapter.plan import AdapterPlan
from hf_safe_save.adapter.stored_base import TORCH_TYPES
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.adapter.warnings import base_record, caveats_of
from hf_safe_save.checks.proof import compare
from hf_safe_save.distributed import host_memory
from hf_safe_save.distributed.host_memory import Bytes
from hf_safe_save.errors import failure
from hf_safe_save.formats.digests import DigestRecord, arithmetic_fields
from hf_safe_save.formats.tensors import TensorInfo, adapter_digest
from hf_safe_save.recovery.lazy_tensor import LazyTensor
from hf_safe_save.storage.atomic import digest_of


class Value(NamedTuple):
    """A whole tensor on the host."""

    data: Bytes
    dtype: torch.dtype
    shape: tuple[int, ...]
    digest: str
    # False for NaN, and for infinity where that is damage.
    is_sound: bool

    def tensor(self) -> torch.Tensor:
        return host_memory.as_tensor(self.data, self.dtype, self.shape)


def value_of(data: Bytes, dtype: torch.dtype, shape: tuple[int, ...], may_be_infinite: bool = False) -> Value:
    # One after the other, while the bytes are in the processor's cache.
    is_sound = host_memory.is_sound(data, dtype, may_be_infinite=may_be_infinite)
    return Value(data, dtype, shape, digest_of(data.data), is_sound)


def value_from(tensor: torch.Tensor, may_be_infinite: bool = False) -> Value:
    return value_of(host_memory.host_bytes(tensor), tensor.dtype, tuple(tensor.shape), may_be_infinite)


def piece_of(value: Value) -> LazyTensor:
    return LazyTensor(host_memory.dtype_name(value.dtype), value.shape, lambda: value.data.data)


def value_in(piece: LazyTensor) -> Value:
    return value_of(np.frombuffer(piece.read(), np.uint8), TORCH_TYPES[piece.dtype], piece.shape)


def may_be_infinite(view: ModelView, name: str) -> bool:
    """Masks and observers' bounds are buffers. VB-LoRA fills a loaded top-k with -inf."""
    return not view.plan.slots[name].is_parameter or ".vblora_logits" in name


@dataclass(frozen=True)
class AdapterState:
    """All that goes into one adapter's folder."""

    adapter: str
    values: dict[str, Value]
    config: dict[str, Any]
    record: DigestRecord
    # The factors that were taken out of the base, if loading does not take them out again.
    initial: Mapping[str, LazyTensor] = field(default_factory=dict)

    @property
    def digest(self) -> str:
        return adapter_digest(self.record.tensors)

    @property
    def size(self) -> int:
        return sum(value.data.size for value in self.values.values())

    def changed(self, values: dict[str, Value], config: dict[str, Any]) -> AdapterState:
        record = replace(self.record, tensors=describe_values(values), config=arithmetic_fields(config))
        return replace(self, values=values, config=config, record=record)


def make_image(view: ModelView, adapter: str, live: Mapping[str, Value], buffers: list[str]) -> AdapterState:
    """`live` has the adapter's needs and `buffers`, by their live names."""
    plan = view.plan.adapters[adapter]
    values = {key: live[name] for key, name in plan.sources.items()}
    if plan.is_computed:
        values.update(_computed(view, plan, live))
    # A state dict that was passed in may be of another type, on purpose.
    expected = [
        t._replace(dtype=host_memory.dtype_name(values[k].dtype)) if k in values else t
        for k, t in plan.expected.items()
    ]
    if findings := compare(expected, describe_values(values)):
        raise failure(*findings)

    sources = dict(plan.sources)
    buffer_keys = {shadow_model.key_prefix(view.model) + name: name for name in buffers}
    buffer_keys = {key: name for key, name in buffer_keys.items() if key not in values}
    values.update({key: live[name] for key, name in buffer_keys.items()})
    sources.update(buffer_keys)
    config = getattr(view.model, "config", None)
    record = DigestRecord(
        describe_values(values),
        arithmetic_fields(plan.config),
        getattr(config, "_commit_hash", None) or plan.config.get("revision"),
        view.history.base_vocabulary,
        (*plan.base_keys, *buffer_keys),
        tuple(key for key, name in sources.items() if may_be_infinite(view, name)),
        base_record(view, adapter),
        tuple(caveats_of(view, adapter, buffers)),
    )
    known = view.history.base
    return AdapterState(
        adapter, values, plan.config, record, known.initial if known and record.base.initial_adapter else {}
    )


def describe_values(values: Mapping[str, Value]) -> tuple[TensorInfo, ...]:
    return tuple(
        TensorInfo(key, host_memory.dtype_name(v.dtype), v.shape, v.digest) for key, v in values.items()
    )


def _computed(view: ModelView, plan: AdapterPlan, live: Mapping[str, Value]) -> dict[str, Value]:
    """What PEFT derives at save time: a prompt encoder's output, AdaLoRA's slices, VB-LoRA's top k."""
    tensors = view.plan.placeholders()
    # An encoder runs where the live one does, so that it rounds alike.
    runs_encoder = view.model.peft_config[plan.name].is_prompt_learning
    for name in plan.needs:
        on_device = runs_encoder and name.startswith("prompt_encoder.") and math.prod(live[name].shape)
        tensors[name] = live[name].tensor().to(view.held(name).local.device if on_device else "cpu")
    model = shadow_model.build(view.modules, list(view.plan.slots.values()), tensors)
    saved = shadow_model.file_tensors(model, plan.name, view.plan.adapter_of, plan.embeddings)
    return {key: value_from(tensor) for key, tensor in saved.items() if key not in plan.sources}
