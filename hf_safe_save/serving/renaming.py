"""Gives an adapter the names of the model that a server builds from the base's folder.

One language model has several names: `model.layers` alone, and `model.language_model.layers` or
`language_model.model.layers` beside a vision tower. vLLM silently skips a key that has the wrong one.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from hf_safe_save.base.stored import StoredBase
from hf_safe_save.checks import methods
from hf_safe_save.checks.adapter_config import AdapterConfig
from hf_safe_save.loading.adapters import Adapter

_PREFIX = "base_model.model."
# The parts of a name that only say what is wrapped in what.
_WRAPPERS = frozenset({"model", "language_model", "text_model", "vision_model"})


def with_served_names(adapter: Adapter, base: StoredBase) -> Adapter:
    """`adapter` as if it had been trained in the class that the base's config names.

    It stays as it is if it fits already, cannot be made to fit, or is for another task than generating text.
    """
    subject, served = adapter.subject, base.as_published()
    if served is None or not served.can_generate() or not base.model_for(subject).can_generate():
        return adapter
    paths = [path for path, _ in served.named_modules(remove_duplicate=False)]
    trained = [module for module in subject.modules if not module.endswith(".base_layer")]
    counts = Counter(map(_bare, paths))
    by_bare = {_bare(path): path for path in paths if counts[_bare(path)] == 1}
    if set(trained) <= set(paths) or not all(_bare(module) in by_bare for module in trained):
        return adapter

    def renamed(key: str) -> str:
        """The longest start of the key that names a module is replaced."""
        words = methods.in_base(key).split(".")
        for end in range(len(words), 0, -1):
            if (path := by_bare.get(_bare(".".join(words[:end])))) and key.startswith(_PREFIX):
                return _PREFIX + ".".join([path, *words[end:]])
        return key

    fields = _fields_for(adapter, {module: by_bare[_bare(module)] for module in trained})
    record = subject.record
    if record and record.model:
        # The text model's settings lie one level lower in the config of a model with a tower.
        lower = "text_config." if hasattr(served.config, "text_config") else ""
        is_moved = not any(path.startswith("text_config.") for path in record.model.config)
        edits = {(lower if is_moved else "") + path: value for path, value in record.model.config.items()}
        edits = (
            edits if lower else {path.removeprefix("text_config."): value for path, value in edits.items()}
        )
        model = replace(record.model, model_class=type(served).__name__, config=edits)
        prints = {
            methods.in_base(renamed(_PREFIX + name)): text for name, text in record.base.fingerprint.items()
        }
        record = replace(record, model=model, base=replace(record.base, fingerprint=prints, settings={}))
    tensors = {renamed(key): tensor for key, tensor in subject.tensors.items()}
    return adapter._replace(
        subject=replace(subject, tensors=tensors, config=AdapterConfig(fields), record=record),
        fields=fields,
        tensors={renamed(key): tensor for key, tensor in adapter.tensors.items()},
    )


def _fields_for(adapter: Adapter, modules: dict[str, str]) -> dict[str, Any]:
    """The config's patterns were written for the old names, so each module is now named in full."""
    config = AdapterConfig(adapter.fields)
    fields = {**adapter.fields, "auto_mapping": None}
    if fields.get("target_parameters"):
        # These are named by their endings, which stay.
        return fields
    fields.update(target_modules=list(modules.values()), layers_to_transform=None, layers_pattern=None)
    for key in fields.keys() & {"rank_pattern", "alpha_pattern"}:
        matches = {new: config.matching(key, old) for old, new in modules.items()}
        fields[key] = {new: config.mapping(key)[found[0]] for new, found in matches.items() if found}
    return fields


def _bare(path: str) -> str:
    return ".".join(word for word in path.split(".") if word not in _WRAPPERS)
