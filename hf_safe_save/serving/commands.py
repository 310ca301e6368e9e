"""The shell commands that serve an export, and the one that proves it."""

from __future__ import annotations

import json
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from hf_safe_save.checks.servers import MIXED_EXPERTS, VLLM, VLLM_RANKS, vllm_rank_limit

_HOST = "127.0.0.1"


class Written(NamedTuple):
    """What an export consists of. The paths are absolute."""

    folder: Path
    base: Path
    rank: int
    # The chat template of training, unless `base` has it.
    template: Path | None
    has_outputs: bool
    # Only of a causal language model can a server be asked for next tokens.
    is_causal: bool
    # Whether it has a LoRA for each expert, of a model for which vLLM expects one stack.
    mixes_experts: bool


def commands_for(server: str, written: Written) -> list[str]:
    export, base, rank, template, has_outputs, is_causal, mixes_experts = written
    if server == VLLM:
        name, port = re.sub(r"[^\w.]+", "-", export.name, flags=re.ASCII).strip("-") or "adapter", 8000
        # vLLM splits the short form at these two.
        is_plain = not re.search("[=,]", str(export))
        module = f"{name}={export}" if is_plain else json.dumps({"name": name, "path": str(export)})
        serve = ["vllm", "serve", base, "--enable-lora", "--lora-modules", module]
        serve += ["--max-lora-rank", vllm_rank_limit(rank)] if rank > VLLM_RANKS[0] else []
        serve += [MIXED_EXPERTS] if mixes_experts else []
        serve += ["--chat-template", template] if template else []
        before, chosen = [], ["--model", name]
    else:
        model, lora, port = export / "base.gguf", export / "adapter.gguf", 8080
        before = [
            ["python", "convert_hf_to_gguf.py", base, "--outfile", model],
            ["python", "convert_lora_to_gguf.py", export, "--base", base, "--outfile", lora],
        ]
        serve, chosen = ["llama-server", "--model", model, "--lora", lora], []
        serve += ["--jinja", "--chat-template-file", template] if template else []
    lines = [*before, [*serve, "--host", _HOST, "--port", port]]
    verify = ["hf-safe-save", "verify", export]
    if is_causal:
        # Without a record, the server is compared with the export as it loads here.
        lines.append(
            [*verify, *([] if has_outputs else ["--run"]), "--url", f"http://{_HOST}:{port}", *chosen]
        )
    elif has_outputs:
        lines.append([*verify, "--run"])
    return [shlex.join(map(str, words)) for words in lines]
