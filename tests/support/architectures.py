"""Tiny random models of many of transformers' architectures, and inputs for each."""

import torch
import transformers

from support.oracle import PROBE

# Each config, and each of its parts, takes those of these that it has.
_SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "embed_dim", "out_hidden_size"], 32),
    **dict.fromkeys(["word_embed_proj_dim", "embedding_size", "pooler_hidden_size", "projection_dim"], 32),
    **dict.fromkeys(["intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "intermediate_size_mlp"], 48),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "ffn_hidden_size"], 48),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth"], 2),
    **dict.fromkeys(["encoder_layers", "decoder_layers", "num_decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "n_head", "n_heads", "num_heads"], 4),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 24),
    **dict.fromkeys(["head_dim", "d_kv", "patch_size", "num_mel_bins"], 8),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["bos_token_id", "decoder_start_token_id"], 1),
    **dict.fromkeys(["image_token_id", "image_token_index"], 3),
    **dict.fromkeys(["num_experts_per_tok", "eos_token_id"], 2),
    "vocab_size": 96, "pad_token_id": 0, "image_size": 16, "max_source_positions": 8,
}  # fmt: skip
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_QWEN3_VL = {"text_config": _MROPE, "vision_config": {"deepstack_visual_indexes": [0]}}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}

_IDS = PROBE["input_ids"]
_RANDOM = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
_TEXT = {"input_ids": _IDS, "labels": _IDS}
_LABELS = torch.tensor([0, 1])
_WITH_IMAGE = {
    "input_ids": torch.cat([torch.full((2, 4), 3), _IDS], 1),
    "labels": torch.cat([torch.full((2, 4), -100), _IDS], 1),
    "pixel_values": _RANDOM,
}
_CAUSAL = (
    "llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt2 gpt_neox opt bloom falcon olmo2 "
    "granite cohere starcoder2 mamba mixtral qwen2_moe qwen3_moe olmoe gpt_oss granitemoe "
    "glm4_moe llama4_text"
)

# By model type: the class that loads it, a batch with labels, and settings that `_SMALL` lacks.
ARCHITECTURES = {
    **dict.fromkeys(_CAUSAL.split(), ("CausalLM", _TEXT, {})),
    "deepseek_v3": ("CausalLM", _TEXT, _LATENT),
    "qwen3_next": ("CausalLM", _TEXT, _LINEAR),
    "t5": ("Seq2SeqLM", _TEXT, {"decoder_start_token_id": 0}),
    "bart": ("Seq2SeqLM", _TEXT, {}),
    **dict.fromkeys(
        ["bert", "roberta", "distilbert", "deberta-v2", "modernbert"],
        ("SequenceClassification", {"input_ids": _IDS, "labels": _LABELS}, {}),
    ),
    **dict.fromkeys(
        ["vit", "dinov2"], ("ImageClassification", {"pixel_values": _RANDOM, "labels": _LABELS}, {})
    ),
    "whisper": ("SpeechSeq2Seq", {"input_features": _RANDOM[:, 0, :8], "labels": _IDS}, {}),
    "llava": ("ImageTextToText", _WITH_IMAGE, {}),
    "gemma3": ("ImageTextToText", _WITH_IMAGE, {"mm_tokens_per_image": 4}),
    "qwen2_5_vl": ("ImageTextToText", _TEXT, {"text_config": _MROPE}),
    "qwen3_vl": ("ImageTextToText", _TEXT, _QWEN3_VL),
    "qwen3_vl_moe": ("ImageTextToText", _TEXT, _QWEN3_VL),
}


def save_tiny(kind, folder, **sizes):
    """Gives the class that loads it."""
    task, _, own = ARCHITECTURES[kind]
    default = transformers.AutoConfig.for_model(kind)
    auto = getattr(transformers, f"AutoModelFor{task}")
    torch.manual_seed(0)
    auto.from_config(type(default)(**_shrunk(default, _SMALL | sizes, own))).save_pretrained(folder)
    return auto


def _shrunk(config, sizes, own):
    fields = {key: value for key, value in sizes.items() if key in vars(config)} | own
    for key, part in vars(config).items():
        if isinstance(part, transformers.PretrainedConfig):
            fields[key] = {"model_type": part.model_type, **_shrunk(part, sizes, own.get(key, {}))}
    return fields
