"""A run never destroys another in its output_dir, and is never taken for another."""

import json
import os
import shutil
import signal

import peft
import pytest
import torch
import transformers

from hf_safe_save import SafeAdapterSave, latest_checkpoint, verify
from hf_safe_save.verification.listing import list_run
from support import damage, oracle, ranks
from support.backends import cases, world_of
from support.faults import FileOperations
from support.hub import record_uploads
from support.models import token_rows
from support.stores import join_uploads
from support.training import (
    FIRST_IS_BEST,
    WithHead,
    build_trainer,
    checkpoints,
    lora,
    lora_config,
    on,
    overwriting,
    own_slice,
    train,
)
from support.writer import join_writer

WEIGHTS = "adapter_model.safetensors"
OTHER_ROWS = token_rows(128)[64:]


def job(base, folder, *callbacks, backend="single", ours=None, **options):
    """Gives the steps that were trained, and the live parameters. With `ours=False` it is not protected."""
    steps = []
    count = on("on_step_end", lambda _, state, *__: steps.append(state.global_step))
    protection = [] if ours is False else [SafeAdapterSave(**(ours or {}))]
    trainer = train(backend, base, folder, [*protection, count, *callbacks], **{"max_steps": 6, **options})
    return steps, oracle.live_parameters(trainer.model)


def run(base, folder, *callbacks, backend="single", **options):
    return ranks.run(world_of(backend), lambda: job(base, folder, *callbacks, backend=backend, **options))[0]


def auto(base, folder, *callbacks, ours=None, **options):
    return run(base, folder, *callbacks, ours={"auto_resume": True, **(ours or {})}, **options)


def die_at(step):
    return on("on_step_end", lambda *_: (join_writer(), os.kill(os.getpid(), signal.SIGKILL)), step)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, run(base, folder).value[1]


@pytest.fixture
def folder(finished, tmp_path):
    """That of a run with checkpoints 2, 4 and 6."""
    return shutil.copytree(finished[0], tmp_path / "run")


@pytest.mark.core
@pytest.mark.parametrize("earlier", ["protected", "stock"])
@pytest.mark.parametrize(
    "later", [{"save_total_limit": 1}, {}, {"save_total_limit": 1, "ours": {"guard_trainer": False}}]
)
def test_a_new_run_moves_the_newest_the_best_and_the_final_adapter_aside(base, tmp_path, earlier, later):
    ours = None if earlier == "protected" else False
    run(base, tmp_path, ours=ours, **FIRST_IS_BEST)
    kept = ["checkpoint-2", "checkpoint-6", *["final_adapter"] * (earlier == "protected")]
    before = {name: contents(tmp_path / name) for name in kept}
    outcome = run(base, tmp_path, learning_rate=0.1, **later)
    assert outcome.logged("of an earlier run to") == 1
    assert {
        name: contents(tmp_path / "_earlier/run-1" / name) for name in names_in(tmp_path / "_earlier/run-1")
    } == before
    assert checkpoints(tmp_path) == [f"checkpoint-{step}" for step in ((6,) if later else (2, 4, 6))]
    oracle.assert_same_lora(tmp_path / "final_adapter", outcome.value[1])
    assert verify(tmp_path).ok


def test_it_resumes_from_there_with_its_own_best_and_is_listed_apart(base, tmp_path):
    unbroken = run(base, tmp_path / "unbroken", max_steps=8, **FIRST_IS_BEST).value[1]
    folder = tmp_path / "run"
    ranks.launch(1, lambda: job(base, folder, die_at(7), max_steps=8, **FIRST_IS_BEST))
    second = run(base, folder, learning_rate=0.1).value[1]
    listing = list_run(str(folder))
    assert [(row.folder, row.is_best) for row in listing.others[0].rows] == [
        ("checkpoint-2", True),
        ("checkpoint-6", False),
    ]
    assert len(listing.rows) == 3
    again = run(
        base, folder, max_steps=8, resume=latest_checkpoint(folder / "_earlier/run-1"), **FIRST_IS_BEST
    )
    assert again.value[0] == [7, 8]
    oracle.assert_same_lora(folder / "final_adapter", unbroken)
    oracle.assert_same_lora(folder / "_earlier/run-2/final_adapter", second)


def test_what_is_in_no_danger_stays_and_a_resume_moves_nothing(base, folder):
    run(base, folder, resume=True, max_steps=8, save_total_limit=1)
    ranks.launch(1, lambda: job(base, folder, die_at(3)))
    assert checkpoints(folder) == ["checkpoint-2", "checkpoint-8"]
    assert not (folder / "_earlier").exists()


def test_overwrite_output_dir_lets_them_go(base, folder):
    run(base, folder, overwriting(), max_steps=2, save_total_limit=1)
    assert names_in(folder) == ["checkpoint-2", "final_adapter"]


