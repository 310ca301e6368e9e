"""Names and configs as stock PEFT writes them. Everything here runs on a skeleton."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping
from typing import Any

import peft
import torch

from hf_safe_save.live.skeleton import Skeleton

PEFT_PREFIX = "base_model.model."


def key_prefix(model: Any) -> str:
    """transformers saves its own adapters under the names that a PeftModel would give them."""
    return "" if isinstance(model, peft.PeftModel) else PEFT_PREFIX


def file_tensors(
    skeleton: Skeleton, adapter: str, adapter_of: Mapping[str, str], embeddings: bool | str
) -> dict[str, torch.Tensor]:
    model = skeleton.model
    config = model.peft_config[adapter]
    # Older PEFT tells adapters apart by substring, so it is shown one at a time.
    state = {
        name: tensor for name, tensor in skeleton.state.items() if adapter_of.get(name, adapter) == adapter
    }
    base, inference_mode = config.base_model_name_or_path, config.inference_mode
    # With no base to look up, "auto" asks the Hub nothing.
    config.base_model_name_or_path = None
    if config.is_prompt_learning and len(list(model.prompt_encoder[adapter].parameters())) == 1:
        # Such an encoder only looks up its one tensor, which is then saved and restored as it is.
        config.inference_mode = True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tensors = peft.get_peft_model_state_dict(
                model, state_dict=state, adapter_name=adapter, save_embedding_layers=embeddings
            )
    finally:
        config.base_model_name_or_path, config.inference_mode = base, inference_mode
    return {key_prefix(model) + key: tensor for key, tensor in tensors.items()}


def config_fields(model: Any, adapter: str) -> dict[str, Any]:
    """Call it after `file_tensors`, in which AdaLoRA rewrites its `rank_pattern`."""
    config = model.peft_config[adapter]
    fields = {
        key: sorted(value, key=str) if isinstance(value, set) else value
        for key, value in config.to_dict().items()
    }
    if isinstance(model, peft.PeftModel):
        base = model.base_model if config.is_prompt_learning else model.base_model.model
        fields["inference_mode"] = True
        if fields["base_model_name_or_path"] is None:
            fields["base_model_name_or_path"] = vars(base).get("name_or_path") or None
        if config.task_type is None:
            fields["auto_mapping"] = {
                "base_model_class": type(base).__name__,
                "parent_library": type(base).__module__,
            }
    parsed: dict[str, Any] = json.loads(config_text(fields))
    return parsed


def config_text(fields: Mapping[str, Any]) -> bytes:
    # Only the top level is sorted: in rank_pattern and its like, the first match wins.
    return json.dumps(dict(sorted(fields.items())), indent=2).encode()
