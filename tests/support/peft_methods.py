"""A small config for every method in the installed PEFT, and for some of their variants."""

import dataclasses

import peft
import pytest
import transformers

from support.training import lora

SMALL = {"r": 4, "target_modules": ["q_proj", "v_proj"], "num_virtual_tokens": 4, "n_frequency": 50}
SETTINGS = {
    "ADALORA": {"r": 8, "init_r": 6, "target_r": 3, "total_step": 3},
    "ADAMSS": {"num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 4, "adapter_layers": 2, "target_modules": None},
    "C3A": {"block_size": 8},
    "CPT": {"cpt_token_ids": [4, 5, 6, 7], "cpt_mask": [1] * 4, "cpt_tokens_type_mask": [1, 2, 3, 4]},
    "FROD": {"progressbar": False, "sparse_rate": 0.1},
    "IA3": {"feedforward_modules": []},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "OFT": {"oft_block_size": 0},
    "P_TUNING": {"encoder_hidden_size": 16},
    "POLY": {"n_tasks": 2},
    "ROAD": {"group_size": 8},
    "SHADOW": {"target_modules": None},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [5, 6, 7]},
    "VBLORA": {"num_vectors": 8, "vector_length": 8},
    "XLORA": {"hidden_size": 32, "xlora_size": 8},
}
VARIANTS = {
    "dora": ("LORA", {"use_dora": True}),
    "lora-with-tokens": ("LORA", {"trainable_token_indices": [5, 6]}),
    "lora-on-embeddings": ("LORA", {"target_modules": ["embed_tokens", "lm_head"]}),
    "lora-on-parameters": ("LORA", {"target_modules": [], "target_parameters": ["mlp.up_proj.weight"]}),
    "prefix-projection": ("PREFIX_TUNING", {"prefix_projection": True, "encoder_hidden_size": 16}),
    "p-tuning-lstm": ("P_TUNING", {"encoder_reparameterization_type": "LSTM", "encoder_num_layers": 1}),
    "vblora-top-k": ("VBLORA", {"save_only_topk_weights": True}),
    "vera-without-projections": ("VERA", {"save_projection": False}),
}
CONFIGS = {getattr(kind, "value", kind): config for kind, config in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()}
CASES = {**{method: (method, {}) for method in CONFIGS}, **VARIANTS}


def make_config(method, settings, base, folder):
    fields = {field.name for field in dataclasses.fields(CONFIGS[method])}
    if not settings.keys() <= fields:
        pytest.skip("not in this release of PEFT")
    chosen = {name: value for name, value in {**SMALL, **SETTINGS.get(method, {})}.items() if name in fields}
    if method == "XLORA":
        chosen["adapters"] = {}
        for name in ("0", "1"):
            expert = lora(transformers.AutoModelForCausalLM.from_pretrained(base), init_lora_weights=False)
            expert.save_pretrained(folder / name)
            chosen["adapters"][name] = str(folder / name)
    return CONFIGS[method](task_type="CAUSAL_LM", **{**chosen, **settings})
