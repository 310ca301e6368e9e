"""`trl sft`, which takes no callback, under `hf-safe-save run`."""

import sys

import pytest

from hf_safe_save import verify
from support import backends, launchers, oracle, ranks
from support.reinforcement import HAS_TRAINER_PPO

if not backends.NEWEST or HAS_TRAINER_PPO:
    pytest.skip("needs the newest stack", allow_module_level=True)

from trl.scripts import sft

EXAMPLE = ["--config", launchers.ROOT / "examples/trl_sft.yaml", "--use_cpu"]


@pytest.mark.parametrize("backend", backends.cases("single", core=(), exhaustive=["zero3"]))
def test_its_script_survives_a_kill(base, tmp_path, backend):
    def train(folder, protected):
        data = launchers.write_chats(tmp_path / f"data{ranks.rank()}").parent
        words = [*EXAMPLE, "--model_name_or_path", base, "--dataset_name", data, "--output_dir", folder]
        words += ["--learning_rate", 1e-2, "--gradient_checkpointing", False]
        if backend == "zero3":
            words += ["--deepspeed", launchers.zero3_file(tmp_path)]
        if protected:
            launchers.as_under_run(auto_resume=True)
        sys.argv = ["sft.py", *map(str, words)]
        sft.main(*sft.make_parser().parse_args_and_config())

    folder, logits = launchers.train_kill_and_resume(backend, tmp_path, train)
    for adapter in (folder, folder / "final_adapter"):
        launchers.assert_gives(base, adapter, None, logits)


def test_the_example_through_its_own_command(base, tmp_path):
    (tmp_path / "examples").symlink_to(launchers.ROOT / "examples")
    log = launchers.run(
        "--auto-resume", "--", "trl", "sft", *EXAMPLE, "--model_name_or_path", base, cwd=tmp_path
    )
    assert f"{launchers.STARTED} one process, auto_resume=True." in log
    folder = tmp_path / "outputs/trl"
    assert verify(folder / "checkpoint-6").proven
    oracle.assert_same_files(folder, folder / "final_adapter")