def test_a_stock_runs_result_at_the_top_is_kept_and_nothing_earlier_is_pushed(base, tmp_path):
    def stock():
        trainer = train("single", base, tmp_path, save_strategy="no")
        trainer.save_model()
        return oracle.live_parameters(trainer.model)

    def pushing():
        uploads = record_uploads()
        train(
            "single", base, tmp_path, [SafeAdapterSave()], push_to_hub=True, learning_rate=0.1
        ).push_to_hub()
        return set().union(*uploads)

    live = ranks.run(1, stock)[0].value
    assert not [name for name in ranks.run(1, pushing)[0].value if "_earlier" in name]
    oracle.assert_same_lora(tmp_path / "_earlier/run-1", live)


@pytest.mark.parametrize("stride", [9, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_a_kill_at_any_operation_of_the_new_run_loses_nothing_of_the_old(base, tmp_path, stride):
    options = {"max_steps": 2, "save_total_limit": 1, "tokenizer": False}
    old = run(base, tmp_path / "old", **options).value[1]
    for place in range(0, 1000, stride):
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(place))

        def killed(folder=folder, place=place):
            operations = FileOperations(folder, place, "kill")
            job(
                base,
                folder,
                on("on_step_end", lambda *_: setattr(operations, "armed", True), 2),
                learning_rate=0.1,
                **options,
            )

        ending = ranks.launch(1, killed)[0].ending
        weights = (tmp_path / "old/final_adapter" / WEIGHTS).read_bytes()
        holders = [path.parent for path in folder.rglob(WEIGHTS) if path.read_bytes() == weights]
        assert {holder.name for holder in holders if verify(holder).proven} == {
            "checkpoint-2",
            "final_adapter",
        }, place
        if ending == "returned":
            oracle.assert_same_lora(folder / "_earlier/run-1/checkpoint-2", old)
            break


@pytest.mark.core
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"seed": 7}, "the seed was 42 and is now 7"),
        ({"gradient_accumulation_steps": 2}, "the global batch was 2 and is now 4"),
        ({"rows": OTHER_ROWS}, "the training data was 64 rows"),
    ],
)
def test_auto_resume_refuses_another_experiment_and_both_ways_out_work(base, folder, change, words):
    before = damage.snapshot(folder)
    (refused,) = ranks.refused(
        1, lambda: job(base, folder, ours={"auto_resume": True}, max_steps=8, **change), "model-changed"
    )
    assert all(text in refused.error for text in (words, "a new output_dir", 'on_changed_model="warn"'))
    assert damage.snapshot(folder) == before
    outcome = auto(base, folder, ours={"on_changed_model": "warn"}, max_steps=8, **change)
    assert (outcome.value[0], outcome.logged(words)) == ([7, 8], 1)
    assert auto(base, folder, max_steps=9, **change).value[0] == [9]


@pytest.mark.parametrize("ours", [{"auto_resume": True}, {}])
@pytest.mark.parametrize("config", [{"r": 8}, {"target_modules": ["q_proj"]}])
def test_the_option_is_not_advised_where_the_checkpoint_would_not_load(base, folder, ours, config):
    def changed():
        job(base, folder, ours=ours, resume=not ours or None, adapt=lambda model: lora(model, **config))

    assert "on_changed_model" not in ranks.refused(1, changed, "model-changed")[0].error


@pytest.mark.parametrize("resume", [True, "checkpoint-6"])
def test_a_resume_that_was_asked_for_goes_ahead_on_other_data(base, folder, resume):
    outcome = auto(base, folder, resume=resume is True or str(folder / resume), rows=OTHER_ROWS, max_steps=8)
    assert (outcome.value[0], outcome.logged("the training data was")) == ([7, 8], 1)


def test_a_damaged_checkpoint_gives_way_to_none_of_another_run(base, folder):
    ranks.launch(1, lambda: job(base, folder, die_at(2), save_steps=1, learning_rate=0.1))
    (folder / "checkpoint-1/optimizer.pt").unlink()
    ranks.refused(1, lambda: job(base, folder, ours={"auto_resume": True}), "not-resumable")


@pytest.mark.parametrize("version", [2, None])
def test_a_checkpoint_without_an_identity_is_compared_by_its_model_alone(base, folder, version):
    shutil.rmtree(folder / "final_adapter")
    for path in folder.glob("*/safe_save.json"):
        seal = json.loads(path.read_text())
        old = {
            key: value for key, value in seal.items() if key not in ("identity", "began", "parts", "metrics")
        }
        path.write_text(json.dumps(old | {"format_version": version})) if version else path.unlink()
    assert auto(base, folder, rows=OTHER_ROWS, max_steps=8, save_total_limit=2).value[0] == [7, 8]
    assert auto(base, folder, rows=OTHER_ROWS, max_steps=10, save_total_limit=2).value[0] == [9, 10]
    assert names_in(folder) == ["checkpoint-10", "checkpoint-8", "final_adapter"]


