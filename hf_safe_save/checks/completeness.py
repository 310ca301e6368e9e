"""Whether a file has the tensors that its config calls for, no fewer and no more.

PEFT leaves a missing tensor at its initial value and skips an unexpected one, with a warning at most.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise

from hf_safe_save.checks import methods
from hf_safe_save.checks.adapter_config import AdapterConfig
from hf_safe_save.checks.keys import PREFIX
from hf_safe_save.checks.subject import Subject
from hf_safe_save.findings import Code, Finding, error, sample, warning

_CAUSE = "Likely cause: the state_dict was filtered by hand, or gathered only in part."
# LoRA's optional tensors, each with the field that makes PEFT build it.
_SWITCHES = {"lora_magnitude_vector": "use_dora", "lora_B.bias": "lora_bias"}
_IN_STACK = re.compile(r"((?:.*?\.)??(?:layers?|h|blocks?))\.(\d{1,3})\.(.+)")
_PROJECTIONS = {
    "self_attn": ("q_proj", "k_proj", "v_proj", "o_proj"),
    "mlp": ("gate_proj", "up_proj", "down_proj"),
}

# For each module inside a layer, the indices of the layers in which it is adapted.
Stack = dict[str, set[int]]


def check_own_tensors(subject: Subject) -> Iterator[Finding]:
    """A file in which no tensor belongs to the config's method."""
    config = subject.config
    if config.method in methods.PROMPT_METHODS:
        lacks = methods.PROMPT not in subject.tensors
    else:
        only_saves = config.names("modules_to_save") and config.fields.get("target_modules") == []
        lacks = config.method in methods.PREFIXES and not subject.modules and not only_saves
    if lacks:
        message = (
            f"None of the {len(subject.tensors)} tensors belongs to a {config.method} adapter. Likely cause: "
            "the file is another model's or method's, or its keys follow another library's convention."
        )
        yield error(Code.TENSORS_MISSING, message, file=subject.file)


def check_partners(subject: Subject) -> Iterator[Finding]:
    """Tensors that others in the file are useless without."""
    config, missing = subject.config, []
    groups = [group for group in methods.PARTNERS if group[0].startswith(config.prefix or "?")]
    for module, parts in subject.modules.items():
        needed = [part for group in groups if any(part in parts for part in group) for part in group]
        if config.method == "LORA":
            if not needed and any(
                part.startswith(("lora_magnitude", "lora_down", "lora_up")) for part in parts
            ):
                needed = list(methods.PARTNERS[0])
            has_magnitude = any(part.startswith("lora_magnitude_vector") for part in parts)
            if needed and config.fields.get("use_dora") and not has_magnitude:
                needed.append("lora_magnitude_vector")
            if "lora_B.weight" in needed and config.fields.get("lora_bias") is True:
                needed.append("lora_B.bias")
        if config.method == "LOKR":
            needed += [w for w in ("lokr_w1", "lokr_w2") if not any(part.startswith(w) for part in parts)]
        missing += [f"{PREFIX}{module}.{part}" for part in needed if part not in parts]
    switch, shared = methods.SHARED.get(config.method or "", (None, ()))
    if subject.modules and (switch is None or config.fields.get(switch) is True):
        present = {part for parts in subject.modules.values() for part in parts}
        missing += [f"base_model.{part}" for part in shared if part not in present]
    if config.fields.get("trainable_token_indices") and not any(
        "trainable_tokens_delta" in name for name in subject.tensors
    ):
        missing.append("trainable_tokens_delta")
    if missing:
        message = (
            f"{len(missing)} tensors are missing that others are useless without, as A is without B. PEFT "
            f"will leave them at their initial values. {_CAUSE}"
        )
        yield error(Code.TENSORS_MISSING, message, file=subject.file, tensors=missing)


def check_saved_modules(subject: Subject) -> Iterator[Finding]:
    """Entries of `modules_to_save` that have no tensors."""
    listed = list(dict.fromkeys(subject.config.names("modules_to_save")))
    # PEFT matches the end of a module's name, with no regard for dots.
    keys = "\n".join(subject.tensors)
    absent = [name for name in listed if f"{name}." not in keys]
    if any(name in methods.HEADS and name not in absent for name in listed):
        absent = [name for name in absent if name not in methods.HEADS]
    if subject.config.fields.get("ensure_weight_tying") and any(map(methods.is_embedding, subject.tensors)):
        absent = [name for name in absent if name not in methods.EMBEDDINGS]
    if not absent:
        return
    if certain := [name for name in absent if name in _modules_that_must_exist(subject)]:
        message = (
            f"The config's modules_to_save has {sample(certain)}, and the file does not. What training did "
            f"to them is not here, and PEFT will fail with a KeyError or skip them. {_CAUSE}"
        )
        if methods.HEADS.issuperset(certain):
            message += " If the model has no such head, its task_type is wrong instead, and nothing is lost."
        yield error(Code.TENSORS_MISSING, message, file=subject.file, tensors=certain)
    else:
        message = (
            f"The config's modules_to_save has {sample(absent)}, and the file does not. That is harmless "
            "only if the model has no such module: `--base MODEL` settles it."
        )
        yield warning(Code.TENSORS_MISSING, message, file=subject.file, tensors=absent)


