"""A job that stays alive beside the test."""

import contextlib
import multiprocessing
from types import SimpleNamespace

from support import ranks


@contextlib.contextmanager
def running(body):
    """Runs `body(pause)` in another process, up to its pause. Gives a function that lets it end."""
    here, there = multiprocessing.Pipe()

    def pause(*_):
        there.send("paused")
        there.recv()

    def finish():
        here.send("go on")
        assert here.poll(60)
        return SimpleNamespace(**here.recv())

    def launch():
        (outcome,) = ranks.launch(1, lambda: body(pause), limit=60)
        there.send({"codes": outcome.codes, "ending": outcome.ending, "log": outcome.log})

    process = multiprocessing.get_context("fork").Process(target=launch)
    process.start()
    try:
        assert here.poll(60)
        assert here.recv() == "paused"
        yield finish
    finally:
        here.send("go on")
        process.join()
