"""What adapter_config.json says about the tensors, what is wrong with it, and whether two configs agree.

A config may have been edited by hand, so no field is trusted to have its usual type. In `rank_pattern` and
its like the first match wins, while dicts compare equal in any order: compare configs with `same_arithmetic`.
"""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from hf_safe_save.checks import methods
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code, Finding, error, warning
from hf_safe_save.formats.bounded_json import is_number
from hf_safe_save.formats.digests import DigestRecord, arithmetic_fields

MAX_PATTERN_SECONDS = 5
# As errors, these say that the config is wrong, and nothing against the tensors.
WRONG_CONFIG = frozenset({Code.CONFIG_INVALID, Code.RANK_MISMATCH, Code.ALPHA_ZERO, Code.TENSORS_UNEXPECTED})
# A model of transformers, or a wrapper around one.
_FAMILIAR_PACKAGES = ("transformers.", "peft.", "trl.", "torch.nn.parallel.")
_MAX_WORDS = 64
_MAX_UNROLLED = 100_000
_COUNTED_REPEAT = re.compile(r"(\)?)\{0*(\d{1,9})")
_PLAIN = re.compile(r"[\w.]+")
_LAYER = re.compile(r"\.(\d{1,9})(?=\.)")
_TASKS = ("CAUSAL_LM", "FEATURE_EXTRACTION", "QUESTION_ANS", "SEQ_2_SEQ_LM", "SEQ_CLS", "TOKEN_CLS")


@dataclass
class AdapterConfig:
    """The fields of adapter_config.json, and PEFT's rules for which modules they select."""

    fields: dict[str, Any] = field(default_factory=dict)
    _seconds_matching: float = 0
    _entries: dict[str, tuple[dict[str, int], list[str]]] = field(default_factory=dict)

    @cached_property
    def method(self) -> str | None:
        return self.text("peft_type")

    @cached_property
    def prefix(self) -> str | None:
        """Without a config, LoRA's tensors are still recognized."""
        return methods.PREFIXES.get(self.method or "LORA")

    @cached_property
    def names_transformers_model(self) -> bool:
        """Whether the base is known to be a model of transformers, whose module names are conventional."""
        mapping = self.mapping("auto_mapping")
        if mapping:
            return str(mapping.get("parent_library")).startswith(_FAMILIAR_PACKAGES)
        return bool(self.text("base_model_name_or_path") or self.text("task_type"))

    def text(self, key: str) -> str | None:
        value = self.fields.get(key)
        return value if isinstance(value, str) and value else None

    def number(self, key: str) -> int | None:
        value = self.fields.get(key)
        return value if type(value) is int else None

    def names(self, key: str) -> list[str]:
        value = self.fields.get(key)
        return [name for name in value if isinstance(name, str)] if isinstance(value, list) else []

    def mapping(self, key: str) -> dict[str, Any]:
        value = self.fields.get(key)
        return value if isinstance(value, dict) else {}

    def mentions(self, word: str) -> bool:
        """Whether the user selected modules by a name with `word` in it."""
        return word in self._words

    @cached_property
    def _words(self) -> set[str]:
        keys = ("target_modules", "target_parameters", "modules_to_save", "exclude_modules")
        return set(re.findall(r"\w+", " ".join(str(self.fields.get(key)) for key in keys)))

    def matching(self, key: str, module: str) -> list[str]:
        """The entries of `rank_pattern` or its like that match `module`, in the config's order."""
        if key not in self._entries:
            places = {entry: at for at, entry in enumerate(self.mapping(key))}
            # EVA writes a plain name for each module, so those are looked up and not tried one by one.
            self._entries[key] = places, [entry for entry in places if not _PLAIN.fullmatch(entry)]
        places, patterns = self._entries[key]
        words = module.split(".")
        endings = (".".join(words[start:]) for start in range(len(words))[-_MAX_WORDS:]) if places else ()
        found = {ending for ending in endings if ending in places}
        found |= {entry for entry in patterns if self._matches(rf"(.*\.)?({entry})$", module)}
        return sorted(found, key=places.__getitem__)

    def ranks_of(self, module: str) -> set[int]:
        """The first match wins. Older releases of PEFT pass over one that matches only the whole name."""
        entries = self.matching("rank_pattern", module)
        older = [e for e in entries if self._matches(rf".*\.({e})$", module)] if len(entries) > 1 else []
        ranks = [self.fields["rank_pattern"][entry] for entry in entries[:1] + older[:1]]
        return {rank for rank in ranks or [self.fields.get("r")] if type(rank) is int}

    def targets(self, module: str) -> bool:
        """Whether PEFT would adapt a module of this name."""
        if any(
            re.search(rf"(^|\.){re.escape(name)}($|\.)", module) for name in self.names("modules_to_save")
        ):
            return False
        return self.names_target(module) and self.is_in_layers(module, all)

    def names_target(self, module: str) -> bool:
        return not self._selects("exclude_modules", module) and self._selects("target_modules", module)

    def is_in_layers(self, module: str, by: Callable[[Iterable[bool]], bool]) -> bool:
        """Which of a name's indices counts depends on the release of PEFT: `by` is `any` or `all`."""
        if self.text("target_modules") or module in self.names("target_modules") or not self.layers:
            return True
        indices = _LAYER.findall(f".{module}")
        return bool(indices) and by(int(index) in self.layers for index in indices)

    @cached_property
    def layers(self) -> frozenset[int]:
        value = self.fields.get("layers_to_transform")
        return frozenset(n for n in (value if isinstance(value, list) else [value]) if type(n) is int)

    def _selects(self, key: str, module: str) -> bool:
        if pattern := self.text(key):
            return (key, pattern) == ("target_modules", "all-linear") or self._matches(pattern, module)
        return any(module == name or module.endswith(f".{name}") for name in self.names(key))

    def _matches(self, pattern: str, text: str) -> bool:
        # Unlike `re`, it can give up on a pattern that would take years.
        import regex  # type: ignore[import-untyped,unused-ignore]

        if _unrolled_length(pattern) > _MAX_UNROLLED:
            raise fail(
                Code.OVER_LIMIT, "A regular expression in the config is too long or repeats too often."
            )
        started = time.process_time()
        try:
            if (left := MAX_PATTERN_SECONDS - self._seconds_matching) <= 0:
                raise TimeoutError
            return regex.fullmatch(pattern, text, timeout=left) is not None
        except (TimeoutError, MemoryError):
            message = f"Matching the config's regular expressions takes over {MAX_PATTERN_SECONDS} seconds."
            raise fail(Code.OVER_LIMIT, message) from None
        except (regex.error, RecursionError, OverflowError, ValueError, KeyError):
            raise fail(
                Code.CONFIG_INVALID, f"The config's {pattern[:200]} is no regular expression."
            ) from None
        finally:
            self._seconds_matching += time.process_time() - started


