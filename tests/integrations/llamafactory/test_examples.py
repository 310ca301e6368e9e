"""The configs in examples/llamafactory/, with a tiny model in place of the one that they name."""

import sys

import pytest

from hf_safe_save import cli
from support import factory, ranks


@pytest.fixture
def run_example(base, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(factory.ROOT / "examples")
    monkeypatch.chdir(tmp_path)

    def run(name):
        words = [f"examples/llamafactory/{name}.yaml", f"model_name_or_path={base}", "template=default"]
        if name == "export":
            from llamafactory.cli import main

            monkeypatch.setattr(sys, "argv", ["llamafactory-cli", "export", *words])
            ranks.run(1, main)
        else:
            words += ["use_cpu=true", "cache_dir=cache"]
            assert ranks.run(1, lambda: cli.main(["llamafactory", "train", *words]))[0].value == 0
            factory.assert_sealed(tmp_path / "outputs/llamafactory" / name, 4)

    return run


@pytest.mark.parametrize("stage", ["sft", "dpo", "rm"])
def test_a_stage_on_its_own(run_example, stage):
    run_example(stage)


@factory.needs_ppo
def test_reward_model_ppo_and_export(run_example, tmp_path):
    for name in ("rm", "ppo", "export"):
        run_example(name)
    assert (tmp_path / "outputs/llamafactory/merged/model.safetensors").exists()
