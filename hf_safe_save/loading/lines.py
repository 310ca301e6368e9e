"""The steps of `load` as lines of Python, which need only transformers and PEFT.

Every value from a record goes through `repr`, and every name is checked, so a user's text stays text.
"""

from __future__ import annotations

import keyword
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers

from hf_safe_save.base import building, settings
from hf_safe_save.base.finding import base_of
from hf_safe_save.base.stored import early_changes
from hf_safe_save.checks import methods
from hf_safe_save.checks.adapter_config import AdapterConfig
from hf_safe_save.formats.bounded_json import read_object
from hf_safe_save.formats.digests import DigestRecord
from hf_safe_save.formats.model_record import ModelRecord
from hf_safe_save.formats.tensors import TensorInfo
from hf_safe_save.storage import names


def loading_lines(fields: Mapping[str, Any], record: DigestRecord, paths: Mapping[str, str]) -> list[str]:
    """`fields` and `record` are any one adapter's config and digests, and `paths` has the folder of each."""
    model, base = record.model, base_of(fields, record)
    assert model is not None
    imports, lines = ["from peft import PeftModel"], []
    if base is None or building.model_class(model.model_class) is None:
        lines.append(f"model = ...  # The {_name(model.model_class)}, built as it was for training.")
    else:
        imports = ["import torch", "import transformers", *imports]
        lines += _base_lines(model, str(base.name), base.commit or base.revision, base.find())
    active = [name for name in model.active if name in model.saved] or model.saved[:1]
    is_narrow = is_in_16_bits(fields, record.tensors)
    for number, name in enumerate(dict.fromkeys([*active, *model.saved])):
        arguments = [
            _text(paths[name]),
            *([f"adapter_name={_text(name)}"] if name != "default" or number else []),
        ]
        arguments += ["autocast_adapter_dtype=False"] if is_narrow else []
        call = "model.load_adapter(" if number else "model = PeftModel.from_pretrained(model, "
        lines.append(f"{call}{', '.join(arguments)})")
    lines += [f"model.base_model.set_adapter({_text(active)})"] if len(active) > 1 else []
    return [*imports, "", *lines, "model.eval()"]


def is_in_16_bits(fields: Mapping[str, Any], tensors: Iterable[TensorInfo]) -> bool:
    """Whether the layers of the adapter with this config are. Unless told, PEFT would cast them to 32."""
    prefix = AdapterConfig(dict(fields)).prefix
    return any(tensor.dtype in ("BF16", "F16") and methods.split(tensor.name, prefix) for tensor in tensors)


def _base_lines(record: ModelRecord, base: str, revision: str | None, folder: Path | None) -> Iterator[str]:
    kind, where = (
        f"transformers.{record.model_class}",
        "base" + (f", revision={_text(revision)}" if revision else ""),
    )
    config_class = building.model_class(record.model_class).config_class
    stored = config_class.from_pretrained(folder) if folder else config_class()
    early = early_changes(record, stored)
    late = {path: value for path, value in record.config.items() if path not in early}
    # The Trainer turns the cache off, and `generate` turns it on again.
    early.pop("use_cache", None)
    arguments = [where, *(["config=config"] if early else [])]
    arguments += [f"{building.dtype_field(stored)}=torch.{record.dtype}"] if record.dtype else []
    arguments += ['attn_implementation="eager"'] if record.eager_attention else []
    yield f"base = {_text(base)}"
    if early:
        labels = f", num_labels={len(early['id2label'])}" if isinstance(early.get("id2label"), dict) else ""
        yield f"config = transformers.{config_class.__name__}.from_pretrained({where}{labels})"
        yield from _assignments("config", stored, early)
        arguments.append("ignore_mismatched_sizes=True")
    if record.quantization and not getattr(stored, "quantization_config", None):
        given = _text(settings.plain_fields(record.quantization))
        yield f"quantization = transformers.quantizers.AutoQuantizationConfig.from_dict({given})"
        arguments.append("quantization_config=quantization")
    yield f"model = {kind}.from_pretrained({', '.join(arguments)})"
    if record.cast_to:
        yield "for parameter in model.parameters():"
        yield "    if type(parameter) is torch.nn.Parameter and parameter.is_floating_point():"
        yield f"        parameter.data = parameter.data.to(torch.{record.cast_to})"
    if record.tables_dtype:
        yield "in_files = model.state_dict().keys()"
        yield "for name, table in model.named_buffers():"
        yield "    if table.is_floating_point() and name not in in_files:"
        yield f"        table.data = table.data.to(torch.{record.tables_dtype})"
    if record.vocab_size and any(map(settings.is_vocabulary, late)):
        yield f"model.resize_token_embeddings({record.vocab_size}, mean_resizing=False)"
    yield from _assignments(
        "model.config", stored, {p: v for p, v in late.items() if not settings.is_vocabulary(p)}
    )
    if record.generation_config is not None:
        yield from _generation_lines(record.generation_config, stored, folder)


def _generation_lines(recorded: Mapping[str, Any], config: Any, folder: Path | None) -> Iterator[str]:
    in_file = read_object(folder / names.GENERATION_CONFIG) if folder else {}
    make = transformers.GenerationConfig
    stored = make.from_dict(in_file) if in_file else make.from_model_config(config)
    defaults, loaded = (settings.plain_fields(of.to_dict()) for of in (make(), stored))
    for key, value in settings.changes_between(loaded, {**defaults, **recorded}).items():
        if key == _name(key):
            yield f"model.generation_config.{key} = {_text(value)}"


def _assignments(target: str, config: Any, changes: Mapping[str, Any]) -> Iterator[str]:
    for path, _, _, value in settings.places_of(config, changes):
        if all(part == _name(part) for part in path.split(".")):
            yield f"{target}.{path} = {_text(value)}"


def _name(name: str) -> str:
    return name if name.isidentifier() and not keyword.iskeyword(name) else "model"


def _text(value: Any) -> str:
    """A literal on one line, in which nothing ends a block of Markdown or begins a comment of HTML."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_text(key)}: {_text(entry)}' for key, entry in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    return repr(value).replace("`", "\\x60").replace("<!--", "\\x3c!--")