def _unrolled_length(pattern: str) -> int:
    """An upper bound. Compiling writes out each counted repeat, and repeats of groups multiply."""
    counts = [(bool(group), max(1, int(n))) for group, n in _COUNTED_REPEAT.findall(pattern[:_MAX_UNROLLED])]
    of_groups = [n for is_group, n in counts if is_group and n > 1][:20]
    return (len(pattern) + sum(n for is_group, n in counts if not is_group)) * math.prod(of_groups)


def check_fields(config: AdapterConfig, file: object) -> list[Finding]:
    """Fields with which PEFT fails to load the adapter."""
    fields, wrong = config.fields, []
    if config.method is None:
        wrong.append("it has no peft_type")
    elif not re.fullmatch(r"[A-Z][A-Z0-9_]*", config.method):
        wrong.append(f"peft_type is {config.method!r:.60}, which is not spelled as PEFT spells its methods")
    if config.method in ("LORA", "LORAPLUS"):
        if "r" in fields and (config.number("r") or 0) < 1:
            wrong.append("r is not a positive whole number")
        numbers = {key: fields.get(key, 0) for key in ("lora_alpha", "lora_dropout")}
        wrong += [f"{key} is not a number" for key, value in numbers.items() if not is_number(value)]
        patterns = {key: fields.get(key, {}) for key in ("rank_pattern", "alpha_pattern")}
        wrong += [f"{key} is not a mapping" for key, value in patterns.items() if not isinstance(value, dict)]
        if fields.get("bias", "none") not in ("none", "all", "lora_only"):
            wrong.append("bias is not none, all or lora_only")
        if not isinstance(fields.get("target_modules"), (str, list, type(None))):
            wrong.append("target_modules is neither a list nor a pattern")
    if wrong:
        message = f"PEFT cannot use the config: {', and '.join(wrong)}. It was probably edited by hand."
        return [error(Code.CONFIG_INVALID, message, file=file)]
    if (task := fields.get("task_type")) is not None and task not in _TASKS:
        # Older releases take it for no task, so it may be from a good run.
        message = f"task_type is {task!r:.60}, which PEFT 0.22 refuses. It knows {', '.join(_TASKS)}."
        return [warning(Code.CONFIG_INVALID, message, file=file)]
    return []


