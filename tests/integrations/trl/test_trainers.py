"""SFT, DPO, GRPO and reward training on the newest TRL."""

import peft
import pytest
import torch
import transformers

from hf_safe_save import SafeAdapterSave, load, verify
from support import backends, oracle, ranks
from support.backends import world_of
from support.reinforcement import HAS_TRAINER_PPO, datasets, trl
from support.training import ARGUMENTS, lora, lora_config, on

if not backends.NEWEST or HAS_TRAINER_PPO:
    pytest.skip("needs the newest stack", allow_module_level=True)

# Loaded here, once, and not again in every forked rank.
KINDS = {
    kind: (getattr(trl, f"{kind}Config"), getattr(trl, f"{kind}Trainer"))
    for kind in ("SFT", "DPO", "GRPO", "Reward")
}

exhaustive = pytest.mark.exhaustive


def rows_for(kind):
    rows = [
        {"prompt": f"w{i} w{i + 1} ", "chosen": f"w{i + 2} w7", "rejected": f"w{60 - i} w9"}
        for i in range(32)
    ]
    if kind == "SFT":
        rows = [{"text": row["prompt"] + row["chosen"]} for row in rows]
    return datasets.Dataset.from_list([{"prompt": row["prompt"]} for row in rows] if kind == "GRPO" else rows)


def auto_for(kind):
    if kind == "Reward":
        return {"auto": transformers.AutoModelForSequenceClassification, "load": {"num_labels": 1}}
    return {"auto": transformers.AutoModelForCausalLM, "load": {}}


def train(kind, backend, base, run, *, seed=0, resume=None, **more):
    config_class, trainer_class = KINDS[kind]
    options = {**ARGUMENTS, "bf16": False, "gradient_checkpointing": False, "max_steps": 3, **more}
    extra = {}
    if kind == "GRPO":
        options.update(num_generations=2, max_completion_length=4, beta=0.1)
        extra["reward_funcs"] = lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids]
    args = backends.training_arguments(backend, run, cls=config_class, **options)
    torch.manual_seed(seed)
    model = auto_for(kind)["auto"].from_pretrained(base, **auto_for(kind)["load"])
    # Not zero at the start, so that the reference adapter differs from no adapter and from the trained one.
    model = lora(model, init_lora_weights=False, task_type="SEQ_CLS" if kind == "Reward" else "CAUSAL_LM")
    begun = {}
    note = on(
        "on_train_begin", lambda args, state, control, model: begun.update(oracle.live_parameters(model))
    )
    seen = {}
    look = on(
        "on_save", lambda args, state, control, model: seen.update(oracle.live_parameters(model)), step=2
    )
    trainer = trainer_class(
        model=model,
        args=args,
        train_dataset=rows_for(kind),
        processing_class=transformers.AutoTokenizer.from_pretrained(base),
        callbacks=[SafeAdapterSave(), note, look],
        **extra,
    )
    trainer.train(resume_from_checkpoint=resume)
    backends.assert_really_running(trainer, backend)
    trainer.save_model()
    return {**oracle.observe(trainer), "begun": begun, "at_step_2": seen}


def cases(kinds, in_ci):
    every = [(kind, backend) for kind in kinds for backend in ("single", "ddp", "zero3")]
    return [pytest.param(*case, marks=[] if case in in_ci else [exhaustive]) for case in every]


def assert_good_run(kind, base, run, outcomes):
    for folder in (run, run / "checkpoint-3"):
        oracle.assert_holds(base, folder, outcomes[0].value, **auto_for(kind))
        assert (folder / "tokenizer_config.json").exists()
    report = verify(run)
    assert report.proven
    assert not [finding for finding in report.findings if finding.severity != "info"]
    assert outcomes[0].logged("hf_safe_save: Saved and verified")
    assert not any(rank.logged("hf_safe_save WARNING") for rank in outcomes)


@pytest.mark.parametrize(("kind", "backend"), cases(["SFT", "Reward"], [("SFT", "ddp"), ("Reward", "zero3")]))
def test_checkpoints_and_save_model_hold_the_live_adapter(base, tmp_path, kind, backend):
    outcomes = ranks.run(world_of(backend), lambda: train(kind, backend, base, tmp_path))
    assert_good_run(kind, base, tmp_path, outcomes)


