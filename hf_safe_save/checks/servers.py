"""How an adapter differs from the plain LoRA that vLLM and llama.cpp serve correctly.

`verify --for` reports these differences. `export` removes them, and asks this file what must go where.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from hf_safe_save.checks import methods
from hf_safe_save.checks.subject import BaseHint, Subject
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code, Finding, Severity, sample
from hf_safe_save.formats.model_record import may_change_outputs

VLLM, LLAMA_CPP = "vllm", "llama.cpp"
# The releases whose source these rules follow.
RELEASES = {VLLM: "vLLM 0.35.0", LLAMA_CPP: "llama.cpp b9222"}
# The values that vLLM's --max-lora-rank takes, from its default upwards.
VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)
MIXED_EXPERTS = "--enable-mixed-moe-lora-format"

# The fields of a config that make a LoRA compute more than the product of two factors.
_VARIANTS = {
    "use_dora": "DoRA",
    "lora_bias": "lora_bias",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "layer_replication",
    "use_bdlora": "block-diagonal LoRA",
    "use_qalora": "QALoRA",
    "kasa_config": "KaSA",
}
_PLAIN_INITIALIZATIONS = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")
_FACTORS = (".lora_A.weight", ".lora_B.weight", ".lora_embedding_A", ".lora_embedding_B")
_VLLM_HEADS = ("classifier", "score")
# Modules whose LoRA some release of a server leaves out, with the flag by which the newest vLLM takes it.
_LEFT_OUT = {
    "embeddings": (rf"(^|\.)({'|'.join(methods.EMBEDDINGS)})$", "--enable-lora-embedding-modules"),
    "towers and projectors": (
        r"(^|\.)((vision|audio)_(tower|model)|visual|multi_modal_projector|connector|embed_(vision|audio))\.",
        "--enable-tower-connector-lora",
    ),
    # The servers use these weights directly, and not as layers.
    "routers and latent attention": (r"\.(gate|router|kv_b_proj)$", None),
}
_STACKED_EXPERTS = re.compile(r"\.experts(\.base_layer)?$")
_VLLM_STACKS = re.compile(
    r"GptOss|Gemma4|Qwen3VLMoe|Qwen3OmniMoe|Qwen3_5MoeForCond|InternS1Pro|InternS2Preview"
)
_TO_BASE = "moves that into a new base"
_TO_MERGE = "refuses too: use `hf-safe-save merge`"


class Change(NamedTuple):
    """One difference. A note is for what this release serves correctly, and an older one may not."""

    code: Code
    severity: Severity
    # The first completes "The server", and the second "export".
    fault: str
    cure: str
    tensors: tuple[str, ...] = ()
    # Whether a new base is needed even if the adapter changes none of the base's tensors.
    needs_base: bool = False

    def finding(self, server: str, file: str) -> Finding:
        message = f"{RELEASES[server]} {self.fault}. `hf-safe-save export` {self.cure}."
        return Finding(self.code, self.severity, message, file, self.tensors)


def require_server(server: object) -> None:
    if not isinstance(server, str) or server not in RELEASES:
        message = f"server={server!r:.100} is not known. The choices are: {', '.join(RELEASES)}."
        raise fail(Code.BAD_ARGUMENT, message)


def takes_lora(module: str) -> bool:
    """Whether every release of both servers applies a LoRA on this module."""
    return not any(re.search(pattern, module) for pattern, _ in _LEFT_OUT.values())


def vllm_rank_limit(rank: int) -> int | None:
    """The smallest --max-lora-rank that admits `rank`. None if there is none."""
    return next((limit for limit in VLLM_RANKS if limit >= rank), None)


def vllm_wants_stacks(base: BaseHint) -> bool:
    """Whether vLLM takes the LoRA of this model's experts as one stack, and single ones only with a flag."""
    return _VLLM_STACKS.search(str(base.fields.get("architectures"))) is not None


