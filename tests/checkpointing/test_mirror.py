"""`mirror=URL`. The store is held shut by events, so that no test depends on how fast it is."""

import itertools
import json
import os
import shutil
import signal
import sys
import threading

import fsspec
import pytest
import torch

from hf_safe_save import SafeAdapterSave
from support import oracle, ranks
from support.backends import needs_newest
from support.faults import failing
from support.stores import CHANGES, join_uploads, watch, whole_in
from support.training import Trainer, build_trainer, checkpoints, on, own_slice, train
from support.writer import join_writer

LONG = pytest.mark.exhaustive
BOTH_MODES = pytest.mark.parametrize("background", [False, True])
BEST = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
# The loss falls, so with this the first checkpoint stays the best.
FIRST_IS_BEST = {**BEST, "metric_for_best_model": "loss", "greater_is_better": True}


def settle(*_):
    join_writer()
    join_uploads()


def job(base, root, *callbacks, backend="single", local="run", url=None, ours=None, skips=False, **options):
    """Gives the steps trained and the live parameters. Unless it `skips`, each upload is awaited."""
    steps = []
    everyone = [
        SafeAdapterSave(**{"mirror": url or f"store://{root}/mirror", "auto_resume": True, **(ours or {})}),
        *([] if skips else [on("on_step_begin", settle)]),
        on("on_step_end", lambda _, state, *__: steps.append(state.global_step)),
        *callbacks,
    ]
    trainer = train(backend, base, root / local, everyone, **{"max_steps": 6, **options})
    return steps, oracle.live_parameters(trainer.model)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def unreachable(path):
    raise ConnectionError("no route to the store")


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture(scope="module")
def finished(base, tmp_path_factory):
    root = tmp_path_factory.mktemp("finished")
    return root / "mirror", ranks.run(1, lambda: job(base, root))[0].value[1]


@pytest.fixture
def mirror(finished, tmp_path):
    """That of a run with checkpoints 2, 4 and 6, whose machine is gone."""
    return shutil.copytree(finished[0], tmp_path / "mirror")


@pytest.mark.core
@BOTH_MODES
def test_a_new_machine_goes_on_to_the_weights_of_an_unbroken_run(base, tmp_path, finished, background):
    options = {"url": f"file://{tmp_path}/mirror", "ours": {"background": background}, "save_total_limit": 1}
    assert (
        ranks.launch(1, lambda: job(base, tmp_path, on("on_step_end", die, 5), **options))[0].ending
        == "killed"
    )
    assert whole_in(tmp_path / "mirror") == [4]
    assert ranks.run(1, lambda: job(base, tmp_path, local="new", **options))[0].value[0] == [5, 6]
    for folder in (tmp_path / "mirror", tmp_path / "new"):
        assert names_in(folder) == ["checkpoint-6", "final_adapter"]
        oracle.assert_same_lora(folder / "final_adapter", finished[1])


@pytest.mark.parametrize(
    ("backend", "disks", "each_node"),
    [
        ("zero3", 2, True),
        pytest.param("fsdp2", 2, True, marks=[LONG, needs_newest]),
        pytest.param("zero3", 1, False, marks=LONG),
        pytest.param("zero3", 2, False, marks=LONG),
        pytest.param("zero2", 2, True, marks=LONG),
        pytest.param("ddp", 1, True, marks=LONG),
        pytest.param("ddp", 2, False, marks=LONG),
        pytest.param("fsdp2", 1, False, marks=[LONG, needs_newest]),
    ],
)
def test_nodes_send_and_fetch_their_own_files(base, tmp_path, backend, disks, each_node):
    def on_node():
        moved = []
        watch(lambda path: moved.append(os.path.basename(path)), "put", "get", containing="checkpoint-4")
        options = {
            "backend": backend,
            "local": f"node{ranks.rank() % disks}",
            "ours": {"background": each_node, "timeout": 60},
            "save_on_each_node": each_node,
            "deepspeed_config": {"checkpoint": {"use_node_local_storage": disks > 1}},
        }
        return *job(base, tmp_path, **options), moved

    unbroken = [outcome.value for outcome in ranks.run(2, on_node, ranks_per_node=1)]
    assert whole_in(tmp_path / "mirror") == [2, 4, 6]
    sent = unbroken[0][2] + unbroken[1][2]
    assert len(sent) == len(set(sent))
    assert ("rng_state_1.pth" in unbroken[1][2]) == (disks == 2)
    for name in ("checkpoint-6", "final_adapter"):
        shutil.rmtree(tmp_path / "mirror" / name)
    # Only the last node is replaced.
    for name in ("checkpoint-6", "final_adapter") if disks == 2 else ():
        shutil.rmtree(tmp_path / "node0" / name)
    shutil.rmtree(tmp_path / f"node{disks - 1}")
    resumed = [outcome.value for outcome in ranks.run(2, on_node, ranks_per_node=1)]
    assert resumed[0][0] == [5, 6]
    assert [sorted(moved) for _, _, moved in resumed] == [sorted(sent), sorted(sent) * (disks - 1)]
    oracle.assert_same_lora(tmp_path / "mirror/final_adapter", unbroken[0][1])


