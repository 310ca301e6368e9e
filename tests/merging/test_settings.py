"""All but the weights: `generate` and `pipeline` on the merged folder give what they gave live."""

import json

import peft
import pytest
import torch
import transformers

from hf_safe_save import merge, save_adapter
from support.backends import NEWEST
from support.merging import CAUSAL, assert_computes, codes, edit_json, load, lora, outputs, trained
from support.models import save_tiny_llama

CLASSIFIER = transformers.AutoModelForSequenceClassification
TEXTS = ["w1", "w2 w3 w4 w5 w6 w7", "w8 w9", "w10 w11 w12", "w13 w14 w15 w16", "w17 w18"]


def generated(model, tokenizer):
    tokenizer.padding_side = "left"
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    return model.generate(**batch, max_new_tokens=8)[:, batch["input_ids"].shape[1] :].tolist()


def save(model, folder, ours):
    (save_adapter if ours else peft.PeftModel.save_pretrained)(model, folder)


def merged(tmp_path):
    report = merge(tmp_path / "adapter", tmp_path / "merged")
    assert not codes(report, "error") + codes(report, "warning"), report.findings
    return tmp_path / "merged"


@pytest.mark.core
@pytest.mark.parametrize("ours", [True, False])
def test_a_chat_model_stops(base, tmp_path, ours):
    model, tokenizer = lora(base), transformers.AutoTokenizer.from_pretrained(base)
    endless = generated(model, tokenizer)
    tokenizer.eos_token, tokenizer.pad_token = tokenizer.convert_ids_to_tokens([endless[0][2], 3])
    model.generation_config.update(eos_token_id=[tokenizer.eos_token_id, 2], pad_token_id=3)
    save(model, tmp_path / "adapter", ours)
    tokenizer.save_pretrained(tmp_path / "adapter")
    live = generated(model, tokenizer)
    assert live != endless

    folder = merged(tmp_path)
    assert generated(load(folder), transformers.AutoTokenizer.from_pretrained(folder)) == live


def test_the_generation_config_is_the_live_one_but_for_the_cache(base, tmp_path):
    model, tokenizer = lora(base, load={"use_cache": False}), transformers.AutoTokenizer.from_pretrained(base)
    model.generation_config.update(forced_bos_token_id=9, repetition_penalty=3.0, eos_token_id=None)
    save_adapter(model, tmp_path / "adapter")
    loaded = load(merged(tmp_path))
    assert generated(loaded, tokenizer) == generated(model, tokenizer)
    assert loaded.generation_config.eos_token_id is None
    assert (loaded.config.use_cache, loaded.generation_config.use_cache is False) == (True, False)

    transformers.GenerationConfig(eos_token_id=11).save_pretrained(tmp_path / "adapter")
    assert merge(tmp_path / "adapter", tmp_path / "second").ok
    assert load(tmp_path / "second").generation_config.eos_token_id == 11


@pytest.mark.core
@pytest.mark.parametrize(("ours", "is_new"), [(True, False), (True, True), (False, False), (False, True)])
def test_a_classifier_on_a_padded_batch(tmp_path, ours, is_new):
    base = save_tiny_llama(tmp_path / "base")
    labels = {
        "id2label": dict(enumerate(["bad", "fair", "good"])),
        "problem_type": "multi_label_classification",
    }
    model = CLASSIFIER.from_pretrained(base, **(labels if ours else {"num_labels": 3}))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"pad_token": "<new>" if is_new else "</s>"})
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.config.pad_token_id = tokenizer.pad_token_id
    model = trained(model, peft.LoraConfig(task_type="SEQ_CLS"), 0.2)
    save(model, tmp_path / "adapter", ours)
    tokenizer.save_pretrained(tmp_path / "adapter")

    def scores(**source):
        classify = transformers.pipeline("text-classification", device="cpu", **source)
        rows = classify(TEXTS, batch_size=6, top_k=None, return_token_type_ids=False)
        return {(number, each["label"]): each["score"] for number, row in enumerate(rows) for each in row}

    live = scores(model=model.get_base_model(), tokenizer=tokenizer)
    assert scores(model=str(merged(tmp_path))) == pytest.approx(live, abs=1e-5)


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("setting", ["rope", "epsilon"])
def test_a_setting_counts_as_it_did_in_training(tmp_path, setting, is_late):
    base = save_tiny_llama(tmp_path / "base", initializer_range=0.2)
    rope = {"rope_type": "linear", "factor": 4.0}
    rope = {"rope_parameters": {**rope, "rope_theta": 1e4}} if NEWEST else {"rope_scaling": rope}
    changes = rope if setting == "rope" else {"rms_norm_eps": 0.1}
    model = lora(base, load={} if is_late else changes)
    model.config.update(changes)
    assert torch.equal(outputs(model), outputs(lora(base))) == is_late
    save_adapter(model, tmp_path / "adapter")
    assert_computes(merged(tmp_path), outputs(model))


@pytest.mark.skipif(not NEWEST, reason="older releases have no such settings")
@pytest.mark.parametrize("changes", [{"is_causal": False}, {"sliding_window": 3}], ids=str)
def test_a_setting_that_is_read_as_the_model_runs(tmp_path, changes):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
    CAUSAL.from_config(transformers.Gemma2Config(vocab_size=96, **sizes)).save_pretrained(tmp_path / "base")
    model = lora(tmp_path / "base")
    before = outputs(model)
    model.config.update(changes)
    assert not torch.allclose(outputs(model), before, atol=1e-3)
    save_adapter(model, tmp_path / "adapter")
    assert_computes(merged(tmp_path), outputs(model))


def test_a_tokenizer_that_does_not_fit_or_load(base, tmp_path):
    lora(base).save_pretrained(tmp_path / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"pad_token": "<no row for this>"})
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert codes(merge(tmp_path / "adapter", tmp_path / "merged"), "warning") == ["tokenizer-too-large"]
    assert load(tmp_path / "merged").config.pad_token_id == 0

    remote = {"tokenizer_class": "Theirs", "auto_map": {"AutoTokenizer": ["theirs.Theirs", None]}}
    edit_json(tmp_path / "adapter/tokenizer_config.json", eos_token="w7", **remote)
    (tmp_path / "adapter/special_tokens_map.json").unlink(missing_ok=True)
    (tmp_path / "adapter/theirs.py").write_text("raise SystemExit('it was run')")
    assert merge(tmp_path / "adapter", tmp_path / "second").ok
    assert json.loads((tmp_path / "second/config.json").read_text())["eos_token_id"] == 11

    (tmp_path / "adapter/tokenizer.json").write_text("{")
    assert codes(merge(tmp_path / "adapter", tmp_path / "third"), "error") == ["cannot-load"]
    assert not (tmp_path / "third").exists()
