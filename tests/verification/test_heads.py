"""`--base` on adapters that target a task's head, whose number of labels the base's config does not tell."""

import peft
import pytest
import torch
import transformers

from hf_safe_save import verify
from support import damage
from support.stock_methods import METHODS, as_if_trained, method_config

pytestmark = pytest.mark.core

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
ENCODER = {**SIZES, "intermediate_size": 64}
BART = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
# Each model's type, sizes and task, and the layers of its head.
MODELS = {
    "score": ("llama", ENCODER, "SequenceClassification", ["score"]),
    "tokens": ("bert", ENCODER, "TokenClassification", ["classifier"]),
    "answers": ("bert", ENCODER, "QuestionAnswering", ["qa_outputs"]),
    "nested": ("roberta", ENCODER, "SequenceClassification", ["classifier.dense", "classifier.out_proj"]),
    "bart": ("bart", SIZES | BART, "SequenceClassification", ["classification_head.out_proj"]),
}


@pytest.fixture
def saved(tmp_path):
    def save(name, labels, config):
        kind, sizes, task, _ = MODELS[name]
        transformers.AutoConfig.for_model(kind, **sizes).save_pretrained(tmp_path / "base")
        model = getattr(transformers, f"AutoModelFor{task}").from_config(
            transformers.AutoConfig.for_model(kind, **sizes, num_labels=labels)
        )
        as_if_trained(peft.get_peft_model(model, config)).save_pretrained(tmp_path / "saved")
        return tmp_path / "saved"

    return save


def misfits(folder):
    findings = verify(folder, base=folder.parent / "base").findings
    return [key.removeprefix(damage.PREFIX) for f in findings if f.code == "base-shape" for key in f.tensors]


def reshape(folder, key, *shape):
    damage.rewrite(folder, lambda tensors: tensors | {damage.PREFIX + key: torch.ones(shape)})


@pytest.mark.parametrize(("labels", "options"), [(1, {}), (5, {"use_dora": True})])
@pytest.mark.parametrize("name", MODELS)
def test_lora_on_a_head_has_any_outputs_and_the_bases_inputs(saved, name, labels, options):
    layers = MODELS[name][3]
    folder = saved(name, labels, peft.LoraConfig(r=4, target_modules=layers, **options))
    damage.assert_clean(verify(folder, base=folder.parent / "base"))
    reshape(folder, key := f"{layers[-1]}.lora_A.weight", 4, 48)
    assert misfits(folder) == [key]


def test_only_a_heads_last_layer_has_free_outputs(saved):
    folder = saved("nested", 3, peft.LoraConfig(r=4, target_modules=MODELS["nested"][3]))
    reshape(folder, "classifier.dense.lora_B.weight", 3, 4)
    assert misfits(folder) == ["classifier.dense.lora_B.weight"]


def test_a_heads_saved_bias_tells_its_labels(saved):
    folder = saved("tokens", 3, peft.LoraConfig(r=4, target_modules=["classifier"], bias="all"))
    assert misfits(folder) == []
    reshape(folder, "classifier.lora_B.weight", 2, 4)
    assert misfits(folder) == ["classifier.lora_B.weight"]


def test_a_saved_head_under_another_name(saved):
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["classification_head"])
    assert misfits(saved("bart", 5, config)) == []


@pytest.mark.parametrize("labels", [1, 40])
@pytest.mark.parametrize("method", sorted({"IA3", "LOHA", "LOKR", "RANDLORA", "VERA"} & {*METHODS}))
def test_other_methods_on_a_head(saved, method, labels):
    config = method_config(method)
    config.task_type, config.target_modules = None, {*config.target_modules, "score"}
    folder = saved("score", labels, config)
    damage.assert_clean(verify(folder, base=folder.parent / "base"))
    if method == "LOHA":
        reshape(folder, "score.hada_w1_b", 4, 48)
        assert misfits(folder) == ["score.hada_w1_b"]
