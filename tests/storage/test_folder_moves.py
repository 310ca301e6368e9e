"""Moving folders on a mount that renames files only, as gcsfuse does."""

import errno
import os
import shutil

import pytest

from hf_safe_save import SafeAdapterSave, verify
from hf_safe_save.storage import atomic
from support import ranks
from support.faults import failing
from support.training import checkpoints, train

MOVES = {
    "move": atomic.move_folder,
    "commit": lambda source, target: atomic.commit_folder(source, target, last="safe_save.json"),
}
each_move = pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)


def refuse_folder_renames(patch, number):
    def rename(*_):
        raise OSError(number, os.strerror(number))

    patch.setattr(os, "rename", rename)
    patch.setattr(atomic, "_RENAME_PAUSES", ())


def contents(folder):
    return {str(p.relative_to(folder)): p.is_dir() or p.read_bytes() for p in folder.rglob("*")}


@pytest.fixture
def source(tmp_path):
    for folder in ("deep", "empty"):
        (tmp_path / "source" / folder).mkdir(parents=True)
    for name in ("deep/weights", "trainer_state.json", "safe_save.json"):
        (tmp_path / "source" / name).write_text(name)
    return tmp_path / "source"


@each_move
@pytest.mark.parametrize("reason", ["EMFILE", "EIO", "EACCES", "EBUSY", "ENOTEMPTY", "ENOENT", "ENOSYS"])
def test_any_refusal_leads_to_a_copy(source, tmp_path, monkeypatch, move, reason):
    before = contents(source)
    refuse_folder_renames(monkeypatch, getattr(errno, reason))
    move(source, tmp_path / "target")
    assert (contents(tmp_path / "target"), source.exists()) == (before, False)


@each_move
@pytest.mark.parametrize("files_that_fit", range(3))
def test_nothing_is_lost_if_the_copy_fails_too(source, tmp_path, monkeypatch, move, files_that_fit):
    before, target, room = contents(source), tmp_path / "target", [None] * files_that_fit
    refuse_folder_renames(monkeypatch, errno.EMFILE)

    def open_until_full(path, mode, **options):
        if mode == "xb":
            if not room:
                raise OSError(errno.ENOSPC, "Full")
            room.pop()
        return open(path, mode, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Full"):
        patch.setattr(atomic, "open", open_until_full, raising=False)
        move(source, target)
    assert contents(source) == before
    assert not [path for path in target.rglob("*") if path.is_file()]
    move(source, target)
    assert contents(target) == before


def test_a_link_is_moved_as_a_link(source, tmp_path, monkeypatch):
    (source / "link").symlink_to("deep")
    refuse_folder_renames(monkeypatch, errno.EMFILE)
    atomic.move_folder(source, tmp_path / "target")
    assert os.readlink(tmp_path / "target/link") == "deep"


def test_a_move_that_cannot_be_right_still_raises_and_changes_nothing(source, tmp_path):
    shutil.copytree(source, tmp_path / "taken")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError):
        atomic.move_folder(source, tmp_path / "taken")
    for move in MOVES.values():
        with pytest.raises(FileNotFoundError):
            move(tmp_path / "absent", tmp_path / "target")
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_run_replaces_its_checkpoints_and_ends_with_a_final_adapter(base, tmp_path):
    def twice():
        failing(os, "rename", errno.EMFILE, when=lambda source, _: os.path.isdir(source))
        for _ in range(2):
            train("single", base, tmp_path, [SafeAdapterSave()])

    ranks.run(1, twice)
    assert sorted(os.listdir(tmp_path)) == ["_earlier", *checkpoints(tmp_path), "final_adapter"]
    assert verify(tmp_path).ok
