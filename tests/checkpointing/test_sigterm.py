"""With auto_resume, SIGTERM costs no finished step, and the process still ends by it."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers

from hf_safe_save import SafeAdapterSave, latest_checkpoint
from support import backends, launchers, oracle, ranks
from support.backends import world_of
from support.models import token_rows
from support.stores import whole_in
from support.training import checkpoints, lora, on, train

exhaustive = pytest.mark.exhaustive
needs_jit = pytest.mark.skipif(
    not hasattr(transformers.TrainingArguments, "enable_jit_checkpoint"), reason="too old"
)
EVALUATED = {"eval_strategy": "steps", "eval_steps": 3, "metric_for_best_model": "loss"}


def terminate(*_):
    os.kill(os.getpid(), signal.SIGTERM)


def in_step(step, action=terminate, rank=0):
    return on("on_step_begin", lambda *_: ranks.rank() == rank and action(), step - 1)


def job(base, folder, *callbacks, backend="single", ours=None, **options):
    options = {"max_steps": 6, "save_strategy": "no", "adapt": lambda m: lora(m, lora_dropout=0.2), **options}
    everyone = [SafeAdapterSave(**{"auto_resume": True, "timeout": 30, **(ours or {})}), *callbacks]
    trainer = train(backend, base, folder, everyone, tokenizer=False, **options)
    return oracle.live_parameters(trainer.model), trainer.state.log_history, trainer.state.best_metric


def ended(world, body):
    outcomes = ranks.launch(world, body, limit=60)
    assert [outcome.status for outcome in outcomes] == [-signal.SIGTERM] * world
    return outcomes[0]


def evaluations(log):
    return [(entry["step"], entry["eval_loss"]) for entry in log if "eval_loss" in entry]


@pytest.mark.parametrize(
    "backend",
    backends.cases("single", "ddp", core=["ddp"], exhaustive=["zero2", "zero3", "fsdp1", "fsdp2"]),
)
def test_all_ranks_finish_the_step_and_its_evaluation_and_the_run_goes_on_as_unbroken(
    base, tmp_path, backend
):
    world, options = world_of(backend), {"backend": backend, **EVALUATED}
    mirrored = {**options, "ours": {"mirror": tmp_path / "mirror"}}
    first = ended(world, lambda: job(base, tmp_path / "old", in_step(3, rank=world - 1), **mirrored))
    assert first.logged("SIGTERM ends the run at step 3, which is saved") == 1
    assert (os.listdir(tmp_path / "old"), whole_in(tmp_path / "mirror")) == (["checkpoint-3"], [3])
    resumed = ranks.run(world, lambda: job(base, tmp_path / "new", **mirrored))[0].value
    unbroken = ranks.run(world, lambda: job(base, tmp_path / "unbroken", **options))[0].value
    oracle.assert_same_lora(tmp_path / "new/final_adapter", unbroken[0])
    assert evaluations(resumed[1]) == evaluations(unbroken[1]) != []


@pytest.mark.parametrize(
    ("options", "event"),
    [
        (
            {**EVALUATED, "save_strategy": "steps", "save_steps": 3, "ours": {"background": True}},
            "on_prediction_step",
        ),
        (
            {"eval_strategy": "epoch", "rows": token_rows(6), "save_strategy": "steps", "save_steps": 3},
            "on_step_end",
        ),
        pytest.param(
            {**EVALUATED, "save_strategy": "best", "greater_is_better": True}, "on_evaluate", marks=needs_jit
        ),
        pytest.param({**EVALUATED, "enable_jit_checkpoint": True}, "on_step_end", marks=needs_jit),
    ],
)
def test_a_signal_around_an_evaluation_loses_neither_it_nor_takes_another_step(
    base, tmp_path, options, event
):
    ended(1, lambda: job(base, tmp_path, on(event, terminate, 3), **options))
    assert checkpoints(tmp_path) == ["checkpoint-3"]
    state = json.loads((tmp_path / "checkpoint-3/trainer_state.json").read_text())
    assert [step for step, _ in evaluations(state["log_history"])] == [3]


@needs_jit
def test_the_trainers_own_option_keeps_the_evaluation_and_so_the_best(base, tmp_path):
    options = {**EVALUATED, "save_strategy": "steps", "save_steps": 3, "greater_is_better": True}
    options.update(load_best_model_at_end=True, enable_jit_checkpoint=True, ours={"auto_resume": False})
    unbroken = ranks.run(1, lambda: job(base, tmp_path / "unbroken", **options))[0].value
    ranks.run(1, lambda: job(base, tmp_path / "run", in_step(3), **options))
    resumed = ranks.run(1, lambda: job(base, tmp_path / "run", resume=True, **options))[0].value
    assert resumed[2] == unbroken[2] == evaluations(unbroken[1])[0][1]
    oracle.assert_same_lora(tmp_path / "run/final_adapter", unbroken[0])


@pytest.mark.parametrize("backend", ["single", "ddp"])
def test_in_the_last_step_it_waits_for_the_final_adapter(base, tmp_path, backend):
    world = world_of(backend)
    ended(world, lambda: job(base, tmp_path, in_step(6, rank=world - 1), backend=backend))
    assert json.loads((tmp_path / "final_adapter/safe_save_final.json").read_text())["ended"] == "last_step"


def test_a_second_signal_ends_it_at_once_and_an_echo_does_not(base, tmp_path):
    def twice(pause):
        terminate()
        time.sleep(pause)
        terminate()

    ended(1, lambda: job(base, tmp_path, in_step(3, lambda: twice(1.5))))
    assert not checkpoints(tmp_path)
    ended(1, lambda: job(base, tmp_path, in_step(3, lambda: twice(0))))
    assert checkpoints(tmp_path) == ["checkpoint-3"]


@pytest.mark.parametrize("stops", [False, True])
def test_a_scripts_own_handler_decides_what_follows_the_checkpoint(base, tmp_path, stops):
    def run():
        heard = []
        signal.signal(signal.SIGTERM, lambda *_: heard.append(stops))
        stop = on(
            "on_step_end",
            lambda _, __, control, ___: (
                setattr(control, "should_training_stop", True) if any(heard) else None
            ),
        )
        job(base, tmp_path, in_step(3), stop)
        return heard

    assert ranks.run(1, run)[0].value == [stops]
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-3", *["final_adapter"] * (not stops)]


def test_a_pool_of_the_script_is_still_terminated_and_the_handler_goes_with_training(base, tmp_path):
    def use_a_process():
        (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))).start()
        time.sleep(0.2)
        child.terminate()
        child.join(20)
        assert child.exitcode == -signal.SIGTERM

    def run():
        job(base, tmp_path, in_step(2, use_a_process), dataloader_num_workers=1)
        return signal.getsignal(signal.SIGTERM), signal.pthread_sigmask(signal.SIG_BLOCK, [])

    assert ranks.run(1, run)[0].value == (signal.SIG_DFL, set())
    assert not checkpoints(tmp_path)


SCRIPT = """
import os, sys, time, conftest, torch
from hf_safe_save import SafeAdapterSave
from support import training