def two_stages(base, folder, *callbacks, ours=None, second_rows=OTHER_ROWS):
    """One Trainer trains twice. Gives each stage's steps, and the live parameters."""
    stages = [[]]
    count = on("on_step_end", lambda _, state, *__: stages[-1].append(state.global_step))
    trainer = build_trainer(
        "single", base, folder, [SafeAdapterSave(auto_resume=True, **(ours or {})), count]
    )
    trainer.train()
    stages.append([])
    trainer.train_dataset, trainer.optimizer, trainer.lr_scheduler = second_rows, None, None
    for callback in callbacks:
        trainer.add_callback(callback)
    trainer.train()
    return stages, oracle.live_parameters(trainer.model)


@pytest.mark.parametrize("rows", [OTHER_ROWS, token_rows()], ids=["other data", "the same"])
@pytest.mark.parametrize("machine", ["run", "new"])
def test_a_second_train_is_a_new_run_and_both_find_themselves_after_a_restart(base, tmp_path, rows, machine):
    def stages(folder, *callbacks):
        return lambda: two_stages(base, tmp_path / folder, *callbacks, ours=ours, second_rows=rows)

    ours = {}
    steps, unbroken = ranks.run(1, stages("unbroken"))[0].value
    assert steps == [[1, 2, 3, 4]] * 2
    ours = {"mirror": f"file://{tmp_path}/mirror"} if machine == "new" else {}
    die = on(
        "on_step_end", lambda *_: (join_writer(), join_uploads(), os.kill(os.getpid(), signal.SIGKILL)), 3
    )
    assert ranks.launch(1, stages("run", die))[0].ending == "killed"
    for expected in ([[], [3, 4]], [[], []]):
        steps, live = ranks.run(1, stages(machine))[0].value
        assert steps == expected
        assert all(torch.equal(value, live[name]) for name, value in unbroken.items())
        oracle.assert_same_lora(tmp_path / machine / "final_adapter", unbroken)


def halve_at_the_end():
    return on("on_train_end", lambda *given: own_slice(given[-1]).mul_(0.5))


ENDINGS = {
    "last step": lambda: ([], {}),
    "epochs": lambda: (
        [],
        {"max_steps": -1, "num_train_epochs": 2, "save_strategy": "epoch", "rows": token_rows(6)},
    ),
    "early stopping": lambda: ([transformers.EarlyStoppingCallback()], {**FIRST_IS_BEST, "max_steps": 20}),
    "the best alone": lambda: ([], {**FIRST_IS_BEST, "save_total_limit": 1}),
    "no checkpoints": lambda: ([], {"save_strategy": "no"}),
    "only the best is saved": lambda: (
        [],
        {**FIRST_IS_BEST, "save_strategy": "best", "load_best_model_at_end": False},
    ),
    "changed by a callback": lambda: ([halve_at_the_end()], {}),
    "fast PiSSA": lambda: (
        [],
        {"save_strategy": "no", "adapt": lambda m: lora(m, init_lora_weights="pissa_niter_4")},
    ),
}


@pytest.mark.parametrize(
    ("backend", "ending"),
    [
        *(pytest.param("single", ending, marks=pytest.mark.core) for ending in ENDINGS),
        ("zero3", "no checkpoints"),
        ("ddp", "early stopping"),
        *(
            pytest.param(b.values[0], e, marks=[*b.marks, pytest.mark.exhaustive])
            for b in cases("zero2", "fsdp1", "fsdp2")
            for e in ("no checkpoints", "the best alone")
        ),
    ],
)
def test_a_finished_run_stays_finished(base, tmp_path, backend, ending):
    if ending == "only the best is saved" and not hasattr(transformers.trainer_utils, "SaveStrategy"):
        pytest.skip("this release has no such strategy")

    def command(folder):
        callbacks, options = ENDINGS[ending]()
        return auto(
            base,
            tmp_path / folder,
            *callbacks,
            backend=backend,
            ours={"mirror": f"file://{tmp_path}/mirror"},
            **options,
        ).value

    steps, live = command("run")
    assert steps and len(steps) < 20
    before = {name: damage.snapshot(tmp_path / name) for name in ("mirror", "run/final_adapter")}
    local = checkpoints(tmp_path / "run")
    for folder in ("run", "new"):
        steps, again = command(folder)
        assert steps == []
        assert [
            name
            for name, value in live.items()
            if not torch.allclose(value, again[name], rtol=0, atol=1e-6 * (ending == "fast PiSSA"))
        ] == []
        assert {name: damage.snapshot(tmp_path / name) for name in before} == before
    assert checkpoints(tmp_path / "run") == local
    assert contents(tmp_path / "new/final_adapter") == contents(tmp_path / "run/final_adapter")