def changes_for(server: str, subject: Subject, has_new_tokens: bool) -> Iterator[Change]:
    """`has_new_tokens` is whether the adapter's tokenizer has more tokens than its base's."""
    if subject.config.method == "LORA":
        for rule in (_arithmetic, _other_tensors, _modules):
            yield from rule(server, subject)
    else:
        cure = "converts an update of low rank. For any other, use `hf-safe-save merge`"
        yield _refuses(f"serves LoRA only, not {subject.config.method}", cure)
    yield from _changed_base(server, subject, has_new_tokens)


def _arithmetic(server: str, subject: Subject) -> Iterator[Change]:
    config, is_vllm = subject.config, server == VLLM
    if variants := [name for field, name in _VARIANTS.items() if config.fields.get(field)]:
        cure = "moves what is not plain LoRA into a new base, or refuses if `hf-safe-save merge` would"
        yield _refuses(f"refuses {', '.join(variants)}", cure)
    if (start := config.text("init_lora_weights")) and start.lower() not in _PLAIN_INITIALIZATIONS:
        fault = f"{'refuses' if is_vllm else 'ignores'} init_lora_weights={start:.40}, which changes the base"
        yield (_refuses if is_vllm else _ignores)(fault, "converts the adapter for the original base")
    for field, is_served in (
        ("use_rslora", is_vllm),
        ("alpha_pattern", False),
        ("rank_pattern", not is_vllm),
    ):
        if config.fields.get(field):
            fault = f"{'ignored' if is_vllm else 'ignores'} {field}{' before 0.32' if is_vllm else ''}"
            fault = (
                f"takes {field}, though not every server does"
                if is_served
                else f"{fault}, and scales wrongly"
            )
            yield _ignores(fault, "writes one rank, with the scaling inside B", is_served=is_served)
    ranks = [config.number("r"), *config.mapping("rank_pattern").values()]
    if is_vllm and (rank := max((n for n in ranks if type(n) is int), default=0)) > VLLM_RANKS[0]:
        cure = "prints the --max-lora-rank that it needs" if vllm_rank_limit(rank) else _TO_MERGE
        yield _refuses(f"by default refuses a rank over {VLLM_RANKS[0]}, and this is {rank}", cure)
    if not is_vllm and config.fields.get("fan_in_fan_out"):
        yield _refuses("cannot convert LoRA on Conv1D layers", _TO_MERGE)


def _other_tensors(server: str, subject: Subject) -> Iterator[Change]:
    config, heads = subject.config, _VLLM_HEADS if server == VLLM else ()
    others = [name for name in subject.tensors if not name.endswith(_FACTORS) and "lora_" not in name]
    listed = config.names("modules_to_save")
    saved = [module for module in listed if any(f"{module}." in name for name in others)]
    # Newer releases of PEFT list heads that the model lacks, and vLLM goes by the list.
    if heads and (unused := [module for module in listed if module not in (*saved, *heads)]):
        fault = f"refuses {sample(unused)} in modules_to_save, though the file has no tensors for it"
        yield _refuses(f"{fault}: take it out of the config", "does so")
    if refused := [module for module in saved if module not in heads]:
        verb = "refuses" if heads else "refuses or ignores"
        yield _refuses(f"{verb} modules_to_save ({sample(refused)})", _TO_BASE)
    elif saved:
        fault = "takes a classifier's head, which older releases refuse"
        yield Change(Code.SERVER_REFUSES, Severity.INFO, fault, _TO_BASE)
    others = [name for name in others if not any(f"{module}." in name for module in saved)]
    if skipped := [name for name in others if name.endswith(".base_layer.weight")]:
        kind = "embeddings" if all(map(methods.is_embedding, skipped)) else "weights of the base"
        yield _ignores(f"does not use the saved {kind}", f"{_TO_BASE}, if they differ", skipped)
    if refused := [name for name in others if name not in skipped]:
        kind = "saved embeddings or other tensors" if any(map(methods.is_embedding, refused)) else "tensors"
        yield _refuses(f"stops at {len(refused)} {kind} that are not LoRA's", _TO_BASE, refused)
    elif heads and config.fields.get("bias", "none") != "none":
        yield _refuses("refuses a config with trained biases", _TO_BASE)


