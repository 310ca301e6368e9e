"""A stock save of every method in the installed PEFT's registry."""

import dataclasses

import peft
import torch
import transformers
from peft.mapping import PEFT_TYPE_TO_CONFIG_MAPPING

METHODS = sorted(str(getattr(kind, "value", kind)) for kind in PEFT_TYPE_TO_CONFIG_MAPPING)

_OPTIONS = {
    "ADALORA": {"total_step": 10},
    "ADAPTION_PROMPT": {"adapter_len": 4, "adapter_layers": 1, "target_modules": None},
    "C3A": {"block_size": 8},
    "FOURIERFT": {"n_frequency": 16},
    "IA3": {"target_modules": ["v_proj", "down_proj"], "feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "OFT": {"oft_block_size": 0},
    "P_TUNING": {"encoder_hidden_size": 16},
    "ROAD": {"group_size": 8},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [5, 6]},
    "VBLORA": {"vector_length": 8, "num_vectors": 6},
    "WAVEFT": {"n_frequency": 16},
    "CPT": {"cpt_token_ids": [4, 5, 6, 7], "cpt_mask": [1] * 4, "cpt_tokens_type_mask": [1] * 4},
    "SHADOW": {"target_modules": None},
}


def method_config(method, **options):
    kind = PEFT_TYPE_TO_CONFIG_MAPPING[method]
    fields = {field.name for field in dataclasses.fields(kind) if field.init}
    wanted = {
        "task_type": "CAUSAL_LM",
        "r": 4,
        "num_virtual_tokens": 4,
        "target_modules": ["q_proj", "v_proj"],
    }
    wanted |= _OPTIONS.get(method, {})
    return kind(**{name: value for name, value in wanted.items() if name in fields}, **options)


def as_if_trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * 0.05)
    return model


def method_model(method, base, scratch, **options):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, use_cache=False)
    if method == "XLORA":
        experts = {str(index): str(scratch / f"expert{index}") for index in range(2)}
        for folder in experts.values():
            method_model("LORA", base, scratch).save_pretrained(folder)
        options = {"hidden_size": model.config.hidden_size, "adapters": experts, **options}
    return as_if_trained(peft.get_peft_model(model, method_config(method, **options)))
