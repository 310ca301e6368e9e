"""`list`, `verify --resumable`, and the commands on a URL or a Hub id."""

import fnmatch
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

import fsspec
import pytest
import safetensors.numpy
import xxhash

from hf_safe_save import SafeAdapterSave, latest_checkpoint, verify
from hf_safe_save.cli import main
from support import damage, ranks
from support.backends import world_of
from support.training import train

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
SEAL, STATE, RECORD = "safe_save.json", "trainer_state.json", "safe_save_final.json"


@pytest.fixture
def command(capsys):
    def run(*words):
        capsys.readouterr()
        code = main([str(word) for word in words])
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def listed(command):
    def run(path):
        code, out, err = command("list", path, "--json")
        assert (code, err) == (0, "")
        return json.loads(out, parse_constant=pytest.fail)

    return run


def edit(path, **fields):
    path.write_text(json.dumps({**json.loads(path.read_text()), **fields}))


@pytest.fixture
def run(tmp_path):
    """Sealed checkpoints of steps 2, 4 and 6. The second is the best by its accuracy, and not by its loss."""
    log = []
    for sequence, (step, accuracy) in enumerate([(2, 0.5), (4, 0.75), (6, 0.25)], 1):
        folder = tmp_path / f"run/checkpoint-{step}"
        shutil.copytree(FIXTURES / "checkpoint_v2/checkpoint-2", folder)
        log += [{"loss": 1 / step, "step": step}, {"eval_loss": 8 - step, "eval_acc": accuracy, "step": step}]
        best = {"best_model_checkpoint": f"/gone/checkpoint-{min(step, 4)}", "best_metric": 0.75}
        edit(folder / STATE, global_step=step, log_history=log, **best)
        seal, state = json.loads((folder / SEAL).read_text()), (folder / STATE).read_bytes()
        seal["files"][STATE], seal["digests"][STATE] = len(state), xxhash.xxh3_64_hexdigest(state)
        edit(folder / SEAL, **{**seal, "step": step, "sequence": sequence})
    final = shutil.copytree(FIXTURES / "final_v1", tmp_path / "run/final_adapter")
    for name in (damage.WEIGHTS, damage.CONFIG):
        shutil.copy(folder / name, final)
    edit(final / RECORD, step=4, last_step=6, adapters={".": seal["adapters"][0]["digest"]})
    return tmp_path / "run"


def column(document, name):
    return [row[name] for row in document["checkpoints"]]


def marked(document, name="resume"):
    return next((row["folder"] for row in document["checkpoints"] if row[name]), None)


def flip(path):
    data = bytearray(path.read_bytes())
    data[-3] ^= 1
    path.write_bytes(data)


def test_list_shows_every_column_and_writes_nothing(command, listed, run):
    os.utime(run / "checkpoint-2" / SEAL, (1e9, 1e9))
    before, document = damage.snapshot(run), listed(run)
    assert column(document, "step") == [2, 4, 6]
    assert column(document, "state") == ["sealed"] * 3
    assert column(document, "loss") == [1 / 2, 1 / 4, 1 / 6]
    assert column(document, "evaluation")[1] == {"eval_loss": 4, "eval_acc": 0.75}
    assert column(document, "size")[0] == sum(path.stat().st_size for path in run.glob("checkpoint-2/*"))
    assert column(document, "time")[0] == "2001-09-09T01:46:40+00:00"
    assert (marked(document, "best"), marked(document)) == ("checkpoint-4", "checkpoint-6")
    assert (document["metric"], document["final_adapter"]["step"]) == ("eval_acc", 4)
    head, _, best, last, _, final, caveat = command("list", run)[1].splitlines()
    assert head.split()[-1] == "eval_acc"
    assert best.split()[-3:] == ["0.25", "0.75", "best"] and last.endswith("resume")
    assert final == "final_adapter/ holds step 4, the best." and "No tensors were read" in caveat
    assert damage.snapshot(run) == before
    section = (ROOT / "docs/reference/cli.md").read_text().partition("## `list`")[2].partition("\n## ")[0]
    fields = {*document, *document["checkpoints"][0], *document["final_adapter"]}
    assert [name for name in fields if f"`{name}`" not in section] == []


def test_list_reads_no_tensors(listed, run):
    flip(run / "checkpoint-6" / damage.WEIGHTS)
    assert (marked(listed(run)), listed(run)["tensors_read"]) == ("checkpoint-6", False)
    assert latest_checkpoint(run) == str(run / "checkpoint-4")


