"""Ten model families by the ordinary LoRA options: whatever stock PEFT reloads exactly has no finding."""

import peft
import pytest
import torch
import transformers as tf

from hf_safe_save import repair, save_adapter, verify
from support import damage
from support.damage import assert_clean, codes, edit_config, told

pytestmark = pytest.mark.core

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SIZES, "intermediate_size": 16, "vocab_size": 32, "pad_token_id": 0}
GPT2 = {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 32, "pad_token_id": 0}
T5 = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 2, "num_heads": 2, "vocab_size": 32}
DISTILBERT = {"dim": 16, "hidden_dim": 16, "n_layers": 2, "n_heads": 2, "vocab_size": 32}
VIT = {**SIZES, "intermediate_size": 16, "image_size": 8, "patch_size": 4}
CAUSAL = {"CAUSAL_LM": "ForCausalLM", "SEQ_CLS": "ForSequenceClassification"}
ENCODER = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "FEATURE_EXTRACTION": "Model",
    None: "ForMaskedLM",
}
# The config's fields, and the model's class for each task.
FAMILIES = {
    "Llama": (TEXT, CAUSAL),
    "Qwen2": ({**TEXT, "num_key_value_heads": 2, "tie_word_embeddings": True}, CAUSAL),
    "GPT2": (GPT2, {**CAUSAL, "CAUSAL_LM": "LMHeadModel"}),
    "OPT": ({**SIZES, "ffn_dim": 16, "word_embed_proj_dim": 16, "vocab_size": 32}, CAUSAL),
    "Bert": (TEXT, ENCODER),
    "Roberta": (TEXT, ENCODER),
    "DistilBert": (DISTILBERT, ENCODER),
    "DebertaV2": (TEXT, ENCODER),
    "T5": (T5, {"SEQ_2_SEQ_LM": "ForConditionalGeneration"}),
    "ViT": (VIT, {None: "ForImageClassification"}),
}


def _last(model, kind):
    return [name for name, module in model.named_modules() if kind(module)][-1]


def _embedding(model):
    return _last(model, lambda module: module is model.get_input_embeddings()).rpartition(".")[2]


def _norm(model):
    return _last(model, lambda module: "Norm" in type(module).__name__).rpartition(".")[2]


def _head(model):
    name, module = list(model.named_children())[-1]
    return name if next(module.parameters(), None) is not None else _norm(model)


OPTIONS = {
    "defaults": lambda model: {},
    "bias=all": lambda model: {"bias": "all"},
    "bias=lora_only": lambda model: {"bias": "lora_only"},
    "all-linear": lambda model: {"target_modules": "all-linear"},
    "all-linear, bias=all": lambda model: {"target_modules": "all-linear", "bias": "all"},
    "all-linear, bias=lora_only": lambda model: {"target_modules": "all-linear", "bias": "lora_only"},
    "a name that heads have too": lambda model: {"target_modules": [*_targets(model), "dense"]},
    "DoRA": lambda model: {"use_dora": True},
    "rsLoRA": lambda model: {"use_rslora": True, "lora_dropout": 0.1},
    "rank_pattern": lambda model: {"rank_pattern": {_targets(model)[0]: 4}},
    "one layer": lambda model: {"layers_to_transform": [1]},
    "a saved head": lambda model: {"modules_to_save": [_head(model)]},
    "a saved head, bias=all": lambda model: {"modules_to_save": [_head(model)], "bias": "all"},
    "saved norms, bias=all": lambda model: {"modules_to_save": [_norm(model)], "bias": "all"},
    "saved embeddings": lambda model: {"modules_to_save": [_embedding(model)]},
    "adapted embeddings": lambda model: {"target_modules": [*_targets(model), _embedding(model)]},
}


def _targets(model):
    names = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    return sorted(names & {"q_proj", "c_attn", "query", "q_lin", "query_proj", "q"})


def outputs_of(model):
    ids = torch.arange(4, 16).view(2, 6)
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
    if model.config.model_type == "vit":
        inputs = {"pixel_values": torch.linspace(-1, 1, 192).view(1, 3, 8, 8)}
    with torch.no_grad():
        return model.eval()(**inputs)[0]


