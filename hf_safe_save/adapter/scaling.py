"""A layer's live scaling, where it is not the config's: after `set_scale`, or an edit of the config's alpha.

Nothing here involves other ranks.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from hf_safe_save.adapter.rewriting import rewrites_when_loaded
from hf_safe_save.adapter.stored_base import rebuilt_for
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.findings import Code, Finding, warning

# The methods that scale by alpha over the rank, and their name for alpha.
_ALPHAS = {"LORA": "lora_alpha", "LOHA": "alpha", "LOKR": "alpha"}


def live_alphas(view: ModelView, adapter: str) -> dict[str, Any]:
    """The fields with which the saved config gives the live scaling. Empty if it does anyway, or none can."""
    fields, known = view.plan.adapters[adapter].config, view.history.base
    field = _ALPHAS.get(fields["peft_type"])
    if field is None or not _differing(view, adapter):
        return {}
    # The part that an initialization took out of the base has the first scaling. A pattern names modules, and
    # cannot tell their parameters apart.
    if rewrites_when_loaded(fields) or (known and known.rewritten) or fields.get("target_parameters"):
        return {}
    paths, power = view.plan.tuner_layers, 0.5 if fields.get("use_rslora") else 1
    ranks, alphas = {}, {}
    # PEFT takes the first pattern that a layer's path ends in.
    for index, live in sorted(_live_scalings(view, adapter).items(), key=lambda e: -len(paths[e[0]])):
        ranks[paths[index]] = rank = vars(view.modules[index])["r"][adapter]
        alphas[paths[index]] = (
            int(alpha) if (alpha := round(float(live * rank**power), 10)).is_integer() else alpha
        )
    values = set(alphas.values())
    if not all(map(math.isfinite, values)):
        return {}
    # A plain alpha of 0 would be taken for damage.
    if len(values) == 1 and 0 not in values:
        return {field: values.pop(), "alpha_pattern": {}}
    # PEFT 0.13 looks a layer up in both patterns by one key.
    return {"alpha_pattern": alphas, "rank_pattern": ranks if fields["rank_pattern"] else {}}


def scaling_warnings(view: ModelView, adapter: str, *, mended: bool) -> Iterator[Finding]:
    """Tells of a scaling that `live_alphas` has `mended`, or else of one that it cannot."""
    if (differing := _differing(view, adapter)) and bool(live_alphas(view, adapter)) == mended:
        live, expected = next(iter(differing.values()))
        outcome = (
            "so it is saved with the alpha that gives the live one."
            if mended
            else "so it would load as another model. Build it with the scaling that you want."
        )
        message = (
            f"The live scaling of the adapter {adapter!r} is {live:g} where its config gives {expected:g}, "
        )
        yield warning(Code.SCALING_DIFFERS, message + outcome, tensors=list(differing)[:256])


def _live_scalings(view: ModelView, adapter: str) -> dict[int, float]:
    """By each layer's index among the view's modules."""
    tables = {index: vars(view.modules[index]).get("scaling") for index in view.plan.tuner_layers}
    scalings = {index: table.get(adapter) for index, table in tables.items() if isinstance(table, dict)}
    return {index: live for index, live in scalings.items() if isinstance(live, (int, float))}


def _differing(view: ModelView, adapter: str) -> dict[str, tuple[float, float]]:
    """The live scaling and the config's, by the path of each layer in which they differ."""
    config, rebuilt, paths = (
        view.model.peft_config[adapter],
        rebuilt_for(view, adapter),
        view.plan.tuner_layers,
    )
    live = {paths[index]: scaling for index, scaling in _live_scalings(view, adapter).items()}
    if rebuilt and rebuilt.parameters:
        expected: Mapping[str, float | None] = rebuilt.scaling
    else:
        layers = ((path, vars(view.modules[index])) for index, path in paths.items() if path in live)
        expected = {path: _by_formula(config, layer, adapter) for path, layer in layers}
    pairs = () if live == expected else ((path, live[path], expected.get(path)) for path in live)
    return {path: (a, b) for path, a, b in pairs if b is not None and not math.isclose(a, b, rel_tol=1e-6)}


def _by_formula(config: Any, layer: dict[str, Any], adapter: str) -> float | None:
    """For a base that cannot be built again. It trusts that the patterns are those that built the layer."""
    if (field := _ALPHAS.get(config.peft_type.value)) is None:
        return None
    alpha = layer[field][adapter] if config.alpha_pattern else getattr(config, field)
    rank = layer["r"][adapter] if config.rank_pattern else config.r
    return float(alpha / (math.sqrt(rank) if getattr(config, "use_rslora", False) else rank))
