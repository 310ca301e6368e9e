"""No false alarm on what stock PEFT saves, with or without `base`."""

import dataclasses
import json
from collections import OrderedDict

import peft
import pytest
import torch
import transformers as tf
from packaging.version import Version

from hf_safe_save import verify
from support import damage
from support.backends import needs_add_adapter
from support.damage import CONFIG, assert_clean, edit_config
from support.models import save_tiny_llama
from support.stock_methods import METHODS, as_if_trained, method_model

pytestmark = pytest.mark.core

LORA_FIELDS = {field.name for field in dataclasses.fields(peft.LoraConfig)}
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
TEXT = {**SMALL, "vocab_size": 96, "num_key_value_heads": 2, "pad_token_id": 0}


def assert_clean_everywhere(folder, base):
    assert_clean(verify(folder))
    assert_clean(verify(folder, base=base))
    # Without the base's config at hand, the rules infer differently.
    edit_config(folder, base_model_name_or_path="nobody/no-such-model")
    assert_clean(verify(folder))


@pytest.mark.parametrize("method", METHODS)
def test_every_method(base, tmp_path, method):
    try:
        model = method_model(method, base, tmp_path)
    except ImportError as error:
        pytest.skip(str(error))
    model.save_pretrained(tmp_path / "saved")
    assert_clean_everywhere(tmp_path / "saved", base)
    model.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    assert_clean(verify(tmp_path / "pickled"))


VARIANTS = {
    "DoRA": {"use_dora": True},
    "biases": {"bias": "all", "lora_bias": True},
    "rank_pattern": {"rank_pattern": {"v_proj": 2, r"layers\.1\.self_attn\.q_proj": 8}},
    "layers_to_transform": {"layers_to_transform": [0, 1, 3]},
    "one layer": {"layers_to_transform": 2},
    "regular expression": {"target_modules": r".*layers\.[023]\.self_attn\.[qv]_proj"},
    "full names": {"target_modules": [f"model.layers.{n}.self_attn.q_proj" for n in (0, 1, 3)]},
    "exclude_modules": {"exclude_modules": ["layers.1.self_attn.q_proj"]},
    "all-linear": {"target_modules": "all-linear"},
    "targets that match nothing": {"target_modules": ["q_proj", "query", "c_attn"]},
    "embeddings targeted": {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    "modules_to_save": {"modules_to_save": ["embed_tokens", "lm_head", "norm"]},
    "a saved layer": {"modules_to_save": ["layers.1.mlp"]},
    "trainable tokens": {"trainable_token_indices": [5, 6]},
    "layer_replication": {"layer_replication": [[0, 3], [1, 4]]},
    "target_parameters": {"target_modules": [], "target_parameters": ["q_proj.weight"]},
    "PiSSA": {"init_lora_weights": "pissa"},
    "no task": {"task_type": None},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_lora_variants(deep_base, tmp_path, variant):
    if VARIANTS[variant].keys() - LORA_FIELDS:
        pytest.skip("not in this PEFT")
    damage.save_lora(deep_base, tmp_path, **VARIANTS[variant])
    assert_clean_everywhere(tmp_path, deep_base)


T5 = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 3, "num_heads": 4, "vocab_size": 96}
HYBRID = {**TEXT, "num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2}
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16, 16], "depths": [1, 3, 2]}
MODELS = {
    "GPT-2": ("GPT2LMHeadModel", {"n_embd": 32, "n_layer": 3, "n_head": 4}, "CAUSAL_LM", {}),
    "T5": ("T5ForConditionalGeneration", T5, "SEQ_2_SEQ_LM", {}),
    "classification": ("BertForSequenceClassification", {**SMALL, "num_labels": 5}, "SEQ_CLS", {}),
    "tokens": ("BertForTokenClassification", SMALL, "TOKEN_CLS", {}),
    "answers": ("BertForQuestionAnswering", SMALL, "QUESTION_ANS", {}),
    "features": ("LlamaModel", TEXT, "FEATURE_EXTRACTION", {}),
    "ViT": ("ViTForImageClassification", SMALL, None, {"target_modules": "all-linear"}),
    "BatchNorm": (
        "ResNetForImageClassification",
        RESNET,
        None,
        {"target_modules": ["convolution"], "modules_to_save": ["normalization"]},
    ),
    "hybrid": (
        "JambaForCausalLM",
        {**HYBRID, "use_mamba_kernels": False},
        "CAUSAL_LM",
        {"target_modules": ["q_proj", "in_proj"]},
    ),
    "hybrid, attention": (
        "JambaForCausalLM",
        {**HYBRID, "use_mamba_kernels": False},
        "CAUSAL_LM",
        {"target_modules": ["q_proj"]},
    ),
    "MoE": ("MixtralForCausalLM", TEXT, "CAUSAL_LM", {"target_modules": "all-linear"}),
    "MoE parameters": (
        "MixtralForCausalLM",
        TEXT,
        "CAUSAL_LM",
        {"target_modules": ["q_proj"], "target_parameters": EXPERTS},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_models_and_tasks(tmp_path, name):
    class_name, sizes, task, options = MODELS[name]
    if options.keys() - LORA_FIELDS:
        pytest.skip("not in this PEFT")
    if "target_parameters" in options and Version(peft.__version__) < Version("0.19.1"):
        pytest.skip("this PEFT's layout rightly gets an old-layout warning")
    kind = getattr(tf, class_name)
    model = kind(kind.config_class(**sizes))
    model.config.architectures = [class_name]
    model.config.save_pretrained(tmp_path / "base")
    model.name_or_path = str(tmp_path / "base")
    as_if_trained(
        peft.get_peft_model(model, peft.LoraConfig(task_type=task, r=4, **options))
    ).save_pretrained(tmp_path / "saved")
    assert_clean_everywhere(tmp_path / "saved", tmp_path / "base")


@pytest.mark.parametrize("name", ["module", "pretrained_model", "base_model"])
def test_a_users_module_with_a_wrappers_name(base, tmp_path, name):
    inner = tf.AutoModelForCausalLM.from_pretrained(base)
    model = torch.nn.Sequential(OrderedDict([(name, inner)]))
    as_if_trained(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))).save_pretrained(
        tmp_path
    )
    assert any(f".{name}." in key for key in damage.tensors_in(tmp_path))
    assert_clean(verify(tmp_path))


