"""QLoRA: the merged model computes what the live one did on its quantized base."""

import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

from hf_safe_save import merge, save_adapter, verify
from hf_safe_save.cli import main
from support.merging import (
    CAUSAL,
    assert_computes,
    codes,
    edit_tensors,
    load,
    lora,
    outputs,
    tensors_in,
    trained,
)
from support.models import save_tiny_llama

pytest.importorskip("bitsandbytes")

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
NESTED = {
    **NF4,
    "bnb_4bit_use_double_quant": True,
    "llm_int8_skip_modules": ["lm_head", "model.layers.0.mlp"],
}


def quantized(settings, **options):
    return {
        "quantization_config": transformers.BitsAndBytesConfig(**settings),
        "device_map": "cpu",
        **options,
    }


def live_outputs(model):
    """Not in eval mode, in which bitsandbytes repacks the weights for the CPU and computes in bf16."""
    with torch.no_grad():
        return model.train()(input_ids=torch.arange(4, 28).view(2, 12))[0].float()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("base"), hidden_size=64, initializer_range=0.1)


@pytest.fixture(scope="module")
def packed(base, tmp_path_factory):
    """A base that is stored in 4 bits, with some layers left as they were."""
    CAUSAL.from_pretrained(base, **quantized(NESTED)).save_pretrained(
        folder := tmp_path_factory.mktemp("packed")
    )
    return folder


def check(tmp_path, model, **options):
    save_adapter(model, tmp_path / "adapter")
    report = merge(tmp_path / "adapter", tmp_path / "merged", **options)
    assert report.proven, report.findings
    assert not codes(report, "warning")
    assert sum("--original-base" in finding.message for finding in report.findings) == 1
    assert "quantization_config" not in (tmp_path / "merged/config.json").read_text()
    assert_computes(tmp_path / "merged", live_outputs(model))


@pytest.mark.parametrize(
    ("settings", "adapter"), [({"load_in_4bit": True}, {}), (NESTED, {}), (NF4, {"use_dora": True})], ids=str
)
def test_a_base_that_was_quantized_as_it_loaded(base, tmp_path, settings, adapter):
    check(tmp_path, model := lora(base, load=quantized(settings), **adapter))

    assert main(["merge", str(tmp_path / "adapter"), "-o", str(tmp_path / "other"), "--original-base"]) == 0
    on_original = outputs(peft.PeftModel.from_pretrained(load(base), tmp_path / "adapter"))
    assert_computes(tmp_path / "other", on_original)
    assert (on_original - live_outputs(model)).abs().max() > 0.1
    assert codes(verify(tmp_path / "other"), "warning") == ["trained-quantized"]


@pytest.mark.parametrize("is_stored_so", [False, True])
@pytest.mark.parametrize(
    "settings", [NF4, {**NESTED, "bnb_4bit_quant_storage": "bfloat16"}, {"load_in_8bit": True}], ids=str
)
def test_the_weights_are_those_that_training_had(base, tmp_path, settings, is_stored_so):
    """In 16 bits, or with activations in 8, outputs agree too loosely to tell."""
    options = quantized(settings, dtype=torch.bfloat16)
    if is_stored_so:
        CAUSAL.from_pretrained(base, **options).save_pretrained(base := tmp_path / "base")
        options = {"device_map": "cpu"}
    model = lora(base, load=options)
    save_adapter(model, tmp_path / "adapter")
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    save_adapter(model, tmp_path / "upcast")
    layer = model.get_base_model().model.layers[1].self_attn.k_proj
    expected = peft.utils.integrations.dequantize_module_weight(layer).float()
    for name in ("adapter", "upcast"):
        assert merge(tmp_path / name, tmp_path / f"{name}-merged", dtype="float32").proven
        stored = tensors_in(tmp_path / f"{name}-merged")["model.layers.1.self_attn.k_proj.weight"]
        torch.testing.assert_close(stored, expected, atol=1e-7, rtol=0)


@pytest.mark.parametrize("way", ["as named", "from the original", "loaded whole"])
def test_a_base_that_is_stored_in_4_bits(base, packed, tmp_path, monkeypatch, way):
    if way == "loaded whole":
        monkeypatch.setattr(
            "hf_safe_save.merging.placeholders.PlaceholderWatch.obstacle", lambda *_: "of a test"
        )
    check(tmp_path, lora(packed, load={"device_map": "cpu"}), base=base if "original" in way else None)
    assert tensors_in(tmp_path / "merged").keys() == tensors_in(base).keys()


@pytest.mark.parametrize("is_stored_so", [False, True])
def test_conv1d(tmp_path, is_stored_so):
    config = transformers.GPT2Config(vocab_size=96, n_embd=64, n_layer=1, n_head=4, initializer_range=0.1)
    config.attn_pdrop = config.embd_pdrop = config.resid_pdrop = 0.0
    CAUSAL.from_config(config).save_pretrained(tmp_path / "base")
    model = CAUSAL.from_pretrained(tmp_path / "base", **quantized(NF4))
    if is_stored_so:
        model.save_pretrained(tmp_path / "packed")
        model = CAUSAL.from_pretrained(tmp_path / "packed", device_map="cpu")
    check(tmp_path, trained(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"])))


def refusal(adapter, output, **options):
    report = merge(adapter, output, **options)
    assert not output.exists()
    (finding,) = (finding for finding in report.findings if finding.severity.value == "error")
    return finding.message


@pytest.mark.parametrize("cause", ["another quantizer", "no bitsandbytes", "a rewritten base"])
def test_a_quantization_that_cannot_be_repeated(base, tmp_path, monkeypatch, cause):
    model = lora(base, load=quantized(NF4), init_lora_weights="olora" if "rewritten" in cause else True)
    if cause == "another quantizer":
        model.config.quantization_config = {"quant_method": "hqq"}
    save_adapter(model, tmp_path / "adapter")
    with monkeypatch.context() as patch:
        if cause == "no bitsandbytes":
            patch.setitem(sys.modules, "bitsandbytes.nn", None)
        assert "--original-base" in refusal(tmp_path / "adapter", tmp_path / "merged")
    assert merge(tmp_path / "adapter", tmp_path / "merged", original_base=True).ok


def test_a_stored_quantization_that_will_not_do(base, packed, tmp_path):
    save_adapter(lora(base), tmp_path / "unquantized")
    save_adapter(lora(base, load=quantized({"load_in_4bit": True})), tmp_path / "fp4")
    for name in ("unquantized", "fp4"):
        assert "not as training had it" in refusal(tmp_path / name, tmp_path / "merged", base=packed)

    lora(packed, load={"device_map": "cpu"}).save_pretrained(tmp_path / "stock")
    assert "--base" in refusal(tmp_path / "stock", tmp_path / "merged", original_base=True)
    damaged = Path(shutil.copytree(packed, tmp_path / "damaged"))
    edit_tensors(
        damaged / "model.safetensors",
        lambda t: {k: v[:1] if k.endswith(".absmax") else v for k, v in t.items()},
    )
    assert "do not fit" in refusal(tmp_path / "stock", tmp_path / "merged", base=damaged)
