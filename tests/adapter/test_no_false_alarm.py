"""Bases that are loaded in other ways than they are stored, and that a new process gets all the same."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from hf_safe_save import SafeAdapterSave, save_adapter, verify
from support import oracle, ranks
from support.backends import needs_newest
from support.models import save_tiny_llama
from support.training import build_trainer, resized

SIZES = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 4, "vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
SEQ2SEQ = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "image_size": 16,
    "patch_size": 8,
}
# The class that was saved, its config, and the class that loads it.
FAMILIES = {
    "mixtral": ("MixtralForCausalLM", {**SIZES, "num_local_experts": 12}, "AutoModelForCausalLM"),
    "tied gpt2": (
        "GPT2LMHeadModel",
        {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 96},
        "AutoModelForCausalLM",
    ),
    "head added": (
        "GPT2Model",
        {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 96},
        "AutoModelForCausalLM",
    ),
    "head dropped": ("LlamaForCausalLM", SIZES, "AutoModel"),
    "bert": ("BertForPreTraining", SIZES, "AutoModelForMaskedLM"),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 32, "d_ff": 32, "num_layers": 1, "vocab_size": 96},
        "AutoModelForSeq2SeqLM",
    ),
    "marian": (
        "MarianMTModel",
        {**SEQ2SEQ, "vocab_size": 96, "pad_token_id": 0, "decoder_start_token_id": 0},
        "AutoModelForSeq2SeqLM",
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": {**SIZES, "model_type": "llama"},
            "vision_config": {**VISION, "model_type": "clip_vision_model"},
        },
        "LlavaForConditionalGeneration",
    ),
    "one tower of two": (
        "CLIPModel",
        {"text_config": {**SIZES, "num_hidden_layers": 1}, "vision_config": VISION},
        "CLIPTextModel",
    ),
    "vit": ("ViTForImageClassification", VISION, "AutoModelForImageClassification"),
    "wav2vec2": ("Wav2Vec2ForCTC", {**VISION, "conv_dim": [8] * 7}, "AutoModelForCTC"),
}


def first_linear(model):
    return next(
        name
        for name, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D", "Linear4bit")
    )


def findings_on(folder, output, auto="AutoModelForCausalLM", *, change=None, config=None, **load):
    def body():
        model = getattr(transformers, auto).from_pretrained(folder, **load)
        if change:
            change(model)
        options = {"target_modules": [first_linear(model)], **(config or {})}
        return save_adapter(peft.get_peft_model(model, peft.LoraConfig(**options)), output).findings

    (outcome,) = ranks.run(1, body)
    assert not outcome.logged("[base-unknown]")
    return outcome.value


def assert_silent(folder, output, *args, **options):
    assert not findings_on(folder, output, *args, **options)
    assert all(".lora_" in key for key in load_file(output / "adapter_model.safetensors"))
    assert "base-mismatch" not in {finding.code for finding in verify(output, base=folder).findings}


def saved(family, folder):
    kind, config, auto = FAMILIES[family]
    kind = getattr(transformers, kind)
    torch.manual_seed(0)
    kind(kind.config_class(**config)).save_pretrained(folder)
    return auto


@pytest.mark.core
@pytest.mark.parametrize("family", FAMILIES)
def test_names_that_transformers_converts_ties_or_computes(tmp_path, family):
    assert_silent(tmp_path / "base", tmp_path / "out", saved(family, tmp_path / "base"))


def test_a_change_in_experts_that_were_joined_on_load_is_found(tmp_path):
    def change(model):
        next(p for name, p in model.named_parameters() if "experts" in name).data *= 2

    (finding,) = findings_on(
        tmp_path / "base", tmp_path / "out", saved("mixtral", tmp_path / "base"), change=change
    )
    assert finding.code == "base-tensors-saved"
    assert "experts" in finding.tensors[0]


@pytest.mark.core
def test_pickled_shards_with_the_old_names_of_layer_norms(tmp_path):
    saved("bert", folder := tmp_path / "base")
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    old = {
        k.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): v
        for k, v in tensors.items()
    }
    torch.save(
        {k: v.T.contiguous().T if v.ndim == 2 else v for k, v in old.items()}, folder / "pytorch_model.bin"
    )
    assert_silent(folder, tmp_path / "out", "AutoModel")


@pytest.mark.core
@pytest.mark.parametrize(
    "options",
    [
        {"torch_dtype": torch.float16},
        {"torch_dtype": torch.bfloat16, "change": lambda model: model.float()},
        {"config": {"target_modules": ["q_proj"], "layer_replication": [[1, 2], [0, 2]]}},
        {"attention_dropout": 0.1, "use_cache": False, "attn_implementation": "eager"},
    ],
    ids=["cast", "cast and back", "repeated layers", "training settings"],
)
def test_casts_and_settings(tmp_path, options):
    folder = save_tiny_llama(tmp_path / "whole", tie_word_embeddings=True)
    transformers.AutoModelForCausalLM.from_pretrained(folder).save_pretrained(
        tmp_path / "base", max_shard_size="20KB"
    )
    assert_silent(tmp_path / "base", tmp_path / "out", **options)


def test_a_pooler_that_was_left_out(tmp_path):
    saved("bert", tmp_path / "base")
    assert_silent(tmp_path / "base", tmp_path / "out", "AutoModel", add_pooling_layer=False)


def test_a_base_that_is_stored_quantized(base, tmp_path):
    pytest.importorskip("bitsandbytes")

    def store():
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=torch.bfloat16)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            base, quantization_config=config, device_map="cpu"
        )
        model.save_pretrained(tmp_path / "base")

    ranks.run(1, store)
    assert_silent(tmp_path / "base", tmp_path / "out", device_map="cpu")
    assert "base-mismatch" not in {finding.code for finding in verify(tmp_path / "out", base=base).findings}


@pytest.mark.core
def test_an_output_layer_that_the_file_keeps_apart(tmp_path):
    """As FLAN-T5's does, whose config class ties it all the same."""
    saved("t5", folder := tmp_path / "base")
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {**tensors, "lm_head.weight": -tensors["shared.weight"]},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "tie_word_embeddings": False}))
    assert_silent(folder, tmp_path / "out", "AutoModelForSeq2SeqLM")