def test_a_module_called_module_in_a_transformers_model(base, tmp_path):
    model = tf.AutoModelForCausalLM.from_pretrained(base)
    model.model.layers[0].module = torch.nn.Linear(4, 4)
    model.module = torch.nn.Sequential(OrderedDict(proj=torch.nn.Linear(4, 4)))
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "0.module", "proj"])
    as_if_trained(peft.get_peft_model(model, config)).save_pretrained(tmp_path)
    assert_clean(verify(tmp_path))


def test_a_module_that_is_saved_under_two_names_and_targeted_by_one(tmp_path):
    block = torch.nn.Sequential(OrderedDict(proj=torch.nn.Linear(4, 4)))
    model = torch.nn.Sequential(OrderedDict(first=block, again=block))
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["first.proj"]))
    as_if_trained(adapted).save_pretrained(tmp_path)
    # Older releases of PEFT write both.
    damage.rewrite(
        tmp_path, lambda saved: saved | {k.replace(".first.", ".again."): v for k, v in saved.items()}
    )
    assert_clean(verify(tmp_path))


def test_rank_0_adalora(base, tmp_path):
    model = method_model("ADALORA", base, tmp_path)
    names = [name for name, _ in model.base_model.model.named_parameters() if ".lora_E." in name]
    model.peft_config["default"].rank_pattern = {n: [i < k for i in range(12)] for k, n in enumerate(names)}
    model.save_pretrained(tmp_path)
    assert any(tensor.numel() == 0 for tensor in damage.tensors_in(tmp_path).values())
    assert_clean_everywhere(tmp_path, base)


def test_minus_infinity_in_vblora_logits(base, tmp_path):
    method_model("VBLORA", base, tmp_path).save_pretrained(tmp_path)
    hide = damage.each_tensor(
        lambda k, v: v.index_fill(-1, torch.tensor(0), -torch.inf) if "logits" in k else v
    )
    hide(tmp_path)
    assert_clean(verify(tmp_path))
    method_model("VBLORA", base, tmp_path, save_only_topk_weights=True).save_pretrained(tmp_path)
    assert_clean(verify(tmp_path))


@pytest.mark.parametrize(("step", "rate"), [(0, None), (1, 1e-5), (3, 0.0)])
def test_zero_b_at_the_start(base, tmp_path, step, rate):
    damage.write_state(damage.save_lora(base, tmp_path, trained=False), step, rate)
    assert_clean(verify(tmp_path))


def test_zero_b_in_a_tower_without_gradient(adapter):
    damage.each_tensor(lambda k, v: v * 0 if "v_proj.lora_B" in k else v)(adapter)
    damage.write_state(adapter, 500, 1e-4)
    assert_clean(verify(adapter))


def test_embeddings_that_peft_added(base, tmp_path):
    damage.save_lora(base, tmp_path, vocabulary=100, modules_to_save=["lm_head"])
    assert any("embed_tokens" in key for key in damage.tensors_in(tmp_path))
    assert_clean(verify(tmp_path))


def test_named_adapters_with_nothing_at_the_top(base, tmp_path):
    model = damage.lora_model(base)
    for name in ("policy", "ref"):
        model.add_adapter(name, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=name == "ref"))
    model.save_pretrained(tmp_path / "checkpoint-500", selected_adapters=["policy", "ref"])
    damage.write_state(tmp_path / "checkpoint-500", 500, 1e-4)
    for path in (tmp_path, tmp_path / "checkpoint-500", tmp_path / "checkpoint-500/ref"):
        assert_clean(verify(path))


@needs_add_adapter
def test_added_through_transformers(base, tmp_path):
    model = tf.AutoModelForCausalLM.from_pretrained(base)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path)
    assert_clean_everywhere(tmp_path, base)


def test_a_base_path_that_names_a_similar_model(tmp_path, deep_base):
    base = save_tiny_llama(tmp_path / "base", num_hidden_layers=4, num_key_value_heads=2)
    edit_config(damage.save_lora(base, tmp_path / "saved"), base_model_name_or_path=str(deep_base))
    assert_clean(verify(tmp_path / "saved"))


def test_a_config_that_was_reformatted_or_moved(adapter):
    damage.add_digests(adapter)
    fields = json.loads((adapter / CONFIG).read_text())
    fields.update(base_model_name_or_path="C:\\Modèles\\base", target_modules=fields["target_modules"][::-1])
    text = json.dumps(dict(reversed(fields.items())), indent="\t", ensure_ascii=False)
    (adapter / CONFIG).write_bytes(text.replace("\n", "\r\n").encode())
    assert verify(adapter).findings == ()


def test_a_fresh_adapter_beside_the_trained_one_as_trls_reference_is(base, tmp_path):
    config = {"task_type": "CAUSAL_LM", "r": 2, "target_modules": ["q_proj"]}
    model = tf.AutoModelForCausalLM.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(**config, init_lora_weights=False))
    model.add_adapter("ref", peft.LoraConfig(**config))
    model.save_pretrained(tmp_path)
    assert_clean(verify(tmp_path))
