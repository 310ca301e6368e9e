"""One adapter as its folder holds it: made from gathered tensors, perhaps converted, and written.

Only writers come here, and only `make_state` looks at the live model.
"""

from __future__ import annotations

import contextlib
import json
import math
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from hf_safe_save.adapter import shadow_model
from hf_safe_save.adapter.description import describe_model, stored_config
from hf_safe_save.adapter.plan import AdapterPlan
from hf_safe_save.adapter.scaling import live_alphas
from hf_safe_save.adapter.shadow_model import PEFT_PREFIX
from hf_safe_save.adapter.state_hooks import with_hooks
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.adapter.warnings import base_record, caveats_of
from hf_safe_save.base.finding import commit_of
from hf_safe_save.checks.proof import compare
from hf_safe_save.distributed.host_memory import HostTensor, describe_all, dtype_name
from hf_safe_save.errors import fail, failure
from hf_safe_save.findings import Code
from hf_safe_save.formats import bounded_json
from hf_safe_save.formats.adapter_config import config_text
from hf_safe_save.formats.digests import DigestRecord, arithmetic_fields, read_record
from hf_safe_save.formats.safetensors import read_digests, stage_weights
from hf_safe_save.formats.tensors import LazyTensor, TensorInfo, adapter_digest
from hf_safe_save.formats.weights import open_tensors
from hf_safe_save.recovery.conversion import (
    converted,
    converted_record,
    rank_axis,
    read_initial,
    without_initialization,
)
from hf_safe_save.storage import atomic, names
from hf_safe_save.storage.atomic import Transaction
from hf_safe_save.storage.layout import weights_in


@dataclass(frozen=True)
class AdapterState:
    """All that goes into one adapter's folder."""

    # By their keys in the file.
    tensors: dict[str, HostTensor]
    config: dict[str, Any]
    record: DigestRecord
    # By name, what a subclass of PEFT's config writes beside it.
    config_files: Mapping[str, bytes] = field(default_factory=dict)
    # The adapter as the live model has it, if this one was converted from that.
    unconverted: AdapterState | None = None

    @property
    def digest(self) -> str:
        return adapter_digest(self.record.tensors)

    @property
    def exploded(self) -> list[str]:
        """The keys of parameters that are finite, and far too large."""
        return [key for key, tensor in self.tensors.items() if tensor.has_exploded]

    def without_prefix(self) -> AdapterState:
        """With the keys of transformers' `save_pretrained(save_peft_format=False)`."""
        tensors = {key.removeprefix(PEFT_PREFIX): tensor for key, tensor in self.tensors.items()}
        return replace(self, tensors=tensors, record=replace(self.record, tensors=describe_all(tensors)))

    def on_original_base(self, initial: Mapping[str, LazyTensor]) -> AdapterState:
        """A LoRA whose initialization took the factors `initial` out of its base, as a plain one.

        PEFT's own conversion loads a second adapter into the live model, which sharding does not allow.
        """
        before = {key: tensor.lazy() for key, tensor in self.tensors.items()}
        after, config = converted(before, self.config, initial)
        changed = {key: HostTensor.read(lazy) for key, lazy in after.items() if lazy is not before[key]}
        tensors = self.tensors | changed
        record = converted_record(self.record, describe_all(tensors), config)
        return AdapterState(tensors, config, record, self.config_files, self)


