"""Whether an adapter's config, applied to the base in a new process, builds the live adapter's layers."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from typing import Any

from hf_safe_save.adapter.base_tensors import base_model_of
from hf_safe_save.adapter.rebuilt import Rebuilt, rebuild
from hf_safe_save.adapter.source import locate
from hf_safe_save.findings import Code, Finding, error, warning
from hf_safe_save.live.peft_format import PEFT_PREFIX
from hf_safe_save.live.view import View


def key_of(view: View, adapter: str) -> str:
    """Differs between configs that may build other layers."""
    plan = view.plan.adapters[adapter]
    # AdaLoRA writes its pruning into `rank_pattern` as it goes.
    ignored = {"inference_mode", "init_lora_weights", *(["rank_pattern"] if plan.is_computed else [])}
    return json.dumps({key: value for key, value in plan.config.items() if key not in ignored})


def heads_that_loading_needs(view: View, adapter: str, rebuilt: Rebuilt | None) -> set[str]:
    """Tensors of the base that PEFT will look for in the file, as it does for a classifier's head."""
    lacking = rebuilt.keys.keys() - view.plan.adapters[adapter].expected.keys() if rebuilt else set()
    return {
        name for name, tensor in view.plan.base.items() if {PEFT_PREFIX + n for n in tensor.names} & lacking
    }


def config_caveats(view: View, adapter: str) -> Iterator[Finding]:
    known, plan = view.history.base, view.plan.adapters[adapter]
    if known is None:
        return
    key = key_of(view, adapter)
    if key not in known.rebuilt:
        base = base_model_of(view.modules)
        location = locate(base, plan.config)
        folder = location.folder if location else None
        known.rebuilt[key] = rebuild(base, folder, plan.config, view.model.peft_config[adapter])
    rebuilt: Rebuilt | None = known.rebuilt[key]
    if rebuilt is None:
        return
    advice = "Build the adapter once, on a new base model, and do not edit its config afterwards."
    if rebuilt.refusal:
        message = f"PEFT cannot build the adapter {adapter!r} from its config ({rebuilt.refusal}). {advice}"
        yield error(Code.CONFIG_DIFFERS, message)
    if not rebuilt.keys:
        return
    own = [key for key, name in plan.sources.items() if name in view.plan.adapter_of]
    dropped = [key for key in own if key not in rebuilt.keys]
    unfilled = [key for key in rebuilt.keys if key not in plan.expected]
    misshapen = [
        key for key in own if rebuilt.keys.get(key, plan.expected[key].shape) != plan.expected[key].shape
    ]
    counts = {
        "has no place for {} live tensors": dropped,
        "builds {} tensors that the live adapter lacks": unfilled,
        "gives {} tensors other shapes": misshapen,
    }
    if causes := [text.format(len(keys)) for text, keys in counts.items() if keys]:
        # Whoever loads a head of another size may build the base with one, as with `num_labels`.
        is_refused = any(".modules_to_save." not in plan.sources[key] for key in misshapen)
        outcome = "PEFT cannot load it" if is_refused else "on the stored base it is another model"
        message = f"The config of the adapter {adapter!r} {' and '.join(causes)}, so {outcome}. {advice}"
        tensors = (dropped + unfilled + misshapen)[:256]
        yield (error if is_refused else warning)(Code.CONFIG_DIFFERS, message, tensors=tensors)


def scaling_caveats(view: View, adapter: str) -> Iterator[Finding]:
    """Call it after `config_caveats`."""
    rebuilt = view.history.base.rebuilt.get(key_of(view, adapter)) if view.history.base else None
    config, differing = view.model.peft_config[adapter], {}
    for index, path in view.plan.tuner_layers.items():
        layer = vars(view.modules[index])
        live = scalings.get(adapter) if isinstance(scalings := layer.get("scaling"), dict) else None
        if isinstance(live, (int, float)):
            expected = (
                rebuilt.scaling.get(path) if rebuilt and rebuilt.keys else _by_formula(config, layer, adapter)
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
