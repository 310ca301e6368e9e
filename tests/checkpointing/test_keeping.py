"""save_minutes, keep_best and keep_every, on the disk and in the mirror."""

import json
import os
import signal
import threading
import time
from types import SimpleNamespace

import pytest

from hf_safe_save import SafeAdapterSave, SafeSaveError, latest_checkpoint, verify
from hf_safe_save.checkpointing.store import alarm
from hf_safe_save.cli.listing import print_table
from hf_safe_save.verification.listing import list_run
from support import backends, oracle, ranks
from support.backends import world_of
from support.stores import join_uploads, watch, whole_in
from support.training import Trainer, checkpoints, on, train

SCORES = {1: 5.0, 2: 9.0, 3: 1.0, 4: float("nan"), 5: 8.0, 6: 2.0, 7: 7.0, 8: 3.0, 9: 4.0, 10: 0.0}
KEEPING = {"keep_best": 2, "keep_every": 3}
OPTIONS = {"max_steps": 10, "save_steps": 1, "save_total_limit": 2, "eval_strategy": "steps", "eval_steps": 1}


class Scored(Trainer):
    def evaluate(self, *_, **__):
        self.log(metrics := {"eval_score": SCORES[self.state.global_step]})
        return metrics


def job(base, folder, *callbacks, backend="single", ours=KEEPING, **options):
    options = {**OPTIONS, "metric_for_best_model": "score", "trainer_class": Scored, **options}
    live = {}
    note = on(
        "on_step_end",
        lambda _, state, __, model: live.update({state.global_step: oracle.live_parameters(model)}),
    )
    train(backend, base, folder, [SafeAdapterSave(**ours), note, *callbacks], tokenizer=False, **options)
    return live


def steps_in(folder):
    """All of them, and those with optimizer state."""
    steps = sorted(int(name.partition("-")[2]) for name in checkpoints(folder))
    return steps, [step for step in steps if any((folder / f"checkpoint-{step}").rglob("*optim*"))]


def die_at(step):
    return on("on_step_begin", lambda *_: (join_uploads(), os.kill(os.getpid(), signal.SIGKILL)), step)


@pytest.mark.parametrize("backend", backends.cases("single", "zero3", core=["single"], exhaustive=["fsdp2"]))
def test_those_beyond_the_limit_keep_their_weights_alone(base, tmp_path, backend, capsys):
    ours = {**KEEPING, "mirror": tmp_path / "mirror", "portable": backend == "single"}
    live = ranks.run(world_of(backend), lambda: job(base, tmp_path / "run", backend=backend, ours=ours))[
        0
    ].value
    for folder in (tmp_path / "run", tmp_path / "mirror"):
        # The Trainer's own best takes one of the two places.
        assert steps_in(folder) == ([2, 3, 5, 6, 9, 10], [2, 10])
        for step in (3, 5):
            oracle.assert_same_lora(folder / f"checkpoint-{step}", live[step])
        assert verify(folder).proven and not [f for f in verify(folder).findings if f.severity != "info"]
    assert whole_in(tmp_path / "mirror") == [2, 3, 5, 6, 9, 10]
    for run in (str(tmp_path / "run"), f"file://{tmp_path}/mirror"):
        rows = {row.step: (row.verdict.state, row.kept_by) for row in list_run(run).rows}
        assert rows[2] == ("sealed", ["best", "keep_best"]) and rows[10] == ("sealed", ["save_total_limit"])
        assert rows[3] == ("weights-only", ["keep_every"]) and rows[5] == ("weights-only", ["keep_best"])
    capsys.readouterr()
    print_table(list_run(str(tmp_path / "run")))
    assert capsys.readouterr().out.count("kept by keep_every") == 3


@pytest.mark.parametrize("machine", ["old", "new"])
def test_they_survive_a_resume(base, tmp_path, machine):
    ours = {**KEEPING, "auto_resume": True, "mirror": tmp_path / "mirror"}
    ranks.launch(1, lambda: job(base, tmp_path / "old", die_at(6), ours=ours, greater_is_better=False))
    ranks.run(1, lambda: job(base, tmp_path / machine, ours=ours, greater_is_better=False))
    assert steps_in(tmp_path / "mirror") == ([3, 6, 9, 10], [9, 10])
    assert machine == "new" or steps_in(tmp_path / "old") == steps_in(tmp_path / "mirror")


def test_a_slow_mirror_skips_none_of_them(base, tmp_path):
    def slow():
        is_open = threading.Event()
        watch(lambda _: is_open.wait(60), "put")
        ours = {**KEEPING, "mirror": f"store://{tmp_path}/mirror"}
        job(base, tmp_path / "run", on("on_epoch_end", lambda *_: is_open.set()), ours=ours)

    assert ranks.run(1, slow)[0].logged("the mirror skips")
    assert steps_in(tmp_path / "mirror") == ([2, 3, 5, 6, 9, 10], [2, 10])


def test_they_outlast_a_limit_of_one_with_the_best_at_the_end_and_a_later_run(base, tmp_path):
    ranks.run(1, lambda: job(base, tmp_path, save_total_limit=1, load_best_model_at_end=True))
    assert steps_in(tmp_path) == ([2, 3, 5, 6, 9], [2])
    ranks.run(1, lambda: job(base, tmp_path, max_steps=1, save_total_limit=1))
    assert (steps_in(tmp_path), steps_in(tmp_path / "_earlier/run-1")[0]) == (([1], [1]), [2, 3, 5, 6, 9])


