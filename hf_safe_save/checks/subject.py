"""What a check is, and everything that it may look at."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from hf_safe_save.checks import methods
from hf_safe_save.checks.adapter_config import AdapterConfig
from hf_safe_save.findings import Finding
from hf_safe_save.formats.digests import DigestRecord
from hf_safe_save.formats.tensors import Scanned

# Architectures whose layers all have the same modules. Hybrids, such as Jamba, rightly leave gaps.
_LLAMA_LIKE = frozenset({"gemma", "gemma2", "gemma3_text", "llama", "mistral", "qwen2", "qwen3"})
_UNIFORM = _LLAMA_LIKE | {
    "bert", "bloom", "distilbert", "falcon", "gpt2", "gpt_neox", "gptj", "opt", "phi", "phi3", "roberta",
    "vit", "xlm-roberta",
}  # fmt: skip
_PART_CONFIG = re.compile(r"(text|llm|language|vision|visual|audio|thinker)(_config)?")
_LAYERS_DIFFER = re.compile(
    r"hybrid|mamba|block_(configs|types?)|cross_attention_layers|(attn|expert|moe)_layer|full_att|kv_shared"
    r"|k_eq_v|dense_(replace|layers)|mlp_only_layers"
)
_XLORA_KEYS = ("base_model.internal_xlora_classifier.", "base_model.lora_model.")


@dataclass(frozen=True)
class BaseHint:
    """config.json of the base that the adapter names, when it happens to be on this machine."""

    fields: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_uniform(self) -> bool:
        return str(self.fields.get("model_type")) in _UNIFORM

    @property
    def is_llama_like(self) -> bool:
        return str(self.fields.get("model_type")) in _LLAMA_LIKE

    @cached_property
    def is_one_model(self) -> bool:
        """Whether the base is known not to be put together from others, as LLaVA is."""
        return "model_type" in self.fields and not any(
            isinstance(value, dict) and ("model_type" in value or _PART_CONFIG.fullmatch(key))
            for key, value in self.fields.items()
        )

    @cached_property
    def is_hybrid(self) -> bool:
        """Whether the config has a field by which some layers differ from others."""
        inner = self.fields.get("text_config")
        fields = {**self.fields, **(inner if isinstance(inner, dict) else {})}
        kinds = fields.get("layer_types")
        if isinstance(kinds, list) and any(
            kind not in ("full_attention", "sliding_attention") for kind in kinds
        ):
            return True
        return any(value and _LAYERS_DIFFER.search(key) for key, value in fields.items())

    def size(self, *keys: str) -> int:
        """The first of `keys` that the config has, or 0."""
        return next((n for key in keys if type(n := self.fields.get(key)) is int and n > 0), 0)


@dataclass(frozen=True)
class Subject:
    """One file of an adapter's weights, already read: each tensor's shape, digest and summary of values."""

    file: str
    tensors: Mapping[str, Scanned]
    config: AdapterConfig
    hint: BaseHint = field(default_factory=BaseHint)
    # The digests that were saved in the file, if this package wrote it.
    record: DigestRecord | None = None
    config_file: Path | None = None

    @cached_property
    def modules(self) -> dict[str, dict[str, Scanned]]:
        """The method's own tensors, by the module's name in the base model and then by part."""
        modules: dict[str, dict[str, Scanned]] = {}
        for name, tensor in self.tensors.items():
            if found := methods.split(name, self.config.prefix):
                modules.setdefault(methods.in_base(found.module), {})[found.part] = tensor
        return modules

    @cached_property
    def others(self) -> dict[str, Scanned]:
        """The tensors that are not the method's own: heads, biases, embeddings and prompts."""
        return {n: t for n, t in self.tensors.items() if not methods.split(n, self.config.prefix)}

    @property
    def is_untrained(self) -> bool:
        """Whether every factor that starts at zero still is."""
        factors = [
            tensor
            for parts in self.modules.values()
            for part, tensor in parts.items()
            if part in methods.STARTS_AT_ZERO and tensor.info.size
        ]
        return bool(factors) and not any(tensor.filled_rows for tensor in factors)

    @property
    def is_xlora_expert(self) -> bool:
        """Beside an X-LoRA adapter PEFT writes its experts, under keys that follow no rule."""
        return self.config.method != "XLORA" and any(name.startswith(_XLORA_KEYS) for name in self.tensors)


# Opens no file and changes nothing. It gives an error for what is certain, and a warning for what is likely.
Check = Callable[[Subject], Iterable[Finding]]
