"""The order of `rank_pattern`, `alpha_pattern` and their like, in which the first match wins.

Python's dicts compare equal in any order, so whoever compares two configs has to ask here too.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from hf_safe_save.checks import methods
from hf_safe_save.checks.adapter_config import AdapterConfig
from hf_safe_save.formats.digests import DigestRecord, arithmetic_fields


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
