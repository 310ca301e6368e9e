import shutil

import pytest
import transformers

from hf_safe_save import SafeSaveError, verify
from support import damage
from support.damage import codes, told
from support.models import save_tiny_llama
from support.stock_methods import method_model

pytestmark = pytest.mark.core


def config_only(folder, **sizes):
    save_tiny_llama(folder, **sizes)
    (folder / "model.safetensors").unlink()
    return folder


@pytest.mark.parametrize(
    ("sizes", "code"),
    [
        ({"num_hidden_layers": 4, "hidden_size": 48}, "base-shape"),
        ({"num_hidden_layers": 4, "num_key_value_heads": 2}, "base-shape"),
        ({"num_hidden_layers": 3}, "base-lacks-module"),
        ({"num_hidden_layers": 5}, "tensors-missing"),
    ],
)
def test_another_base(adapter, tmp_path, sizes, code):
    assert codes(verify(adapter, base=config_only(tmp_path / "other", **sizes))) == {code}


def test_another_architecture(adapter, tmp_path):
    transformers.GPT2Config(n_embd=32, n_layer=4, n_head=4).save_pretrained(tmp_path / "other")
    assert codes(verify(adapter, base=tmp_path / "other")) == {"base-lacks-module"}


@pytest.mark.parametrize("method", ["IA3", "LOHA", "PROMPT_TUNING"])
def test_widths_of_other_methods(base, tmp_path, method):
    method_model(method, base, tmp_path).save_pretrained(tmp_path / "saved")
    other = config_only(tmp_path / "other", hidden_size=48)
    assert codes(verify(tmp_path / "saved", base=other)) == {"base-shape"}


def test_embedding_rows(base, tmp_path):
    damage.save_lora(base, tmp_path, vocabulary=97)
    report = verify(tmp_path, base=base)
    assert codes(report) == {"base-vocabulary"}
    assert "resize_token_embeddings(97)" in told(report)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path)
    report = verify(tmp_path, base=base)
    assert (report.ok, codes(report, "warning")) == (True, {"base-vocabulary"})


def test_biases_that_the_config_trains_and_the_file_lacks(tmp_path):
    base = save_tiny_llama(tmp_path / "base", attention_bias=True)
    saved = damage.save_lora(base, tmp_path / "saved", bias="all")
    damage.assert_clean(verify(saved, base=base))
    damage.without(".bias")(saved)
    assert codes(verify(saved, base=base)) == {"tensors-missing"}


def test_the_base_settles_a_suspicion(adapter, deep_base):
    damage.edit_config(adapter, modules_to_save=["projector"])
    assert codes(verify(adapter), "warning") == {"tensors-missing"}
    damage.assert_clean(verify(adapter, base=deep_base))


def test_a_base_without_a_config(adapter, tmp_path):
    (tmp_path / "empty").mkdir()
    assert codes(verify(adapter, base=tmp_path / "empty")) == {"cannot-check"}


def test_a_bases_own_code_is_not_run(adapter, deep_base, tmp_path):
    other = shutil.copytree(deep_base, tmp_path / "other")
    (other / "config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}')
    (other / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert codes(verify(adapter, base=other)) == {"cannot-check"}
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("options", "code", "text"),
    [
        ({"use_dora": True}, "server-refuses", "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "server-refuses", "modules_to_save (lm_head)"),
        ({"vocabulary": 100}, "server-refuses", "saved embeddings"),
        ({"target_modules": ["embed_tokens"]}, "server-ignores", "embeddings"),
        ({"r": 24}, "server-refuses", "--max-lora-rank"),
        ({"init_lora_weights": "pissa"}, "server-refuses", "pissa"),
    ],
)
def test_for_vllm(base, tmp_path, options, code, text):
    damage.save_lora(base, tmp_path, **options)
    report = verify(tmp_path, server="vllm")
    assert report.ok
    assert code in codes(report, "warning")
    assert text in told(report)
    assert "vLLM 0.35.0" in told(report)


def test_vllm_takes_plain_lora_and_a_task_head(base, adapter, tmp_path):
    damage.assert_clean(verify(adapter, server="vllm"))
    auto = transformers.AutoModelForSequenceClassification
    head = damage.save_lora(base, tmp_path / "head", auto=auto, task_type="SEQ_CLS")
    damage.edit_config(head, modules_to_save=["classifier", "score"])
    damage.assert_clean(verify(head, server="vllm"))
    damage.edit_config(head, modules_to_save=["classifier", "score", "pre_classifier"])
    assert "take it out of the config" in told(verify(head, server="vllm"))
    with pytest.raises(SafeSaveError, match="vllm"):
        verify(adapter, server="other")
