"""Kinds of model, and what an adapter brings besides its layers. transformers alone loads each result."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from hf_safe_save import merge, save_adapter, verify
from support.backends import NEWEST, needs_newest
from support.merging import CAUSAL, assert_computes, codes, load, lora, move, outputs, tensors_in, trained
from support.models import save_tiny_llama
from support.oracle import PROBE

IDS = PROBE["input_ids"]
LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {"vocab_size": 96, **LAYERS}
VISION = {"image_size": 16, "patch_size": 8, **LAYERS}
PIXELS = {"pixel_values": torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))}
SEQUENCES = {"input_ids": IDS, "decoder_input_ids": IDS}
T5 = {"vocab_size": 96, "d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 1, "num_heads": 4}
SEQ2SEQ, CLASSIFIER = transformers.AutoModelForSeq2SeqLM, transformers.AutoModelForSequenceClassification


def stored(tmp_path, auto, config, **options):
    torch.manual_seed(0)
    auto.from_config(config).save_pretrained(tmp_path / "base", **options)
    return tmp_path / "base"


def keys_in(folder):
    return set(tensors_in(folder))


def rename_keys(folder, rename):
    tensors = {rename(key): value for key, value in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def check(tmp_path, model, auto=CAUSAL, inputs=PROBE, *, ours=True, streams=True):
    """Saves the adapter, with or without us, and merges it. The result must compute what `model` does."""
    (save_adapter if ours else peft.PeftModel.save_pretrained)(model, tmp_path / "adapter")
    report = merge(tmp_path / "adapter", tmp_path / "merged")
    assert report.ok, report.findings
    assert report.proven == ours
    assert ("loaded-whole" not in codes(report)) == streams, report.findings
    assert_computes(tmp_path / "merged", outputs(model, inputs), auto, inputs)
    assert verify(tmp_path / "merged").proven
    return report


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        pytest.param({}, True, marks=pytest.mark.core),
        pytest.param({"modules_to_save": ["lm_head"]}, False, marks=pytest.mark.core),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        pytest.param({"trainable_token_indices": [5, 6]}, True, marks=needs_newest),
        pytest.param(
            {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True, marks=needs_newest
        ),
    ],
    ids=str,
)
def test_only_what_was_trained_apart_is_untied(tmp_path, settings, stays_tied):
    base = save_tiny_llama(tmp_path / "base", tie_word_embeddings=True)
    report = check(tmp_path, lora(base, **settings))
    assert transformers.AutoConfig.from_pretrained(tmp_path / "merged").tie_word_embeddings == stays_tied
    assert ("lm_head.weight" not in keys_in(tmp_path / "merged")) == stays_tied
    assert ("untied" not in codes(report)) == stays_tied


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    ("rows", "settings", "ours"),
    [
        (100, {}, True),
        (80, {}, False),
        (100, {"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        (100, {"target_modules": ["embed_tokens", "q_proj"]}, True),
    ],
    ids=str,
)
def test_a_resized_vocabulary(tmp_path, is_tied, rows, settings, ours):
    model = CAUSAL.from_pretrained(save_tiny_llama(tmp_path / "base", tie_word_embeddings=is_tied))
    model.resize_token_embeddings(rows, mean_resizing=False)
    check(tmp_path, trained(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings)), ours=ours)
    assert load(tmp_path / "merged").config.vocab_size == rows


@needs_newest
@pytest.mark.parametrize(
    "settings", [{"modules_to_save": ["embed_tokens"]}, {"target_modules": ["embed_tokens"]}]
)
def test_embeddings_with_a_buffer_that_is_not_stored(tmp_path, settings):
    config = transformers.Gemma3TextConfig(head_dim=8, num_key_value_heads=4, **TEXT)
    check(tmp_path, lora(stored(tmp_path, CAUSAL, config), **settings))


def test_a_saved_head_beside_tensors_that_come_from_a_seed(base, tmp_path):
    config = peft.FourierFTConfig(task_type="SEQ_CLS", n_frequency=50, target_modules=["q_proj"])
    check(tmp_path, trained(CLASSIFIER.from_pretrained(base), config), CLASSIFIER)


def test_trained_weights_of_the_base(base, tmp_path):
    model = lora(base)
    for name, parameter in model.named_parameters():
        if name.endswith(("norm.weight", "q_proj.base_layer.weight")):
            parameter.requires_grad_().data.mul_(1.5)
    check(tmp_path, model)


@pytest.mark.parametrize("options", [{"max_shard_size": "20KB"}, "pickled"], ids=str)
def test_the_base_in_other_files(tmp_path, options):
    base = stored(
        tmp_path, CAUSAL, transformers.LlamaConfig(**TEXT), **({} if options == "pickled" else options)
    )
    if options == "pickled":
        torch.save(load_file(base / "model.safetensors"), base / "pytorch_model.bin")
        (base / "model.safetensors").unlink()
    check(tmp_path, lora(base))


@pytest.mark.core
def test_conv1d_in_files_without_the_prefix(tmp_path):
    base = stored(tmp_path, CAUSAL, transformers.GPT2Config(vocab_size=96, n_embd=32, n_layer=2, n_head=4))
    rename_keys(base, lambda key: key.removeprefix("transformer."))
    check(tmp_path, lora(base, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True, bias="all"))


@pytest.mark.parametrize("has_old_names", [False, True])
def test_an_encoder_with_a_new_head(tmp_path, has_old_names):
    base = stored(tmp_path, transformers.AutoModelForMaskedLM, transformers.BertConfig(**TEXT))
    if has_old_names:
        rename_keys(
            base, lambda key: key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        )
    model = trained(CLASSIFIER.from_pretrained(base, num_labels=5), peft.LoraConfig(task_type="SEQ_CLS"))
    check(tmp_path, model, CLASSIFIER, streams=NEWEST or not has_old_names)
    assert load(tmp_path / "merged", CLASSIFIER).config.num_labels == 5

    # The base has no pooler, and stock PEFT does not save the one that was drawn for training.
    model.save_pretrained(tmp_path / "stock")
    report = merge(tmp_path / "stock", tmp_path / "from-stock")
    assert codes(report, "error") == ["tensors-missing"]
    assert "bert.pooler.dense.weight" in report.findings[-1].tensors


def test_an_encoder_without_a_head_needs_no_pooler(tmp_path):
    base = stored(tmp_path, transformers.AutoModelForMaskedLM, transformers.BertConfig(**TEXT))
    auto = transformers.AutoModel
    model = trained(auto.from_pretrained(base), peft.LoraConfig(task_type="FEATURE_EXTRACTION"))
    model.save_pretrained(tmp_path / "adapter")
    assert codes(merge(tmp_path / "adapter", tmp_path / "merged"), "warning") == ["tensors-missing"]
    torch.testing.assert_close(outputs(auto.from_pretrained(tmp_path / "merged")), outputs(model))


def test_labels_come_from_a_config_beside_the_adapter(base, tmp_path):
    labels = {0: "bad", 1: "fair", 2: "good"}
    model = trained(CLASSIFIER.from_pretrained(base, id2label=labels), peft.LoraConfig(task_type="SEQ_CLS"))
    model.config.save_pretrained(tmp_path / "adapter")
    check(tmp_path, model, CLASSIFIER)
    assert load(tmp_path / "merged", CLASSIFIER).config.id2label == labels


@pytest.mark.parametrize("is_tied", [True, False])
def test_t5(tmp_path, is_tied):
    base = stored(tmp_path, SEQ2SEQ, transformers.T5Config(**T5))
    if not is_tied:
        # As Flan-T5 is stored.
        config = json.loads((base / "config.json").read_text())
        config.pop("scale_decoder_outputs", None)
        (base / "config.json").write_text(json.dumps({**config, "tie_word_embeddings": False}))
        tensors = {**load_file(base / "model.safetensors"), "lm_head.weight": torch.randn(96, 32) / 8}
        save_file(tensors, base / "model.safetensors", {"format": "pt"})
    model = trained(SEQ2SEQ.from_pretrained(base), peft.LoraConfig(task_type="SEQ_2_SEQ_LM"))
    check(tmp_path, model, SEQ2SEQ, SEQUENCES)


def test_untying_t5_does_not_change_its_scale(tmp_path):
    base = stored(tmp_path, SEQ2SEQ, transformers.T5Config(**T5))
    config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", modules_to_save=["lm_head"])
    model = trained(SEQ2SEQ.from_pretrained(base), config)
    if NEWEST:
        check(tmp_path, model, SEQ2SEQ, SEQUENCES)
    else:
        model.save_pretrained(tmp_path / "adapter")
        assert codes(merge(tmp_path / "adapter", tmp_path / "merged"), "error") == ["not-mergeable"]


def test_bart_with_a_head_of_its_own(tmp_path):
    sizes = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    base = stored(tmp_path, SEQ2SEQ, transformers.BartConfig(vocab_size=96, d_model=32, **sizes))
    config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", modules_to_save=["lm_head"])
    check(tmp_path, trained(SEQ2SEQ.from_pretrained(base), config), SEQ2SEQ, SEQUENCES)


@pytest.mark.parametrize(
    ("config", "targets"),
    [
        (transformers.ViTConfig(**VISION), r".*\.(query|q_proj)"),
        (transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]), ["convolution"]),
    ],
    ids=["vit", "resnet"],
)
def test_an_image_classifier_with_other_labels(tmp_path, config, targets):
    auto = transformers.AutoModelForImageClassification
    base = stored(tmp_path, auto, config)
    model = auto.from_pretrained(base, num_labels=7, ignore_mismatched_sizes=True)
    model = trained(model, peft.LoraConfig(r=2, target_modules=targets, modules_to_save=["classifier"]))
    with torch.no_grad():
        # It moves BatchNorm's statistics.
        model.train()(**PIXELS)
    check(tmp_path, model.eval(), auto, PIXELS)
    assert keys_in(tmp_path / "merged") == keys_in(base)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": ["w1", "w2", "w3"]},
        pytest.param(
            {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}, marks=needs_newest
        ),
    ],
    ids=str,
)
def test_experts_keep_the_layout_of_the_base(tmp_path, settings):
    config = transformers.MixtralConfig(num_local_experts=11, num_key_value_heads=4, **TEXT)
    base = stored(tmp_path, CAUSAL, config)
    check(tmp_path, lora(base, **settings))
    assert keys_in(tmp_path / "merged") == keys_in(base)
    assert "model.layers.0.block_sparse_moe.experts.10.w1.weight" in keys_in(base)


def test_a_vision_language_model(tmp_path):
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**VISION),
        text_config=transformers.LlamaConfig(**TEXT),
        image_token_index=3,
        image_seq_length=4,
    )
    kind = transformers.LlavaForConditionalGeneration
    kind(config).save_pretrained(tmp_path / "base")
    adapter = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj"], modules_to_save=["multi_modal_projector"]
    )
    inputs = {"input_ids": torch.cat([torch.full((2, 4), 3), IDS], 1), **PIXELS}
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    check(tmp_path, trained(kind.from_pretrained(tmp_path / "base"), adapter), kind, inputs)
    assert keys_in(tmp_path / "merged") == keys_in(tmp_path / "base")


@needs_newest
def test_a_tower_with_torchs_own_attention(tmp_path):
    kind = transformers.SiglipVisionModel
    kind(transformers.SiglipVisionConfig(**VISION)).save_pretrained(tmp_path / "base")
    model = trained(
        kind.from_pretrained(tmp_path / "base"), peft.LoraConfig(target_modules=["attention", "fc1"])
    )
    check(tmp_path, model, kind, PIXELS, ours=False)
    with torch.no_grad():
        pooled = [m(**PIXELS).pooler_output for m in (model, load(tmp_path / "merged", kind))]
    torch.testing.assert_close(*pooled, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("tower", ["CLIPVisionModel", "CLIPTextModelWithProjection"])
def test_one_tower_of_a_base_with_two(tmp_path, tower):
    kind, inputs = getattr(transformers, tower), PIXELS if "Vision" in tower else PROBE
    base = stored(
        tmp_path, transformers.AutoModel, transformers.CLIPConfig(text_config=TEXT, vision_config=VISION)
    )
    model = trained(kind.from_pretrained(base), peft.LoraConfig(target_modules=["q_proj"]))
    assert "tensors-unexpected" in codes(check(tmp_path, model, kind, inputs), "info")
    assert verify(tmp_path / "adapter", base=base).ok


def test_an_initialization_that_loading_cannot_repeat(base, tmp_path):
    model = peft.get_peft_model(
        CAUSAL.from_pretrained(base), peft.LoraConfig(r=4, init_lora_weights="pissa_niter_2")
    )
    save_adapter(model, tmp_path / "first")
    move(model)
    check(tmp_path, model.eval())

    model.save_pretrained(tmp_path / "stock")
    assert codes(merge(tmp_path / "stock", tmp_path / "other"), "error") == ["needs-conversion"]