@LONG
def test_nodes_that_kept_their_disks_get_each_others_zero_shards(base, tmp_path):
    def on_node(steps):
        config = {"checkpoint": {"use_node_local_storage": True}}
        options = {"save_on_each_node": True, "deepspeed_config": config, "max_steps": steps}
        return job(base, tmp_path, backend="zero3", local=str(ranks.rank()), **options)[0]

    ranks.run(2, lambda: on_node(2), ranks_per_node=1)
    assert ranks.run(2, lambda: on_node(3), ranks_per_node=1)[0].value == [3]


def kill_at_each_change(base, tmp_path, places, prepare, check, **options):
    for place in places:
        root = tmp_path / str(place)
        prepare(root)

        def killed(root=root, place=place):
            count = itertools.count()
            watch(lambda _: next(count) == place and die(), *CHANGES)
            job(base, root, **options)

        if ranks.launch(1, killed)[0].ending == "returned":
            return place
        check(root)


@pytest.mark.parametrize("places", [(7, 30), pytest.param(range(200), marks=LONG)], ids=["some", "all"])
def test_a_kill_at_any_operation_leaves_a_mirror_to_go_on_from(base, tmp_path, places):
    options, newest = {"max_steps": 4, "save_total_limit": 1, "tokenizer": False}, [0]
    live = ranks.run(1, lambda: job(base, tmp_path, **options))[0].value[1]

    def check(root):
        newest.append(max(whole_in(root / "mirror"), default=0))
        steps = ranks.run(1, lambda: job(base, root, local="new", **options))[0].value[0]
        assert steps == list(range(newest[-1] + 1, 5))
        assert (checkpoints(root / "mirror"), whole_in(root / "mirror")) == (["checkpoint-4"], [4])
        oracle.assert_same_lora(root / "mirror/final_adapter", live)

    kill_at_each_change(base, tmp_path, places, lambda root: None, check, **options)
    assert newest == sorted(newest)
    assert newest[-1] > 0


@pytest.mark.parametrize("places", [(40,), pytest.param(range(200), marks=LONG)], ids=["some", "all"])
def test_the_only_checkpoint_is_replaced_without_a_gap(base, tmp_path, places):
    def prepare(root):
        shutil.copytree(tmp_path / "first/mirror/checkpoint-2", root / "mirror/checkpoint-2")

    def check(root):
        assert whole_in(root / "mirror")
        assert ranks.run(1, lambda: job(base, root, local="new", max_steps=3))[0].value[0] == [3]
        assert whole_in(root / "mirror") == [2, 3]

    # The same run, taken up again from an earlier checkpoint.
    ranks.run(1, lambda: job(base, tmp_path / "first", max_steps=2, save_steps=1))
    options = {"max_steps": 2, "resume": str(tmp_path / "first/run/checkpoint-1")}
    kill_at_each_change(base, tmp_path, places, prepare, check, **options)


@BOTH_MODES
def test_a_slow_store_is_skipped_ahead_and_gets_what_retention_has_deleted(base, tmp_path, background):
    def slow():
        is_open, has_begun, held = threading.Event(), threading.Event(), []
        watch(lambda _: has_begun.set() or is_open.wait(60), "put")

        def look(*_):
            join_writer()
            held.extend([checkpoints(tmp_path / "run"), len(list(tmp_path.glob("run/**/optimizer.pt")))])
            is_open.set()
            join_uploads()
            held.append(whole_in(tmp_path / "mirror"))

        sealed = []
        watch(lambda _: sealed.append(whole_in(tmp_path / "mirror")), "write", containing="checkpoint-8")
        callbacks = [on("on_step_end", lambda *_: has_begun.wait(60), 3), on("on_step_end", look, 9)]
        ours = {"background": background}
        job(base, tmp_path, *callbacks, ours=ours, skips=True, max_steps=9, save_total_limit=1)
        return held, sealed[0]

    outcome = ranks.run(1, slow)[0]
    # Beside checkpoint 8 there are its links, and those of the one that is being sent.
    assert outcome.value == ([["checkpoint-8"], 3, [8]], [2])
    assert outcome.logged("[mirror-behind]") == 2
    assert names_in(tmp_path / "run") == ["checkpoint-9", "final_adapter"]


