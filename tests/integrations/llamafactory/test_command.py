"""`hf-safe-save llamafactory train`: options, overrides, launchers and exit status."""

import base64
import json
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from hf_safe_save import cli
from hf_safe_save.integrations.request import VARIABLE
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


def test_llamafactorys_launcher_starts_the_ranks(base, tmp_path):
    run = tmp_path / "with space/run"
    run.parent.mkdir()
    path = config_file(settings("dpo", base, run, "ddp", safe_adapter_save={"subdir": "copy"}))
    launch = {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "2", "MASTER_PORT": str(ranks.free_port())}
    launch["TMPDIR"] = str(run.parent)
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


@pytest.fixture
def launcher_is(tmp_path, monkeypatch):
    """Puts a script in place of LLaMA-Factory's command, where it would start ranks."""

    def install(code):
        script = tmp_path / "llamafactory-cli"
        script.write_text(f"#!{sys.executable}\n{code}")
        script.chmod(0o755)

    monkeypatch.setenv("FORCE_TORCHRUN", "1")
    monkeypatch.setattr("hf_safe_save.cli.llamafactory.sysconfig", Mock(get_path=lambda _: str(tmp_path)))
    return install


@pytest.mark.parametrize("setting", [{"timeout": 60}, False])
def test_its_launcher_gets_a_private_config_without_our_key(base, tmp_path, launcher_is, setting):
    from omegaconf import OmegaConf

    launcher_is(
        "import json, os, sys\n"
        "seen = [sys.argv[1:], os.stat(sys.argv[2]).st_mode & 0o777, open(sys.argv[2]).read()]\n"
        f"print(json.dumps([*seen, {VARIABLE!r} in os.environ]), file=open({str(tmp_path / 'seen')!r}, 'w'))"
    )
    config = settings("sft", base, tmp_path / "run", hf_hub_token="1e5", run_name="no", warmup_ratio=1e-5)
    line = ["llamafactory", "train", str(config_file({**config, "safe_adapter_save": setting}))]
    assert ranks.run(1, lambda: cli.main([*line, "hf_hub_token='1e5'", "project=a b"]))[0].value == 0
    (verb, file), mode, text, is_protected = json.loads((tmp_path / "seen").read_text())
    assert (verb, mode, is_protected) == ("train", 0o600, bool(setting))
    assert OmegaConf.create(text) == {**config, "project": "a b"}
    assert not Path(file).parent.exists()


def test_an_argument_that_its_launcher_would_split_is_refused(launcher_is, capsys):
    launcher_is("")
    assert cli.main(["llamafactory", "train", "--output_dir", "a b"]) == 1
    assert "'a b'. Put it in a config file" in capsys.readouterr().err


def test_sigterm_reaches_its_launcher(base, tmp_path, launcher_is):
    launcher_is("import os, time; time.sleep(1); os.kill(os.getppid(), 15); time.sleep(60)")
    line = ["llamafactory", "train", str(config_file(settings("sft", base, tmp_path / "run")))]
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
