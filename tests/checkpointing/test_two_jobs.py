"""Jobs that share an output_dir, as real processes."""

import errno
import fcntl
import itertools
import multiprocessing
import os
import sys
import time
from types import SimpleNamespace

import pytest
import torch

from hf_safe_save import SafeAdapterSave, latest_checkpoint, verify
from hf_safe_save.formats.seal import read_seal
from hf_safe_save.storage import locks
from hf_safe_save.verification import status as listing
from support import oracle, ranks
from support.faults import failing
from support.processes import running
from support.training import checkpoints, on, train
from support.writer import join_writer


def job(base, folder, *callbacks, **options):
    return oracle.observe(train("single", base, folder, [SafeAdapterSave(), *callbacks], **options))


def stalling(base, folder, **options):
    """A job that stalls at step 4 between its adapter and its optimizer's state."""

    def body(pause):
        real = torch.save

        def save(value, file, *args, **kwargs):
            if str(file).endswith("checkpoint-4/optimizer.pt"):
                pause()
            real(value, file, *args, **kwargs)

        torch.save = save
        return job(base, folder, learning_rate=0.5, **options)

    return running(body)


@pytest.mark.core
def test_a_job_that_is_overtaken_in_its_save_raises_and_no_mixture_resumes(base, tmp_path):
    with stalling(base, tmp_path, save_total_limit=1) as finish:
        (second,) = ranks.run(1, lambda: job(base, tmp_path, save_steps=4, save_total_limit=1))
        first = finish()
    assert second.logged("[folder-in-use]") == second.logged("Another job (process ") == 1
    assert first.codes == ("folder-in-use",)
    oracle.assert_holds(base, tmp_path / "checkpoint-4", second.value)
    assert verify(tmp_path / "checkpoint-4").resumable is False
    # The second job's limit spared the first's checkpoint.
    assert latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-2")
    assert not list(tmp_path.glob("_*"))


def test_a_job_that_comes_to_a_save_in_progress_raises_and_leaves_it(base, tmp_path):
    def waiting(pause):
        return job(base, tmp_path, on("on_step_end", pause, step=3), save_steps=4)

    with running(waiting) as finish_early, stalling(base, tmp_path) as finish_stalled:
        assert finish_early().codes == ("folder-in-use",)
        assert finish_stalled().ending == "returned"
    report = verify(tmp_path / "checkpoint-4")
    assert (report.findings, report.resumable) == ((), True)


def test_a_job_that_was_killed_in_its_save_is_no_second_job_nor_is_the_same_process(base, tmp_path):
    def killed():
        def die(*_):
            # As a data loader's worker, this outlives its trainer.
            if os.fork() == 0:
                while not (tmp_path / "done").exists() and time.monotonic() < deadline:
                    time.sleep(0.05)
            os._exit(9)

        deadline = time.monotonic() + 60
        job(base, tmp_path, on("on_save", die, step=4))

    ranks.launch(1, killed)
    assert len(list(tmp_path.glob("_safe_save_job.*"))) == 1
    (again,) = ranks.run(1, lambda: [job(base, tmp_path, resume=True), job(base, tmp_path)])
    (tmp_path / "done").touch()
    assert not again.logged("folder-in-use")
    assert [path.name for path in tmp_path.glob("_*")] == ["_earlier"]


@pytest.mark.parametrize("refusal", [errno.EAGAIN, errno.ENOLCK])
def test_locks_that_outlive_their_job_or_do_not_work_block_nothing(base, tmp_path, refusal):
    """As on NFS after a machine has crashed, and on a mount without locks."""
    locks.lock_file(tmp_path, "dead").write_text("process 1 on a machine that is gone")

    def restart():
        failing(fcntl, "lockf", refusal)
        return job(base, tmp_path, max_steps=2)

    (outcome,) = ranks.run(1, restart)
    assert outcome.logged("a machine that is gone") == (refusal == errno.EAGAIN)
    assert checkpoints(tmp_path) == ["checkpoint-2"]


def test_the_locks_of_windows(tmp_path, monkeypatch):
    """A stand-in for msvcrt, whose lock starts at the file's position and is refused with EACCES."""
    locked = set()

    def locking(descriptor, mode, count):
        place = os.fstat(descriptor).st_ino, os.lseek(descriptor, 0, os.SEEK_CUR)
        assert (mode, count, place[1] > 1000) == ("without waiting", 1, True)
        if place in locked:
            raise OSError(errno.EACCES, "locked")
        locked.add(place)

    monkeypatch.setitem(sys.modules, "msvcrt", SimpleNamespace(LK_NBLCK="without waiting", locking=locking))
    monkeypatch.setitem(sys.modules, "fcntl", None)
    monkeypatch.setattr(locks, "sys", SimpleNamespace(platform="win32"))
    locks.announce(tmp_path, "run")
    assert locks.running_jobs(tmp_path) == {}
    with monkeypatch.context() as another_process:
        another_process.setattr(locks, "_HELD", {})
        assert list(locks.running_jobs(tmp_path)) == ["run"]
    locks.withdraw("run")
    assert not list(tmp_path.iterdir())


def test_a_save_does_not_read_the_checkpoints_beside_it(base, tmp_path):
    def counted():
        read, counts = [], []
        listing.read_seal = lambda path: (read.append(path), read_seal(path))[1]
        counter = on("on_step_end", lambda *_: (join_writer(), counts.append(len(read))))
        job(base, tmp_path, counter, save_steps=1, max_steps=6)
        return {after - before for before, after in itertools.pairwise(counts[1:])}

    assert len(ranks.run(1, counted)[0].value) == 1
    assert [read_seal(tmp_path / f"checkpoint-{step}").sequence for step in range(1, 7)] == [1, 2, 3, 4, 5, 6]


def test_a_job_that_dies_in_its_save_after_its_restart_began_does_not_block_it(base, tmp_path):
    def body():
        here, there = multiprocessing.Pipe()
        if (old := os.fork()) == 0:
            waiting = on("on_step_end", lambda *_: (there.send("running"), there.recv()), 1)
            torch.save = lambda *_, **__: os._exit(1)
            job(base, tmp_path, waiting)
        here.recv()
        return job(base, tmp_path, on("on_step_end", lambda *_: (here.send("die"), os.waitpid(old, 0)), 1))

    oracle.assert_holds(base, tmp_path / "checkpoint-4", ranks.run(1, body)[0].value)
