"""`Storage`, where the kind of store does not matter. test_stores.py has the rest."""

import contextlib
import random
import string
import traceback

import fsspec
import pytest

from hf_safe_save import SafeSaveError
from hf_safe_save.storage.remote import Storage
from support.stores import Store


def test_a_key_that_leads_outside_is_not_listed(tmp_path):
    fsspec.filesystem("memory").pipe({f"{tmp_path}/{key}": b"x" for key in ("a/../../b", "a/c")})
    assert Storage(f"memory://{tmp_path}").files("a") == {"c": 1}


@pytest.mark.parametrize("operation", [Storage.files, Storage.remove])
def test_a_folder_that_cannot_be_listed_is_not_taken_for_empty(tmp_path, monkeypatch, operation):
    storage = Storage(f"store://{tmp_path}")
    storage.write("a/deep/file", b"x")

    def refuse(kind, path):
        if path.endswith("deep"):
            raise OSError("Socket is closed")

    monkeypatch.setattr(Store, "before", refuse)
    with pytest.raises(SafeSaveError, match="Socket is closed"):
        operation(storage, "a")


@pytest.mark.parametrize("is_lost", [False, True])
def test_it_connects_again_only_if_the_connection_is_lost(tmp_path, monkeypatch, is_lost):
    storage, connections = Storage(f"store://{tmp_path}"), []

    def refuse(kind, _):
        if not connections and (is_lost or kind == "write"):
            raise OSError("Refused")

    monkeypatch.setattr(Store, "before", refuse)
    monkeypatch.setattr(Store, "__init__", lambda self: connections.append(super(Store, self).__init__()))
    with contextlib.nullcontext() if is_lost else pytest.raises(SafeSaveError, match="Refused"):
        storage.write("file", b"x")
    assert (len(connections), (tmp_path / "file").exists()) == (is_lost, is_lost)


def test_the_file_called_last_is_removed_last(tmp_path, monkeypatch):
    storage, removed = Storage(f"store://{tmp_path}"), []
    for name in ("a/1", "a/2", "a/3/1"):
        storage.write(name, b"x")
    monkeypatch.setattr(Store, "before", lambda kind, path: kind == "remove" and removed.append(path))
    storage.remove("a", last="1")
    assert removed == [f"{tmp_path}/a/{name}" for name in ("2", "3/1", "1")]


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