class Slow(list):
    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            time.sleep(0.01)
        return super().__getitem__(index)

def wait(*_):
    print("waiting", os.getpid(), flush=True)
    time.sleep(2)

options = dict(max_steps=30, save_strategy="no", eval_strategy="steps", eval_steps=3, tokenizer=False)
options.update(dataloader_num_workers=2, dataloader_persistent_workers=True, rows=Slow(training.token_rows()))
callbacks = [SafeAdapterSave(auto_resume=True), training.on("on_step_begin", wait, 5)]
training.train("ddp", *sys.argv[1:], callbacks, **options)
"""


def started(command, **options):
    path = os.pathsep.join([str(launchers.ROOT), str(launchers.ROOT / "tests")])
    programs = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PYTHONPATH": path, "PATH": programs}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(list(map(str, command)), env=environment, **pipes, **options)


def test_under_torchrun_with_workers_that_are_signalled_too(base, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc_per_node",
        2,
        "--master_port",
        ranks.free_port(),
    ]
    with started([*torchrun, tmp_path / "train.py", base, tmp_path / "run"]) as launcher:
        try:
            assert any("waiting" in line for line in launcher.stdout)
            launcher.terminate()
            log = launcher.communicate(timeout=60)[0]
        finally:
            launcher.kill()
    assert launcher.returncode != 0 and "SIGTERM ends the run at step 6" in log, log[-5000:]
    assert latest_checkpoint(tmp_path / "run") == str(tmp_path / "run/checkpoint-6")


@exhaustive
@pytest.mark.skipif(not backends.NEWEST, reason="needs trl's command")
def test_through_run_and_trls_command(base, tmp_path):
    (tmp_path / "examples").symlink_to(launchers.ROOT / "examples")
    trl = ["trl", "sft", "--config", "examples/trl_sft.yaml", "--use_cpu", "--model_name_or_path", base]
    trl += ["--max_steps", 100_000, "--save_strategy", "no", "--logging_steps", 1]
    with started(
        [sys.executable, "-m", "hf_safe_save", "run", "--auto-resume", "--", *trl], cwd=tmp_path
    ) as run:
        try:
            assert any("loss" in line and "epoch" in line for line in run.stdout)
            run.terminate()
            status, newest = run.wait(60), latest_checkpoint(tmp_path / "outputs/trl")
        finally:
            run.kill()
    assert status != 0 and torch.load(Path(newest, "optimizer.pt"), weights_only=True)["state"]
