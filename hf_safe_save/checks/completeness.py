"""Tensors that the config or the other tensors call for, and that the file lacks."""

from __future__ import annotations

from collections.abc import Iterator

from hf_safe_save.checks import methods
from hf_safe_save.checks.keys import PREFIX
from hf_safe_save.checks.subject import Subject
from hf_safe_save.findings import Code, Finding, error, sample, warning

_CAUSE = "Likely cause: the state_dict was filtered by hand, or gathered only in part."


def check_own_tensors(subject: Subject) -> Iterator[Finding]:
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