def check_method(config: AdapterConfig, file: object) -> list[Finding]:
    method = config.method
    if not (method and method.isupper()) or method in {*methods.PREFIXES, *methods.PROMPT_METHODS}:
        return []
    message = f"peft_type is {method!r:.60}. Unless a later PEFT or your own code adds it, it will not load."
    return [warning(Code.CONFIG_INVALID, message, file=file)]


def check_alpha(config: AdapterConfig, file: object) -> list[Finding]:
    if config.method not in methods.LORA_METHODS:
        return []
    if "lora_alpha" not in config.fields:
        message = "The config has no lora_alpha, so PEFT will take 8. Add the value that training used."
        return [warning(Code.CONFIG_INVALID, message, file=file)]
    if config.fields["lora_alpha"] == 0 and not config.mapping("alpha_pattern"):
        message = (
            "lora_alpha is 0, which multiplies the whole adapter by zero. The tensors cannot tell the right "
            "value: take it from the training script."
        )
        return [error(Code.ALPHA_ZERO, message, file=file)]
    return []


def reordered_fields(first: Mapping[str, Any], second: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    """The patterns that two configs have in different orders, so that some layer gets another value.

    `keys` are those of the adapter's file.
    """
    one, other = AdapterConfig(dict(first)), AdapterConfig(dict(second))
    shuffled = [f for f in _patterns(one) if first[f] == second.get(f) and list(first[f]) != list(second[f])]
    layers = _layers(one, keys) if shuffled else ()
    return [
        field
        for field in shuffled
        if any(_values(one, field, layer)[:1] != _values(other, field, layer)[:1] for layer in layers)
    ]


def fields_whose_order_matters(fields: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    """The patterns in which entries with different values match the same layer."""
    config = AdapterConfig(dict(fields))
    layers = _layers(config, keys)
    return [
        field
        for field in _patterns(config)
        if any(
            v != values[0] for layer in layers for values in [_values(config, field, layer)] for v in values
        )
    ]


def lost_orders(record: DigestRecord, fields: Mapping[str, Any]) -> list[str]:
    """The patterns whose order matters, and that a record of version 1 has sorted and `fields` lacks."""
    keys = [tensor.name for tensor in record.tensors]
    ordered = fields_whose_order_matters(record.config, keys) if record.version == 1 else []
    return [field for field in ordered if fields.get(field) != record.config[field]]


def same_arithmetic(first: Mapping[str, Any], second: Mapping[str, Any], keys: Iterable[str]) -> bool:
    """Whether the tensors with these `keys` compute the same under both configs."""
    return arithmetic_fields(first) == arithmetic_fields(second) and not reordered_fields(first, second, keys)


def _patterns(config: AdapterConfig) -> list[str]:
    return [field for field in config.fields if field.endswith("_pattern") and len(config.mapping(field)) > 1]


def _values(config: AdapterConfig, field: str, layer: str) -> list[Any]:
    return [config.fields[field][entry] for entry in config.matching(field, layer)]


def _layers(config: AdapterConfig, keys: Iterable[str]) -> set[str]:
    """The names that PEFT matches patterns against: a module's, or that of a parameter in it."""
    parts = filter(None, (methods.split(key, config.prefix) for key in keys))
    modules = {methods.in_base(found.module).replace(".base_layer", "") for found in parts}
    targets = config.names("target_parameters")
    return modules | {
        parameter
        for module in modules
        for target in targets
        if f".{(parameter := module + '.' + target.rpartition('.')[2])}".endswith(f".{target}")
    }
