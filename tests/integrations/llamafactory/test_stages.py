"""What each stage leaves in its checkpoints and in output_dir."""

import os

import pytest
import torch
import transformers

from hf_safe_save import SafeAdapterSave, latest_checkpoint, verify
from support import factory, oracle, ranks
from support.factory import needs_ppo, settings, train

BACKENDS = ("single", "ddp", "zero3")


@pytest.fixture(scope="module")
def reward_model(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reward") / "rm"
    train(settings("rm", base, folder, save_strategy="no"))
    return str(folder)


def assert_good_run(base, run, outcomes, has_head):
    seen = outcomes[0].value
    for folder, moment, step in ((run / "checkpoint-2", 2, 2), (run / "checkpoint-4", 4, 4), (run, "end", 4)):
        oracle.assert_same_lora(folder, seen[moment]["parameters"])
        factory.assert_sealed(folder, step)
        assert (folder / "tokenizer_config.json").exists()
        if has_head:
            factory.assert_same_head(folder, seen[moment]["parameters"])
    if has_head:
        factory.assert_same_head(run / "final_adapter", seen["end"]["parameters"])
    oracle.assert_holds(base, run, seen["end"])
    assert oracle.distance(base, run / "checkpoint-2", seen["end"]["logits"]) > 1e-4
    assert outcomes[0].logged("hf_safe_save: Saved and verified") == 4
    assert not any(rank.logged("hf_safe_save WARNING") for rank in outcomes)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("stage", ["sft", "dpo", "rm"])
def test_a_stage_leaves_proven_and_sealed_files(base, tmp_path, stage, backend):
    outcomes = train(settings(stage, base, tmp_path / "run", backend))
    assert_good_run(base, tmp_path / "run", outcomes, has_head=stage == "rm")
    assert latest_checkpoint(tmp_path / "run") == str(tmp_path / "run/checkpoint-4")


@needs_ppo
@pytest.mark.parametrize("backend", [*BACKENDS, "zero2"])
def test_ppo_leaves_proven_and_sealed_files(base, tmp_path, reward_model, backend):
    run = tmp_path / "run"
    # LLaMA-Factory's PPO keeps every checkpoint, whatever the limit.
    outcomes = train(settings("ppo", base, run, backend, reward_model=reward_model, save_total_limit=1))
    assert_good_run(base, run, outcomes, has_head=True)
    oracle.assert_same_lora(run / "reward", outcomes[0].value["end"]["parameters"], "reward")
    assert (verify(run / "checkpoint-4").resumable, latest_checkpoint(run)) == (False, None)


@needs_ppo
def test_ppo_whose_policy_never_trains_is_noticed(base, tmp_path, reward_model):
    def start(config):
        from llamafactory.train.ppo import workflow

        create = workflow.create_reward_model

        def create_and_freeze(model, *args):
            """What loading the reward adapter does on PEFT 0.18."""
            create(model, *args)
            model.pretrained_model.requires_grad_(False)

        workflow.create_reward_model = create_and_freeze
        factory.tuner.run_exp(config, callbacks=[SafeAdapterSave()])

    (outcome,) = train(settings("ppo", base, tmp_path / "run", reward_model=reward_model), start=start)
    assert outcome.logged("[nothing-trainable]") == 1
    oracle.assert_same_lora(tmp_path / "run", outcome.value["begin"]["parameters"])


@needs_ppo
@pytest.mark.rlhf_core
def test_reward_model_then_ppo_on_two_ranks_then_export(base, tmp_path):
    reward = factory.config_file(settings("rm", base, tmp_path / "rm", "ddp"))
    assert factory.command("train", reward, FORCE_TORCHRUN="1", NPROC_PER_NODE="2").returncode == 0
    factory.assert_sealed(tmp_path / "rm", 4)

    run = tmp_path / "ppo"
    outcomes = train(settings("ppo", base, run, "zero3", reward_model=str(tmp_path / "rm")))
    assert_good_run(base, run, outcomes, has_head=True)

    merged = factory.export(base, run / "checkpoint-4", tmp_path / "merged")
    policy = outcomes[0].value["end"]["logits"]
    with torch.no_grad():
        exported, untrained = (
            transformers.AutoModelForCausalLM.from_pretrained(folder)(**oracle.PROBE).logits
            for folder in (merged, base)
        )
    assert (exported - policy).abs().max() < 1e-5
    assert (untrained - policy).abs().max() > 1e-3


@pytest.mark.parametrize("stage", ["sft", "rm", pytest.param("ppo", marks=needs_ppo)])
def test_the_callback_passed_to_run_exp_protects_and_trains_as_stock_does(base, tmp_path, stage, request):
    extra = {"reward_model": request.getfixturevalue("reward_model")} if stage == "ppo" else {}
    ours = train(
        settings(stage, base, tmp_path / "ours", "ddp", **extra),
        start=lambda config: factory.tuner.run_exp(config, callbacks=[SafeAdapterSave(subdir="copy")]),
    )
    stock = train(settings(stage, base, tmp_path / "stock", "ddp", **extra), start=factory.tuner.run_exp)

    live = ours[0].value["end"]["parameters"]
    for name, value in stock[0].value["end"]["parameters"].items():
        assert torch.equal(value, live[name]), name
    for folder in (".", "checkpoint-4", "checkpoint-4/copy", "copy"):
        oracle.assert_same_lora(tmp_path / "ours" / folder, live)
        if stage != "sft":
            factory.assert_same_head(tmp_path / "ours" / folder, live)
    factory.assert_sealed(tmp_path / "ours", 4)
    for file in (tmp_path / "stock").rglob("*"):
        assert (tmp_path / "ours" / file.relative_to(tmp_path / "stock")).exists()


@pytest.mark.parametrize("name", ["value_head.safetensors", "adapter_model.safetensors"])
def test_a_file_that_a_later_callback_damages_is_saved_again(base, tmp_path, name):
    def damage(args, state, model):
        if args.should_save and state.global_step == 2:
            (tmp_path / "run/checkpoint-2" / name).write_bytes(b"junk")

    outcomes = train(settings("rm", base, tmp_path / "run", "zero3"), on_save=damage)
    live = outcomes[0].value[2]["parameters"]
    oracle.assert_same_lora(tmp_path / "run/checkpoint-2", live)
    factory.assert_same_head(tmp_path / "run/checkpoint-2", live)
    factory.assert_sealed(tmp_path / "run/checkpoint-2", 2)
    assert outcomes[0].logged("adapter-resaved") == 1


@pytest.mark.parametrize(
    ("stage", "backend", "change", "code"),
    [
        ("rm", "zero3", float("nan"), "not-finite"),
        ("rm", "ddp", 1.0, "replicas-differ"),
        pytest.param("ppo", "ddp", float("nan"), "not-finite", marks=needs_ppo),
    ],
)
def test_a_bad_value_head_stops_every_rank_and_the_last_checkpoint_stays(
    base, tmp_path, stage, backend, change, code, request
):
    def spoil(args, state, model):
        if state.global_step == 4 and ranks.rank() == 1:
            weight = model.v_head.summary.weight
            getattr(weight, "ds_tensor", weight).data.add_(change)

    extra = {"reward_model": request.getfixturevalue("reward_model")} if stage == "ppo" else {}
    config = settings(stage, base, tmp_path / "run", backend, save_total_limit=1, **extra)
    for outcome in ranks.run(2, factory.job(config, on_step_end=spoil)):
        assert outcome.value["status"] == 1
        assert outcome.logged(f"[{code} on rank 1]")
        assert outcome.logged("v_head.summary.weight")
    assert [path.name for path in (tmp_path / "run").glob("checkpoint-*")] == ["checkpoint-2"]
    factory.assert_sealed(tmp_path / "run/checkpoint-2", 2)


@pytest.mark.skipif(factory.backends.TRANSFORMERS.major > 4, reason="transformers 5 always saves safetensors")
def test_without_safetensors_the_head_is_where_llamafactory_looks(base, tmp_path):
    (outcome,) = train(settings("rm", base, tmp_path / "run", save_safetensors=False))
    for folder in (tmp_path / "run", tmp_path / "run/checkpoint-4"):
        head = torch.load(folder / "value_head.bin", weights_only=True)
        name = "v_head.summary.weight"
        assert torch.equal(head[name], outcome.value["end"]["parameters"][name])
        assert oracle.distance(base, folder, outcome.value["end"]["logits"]) < 1e-5
        assert not (folder / "pytorch_model.bin").exists()


@pytest.mark.parametrize(("stage", "kind"), [("sft", "full"), ("sft", "freeze"), ("rm", "full")])
def test_full_fine_tuning_is_sealed_and_resumes_past_a_damaged_checkpoint(base, tmp_path, stage, kind):
    options = settings(stage, base, tmp_path / "run", finetuning_type=kind, freeze_trainable_layers=1)
    (outcome,) = train(options)
    assert not outcome.logged("hf_safe_save WARNING") and verify(tmp_path / "run").proven
    os.truncate(tmp_path / "run/checkpoint-4/model.safetensors", 100)
    # By itself, LLaMA-Factory does not resume a full reward model.
    (again,) = train({**options, "safe_adapter_save": {"auto_resume": stage == "rm"}})
    assert again.logged("Resuming from") == again.logged("Skipped") == 1
    for name, value in outcome.value["end"]["parameters"].items():
        assert torch.equal(again.value["end"]["parameters"][name], value), name
    assert (tmp_path / "run/model.safetensors").exists()
    assert (tmp_path / "run/checkpoint-2/value_head.safetensors").exists() == (stage == "rm")


@pytest.mark.parametrize("backend", ["single", "ddp"])
def test_pissa_is_converted_to_a_lora_on_the_original_base(base, tmp_path, backend):
    run = tmp_path / "run"
    config = settings("sft", base, run, backend, pissa_init=True, pissa_iter=-1, pissa_convert=True)
    train({**config, "max_steps": 2})
    # Resumed, so the live adapter is no longer the initial one when training begins.
    outcomes = train(config)
    live = outcomes[0].value["end"]
    assert outcomes[0].value["begin"]["step"] == 2
    assert oracle.distance(base, run / "pissa_converted", live["logits"]) < 1e-4
    oracle.assert_same_lora(run / "pissa_backup", live["parameters"])
    oracle.assert_holds(base, run, live, tolerance=1e-4)
    factory.assert_sealed(run, 4)
    assert not any(rank.logged("hf_safe_save WARNING") for rank in outcomes)


def test_pissa_is_converted_under_zero3(base, tmp_path):
    def split_the_base():
        """LLaMA-Factory wants this done beforehand for ZeRO-3."""
        from support.training import lora

        model = lora(transformers.AutoModelForCausalLM.from_pretrained(base), init_lora_weights="pissa")
        model.peft_config["default"].init_lora_weights = True
        model.save_pretrained(tmp_path / "initial")
        model.unload().save_pretrained(tmp_path / "residual")
        transformers.AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path / "residual")

    ranks.run(1, split_the_base)
    changes = {"adapter_name_or_path": str(tmp_path / "initial"), "pissa_convert": True}
    outcomes = train(settings("sft", tmp_path / "residual", tmp_path / "run", "zero3", **changes))
    assert oracle.distance(base, tmp_path / "run/pissa_converted", outcomes[0].value["end"]["logits"]) < 1e-4
