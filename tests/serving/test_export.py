"""An export, served in the simplest way, computes the live model."""

import json
import shlex
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import hf_safe_save
from hf_safe_save import SafeSaveError, export, merge, save_adapter, verify
from support import peft_methods
from support.architectures import ARCHITECTURES, save_tiny
from support.backends import needs_newest
from support.merging import CAUSAL, codes, edit_json, edit_tensors, lora, move, outputs, trained
from support.models import save_tiny_llama
from support.oracle import PROBE
from support.serving import PREFIX, command, served

ALL = {"target_modules": "all-linear"}
# The settings, and whether a new base is needed.
LORAS = {
    "plain": ({}, False),
    "rslora": ({"use_rslora": True}, False),
    "patterns": ({"alpha_pattern": {"q_proj": 32}, "rank_pattern": {"v_proj": 7}}, False),
    "some-layers": ({"layers_to_transform": [1]}, False),
    "pissa": ({"init_lora_weights": "pissa"}, False),
    "olora": ({"init_lora_weights": "olora"}, False),
    "dora": ({"use_dora": True, **ALL}, True),
    "dora-on-pissa": ({"use_dora": True, "init_lora_weights": "pissa"}, True),
    "norms": ({"modules_to_save": ["input_layernorm", "norm"]}, True),
    "embeddings": ({"target_modules": ["embed_tokens", "lm_head", "q_proj"]}, True),
}


def assert_serves(folder, base, expected, auto=CAUSAL, inputs=PROBE):
    base = folder / "base" if (folder / "base").exists() else base
    config, tensors = json.loads((folder / "adapter_config.json").read_text()), tensors_of(folder)
    assert all(key.endswith((".lora_A.weight", ".lora_B.weight")) for key in tensors)
    assert {t.shape["lora_B" in key] for key, t in tensors.items()} == {config["r"]} == {config["lora_alpha"]}
    by_peft = peft.PeftModel.from_pretrained(auto.from_pretrained(base), folder)
    for model in (served(base, folder, auto=auto), by_peft, hf_safe_save.load(folder)):
        torch.testing.assert_close(outputs(model, inputs), expected, atol=5e-5, rtol=1e-4)


def tensors_of(folder):
    return load_file(folder / "adapter_model.safetensors")


def warnings_for(folder, server, **options):
    return [c for c in codes(verify(folder, server=server, **options), "warning") if c.startswith("server")]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.core
@pytest.mark.parametrize("case", LORAS)
def test_each_kind_of_lora(base, tmp_path, case):
    settings, needs_base = LORAS[case]
    model, saved, out = lora(base, **settings), tmp_path / "saved", tmp_path / "out"
    model.save_pretrained(saved)
    before = contents(saved)
    assert export(saved, out, server="llama.cpp").ok
    assert_serves(out, base, outputs(model))
    assert (out / "base").exists() == needs_base
    assert contents(saved) == before
    assert bool(warnings_for(saved, "llama.cpp")) == (case not in ("plain", "some-layers"))
    assert verify(out).ok
    assert warnings_for(out, "llama.cpp") == warnings_for(out, "vllm") == []
    if case == "pissa":
        assert json.loads((out / "adapter_config.json").read_text())["r"] == 8


@pytest.mark.core
def test_a_resized_vocabulary_and_changed_settings(base, tmp_path):
    model = CAUSAL.from_pretrained(base, rms_norm_eps=0.01)
    model.resize_token_embeddings(100, mean_resizing=False)
    model = trained(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    save_adapter(model, tmp_path / "saved")
    assert export(tmp_path / "saved", tmp_path / "out", server="vllm").proven
    moved = shutil.move(tmp_path / "out", tmp_path / "moved")
    assert_serves(moved, None, outputs(model))
    assert merge(moved, tmp_path / "merged").ok
    torch.testing.assert_close(outputs(CAUSAL.from_pretrained(tmp_path / "merged")), outputs(model))


def test_a_changed_setting_alone_needs_a_base(base, tmp_path):
    model = lora(base, load={"rms_norm_eps": 0.01})
    save_adapter(model, tmp_path / "saved")
    assert warnings_for(tmp_path / "saved", "vllm") == ["server-ignores"]
    assert export(tmp_path / "saved", tmp_path / "out", server="vllm").ok
    assert_serves(tmp_path / "out", base, outputs(model))


def test_the_original_base_is_not_taken_for_the_new_one(base, tmp_path):
    lora(base, use_dora=True).save_pretrained(tmp_path / "saved")
    assert export(tmp_path / "saved", tmp_path / "out", server="vllm").ok
    with pytest.raises(SafeSaveError, match="base-mismatch"):
        hf_safe_save.load(tmp_path / "out", base=base)


def test_embeddings_that_never_trained_need_no_base(base, tmp_path):
    model = lora(base)
    model.save_pretrained(tmp_path / "saved", save_embedding_layers=True)
    assert export(tmp_path / "saved", tmp_path / "out", server="vllm").ok
    assert not (tmp_path / "out/base").exists()
    assert_serves(tmp_path / "out", base, outputs(model))


@needs_newest
def test_a_linear_layer_that_is_targeted_by_its_weight(base, tmp_path):
    model = lora(base, target_modules=["v_proj"], target_parameters=["q_proj.weight"])
    model.save_pretrained(tmp_path / "saved")
    assert export(tmp_path / "saved", tmp_path / "out", server="vllm").ok
    assert not (tmp_path / "out/base").exists()
    assert_serves(tmp_path / "out", base, outputs(model))


@needs_newest
def test_a_lora_that_tied_embeddings_share(tmp_path):
    base = save_tiny_llama(tmp_path / "base", tie_word_embeddings=True)
    model = lora(base, target_modules=["embed_tokens", "q_proj"], ensure_weight_tying=True)
    model.save_pretrained(tmp_path / "saved")
    assert export(tmp_path / "saved", tmp_path / "out", server="vllm").ok
    assert_serves(tmp_path / "out", None, outputs(model))


def test_two_active_adapters(base, tmp_path):
    model = lora(base)
    model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))
    model.base_model.set_adapter(["default", "second"])
    move(model)
    save_adapter(model, tmp_path / "saved")
    assert export(tmp_path / "saved", tmp_path / "out", server="vllm").ok
    assert_serves(tmp_path / "out", base, outputs(model))


