"""Initializations that rewrite the base, whether loading repeats that or not."""

import json
import shutil

import peft
import pytest
import torch
import transformers

from hf_safe_save import SafeAdapterSave, latest_checkpoint, repair, save_adapter, verify
from support import oracle, ranks
from support.backends import cases, needs_newest, world_of
from support.training import lora, lora_config, train

INITIAL = "initial_adapter.safetensors"


def fine_tune(backend, base, folder, adapt, **options):
    def body():
        return oracle.observe(train(backend, base, folder, [SafeAdapterSave()], adapt=adapt, **options))

    return ranks.run(world_of(backend), body)[0]


def off(base, folder, outcome):
    return oracle.distance(base, folder, outcome.value["logits"])


def fast_pissa(seed=0, **config):
    def adapt(model):
        torch.manual_seed(seed)
        return lora(model, init_lora_weights="pissa_niter_1", **config)

    return adapt


def corda(model):
    from peft.tuners.lora.config import CordaConfig
    from peft.tuners.lora.corda import preprocess_corda

    config = lora_config(init_lora_weights="corda", corda_config=CordaConfig())
    preprocess_corda(model, config, run_model=lambda: model(torch.arange(4, 96)[None]))
    return peft.get_peft_model(model, config)


def marked_as_plain(model):
    """As PEFT's examples do before they save the initial adapter."""
    model = lora(model, init_lora_weights="pissa")
    model.peft_config["default"].init_lora_weights = True
    return model


MIXED = {
    "target_modules": ["q_proj", "v_proj", "down_proj"],
    "rank_pattern": {"v_proj": 2},
    "alpha_pattern": {"q_proj": 3},
    "use_rslora": True,
    "modules_to_save": ["norm"],
}


@pytest.mark.parametrize(
    ("backend", "adapt"),
    [
        pytest.param("single", fast_pissa(), marks=pytest.mark.core, id="fast pissa"),
        pytest.param("single", corda, marks=needs_newest),
        pytest.param("single", fast_pissa(**MIXED), id="patterns"),
        ("single", marked_as_plain),
        pytest.param("single", fast_pissa(use_dora=True), marks=pytest.mark.exhaustive, id="dora"),
        pytest.param("fsdp1", fast_pissa(), marks=[needs_newest, pytest.mark.exhaustive], id="fsdp1"),
    ],
)
def test_the_final_adapter_is_converted_and_repair_converts_the_others(base, tmp_path, backend, adapt):
    run = tmp_path / "run"
    outcome = fine_tune(backend, base, run, adapt)
    assert off(base, run / "final_adapter", outcome) < 1e-5
    assert not verify(run / "final_adapter", base=base).findings
    assert not (run / "final_adapter" / INITIAL).exists()
    assert outcome.logged("[needs-conversion]") == outcome.logged("Saved and verified") == 1

    assert oracle.is_wrong(base, run / "checkpoint-4", outcome.value)
    assert [finding.code for finding in verify(run / "checkpoint-4", base=base).findings] == [
        "needs-conversion"
    ]
    assert str(latest_checkpoint(run)) == str(run / "checkpoint-4")
    assert repair(run / "checkpoint-4", tmp_path / "repaired").ok
    assert off(base, tmp_path / "repaired", outcome) < 1e-5
    assert not verify(tmp_path / "repaired", base=base).findings


@pytest.mark.parametrize(
    "backend", [*cases("single", "fsdp2"), pytest.param("zero2", marks=pytest.mark.exhaustive)]
)
def test_a_resume_under_another_seed_is_the_same_run(base, tmp_path, backend):
    first = fine_tune(backend, base, tmp_path / "first", fast_pissa())
    resume = str(tmp_path / "first/checkpoint-2")
    second = fine_tune(backend, base, tmp_path / "second", fast_pissa(seed=1), resume=resume)
    assert torch.allclose(second.value["logits"], first.value["logits"], atol=1e-4)
    assert off(base, tmp_path / "second/final_adapter", second) < 1e-5
    assert not second.logged("[base-differs]")
    assert (tmp_path / "second/checkpoint-4" / INITIAL).read_bytes() == (
        tmp_path / "first/checkpoint-2" / INITIAL
    ).read_bytes()


