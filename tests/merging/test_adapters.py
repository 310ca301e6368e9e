"""Which adapters go into the merged model: all that were active, and none a second time."""

import shutil

import peft
import pytest
import torch

from hf_safe_save import merge, save_adapter
from support.backends import needs_newest
from support.merging import CAUSAL, assert_computes, codes, load, lora, move, outputs
from support.models import save_tiny_llama


def several(base, active, **others):
    model = lora(base)
    for name, settings in others.items():
        model.add_adapter(name, peft.LoraConfig(task_type="CAUSAL_LM", r=2, **settings))
        model.set_adapter(name)
        move(model)
    model.base_model.set_adapter(active)
    return model.eval()


@pytest.mark.parametrize(
    "active", [pytest.param(["style", "default"], marks=pytest.mark.core), ["style"], ["default"]], ids=str
)
def test_the_active_adapters_are_merged(base, tmp_path, active):
    model = several(base, active, style={"target_modules": ["q_proj", "up_proj"]}, ref={})
    save_adapter(model, tmp_path / "adapter")
    (tmp_path / "adapter/ref/adapter_model.safetensors").write_bytes(b"not needed")
    assert merge(tmp_path / "adapter", tmp_path / "merged").proven
    assert_computes(tmp_path / "merged", outputs(model))

    model.base_model.set_adapter("style")
    assert merge(tmp_path / "adapter/style", tmp_path / "alone").proven
    assert_computes(tmp_path / "alone", outputs(model))
    again = merge(tmp_path / "adapter/style", tmp_path / "again", base=tmp_path / "merged")
    assert ("adapter-merged" in codes(again)) == ("style" in active)


@needs_newest
def test_a_second_adapter_with_a_saved_module(base, tmp_path):
    model = several(base, ["default", "style"], style={"modules_to_save": ["norm"]})
    save_adapter(model, tmp_path / "adapter")
    assert merge(tmp_path / "adapter", tmp_path / "merged").proven
    assert_computes(tmp_path / "merged", outputs(model))


@needs_newest
@pytest.mark.parametrize("settings", [{"lora_bias": True}, {"alora_invocation_tokens": [5]}], ids=str)
def test_the_one_that_cannot_be_merged_is_named(base, tmp_path, settings):
    save_adapter(several(base, ["default", "style"], style=settings), tmp_path / "adapter")
    report = merge(tmp_path / "adapter", tmp_path / "merged")
    assert codes(report, "error") == ["not-mergeable"]
    assert report.findings[-1].message.startswith("The adapter 'style' cannot be merged.")


@pytest.mark.parametrize("active", [["default", "style"], ["style", "default"]], ids=str)
def test_adapters_that_do_not_add_up_are_merged_rightly_or_named(base, tmp_path, active):
    save_adapter(model := several(base, active, style={"use_dora": True}), tmp_path / "adapter")
    if (report := merge(tmp_path / "adapter", tmp_path / "merged")).ok:
        assert_computes(tmp_path / "merged", outputs(model))
    else:
        assert all(repr(name) in report.findings[-1].message for name in active)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    folder = save_tiny_llama(tmp_path_factory.mktemp("deep"), num_hidden_layers=32)
    CAUSAL.from_pretrained(folder).bfloat16().save_pretrained(folder)
    return folder


def on_the_last_layer(deep, size, **settings):
    return lora(deep, size, {"torch_dtype": torch.bfloat16}, layers_to_transform=[31], **settings)


@pytest.mark.parametrize("by", ["us", "us, under another adapter", "peft", "peft, with dora", "peft, barely"])
def test_a_base_that_holds_the_adapter_is_refused(deep, tmp_path, by):
    model = on_the_last_layer(deep, 2e-4 if "barely" in by else 0.02, use_dora="dora" in by)
    model.save_pretrained(tmp_path / "adapter")
    holder = tmp_path / "merged"
    if by.startswith("us"):
        assert merge(tmp_path / "adapter", holder).ok
    else:
        model.merge_and_unload().save_pretrained(holder)
    if "another" in by:
        lora(holder, r=2).save_pretrained(tmp_path / "second")
        holder = tmp_path / "both"
        assert merge(tmp_path / "second", holder).ok
    assert codes(merge(tmp_path / "adapter", tmp_path / "twice", base=holder), "error") == ["adapter-merged"]
    assert not (tmp_path / "twice").exists()


def test_the_base_was_overwritten_with_an_update_too_small_for_its_fingerprint(base, tmp_path):
    load(base).bfloat16().save_pretrained(base := tmp_path / "base")
    model = lora(base, 3e-5, {"torch_dtype": torch.bfloat16}, target_modules="all-linear")
    save_adapter(model, tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(base)
    assert codes(merge(tmp_path / "adapter", tmp_path / "twice"), "error") == ["adapter-merged"]


def test_the_base_was_overwritten_in_a_single_layer(deep, tmp_path):
    base = shutil.copytree(deep, tmp_path / "base")
    model = on_the_last_layer(base, 0.02, target_modules=["v_proj"])
    save_adapter(model, tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    shutil.rmtree(base)
    report = merge(tmp_path / "adapter", tmp_path / "twice", base=tmp_path / "merged")
    assert codes(report, "error") in (["adapter-merged"], ["base-mismatch"])


@pytest.mark.parametrize("other", ["cast", "with another adapter"])
def test_a_base_that_only_resembles_one_is_not(base, tmp_path, other):
    lora(base).save_pretrained(tmp_path / "adapter")
    changed = load(base).bfloat16().float() if other == "cast" else lora(base, r=2).merge_and_unload()
    changed.save_pretrained(tmp_path / "other")
    assert merge(tmp_path / "adapter", tmp_path / "merged", base=tmp_path / "other").ok
    assert_computes(
        tmp_path / "merged", outputs(peft.PeftModel.from_pretrained(changed, tmp_path / "adapter"))
    )


def test_a_second_stage_that_learnt_much_the_same_is_not_taken_for_the_first(deep, tmp_path):
    first, second = (on_the_last_layer(deep, 2e-4) for _ in range(2))
    first.merge_and_unload().save_pretrained(tmp_path / "first")
    move(second, 2e-4)
    second.save_pretrained(tmp_path / "adapter")
    assert merge(tmp_path / "adapter", tmp_path / "merged", base=tmp_path / "first").ok
