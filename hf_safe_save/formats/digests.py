"""The record that travels in a weights file's `__metadata__`. docs/reference/formats.md describes it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from hf_safe_save.errors import fail
from hf_safe_save.findings import Code, Finding, Severity
from hf_safe_save.formats import bounded_json
from hf_safe_save.formats.fingerprint import checked_fingerprint
from hf_safe_save.formats.model_record import ModelRecord, checked_model_record
from hf_safe_save.formats.tensors import BITS, TensorInfo
from hf_safe_save.storage import names
from hf_safe_save.storage.atomic import digest_of

KEY = "hf_safe_save"
VERSION = 3
# The digest of the text under KEY.
_PROOF = f"{KEY}_digest"

# Config fields that say where things came from or how to train. All others may change the arithmetic.
_DESCRIPTIVE = frozenset(
    {"adapters", "auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"}
    | {"runtime_config", "task_type", "tokenizer_name_or_path"}
)
# These only choose layers, and may choose the same in other words.
SELECTING = frozenset(
    {"exclude_modules", "layers_pattern", "layers_to_transform", "modules_to_save", "target_modules"}
    | {"target_parameters"}
)
# PEFT keeps these as sets, and writes them in any order.
_UNORDERED = frozenset({"exclude_modules", "feedforward_modules", "modules_to_save", "target_modules"})


@dataclass(frozen=True)
class BaseRecord:
    """The base model that an adapter was trained on."""

    fingerprint: dict[str, str] = field(default_factory=dict)
    # Of most of its weights: one of safetensors' names, or "quantized".
    dtype: str | None = None
    # The `init_lora_weights` that rewrote it, if loading repeats that.
    repeated_init: str | None = None
    # If loading does not, version 2 kept the initial adapter in a file beside this one. This is its digest.
    initial_adapter: str | None = None
    # The values in its config that may change what it computes, as text.
    settings: dict[str, str] = field(default_factory=dict)
    # If the file was converted for the original base: the fields of the config that training had otherwise.
    converted_from: dict[str, Any] | None = None
    # If it had been changed before training: the name of the folder to which the run wrote it.
    own_folder: str | None = None


@dataclass(frozen=True)
class DigestRecord:
    tensors: tuple[TensorInfo, ...]
    config: dict[str, Any] = field(default_factory=dict)
    base_revision: str | None = None
    base_vocabulary: int | None = None
    # Trained tensors of the base model, saved under their own names.
    base_tensors: tuple[str, ...] = ()
    # Tensors in which an infinity is not damage: masks, observers' bounds, VB-LoRA's logits.
    may_be_infinite: tuple[str, ...] = ()
    base: BaseRecord = field(default_factory=BaseRecord)
    # Why the file, on the base that it names, does not give back the model that was trained.
    caveats: tuple[Finding, ...] = ()
    model: ModelRecord | None = None
    # If `config` was given other alphas, to match the live scaling: those fields as the live config had them.
    rescaled_from: dict[str, Any] = field(default_factory=dict)
    # Of the file that it was read from. Version 1 sorted the patterns in `config`, whose order matters.
    version: int = VERSION

    def to_metadata(self) -> dict[str, str]:
        fields = {
            "version": VERSION,
            "algorithm": "xxh3_64",
            "tensors": {t.name: (t.dtype, t.shape, t.digest) for t in sorted(self.tensors)},
            "config": dict(sorted(self.config.items())),
            "base": {
                "revision": self.base_revision,
                "vocab_size": self.base_vocabulary,
                "fingerprint": dict(sorted(self.base.fingerprint.items())),
                "dtype": self.base.dtype,
                "repeated_init": self.base.repeated_init,
                "initial_adapter": self.base.initial_adapter,
                "settings": dict(sorted(self.base.settings.items())),
                "converted_from": self.base.converted_from,
                "own_folder": self.base.own_folder,
            },
            "base_tensors": sorted(self.base_tensors),
            "may_be_infinite": sorted(self.may_be_infinite),
            "caveats": [(c.code.value, c.severity.value, c.message, c.tensors) for c in self.caveats],
            "model": self.model and vars(self.model),
            "rescaled_from": self.rescaled_from,
        }
        text = json.dumps(fields, separators=(",", ":"))
        return {"format": "pt", KEY: text, _PROOF: digest_of(text.encode())}


def arithmetic_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a parsed adapter_config.json that change what the adapter computes."""
    return {
        key: sorted(value, key=str) if key in _UNORDERED and isinstance(value, list) else value
        for key, value in config.items()
        if key not in _DESCRIPTIVE and not key.endswith("dropout")
    }


def read_record(metadata: Mapping[str, str], file: object) -> DigestRecord | None:
    """None for a file that was saved without us."""
    if KEY not in metadata:
        return None
    try:
        fields = bounded_json.parse(metadata[KEY], file)
        if fields["version"] > VERSION:
            raise fail(
                Code.FORMAT_TOO_NEW,
                f"The digests have format version {fields['version']}. Upgrade hf_safe_save to check them.",
                file=file,
            )
        if _PROOF in metadata and metadata[_PROOF] != digest_of(metadata[KEY].encode()):
            raise ValueError("changed")
        tensors = tuple(
            TensorInfo(name, dtype, tuple(map(int, _listed(shape))), str(digest))
            for name, (dtype, shape, digest) in fields["tensors"].items()
        )
        if any(tensor.dtype not in BITS for tensor in tensors):
            raise ValueError("unknown type")
        record = DigestRecord(
            tensors,
            dict(fields["config"]),
            fields["base"]["revision"],
            None if fields["base"]["vocab_size"] is None else int(fields["base"]["vocab_size"]),
            _names(fields["base_tensors"]),
            _names(fields["may_be_infinite"]),
            version=1,
        )
        record = record if fields["version"] < 2 else _with_version_2(record, fields, file)
        return record if fields["version"] < 3 else _with_version_3(record, fields)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
        raise fail(
            Code.DIGESTS_UNREADABLE,
            "The digests in the file's header are unreadable, so the header changed after the save.",
            file=file,
        ) from None


def _listed(value: Any) -> list[Any]:
    """Text would pass for a list of its characters, at many times its size."""
    if not isinstance(value, list):
        raise TypeError("not a list")
    return value


def _names(value: Any) -> tuple[str, ...]:
    return tuple(map(str, _listed(value)))


def _with_version_2(record: DigestRecord, fields: dict[str, Any], file: object) -> DigestRecord:
    base = fields["base"]
    dtype, init, initial = (
        None if base[key] is None else str(base[key]) for key in ("dtype", "repeated_init", "initial_adapter")
    )
    settings = {key: str(value) for key, value in base.get("settings", {}).items()}
    known = BaseRecord(checked_fingerprint(base["fingerprint"]), dtype, init, initial, settings)
    caveats = tuple(
        Finding(Code(code), Severity(severity), str(message), str(file), _names(tensors))
        for code, severity, message, tensors in fields["caveats"]
    )
    return replace(record, base=known, caveats=caveats, version=2)


def _with_version_3(record: DigestRecord, fields: dict[str, Any]) -> DigestRecord:
    before, own = fields["base"]["converted_from"], fields["base"]["own_folder"]
    if own not in (None, names.EXPORTED_BASE) and not names.OWN_BASE.fullmatch(own):
        raise ValueError("it would lead to another folder")
    base = replace(record.base, converted_from=None if before is None else dict(before), own_folder=own)
    model = None if fields["model"] is None else checked_model_record(fields["model"])
    return replace(
        record, base=base, model=model, rescaled_from=dict(fields.get("rescaled_from", {})), version=3
    )
