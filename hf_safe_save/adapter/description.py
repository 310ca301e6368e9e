"""Describes the live model for its adapters' files, so that a new process can build it again.

Any rank may call this by itself. It starts no collective, and asks no server.
"""

from __future__ import annotations

import copy
import json
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_safe_save.adapter.base_model import base_model_of, base_paths
from hf_safe_save.adapter.history import StoredConfig
from hf_safe_save.adapter.peft_root import is_pefts, modules_of, plain_class
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.base import building, settings
from hf_safe_save.base.finding import BaseName, base_of
from hf_safe_save.formats.bounded_json import read_object
from hf_safe_save.formats.model_record import ModelRecord
from hf_safe_save.storage import names

Traits = dict[tuple[str, str], Any]


def describe_model(view: ModelView, adapter: str, saved: list[str]) -> ModelRecord:
    """`saved` are the adapters that go into the same folder, this one among them."""
    base, active = base_model_of(view.model), view.active_adapters()
    if base is None:
        # X-LoRA keeps the base elsewhere, and loads its experts itself.
        return ModelRecord("", adapter=adapter, saved=[adapter], active=[adapter])
    name = plain_class(base).__name__
    if not isinstance(base, PreTrainedModel):
        return ModelRecord(name, adapter=adapter, saved=saved, active=active)
    changes, late = config_changes(view, adapter)
    # One that was set on the PeftModel comes first, as in its `generate`.
    generation = getattr(view.model, "generation_config", None)
    quantization = getattr(base.config, "quantization_config", None)
    if hasattr(quantization, "to_dict"):
        quantization = quantization.to_dict()  # type: ignore[union-attr]
    return ModelRecord(
        name,
        changes,
        late,
        settings.plain_fields(generation.to_diff_dict()) if generation is not None else None,
        view.plan.embedding_rows,
        *_types(view, base),
        _spelled(view.plan.tables_dtype),
        json.loads(json.dumps(quantization, default=str)) if isinstance(quantization, dict) else None,
        getattr(base.config, "_attn_implementation", None) == "eager",
        adapter,
        saved,
        active,
    )


def base_names(view: ModelView, adapter: str) -> list[BaseName]:
    """What the adapter's base may be found as: by the name in its saved config, or as it was loaded."""
    if own := view.history.own_base:
        return [BaseName(own)]
    base = base_model_of(view.model)
    commit = getattr(getattr(base, "config", None), "_commit_hash", None)
    named, loaded = base_of(view.plan.adapters[adapter].config), getattr(base, "name_or_path", None)
    if named and named.name == loaded and named.revision is None:
        named = named._replace(commit=commit)
    return [name for name in (named, BaseName(str(loaded), commit) if loaded else None) if name]


def stored_config(view: ModelView, adapter: str) -> StoredConfig | None:
    """The config in the base's folder or in the Hub's cache. None if this machine has none."""
    candidates, known = tuple(base_names(view, adapter)), view.history.stored_configs
    if candidates not in known:
        folder = next(filter(None, (name.find() for name in candidates)), None)
        known[candidates] = _read_config(base_model_of(view.model), folder) if folder else None
    return known[candidates]


def config_changes(view: ModelView, adapter: str) -> tuple[dict[str, Any], list[str]]:
    """How the live config differs from the stored one, and which of those fields were set too late to count.

    Without a stored one, every field is a difference.
    """
    base, stored = base_model_of(view.model), stored_config(view, adapter)
    changes = settings.changes_between(stored.fields if stored else {}, settings.fields_of(base.config))
    changes = dict(sorted(changes.items()))
    # The Trainer sets this one in every run, and no model reads it when it is built.
    if stored is None or changes.keys() <= {"use_cache"}:
        return changes, []
    if (key := json.dumps(changes)) not in stored.set_late:
        stored.set_late[key] = _set_late(base, stored.config, changes)
    return changes, stored.set_late[key]


def building_config(view: ModelView, adapter: str) -> Any:
    """The config from which the live base's class builds the live base."""
    changes, late = config_changes(view, adapter)
    if (stored := stored_config(view, adapter)) is None:
        return copy.deepcopy(base_model_of(view.model).config)
    return _changed(stored.config, changes, late)


