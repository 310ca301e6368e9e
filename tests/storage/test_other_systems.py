"""Windows' and macOS's rules for files, imitated on Linux. Nothing here has run on those systems."""

import errno
import fcntl
import os
import shutil
import stat
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from hf_safe_save import SafeAdapterSave, SafeSaveError, latest_checkpoint, repair, verify
from hf_safe_save.storage import atomic
from support import oracle, ranks
from support.damage import WEIGHTS
from support.training import checkpoints, train


def in_use(path):
    """Whether this process has `path`, or a file below it, open or mapped."""
    held = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    held += [line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
    return any(f"{name}/".startswith(f"{os.path.realpath(path)}/") for name in held)


def follow_windows(patch):
    """Gives the list of the files that were synced."""
    real = SimpleNamespace(**vars(os))
    synced = []

    def refuse(number):
        raise OSError(number, os.strerror(number))

    def fsync(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            refuse(errno.EBADF)
        synced.append(os.readlink(f"/proc/self/fd/{descriptor}"))

    def open_(path, *args, **kwargs):
        return refuse(errno.EACCES) if os.path.isdir(path) else real.open(path, *args, **kwargs)

    def replace(source, target):
        if in_use(source) or in_use(target) or os.path.isdir(target):
            refuse(errno.EACCES)
        real.replace(source, target)

    def rename(source, target):
        return refuse(errno.EEXIST) if os.path.lexists(target) else replace(source, target)

    def unlink(path):
        return refuse(errno.EACCES) if in_use(path) else real.unlink(path)

    for name, function in {"fsync": fsync, "open": open_, "replace": replace, "rename": rename}.items():
        patch.setattr(os, name, function)
    patch.setattr(os, "unlink", unlink)
    patch.setattr(os, "remove", unlink)
    for name in ("posix_fadvise", "pread", "preadv", "pwrite", "fdatasync", "O_DIRECTORY", "O_NOFOLLOW"):
        patch.delattr(os, name)
    # As on Windows, shutil then removes by path, and folders cannot be swapped.
    patch.setattr("shutil._use_fd_functions", False)
    patch.setattr("shutil._rmtree_impl", shutil._rmtree_unsafe, raising=False)
    patch.setattr("hf_safe_save.storage.atomic.sys", SimpleNamespace(platform="win32"))
    return synced


@pytest.mark.core
@pytest.mark.slow
def test_training_resuming_and_repairing_by_the_rules_of_windows(base, tmp_path):
    run = tmp_path / "run"

    def job():
        synced = follow_windows(pytest.MonkeyPatch())
        options = {
            "save_total_limit": 2,
            "eval_strategy": "steps",
            "eval_steps": 2,
            "label_names": ["labels"],
        }
        train("single", base, run, [SafeAdapterSave(portable=True)], **options)
        # Saves over checkpoint-4 and the final adapter, and deletes the checkpoint that it resumed from.
        options.update(resume=run / "checkpoint-2", max_steps=6)
        trainer = train("single", base, run, [SafeAdapterSave(portable=True)], **options)
        trainer.save_model(str(run / "final_adapter"))
        assert verify(run).proven and latest_checkpoint(run) == str(run / "checkpoint-6")
        (run / "checkpoint-4" / "adapter_config.json").unlink()
        assert repair(run / "checkpoint-4", tmp_path / "repaired").ok
        return oracle.observe(trainer), synced

    (outcome,) = ranks.run(1, job)
    live, synced = outcome.value
    assert checkpoints(run) == ["checkpoint-4", "checkpoint-6"]
    for folder in ("checkpoint-6", "final_adapter"):
        oracle.assert_holds(base, run / folder, live)
    assert str(run / "checkpoint-6/optimizer.pt") in synced
    assert not list(run.rglob("_*"))
    assert not outcome.logged("hf_safe_save WARNING")


def test_a_file_that_a_scanner_has_open_for_a_moment_is_replaced(tmp_path, monkeypatch):
    path = tmp_path / WEIGHTS
    path.write_bytes(b"old")
    follow_windows(monkeypatch)
    with open(path, "rb") as scanner:
        timer = threading.Timer(0.05, scanner.close)
        timer.start()
        atomic.write_bytes(path, b"new")
        timer.join()
    assert path.read_bytes() == b"new"

    monkeypatch.setattr(atomic, "_RENAME_PAUSES", (0,))
    with open(path, "rb"), pytest.raises(PermissionError):
        atomic.write_bytes(path, b"newer")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"new"]


def test_a_junction_goes_and_the_checkpoint_behind_it_stays(tmp_path, monkeypatch):
    (tmp_path / "real").mkdir()
    (tmp_path / "real/trainer_state.json").touch()
    (tmp_path / "junction").symlink_to(tmp_path / "real")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "is_symlink", lambda _: False)
        patch.setattr(os, "lstat", lambda _: SimpleNamespace(st_mode=stat.S_IFDIR, st_reparse_tag=0xA0000003))
        atomic.remove_folder(tmp_path / "junction")
    assert [path.name for path in tmp_path.rglob("*")] == ["real", "trainer_state.json"]


def test_macos_is_told_to_empty_the_drives_cache(tmp_path, monkeypatch):
    commands = []

    def not_on_this_share(descriptor, command):
        commands.append(command)
        raise OSError(errno.ENOTSUP, "Operation not supported")

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", not_on_this_share)
        atomic.write_bytes(tmp_path / WEIGHTS, b"new")
    # The file, then its folder.
    assert commands == [51, 51]
    assert (tmp_path / WEIGHTS).read_bytes() == b"new"


def test_two_adapters_whose_folders_differ_only_in_case_are_refused(tmp_path):
    (tmp_path / "task").mkdir()
    (tmp_path / "Task").symlink_to("task")
    with pytest.raises(SafeSaveError, match="ignores case"), atomic.Transaction() as transaction:
        for name in ("task", "Task"):
            transaction.stage_bytes(tmp_path / name / WEIGHTS, name.encode())
    assert not list((tmp_path / "task").iterdir())
