"""`hf-safe-save llamafactory train`: options, overrides, launchers and exit status."""

import base64
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from hf_safe_save import cli
from support import factory, ranks
from support.factory import command, config_file, settings, train


def seal_of(folder):
    return json.loads((folder / "safe_save.json").read_text())


def test_options_come_from_the_config_and_overrides_win(base, tmp_path):
    options = {"subdir": "from_file", "timeout": 60}
    config = settings("sft", base, tmp_path / "run", safe_adapter_save=options)
    train(config, "max_steps=2", "safe_adapter_save.subdir=from_override")
    assert seal_of(tmp_path / "run")["step"] == 2
    assert (tmp_path / "run/checkpoint-2/from_override/adapter_model.safetensors").exists()


def test_false_runs_llamafactory_as_it_is_and_says_so(base, tmp_path):
    config = settings("sft", base, tmp_path / "run", safe_adapter_save={"subdir": "copy"})
    (outcome,) = train(config, "safe_adapter_save=false")
    assert outcome.logged("not protected")
    assert (tmp_path / "run/adapter_model.safetensors").exists()
    assert not list((tmp_path / "run").rglob("safe_save.json"))


def test_arguments_without_a_config_file(base, tmp_path):
    config = settings("sft", base, tmp_path / "run", max_steps=2)
    words = [word for key, value in config.items() for word in (f"--{key}", str(value))]
    for steps in ("2", "4"):
        line = ["llamafactory", "train", *words, "--max_steps", steps, "--use_kt", "False"]
        (outcome,) = ranks.run(1, lambda: cli.main(line))  # noqa: B023
        assert outcome.value == 0
    assert outcome.logged("hf_safe_save: Resuming from")
    factory.assert_sealed(tmp_path / "run", 4)


@pytest.mark.parametrize(
    ("changes", "environment", "words"),
    [
        ({"safe_adapter_save": {"subdri": "x"}}, {}, "'subdri'. Did you mean 'subdir'"),
        ({"safe_adapter_save": {"timeout": "soon"}}, {}, "timeout must be"),
        ({"safe_adapter_save": "sure"}, {}, "mapping of options, true or false"),
        ({"safe_adapter_safe": True}, {"ALLOW_EXTRA_ARGS": "1"}, "'safe_adapter_safe' is not a key"),
        ({}, {"USE_RAY": "1"}, "under Ray"),
        ({}, {"USE_V1": "true"}, "v1 trainer"),
        ({}, {"USE_MCA": "1"}, "Megatron"),
        ({"use_kt": True}, {}, "KTransformers"),
        ({"use_hyper_parallel": True}, {}, "HyperParallel"),
    ],
)
def test_refused_by_name_before_anything_runs(base, tmp_path, monkeypatch, changes, environment, words):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    (outcome,) = ranks.run(1, factory.job(settings("sft", base, tmp_path / "run", **changes)))
    assert outcome.value == {"status": 1}
    assert outcome.logged(words)
    assert not (tmp_path / "run").exists()


def test_a_config_that_cannot_be_read_and_other_subcommands(tmp_path, capsys):
    (tmp_path / "broken.yaml").write_text("stage: [sft")
    for name in ("broken.yaml", "absent.yaml"):
        assert cli.main(["llamafactory", "train", str(tmp_path / name)]) == 1
        assert name in capsys.readouterr().err
    assert cli.main(["llamafactory", "export", "config.yaml"]) == 2
    assert "llamafactory-cli" in capsys.readouterr().err


def test_it_starts_itself_again_under_torchrun(base, tmp_path):
    run = tmp_path / "with space/run"
    run.parent.mkdir()
    path = config_file(settings("dpo", base, run, "ddp", safe_adapter_save={"subdir": "copy"}))
    launch = {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "2", "MASTER_PORT": str(ranks.free_port())}
    assert command("train", path, "max_steps=2", cwd=tmp_path, **launch).returncode == 0
    assert seal_of(run)["world_size"] == 2
    factory.assert_sealed(run, 2)
    assert (run / "copy/adapter_model.safetensors").exists()


