"""Which adapter_config.json a rebuilt adapter gets. No field is ever guessed."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hf_safe_save.checks import methods
from hf_safe_save.checks.adapter_config import (
    WRONG_CONFIG,
    AdapterConfig,
    check_alpha,
    check_fields,
    lost_orders,
)
from hf_safe_save.checks.keys import parse_key
from hf_safe_save.checks.subject import BaseHint
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code, Finding, errors_in, note, sample, warning
from hf_safe_save.formats.adapter_config import read_config
from hf_safe_save.formats.tensors import LazyTensor
from hf_safe_save.storage import names
from hf_safe_save.verification.adapter import Examined


class ChosenConfig(NamedTuple):
    fields: dict[str, Any]
    origin: Finding


def given_config(path: Path) -> ChosenConfig:
    path = path / names.CONFIG if path.is_dir() else path
    fields, problem = read_config(path)
    if problems := [problem] if fields is None and problem else _problems(fields or {}, path):
        reason = problems[0].message if path.exists() else "There is no such file."
        raise fail(Code.BAD_ARGUMENT, f"The config that was given cannot be used. {reason}", file=path)
    return ChosenConfig(
        fields or {}, note(Code.RECOVERED, "The config is the one that was given.", file=path)
    )


def own_config(damaged: Examined) -> ChosenConfig | None:
    """None when the folder has no config that can be trusted."""
    path, fields = damaged.folder / names.CONFIG, damaged.config.fields
    errors = {finding.code for finding in errors_in(damaged.findings)}
    is_wrong = not fields or bool(errors & WRONG_CONFIG) or bool(_problems(fields, path))
    record = damaged.record
    if is_wrong and record and "peft_type" in record.config and not lost_orders(record, fields):
        message = "The fields that change the arithmetic were restored from the record in the weights file."
        if not fields:
            message += " It has no base_model_name_or_path, task_type or dropout: add what you need."
        # Version 1 sorted the patterns, so the folder's own order is the better one.
        own = {k for k, v in fields.items() if isinstance(v, dict) and v == record.config.get(k)}
        restored = {k: v for k, v in record.config.items() if record.version > 1 or k not in own}
        # The record lacks the fields that change no output, such as the dropout.
        unusable = [k for k, v in fields.items() if k not in restored and _problems(restored | {k: v}, path)]
        if unusable:
            message += f" PEFT cannot use the config's {sample(unusable)}, which was left out."
        kept = {key: value for key, value in fields.items() if key not in unusable}
        report = note if fields and not unusable else warning
        return ChosenConfig(kept | restored, report(Code.RECOVERED, message, file=damaged.weights))
    if is_wrong:
        return None
    mended = ", written again as plain JSON in UTF-8" if Code.CONFIG_UNREADABLE in errors else ""
    return ChosenConfig(fields, note(Code.RECOVERED, f"The config is the folder's own{mended}.", file=path))


def config_beside(folder: Path) -> ChosenConfig | None:
    path = folder / names.CONFIG
    fields = read_config(path).fields
    if not fields or _problems(fields, path):
        return None
    return ChosenConfig(fields, note(Code.RECOVERED, "The config came from beside the weights.", file=path))


def implied_fields(tensors: Mapping[str, LazyTensor]) -> str | None:
    """What the tensors say about the config that is missing."""
    for method, prefix in sorted(methods.PREFIXES.items(), key=lambda entry: entry[0] != "LORA"):
        config = AdapterConfig({"peft_type": method})
        parts: dict[methods.KeyParts, tuple[int, ...]] = {}
        others = set()
        for key, tensor in tensors.items():
            name = parse_key(key, config, BaseHint()).name
            if found := methods.split(name, prefix):
                parts[found] = tensor.shape
            else:
                others.add((".modules_to_save." in key, name.rpartition(".")[0].rpartition(".")[2]))
        if parts:
            return _describe(method, parts, others, has_base=any(".base_layer." in key for key in tensors))
    return None


def _describe(
    method: str,
    parts: Mapping[methods.KeyParts, tuple[int, ...]],
    others: set[tuple[bool, str]],
    *,
    has_base: bool,
) -> str:
    kinds = {found.part for found in parts}
    fields = [f"peft_type={'ADALORA' if 'lora_E' in kinds else method}"]
    ranks = {
        shape[axis]
        for found, shape in parts.items()
        if len(shape) == 2 and (axis := methods.RANK_AXES.get(found.part)) is not None
    }
    if ranks:
        fields.append(
            f"r={min(ranks)}" if len(ranks) == 1 else f"r and rank_pattern with ranks {sorted(ranks)}"
        )
    fields.append(f"target_modules={sorted({found.module.rpartition('.')[2] for found in parts})[:30]}")
    if saved := sorted({name for is_wrapped, name in others if is_wrapped or not has_base}):
        fields.append(f"modules_to_save={saved[:30]}")
    if "lora_magnitude_vector" in kinds:
        fields.append("use_dora=true")
    unknown = "lora_alpha or use_rslora" if method == "LORA" else "the scaling"
    return f"The tensors imply {', '.join(fields)}. They cannot tell {unknown}."


def _problems(fields: dict[str, Any], path: Path) -> list[Finding]:
    config = AdapterConfig(fields)
    return errors_in([*check_fields(config, path), *check_alpha(config, path)])
