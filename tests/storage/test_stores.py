"""One suite for every kind of store, with the real drivers and servers on localhost."""

import contextlib
import functools
import itertools
import os
import random
import time
import uuid

import fsspec
import pytest

from hf_safe_save import SafeAdapterSave, SafeSaveError, latest_checkpoint
from hf_safe_save.checkpointing.store import runs
from hf_safe_save.cli import main
from hf_safe_save.storage.remote import Storage, without_secrets
from hf_safe_save.verification.listing import list_run
from support import oracle, ranks, stores
from support.training import on, train

SERVERS = {"hf": stores.hub, "s3": stores.s3, "az": stores.azure, "gs": stores.gcs, "sftp": stores.sftp}
ODD_NAMES = ["one [1].bin", "a*", "100%", "a%20b", "a+b=c&d", "naïve 名", ".hidden", "me@host", "a#b"]
pytestmark = pytest.mark.slow


def kinds(*names):
    in_ci = ("path", "file", "memory", "store", "hf")
    return [pytest.param(name, marks=() if name in in_ci else pytest.mark.exhaustive) for name in names]


@pytest.fixture(scope="module", params=kinds("path", "file", "memory", "store", *SERVERS))
def top(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    here = str(folder) if request.param == "path" else f"{request.param}://{folder}"
    with SERVERS[request.param]() if request.param in SERVERS else contextlib.nullcontext(here) as url:
        yield url


@pytest.fixture
def url(top):
    return f"{top}/{uuid.uuid4().hex}/run"


def only_on(*names):
    return pytest.mark.parametrize("top", kinds(*names), indirect=True)


def in_a_rank(test):
    """Drivers start threads and event loops, which must stay out of the process that forks."""

    def on_localhost(**fixtures):
        other_hosts = stores.stay_on_localhost()
        test(**fixtures)
        assert other_hosts == []

    @functools.wraps(test)
    def forked(**fixtures):
        ranks.run(1, lambda: on_localhost(**fixtures))

    return forked


@in_a_rank
def test_what_is_written_is_listed_read_and_removed(url, tmp_path):
    storage, data = Storage(url), random.randbytes(9 * 2**20)
    (tmp_path / "local").write_bytes(data)
    storage.upload(tmp_path / "local", "a/deep/large")
    storage.write("a/empty", b"")
    storage.write("ab/two", b"what was there before")
    storage.write("ab/two", b"xy")
    assert (storage.folders(), storage.folders("a")) == (["a", "ab"], ["deep"])
    assert storage.files("a") == {"deep/large": len(data), "empty": 0}
    names = ["a/deep/large", "a/empty", "ab/two"]
    storage.side_by_side([functools.partial(storage.download, n, tmp_path / "new" / n) for n in names])
    assert [(tmp_path / "new" / name).read_bytes() for name in names] == [data, b"", b"xy"]
    assert (storage.read("ab/two", 2), storage.read("a/empty", 0)) == (b"xy", b"")
    with pytest.raises(SafeSaveError, match="over-limit"):
        storage.read("ab/two", 1)
    assert storage.read_range("a/deep/large", 3, 11) == data[3:11]
    assert [storage.read_range("ab/two", start, 8) for start in (1, 2, 3)] == [b"y", b"", b""]
    assert storage.modified("ab/two") == (None if "store:" in url else pytest.approx(time.time(), abs=120))
    assert storage.url_of("ab/two") == f"{without_secrets(url)}/ab/two"
    storage.remove("a/empty")
    assert list(storage.files()) == ["a/deep/large", "ab/two"]
    storage.remove("a", last="deep/large")
    assert (storage.folders(), storage.files()) == (["ab"], {"ab/two": 2})


@in_a_rank
def test_what_is_not_there(url, tmp_path):
    storage = Storage(url)
    assert (storage.folders(), storage.files()) == ([], {})
    storage.write("checkpoint-10/file", b"x")
    for name in ("checkpoint-1", "checkpoint-10/fil", "absent/deep/file"):
        storage.remove(name)
        assert (storage.folders(name), storage.files(name)) == ([], {})
        assert (storage.read_range(name, 0, 8), storage.modified(name)) == (b"", None)
        with pytest.raises(FileNotFoundError):
            storage.read(name, 8)
        with pytest.raises(FileNotFoundError):
            storage.download(name, tmp_path / "copy")
    assert (storage.folders("checkpoint-10/file"), storage.files("checkpoint-10/file")) == ([], {})
    assert storage.files() == {"checkpoint-10/file": 1}


@in_a_rank
def test_odd_names(url, tmp_path):
    storage = Storage(url)
    for name in ODD_NAMES:
        (tmp_path / name).write_bytes(name.encode())
        storage.upload(tmp_path / name, f"{name}/{name}")
    assert storage.folders() == sorted(ODD_NAMES)
    for name in ODD_NAMES:
        assert storage.files(name) == {name: len(name.encode())}
        storage.download(f"{name}/{name}", tmp_path / "copy")
        assert storage.read(f"{name}/{name}", 99) == (tmp_path / "copy").read_bytes() == name.encode()
        storage.remove(name)
    assert storage.folders() == []


@in_a_rank
def test_a_name_is_no_pattern_and_does_not_lead_outside(url):
    plain, odd = Storage(f"{url}1"), Storage(f"{url}[1]")
    for storage in (plain, odd):
        storage.write("checkpoint-1/file", b"x")
    odd.remove("checkpoint-1")
    with pytest.raises(SafeSaveError, match="leads outside"):
        odd.remove("../run1")
    assert (odd.files(), plain.files()) == ({}, {"checkpoint-1/file": 1})


@in_a_rank
def test_it_sees_what_another_client_has_changed(url):
    storage, (other, root) = Storage(url), fsspec.core.url_to_fs(url, skip_instance_cache=True)
    storage.write("a/file", b"x")
    assert storage.files() == {"a/file": 1}
    other.pipe_file(f"{root}/a/file", b"longer")
    assert (storage.files(), storage.read("a/file", 9)) == ({"a/file": 6}, b"longer")


def job(base, folder, url, *callbacks, **options):
    ours = [
        SafeAdapterSave(mirror=url, auto_resume=True),
        on("on_step_begin", lambda *_: stores.join_uploads()),
    ]
    return train("single", base, folder, [*ours, *callbacks], tokenizer=False, save_total_limit=2, **options)


@in_a_rank
def test_a_run_goes_on_in_a_new_folder_and_the_commands_read_its_mirror(url, base, tmp_path):
    steps = []
    job(base, tmp_path / "old", url)
    # As in a new process, which a store in memory would not outlast.
    runs._TAKEN.clear()
    counts = on("on_step_end", lambda _, state, *__: steps.append(state.global_step))
    trainer = job(base, tmp_path / "new", url, counts, max_steps=6)
    assert steps == [5, 6]
    listing = list_run(url)
    assert [(row.step, row.verdict.state) for row in listing.rows] == [(4, "sealed"), (6, "sealed")]
    assert listing.final == list_run(str(tmp_path / "new")).final
    assert latest_checkpoint(url) == f"{without_secrets(url)}/checkpoint-6"
    assert [main([command, url]) for command in ("list", "latest", "verify")] == [0, 0, 0]
    storage = Storage(url)
    assert storage.folders() == ["checkpoint-4", "checkpoint-6", "final_adapter"]
    for name in storage.files("final_adapter"):
        storage.download(f"final_adapter/{name}", tmp_path / "copy" / name)
    oracle.assert_same_lora(tmp_path / "copy", oracle.live_parameters(trainer.model))


@only_on("hf", "s3", "az", "gs")
@in_a_rank
def test_a_mistyped_bucket_is_refused_and_not_made(top, base, tmp_path):
    mistyped = f"{top}t"
    with pytest.raises(SafeSaveError, match="storage-failed"):
        job(base, tmp_path, f"{mistyped}/run", on("on_step_begin", lambda *_: os.abort()))
    with pytest.raises(FileNotFoundError):
        fsspec.core.url_to_fs(top)[0].ls(mistyped)


@only_on("s3", "gs")
@in_a_rank
def test_an_object_that_stands_for_a_folder_is_no_file_and_goes_with_it(url):
    storage, (other, root) = Storage(url), fsspec.core.url_to_fs(url)
    # As a cloud's console or a mount makes it.
    other.pipe_file(f"{root}/a/", b"")
    storage.write("a/file", b"x")
    assert (storage.folders(), storage.files()) == (["a"], {"a/file": 1})
    storage.remove("a")
    assert storage.folders() == []


@only_on("hf")
@in_a_rank
def test_the_commands_read_a_hub_repository(top, url, base, tmp_path):
    job(base, tmp_path, url)
    repository = url.replace(top, "hf://me/model")
    assert [row.step for row in list_run(repository).rows] == [2, 4]
    assert latest_checkpoint(repository) == f"{repository}/checkpoint-4"
    assert main(["verify", repository]) == 0


@only_on("sftp")
@in_a_rank
def test_the_connection_drops_at_any_request(url, tmp_path):
    (tmp_path / "local").write_bytes(b"12345")
    storage, other = Storage(url), fsspec.core.url_to_fs(url, skip_instance_cache=True)[0]
    for answered in itertools.count():
        connection = storage._fs
        other.exists(f"/drop-after/{answered}")
        storage.write("a/one", b"x")
        storage.upload(tmp_path / "local", "a/two")
        assert (storage.files(), storage.read("a/one", 1)) == ({"a/one": 1, "a/two": 5}, b"x")
        storage.download("a/two", tmp_path / "copy")
        assert (tmp_path / "copy").read_bytes() == b"12345"
        storage.remove("a")
        assert storage.files() == {}
        if storage._fs is connection:
            break
    other.exists("/drop-after/-1")
    assert answered > 30