def _read_config(base: Any, folder: Path) -> StoredConfig | None:
    try:
        with building.undisturbed():
            config = type(base.config).from_pretrained(folder)
    except Exception:  # It is no transformers model, or its class refuses the file.
        return None
    return StoredConfig(folder, config, settings.fields_of(config), read_object(folder / names.MODEL_CONFIG))


def _changed(config: Any, changes: Mapping[str, Any], without: Collection[str]) -> Any:
    kept = {path: value for path, value in changes.items() if path not in without}
    return settings.apply_changes(copy.deepcopy(config), kept)


def _set_late(base: Any, stored: Any, changes: Mapping[str, Any]) -> list[str]:
    """Scripts edit `model.config` after loading, when modules have already taken what they need from it.

    A model that is built with such a field is another model. So the live modules decide, and not the config.
    """
    live = _traits(base)

    def misfits(late: Collection[str]) -> set[tuple[str, str]]:
        try:
            built = _traits(building.build(plain_class(base), _changed(stored, changes, late)))
        except Exception:  # Such as a padding token beyond the vocabulary.
            return set(live)
        return {key for key in live.keys() & built.keys() if not _are_alike(live[key], built[key])}

    late: list[str] = []
    # What differs with the stored config too is the script's doing, such as gradient checkpointing.
    if not (found := misfits([])) or found <= misfits(changes):
        return late
    for path in changes:
        if not settings.is_vocabulary(path) and (fewer := misfits([*late, path])) < found:
            late, found = [*late, path], fewer
    return late


def _traits(model: Any) -> Traits:
    """What each module of the base has from the config: class, parameters, attributes, tables like rope's."""
    modules, traits = modules_of(model), Traits()
    paths = zip(modules, base_paths(modules), strict=True)
    own = [(module, path) for module, path in paths if path is not None and not is_pefts(type(module))]
    uses = Counter(id(parameter) for module, _ in own for parameter in module._parameters.values())
    for module, path in own:
        traits[path, "class"] = plain_class(module).__name__
        traits[path, "is tied"] = {n: uses[id(p)] > 1 for n, p in module._parameters.items() if p is not None}
        for name, value in vars(module).items():
            if (value is None or type(value) in (bool, int, float, str)) and not name.startswith("_"):
                traits[path, name] = value
        if module._non_persistent_buffers_set and not (module._parameters or module._modules):
            traits.update({(path, name): table for name, table in _tables(module).items()})
    return traits


def _tables(module: Any) -> dict[str, torch.Tensor]:
    if any(table is not None and table.is_meta for table in module._buffers.values()):
        try:
            with building.undisturbed(), torch.device("cpu"):
                module = type(module)(config=module.config)
        except Exception:  # It is not made from a config alone.
            return {}
    return {name: table for name, table in module._buffers.items() if table is not None and table.ndim == 1}


def _are_alike(live: Any, built: Any) -> bool:
    if not (isinstance(live, torch.Tensor) and isinstance(built, torch.Tensor)):
        return type(live) is not torch.Tensor and type(built) is not torch.Tensor and bool(live == built)
    # A backend may have cast the live one.
    return live.shape == built.shape and torch.allclose(live.float().cpu(), built.float(), 2**-7, 1e-7)


def _types(view: ModelView, base: Any) -> tuple[str | None, str | None]:
    """The type in which to load the base, and the wider one to which the script or a backend then cast it."""
    live, known = view.plan.base_dtype, view.history.base
    loaded = known.rounded_to if known else None
    if getattr(base.config, "quantization_config", None) is not None:
        # Quantized weights keep this one, whatever the others were cast to.
        loaded = getattr(base.config, building.dtype_field(base.config), None)
    if live is None:
        return None, None
    if isinstance(loaded, torch.dtype) and loaded.itemsize < live.itemsize:
        return _spelled(loaded), _spelled(live)
    return _spelled(live), None


def _spelled(dtype: torch.dtype | None) -> str | None:
    return str(dtype).removeprefix("torch.") if dtype else None
