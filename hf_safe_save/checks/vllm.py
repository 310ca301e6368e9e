"""What vLLM refuses or ignores in an adapter that PEFT loads.

The rules follow config/lora.py and the package lora/ of the release named here.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from hf_safe_save.checks import methods
from hf_safe_save.checks.subject import Subject
from hf_safe_save.findings import Code, Finding, sample, warning

SERVER = "vLLM 0.35.0"

_DEFAULT_MAX_RANK = 16
_MAX_RANKS = (32, 64, 128, 256, 320, 512)
_HEADS = ("classifier", "score")
_REFUSED_FIELDS = {
    "use_dora": "DoRA",
    "lora_bias": "lora_bias",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "layer_replication",
    "use_bdlora": "block-diagonal LoRA",
    "use_qalora": "QALoRA",
}
_PLAIN_INITIALIZATIONS = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")
_LOADED = (".lora_A.weight", ".lora_B.weight", ".lora_embedding_A", ".lora_embedding_B")
_SKIPPED = (".embed_tokens.base_layer.weight", ".lm_head.base_layer.weight")
# Modules whose LoRA it leaves out, with the option that turns each kind on.
_OFF_BY_DEFAULT = {
    "--enable-lora-embedding-modules": re.compile(r"(^|\.)(embed_tokens|lm_head)$"),
    "--enable-tower-connector-lora": re.compile(
        r"(^|\.)(vision_tower|audio_tower|visual|multi_modal_projector)\."
    ),
}
# It keeps LoRA for all experts in one stack ("3D") in these architectures, and one for each in the others.
_STACKS_EXPERTS = re.compile(
    r"GptOss|Gemma4|Qwen3VLMoe|Qwen3OmniMoe|Qwen3_5MoeForCond|InternS1Pro|InternS2Preview"
)
_MERGE = "Merge the adapter into the base with merge_and_unload(), and serve that."


def check_for_vllm(subject: Subject) -> Iterator[Finding]:
    config, file = subject.config, subject.file
    if config.method != "LORA":
        yield warning(Code.SERVER_REFUSES, f"{SERVER} serves LoRA only, not {config.method}.", file=file)
        return
    refused = [feature for key, feature in _REFUSED_FIELDS.items() if config.fields.get(key)]
    if saved := [name for name in config.names("modules_to_save") if name not in _HEADS]:
        # Newer releases of PEFT list heads that the model lacks, and vLLM goes by the list.
        keys = "\n".join(subject.tensors)
        if unused := [name for name in saved if f"{name}." not in keys]:
            message = (
                f"{SERVER} refuses {sample(unused)} in modules_to_save. The file has no tensors for it: "
            )
            yield warning(Code.SERVER_REFUSES, f"{message}take it out of the config.", file=file)
        if saved := [name for name in saved if name not in unused]:
            refused.append(f"modules_to_save ({sample(saved)})")
    if config.fields.get("bias", "none") != "none":
        refused.append("trained biases")
    if (start := config.text("init_lora_weights")) and start.lower() not in _PLAIN_INITIALIZATIONS:
        refused.append(f"init_lora_weights={start}")
    if refused:
        yield warning(Code.SERVER_REFUSES, f"{SERVER} refuses {', '.join(refused)}. {_MERGE}", file=file)

    heads = tuple(f".{head}.{leaf}" for head in _HEADS for leaf in ("weight", "bias"))
    if others := [name for name in subject.tensors if not name.endswith(_LOADED + _SKIPPED + heads)]:
        kind = "saved embeddings or other tensors" if any(map(methods.is_embedding, others)) else "tensors"
        message = f'{SERVER} stops at {len(others)} {kind} with "is unsupported LoRA weight". {_MERGE}'
        yield warning(Code.SERVER_REFUSES, message, file=file, tensors=others)
    if skipped := [name for name in subject.tensors if name.endswith(_SKIPPED)]:
        message = f"{SERVER} ignores the saved embeddings and uses the base's. If they differ: {_MERGE}"
        yield warning(Code.SERVER_IGNORES, message, file=file, tensors=skipped)

    for option, pattern in _OFF_BY_DEFAULT.items():
        if ignored := [module for module in subject.modules if pattern.search(module)]:
            message = (
                f"By default {SERVER} ignores the LoRA of {len(ignored)} modules. Start it with {option}."
            )
            yield warning(Code.SERVER_IGNORES, message, file=file, tensors=ignored)
    yield from _check_experts(subject)

    ranks = [config.number("r"), *config.mapping("rank_pattern").values()]
    if (rank := max((n for n in ranks if type(n) is int), default=0)) > _DEFAULT_MAX_RANK:
        limit = next((limit for limit in _MAX_RANKS if limit >= rank), None)
        remedy = f"Start it with --max-lora-rank {limit}." if limit else _MERGE
        message = f"By default {SERVER} refuses a rank over {_DEFAULT_MAX_RANK}, and this is {rank}. {remedy}"
        yield warning(Code.SERVER_REFUSES, message, file=file)


def _check_experts(subject: Subject) -> Iterator[Finding]:
    """PEFT's `target_parameters` saves gate_up_proj as `experts.base_layer`, and down_proj as `experts`."""
    stacked = [module for module in subject.modules if module.endswith((".experts", ".experts.base_layer"))]
    single = [module for module in subject.modules if re.search(r"\.experts\.\d+\.", module)]
    architectures = subject.hint.fields.get("architectures")
    takes_stacks = _STACKS_EXPERTS.search(str(architectures)) is not None
    if alone := [m for m in stacked if m.endswith(".experts") and f"{m}.base_layer" not in subject.modules]:
        message = f"{SERVER} refuses LoRA on only one of the experts' gate_up_proj and down_proj. {_MERGE}"
        yield warning(Code.SERVER_REFUSES, message, file=subject.file, tensors=alone)
    elif stacked and not takes_stacks:
        where = (
            "this architecture"
            if architectures
            else "all but gpt-oss, Gemma 4 and a few others (see `--base`)"
        )
        message = (
            f"By default {SERVER} refuses LoRA on fused 3D experts for {where}. Start it with "
            "--enable-mixed-moe-lora-format, and set is_3d_lora_weight=True on the LoRA request."
        )
        yield warning(Code.SERVER_REFUSES, message, file=subject.file, tensors=stacked)
    elif single and takes_stacks:
        message = (
            f"By default {SERVER} refuses a LoRA for each expert in this architecture. Start it with "
            "--enable-mixed-moe-lora-format."
        )
        yield warning(Code.SERVER_REFUSES, message, file=subject.file, tensors=single)
