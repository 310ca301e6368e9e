"""How one config of a model differs from another, and making that difference again.

A field goes by its path, such as `text_config.rope_parameters`. Values are as JSON has them.
"""

from __future__ import annotations

import contextlib
import copy
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from transformers import PretrainedConfig

from hf_safe_save.formats.model_record import may_change_outputs

# These say where a model came from, or are recorded apart.
_NOT_SETTINGS = re.compile(
    r"_.*|architectures|model_type|transformers_\w+|(torch_)?dtype|quantization_config"
)
# These make transformers fetch or run code, so no record may set them.
_NAMES_CODE = re.compile(r"auto_map|custom_\w+|\w+_implementation\w*|\w*remote_code|\w*kernel(s|_config)")
# JSON has turned the keys of these into text.
_NUMBERED = ("id2label", "pruned_heads")


def fields_of(config: Any, prefix: str = "") -> dict[str, Any]:
    """All settings of a config and of its parts. One that JSON cannot hold is left out, as a file would."""
    fields = {}
    for key, value in vars(config).items():
        if isinstance(value, PretrainedConfig):
            fields.update(fields_of(value, f"{prefix}{key}."))
        elif value is None or type(value) in (bool, int, float, str):
            fields.update({prefix + key: value} if _is_setting(key) else {})
        elif _is_setting(key):
            with contextlib.suppress(TypeError, ValueError):
                fields[prefix + key] = json.loads(json.dumps(value))
    return fields


def changes_between(stored: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that `live` has added or changed. One that it has dropped counts as None."""
    changes = {path: value for path, value in live.items() if path not in stored or stored[path] != value}
    return changes | {path: None for path in stored.keys() - live.keys() if stored[path] is not None}


def places_of(config: Any, changes: Mapping[str, Any]) -> Iterator[tuple[str, Any, str, Any]]:
    """For each change that may be made to `config`: its path, the part that has the field, name and value.

    The changes come from a file. So they set data alone, and never a method or a property.
    """
    for path, value in changes.items():
        *parents, key = path.split(".")
        part = config
        for name in parents:
            part = vars(part).get(name) if isinstance(part, PretrainedConfig) else None
        if not (isinstance(part, PretrainedConfig) and key.isidentifier() and _is_setting(key)):
            continue
        if key not in vars(part) and callable(getattr(type(part), key, None)):
            continue
        if key in _NUMBERED and isinstance(value, dict):
            value = {int(number): entry for number, entry in value.items()}
        yield path, part, key, copy.deepcopy(value)


def apply_changes(config: Any, changes: Mapping[str, Any]) -> Any:
    """Changes `config` in place, and gives it."""
    for _, part, key, value in places_of(config, changes):
        setattr(part, key, value)
    return config


def is_vocabulary(path: str) -> bool:
    """Whether resizing the embeddings sets this field, after the stored ones were loaded."""
    return path.rpartition(".")[2] == "vocab_size"


def computing_settings(fields: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Each single value that may change what the model computes, as text, to tell two runs' models apart."""
    settings = {}
    for key, value in fields.items():
        name = key.rpartition(".")[2]
        if not _is_setting(name) or not may_change_outputs(name):
            continue
        if isinstance(value, dict):
            settings.update(computing_settings(value, f"{prefix}{key}."))
        else:
            settings[prefix + key] = repr(float(value) if type(value) is int else value)[:100]
    return settings


def plain_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Those fields of a generation or quantization config that are settings, and that JSON can hold."""
    kept = {}
    for key, value in fields.items():
        with contextlib.suppress(TypeError, ValueError):
            # The kind of cache names no code.
            if key == "cache_implementation" or _is_setting(key):
                kept[key] = json.loads(json.dumps(value))
    return kept


def _is_setting(key: str) -> bool:
    return not (_NOT_SETTINGS.fullmatch(key) or _NAMES_CODE.fullmatch(key))
