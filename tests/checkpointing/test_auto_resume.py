"""`auto_resume=True`: the same command starts a run, resumes it, or says why it does neither."""

import os
import shutil
import signal

import pytest
import torch

from hf_safe_save import SafeAdapterSave, SafeSaveError
from support import oracle, ranks
from support.backends import cases, world_of
from support.training import build_trainer, checkpoints, on, train

LONG = pytest.mark.exhaustive


def job(base, folder, *callbacks, backend="single", **options):
    """Gives the steps that were trained, and the live parameters."""
    steps = []
    count = on("on_step_end", lambda _, state, *__: steps.append(state.global_step))
    everyone = [SafeAdapterSave(auto_resume=True), count, *callbacks]
    trainer = train(backend, base, folder, everyone, **{"max_steps": 6, **options})
    return steps, oracle.live_parameters(trainer.model)


@pytest.fixture(scope="module")
def finished(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    steps, live = ranks.run(1, lambda: job(base, folder))[0].value
    assert steps == [1, 2, 3, 4, 5, 6]
    return folder, live


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run")


def spoil(*folders):
    for folder in folders:
        (folder / "optimizer.pt").write_bytes(b"")


@pytest.mark.parametrize(("step", "trained"), [(2, [1, 2, 3, 4, 5, 6]), (4, [3, 4, 5, 6])])
def test_a_kill_in_a_checkpoint_costs_only_that_one(base, tmp_path, finished, step, trained):
    def killed():
        save = torch.save

        def die_there(value, path, **options):
            if f"checkpoint-{step}/optimizer" in str(path):
                os.kill(os.getpid(), signal.SIGKILL)
            save(value, path, **options)

        torch.save = die_there
        job(base, tmp_path)

    assert ranks.launch(1, killed)[0].ending == "killed"
    assert f"checkpoint-{step}" in checkpoints(tmp_path)
    outcome = ranks.run(1, lambda: job(base, tmp_path))[0]
    assert (outcome.value[0], outcome.logged("starts from step 0")) == (trained, step == 2)
    oracle.assert_same_lora(tmp_path / "final_adapter", finished[1])


@pytest.mark.core
def test_a_finished_run_takes_no_further_step(base, run, finished):
    shutil.rmtree(run / "final_adapter")
    assert ranks.run(1, lambda: job(base, run))[0].value[0] == []
    assert checkpoints(run) == ["checkpoint-2", "checkpoint-4", "checkpoint-6"]
    oracle.assert_same_lora(run / "final_adapter", finished[1])


@LONG
@pytest.mark.parametrize("backend", cases("ddp", "zero3", "fsdp2", core=()))
@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_a_finished_run_on_several_ranks(base, tmp_path, backend, strategy):
    first, again = (
        ranks.run(
            world_of(backend),
            lambda: job(base, tmp_path, backend=backend, max_steps=3, save_strategy=strategy),
        )[0].value
        for _ in range(2)
    )
    assert (first[0], again[0]) == ([1, 2, 3], [])
    oracle.assert_same_lora(tmp_path / "final_adapter", first[1])


@pytest.mark.parametrize("lost", ["optimizer.pt", "trainer_state.json"])
def test_it_does_not_start_over_when_finished_checkpoints_are_damaged(base, run, lost):
    for path in run.glob(f"*/{lost}"):
        path.unlink()
    assert "move them away" in ranks.refused(1, lambda: job(base, run), "not-resumable")[0].error
    assert len(checkpoints(run)) == 3


def test_it_does_not_start_over_when_only_the_first_node_is_new(base, tmp_path, finished):
    shutil.copytree(finished[0], tmp_path / "1")

    def on_node():
        job(base, tmp_path / str(ranks.rank()), backend="ddp", save_on_each_node=True)

    assert [outcome.codes for outcome in ranks.launch(2, on_node, ranks_per_node=1)] == [
        ("not-resumable",)
    ] * 2


def test_a_broken_checkpoint_that_a_launcher_names_gives_way_to_the_one_before(base, run, finished):
    spoil(run / "checkpoint-4")
    outcome = ranks.run(1, lambda: job(base, run, resume=f"{run}/checkpoint-4/"))[0]
    assert outcome.value[0] == [3, 4, 5, 6]
    assert outcome.logged(f"WARNING: Skipped {run}/checkpoint-4") == 1
    oracle.assert_same_lora(run / "final_adapter", finished[1])


@pytest.mark.parametrize("named", ["run/checkpoint-2", "run/checkpoint-7", "other/checkpoint-4"])
def test_any_other_name_that_cannot_be_resumed_is_refused(base, run, named):
    shutil.copytree(run, run.parent / "other")
    spoil(run / "checkpoint-2", run.parent / "other/checkpoint-4")
    ranks.refused(1, lambda: job(base, run, resume=str(run.parent / named)), "not-resumable")


def test_where_it_could_not_resume_it_says_so(base, run):
    def added_late():
        trainer = build_trainer("single", base, run)
        trainer.add_callback(SafeAdapterSave(auto_resume=True))
        trainer.train()

    assert "attach()" in ranks.refused(1, added_late, "unsupported-setup")[0].error
    ranks.refused(1, lambda: job(base, run, adapt=lambda model: model), "model-changed")


@pytest.mark.parametrize(
    "options",
    [{"auto_resume": "yes"}, {"auto_resume": True, "guard_trainer": False}, {"mirror": ""}, {"mirror": True}],
)
def test_bad_arguments(options):
    with pytest.raises(SafeSaveError, match="bad-argument"):
        SafeAdapterSave(**options)