def may_be_a_wrong_task(finding: Finding) -> bool:
    """PEFT has no task type for some models, such as masked LMs, and people pick one whose head they lack."""
    heads = finding.tensors
    return finding.code is Code.TENSORS_MISSING and bool(heads) and methods.HEADS.issuperset(heads)


def _modules_that_must_exist(subject: Subject) -> set[str]:
    """PEFT accepts names that match nothing, so an absent one is damage only in a familiar model."""
    if not subject.config.names_transformers_model:
        return set()
    task, known = subject.config.text("task_type"), set()
    heads = {"CAUSAL_LM": {"lm_head"}, "SEQ_CLS": {"score"}}.get(task or "", set())
    if subject.hint.is_llama_like or any(
        module.startswith("model.layers.") and (".self_attn." in module or ".mlp." in module)
        for module in subject.modules
    ):
        known = {"embed_tokens", "norm"} | heads
        known |= {"input_layernorm", "post_attention_layernorm"} if subject.hint.is_llama_like else set()
    elif any(module.startswith("transformer.h.") for module in subject.modules):
        known = heads
    elif any(module.startswith(("bert.", "roberta.", "distilbert.", "vit.")) for module in subject.modules):
        known = {"classifier"} if task in ("SEQ_CLS", "TOKEN_CLS") else set()
    return known


def check_layers(subject: Subject) -> Iterator[Finding]:
    """Layers that the config targets and the file skips.

    Without the base model this is inference: a hybrid has attention in only some of its layers. So a gap is
    an error only where the base is known to be uniform, or where no architecture would leave it.
    """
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


def check_unexpected(subject: Subject) -> Iterator[Finding]:
    """Tensors that the file has and the config does not ask for."""
    config = subject.config
    targets = config.fields.get("target_modules")
    if config.method in methods.PLACES_ITS_OWN_TENSORS or not isinstance(targets, (str, list)):
        return
    selected = {module for module in subject.modules if _may_be_adapted(module, config)}
    # A module that the model has under two names is saved under both.
    loaded = {tensor.info.digest for module in selected for tensor in subject.modules[module].values()}
    dropped, fields = [], set()
    for module, parts in subject.modules.items():
        if module not in selected and any(tensor.info.digest not in loaded for tensor in parts.values()):
            dropped += [tensor.info.name for tensor in parts.values()]
            fields.add("layers_to_transform" if config.names_target(module) else "target_modules")
            continue
        for part, switch in _SWITCHES.items() if config.method == "LORA" else ():
            if part in parts and not config.fields.get(switch):
                dropped.append(parts[part].info.name)
                fields.add(switch)
    if dropped:
        message = (
            f"By its {' and '.join(sorted(fields))}, the config has no place for {len(dropped)} of "
            f"{len(subject.tensors)} tensors, so PEFT will not load them. Likely cause: the "
            "config was edited, or is another run's."
        )
        # A pattern for whole paths may be in the layout of another release, which PEFT translates.
        is_certain = bool(selected) or not (isinstance(targets, str) and "." in targets)
        report = error if is_certain else warning
        yield report(Code.TENSORS_UNEXPECTED, message, file=subject.file, tensors=dropped)


def _may_be_adapted(module: str, config: AdapterConfig) -> bool:
    # What a method keeps once for all modules, and the parts that PEFT makes inside an adapted one.
    if module == "base_model" or ".base_layer" in module:
        return True
    is_tied = config.fields.get("ensure_weight_tying") or config.method == "TRAINABLE_TOKENS"
    if is_tied and methods.is_embedding(f"{module}.weight"):
        return True
    owners = (parameter.rpartition(".")[0] for parameter in config.names("target_parameters"))
    if any(not owner or f".{module}".endswith(f".{owner}") for owner in owners):
        return True
    return config.names_target(module) and config.is_in_layers(module, any)
