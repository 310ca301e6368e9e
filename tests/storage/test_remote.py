"""`Storage`, on a local folder, in memory and on a store without rename."""

import random
import string
import traceback

import fsspec
import pytest

from hf_safe_save import SafeSaveError
from hf_safe_save.storage.remote import Storage
from support.stores import Store


@pytest.fixture(params=["", "file://", "memory://", "store://"])
def root(request, tmp_path):
    return f"{request.param}{tmp_path}/remote"


def test_what_is_written_is_listed_read_and_removed(root, tmp_path):
    storage = Storage(root)
    assert (storage.folders(), storage.files("a")) == ([], {})
    (tmp_path / "local").write_bytes(b"12345")
    storage.upload(tmp_path / "local", "a/deep/one [1].bin")
    storage.write("a/empty", b"")
    storage.write("ab/two", b"xy")
    assert (storage.folders(), storage.files("a")) == (["a", "ab"], {"deep/one [1].bin": 5, "empty": 0})
    storage.download("a/deep/one [1].bin", tmp_path / "new/copy")
    assert (tmp_path / "new/copy").read_bytes() == b"12345"
    assert storage.read("ab/two", 2) == b"xy"
    with pytest.raises(SafeSaveError, match="over-limit"):
        storage.read("ab/two", 1)
    for name in ("a/empty", "a", "a"):
        storage.remove(name)
        with pytest.raises(FileNotFoundError):
            storage.read("a/empty", 1)
    assert (storage.folders(), storage.files()) == (["ab"], {"ab/two": 2})


def test_a_name_is_no_pattern_and_does_not_lead_outside(root):
    plain, odd = Storage(f"{root}/run1"), Storage(f"{root}/run[1]")
    for storage in (plain, odd):
        storage.write("checkpoint-1/file", b"x")
    odd.remove("checkpoint-1")
    with pytest.raises(SafeSaveError, match="leads outside"):
        odd.remove("../run1")
    assert (odd.files(), plain.files()) == ({}, {"checkpoint-1/file": 1})


def test_a_key_that_leads_outside_is_not_listed(tmp_path):
    fsspec.filesystem("memory").pipe({f"{tmp_path}/{key}": b"x" for key in ("a/../../b", "a/c")})
    assert Storage(f"memory://{tmp_path}").files("a") == {"c": 1}


def test_a_missing_driver_is_named():
    fsspec.register_implementation("absent", "absentfs.FileSystem", clobber=True, errtxt="Install absentfs")
    with pytest.raises(SafeSaveError, match="Install absentfs"):
        Storage("absent://bucket/run")


def test_no_error_holds_a_secret(monkeypatch):
    rng = random.Random(0)
    for _ in range(200):
        pieces = ["".join(rng.choices(string.ascii_letters, k=8)) for _ in range(4)]
        password = rng.choice(["", "/", "@", ":", "%2F", "?", "#", "+"]).join(pieces[:2])
        url = f"store://me:{password}@host/run?sig={pieces[2]}"
        monkeypatch.setitem(fsspec.config.conf, "store", {"client": {"secret_key": pieces[3]}})

        def refuse(*_, text=f"Denied {url}: {password}, {pieces[2]} and {pieces[3]}"):
            raise PermissionError(text)

        monkeypatch.setattr(Store, "before", refuse)
        with pytest.raises(SafeSaveError, match="store://host/run: It cannot be") as raised:
            Storage(url).folders()
        printed = "".join(traceback.format_exception(raised.value))
        assert not [piece for piece in pieces if piece in printed]
