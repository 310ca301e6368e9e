"""Writes the two files of the plainest LoRA: one rank, a scaling of one, and nothing but its factors."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_safe_save.base.keys import KeyMap
from hf_safe_save.distributed.host_memory import HostTensor, describe_all
from hf_safe_save.formats.adapter_config import config_text
from hf_safe_save.formats.digests import BaseRecord, DigestRecord, arithmetic_fields
from hf_safe_save.formats.fingerprint import FLOATS, in_fixed_shuffle, stored_sample, thinned, to_text
from hf_safe_save.formats.model_record import ModelRecord
from hf_safe_save.formats.safetensors import stage_weights
from hf_safe_save.formats.tensors import adapter_digest
from hf_safe_save.formats.weights import model_weights_in
from hf_safe_save.loading.adapters import Adapter
from hf_safe_save.serving.splitting import SplitWeights
from hf_safe_save.storage import atomic, names

# For any other task PEFT would look for a head in the file, and the head is now the base's.
_HEADLESS_TASKS = ("CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION")
# So many tensors of a new base are in its fingerprint.
_SAMPLED = 16


def write_plain_adapter(
    folder: Path, weights: SplitWeights, source: Adapter, rank: int, base_name: str, has_new_base: bool
) -> str:
    """Gives the digest of what it wrote. `source` is the adapter that is exported."""
    outline, task = weights.base.outline, source.fields.get("task_type")
    is_same_base = base_name == source.fields.get("base_model_name_or_path")
    # Only fields that every release of PEFT knows.
    fields: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": task if task in _HEADLESS_TASKS else None,
        "auto_mapping": {
            "base_model_class": type(outline).__name__,
            "parent_library": type(outline).__module__,
        },
        "base_model_name_or_path": base_name,
        "revision": source.fields.get("revision") if is_same_base else None,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": weights.has_conv1d,
        "target_modules": _targets(weights),
    }
    tensors = {
        f"base_model.model.{module}.lora_{letter}.weight": HostTensor.of(factor.contiguous())
        for module, factors in weights.factors.items()
        for letter, factor in zip("AB", factors.padded(rank), strict=True)
    }
    prints = _fingerprint(folder / names.EXPORTED_BASE, weights) if has_new_base else None
    record = replace(
        _origin(source, outline, prints),
        tensors=describe_all(tensors),
        config=arithmetic_fields(fields),
    )
    record = record if is_same_base else replace(record, base_revision=None)
    with atomic.Transaction() as transaction:
        data = {key: tensor.lazy().read() for key, tensor in tensors.items()}
        stage_weights(transaction, folder / names.WEIGHTS, record, data)
        transaction.stage_bytes(folder / names.CONFIG, config_text(fields))
        transaction.commit()
    return adapter_digest(record.tensors)


def _fingerprint(new_base: Path, weights: SplitWeights) -> dict[str, str]:
    """Samples of the new base, first of what sets it apart, so that the original is not taken for it."""
    files = model_weights_in(new_base)
    keys = KeyMap(files, weights.base.outline, weights.base.tensors).plain
    ordered = dict.fromkeys([*in_fixed_shuffle(weights.moved), *in_fixed_shuffle(keys)])
    chosen = [name for name in ordered if name in keys and files[keys[name]].dtype in FLOATS][:_SAMPLED]
    return {name: to_text(thinned(stored_sample(files[keys[name]]))) for name in chosen}


def _origin(source: Adapter, outline: Any, new_base: dict[str, str] | None) -> DigestRecord:
    """What the export's digests say of its base. `new_base` is the fingerprint of a new one."""
    old = source.subject.record or DigestRecord(())
    model = replace(old.model or ModelRecord(""), adapter="default", saved=["default"], active=["default"])
    model = replace(model, model_class=type(outline).__name__)
    if new_base is not None:
        # The new base has these built in.
        model = replace(model, config={}, set_late=[], vocab_size=None, quantization=None)
        return DigestRecord((), base=BaseRecord(new_base, own_folder=names.EXPORTED_BASE), model=model)
    base = BaseRecord(old.base.fingerprint, old.base.dtype, settings=old.base.settings)
    return DigestRecord(
        (), base_revision=old.base_revision, base_vocabulary=old.base_vocabulary, base=base, model=model
    )


def _targets(weights: SplitWeights) -> list[str]:
    """The modules' last names, unless those would select others too."""
    outline = weights.base.outline
    # PEFT takes a single expert's last name, after the path of the stack, to mean that stack.
    modules = {f"{weights.stacks[m]}.{_last(m)}" if m in weights.stacks else m for m in weights.factors}
    short = set(map(_last, modules))
    paths = (path for path, _ in (*outline.named_modules(), *outline.named_parameters()))
    return sorted(short if {path for path in paths if _last(path) in short} == modules else modules)


def _last(path: str) -> str:
    return path.rpartition(".")[2]