class Case:
    """A base on disk, and a LoRA model on it in which everything trainable has moved."""

    def __init__(self, family, task, option, folder):
        sizes, classes = FAMILIES[family]
        self.kind, self.base = getattr(tf, family + classes[task]), folder / "base"
        torch.manual_seed(0)
        self.kind(self.kind.config_class(**sizes)).save_pretrained(self.base)
        model = self.kind.from_pretrained(self.base)
        fields = {"r": 2, "task_type": task, "target_modules": _targets(model), **OPTIONS[option](model)}
        try:
            self.model = peft.get_peft_model(model, peft.LoraConfig(**fields))
            outputs_of(self.model)
        except (ValueError, TypeError, AttributeError) as refusal:
            pytest.skip(f"PEFT cannot train it: {refusal!s:.80}")
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad

    def reloads_exactly(self, folder):
        torch.manual_seed(1)
        try:
            reloaded = peft.PeftModel.from_pretrained(self.kind.from_pretrained(self.base), str(folder))
        except (KeyError, AttributeError, RuntimeError):
            return False
        return torch.equal(outputs_of(reloaded), outputs_of(self.model))


IN_CI = [
    ("Roberta", "SEQ_CLS", "bias=all"),
    ("Bert", "SEQ_CLS", "bias=all"),
]
CASES = [
    pytest.param(
        family, task, option, marks=() if (family, task, option) in IN_CI else pytest.mark.exhaustive
    )
    for family, (_, classes) in FAMILIES.items()
    for task in classes
    for option in OPTIONS
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("family", "task", "option"), CASES)
def test_what_reloads_exactly_has_no_finding(tmp_path, family, task, option):
    case = Case(family, task, option, tmp_path)
    case.model.save_pretrained(tmp_path / "stock")
    saved = save_adapter(case.model, tmp_path / "ours")
    exact = [tmp_path / name for name in ("stock", "ours") if case.reloads_exactly(tmp_path / name)]
    if option.endswith("lora_only") and tmp_path / "stock" not in exact:
        assert not verify(tmp_path / "stock", base=case.base).ok
    if tmp_path / "ours" not in exact:
        assert saved.findings
        assert verify(tmp_path / "ours").findings
    if not exact:
        pytest.skip("PEFT does not reload it exactly")
    for folder in exact:
        assert_clean(verify(folder))
        assert_clean(verify(folder, base=case.base))
        report = repair(folder, tmp_path / f"repaired-{folder.name}")
        assert_clean(report)
        assert case.reloads_exactly(report.path)
        # Without the base's config at hand, the rules infer differently.
        edit_config(folder, base_model_name_or_path="nobody/no-such-model")
        assert_clean(verify(folder))


@pytest.mark.parametrize(
    ("option", "lost"),
    [
        ("bias=lora_only", ".bias"),
        ("bias=lora_only", "1.attention.self.query.base"),
        ("bias=all", "1.output."),
    ],
)
def test_trained_biases_that_the_file_lacks(tmp_path, option, lost):
    case, saved = Case("Bert", "FEATURE_EXTRACTION", option, tmp_path), tmp_path / "saved"
    save_adapter(case.model, saved)
    assert_clean(verify(saved, base=case.base))
    damage.without(lost)(saved)
    assert not case.reloads_exactly(saved)
    assert codes(verify(saved, base=case.base)) == {"tensors-missing"}


@pytest.mark.parametrize("has_digests", [False, True])
def test_a_nested_head_with_all_biases_comes_back_from_a_state_dict(tmp_path, has_digests):
    case, saved = Case("Roberta", "SEQ_CLS", "bias=all", tmp_path), tmp_path / "saved"
    save_adapter(case.model, saved) if has_digests else case.model.save_pretrained(saved)
    damage.in_bytes(lambda data: data[:-2000])(saved)
    torch.save(case.model.state_dict(), saved / "pytorch_model.bin")
    report = repair(saved, tmp_path / "out")
    assert report.ok, told(report)
    assert case.reloads_exactly(tmp_path / "out")


def test_a_head_that_has_only_its_inner_keys_is_still_malformed(tmp_path):
    case, saved = Case("Roberta", "SEQ_CLS", "bias=all", tmp_path), tmp_path / "saved"
    case.model.save_pretrained(saved)
    damage.each_key(lambda key: key.replace("classifier.dense", "classifier.modules_to_save.default.dense"))(
        saved
    )
    assert not case.reloads_exactly(saved)
    assert codes(verify(saved)) == {"keys-malformed"}