def test_no_two_nodes_probe_the_same_object(base, tmp_path):
    def on_node():
        probed = set()
        watch(lambda path: probed.add(str(path)), containing="probe")
        job(base, tmp_path, backend="ddp", local=str(ranks.rank()), max_steps=2)
        return {path for path in probed if "probe" in os.path.basename(path)}

    first, second = (outcome.value for outcome in ranks.run(2, on_node, ranks_per_node=1))
    assert first and second and first.isdisjoint(second)


def test_nodes_skip_the_same_checkpoints(base, tmp_path):
    def on_node():
        is_open, has_begun = threading.Event(), threading.Event()
        watch(lambda _: has_begun.set() or ranks.rank() == 0 or is_open.wait(60), "put")
        callbacks = [
            on("on_step_end", lambda *_: has_begun.wait(60), 3),
            on("on_step_end", lambda *_: (join_writer(), is_open.set()), 7),
        ]
        job(base, tmp_path, *callbacks, backend="ddp", local=str(ranks.rank()), skips=True, max_steps=7)

    ranks.run(2, on_node, ranks_per_node=1)
    assert whole_in(tmp_path / "mirror") in ([2, 6, 7], [2, 7])


def test_an_absent_store_raises_only_at_the_end_and_the_same_command_mends_it(base, tmp_path, finished):
    url = f"store://me:hunter2@host{tmp_path}/mirror?token=swordfish"

    def leaking(path):
        raise ConnectionError(f"{url} refused the password hunter2")

    goes_away = on("on_step_end", lambda *_: watch(leaking), 3)
    outcome = ranks.refused(1, lambda: job(base, tmp_path, goes_away, url=url), "mirror-behind")[0]
    assert outcome.logged("checkpoint-4 did not reach the mirror") == 1
    assert whole_in(tmp_path / "mirror") == [2]
    oracle.assert_same_lora(tmp_path / "run/final_adapter", finished[1])
    assert ranks.run(1, lambda: job(base, tmp_path, url=url))[0].value[0] == []
    assert whole_in(tmp_path / "mirror") == [2, 6]
    oracle.assert_same_lora(tmp_path / "mirror/final_adapter", finished[1])
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    for secret in ("hunter2", "swordfish"):
        assert secret not in outcome.log and secret.encode() not in written


def test_the_best_is_sent_late_if_need_be_and_is_kept_and_brought(base, tmp_path):
    options = {**FIRST_IS_BEST, "save_total_limit": 1}

    def first():
        down = [True]
        watch(lambda path: down and unreachable(path), containing="checkpoint-2")
        callbacks = [on("on_step_end", lambda *_: down.clear(), 3), on("on_step_end", die, 7)]
        job(base, tmp_path, *callbacks, max_steps=8, **options)

    assert ranks.launch(1, first)[0].logged("checkpoint-2 did not reach") == 1
    assert whole_in(tmp_path / "mirror") == [2, 6]
    shutil.rmtree(tmp_path / "run")
    shutil.copytree(tmp_path / "mirror/checkpoint-6", tmp_path / "lost/mirror/checkpoint-6")
    steps, live = ranks.run(1, lambda: job(base, tmp_path, local="new", max_steps=8, **options))[0].value
    assert (steps, whole_in(tmp_path / "mirror")) == ([7, 8], [2, 8])
    oracle.assert_same_lora(tmp_path / "mirror/checkpoint-2", live)

    outcome = ranks.run(1, lambda: job(base, tmp_path / "lost", max_steps=8, **options))[0]
    assert outcome.logged("The best checkpoint so far is lost") == 1
    assert json.loads((tmp_path / "lost/mirror/final_adapter/safe_save_final.json").read_text())["step"] == 8


