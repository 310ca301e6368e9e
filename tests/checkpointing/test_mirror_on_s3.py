"""The mirror through s3fs, on moto. Only ranks open it, as the event loop of fsspec survives no fork."""

import importlib
import itertools
import os
import shutil
import signal

import fsspec
import pytest

from hf_safe_save import SafeAdapterSave, latest_checkpoint
from hf_safe_save.cli import main
from hf_safe_save.verification.listing import list_run
from support import oracle, ranks
from support.stores import join_uploads, s3_server, whole_in
from support.training import on, train

pytestmark = pytest.mark.exhaustive


@pytest.fixture
def server():
    with s3_server() as process:
        importlib.import_module("s3fs")
        ranks.run(1, lambda: fsspec.filesystem("s3").mkdir("bucket"))
        yield process


def job(base, folder, *callbacks, backend="single", url="s3://bucket/run", **options):
    ours = SafeAdapterSave(mirror=url, auto_resume=True)
    everyone = [ours, on("on_step_begin", lambda *_: join_uploads()), *callbacks]
    trainer = train(backend, base, folder, everyone, **{"save_total_limit": 1, **options})
    return oracle.live_parameters(trainer.model)


def copy_of(url, folder):
    ranks.run(1, lambda: fsspec.filesystem("s3").get(f"{url}/", f"{folder}/", recursive=True))
    return folder


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def test_zero3_goes_on_without_its_folder_to_the_weights_of_an_unbroken_run(base, tmp_path, server):
    unbroken = ranks.run(2, lambda: oracle.live_parameters(train("zero3", base, tmp_path / "stock").model))
    ranks.launch(2, lambda: job(base, tmp_path / "run", on("on_step_end", die, 3), backend="zero3"), grace=5)
    shutil.rmtree(tmp_path / "run")
    outcome = ranks.run(2, lambda: job(base, tmp_path / "run", backend="zero3"))[0]
    assert outcome.logged("Downloading checkpoint-2 from the mirror") == 1
    copy = copy_of("s3://bucket/run", tmp_path / "copy")
    assert (sorted(os.listdir(copy)), whole_in(copy)) == (["checkpoint-4", "final_adapter"], [4])
    oracle.assert_same_lora(copy / "final_adapter", unbroken[0].value)


@pytest.mark.parametrize("first", range(3))
def test_a_kill_at_any_request_that_changes_the_bucket(base, tmp_path, server, first):
    def killed(place, url):
        s3, count = fsspec.get_filesystem_class("s3"), itertools.count()
        call = s3._call_s3

        async def counted(self, method, *args, **kwargs):
            if method.startswith(("put", "delete")) and next(count) == place:
                die()
            return await call(self, method, *args, **kwargs)

        s3._call_s3 = counted
        job(base, tmp_path / f"{place}/old", url=url, tokenizer=False)

    live, newest = ranks.run(1, lambda: job(base, tmp_path / "run", tokenizer=False))[0].value, [0]
    for place in itertools.count(first, 3):
        url, root = f"s3://bucket/{place}", tmp_path / str(place)
        if ranks.launch(1, lambda: killed(place, url))[0].ending != "killed":  # noqa: B023
            break

        def look_and_resume(url=url, root=root):
            if (s3 := fsspec.filesystem("s3")).exists(url):
                s3.get(f"{url}/", f"{root}/copy/", recursive=True)
            job(base, root / "new", url=url, tokenizer=False)

        outcome = ranks.run(1, look_and_resume)[0]
        newest.append(max(whole_in(root / "copy"), default=0))
        assert outcome.logged(f"Resuming from {root}/new/checkpoint-{newest[-1]}") == (newest[-1] > 0)
        oracle.assert_same_lora(root / "new/final_adapter", live)
    assert newest == sorted(newest)
    assert set(newest) == {0, 2, 4}


def test_the_server_stops_in_mid_run(base, tmp_path, server):
    stop = on("on_step_end", lambda *_: os.kill(server.pid, signal.SIGKILL), 3)
    outcome = ranks.refused(1, lambda: job(base, tmp_path, stop, max_steps=6), "mirror-behind")[0]
    assert outcome.logged("checkpoint-4 did not reach") == 1
    assert not outcome.logged("dummy-secret")
    assert (sorted(os.listdir(tmp_path)), whole_in(tmp_path)) == (["checkpoint-6", "final_adapter"], [6])
    ranks.refused(1, lambda: job(base, tmp_path / "new"), "storage-failed")


def test_the_commands_read_the_bucket(base, tmp_path, server):
    url = "s3://bucket/run"
    logs = {"logging_strategy": "steps", "logging_steps": 1}
    ranks.run(1, lambda: job(base, tmp_path, save_total_limit=2, **logs))

    def ask():
        here, there = list_run(str(tmp_path)), list_run(url)
        assert [(r.step, r.verdict.state, r.metrics.loss, r.is_resumed) for r in there.rows] == [
            (r.step, "sealed", r.metrics.loss, r.step == 4) for r in here.rows
        ]
        assert all(row.time and row.metrics.loss for row in there.rows) and there.final == here.final
        assert latest_checkpoint(url) == f"{url}/checkpoint-4"
        assert main(["verify", "--resumable", "--strict", url]) == 0
        s3, name = fsspec.filesystem("s3"), f"{url}/checkpoint-4/adapter_model.safetensors"
        s3.pipe_file(name, s3.cat_file(name)[:-4] + b"oops")
        assert latest_checkpoint(url) == f"{url}/checkpoint-2"
        return [main(["verify", path]) for path in (url, name, f"{url}/checkpoint-2", "s3://absent/run")]

    assert ranks.run(1, ask)[0].value == [1, 1, 0, 2]
