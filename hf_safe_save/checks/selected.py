"""Tensors that the file has and the config does not ask for. PEFT does not load them."""

from __future__ import annotations

from collections.abc import Iterator

from hf_safe_save.checks import methods
from hf_safe_save.checks.adapter_config import AdapterConfig
from hf_safe_save.checks.subject import Subject
from hf_safe_save.findings import Code, Finding, error, warning

# LoRA's optional tensors, each with the field that makes PEFT build it.
_SWITCHES = {"lora_magnitude_vector": "use_dora", "lora_B.bias": "lora_bias"}


def check_selected(subject: Subject) -> Iterator[Finding]:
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
