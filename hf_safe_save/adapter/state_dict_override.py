"""A state dict that the user passes to a save, in place of the live tensors."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

import torch

from hf_safe_save.adapter.view import ModelView
from hf_safe_save.backends import dtensor
from hf_safe_save.checks.keys import WRAPPERS
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code

_WRAPPERS = re.compile(rf"(?<![^.])({'|'.join(WRAPPERS)})\.")


def given_tensors(
    view: ModelView, adapters: list[str], state_dict: Mapping[str, object] | None
) -> dict[str, torch.Tensor]:
    """By live name. What was never gathered is left out, and so is taken from the live model."""
    if not state_dict:
        return {}
    plan = view.plan
    wanted = {*view.needs(adapters), *plan.watched_buffers}
    source_of = {name: slot.source for name, slot in plan.slots.items()}
    if len(adapters) == 1:
        # The output of get_peft_model_state_dict, which stock PEFT would filter down to nothing.
        source_of = {**plan.adapters[adapters[0]].sources, **source_of}
    given, mentioned, misshapen = {}, set(), []
    for key, tensor in state_dict.items():
        key = _WRAPPERS.sub("", key)
        name = _lookup(source_of, key)
        if name not in wanted or not isinstance(tensor, torch.Tensor):
            continue
        assert name is not None
        mentioned.add(name)
        shape = plan.kinds[name][0]
        if dtensor.manages(tensor) or tensor.is_meta or hasattr(tensor, "local_shards"):
            continue
        if tensor.shape == shape:
            given[name] = tensor
        elif tensor.numel() and not (tensor.numel() < math.prod(shape) and len(view.held(name).peers) > 1):
            misshapen.append(key)
    if misshapen:
        message = "The state_dict's shapes are not the live ones. Pass none, to save the live model."
        raise fail(Code.SHAPE_MISMATCH, message, tensors=misshapen)
    # Filling these in would mix two sets of weights. Frozen ones are the same in both.
    missing = [
        name for name in sorted(wanted - mentioned) if name in plan.adapter_of and view.held(name).trainable
    ]
    if missing:
        message = "The state_dict lacks trained tensors of the adapter. Pass none, to save the live model."
        raise fail(Code.TENSORS_MISSING, message, tensors=missing)
    return given


def _lookup(source_of: Mapping[str, str], key: str) -> str | None:
    """The state dict may be that of a wrapper around the model, such as DDP."""
    unwrapped = key[key.index("base_model.") :] if "base_model." in key else key.removeprefix("module.")
    return source_of.get(key) or source_of.get(unwrapped)