@pytest.mark.parametrize(("kind", "backend"), cases(["DPO", "GRPO"], [("DPO", "zero3"), ("GRPO", "single")]))
def test_ref_holds_the_reference_adapter_and_resuming_restores_both(base, tmp_path, kind, backend):
    outcomes = ranks.run(world_of(backend), lambda: train(kind, backend, base, tmp_path))
    assert_good_run(kind, base, tmp_path, outcomes)
    first = outcomes[0].value
    for folder in (tmp_path, tmp_path / "checkpoint-2"):
        oracle.assert_same_lora(folder / "ref", first["begun"], "ref")
    assert oracle.distance(base, tmp_path / "ref", first["logits"]) > 1e-3

    # Under another seed, so that an adapter which is not restored is another one.
    checkpoint = str(tmp_path / "checkpoint-2")
    resumed = ranks.run(
        world_of(backend), lambda: train(kind, backend, base, tmp_path / "again", seed=1, resume=checkpoint)
    )
    for rank in resumed:
        assert rank.value["begun"].keys() == first["at_step_2"].keys()
        for name, value in first["at_step_2"].items():
            assert torch.equal(rank.value["begun"][name], value), name
    assert_good_run(kind, base, tmp_path / "again", resumed)


def test_a_reward_trainer_that_loads_a_causal_base_itself_keeps_its_random_head(base, tmp_path):
    """TRL lists the head among the tensors that a base need not have, and this config does not train it."""

    def body(folder, *callbacks):
        options = {**ARGUMENTS, "bf16": False, "gradient_checkpointing": False}
        args = backends.training_arguments("single", folder, cls=trl.RewardConfig, **options)
        trainer = trl.RewardTrainer(
            str(base),
            args,
            train_dataset=rows_for("Reward"),
            peft_config=peft.LoraConfig(),
            callbacks=list(callbacks),
        )
        trainer.train()
        return oracle.observe(trainer)

    (stock,) = ranks.run(1, lambda: body(tmp_path / "stock"))
    assert oracle.is_wrong(base, tmp_path / "stock/checkpoint-4", stock.value, **auto_for("Reward"))
    (ours,) = ranks.run(1, lambda: body(tmp_path, SafeAdapterSave()))
    oracle.assert_holds(base, tmp_path / "final_adapter", ours.value, **auto_for("Reward"))
    torch.testing.assert_close(load(tmp_path)(**oracle.PROBE).logits, ours.value["logits"])
    assert "This model is a fine-tuned version" in (tmp_path / "final_adapter/README.md").read_text()


@pytest.mark.parametrize(
    ("first", "precomputes"),
    [("adapter", True), ("config", False), pytest.param("config", True, marks=exhaustive)],
)
def test_dpo_keeps_its_reference_when_the_script_loads_the_checkpoints_adapter(
    base, tmp_path, first, precomputes
):
    def script(folder, resume=None):
        options = {
            **ARGUMENTS,
            "bf16": False,
            "gradient_checkpointing": False,
            "eval_strategy": "steps",
            "eval_steps": 2,
        }
        args = backends.training_arguments(
            "single", folder, cls=trl.DPOConfig, precompute_ref_log_probs=precomputes, **options
        )
        torch.manual_seed(0)
        model, extra = transformers.AutoModelForCausalLM.from_pretrained(base), {}
        if resume:
            model = peft.PeftModel.from_pretrained(model, resume, is_trainable=True)
        elif first == "adapter":
            model = lora(model, init_lora_weights=False)
        else:
            extra["peft_config"] = lora_config()
        trainer = trl.DPOTrainer(
            model,
            args=args,
            train_dataset=rows_for("DPO"),
            eval_dataset=rows_for("DPO").select(range(4)),
            processing_class=transformers.AutoTokenizer.from_pretrained(base),
            callbacks=[SafeAdapterSave()],
            **extra,
        )
        trainer.train(resume_from_checkpoint=resume)
        losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
        return oracle.live_parameters(trainer.model), losses

    (unbroken,) = ranks.run(1, lambda: script(tmp_path))
    (resumed,) = ranks.run(1, lambda: script(tmp_path / "again", str(tmp_path / "checkpoint-2")))
    oracle.assert_same_lora(tmp_path / "again/final_adapter", unbroken.value[0])
    assert resumed.value[1] == unbroken.value[1] and not resumed.logged("hf_safe_save WARNING")


def test_grpo_resumes_exactly_between_generations_and_warns_in_the_middle_of_one(base, tmp_path):
    def run(folder, step=None):
        resume = step and str(tmp_path / f"run/checkpoint-{step}")
        # The second pass begins after step 8, with the sampler's own generator.
        options = {
            "steps_per_generation": 2,
            "per_device_train_batch_size": 8,
            "save_steps": 1,
            "max_steps": 12,
        }
        return ranks.run(
            1, lambda: train("GRPO", "single", base, tmp_path / folder, resume=resume, **options)
        )[0]

    unbroken, between, amid = run("run"), run("between", 10), run("amid", 11)
    oracle.assert_same_lora(tmp_path / "between", unbroken.value["parameters"])
    assert (between.logged("resume-inexact"), amid.logged("resume-inexact"), amid.logged("rollouts")) == (
        0,
        1,
        1,
    )
