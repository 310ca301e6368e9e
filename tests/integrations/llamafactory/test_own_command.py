"""`llamafactory-cli train` under `hf-safe-save run`."""

import pytest

from support import factory, launchers, ranks
from support.factory import config_file, needs_ppo, settings


def start(config, **options):
    """What its command calls, in a forked rank. Without `options` it is not protected."""
    if options:
        launchers.as_under_run(**options)
    factory.tuner.run_exp(config)


def test_it_survives_a_kill_and_its_export_gives_the_live_model(base, tmp_path):
    def train(folder, protected):
        start(settings("sft", base, folder, max_steps=6), **({"timeout": 60} if protected else {}))

    folder, logits = launchers.train_kill_and_resume("single", tmp_path, train)
    merged = factory.export(base, folder / "final_adapter", tmp_path / "merged")
    launchers.assert_gives(base, folder, merged, logits)


def test_a_mode_that_cannot_be_guarded_is_refused(base, tmp_path):
    def job():
        build = factory.tuner.run_sft

        def build_as_if_in_that_mode(*args):
            pytest.MonkeyPatch().setenv("USE_KT", "1")
            build(*args)

        factory.tuner.run_sft = build_as_if_in_that_mode
        start(settings("sft", base, tmp_path / "run"), timeout=60)

    assert "KTransformers" in ranks.refused(1, job, "unsupported-setup")[0].error


@pytest.mark.parametrize("stage", ["sft", pytest.param("ppo", marks=needs_ppo)])
def test_the_ranks_that_its_launcher_starts_are_protected(base, tmp_path, stage):
    changes = {"max_steps": 2}
    if stage == "ppo":
        factory.train(settings("rm", base, tmp_path / "rm", save_strategy="no"))
        changes["reward_model"] = str(tmp_path / "rm")
    path = config_file(settings(stage, base, tmp_path / "run", "ddp", **changes))
    launch = {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "2", "MASTER_PORT": str(ranks.free_port())}
    log = launchers.run("--", "llamafactory-cli", "train", path, cwd=tmp_path, path=factory.PATHS, **launch)
    assert f"{launchers.STARTED} backend ddp, 2 ranks" in log
    for folder in ("run/checkpoint-2", "run"):
        factory.assert_sealed(tmp_path / folder, 2)
        assert (tmp_path / folder / "value_head.safetensors").exists() == (stage == "ppo")
