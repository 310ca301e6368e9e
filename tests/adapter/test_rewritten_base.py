"""Initializations that rewrite the base, whether loading repeats that or not."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from hf_safe_save import SafeAdapterSave, latest_checkpoint, repair, save_adapter, verify
from support import oracle, ranks
from support.backends import cases, needs_newest, world_of
from support.training import build_trainer, lora, lora_config, train

FIXTURES = Path(__file__).parents[1] / "fixtures"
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


def called_exact(model):
    """As in Unsloth, the config names the exact decomposition, and a randomized one was used."""
    model = lora(model, init_lora_weights="pissa_niter_4")
    model.peft_config["default"].init_lora_weights = "pissa"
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
        pytest.param("single", called_exact, marks=pytest.mark.core),
        pytest.param("ddp", fast_pissa(), id="ddp"),
        pytest.param("single", fast_pissa(use_dora=True), marks=pytest.mark.exhaustive, id="dora"),
        pytest.param("fsdp1", fast_pissa(), marks=[needs_newest, pytest.mark.exhaustive], id="fsdp1"),
    ],
)
def test_every_folder_is_exact_on_the_original_base(base, tmp_path, backend, adapt):
    def body():
        trainer = train(backend, base, tmp_path, [SafeAdapterSave()], adapt=adapt)
        trainer.save_model(tmp_path / "by the trainer")
        trainer.model.save_pretrained(tmp_path / "by the model")
        return oracle.observe(trainer)

    outcome = ranks.run(world_of(backend), body)[0]
    for folder in ("checkpoint-4", "final_adapter", "by the trainer", "by the model"):
        assert off(base, tmp_path / folder, outcome) < 1e-5, folder
    assert not outcome.logged("hf_safe_save WARNING")
    assert not verify(tmp_path, base=base).findings
    assert str(latest_checkpoint(tmp_path)) == str(tmp_path / "checkpoint-4")


@pytest.mark.parametrize("adapt", [fast_pissa(), called_exact], ids=["fast", "called exact"])
def test_stock_loses_them(base, tmp_path, adapt):
    (outcome,) = ranks.run(1, lambda: oracle.observe(train("single", base, tmp_path, adapt=adapt)))
    assert oracle.is_wrong(base, tmp_path / "checkpoint-4", outcome.value)


def test_a_save_before_training_or_without_a_trainer(base, tmp_path):
    def body():
        trainer = build_trainer("single", base, tmp_path, [SafeAdapterSave()], adapt=fast_pissa())
        trainer.save_model(tmp_path / "first")
        first = oracle.live_logits(trainer)
        trainer.train()
        # Nothing has seen this one's first factors, and it has hardly moved from them.
        model = fast_pissa()(transformers.AutoModelForCausalLM.from_pretrained(base))
        for parameter in model.parameters():
            parameter.data += 1e-3 * parameter.requires_grad
        save_adapter(model, tmp_path / "late")
        return {
            "first": first,
            "final_adapter": oracle.live_logits(trainer),
            "late": model(**oracle.PROBE).logits.detach(),
        }

    for folder, logits in ranks.run(1, body)[0].value.items():
        assert oracle.distance(base, tmp_path / folder, logits) < 1e-5, folder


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


@pytest.mark.parametrize(
    "options", [{}, {"portable": True}, {"background": True}, {"guard_trainer": False}], ids=str
)
def test_a_resume_is_bit_for_bit_and_the_best_model_loads(base, tmp_path, options):
    best = {
        "load_best_model_at_end": True,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "greater_is_better": True,
    }
    best.update(metric_for_best_model="eval_loss", label_names=["labels"])

    def job(folder, callbacks, **more):
        return lambda: oracle.observe(
            train("single", base, tmp_path / folder, callbacks, adapt=fast_pissa(), **more)
        )

    def same(ours, theirs):
        torch.testing.assert_close(ours.value["parameters"], theirs.value["parameters"], atol=0, rtol=0)
        assert not ours.logged("hf_safe_save WARNING") or {"portable", "guard_trainer"} & options.keys()

    same(
        ranks.run(1, job("run", [SafeAdapterSave(**options)], **best))[0],
        ranks.run(1, job("best", [], **best))[0],
    )
    if options.get("portable"):
        (tmp_path / "run/checkpoint-2/optimizer.pt").unlink()
    (resumed,) = ranks.run(
        1, job("resumed", [SafeAdapterSave(**options)], resume=str(tmp_path / "run/checkpoint-2"))
    )
    same(resumed, ranks.run(1, job("unbroken", []))[0])


def test_a_script_that_loads_the_converted_checkpoint_itself_is_told_how_to_resume(base, tmp_path):
    fine_tune("single", base, tmp_path, fast_pissa(), max_steps=2)

    def adapt(model):
        return peft.PeftModel.from_pretrained(model, tmp_path / "checkpoint-2", is_trainable=True)

    def body():
        train("single", base, tmp_path, [SafeAdapterSave()], adapt=adapt, resume=True)

    assert "build the adapter as the first run did" in ranks.refused(1, body, "model-changed")[0].error


def test_another_runs_file_of_twice_the_rank_is_not_cut_to_fit(base, tmp_path):
    fine_tune("single", base, tmp_path, fast_pissa(), max_steps=2)

    def body():
        trainer = build_trainer(
            "single", base, tmp_path / "other", [SafeAdapterSave()], adapt=fast_pissa(seed=1)
        )
        with pytest.raises(RuntimeError, match="size mismatch"):
            trainer.model.load_adapter(tmp_path / "checkpoint-2", "default")

    ranks.run(1, body)


@needs_newest
def test_a_checkpoint_with_its_initial_adapter_beside_it_resumes(tmp_path):
    """Release 0.2.0 wrote this one. Its weights at step 4 are those of that release's unbroken run."""
    fixture = shutil.copytree(FIXTURES / "pissa_v2", tmp_path / "fixture")
    base, resume = fixture / "base", str(fixture / "checkpoint-2")
    outcome = fine_tune("single", base, tmp_path / "run", fast_pissa(seed=1), resume=resume, tokenizer=False)
    assert not outcome.logged("hf_safe_save WARNING")
    assert off(base, fixture / "final_adapter", outcome) < 1e-5
    assert off(base, tmp_path / "run/checkpoint-4", outcome) < 1e-5

    (fixture / "checkpoint-2" / INITIAL).unlink()
    assert not verify(resume).ok
    report = repair(resume, tmp_path / "out")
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
    assert off(oracle.named_base(tmp_path / "final_adapter"), tmp_path / "final_adapter", outcome) < 1e-5


