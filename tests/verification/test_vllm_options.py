"""What vLLM serves only when it is started with an option."""

import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

from hf_safe_save import verify
from support import damage
from support.damage import edit_config

STACKED = ["model.layers.0.mlp.experts", "model.layers.0.mlp.experts.base_layer"]
SINGLE = ["model.layers.0.mlp.experts.0.up_proj"]
MIXED = "--enable-mixed-moe-lora-format"


def about_the_server(folder, **options):
    report = verify(folder, server="vllm", **options)
    return [
        (f.code, f.message)
        for f in report.findings
        if f.code.startswith("server") and f.severity == "warning"
    ]


def save_modules(folder, modules):
    keys = [f"{damage.PREFIX}{module}.lora_{factor}.weight" for module in modules for factor in "AB"]
    save_file({key: torch.ones(4, 4) for key in keys}, folder / damage.WEIGHTS)


@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
def test_lora_on_embeddings(base, tmp_path, target):
    model = damage.lora_model(base, target_modules=[target, "q_proj"])
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    ((code, message),) = about_the_server(tmp_path)
    assert code == "server-ignores"
    assert "--enable-lora-embedding-modules" in message


@pytest.mark.parametrize(
    ("architecture", "modules", "words"),
    [
        ("MixtralForCausalLM", STACKED, MIXED),
        ("Qwen3_5MoeForCausalLM", STACKED, MIXED),
        (None, STACKED, "gpt-oss"),
        ("GptOssForCausalLM", STACKED, None),
        ("GptOssForCausalLM", STACKED[:1], "only one"),
        ("GptOssForCausalLM", SINGLE, MIXED),
        ("MixtralForCausalLM", SINGLE, None),
        (
            "LlavaForConditionalGeneration",
            ["model.vision_tower.layers.0.q_proj"],
            "--enable-tower-connector-lora",
        ),
    ],
)
def test_by_architecture(adapter, tmp_path, architecture, modules, words):
    save_modules(adapter, modules)
    tf.PretrainedConfig(architectures=architecture and [architecture]).save_pretrained(tmp_path / "base")
    edit_config(adapter, base_model_name_or_path=str(tmp_path / "base"))
    assert [words in message for _, message in about_the_server(adapter)] == [True] * bool(words)


@pytest.mark.skipif(not hasattr(tf, "GptOssConfig"), reason="not in this transformers")
def test_the_base_that_is_given_decides(adapter, tmp_path):
    save_modules(adapter, STACKED)
    tf.GptOssConfig(num_hidden_layers=1, architectures=["GptOssForCausalLM"]).save_pretrained(
        tmp_path / "base"
    )
    assert about_the_server(adapter)
    assert not about_the_server(adapter, base=tmp_path / "base")