def make_state(
    view: ModelView, adapter: str, live: Mapping[str, HostTensor], buffers: list[str], saved: list[str]
) -> AdapterState:
    """Names tensors as PEFT does. `live` has those that the adapter needs and `buffers`, by live name.

    `saved` are all the adapters that go into the folder.
    """
    plan = view.plan.adapters[adapter]
    tensors = {key: live[name] for key, name in plan.sources.items()}
    if plan.is_computed:
        tensors.update(_computed(view, plan, live))
    # A state dict that was passed in may be of another type, on purpose.
    expected = [
        info._replace(dtype=dtype_name(tensors[key].dtype)) if key in tensors else info
        for key, info in plan.expected.items()
    ]
    if findings := compare(expected, describe_all(tensors)):
        raise failure(*findings)

    prefix = shadow_model.key_prefix(view.model)
    buffer_keys = {prefix + name: name for name in buffers if prefix + name not in tensors}
    tensors.update({key: live[name] for key, name in buffer_keys.items()})
    alphas, history = live_alphas(view, adapter), view.history
    config = plan.config | alphas
    if history.own_base:
        config = {**config, "base_model_name_or_path": str(history.own_base), "revision": None}
    if adapter in history.rewriting_saved:
        config = without_initialization(config)
    stored = stored_config(view, adapter)
    record = DigestRecord(
        describe_all(tensors),
        arithmetic_fields(config),
        (stored and commit_of(stored.folder)) or config.get("revision"),
        view.history.base_vocabulary,
        (*plan.base_keys, *buffer_keys),
        tuple(key for key, name in (plan.sources | buffer_keys).items() if view.may_be_infinite(name)),
        base_record(view),
        tuple(caveats_of(view, adapter, buffers)),
        describe_model(view, adapter, saved),
        {key: plan.config[key] for key in alphas},
    )
    state = AdapterState(tensors, config, record, plan.config_files)
    return state.on_original_base(initial) if (initial := history.initial_factors(adapter)) else state


def _computed(view: ModelView, plan: AdapterPlan, live: Mapping[str, HostTensor]) -> dict[str, HostTensor]:
    """What PEFT derives at save time: a prompt encoder's output, AdaLoRA's slices, VB-LoRA's top k."""
    # NaN, so that what a hook makes of a tensor that was not gathered is refused.
    tensors = view.plan.placeholders(math.nan if plan.is_hooked else 0)
    # An encoder runs where the live one does, so that it rounds alike.
    runs_encoder = view.model.peft_config[plan.name].is_prompt_learning
    for name in plan.needs:
        on_device = runs_encoder and name.startswith("prompt_encoder.") and math.prod(live[name].shape)
        tensors[name] = live[name].tensor().to(view.shard(name).local.device if on_device else "cpu")
    shadow = shadow_model.build(view.modules, list(view.plan.slots.values()), tensors)
    with (
        with_hooks(shadow, view.modules) if plan.is_hooked else contextlib.nullcontext(shadow.state) as state
    ):
        saved = shadow_model.file_tensors(
            shadow.model, state, plan.name, view.plan.adapter_of, plan.embeddings
        )
    return {key: HostTensor.of(tensor) for key, tensor in saved.items() if key not in plan.sources}


def write_states(transaction: Transaction, states: Mapping[Path, AdapterState], *, pickled: bool) -> None:
    """Stages each state in its folder, and commits `transaction` once all its files are proven."""
    obsolete = []
    for folder, state in states.items():
        atomic.clear_temporaries(folder)
        transaction.stage_bytes(folder / names.CONFIG, config_text(state.config))
        for name, data in state.config_files.items():
            transaction.stage_bytes(folder / name, data)
        obsolete.append(folder / names.INITIAL_WEIGHTS)
        if pickled:
            # PEFT would load an older safetensors file in place of this one.
            obsolete.append(folder / names.WEIGHTS)
        weights = folder / (names.PICKLED_WEIGHTS if pickled else names.WEIGHTS)
        stage_tensors(transaction, weights, state.tensors, state.record)
    transaction.commit()
    for path in obsolete:
        path.unlink(missing_ok=True)


def stage_tensors(
    transaction: Transaction, path: Path, tensors: Mapping[str, HostTensor], record: DigestRecord
) -> None:
    """Writes safetensors or a pickle, as the name says, and reads it back against the record's digests."""

    def prove(temporary: Path) -> None:
        if compare(record.tensors, describe_file(temporary)):
            raise fail(Code.READ_BACK_DIFFERS, "The tensors read back are not those written.", file=path)

    if path.suffix == ".safetensors":
        stage_weights(transaction, path, record, {key: tensor.data.data for key, tensor in tensors.items()})
    else:
        state_dict = OrderedDict((key, tensor.tensor()) for key, tensor in tensors.items())
        # As attributes, which torch.load restores and PEFT never sees.
        vars(state_dict).update(record.to_metadata())
        transaction.stage(path, lambda file: torch.save(state_dict, file), prove)