def test_a_classifier(base, tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    model = trained(auto.from_pretrained(base, num_labels=3), peft.LoraConfig(task_type="SEQ_CLS"))
    model.save_pretrained(tmp_path / "saved")
    report = export(tmp_path / "saved", tmp_path / "out", server="vllm")
    assert report.ok and not any("--url" in finding.message for finding in report.findings)
    assert_serves(tmp_path / "out", None, outputs(model), auto)


@needs_newest
def test_qlora_gets_the_base_that_training_saw(base, tmp_path):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = lora(base, load={"quantization_config": config, "device_map": "cpu"})
    save_adapter(model, tmp_path / "saved")
    assert export(tmp_path / "saved", tmp_path / "out", server="vllm").ok
    assert merge(tmp_path / "saved", tmp_path / "merged").ok
    assert_serves(tmp_path / "out", base, outputs(CAUSAL.from_pretrained(tmp_path / "merged")))
    assert (tmp_path / "out/base").exists()


IN_CI = ("VERA", "IA3", "PROMPT_TUNING", "ADALORA")


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[] if c in IN_CI else pytest.mark.exhaustive) for c in peft_methods.CASES]
)
def test_any_method_is_exact_or_refused(base, tmp_path, case):
    config = peft_methods.make_config(*peft_methods.CASES[case], base, tmp_path)
    model = trained(CAUSAL.from_pretrained(base, use_cache=False), config)
    model.save_pretrained(tmp_path / "saved")
    report = export(tmp_path / "saved", tmp_path / "out", server="vllm")
    assert case not in IN_CI or report.ok == (case in ("VERA", "ADALORA"))
    if report.ok:
        assert_serves(tmp_path / "out", base, outputs(model))
    else:
        assert codes(report, "error") == ["not-exportable"]
        assert "hf-safe-save merge" in report.findings[-1].message
        assert not (tmp_path / "out").exists()


@needs_newest
@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [kind for kind, entry in ARCHITECTURES.items() if kind != "mamba"])
def test_any_architecture(tmp_path, kind):
    auto = save_tiny(kind, tmp_path / "base")
    inputs = {key: value for key, value in ARCHITECTURES[kind][1].items() if key != "labels"}
    if kind in ("t5", "bart", "whisper"):
        inputs["decoder_input_ids"] = PROBE["input_ids"]
    model = auto.from_pretrained(tmp_path / "base")
    linear = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    targets = [name for name, m in model.named_modules() if isinstance(m, linear) and "router" not in name]
    model = trained(model, peft.LoraConfig(r=2, use_rslora=True, target_modules=targets))
    save_adapter(model, tmp_path / "saved")
    report = export(tmp_path / "saved", tmp_path / "out", server="vllm")
    assert report.ok, report.findings
    assert_serves(tmp_path / "out", tmp_path / "base", outputs(model, inputs), auto, inputs)