@pytest.mark.parametrize(("scale", "state", "taken"), [(1, "sealed", 6), (2, "damaged", 4)])
def test_list_and_latest_agree_on_weights_that_were_saved_again(listed, run, scale, state, taken):
    weights = run / "checkpoint-6" / damage.WEIGHTS
    tensors = {key: value * scale for key, value in safetensors.numpy.load(weights.read_bytes()).items()}
    safetensors.numpy.save_file(tensors, weights, metadata={"format": "pt", "by": "another tool"})
    document = listed(run)
    assert (column(document, "state")[-1], document["tensors_read"]) == (state, True)
    assert str(run / marked(document)) == latest_checkpoint(run) == str(run / f"checkpoint-{taken}")


def test_the_log_of_another_run_gives_no_checkpoint_its_loss(listed, run):
    edit(run / "checkpoint-4" / STATE, log_history=[{"loss": 7.5, "step": 2}, {"loss": 7.25, "step": 4}])
    assert column(listed(run), "loss") == [1 / 2, 7.25, 1 / 6]


def with_adapter(**fields):
    def change(folder):
        edit(folder / SEAL, adapters=[{**json.loads((folder / SEAL).read_text())["adapters"][0], **fields}])

    return change


STATES = {
    "unfinished": lambda folder: edit(folder / SEAL, state="writing"),
    "unsealed": lambda folder: edit(folder / SEAL, state="saved"),
    "damaged": lambda folder: (folder / SEAL).write_text("\x1b[31m"),
    "weights-only": lambda folder: (folder / "optimizer.pt").unlink(),
    "exploded": with_adapter(exploded=True),
}


@pytest.mark.parametrize("state", STATES)
def test_states(command, listed, run, state):
    STATES[state](run / "checkpoint-6")
    document = listed(run)
    assert (column(document, "state")[-1], marked(document)) == (state, "checkpoint-4")
    assert column(document, "reason")[-1] in command("list", run)[1]


def test_the_order_is_that_of_saving_and_a_replaced_checkpoint_counts(listed, run):
    edit(run / "checkpoint-2" / SEAL, sequence=9)
    shutil.copytree(run / "checkpoint-2", run / "_replaced/checkpoint-2")
    edit(run / "checkpoint-2" / SEAL, sequence=10, state="writing")
    for path in (run, run.as_uri()):
        assert column(listed(path), "step") == [4, 6, 2, 2]
        assert marked(listed(path)) == "_replaced/checkpoint-2"
        assert latest_checkpoint(path) == f"{path}/_replaced/checkpoint-2"


def test_a_loss_that_is_not_finite_stays_json_and_an_older_metric_says_its_step(command, listed, run):
    log = [{"eval_acc": 0.75, "step": 4}, {"loss": math.nan, "step": 6}]
    edit(run / "checkpoint-6" / STATE, log_history=log)
    assert (column(listed(run), "loss")[-1], column(listed(run), "evaluated_step")[-1]) == ("nan", 4)
    assert "0.75 (step 4)" in command("list", run)[1]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda record: edit(record, adapters={".": "0" * 16}), "other weights were saved over it"),
        (lambda record: edit(record, format_version=3), "Upgrade"),
        (lambda record: edit(record, adapters={"../checkpoint-2": "0"}), "leads outside"),
        (lambda record: edit(record, holds=None), "unreadable"),
        (lambda record: record.write_text("[]"), "unreadable"),
        (Path.unlink, "it has no"),
    ],
)
def test_a_final_adapter_of_unknown_step(listed, run, change, reason):
    change(run / "final_adapter" / RECORD)
    final = listed(run)["final_adapter"]
    assert final["step"] is None and reason in final["reason"]


def test_the_stored_record_opens_under_any_name(listed, tmp_path):
    shutil.copytree(FIXTURES / "final_v1", tmp_path / "lora")
    final = listed(tmp_path.as_uri())["final_adapter"]
    assert final == {"folder": "lora", "step": 2, "holds": "best", "reason": None}


