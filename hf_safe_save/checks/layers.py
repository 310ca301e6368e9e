"""Layers that the config targets and the file skips.

Without the base model this is inference: a hybrid has attention in only some of its layers. So a gap is
an error only where the base is known to be uniform, or where no architecture would leave it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise

from hf_safe_save.checks import methods
from hf_safe_save.checks.subject import Subject
from hf_safe_save.findings import Code, Finding, error, warning

_IN_STACK = re.compile(r"((?:.*?\.)??(?:layers?|h|blocks?))\.(\d{1,3})\.(.+)")
_PROJECTIONS = {
    "self_attn": ("q_proj", "k_proj", "v_proj", "o_proj"),
    "mlp": ("gate_proj", "up_proj", "down_proj"),
}

Stack = dict[str, set[int]]


def check_layers(subject: Subject) -> Iterator[Finding]:
    if subject.config.method in methods.PLACES_ITS_OWN_TENSORS:
        return
    stacks: dict[str, Stack] = {}
    for module in subject.modules:
        if match := _IN_STACK.fullmatch(module):
            stacks.setdefault(match[1], {}).setdefault(match[3], set()).add(int(match[2]))
    certain: list[str] = []
    likely: list[str] = []
    for name, stack in stacks.items():
        if subject.hint.is_uniform and len(stacks) == 1:
            _against_uniform_base(subject, name, stack, certain, likely)
        elif not subject.hint.is_hybrid:
            _by_pattern(subject, name, stack, certain, likely)
    if certain:
        message = (
            f"{len(certain)} modules that the config targets have no tensors. PEFT will warn of missing "
            "adapter keys and leave them untrained. Likely cause: only some layers were gathered or saved."
        )
        yield error(Code.TENSORS_MISSING, message, file=subject.file, tensors=certain + likely)
    elif likely:
        message = (
            f"{len(likely)} modules that the config targets have no tensors, although other layers' do. That "
            "is right only if the model lacks them: `--base MODEL` settles it."
        )
        yield warning(Code.TENSORS_MISSING, message, file=subject.file, tensors=likely)


def _against_uniform_base(
    subject: Subject, name: str, stack: Stack, certain: list[str], likely: list[str]
) -> None:
    seen = 1 + max(map(max, stack.values()))
    depth = min(subject.hint.size("num_hidden_layers", "n_layer", "n_layers"), 1000)
    expected = set(stack)
    if subject.hint.is_llama_like and subject.config.method == "LORA":
        expected |= {f"{block}.{leaf}" for block, leaves in _PROJECTIONS.items() for leaf in leaves}
    if subject.config.fields.get("layer_replication"):
        depth = seen
    for inner in sorted(expected):
        for index in range(max(seen, depth)):
            module = f"{name}.{index}.{inner}"
            if module not in subject.modules and subject.config.targets(module):
                # With several layers missing at the end, the model may have been cut short before training.
                (certain if index < seen or depth == seen + 1 else likely).append(module)


def _by_pattern(subject: Subject, name: str, stack: Stack, certain: list[str], likely: list[str]) -> None:
    filled = set().union(*stack.values())
    kinds = {frozenset(indices) for indices in stack.values()}
    every = set(range(1 + max(filled))) | {n for n in subject.config.layers if 0 <= n < 1000}
    for inner, present in stack.items():
        # A layer with modules that never come with this one is a layer of another kind.
        other_kind = set().union(*(indices for indices in kinds if indices.isdisjoint(present)))
        # With a second index these may be stages of different depths, so only an empty layer counts.
        other_kind |= filled if re.search(r"\d\.", inner) else set()
        gaps = sorted(
            n for n in every - present - other_kind if subject.config.targets(f"{name}.{n}.{inner}")
        )
        if not gaps or len(gaps) > len(present) or _is_periodic(gaps) or _is_periodic(sorted(present), 3):
            continue
        modules = [f"{name}.{index}.{inner}" for index in gaps]
        is_hole = len(gaps) == 1 and min(present) < gaps[0] < max(present)
        if is_hole and len(present) >= 3:
            certain += modules
        elif is_hole or "att" in inner.lower():
            likely += modules


def _is_periodic(indices: list[int], at_least: int = 2) -> bool:
    steps = {after - before for before, after in pairwise(indices)}
    return len(indices) >= at_least and len(steps) == 1 and steps != {1}
