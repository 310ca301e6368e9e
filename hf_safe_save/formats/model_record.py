"""How to build the model that an adapter was trained in. It is the field `model` of the adapter's digests.

docs/reference/formats.md describes it. It holds data alone: nothing in it is ever imported or run.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from hf_safe_save.formats.tensors import FROM_TORCH

# These do not change the logits of a model in eval mode, or are for whoever loads it to choose.
_NOT_COMPUTING = re.compile(
    r"drop|loss|checkpoint|init|cache|label|problem_type|token_id|vocab_size|^output_|return_dict|version"
    r"|path|max_position|task_specific"
)


@dataclass(frozen=True)
class ModelRecord:
    # The class of the base model, such as "LlamaForSequenceClassification".
    model_class: str
    # By their paths, the fields in which the live config differs from the stored base's.
    config: dict[str, Any] = field(default_factory=dict)
    # Those of the paths that the script set after it had built the model, where that makes a difference.
    set_late: list[str] = field(default_factory=list)
    generation_config: dict[str, Any] | None = None
    # The rows of the input embedding.
    vocab_size: int | None = None
    # By torch's names: the type in which the base was loaded, and the one to which it was cast afterwards.
    dtype: str | None = None
    cast_to: str | None = None
    # The 16-bit type of the buffers that no file holds, such as rope's table, if they have one.
    tables_dtype: str | None = None
    # The arguments of the quantization config, and whether attention ran in transformers' own plain code.
    quantization: dict[str, Any] | None = None
    eager_attention: bool = False
    # This adapter's name, the names of all that were saved with it, and of those that were active.
    adapter: str = "default"
    saved: list[str] = field(default_factory=list)
    active: list[str] = field(default_factory=list)


def may_change_outputs(name: str) -> bool:
    """Whether the field of this name, in a model's config, may change what the model computes."""
    return not _NOT_COMPUTING.search(name)


def checked_model_record(fields: Any) -> ModelRecord:
    """Raises ValueError, TypeError or AttributeError unless `fields` is such a record."""
    record = ModelRecord(**fields)
    lists = (record.set_late, record.saved, record.active)
    is_sound = (
        all(isinstance(entries, list) for entries in lists)
        and all(isinstance(name, str) for name in (record.model_class, record.adapter, *chain(*lists)))
        # They name subfolders, and must not lead outside.
        and not any(name.startswith(("/", "\\")) or ".." in name for name in record.saved)
        and isinstance(record.config, dict)
        and all(isinstance(part, dict | None) for part in (record.generation_config, record.quantization))
        and (record.vocab_size is None or (type(record.vocab_size) is int and record.vocab_size > 0))
        and all(
            dtype is None or dtype in FROM_TORCH
            for dtype in (record.dtype, record.cast_to, record.tables_dtype)
        )
        and isinstance(record.eager_attention, bool)
    )
    if not is_sound:
        raise ValueError("not a record of a model")
    return record