def load_tensors(path: Path) -> dict[str, torch.Tensor]:
    """The tensors of a safetensors file or a pickle, on the CPU."""
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    tensors: dict[str, torch.Tensor] = torch.load(path, map_location="cpu", weights_only=True)
    return tensors


def record_of(weights: Path) -> DigestRecord | None:
    return read_record(open_tensors(weights).metadata, weights)


def load_as_trained(weights: Path) -> dict[str, torch.Tensor]:
    """The tensors of an adapter's file as the model had them, before any conversion for the original base."""
    tensors, record = load_tensors(weights), record_of(weights)
    return halves(tensors)[0] if record and record.base.converted_from else tensors


def initial_factors_in(weights: Path, record: DigestRecord) -> dict[str, LazyTensor]:
    """The factors that the saved adapter's initialization took out of the base, if loading does not."""
    if record.base.initial_adapter:
        return read_initial(weights.parent, record.base.initial_adapter)
    initial = halves(load_tensors(weights))[1] if record.base.converted_from else {}
    return {key: HostTensor.of(tensor).copy().lazy() for key, tensor in initial.items()}


def halves(tensors: Mapping[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """Undoes `on_original_base`: all tensors as they were trained, and the initial factors but for zeros."""
    trained, initial = dict(tensors), {}
    for key, tensor in tensors.items():
        if (axis := rank_axis(key)) is not None:
            trained[key], first = (half.contiguous() for half in tensor.chunk(2, axis))
            initial.update({key: -first if axis else first} if first.any() else {})
    return trained, initial


def describe_file(path: Path) -> list[TensorInfo]:
    """The tensors of a safetensors file or a pickle, with digests computed from the bytes on disk."""
    if path.suffix == ".safetensors":
        return read_digests(path).tensors
    return list(describe_all({key: HostTensor.of(tensor) for key, tensor in load_tensors(path).items()}))


def convert(state: AdapterState, initial: Path) -> AdapterState:
    """For `path_initial_model_for_weight_conversion`: `initial` is the adapter's folder before training."""
    state = state.unconverted or state
    if (method := state.config["peft_type"]) != "LORA":
        raise fail(Code.BAD_ARGUMENT, f"Only a LoRA can be converted, and this is {method}.")
    weights = weights_in(initial)
    if weights is None:
        raise fail(Code.BAD_ARGUMENT, "The folder of the initial adapter holds no weights.", file=initial)
    first = {key: HostTensor.of(tensor) for key, tensor in load_as_trained(weights).items()}
    factors = [key for key in state.tensors if ".lora_A." in key or ".lora_B." in key]
    if unfit := [key for key in factors if key not in first or first[key].shape != state.tensors[key].shape]:
        message = "The initial adapter does not match the live one."
        raise fail(Code.SHAPE_MISMATCH, message, file=weights, tensors=unfit)
    if unsound := [key for key in factors if not first[key].is_sound]:
        message = "The initial adapter holds NaN or infinity."
        raise fail(Code.NOT_FINITE, message, file=weights, tensors=unsound)
    _mark_as_plain(initial / names.CONFIG)
    return state.on_original_base({key: first[key].lazy() for key in factors})


def factors_in(initial: Path | None) -> dict[str, LazyTensor]:
    """The LoRA factors of the adapter in the folder `initial`. `convert` says what is wrong with it."""
    weights = weights_in(initial) if initial else None
    tensors = load_as_trained(weights) if weights else {}
    factors = (key for key in tensors if key.endswith((".lora_A.weight", ".lora_B.weight")))
    return {key: HostTensor.of(tensors[key]).copy().lazy() for key in factors}


def _mark_as_plain(path: Path) -> None:
    """As PEFT does: loading the initial adapter must not decompose the base a second time."""
    if path.is_file():
        fields = json.loads(bounded_json.read_bytes(path))
        if fields.get("init_lora_weights") is not True:
            atomic.write_bytes(path, config_text({**fields, "init_lora_weights": True}))
