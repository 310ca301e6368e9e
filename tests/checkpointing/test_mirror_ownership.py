"""A mirror belongs to one run, and among that run's jobs to the newest."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hf_safe_save import SafeAdapterSave, latest_checkpoint, verify
from hf_safe_save.integrations.request import VARIABLE, Request
from hf_safe_save.verification.listing import list_run
from support import damage, oracle, ranks
from support.models import token_rows
from support.processes import running
from support.stores import CHANGES, join_uploads, watch, whole_in
from support.training import checkpoints, lora, on, train
from support.writer import join_writer

OTHER_ROWS = token_rows(128)[64:]
ROOT = Path(__file__).parents[2]


def settle(*_):
    join_writer()
    join_uploads()


def job(base, root, local, *callbacks, ours=None, **options):
    """Gives the steps trained and the live parameters. Each upload is awaited."""
    steps = []
    everyone = [
        SafeAdapterSave(**{"mirror": f"store://{root}/mirror", "auto_resume": True, **(ours or {})}),
        on("on_step_begin", settle),
        on("on_step_end", lambda _, state, *__: steps.append(state.global_step)),
        *callbacks,
    ]
    trainer = train("single", base, root / local, everyone, **{"max_steps": 6, **options})
    return steps, oracle.live_parameters(trainer.model)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture(scope="module")
def finished(base, tmp_path_factory):
    root = tmp_path_factory.mktemp("finished")
    return root / "mirror", ranks.run(1, lambda: job(base, root, "run"))[0].value[1]


@pytest.fixture
def mirror(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "mirror")


@pytest.mark.parametrize(
    ("has_own_run", "options", "code"),
    [
        (False, {"ours": {"auto_resume": False}}, "folder-in-use"),
        (False, {"rows": OTHER_ROWS}, "model-changed"),
        (
            False,
            {"adapt": lambda model: lora(model, r=8), "ours": {"on_changed_model": "warn"}},
            "model-changed",
        ),
        (False, {"rows": OTHER_ROWS, "resume": True, "ours": {"auto_resume": False}}, "model-changed"),
        (True, {}, "folder-in-use"),
        (True, {"resume": True, "ours": {"auto_resume": False}}, "folder-in-use"),
    ],
)
def test_another_runs_mirror_is_refused_before_anything_moves(
    base, tmp_path, mirror, has_own_run, options, code
):
    def with_the_wrong_url():
        watch(die, "get", *CHANGES)
        job(base, tmp_path, "run", **options)

    if has_own_run:
        ranks.launch(1, lambda: job(base, tmp_path, "run", on("on_step_end", die, 3), ours={"mirror": None}))
    folders = [mirror, *tmp_path.glob("run/checkpoint-2")]
    before = [damage.snapshot(folder) for folder in folders]
    ranks.refused(1, with_the_wrong_url, code)
    assert [damage.snapshot(folder) for folder in folders] == before
    assert checkpoints(tmp_path / "run") == ["checkpoint-2"] * has_own_run


def test_a_model_that_shows_to_be_another_only_once_it_is_here_does_not_stay(base, tmp_path, mirror):
    def with_other_alpha():
        job(base, tmp_path, "run", adapt=lambda model: lora(model, lora_alpha=99))

    ranks.refused(1, with_other_alpha, "model-changed")
    assert not list((tmp_path / "run").iterdir())


@pytest.mark.parametrize("kept", ["checkpoint-6", "final_adapter"])
def test_a_run_that_somebody_else_uploaded_is_another_run(base, tmp_path, mirror, kept):
    for path in mirror.iterdir():
        shutil.rmtree(path) if path.name != kept else next(path.glob("safe_save*.json")).unlink()
    before = damage.snapshot(mirror)
    ranks.refused(1, lambda: job(base, tmp_path, "run", ours={"auto_resume": False}), "folder-in-use")
    ranks.refused(1, lambda: job(base, tmp_path, "run"), "folder-in-use")
    assert damage.snapshot(mirror) == before


def test_the_mirror_of_an_earlier_release_goes_on(base, tmp_path, mirror):
    for path in mirror.glob("*/safe_save*.json"):
        new = (
            "identity",
            "began",
            "parts",
            "metrics",
            "ended",
            "max_steps",
            *["files"] * ("final" in path.name),
        )
        fields = {key: value for key, value in json.loads(path.read_text()).items() if key not in new}
        path.write_text(json.dumps(fields | {"format_version": fields["format_version"] - 1}))
    for local, steps in (("run", 8), ("new", 10)):
        options = {"rows": OTHER_ROWS, "max_steps": steps, "save_total_limit": 1}
        (outcome,) = ranks.run(1, lambda: job(base, tmp_path, local, **options))  # noqa: B023
        assert (outcome.value[0], whole_in(mirror)) == ([steps - 1, steps], [steps])
        oracle.assert_same_lora(mirror / "final_adapter", outcome.value[1])


@pytest.mark.parametrize(
    "folds", [[{}, {"rows": OTHER_ROWS}], [{}, {"learning_rate": 0.1}]], ids=["data", "rate"]
)
def test_each_trainer_of_a_script_has_its_own_place_and_finds_it_again(base, tmp_path, folds):
    def script(machine, *callbacks):
        first = job(base, tmp_path, f"{machine}/0", **folds[0])
        return first, job(base, tmp_path, f"{machine}/1", *callbacks, **folds[1])

    alone = ranks.run(1, lambda: job(base, tmp_path / "alone", "run", **folds[1]))[0].value[1]
    assert ranks.launch(1, lambda: script("old", on("on_step_end", die, 5)))[0].ending == "killed"
    first, second = ranks.run(1, lambda: script("new"))[0].value
    assert (first[0], second[0]) == ([], [5, 6])
    oracle.assert_same_lora(tmp_path / "mirror/final_adapter", first[1])
    oracle.assert_same_lora(tmp_path / "mirror/trainer-2/final_adapter", alone)
    assert [len(other.rows) for other in list_run(f"file://{tmp_path}/mirror").others] == [3]


def test_so_has_each_process_of_a_command(base, tmp_path):
    def process(command, local, **options):
        (tmp_path / command).mkdir(exist_ok=True)
        os.environ[VARIABLE] = Request({}, [str(tmp_path / command / "protected")]).encode()
        return job(base, tmp_path, local, **options)[0]

    for command, steps in (("first", [1, 2, 3, 4, 5, 6]), ("again", [])):
        assert ranks.run(1, lambda: process(command, f"{command}/0"))[0].value == steps  # noqa: B023
        assert ranks.run(1, lambda: process(command, f"{command}/1", rows=OTHER_ROWS))[0].value == steps  # noqa: B023


@pytest.mark.parametrize("paused_at", ["a step", "an upload"])
def test_a_preempted_job_that_lives_on_spoils_nothing(base, tmp_path, paused_at):
    options = {"max_steps": 12, "save_total_limit": 1}

    def preempted(pause):
        if paused_at == "an upload":
            once = itertools.count()
            watch(lambda _: next(once) or pause(), "put", containing="checkpoint-4/adapter_config")
        job(
            base,
            tmp_path,
            "old",
            on("on_step_end", pause, 3 if paused_at == "a step" else -1),
            learning_rate=0.01,
            **options,
        )

    with running(preempted) as finish:
        new = ranks.run(1, lambda: job(base, tmp_path, "new", **{**options, "max_steps": 8}))[0].value
        assert new[0] == [3, 4, 5, 6, 7, 8]
        before = {
            name: damage.snapshot(tmp_path / "mirror" / name) for name in ("checkpoint-8", "final_adapter")
        }
        old = finish()
    assert "A newer job has taken this mirror over" in old.log
    assert {name: damage.snapshot(tmp_path / "mirror" / name) for name in before} == before
    assert latest_checkpoint(f"file://{tmp_path}/mirror").endswith("checkpoint-8")


def test_the_replacement_lists_again_when_its_download_is_deleted(base, tmp_path, mirror):
    for name in ("checkpoint-4", "checkpoint-6", "final_adapter"):
        (mirror / name).rename(tmp_path / name)

    def old_job_moves_on(_):
        if (tmp_path / "checkpoint-4").exists():
            (tmp_path / "checkpoint-4").rename(mirror / "checkpoint-4")
            shutil.rmtree(mirror / "checkpoint-2")

    def replacement():
        watch(old_job_moves_on, "get", containing="optimizer")
        return job(base, tmp_path, "run")[0]

    assert ranks.run(1, replacement)[0].value == [5, 6]


def test_a_failed_upload_does_not_block_a_store_of_limited_size(base, tmp_path):
    def limited():
        def check_room(path):
            if len(list(tmp_path.glob("mirror/*/optimizer.pt"))) == 2 and path.endswith("optimizer.pt"):
                raise OSError("The store is full")

        def cut_off(path):
            raise ConnectionError("no route to the store")

        watch(check_room, "put")
        watch(cut_off, "put", containing="checkpoint-4/scheduler.pt")
        job(base, tmp_path, "run", max_steps=8, save_total_limit=1)

    assert ranks.run(1, limited)[0].logged("did not reach the mirror") == 1
    assert checkpoints(tmp_path / "mirror") == ["checkpoint-8"]


@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_a_final_adapter_is_replaced_without_a_gap_and_without_stale_files(base, tmp_path, stride):
    options = {"save_strategy": "no", "max_steps": 1}
    ranks.run(1, lambda: job(base, tmp_path / "first", "run", **options))
    options.update(max_steps=2, tokenizer=False)
    for place in range(0, 200, stride):
        root = shutil.copytree(tmp_path / "first", tmp_path / str(place))

        def killed(root=root, place=place):
            count = itertools.count()
            watch(lambda _: next(count) == place and die(), *CHANGES, containing="final_adapter")
            job(base, root, "run", **options)

        ending = ranks.launch(1, killed)[0].ending
        assert any(verify(path.parent).proven for path in (root / "mirror").rglob("safe_save_final.json"))
        ranks.run(1, lambda: job(base, root, "run", **options))  # noqa: B023
        assert os.listdir(root / "mirror") == ["final_adapter"]
        assert set(os.listdir(root / "mirror/final_adapter")) == set(os.listdir(root / "run/final_adapter"))
        if ending == "returned":
            break
    assert not (root / "mirror/final_adapter/tokenizer.json").exists()


def test_a_newest_checkpoint_that_is_also_the_best_is_downloaded_once(base, tmp_path):
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2, "rows": token_rows(4)}

    def resumed():
        fetched = []
        watch(fetched.append, "get", containing="optimizer.pt")
        job(base, tmp_path, "new", **best)
        return [Path(path).parent.name for path in fetched]

    ranks.launch(1, lambda: job(base, tmp_path, "old", on("on_step_end", die, 5), **best))
    assert ranks.run(1, resumed)[0].value == ["checkpoint-4"]


HANGING = """
import sys, threading, conftest
from hf_safe_save import SafeAdapterSave
from support import stores, training
stores.Store.async_impl = True
stores.watch(lambda _: threading.Event().wait(), "put")
training.train("single", sys.argv[1], f"{sys.argv[2]}/run", [SafeAdapterSave(mirror=f"store://{sys.argv[2]}/mirror")])
"""


@pytest.mark.exhaustive
def test_the_end_of_training_says_that_it_waits_and_one_ctrl_c_ends_the_process(base, tmp_path):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    command = [sys.executable, "-c", HANGING, base, tmp_path]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(
        command, env=environment, stderr=subprocess.PIPE, text=True, preexec_fn=restore
    ) as process:
        try:
            assert any("Waiting for the upload" in line for line in process.stderr)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == -signal.SIGINT
        finally:
            process.kill()
    assert verify(tmp_path / "run/final_adapter").proven
