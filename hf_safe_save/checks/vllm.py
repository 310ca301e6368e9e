"""What vLLM refuses or ignores in an adapter that PEFT loads.

The rules follow lora/peft_helper.py, lora/utils.py and lora/lora_model.py of the release named here.
"""

from __future__ import annotations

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

    ranks = [config.number("r"), *config.mapping("rank_pattern").values()]
    if (rank := max((n for n in ranks if type(n) is int), default=0)) > _DEFAULT_MAX_RANK:
        limit = next((limit for limit in _MAX_RANKS if limit >= rank), None)
        remedy = f"Start it with --max-lora-rank {limit}." if limit else _MERGE
        message = f"By default {SERVER} refuses a rank over {_DEFAULT_MAX_RANK}, and this is {rank}. {remedy}"
        yield warning(Code.SERVER_REFUSES, message, file=file)