def test_a_finished_wrapper_gets_its_head_back(base, tmp_path):
    first, again = (auto(base, tmp_path, adapt=WithHead, save_strategy="no").value for _ in range(2))
    assert again[0] == []
    assert all(torch.equal(value, again[1][name]) for name, value in first[1].items())


def test_a_run_that_a_time_limit_stopped_goes_on_and_one_that_stopped_early_is_not_extended(base, tmp_path):
    def stop(args, state, control, model):
        control.should_training_stop = control.should_save = True

    auto(base, tmp_path / "timed", on("on_step_end", stop, 3))
    assert auto(base, tmp_path / "timed").value[0] == [4, 5, 6]
    for max_steps, steps in ((20, [1, 2, 3, 4]), (30, [])):
        early = transformers.EarlyStoppingCallback()
        assert auto(base, tmp_path / "early", early, max_steps=max_steps, **FIRST_IS_BEST).value[0] == steps


def test_a_damaged_final_adapter_is_made_again(base, folder, finished):
    os.truncate(folder / "final_adapter" / WEIGHTS, 100)
    assert auto(base, folder).value[0] == []
    oracle.assert_same_lora(folder / "final_adapter", finished[1])


@pytest.mark.parametrize("name", ["default", "sql"])
def test_a_result_at_the_top_is_kept_when_the_new_run_is_preempted(base, tmp_path, name):
    def script(*callbacks, **options):
        adapt = lambda model: peft.get_peft_model(model, lora_config(), adapter_name=name)  # noqa: E731
        train("single", base, tmp_path, callbacks, adapt=adapt, **options).save_model()

    ranks.run(1, lambda: script(save_strategy="no"))
    (weights,) = tmp_path.rglob(WEIGHTS)
    before = weights.read_bytes()
    for callbacks in ([die_at(1)], [die_at(3)], []):
        ranks.launch(1, lambda: script(SafeAdapterSave(auto_resume=True), *callbacks, learning_rate=0.1))  # noqa: B023
    assert weights.read_bytes() != before
    assert [path.read_bytes() for path in (tmp_path / "_earlier").rglob(WEIGHTS)] == [before]


def test_going_back_on_other_data_keeps_the_old_result_and_is_not_taken_for_finished(base, folder, finished):
    options = {"rows": OTHER_ROWS, "save_total_limit": 1}
    ranks.launch(1, lambda: job(base, folder, die_at(5), resume=str(folder / "checkpoint-2"), **options))
    assert auto(base, folder, **options).value[0] == [5, 6]
    for name in ("checkpoint-6", "final_adapter"):
        oracle.assert_same_lora(folder / "_earlier/run-1" / name, finished[1])


def test_going_back_on_the_same_data_is_not_taken_for_finished(base, folder):
    ranks.launch(1, lambda: job(base, folder, die_at(5), resume=str(folder / "checkpoint-2")))
    assert auto(base, folder).value[0] == [5, 6]


def test_a_second_branch_from_one_checkpoint_keeps_the_first(base, finished, tmp_path):
    start = str(finished[0] / "checkpoint-2")
    first = run(base, tmp_path, resume=start, lr_scheduler_type="cosine").value[1]
    run(base, tmp_path, resume=start)
    oracle.assert_same_lora(tmp_path / "_earlier/run-1/final_adapter", first)


def test_a_finished_run_is_not_the_result_of_another_learning_rate(base, folder):
    again = lambda: job(base, folder, ours={"auto_resume": True}, learning_rate=0.1)  # noqa: E731
    assert "the learning rate was 0.01 and is now 0.1" in ranks.refused(1, again, "model-changed")[0].error
    assert auto(base, folder, learning_rate=0.1, max_steps=8).value[0] == [7, 8]


def test_a_second_stage_is_not_finished_once_the_first_was_extended(base, tmp_path):
    def stages(steps):
        first = train("single", base, tmp_path / "1", [SafeAdapterSave(auto_resume=True)], max_steps=steps)
        train("single", base, tmp_path / "2", [SafeAdapterSave(auto_resume=True)], model=first.model)

    for _ in range(2):
        ranks.run(1, lambda: stages(4))
    assert "was 4 steps and is now 6" in ranks.refused(1, lambda: stages(6), "model-changed")[0].error


def test_a_finished_run_keeps_its_log(base, tmp_path):
    def script():
        callbacks = [SafeAdapterSave(auto_resume=True)]
        options = {"save_strategy": "no", "logging_strategy": "steps", "logging_steps": 1}
        train("single", base, tmp_path, callbacks, **options).save_state()
        return json.loads((tmp_path / "trainer_state.json").read_text())["log_history"]

    first, again = (ranks.run(1, script)[0].value for _ in range(2))
    assert len(first) == 5 and again == first
