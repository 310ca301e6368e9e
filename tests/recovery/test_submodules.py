"""A path in front of PEFT's prefix is a wrapper's, or that of the one submodule that PEFT was applied to."""

import shutil

import peft
import pytest
import torch
import transformers as tf

from hf_safe_save import repair, verify
from support import damage
from support.damage import codes, edit_config, told
from support.stock_methods import as_if_trained

pytestmark = pytest.mark.core

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
T5 = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 2, "num_heads": 2, "vocab_size": 8}


def llava():
    text, vision = tf.LlamaConfig(**SMALL, vocab_size=8), tf.CLIPVisionConfig(**SMALL)
    return tf.LlavaForConditionalGeneration(tf.LlavaConfig(text_config=text, vision_config=vision))


MODELS = {
    "language_model": (llava, "q_proj"),
    "vision_tower": (llava, "q_proj"),
    "transformer": (lambda: tf.GPT2LMHeadModel(tf.GPT2Config(n_embd=16, n_layer=2, n_head=2)), "c_attn"),
    "bert": (lambda: tf.BertForMaskedLM(tf.BertConfig(**SMALL, vocab_size=8)), "query"),
    "model": (lambda: tf.BartForConditionalGeneration(tf.BartConfig(d_model=16, vocab_size=8)), "q_proj"),
    "encoder": (lambda: tf.T5ForConditionalGeneration(tf.T5Config(**T5)), "q"),
}


@pytest.mark.parametrize("is_base_at_hand", [True, False])
@pytest.mark.parametrize("part", MODELS)
def test_a_real_submodules_name_is_not_dropped(tmp_path, part, is_base_at_hand):
    build, target = MODELS[part]
    model, saved = build(), tmp_path / "saved"
    model.config.save_pretrained(tmp_path / "base")
    path, inner = next((name, m) for name, m in model.named_modules() if name.endswith(part))
    as_if_trained(peft.get_peft_model(inner, peft.LoraConfig(target_modules=[target]))).save_pretrained(saved)
    edit_config(saved, base_model_name_or_path=str(tmp_path / "base") if is_base_at_hand else "no/such")
    damage.each_key(lambda key: f"{path}.{key}")(saved)
    assert codes(verify(saved)) == {"keys-malformed"}
    report = repair(saved, tmp_path / "out")
    assert not report.ok
    assert f"have {path}. in front of PEFT's prefix" in told(report)


def test_the_base_decides_whether_a_name_is_a_wrappers(base, tmp_path):
    saved = damage.save_lora(base, tmp_path / "saved")
    expected, config = damage.tensors_in(saved), shutil.copy(saved / damage.CONFIG, tmp_path)
    damage.each_key(lambda key: f"language_model.{key}")(saved)
    llava().config.save_pretrained(tmp_path / "llava")
    for name in (str(tmp_path / "llava"), "no/such"):
        edit_config(saved, base_model_name_or_path=name)
        assert not repair(saved, tmp_path / "out").ok
    assert repair(saved, tmp_path / "out", config=config).ok
    damage.assert_same_tensors(tmp_path / "out", expected)


def test_the_damaged_files_own_keys_decide_too(base, tmp_path):
    model, saved = damage.lora_model(base), tmp_path / "saved"
    model.save_pretrained(saved)
    expected = damage.tensors_in(saved)
    edit_config(saved, base_model_name_or_path="no/such")
    damage.each_tensor(lambda name, tensor: tensor.new_empty(0))(saved)
    torch.save(
        {f"llm.{key}": value for key, value in model.state_dict().items()}, saved / "pytorch_model.bin"
    )
    assert repair(saved, tmp_path / "out").ok
    damage.assert_same_tensors(tmp_path / "out", expected)