@needs_newest
@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe"])
def test_stacked_experts_get_one_lora_each(tmp_path, kind):
    save_tiny(kind, base := tmp_path / "base")
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    model = lora(
        base, size=0.2, r=2, target_modules=["q_proj", "shared_expert.up_proj"], target_parameters=stacks
    )
    model.save_pretrained(tmp_path / "saved")
    out = tmp_path / "out"
    assert export(tmp_path / "saved", out, server="llama.cpp").ok
    assert not (out / "base").exists()
    factors = tensors_of(out)
    assert sum(".experts." in key for key in factors) == 2 * 4 * 3 * 2

    def added(weights):
        for key in (key for key in factors if "lora_A" in key):
            name = key.removeprefix(PREFIX).replace(".lora_A", "")
            weights[name] = weights[name] + factors[key.replace("lora_A", "lora_B")] @ factors[key]
        return weights

    edit_tensors(shutil.copytree(base, tmp_path / "by-hand") / "model.safetensors", added)
    for loaded in (CAUSAL.from_pretrained(tmp_path / "by-hand"), hf_safe_save.load(out)):
        torch.testing.assert_close(outputs(loaded), outputs(model), atol=5e-5, rtol=1e-4)


@needs_newest
@pytest.mark.parametrize("save", [save_adapter, peft.PeftModel.save_pretrained])
@pytest.mark.parametrize("trained_alone", [True, False])
def test_keys_get_the_prefix_of_the_base(tmp_path, trained_alone, save):
    auto = save_tiny("gemma3", both := tmp_path / "both")
    whole = auto.from_pretrained(both)
    text = transformers.Gemma3ForCausalLM(whole.config.text_config)
    text.model.load_state_dict(whole.model.language_model.state_dict())
    text.save_pretrained(alone := tmp_path / "alone")
    settings = {
        "target_modules": r"(?!.*vision).*\.[qv]_proj",
        "rank_pattern": {"layers.1.self_attn.q_proj": 2},
    }
    model = CAUSAL.from_pretrained(alone) if trained_alone else whole
    model = trained(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    save(model, tmp_path / "saved")
    base, auto = (both, auto) if trained_alone else (alone, CAUSAL)
    assert "server-ignores" in warnings_for(tmp_path / "saved", "vllm", base=base)
    report = export(tmp_path / "saved", tmp_path / "out", server="vllm", base=base)
    assert report.ok, report.findings
    assert not (tmp_path / "out/base").exists()
    assert_serves(tmp_path / "out", base, outputs(model), auto)


def test_a_damaged_adapter_or_a_base_that_holds_it_is_refused(base, tmp_path):
    save_adapter(lora(base), saved := tmp_path / "saved")
    assert merge(saved, tmp_path / "merged").ok
    twice = export(saved, tmp_path / "out", server="vllm", base=tmp_path / "merged")
    assert codes(twice, "error") == ["adapter-merged"]
    edit_tensors(saved / "adapter_model.safetensors", lambda t: {k: v * torch.nan for k, v in t.items()})
    assert "not-finite" in codes(export(saved, tmp_path / "out", server="vllm"), "error")
    assert not (tmp_path / "out").exists()


def test_wrong_arguments(base, tmp_path):
    lora(base).save_pretrained(saved := tmp_path / "saved")
    for output, server, words in (
        (tmp_path / "out", "ollama", "choices"),
        (saved / "in", "vllm", "inside"),
        (saved, "vllm", "exists"),
    ):
        with pytest.raises(SafeSaveError, match=words):
            export(saved, output, server=server)


def test_a_layer_that_computes_something_else_is_refused(base, tmp_path, monkeypatch):
    lora(base).save_pretrained(tmp_path / "saved")
    forward = peft.tuners.lora.Linear.forward
    monkeypatch.setattr(peft.tuners.lora.Linear, "forward", lambda self, x: 1.1 * forward(self, x))
    assert codes(export(tmp_path / "saved", tmp_path / "out", server="vllm"), "error") == ["not-exportable"]


def test_the_command_ends_with_the_commands_that_serve(base, tmp_path, capsys):
    lora(base, r=20).save_pretrained(saved := tmp_path / "saved")
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(saved)
    edit_json(saved / "adapter_config.json", base_model_name_or_path="gone")
    out = tmp_path / "it's, $(mine)"
    status, text = command(capsys, "export", saved, "--for", "vllm", "--output", out, "--base", base)
    serve, prove = (shlex.split(line) for line in text.splitlines() if line.startswith(("  vllm", "  hf-")))
    flags = dict(zip(serve[4::2], serve[5::2], strict=True))
    assert (status, serve[:4]) == (0, ["vllm", "serve", str(base), "--enable-lora"])
    assert json.loads(flags["--lora-modules"]) == {"name": prove[-1], "path": str(out)}
    assert (flags["--max-lora-rank"], flags["--chat-template"]) == ("32", str(out / "chat_template.jinja"))
    assert prove[:5] == ["hf-safe-save", "verify", str(out), "--run", "--url"]
    assert command(capsys, "export", saved, "--for", "vllm", "-o", tmp_path / "other", "--json")[0] == 2
