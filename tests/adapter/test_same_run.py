"""A resume onto another model is refused before anything is lost."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from hf_safe_save import SafeAdapterSave, SafeSaveError, verify
from support import ranks
from support.backends import cases, needs_newest, world_of
from support.models import save_tiny_llama
from support.training import checkpoints, lora, train

PATTERN = {"q_proj": 8, "layers.0.self_attn.q_proj": 64}


def fine_tune(base, folder, backend="single", *, config=None, safe=None, **options):
    def adapt(model):
        return lora(model, **{"alpha_pattern": PATTERN, **(config or {})})

    callbacks = [SafeAdapterSave(**(safe or {}))]
    return lambda: (
        train(backend, base, folder, callbacks, adapt=adapt, save_total_limit=1, **options).state.global_step
    )


def retrained(base, folder):
    """A light fine-tune of one kind of layer."""
    shutil.copytree(base, folder, dirs_exist_ok=True)
    tensors = load_file(base / "model.safetensors")
    noise = torch.Generator().manual_seed(0)
    for name in (name for name in tensors if "o_proj" in name):
        tensors[name] = tensors[name] + 0.002 * torch.randn(tensors[name].shape, generator=noise)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def interrupted(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("interrupted")
    ranks.run(1, fine_tune(base, folder, max_steps=2))
    return folder


@pytest.fixture
def run(interrupted, tmp_path):
    return shutil.copytree(interrupted, tmp_path / "run")


@pytest.mark.parametrize("backend", cases("single", "zero3", core=("single",)))
def test_other_weights_at_the_same_path(base, tmp_path, backend):
    own, world = shutil.copytree(base, tmp_path / "base"), world_of(backend)
    ranks.run(world, fine_tune(own, tmp_path / "run", backend, max_steps=2))
    assert not verify(tmp_path / "run", base=own).findings
    retrained(base, own)
    outcomes = ranks.refused(world, fine_tune(own, tmp_path / "run", backend, resume=True), "model-changed")
    assert "o_proj" in outcomes[0].error
    assert checkpoints(tmp_path / "run") == ["checkpoint-2"]
    assert {finding.code for finding in verify(tmp_path / "run", base=own).findings} == {"base-mismatch"}


@pytest.mark.parametrize("guard", [True, False])
def test_another_base_is_named_and_can_be_allowed(base, run, tmp_path, guard):
    other = retrained(base, tmp_path / "other")
    (outcome,) = ranks.refused(
        1, fine_tune(other, run, resume=True, safe={"guard_trainer": guard}), "model-changed"
    )
    assert f"was {base} and is now {other}" in outcome.error
    (outcome,) = ranks.run(
        1, fine_tune(other, run, resume=True, safe={"guard_trainer": guard, "on_changed_model": "warn"})
    )
    assert outcome.value == 4
    assert outcome.logged("WARNING: [model-changed]") == 1


@pytest.mark.parametrize(
    ("config", "told"),
    [
        pytest.param({"lora_alpha": 16}, "lora_alpha was 8 and is now 16", marks=pytest.mark.core),
        ({"r": 8}, "r was 4 and is now 8"),
        ({"use_rslora": True}, "use_rslora was False and is now True"),
        ({"target_modules": ["q_proj"]}, "target_modules was ['q_proj', 'v_proj'] and is now ['q_proj']"),
        ({"alpha_pattern": dict(reversed(PATTERN.items()))}, "alpha_pattern was {'q_proj': 8,"),
    ],
)
def test_a_config_that_computes_something_else(base, run, config, told):
    (outcome,) = ranks.refused(1, fine_tune(base, run, resume=True, config=config), "model-changed")
    assert told in outcome.error
    assert checkpoints(run) == ["checkpoint-2"]


@pytest.mark.parametrize("sizes", [{"num_hidden_layers": 1}, {"hidden_size": 16}])
def test_a_base_of_another_size_is_named_before_anything_is_loaded(base, run, tmp_path, sizes):
    other = save_tiny_llama(tmp_path / "other", **sizes)
    (outcome,) = ranks.refused(1, fine_tune(other, run, resume=True), "model-changed")
    assert f"was {base} and is now {other}" in outcome.error


def test_the_same_weights_under_another_config_are_another_base(base, run, tmp_path):
    other = save_tiny_llama(tmp_path / "other", hidden_act="gelu")
    (outcome,) = ranks.refused(1, fine_tune(other, run, resume=True), "model-changed")
    assert "hidden_act was 'silu' and is now 'gelu'" in outcome.error


def test_a_module_that_is_no_longer_saved(base, tmp_path):
    ranks.run(1, fine_tune(base, tmp_path, config={"modules_to_save": ["lm_head"]}, max_steps=2))
    (outcome,) = ranks.refused(1, fine_tune(base, tmp_path, resume=True), "model-changed")
    assert "modules_to_save was ['lm_head'] and is now None" in outcome.error


@pytest.mark.core
def test_the_same_model_in_other_words_resumes_in_silence(base, run, tmp_path):
    config = {"target_modules": r".*\.[qv]_proj", "lora_dropout": 0.1, "init_lora_weights": "gaussian"}
    (outcome,) = ranks.run(
        1, fine_tune(shutil.copytree(base, tmp_path / "moved"), run, resume=True, config=config)
    )
    assert not outcome.logged("hf_safe_save WARNING")


def test_another_dtype_and_learning_rate_are_warnings(base, run):
    load = {"torch_dtype": torch.bfloat16}
    (outcome,) = ranks.run(1, fine_tune(base, run, resume=True, load=load, learning_rate=0.5))
    assert outcome.logged("dtype was float32 and is now bfloat16") == 1
    assert outcome.logged("learning_rate=0.5 has no effect: the run goes on with the checkpoint's, 0.01") == 1
    assert outcome.logged("hf_safe_save WARNING") == 2
    assert not verify(run, base=base).findings


@needs_newest
def test_the_fingerprint_survives_quantization(base, run, tmp_path):
    quantized = {
        "quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True),
        "device_map": "cpu",
    }
    ranks.refused(
        1, fine_tune(retrained(base, tmp_path / "other"), run, resume=True, load=quantized), "model-changed"
    )
    (outcome,) = ranks.run(1, fine_tune(base, run, resume=True, load=quantized))
    assert outcome.logged("hf_safe_save WARNING") == outcome.logged("is now quantized") == 1
    assert not verify(run, base=base).findings


def test_an_unknown_choice_is_refused():
    with pytest.raises(SafeSaveError, match='on_changed_model must be "raise" or "warn"'):
        SafeAdapterSave(on_changed_model="ignore")