def test_without_a_limit_nothing_is_dropped(base, tmp_path):
    ranks.run(1, lambda: job(base, tmp_path, save_total_limit=None, max_steps=5))
    assert steps_in(tmp_path) == ([1, 2, 3, 4, 5],) * 2


@pytest.mark.parametrize("options", [{"metric_for_best_model": None}, {"eval_strategy": "no"}])
def test_keep_best_without_a_metric_is_refused_when_training_begins(base, tmp_path, options):
    ranks.refused(1, lambda: job(base, tmp_path, **options), "bad-argument")
    assert not checkpoints(tmp_path)


def test_checkpoints_that_keep_best_cannot_rank_are_named_once(base, tmp_path):
    (outcome,) = ranks.run(1, lambda: job(base, tmp_path, eval_steps=5, max_steps=4))
    assert outcome.logged("Make save_steps a multiple of eval_steps") == 1


@pytest.mark.quick
@pytest.mark.parametrize(
    "options",
    [
        {"keep_best": 0},
        {"keep_best": True},
        {"keep_every": 2.5},
        {"save_minutes": "30"},
        {"save_minutes": float("nan")},
    ]
    + [{name: 1, "guard_trainer": False} for name in ("keep_best", "keep_every", "save_minutes")],
)
def test_bad_values_are_refused_by_name(options):
    with pytest.raises(SafeSaveError, match=next(iter(options))):
        SafeAdapterSave(**options)


def an_hour_passes(*steps, rank=0):
    def jump(_, state, *__):
        if state.global_step + 1 in steps and ranks.rank() == rank:
            ahead = 3600 * (state.global_step + 1)
            alarm.time = SimpleNamespace(monotonic=lambda: time.monotonic() + ahead)

    return on("on_step_begin", jump)


@pytest.mark.parametrize(
    "backend", backends.cases("single", "ddp", core=["ddp"], exhaustive=["zero3", "fsdp2"])
)
def test_a_timed_checkpoint_replaces_the_last_and_takes_no_place_of_the_limit(base, tmp_path, backend):
    options = {
        "backend": backend,
        "save_steps": 4,
        "max_steps": 12,
        "eval_strategy": "no",
        "metric_for_best_model": None,
    }
    options["ours"] = {"save_minutes": 30, "mirror": tmp_path / "mirror", "auto_resume": True}
    seen = []

    def run():
        # If another rank has left a step before the first looks at its clock, the next step is saved instead.
        lag = on("on_step_end", lambda *_: time.sleep(0.2 * ranks.rank()))
        look = on("on_step_begin", lambda *_: (join_uploads(), seen.append(steps_in(tmp_path / "run")[0])))
        live = job(
            base,
            tmp_path / "run",
            lag,
            look,
            an_hour_passes(2, 3, 4, 9),
            an_hour_passes(6, rank=1),
            **options,
        )
        return seen, live

    seen, live = ranks.run(world_of(backend), run)[0].value
    # Step 4 is saved anyway, and only the first rank's clock counts.
    assert [seen[step] for step in (1, 2, 3, 4, 7, 8, 9)] == [
        [],
        [2],
        [3],
        [3, 4],
        [3, 4],
        [3, 4, 8],
        [4, 8, 9],
    ]
    for folder in (tmp_path / "run", tmp_path / "mirror"):
        assert steps_in(folder) == ([8, 9, 12],) * 2
    oracle.assert_same_lora(tmp_path / "run/checkpoint-9", live[9])
    assert json.loads((tmp_path / "run/checkpoint-9/safe_save.json").read_text())["timed"]


def test_the_real_clock_saves_without_any_schedule_and_the_run_resumes_from_it(base, tmp_path):
    options = {
        "save_strategy": "no",
        "save_total_limit": None,
        "ours": {"save_minutes": 1e-6, "auto_resume": True},
    }
    unbroken = ranks.run(1, lambda: job(base, tmp_path / "unbroken", **{**options, "ours": {}}))[0].value
    ranks.launch(1, lambda: job(base, tmp_path / "run", die_at(7), **options))
    assert (checkpoints(tmp_path / "run"), latest_checkpoint(tmp_path / "run")[-1]) == (["checkpoint-7"], "7")
    assert list(ranks.run(1, lambda: job(base, tmp_path / "run", **options))[0].value) == [8, 9, 10]
    oracle.assert_same_lora(tmp_path / "run/final_adapter", unbroken[10])


@backends.needs_newest
def test_a_timed_checkpoint_does_not_change_which_is_the_best(base, tmp_path):
    options = {
        "save_steps": 4,
        "eval_steps": 1,
        "greater_is_better": False,
        "max_steps": 8,
        "save_total_limit": None,
    }
    scores = dict.fromkeys(SCORES, 5.0) | {4: 2.0, 7: 1.0}

    def run():
        SCORES.update(scores)
        return job(base, tmp_path, ours={"save_minutes": 1e-9}, load_best_model_at_end=True, **options)

    live = ranks.run(1, run)[0].value
    oracle.assert_same_lora(tmp_path / "final_adapter", live[4])
