"""axolotl with the plugin. Skipped without that package."""

import importlib

import pytest
import transformers
from accelerate.state import AcceleratorState

from hf_safe_save import verify
from support import launchers, ranks

pytest.importorskip("axolotl")
yaml = pytest.importorskip("yaml")
# Loaded here, once, and not again in every forked rank.
for name in ("cli.train", "cli.merge_lora", "train", "common.datasets", "core.builders"):
    importlib.import_module(f"axolotl.{name}")

EXAMPLE = yaml.safe_load((launchers.ROOT / "examples/axolotl.yaml").read_text())


def config_file(base, folder, **changes):
    data = {
        "path": str(launchers.write_chats(folder.parent / f"data{ranks.rank()}")),
        "type": "chat_template",
    }
    config = {
        **EXAMPLE,
        "base_model": str(base),
        "datasets": [data],
        "dataset_prepared_path": str(folder.parent / f"prepared{ranks.rank()}"),
        "output_dir": str(folder),
        "learning_rate": 1e-2,
        "dataloader_num_workers": 0,
        "dataloader_pin_memory": False,
        **changes,
    }
    path = folder.with_suffix(f".{ranks.rank()}.yaml")
    path.write_text(yaml.safe_dump({key: value for key, value in config.items() if value is not None}))
    return str(path)


def train(base, folder, backend="single", **changes):
    from axolotl.cli.train import do_cli
    from axolotl.logging_config import configure_logging

    # As when its command starts.
    configure_logging()
    if backend == "zero3":
        changes["deepspeed"] = launchers.zero3_file(folder.parent)
        stay_on_cpu_ranks()
    do_cli(config_file(base, folder, **changes))


def stay_on_cpu_ranks():
    """axolotl has no key for use_cpu, and resets the state by which accelerate knows of CPU ranks."""
    finish = transformers.TrainingArguments.__post_init__

    def finish_on_cpu(args):
        args.use_cpu = True
        finish(args)
        AcceleratorState._reset_state = lambda **_: None

    transformers.TrainingArguments.__post_init__ = finish_on_cpu


@pytest.mark.parametrize("backend", ["single", "zero3"])
def test_its_own_resuming_survives_a_kill_and_its_merge_gives_the_live_model(base, tmp_path, backend):
    def start(folder, protected):
        train(base, folder, backend, **({} if protected else {"plugins": None, "safe_save": None}))

    folder, logits = launchers.train_kill_and_resume(backend, tmp_path, start)
    log = (folder / "debug.log").read_text()
    assert log.count(launchers.STARTED) == 2
    assert "on_checkpoint_failure='continue', auto_resume=True" in log

    def merge():
        from axolotl.cli.merge_lora import do_cli

        do_cli(config_file(base, tmp_path / "export", lora_model_dir=str(folder / "final_adapter")))

    ranks.run(1, merge)
    launchers.assert_gives(base, folder, tmp_path / "export/merged", logits)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"safe_save": {"portabel": True}}, "Did you mean 'portable'"),
        ({"safe_save": {"timeout": "soon"}}, "timeout must be"),
        ({"safe_save": None, "safe_saves": {"portable": True}}, "Did you mean 'safe_save'"),
    ],
)
def test_wrong_options_are_refused_before_anything_runs(base, tmp_path, changes, words):
    (outcome,) = ranks.refused(1, lambda: train(base, tmp_path / "run", **changes), "bad-argument")
    assert words in outcome.error
    assert not (tmp_path / "run").exists()


def test_false_turns_it_off_and_says_so(base, tmp_path):
    (outcome,) = ranks.run(1, lambda: train(base, tmp_path / "run", safe_save=False, max_steps=2))
    assert outcome.logged("does not protect this run")
    assert not list(tmp_path.rglob("safe_save*"))


def test_a_full_model_is_protected_too(base, tmp_path):
    (outcome,) = ranks.run(1, lambda: train(base, tmp_path / "run", adapter=None, max_steps=2))
    assert (outcome.logged("[no-adapter]"), outcome.logged(launchers.STARTED)) == (0, 1)
    assert verify(tmp_path / "run/checkpoint-2").proven
    assert (tmp_path / "run/model.safetensors").exists()


def test_the_example_under_our_command_has_one_callback_with_both_options(base, tmp_path):
    (tmp_path / "examples").symlink_to(launchers.ROOT / "examples")
    line = ["axolotl", "train", "examples/axolotl.yaml", "--base-model", base]
    log = launchers.run("--subdir", "copy", "--", *line, cwd=tmp_path)
    assert log.count(launchers.STARTED) == 1
    assert "subdir='copy', on_checkpoint_failure='continue'" in log
    assert (tmp_path / "outputs/axolotl/checkpoint-6/copy/adapter_model.safetensors").exists()


def test_the_plugin_alone_speaks_through_axolotls_logger_class(base, tmp_path):
    log = launchers.command(
        "python", "-m", "axolotl.cli.train", config_file(base, tmp_path / "run"), cwd=tmp_path
    )
    for text in (log, (tmp_path / "run/debug.log").read_text()):
        assert (text.count(launchers.STARTED), text.count("Saved and verified")) == (1, 5)