def test_an_output_layer_that_was_untied_and_changed_is_told(tmp_path):
    def change(model):
        model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight)

    folder = save_tiny_llama(tmp_path / "base", tie_word_embeddings=True)
    (finding,) = findings_on(folder, tmp_path / "out", change=change)
    assert (finding.code, finding.tensors) == ("base-differs", ("lm_head.weight",))


@needs_newest
@pytest.mark.parametrize("init", ["loftq", "orthogonal", "gaussian"])
def test_initializations_that_loading_repeats(base, tmp_path, init):
    config = {"init_lora_weights": init, "loftq_config": peft.LoftQConfig() if init == "loftq" else {}}
    assert_silent(base, tmp_path, config=config)


@needs_newest
def test_kasa(base, tmp_path):
    """It truncates the base's weights, and does so again when it is loaded."""
    assert_silent(base, tmp_path, config={"kasa_config": peft.KasaConfig()})
    assert [finding.code for finding in verify(tmp_path, base=base).findings] == ["untrained"]


@needs_newest
def test_trainable_tokens_in_a_tied_and_resized_model(tmp_path):
    base = save_tiny_llama(tmp_path / "base", tie_word_embeddings=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<a>", "<b>"])

    def body():
        trainer = build_trainer(
            "single",
            base,
            tmp_path / "run",
            [SafeAdapterSave()],
            adapt=lambda model: resized(model, 98, trainable_token_indices=[96, 97]),
        )
        trainer.processing_class = trainer.callback_handler.processing_class = tokenizer
        trainer.train()
        return oracle.observe(trainer)

    (outcome,) = ranks.run(1, body)
    assert (
        oracle.distance(base, tmp_path / "run/final_adapter", outcome.value["logits"], vocabulary=98) < 1e-5
    )
    assert not outcome.logged("hf_safe_save WARNING")
    assert not verify(tmp_path / "run").findings


def test_a_unet_of_diffusers(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    unet = diffusers.UNet2DConditionModel(block_out_channels=[32], cross_attention_dim=8, **blocks)
    unet.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))
    assert not save_adapter(unet, tmp_path).findings
    saved = {
        k.removeprefix("base_model.model."): v
        for k, v in load_file(tmp_path / "adapter_model.safetensors").items()
    }
    torch.testing.assert_close(saved, peft.get_peft_model_state_dict(unet), atol=0, rtol=0)