def _modules(server: str, subject: Subject) -> Iterator[Change]:
    modules, base = list(subject.modules), subject.hint
    for kind, (pattern, flag) in _LEFT_OUT.items():
        if found := [module for module in modules if re.search(pattern, module)]:
            unless = f"unless it is started with {flag}" if flag and server == VLLM else "in some models"
            yield _ignores(f"ignores LoRA on {kind} {unless}", _TO_BASE, found)
    if stacked := [module for module in modules if _STACKED_EXPERTS.search(module)]:
        cure = f"writes one LoRA for each expert, or else {_TO_BASE}"
        if any(m.endswith(".experts") and f"{m}.base_layer" not in modules for m in stacked):
            yield _refuses("refuses LoRA on only one of the experts' two stacks", _TO_BASE, stacked)
        elif server != VLLM:
            yield _refuses("refuses LoRA on stacked experts", cure, stacked)
        else:
            fault = (
                "refuses LoRA on stacked experts, but for gpt-oss and a few others, unless it is started "
                f"with {MIXED_EXPERTS}"
            )
            yield _refuses(fault, cure, stacked)._replace(severity=_severity(vllm_wants_stacks(base)))
    single = [module for module in modules if re.search(r"\.experts\.\d+\.", module)]
    if single and server == VLLM and vllm_wants_stacks(base):
        fault = "by default refuses a LoRA for each expert in this architecture"
        yield _refuses(fault, f"prints the flag {MIXED_EXPERTS}", single)
    # Qwen2-VL is stored without the prefix, and vLLM takes its keys either way.
    is_composite = "text_config" in base.fields and not str(base.fields.get("model_type")).startswith("qwen2")
    misfit = (
        r"(model\.)?language_model\." if base.is_one_model else r"model\.layers\." if is_composite else None
    )
    if misnamed := [module for module in modules if misfit and re.match(misfit, module)]:
        fault = "serves the bare base if" if server == VLLM else "does not mind, though vLLM does, that"
        fault += " the keys have another prefix than the base's modules"
        yield _ignores(fault, "renames them", misnamed, is_served=server != VLLM)


def _changed_base(server: str, subject: Subject, has_new_tokens: bool) -> Iterator[Change]:
    record, stored = subject.record, subject.hint.fields
    edits = record.model.config if record and record.model else {}
    changed = [path for path in edits if may_change_outputs(path.rpartition(".")[2])]
    ends, known = (_as_list(fields.get("eos_token_id")) for fields in (edits, stored))
    changed += ["eos_token_id"] if stored and any(token not in known for token in ends) else []
    faults = (
        [f"does not know that training changed {sample(changed)} in the base's config"] if changed else []
    )
    if has_new_tokens:
        faults.append("uses the base's tokenizer, which lacks the tokens that training added")
    if "quantization_config" in stored:
        faults += ["cannot convert a base that is stored quantized"] if server != VLLM else []
    elif record and (record.base.dtype == "quantized" or (record.model and record.model.quantization)):
        faults.append("does not know that training saw the base quantized")
    for fault in faults:
        yield _ignores(fault, "writes a new base that is as training had it")._replace(needs_base=True)


def _refuses(fault: str, cure: str, tensors: list[str] | None = None) -> Change:
    return Change(Code.SERVER_REFUSES, Severity.WARNING, fault, cure, tuple(tensors or ()))


def _ignores(fault: str, cure: str, tensors: list[str] | None = None, *, is_served: bool = False) -> Change:
    return Change(Code.SERVER_IGNORES, _severity(is_served), fault, cure, tuple(tensors or ()))


def _severity(is_served: bool) -> Severity:
    return Severity.INFO if is_served else Severity.WARNING


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [] if value is None else [value]