def test_a_module_in_the_working_folder_hides_no_package_from_the_ranks(base, tmp_path):
    (tmp_path / "datasets.py").write_text("raise SystemExit(3)")
    path = config_file(settings("sft", base, tmp_path / "run", max_steps=2))
    launch = {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "1", "MASTER_PORT": str(ranks.free_port())}
    program = [Path(sys.executable).with_name("hf-safe-save")]
    assert command("train", path, program=program, cwd=tmp_path, **launch).returncode == 0
    factory.assert_sealed(tmp_path / "run", 2)


def test_a_failing_rank_gives_status_one(base, tmp_path):
    path = config_file(settings("sft", base, tmp_path / "run", no_such_key=1))
    done = command("train", path, FORCE_TORCHRUN="1", NPROC_PER_NODE="1")
    assert done.returncode == 1
    assert "no_such_key" in done.stderr


@pytest.mark.parametrize(
    "environment",
    [
        {"NNODES": "2", "NODE_RANK": "1", "MASTER_ADDR": "localhost"},
        {"RDZV_ID": "job", "MIN_NNODES": "1", "MAX_NNODES": "3", "MAX_RESTARTS": "2", "OPTIM_TORCH": "0"},
    ],
)
def test_torchrun_gets_what_llamafactorys_launcher_would_give_it(base, tmp_path, monkeypatch, environment):
    from llamafactory import launcher
    from torch.distributed.run import parse_args

    launches = []

    class Started(Exception):
        pass

    def record(line, env, **_):
        launches.append((line, dict(env)))
        raise Started

    path = str(config_file(settings("sft", base, tmp_path / "run")))
    common = {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "4", "MASTER_PORT": "29555"}
    monkeypatch.setattr(os, "environ", {**os.environ, **common, **environment})
    monkeypatch.setattr(subprocess, "Popen", record)
    monkeypatch.setattr("hf_safe_save.cli.llamafactory.supervise", record)
    monkeypatch.setattr(sys, "argv", ["llamafactory-cli", "train", path])
    for start in (launcher.launch, lambda: cli.main(["llamafactory", "train", path])):
        with pytest.raises(Started):
            start()

    (theirs, their_environment), (ours, our_environment) = launches
    program = dict.fromkeys(["module", "no_python", "training_script", "training_script_args"])
    assert {**vars(parse_args(ours[4:])), **program} == {**vars(parse_args(theirs[1:])), **program}
    assert our_environment == their_environment


def test_sigterm_reaches_torchrun(base, tmp_path, monkeypatch):
    signalling = "import os, time; time.sleep(1); os.kill(os.getppid(), 15); time.sleep(60)"
    line = ["llamafactory", "train", str(config_file(settings("sft", base, tmp_path / "run")))]
    monkeypatch.setenv("FORCE_TORCHRUN", "1")
    monkeypatch.setattr("hf_safe_save.cli.llamafactory._torchrun", lambda: [sys.executable, "-c", signalling])
    assert ranks.run(1, lambda: cli.main(line))[0].value == 128 + 15


def test_under_the_users_own_torchrun(base, tmp_path):
    path = config_file(settings("sft", base, tmp_path / "run", "ddp", max_steps=2))
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node=2", f"--master_port={ranks.free_port()}"]
    assert command("train", path, launcher=torchrun, FORCE_TORCHRUN="1").returncode == 0
    assert seal_of(tmp_path / "run")["world_size"] == 2


def test_under_deepspeeds_launcher(base, tmp_path):

    path = config_file(settings("sft", base, tmp_path / "run", "ddp", max_steps=2))
    script = tmp_path / "hf-safe-save"
    script.write_text("import sys\nfrom hf_safe_save.cli import main\nsys.exit(main())\n")
    # What the `deepspeed` command runs on each node. It gives every rank a --local_rank argument.
    world = base64.urlsafe_b64encode(json.dumps({"localhost": [0, 1]}).encode()).decode()
    launcher = [
        "-m",
        "deepspeed.launcher.launch",
        f"--world_info={world}",
        f"--master_port={ranks.free_port()}",
    ]
    assert command("train", path, launcher=launcher, program=[script]).returncode == 0
    assert seal_of(tmp_path / "run")["world_size"] == 2