def test_list_of_nothing(command, tmp_path):
    code, out, _ = command("list", tmp_path)
    assert code == 0 and "has no checkpoints" in out
    assert [command("list", path)[0] for path in (tmp_path / "no", "", (tmp_path / "no").as_uri())] == [2] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("single", {}),
        ("single", None),
        pytest.param("single", {"portable": True, "subdir": "lora"}, marks=pytest.mark.exhaustive),
        pytest.param("zero3", {"portable": True}, marks=pytest.mark.exhaustive),
        pytest.param("zero3", {}, marks=pytest.mark.exhaustive),
        pytest.param("zero3", None, marks=pytest.mark.exhaustive),
    ],
)
def test_list_marks_what_latest_takes_whichever_file_is_lost_or_cut(listed, base, tmp_path, backend, options):
    callbacks = [] if options is None else [SafeAdapterSave(**options)]
    logs = {"logging_strategy": "steps", "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2}

    def job():
        return train(backend, base, tmp_path, callbacks, metric_for_best_model="loss", **logs).state

    state = ranks.run(world_of(backend), job)[0].value
    document = listed(tmp_path)
    for name, found in [("loss", column(document, "loss")), ("eval_loss", column(document, "evaluation"))]:
        logged = [entry[name] for entry in state.log_history if name in entry and entry["step"] % 2 == 0]
        assert found == (logged if name == "loss" else [{name: value} for value in logged])
    assert marked(document, "best") == Path(state.best_model_checkpoint).name
    assert options is None or document["final_adapter"]["step"] == 4
    differing = []
    for path in [path for path in (tmp_path / "checkpoint-4").rglob("*") if path.is_file()]:
        data = path.read_bytes()
        for harm in (Path.unlink, lambda path, data=data: path.write_bytes(data[: len(data) // 2])):
            harm(path)
            if str(tmp_path / marked(listed(tmp_path))) != latest_checkpoint(tmp_path):
                differing.append((path.name, path.exists()))
            path.write_bytes(data)
    assert differing == []


def test_verify_resumable(command, run):
    assert command("verify", "--resumable", run, run / "checkpoint-2")[0] == 0
    for step in (2, 4):
        (run / f"checkpoint-{step}/optimizer.pt").unlink()
    assert command("verify", "--resumable", run)[0] == 0
    flip(run / "checkpoint-6/optimizer.pt")
    for path in (run, run / "checkpoint-2", run / "final_adapter", run.as_uri()):
        assert command("verify", path)[0] == 0
        code, out, err = command("verify", "--resumable", path, "--json")
        assert code == json.loads(out)["exit_code"] == 1
        assert err == f"{path} has no checkpoint that can be resumed.\n"
    assert command("verify", "--resumable", run / "nowhere")[0] == 2


@pytest.fixture(params=["file", "memory"])
def upload(request, tmp_path, monkeypatch):
    """Gives the URL of a copy of a folder. No download may be left behind."""
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    memory = fsspec.filesystem("memory")

    def put(folder):
        if request.param == "file":
            return folder.as_uri()
        memory.put(str(folder), f"/{tmp_path.name}/run", recursive=True)
        return f"memory://{tmp_path.name}/run"

    yield put
    memory.store.clear()
    assert list(scratch.iterdir()) == []


def test_a_url_gives_what_the_folder_gives(command, listed, run, upload):
    flip(run / "checkpoint-6" / damage.WEIGHTS)
    url = upload(run)
    here, there = listed(run), listed(url)
    assert all(abs(datetime.fromisoformat(t).timestamp() - time.time()) < 600 for t in column(there, "time"))
    for row in here["checkpoints"] + there["checkpoints"]:
        del row["time"]
    assert there == {**here, "path": url}
    assert command("latest", url + "/")[:2] == (0, f"{url}/checkpoint-4\n")
    for inside in ("", "/checkpoint-4", "/checkpoint-6", f"/checkpoint-6/{damage.WEIGHTS}", "/final_adapter"):
        local, remote = verify(f"{run}{inside}"), verify(url + inside)
        assert (remote.path, remote.ok, remote.resumable) == (url + inside, local.ok, local.resumable)
        assert [part.path for part in remote.parts] == [p.path.replace(str(run), url) for p in local.parts]
        assert [f.code for f in remote.findings] == [f.code for f in local.findings]
        assert "scratch" not in damage.told(remote) and "hf-safe-save repair" not in damage.told(remote)
    assert [command("verify", url + inside)[0] for inside in ("", "/checkpoint-4", "/no", "/no.bin")] == [
        1,
        0,
        2,
        2,
    ]


def test_at_a_url_only_a_checkpoint_with_its_seal_and_all_its_files_counts(command, listed, run, upload):
    (run / "checkpoint-6" / SEAL).unlink()
    edit(run / "checkpoint-4" / SEAL, state="writing")
    (run / "checkpoint-2" / damage.CONFIG).unlink()
    url = upload(run)
    code, out, err = command("latest", url)
    assert (code, out, len(err.splitlines())) == (1, "", 4)
    assert marked(listed(url)) is None
    assert "No checkpoint can be resumed" in command("list", url)[1]


def test_accelerates_states_are_listed_as_such(command, listed, run, upload):
    def body():
        import torch
        from accelerate import Accelerator

        accelerator, model = Accelerator(cpu=True), torch.nn.Linear(2, 2)
        accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        for step in (8, 10, 12):
            accelerator.save_state(run / f"checkpoint-{step}")

    ranks.run(1, body)
    # Rank 0 was killed after another rank had finished.
    (run / "checkpoint-10/random_states_0.pkl").rename(run / "checkpoint-10/random_states_1.pkl")
    shutil.copy(run / "checkpoint-8/random_states_0.pkl", run / "checkpoint-2")
    edit(run / "checkpoint-2" / SEAL, state="writing")
    for name in (SEAL, STATE):
        (run / "checkpoint-4" / name).unlink()
    for path in (run, upload(run)):
        document = listed(path)
        assert dict(zip(column(document, "step"), column(document, "state"), strict=True)) == {
            **dict.fromkeys([2, 4, 10], "unfinished"),
            **dict.fromkeys([8, 12], "accelerate"),
            6: "sealed",
        }
        assert marked(document) == "checkpoint-6"
        assert all(row["time"] for row in document["checkpoints"] if row["state"] == "accelerate")
    for name in ("checkpoint-2", "checkpoint-4", "checkpoint-6", "checkpoint-10", "final_adapter"):
        shutil.rmtree(run / name)
    out = command("list", run)[1]
    assert out.count("accelerator.load_state") == 2 and "No checkpoint can be resumed by a Trainer." in out
    code, _, err = command("latest", run)
    assert (code, err.splitlines()[0]) == (1, f"{run} has no checkpoint that a Trainer can resume.")
    assert damage.codes(verify(run)) == {"not-an-adapter"}


def test_the_best_is_known_behind_a_state_of_accelerate(listed, run):
    (run / "checkpoint-8").mkdir()
    (run / "checkpoint-8/random_states_0.pkl").write_text("state")
    assert marked(listed(run), "best") == "checkpoint-4"


def test_a_copy_that_does_not_fit_is_not_begun(run, monkeypatch):
    usage = shutil.disk_usage(run)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100))
    assert "set TMPDIR" in damage.told(verify(run.as_uri()))


@pytest.mark.parametrize("word", ["verify", "latest", "list"])
def test_a_missing_driver_is_named_and_a_password_is_not(command, word):
    fsspec.register_implementation("lacking", "no_such.Driver", errtxt="Install lackfs", clobber=True)
    code, out, err = command(word, "lacking://user:hunter22@place/run?token=abcdef")
    assert code == 2 and "Install lackfs" in out + err
    assert "hunter22" not in out + err and "abcdef" not in out + err


def test_a_hub_id_from_the_cache_and_a_local_path_that_wins(run, tmp_path):
    repository, commit = tmp_path / "cache/models--someone--tuned", "a" * 40
    for folder in ("refs", "blobs", f"snapshots/{commit}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    for name in (damage.WEIGHTS, damage.CONFIG):
        shutil.copy(run / "final_adapter" / name, repository / "blobs" / f"of-{name}")
        (repository / "snapshots" / commit / name).symlink_to(f"../../blobs/of-{name}")
    shutil.copytree(repository, repository.with_name("models--run--checkpoint-6"), symlinks=True)
    environment = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(repository.parent), "PYTHONPATH": str(ROOT)}
    ids = ["someone/tuned", "run/checkpoint-6", "someone/absent"]
    done = subprocess.run(
        [sys.executable, "-m", "hf_safe_save", "verify", "--json", *ids],
        env={**os.environ, **environment},
        cwd=tmp_path,
        capture_output=True,
    )
    cached, local, absent = reports = json.loads(done.stdout)["reports"]
    assert [report["path"] for report in reports] == ids
    assert (cached["status"], cached["proven"], cached["resumable"]) == ("sound", True, None)
    assert local["resumable"] is True
    assert absent["status"] == "unchecked" and "the Hub did not give" in absent["findings"][0]["message"]


def test_of_a_repository_only_adapters_and_their_checkpoints_are_downloaded(run, tmp_path, monkeypatch):
    remote, cache = run / "final_adapter", tmp_path / "cache"
    shutil.copytree(run / "checkpoint-6", remote / "last-checkpoint")
    (remote / "model-00001-of-00002.safetensors").write_text("gigabytes")

    def snapshot_download(repository, allow_patterns):
        for name in (path.relative_to(remote).as_posix() for path in remote.rglob("*") if path.is_file()):
            if any(fnmatch.fnmatch(name, pattern) for pattern in allow_patterns):
                (cache / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(remote / name, cache / name)
        return str(cache)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    parts = verify("someone/tuned").parts
    assert [(part.path, part.ok, part.resumable) for part in parts] == [
        ("someone/tuned", True, None),
        ("someone/tuned/last-checkpoint", True, True),
    ]
    assert not list(cache.glob("model*"))
    for folder in (cache, remote):
        shutil.rmtree(folder)
        folder.mkdir()
    (remote / "README.md").write_text("A LoRA of another library.")
    assert damage.codes(verify("someone/tuned")) == {"not-an-adapter"}
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("It asked the Hub"))
    for mistyped in ("outputs", "./someone/tuned", "a/b/c", Path("someone/tuned")):
        assert damage.codes(verify(mistyped)) == {"cannot-check"}


def test_list_of_one_checkpoint_points_to_the_folder_above(command, tmp_path):
    (tmp_path / "checkpoint-4").mkdir()
    code, _, err = command("list", tmp_path / "checkpoint-4")
    assert code == 2 and "the folder above" in err
