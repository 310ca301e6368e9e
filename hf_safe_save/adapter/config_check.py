"""Whether an adapter's config, applied to the base in a new process, builds the live adapter's layers."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from typing import Any

import peft

from hf_safe_save.adapter.base_tensors import base_model_of
from hf_safe_save.adapter.rebuilt import Rebuilt, Shapes, rebuild
from hf_safe_save.adapter.shadow_model import PEFT_PREFIX, key_prefix
from hf_safe_save.adapter.source import locate
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.checks.keys import check_wrapped_twice
from hf_safe_save.findings import Code, Finding, error, warning


def key_of(view: ModelView, adapter: str) -> str:
    """Differs between configs that may build other layers."""
    plan = view.plan.adapters[adapter]
    # AdaLoRA writes its pruning into `rank_pattern` as it goes.
    ignored = {"inference_mode", "init_lora_weights", *(["rank_pattern"] if plan.is_computed else [])}
    return json.dumps([adapter, {key: value for key, value in plan.config.items() if key not in ignored}])


def heads_that_loading_needs(view: ModelView, adapter: str, rebuilt: Rebuilt | None) -> set[str]:
    """Tensors of the base that PEFT will look for in the file, as it does for a classifier's head."""
    lacking = rebuilt.parameters.keys() - _parameters(view, adapter).keys() if rebuilt else set()
    keys = {_key_in_file(name, adapter).removeprefix(PEFT_PREFIX) for name in lacking}
    return {name for name, tensor in view.plan.base.items() if not keys.isdisjoint(tensor.names)}


def config_caveats(view: ModelView, adapter: str) -> list[Finding]:
    known, key = view.history.base, key_of(view, adapter)
    if known is None:
        return list(check_wrapped_twice(view.plan.adapters[adapter].expected, None))
    if key not in known.rebuilt:
        location = locate(base_model_of(view.model), view.plan.adapters[adapter].config)
        known.rebuilt[key] = rebuild(view, adapter, location.folder if location else None)
    if (key, view.plan.digest) not in known.config_caveats:
        checks = (check(view, adapter, known.rebuilt[key]) for check in (_compare, _passed_over))
        known.config_caveats[key, view.plan.digest] = [finding for check in checks for finding in check]
    return known.config_caveats[key, view.plan.digest]


def _compare(view: ModelView, adapter: str, rebuilt: Rebuilt | None) -> Iterator[Finding]:
    advice = "Build the adapter once, on a new base model, and do not edit its config afterwards."
    if rebuilt and rebuilt.refusal:
        message = f"PEFT cannot build the adapter {adapter!r} from its config ({rebuilt.refusal}). {advice}"
        yield error(Code.CONFIG_DIFFERS, message)
    live, plan = _parameters(view, adapter), view.plan.adapters[adapter]
    twice = list(check_wrapped_twice(plan.expected, None))
    if twice or not (rebuilt and rebuilt.parameters and live):
        yield from twice
        return
    built = rebuilt.parameters
    dropped = [name for name in live if name not in built]
    unfilled = [
        name for name in built if name not in live and _key_in_file(name, adapter) not in plan.expected
    ]
    # What PEFT computes for the file, such as AdaLoRA's slices, has other shapes than the live tensors.
    misshapen = [name for name in live if built.get(name, live[name]) != live[name] and not plan.is_computed]
    counts = {
        "has no place for {} live tensors": dropped,
        "builds {} tensors that the live adapter lacks": unfilled,
        "gives {} tensors other shapes": misshapen,
    }
    if causes := [text.format(len(names)) for text, names in counts.items() if names]:
        # Whoever loads a head of another size may build the base with one, as with `num_labels`.
        is_refused = any(".modules_to_save." not in name for name in misshapen)
        outcome = "PEFT cannot load it" if is_refused else "on the stored base it is another model"
        message = f"The config of the adapter {adapter!r} {' and '.join(causes)}, so {outcome}. {advice}"
        tensors = (dropped + unfilled + misshapen)[:256]
        yield (error if is_refused else warning)(Code.CONFIG_DIFFERS, message, tensors=tensors)


def _passed_over(view: ModelView, adapter: str, rebuilt: Rebuilt | None) -> Iterator[Finding]:
    """PEFT renames keys as it loads, and another adapter's wrappers may be in the live names."""
    plan, carried = view.plan.adapters[adapter], view.history.base.carried if view.history.base else ()
    saved = set(plan.sources.values())
    needed = {
        name: tensor.names
        for name, tensor in view.plan.base.items()
        if tensor.live in saved and not tensor.is_replaced
        if tensor.live in view.history.trained or name in carried
    }
    if not (needed and rebuilt and rebuilt.model):
        return
    loaded = rebuilt.loaded_by({key: tensor.shape for key, tensor in plan.expected.items()}, adapter)
    if loaded is None:
        return
    copies = {_key_in_file(name, adapter).removeprefix(PEFT_PREFIX) for name in rebuilt.parameters}
    known = rebuilt.origins.keys() - copies
    if lost := [name for name, names in needed.items() if name in known and loaded.isdisjoint(names)]:
        message = (
            f"The file of the adapter {adapter!r} has {len(lost)} tensors of the base that PEFT "
            f"{peft.__version__} would not load from it, so it loads as another model. List their modules "
            "in modules_to_save."
        )
        yield warning(Code.CONFIG_DIFFERS, message, tensors=lost[:256])


def _parameters(view: ModelView, adapter: str) -> Shapes:
    """The live adapter's, under the names that a PeftModel gives them."""
    slots = (view.plan.slots[name] for name, owner in view.plan.adapter_of.items() if owner == adapter)
    return {key_prefix(view.model) + s.name: view.plan.kinds[s.source][0] for s in slots if s.is_parameter}


def _key_in_file(name: str, adapter: str) -> str:
    return name.replace(f".modules_to_save.{adapter}.", ".")


def scaling_caveats(view: ModelView, adapter: str) -> Iterator[Finding]:
    """Call it after `config_caveats`."""
    rebuilt = view.history.base.rebuilt.get(key_of(view, adapter)) if view.history.base else None
    config, differing = view.model.peft_config[adapter], {}
    for index, path in view.plan.tuner_layers.items():
        layer = vars(view.modules[index])
        live = scalings.get(adapter) if isinstance(scalings := layer.get("scaling"), dict) else None
        if isinstance(live, (int, float)):
            expected = (
                rebuilt.scaling.get(path)
                if rebuilt and rebuilt.parameters
                else _by_formula(config, layer, adapter)
            )
            if expected is not None and not math.isclose(live, expected, rel_tol=1e-6):
                differing[path] = live, expected
    if differing:
        live, expected = next(iter(differing.values()))
        yield warning(
            Code.SCALING_DIFFERS,
            f"The live scaling of the adapter {adapter!r} is {live:g} where its config gives {expected:g}, "
            "so the reloaded adapter will compute something else. Set the config's alpha to match.",
            tensors=list(differing)[:256],
        )


def _by_formula(config: Any, layer: dict[str, Any], adapter: str) -> float | None:
    """For a base that cannot be built again. It trusts that the patterns are those that built the layer."""
    field = {"LORA": "lora_alpha", "LOHA": "alpha", "LOKR": "alpha"}.get(config.peft_type.value)
    if field is None:
        return None
    alpha = layer[field][adapter] if config.alpha_pattern else getattr(config, field)
    rank = layer["r"][adapter] if config.rank_pattern else config.r
    return float(alpha / (math.sqrt(rank) if getattr(config, "use_rslora", False) else rank))