def test_the_last_sane_checkpoint_is_sent_and_kept(base, tmp_path):
    def exploding():
        down = [True]
        watch(lambda path: down and unreachable(path), containing="checkpoint-2")
        explode = on("on_step_end", lambda *given: down.clear() or own_slice(given[-1]).mul_(1e25), 4)
        job(base, tmp_path, explode, max_steps=4, save_total_limit=1)

    ranks.run(1, exploding)
    assert whole_in(tmp_path / "mirror") == [2, 4]


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def lead_outside(folder):
    seal = json.loads((folder / "safe_save.json").read_text())
    (folder.parent / "escaped").write_text("x")
    (folder / "safe_save.json").write_text(json.dumps({**seal, "files": {**seal["files"], "../escaped": 1}}))


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: flip(folder / "tokenizer.json"),
        lead_outside,
        pytest.param(lambda folder: flip(folder / "optimizer.pt"), marks=LONG),
        pytest.param(lambda folder: (folder / "scheduler.pt").unlink(), marks=LONG),
        pytest.param(lambda folder: (folder / "safe_save.json").unlink(), marks=LONG),
        pytest.param(lambda folder: (folder / "safe_save.json").write_text("{"), marks=LONG),
    ],
)
def test_damage_in_the_mirror_sends_a_resume_to_the_one_before(base, tmp_path, mirror, finished, damage):
    damage(mirror / "checkpoint-6")
    outcome = ranks.run(1, lambda: job(base, tmp_path, ours={"auto_resume": False}, resume=True))[0]
    assert (outcome.value[0], outcome.logged("checkpoint-6: in the mirror")) == ([5, 6], 1)
    assert names_in(tmp_path / "run") == ["checkpoint-4", "checkpoint-6", "final_adapter"]
    assert whole_in(mirror) == [2, 4, 6]
    oracle.assert_same_lora(mirror / "checkpoint-6", finished[1])


@pytest.mark.parametrize(("kept", "is_broken", "downloads"), [(6, False, 0), (6, True, 1), (2, False, 1)])
def test_the_newest_whole_one_wins_wherever_it_is(base, tmp_path, mirror, kept, is_broken, downloads):
    local = shutil.copytree(mirror / f"checkpoint-{kept}", tmp_path / f"run/checkpoint-{kept}")
    if is_broken:
        flip(local / "optimizer.pt")
    shutil.copytree(local, tmp_path / "run/_safe_save_tmp.elsewhere.1.0.mirror")
    outcome = ranks.run(1, lambda: job(base, tmp_path, max_steps=7))[0]
    assert not list(tmp_path.glob("run/_safe_save_tmp*"))
    assert (outcome.value[0], outcome.logged("Downloading")) == ([7], downloads)


def test_it_never_starts_over_or_goes_back_for_a_mirror_that_fails(base, tmp_path, mirror):
    def cut_off(*kinds):
        watch(unreachable, *kinds)
        job(base, tmp_path)

    ranks.refused(1, cut_off, "storage-failed")
    ranks.refused(1, lambda: cut_off("get"), "storage-failed")
    for path in mirror.glob("*/optimizer.pt"):
        flip(path)
    ranks.refused(1, lambda: job(base, tmp_path), "not-resumable")
    assert names_in(tmp_path / "run") == []


def test_a_mirror_that_cannot_be_used_is_refused_before_the_first_step(base, tmp_path):
    def read_only():
        watch(unreachable, *CHANGES)
        job(base, tmp_path, on("on_step_begin", die))

    ranks.refused(1, read_only, "storage-failed")
    ranks.refused(1, lambda: job(base, tmp_path, url=f"file://{tmp_path}/run"), "bad-argument")


@pytest.mark.parametrize("limit", [None, 2])
def test_only_what_was_uploaded_is_deleted(base, tmp_path, mirror, limit):
    others = [
        "checkpoint-2.bak",
        "checkpoint-best",
        "logs",
        "checkpoint-50",
        "checkpoint-2",
        "checkpoint-7",
        "final_adapter",
    ]
    for name in others:
        (mirror / name).mkdir(exist_ok=True)
        (mirror / name / "mine.txt").write_text("x")
    seal = mirror / "checkpoint-4/safe_save.json"
    seal.write_text(seal.read_text().replace('"complete"', '"writing"'))
    assert ranks.run(1, lambda: job(base, tmp_path, max_steps=7, save_total_limit=limit))[0].value[0] == [7]
    assert names_in(mirror) == sorted([*others, "checkpoint-6"])
    assert whole_in(mirror) == ([6, 7] if limit else [2, 6, 7])
    assert sorted(path.parent.name for path in mirror.rglob("mine.txt")) == sorted(others)


def take_over(folder):
    seal = folder / "safe_save.json"
    seal.write_text(json.dumps({**json.loads(seal.read_text()), "run_id": "another"}))


HARM = {
    "changed": lambda root: flip(root / "run/checkpoint-4/scheduler.pt"),
    "deleted, without links": lambda root: shutil.rmtree(root / "run/checkpoint-4"),
    "dropped by the store": lambda root: (root / "mirror/checkpoint-4/optimizer.pt").unlink(),
    "taken by another job": lambda root: take_over(root / "mirror/checkpoint-4"),
}