def test_without_the_initial_adapter_nothing_is_guessed(base, tmp_path):
    def body():
        train("single", base, tmp_path / "run", [SafeAdapterSave()], adapt=fast_pissa()).save_model(
            tmp_path / "saved"
        )

    ranks.run(1, body)
    shutil.move(tmp_path / "saved" / INITIAL, tmp_path / INITIAL)
    assert not verify(tmp_path / "saved").ok
    report = repair(tmp_path / "saved", tmp_path / "out")
    assert not report.ok
    assert INITIAL in str(report.findings[0])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("init", [pytest.param("pissa", marks=pytest.mark.core), "olora"])
def test_what_loading_repeats_raises_no_alarm_even_after_a_resume(base, tmp_path, init):
    def adapt(model):
        return lora(model, init_lora_weights=init)

    first = fine_tune("single", base, tmp_path, adapt, max_steps=2)
    second = fine_tune("single", base, tmp_path, adapt, resume=True)
    assert not first.logged("hf_safe_save WARNING") + second.logged("hf_safe_save WARNING")
    assert json.loads((tmp_path / "final_adapter/adapter_config.json").read_text())["r"] == 4
    assert off(base, tmp_path / "final_adapter", second) < 1e-5
    assert not verify(tmp_path, base=base).findings

    (outcome,) = ranks.refused(
        1, lambda: train("single", base, tmp_path, [SafeAdapterSave()], resume=True), "model-changed"
    )
    assert f"was {init!r} and is now None" in outcome.error


def test_exact_pissa_does_not_hide_another_change_of_the_same_weights(base, tmp_path):
    def adapt(model):
        return lora(lora(model, init_lora_weights=False).merge_and_unload(), init_lora_weights="pissa")

    outcome = fine_tune("single", base, tmp_path, adapt, max_steps=1)
    assert oracle.is_wrong(base, tmp_path / "final_adapter", outcome.value)
    assert outcome.logged("[base-differs]") == 1


def test_it_is_converted_where_the_stored_base_cannot_be_found(base, tmp_path):
    """As when the base was loaded with a `cache_dir` of its own."""

    def from_elsewhere(seed):
        def adapt(model):
            model.name_or_path = "nobody/no-such-model"
            return fast_pissa(seed)(model)

        return adapt

    outcome = fine_tune("single", base, tmp_path, from_elsewhere(0))
    assert outcome.logged("[base-unknown]") == 1
    assert off(base, tmp_path / "final_adapter", outcome) < 1e-5
    resume = str(tmp_path / "checkpoint-2")
    assert (
        off(
            base,
            tmp_path / "final_adapter",
            fine_tune("single", base, tmp_path, from_elsewhere(0), resume=resume),
        )
        < 1e-5
    )
    ranks.refused(
        1,
        lambda: train("single", base, tmp_path, [SafeAdapterSave()], adapt=from_elsewhere(1), resume=resume),
        "model-changed",
    )


@needs_newest
def test_transposed_weights_beside_an_adapted_embedding(tmp_path):
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=4, vocab_size=96, tie_word_embeddings=False)
    transformers.GPT2LMHeadModel(config).save_pretrained(base := tmp_path / "base")
    adapt = fast_pissa(target_modules=["c_attn", "wte"], fan_in_fan_out=True)
    outcome = fine_tune("single", base, tmp_path / "run", adapt, tokenizer=False)
    assert off(base, tmp_path / "run/final_adapter", outcome) < 1e-5


def test_a_conversion_that_the_script_asks_for_is_exact_and_raises_no_alarm(base, tmp_path):
    model = fast_pissa()(transformers.AutoModelForCausalLM.from_pretrained(base))
    model.save_pretrained(tmp_path / "initial")
    for parameter in model.parameters():
        parameter.data += 0.05 * parameter.requires_grad
    saved = save_adapter(
        model, tmp_path / "out", path_initial_model_for_weight_conversion=tmp_path / "initial"
    )
    assert oracle.distance(base, tmp_path / "out", model(**oracle.PROBE).logits.detach()) < 1e-5
    assert not saved.findings
    assert not verify(tmp_path / "out", base=base).findings
