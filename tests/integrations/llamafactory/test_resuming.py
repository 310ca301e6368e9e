"""LLaMA-Factory resumes by itself when output_dir has checkpoints."""

import shutil

import pytest
import torch

from hf_safe_save import SafeAdapterSave, latest_checkpoint, verify
from support import factory, oracle, ranks
from support.factory import settings, train


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-20])


def assert_same_weights(first, second):
    for name, value in first["parameters"].items():
        assert torch.equal(value, second["parameters"][name]), name


@pytest.mark.parametrize(
    ("stage", "backend", "victim"),
    [
        ("sft", "single", "adapter_model.safetensors"),
        ("dpo", "zero3", "adapter_model.safetensors"),
        ("rm", "single", "value_head.safetensors"),
        ("rm", "ddp", "optimizer.pt"),
        ("rm", "zero0", "adapter_config.json"),
        ("rm", "zero2", "value_head.safetensors"),
        ("rm", "zero3", "value_head.safetensors"),
    ],
)
def test_a_broken_checkpoint_is_skipped_and_the_run_ends_as_it_would_have(
    base, tmp_path, stage, backend, victim
):
    run = tmp_path / "run"
    config = settings(stage, base, run, backend)
    whole = train(config)[0].value
    cut_short(run / "checkpoint-4" / victim)

    resumed = train(config)[0]
    assert resumed.logged(f"Skipped {run / 'checkpoint-4'}") == resumed.logged("hf_safe_save WARNING") == 1
    assert resumed.value["begin"]["step"] == 2
    assert_same_weights(whole[2], resumed.value["begin"])
    assert_same_weights(whole["end"], resumed.value["end"])
    factory.assert_sealed(run / "checkpoint-4", 4)


def test_stock_reward_checkpoints_resume_but_not_one_that_was_never_split(base, tmp_path):
    run = tmp_path / "run"
    config = settings("rm", base, run)
    stock = train(config, start=factory.tuner.run_exp)[0].value
    # As a kill before LLaMA-Factory's on_save leaves it.
    (run / "checkpoint-4/value_head.safetensors").rename(run / "checkpoint-4/model.safetensors")
    for file in (run / "checkpoint-4").glob("adapter_*"):
        file.unlink()

    resumed = train(config, start=lambda config: factory.tuner.run_exp(config, [SafeAdapterSave()]))[0].value
    assert resumed["begin"]["step"] == 2
    assert_same_weights(stock["end"], resumed["end"])


def test_a_broken_checkpoint_is_refused_when_it_is_named_or_the_only_one(base, tmp_path):
    run = tmp_path / "run"
    config = settings("sft", base, run)
    train(config)
    cut_short(run / "checkpoint-4/adapter_model.safetensors")

    (named,) = ranks.run(1, factory.job(config, f"resume_from_checkpoint={run / 'checkpoint-4'}"))
    shutil.rmtree(run / "checkpoint-2")
    (only,) = ranks.run(1, factory.job(config))
    for outcome in (named, only):
        assert outcome.value == {"status": 1}
        assert outcome.logged("[not-resumable")
    assert only.logged("overwrite_output_dir: true")
    assert train(config, "overwrite_output_dir=true")[0].value["begin"]["step"] == 0


def test_the_value_head_of_another_step_is_damage(base, tmp_path):
    run = tmp_path / "run"
    train(settings("rm", base, run))
    for folder in (run, run / "checkpoint-4"):
        assert verify(folder).ok
        shutil.copy(run / "checkpoint-2/value_head.safetensors", folder)
        assert "digest-mismatch" in {finding.code for finding in verify(folder).findings}
    assert latest_checkpoint(run) == str(run / "checkpoint-2")


@pytest.mark.parametrize("how", ["goes on by llamafactory-cli", "starts again with false"])
def test_a_later_run_without_protection_is_not_held_to_the_seal(base, tmp_path, how):
    run = tmp_path / "run"
    train(settings("sft", base, run))
    if how.endswith("false"):
        changes = {"overwrite_output_dir": True, "learning_rate": 0.02, "save_strategy": "no"}
        train(settings("sft", base, run, safe_adapter_save=False, **changes))
    else:
        train(settings("sft", base, run, max_steps=6), start=factory.tuner.run_exp)
    assert verify(run).ok


def test_pissa_resumed_in_another_folder_is_converted_against_the_first_runs_start(base, tmp_path):
    pissa = {"pissa_init": True, "pissa_iter": -1, "pissa_convert": True}
    train(settings("sft", base, tmp_path / "first", max_steps=2, **pissa))
    pissa["resume_from_checkpoint"] = str(tmp_path / "first/checkpoint-2")
    live = train(settings("sft", base, tmp_path / "second", **pissa))[0].value["end"]
    assert oracle.distance(base, tmp_path / "second/pissa_converted", live["logits"]) < 1e-4

    shutil.rmtree(tmp_path / "first/pissa_init")
    (refused,) = ranks.run(1, factory.job(settings("sft", base, tmp_path / "third", **pissa)))
    assert refused.value == {"status": 1}
    assert refused.logged("Copy the first run's pissa_init")
