"""The threads of `Storage.side_by_side`."""

import functools
import signal
import subprocess
import sys
import threading
import time

import pytest

from hf_safe_save.storage.remote import Storage

HANGS = """
import os, signal, sys, threading
from hf_safe_save.storage.remote import Storage

def hang():
    os.write(1, b"begun\\n")
    threading.Event().wait()

signal.signal(signal.SIGINT, signal.default_int_handler)
Storage(sys.argv[1]).side_by_side([hang] * 9)
"""


def test_one_ctrl_c_ends_a_process_whose_store_hangs(tmp_path):
    with subprocess.Popen([sys.executable, "-c", HANGS, tmp_path], stdout=subprocess.PIPE) as process:
        try:
            assert [process.stdout.readline() for _ in range(4)] == [b"begun\n"] * 4
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == -signal.SIGINT
        finally:
            process.kill()


def test_after_a_failure_none_begins_and_those_under_way_are_waited_for(tmp_path):
    ended, under_way = [], threading.Barrier(4, timeout=20)

    def transfer(index):
        if index < 4:
            under_way.wait()
            if index == 3:
                raise OSError("Refused")
            time.sleep(0.5)
        ended.append(index)

    with pytest.raises(OSError, match="Refused"):
        Storage(str(tmp_path)).side_by_side([functools.partial(transfer, index) for index in range(12)])
    assert sorted(ended) == [0, 1, 2]
