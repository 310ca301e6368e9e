"""One adapter as its folder holds it: made from gathered tensors, perhaps converted, and written.

Only writers come here, and only `make_state` looks at the live model.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from hf_safe_save.adapter import shadow_model
from hf_safe_save.adapter.plan import AdapterPlan
from hf_safe_save.adapter.shadow_model import PEFT_PREFIX
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.adapter.warnings import base_record, caveats_of
from hf_safe_save.checks.proof import compare
from hf_safe_save.distributed.host_memory import HostTensor, describe_all, dtype_name
from hf_safe_save.errors import fail, failure
from hf_safe_save.findings import Code
from hf_safe_save.formats import bounded_json
from hf_safe_save.formats.adapter_config import config_text
from hf_safe_save.formats.digests import DigestRecord, arithmetic_fields
from hf_safe_save.formats.safetensors import read_digests, stage_weights
from hf_safe_save.formats.tensors import LazyTensor, TensorInfo, adapter_digest, described
from hf_safe_save.recovery.conversion import converted, converted_record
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
    # The factors that were taken out of the base, if loading does not take them out again.
    initial: Mapping[str, LazyTensor] = field(default_factory=dict)
    # By name, what a subclass of PEFT's config writes beside it.
    config_files: Mapping[str, bytes] = field(default_factory=dict)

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

    def on_original_base(self, initial: Mapping[str, LazyTensor] | None = None) -> AdapterState:
        """A LoRA whose initialization took the factors `initial` out of its base, as a plain one.

        PEFT's own conversion loads a second adapter into the live model, which sharding does not allow.
        """
        if initial is None and not self.initial:
            return self
        before = {key: tensor.lazy() for key, tensor in self.tensors.items()}
        after, config = converted(before, self.config, self.initial if initial is None else initial)
        changed = {key: HostTensor.read(lazy) for key, lazy in after.items() if lazy is not before[key]}
        tensors = self.tensors | changed
        record = converted_record(self.record, describe_all(tensors), config)
        return AdapterState(tensors, config, record, config_files=self.config_files)


def make_state(
    view: ModelView, adapter: str, live: Mapping[str, HostTensor], buffers: list[str]
) -> AdapterState:
    """Names tensors as PEFT does. `live` has those that the adapter needs and `buffers`, by live name."""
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
    record = DigestRecord(
        describe_all(tensors),
        arithmetic_fields(plan.config),
        getattr(getattr(view.model, "config", None), "_commit_hash", None) or plan.config.get("revision"),
        view.history.base_vocabulary,
        (*plan.base_keys, *buffer_keys),
        tuple(key for key, name in (plan.sources | buffer_keys).items() if view.may_be_infinite(name)),
        base_record(view, adapter),
        tuple(caveats_of(view, adapter, buffers)),
    )
    known = view.history.base
    initial = known.initial if known and record.base.initial_adapter else {}
    return AdapterState(tensors, plan.config, record, initial, plan.config_files)


def _computed(view: ModelView, plan: AdapterPlan, live: Mapping[str, HostTensor]) -> dict[str, HostTensor]:
    """What PEFT derives at save time: a prompt encoder's output, AdaLoRA's slices, VB-LoRA's top k."""
    tensors = view.plan.placeholders()
    # An encoder runs where the live one does, so that it rounds alike.
    runs_encoder = view.model.peft_config[plan.name].is_prompt_learning
    for name in plan.needs:
        on_device = runs_encoder and name.startswith("prompt_encoder.") and math.prod(live[name].shape)
        tensors[name] = live[name].tensor().to(view.shard(name).local.device if on_device else "cpu")
    shadow = shadow_model.build(view.modules, list(view.plan.slots.values()), tensors)
    saved = shadow_model.file_tensors(shadow, plan.name, view.plan.adapter_of, plan.embeddings)
    return {key: HostTensor.of(tensor) for key, tensor in saved.items() if key not in plan.sources}


def write_states(transaction: Transaction, states: Mapping[Path, AdapterState], *, pickled: bool) -> None:
    """Stages each state in its folder, and commits `transaction` once all its files are proven."""
    obsolete = []
    for folder, state in states.items():
        atomic.clear_temporaries(folder)
        transaction.stage_bytes(folder / names.CONFIG, config_text(state.config))
        for name, data in state.config_files.items():
            transaction.stage_bytes(folder / name, data)
        if state.initial:
            record = DigestRecord(described(state.initial), state.record.config)
            factors = {key: factor.read() for key, factor in state.initial.items()}
            stage_weights(transaction, folder / names.INITIAL_WEIGHTS, record, factors)
        else:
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
        state_dict = {key: tensor.tensor() for key, tensor in tensors.items()}
        transaction.stage(path, lambda file: torch.save(state_dict, file), prove)


def load_tensors(path: Path) -> dict[str, torch.Tensor]:
    """The tensors of a safetensors file or a pickle, on the CPU."""
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    tensors: dict[str, torch.Tensor] = torch.load(path, map_location="cpu", weights_only=True)
    return tensors


def describe_file(path: Path) -> list[TensorInfo]:
    """The tensors of a safetensors file or a pickle, with digests computed from the bytes on disk."""
    if path.suffix == ".safetensors":
        return read_digests(path).tensors
    return list(describe_all({key: HostTensor.of(tensor) for key, tensor in load_tensors(path).items()}))


def convert(state: AdapterState, initial: Path) -> AdapterState:
    """For `path_initial_model_for_weight_conversion`: `initial` is the adapter's folder before training."""
    if (method := state.config["peft_type"]) != "LORA":
        raise fail(Code.BAD_ARGUMENT, f"Only a LoRA can be converted, and this is {method}.")
    weights = weights_in(initial)
    if weights is None:
        raise fail(Code.BAD_ARGUMENT, "The folder of the initial adapter holds no weights.", file=initial)
    first = {key: HostTensor.of(tensor) for key, tensor in load_tensors(weights).items()}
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
    tensors = load_tensors(weights) if weights else {}
    factors = (key for key in tensors if key.endswith((".lora_A.weight", ".lora_B.weight")))
    return {key: HostTensor.of(tensors[key]).copy().lazy() for key in factors}


def _mark_as_plain(path: Path) -> None:
    """As PEFT does: loading the initial adapter must not decompose the base a second time."""
    if path.is_file():
        fields = json.loads(bounded_json.read_bytes(path))
        if fields.get("init_lora_weights") is not True:
            atomic.write_bytes(path, config_text({**fields, "init_lora_weights": True}))