def test_each_of_two_adapters_loads_by_itself(base, tmp_path):
    def adapt(model):
        model = fast_pissa()(model)
        model.add_adapter("ref", lora_config(init_lora_weights=False))
        return model

    def body():
        model = train("single", base, tmp_path, [SafeAdapterSave()], adapt=adapt).model.eval()
        logits = {".": model(**oracle.PROBE).logits.detach()}
        model.set_adapter("ref")
        return {**logits, "ref": model(**oracle.PROBE).logits.detach()}

    for name, logits in ranks.run(1, body)[0].value.items():
        folder = tmp_path / "final_adapter" / name
        assert oracle.distance(oracle.named_base(folder), folder, logits) < 1e-5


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


@pytest.mark.parametrize("lost", ["weights and config", "the weights' end"])
def test_repair_does_not_take_the_shards_factors_for_the_converted_ones(base, tmp_path, lost):
    outcome = fine_tune("zero2", base, tmp_path / "run", fast_pissa())
    weights = tmp_path / "run/checkpoint-4/adapter_model.safetensors"
    if lost == "the weights' end":
        weights.write_bytes(weights.read_bytes()[:-500])
    else:
        weights.unlink()
    if lost == "weights and config":
        weights.with_name("adapter_config.json").unlink()
    # The final adapter is a copy of this step.
    assert repair(weights.parent, tmp_path / "from the copy").ok
    assert off(base, tmp_path / "from the copy", outcome) < 1e-5
    shutil.rmtree(tmp_path / "run/final_adapter")
    report = repair(weights.parent, tmp_path / "from shards")
    assert not report.ok
    assert not (tmp_path / "from shards").exists()


@pytest.mark.parametrize("init", ["gaussian", "pissa_niter_1"])
def test_a_resume_under_zero3(base, tmp_path, init):
    def job(folder, **options):
        # Before ZeRO-3 begins, as PiSSA needs the weights.
        torch.manual_seed(0)
        model = lora(transformers.AutoModelForCausalLM.from_pretrained(base), init_lora_weights=init)
        return oracle.observe(
            train("zero3", base, tmp_path / folder, [SafeAdapterSave()], model=model, **options)
        )

    first = ranks.run(2, lambda: job("first"))[0]
    second = ranks.run(2, lambda: job("second", resume=str(tmp_path / "first/checkpoint-2")))[0]
    assert torch.equal(second.value["logits"], first.value["logits"])
    assert off(base, tmp_path / "second/final_adapter", second) < 1e-5
