"""LoRA on stacked experts, from any release of PEFT and in either layout of the base's files."""

import functools

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import hf_safe_save
from hf_safe_save import SafeAdapterSave, merge, save_adapter, verify
from support import ranks, training
from support.architectures import save_tiny
from support.backends import needs_newest
from support.merging import (
    assert_computes,
    codes,
    edit_json,
    edit_tensors,
    load,
    lora,
    outputs,
    tensors_in,
    trained,
)

pytestmark = needs_newest
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
EXPERTS, RANK = 4, 2


def saved_by_an_early_peft(folder, base, stacks, version, *, a_spans_last_axis):
    """Gives the model that this adapter made of the base. That release's formula is written out here."""
    lora(base, r=RANK, lora_alpha=RANK, target_modules=[], target_parameters=stacks).save_pretrained(folder)
    edit_json(folder / "adapter_config.json", peft_version=version)
    model, factors = load(base), {}
    for key in (key for key in load_file(folder / "adapter_model.safetensors") if "lora_A" in key):
        module = key.removeprefix("base_model.model.").partition(".experts.")[0]
        name = (stacks[0] if ".base_layer." in key else stacks[-1]).rpartition(".")[2]
        stack = model.get_parameter(f"{module}.experts.{name}").data
        stack = stack.mT if a_spans_last_axis else stack
        a, b = torch.randn(EXPERTS, RANK, stack.shape[1]) / 4, torch.randn(stack.shape[2], RANK, EXPERTS) / 4
        for expert in range(EXPERTS):
            stack[expert] += (b[:, :, expert] @ a[expert]).T
        factors |= {key: a.flatten(0, 1), key.replace("lora_A", "lora_B"): b.flatten(1)}
    edit_tensors(folder / "adapter_model.safetensors", lambda _: factors)
    return model


@pytest.mark.parametrize(
    ("kind", "width", "stacks", "version", "a_spans_last_axis", "is_named"),
    [
        ("qwen3_moe", 24, STACKS, "0.18.1", False, True),
        ("qwen3_moe", 16, STACKS, "0.18.1", False, True),
        ("qwen3_moe", 32, STACKS[1:], "0.18.1", False, True),
        ("qwen3_moe", 32, STACKS[1:], None, False, True),
        ("qwen3_moe", 32, STACKS[1:], "0.19.1", True, False),
        ("qwen3_moe", 16, STACKS, "0.18.2.dev0@abc", True, True),
        ("gpt_oss", 32, STACKS[1:], "0.18.1", False, False),
        ("gpt_oss", 32, STACKS[1:], "0.19.0", True, True),
    ],
    ids=str,
)
def test_an_adapter_of_another_release(tmp_path, kind, width, stacks, version, a_spans_last_axis, is_named):
    save_tiny(kind, base := tmp_path / "base", intermediate_size=width, moe_intermediate_size=width)
    model = saved_by_an_early_peft(
        tmp_path / "adapter", base, stacks, version, a_spans_last_axis=a_spans_last_axis
    )
    assert codes(verify(tmp_path / "adapter"), "warning") == ["old-layout"] * is_named
    assert codes(merge(tmp_path / "adapter", tmp_path / "merged")) == ["unproven"]
    assert_computes(tmp_path / "merged", outputs(model))
    torch.testing.assert_close(
        outputs(hf_safe_save.load(tmp_path / "adapter")), outputs(model), atol=1e-4, rtol=0
    )


def test_square_experts_of_an_unknown_release_are_refused(tmp_path):
    save_tiny("qwen3_moe", base := tmp_path / "base", moe_intermediate_size=32)
    saved_by_an_early_peft(tmp_path / "adapter", base, STACKS[1:], "0.18.2.dev0", a_spans_last_axis=False)
    assert codes(merge(tmp_path / "adapter", tmp_path / "merged"), "error") == ["old-layout"]


@pytest.mark.parametrize("is_transposed", [False, True], ids=["as saved", "as published"])
@pytest.mark.parametrize("targets", [{"target_parameters": STACKS}, {}], ids=["experts", "attention"])
def test_qwen3_vl_moe(tmp_path, targets, is_transposed):
    auto = transformers.AutoModelForImageTextToText
    save_tiny("qwen3_vl_moe", base := tmp_path / "base")
    if is_transposed:
        edit_tensors(
            base / "model.safetensors",
            lambda t: {k: v.mT.contiguous() if ".experts." in k else v for k, v in t.items()},
        )
    model = trained(auto.from_pretrained(base), peft.LoraConfig(r=2, target_modules=["q_proj"], **targets))
    save_adapter(model, tmp_path / "adapter")
    report = merge(tmp_path / "adapter", tmp_path / "merged")
    assert (report.proven, report.findings) == (True, ())
    assert_computes(tmp_path / "merged", outputs(model), auto)
    shapes = [
        {key: t.shape for key, t in tensors_in(folder).items()} for folder in (tmp_path / "merged", base)
    ]
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize("kind", ["llama", "qwen3_vl_moe"])
def test_kasa(tmp_path, kind):
    auto = save_tiny(kind, base := tmp_path / "base")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], kasa_config=peft.KasaConfig())
    options = {"auto": auto, "tokenizer": False, "remove_unused_columns": False}

    def train():
        adapt = functools.partial(peft.get_peft_model, peft_config=config)
        trainer = training.train(
            "single", base, tmp_path / "run", [SafeAdapterSave()], adapt=adapt, **options
        )
        return outputs(trainer.model)

    (live,) = ranks.run(1, train)
    report = merge(tmp_path / "run", tmp_path / "merged")
    assert (report.proven, codes(report, "warning")) == (True, []), report.findings
    assert_computes(tmp_path / "merged", live.value, auto)