@pytest.mark.parametrize("harm", HARM)
def test_a_checkpoint_that_is_harmed_during_its_upload_displaces_none(base, tmp_path, harm):
    def damaged():
        if "without links" in harm:
            failing(os, "link", 1)
        watch(lambda _: HARM[harm](tmp_path), "put", containing="checkpoint-4/scheduler.pt")
        job(base, tmp_path, on("on_step_end", die, 5), save_total_limit=1)

    assert ranks.launch(1, damaged)[0].logged("checkpoint-4 did not reach") == 1
    assert whole_in(tmp_path / "mirror") == [2]


@BOTH_MODES
@pytest.mark.parametrize("auto_resume", [False, True])
def test_sigterm_stops_training_and_waits_for_the_upload_also_when_it_is_passed_on(
    base, tmp_path, background, auto_resume
):
    def terminated():
        is_open = threading.Event()
        watch(lambda _: is_open.wait(60), "put")

        def terminate(*_):
            threading.Timer(0.3, is_open.set).start()
            os.kill(os.getpid(), signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGTERM)

        callbacks = [on("on_step_end", terminate, 5), on("on_step_end", die, 6)]
        job(
            base,
            tmp_path,
            *callbacks,
            ours={"background": background, "auto_resume": auto_resume},
            skips=True,
        )

    assert ranks.launch(1, terminated, limit=30)[0].ending == "killed"
    assert whole_in(tmp_path / "mirror")[-1] == 4 + auto_resume


@needs_newest
def test_the_trainers_checkpoint_on_sigterm_is_mirrored(base, tmp_path):
    def terminate(args, state, control, model):
        os.kill(os.getpid(), signal.SIGTERM)
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):
                thread.function()

    def stopped():
        return job(
            base,
            tmp_path,
            on("on_step_begin", terminate, 2),
            ours={"auto_resume": False},
            enable_jit_checkpoint=True,
        )

    steps, live = ranks.run(1, stopped)[0].value
    assert (steps, names_in(tmp_path / "mirror")) == ([1, 2, 3], ["checkpoint-2", "checkpoint-3"])
    oracle.assert_same_lora(tmp_path / "mirror/checkpoint-3", live)


def test_a_callback_that_exits_at_a_save_loses_nothing(base, tmp_path):
    outcome = ranks.launch(1, lambda: job(base, tmp_path, on("on_save", lambda *_: sys.exit(), 4)))[0]
    assert (outcome.error_type, whole_in(tmp_path / "mirror")) == ("SystemExit", [2, 4])


def test_the_final_adapter_is_mirrored_before_other_callbacks_and_after_their_changes(base, tmp_path):
    def halve(args, state, control, model):
        assert (tmp_path / "mirror/mine/safe_save_final.json").exists()
        with torch.no_grad():
            own_slice(model).mul_(0.5)

    outcome = ranks.run(1, lambda: job(base, tmp_path, on("on_train_end", halve), ours={"subdir": "mine"}))[0]
    oracle.assert_same_lora(tmp_path / "mirror/mine", outcome.value[1])


def test_without_the_guard_and_with_memory_as_the_store(base, tmp_path):
    def unguarded():
        callback = SafeAdapterSave(guard_trainer=False, mirror="memory://bucket/run")
        trainer = build_trainer("single", base, tmp_path / "run", [callback], save_total_limit=1)
        trainer.train()
        fsspec.filesystem("memory").get("/bucket/run/", f"{tmp_path}/copy/", recursive=True)
        return oracle.live_parameters(trainer.model)

    oracle.assert_same_lora(tmp_path / "copy/final_adapter", ranks.run(1, unguarded)[0].value)
    assert whole_in(tmp_path / "copy") == [4]


def test_nodes_send_the_same_best_although_one_does_not_see_it(base, tmp_path):
    scores = iter([2.0, 3.0, 1.0])

    class Scored(Trainer):
        def evaluate(self, *args, **kwargs):
            super().evaluate(*args, **kwargs)
            return {"eval_loss": next(scores)}

    def on_node():
        callback = SafeAdapterSave(mirror=str(tmp_path / "mirror"), timeout=20)
        options = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss", "max_steps": 6}
        train("ddp", base, tmp_path / str(ranks.rank()), [callback], trainer_class=Scored, **options)

    ranks.run(2, on_node, ranks_per_node=1, limit=40)
    sent, own = (tmp_path / folder / "checkpoint-6/rng_state_1.pth" for folder in ("mirror", "1"))
    assert sent.read_bytes() == own.read_bytes()
