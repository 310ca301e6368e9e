"""Times how the ranks of one checkpoint agree, and nothing else, against a real TCPStore.

Each simulated rank is a thread with its own connections, and the server has a process of its own. So the
time is that of every rank's work in a row, which a cluster does at once. Only the server's share is serial.
"""

import itertools
import multiprocessing
import resource
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from hf_safe_save.distributed.link import Link
from hf_safe_save.live.meeting import meet

WORLDS = (8, 64, 512)
ROUNDS, REPEATS = 6, 5
# About as long as a rank's longest message in a checkpoint.
MESSAGE = "x" * 500


def checkpoint(link):
    with meet("checkpoint", 60, "", link=link) as meeting:
        for _ in range(ROUNDS):
            assert meeting.decide(lambda: MESSAGE, len) == link.size


def serve(pipe):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pipe.send(store.port)
    while pipe.recv():
        pipe.send((time.process_time(), store.num_keys()))


def measure(world):
    """For each checkpoint after the first: its seconds, the ranks' and the server's CPU seconds, the keys."""
    fork = multiprocessing.get_context("fork")
    pipe, servers_end = fork.Pipe()
    server = fork.Process(target=serve, args=(servers_end,), daemon=True)
    server.start()
    port, marks = pipe.recv(), []

    def mark():
        pipe.send(True)
        marks.append((time.perf_counter(), time.process_time(), *pipe.recv()))

    def simulate(link):
        for _ in range(REPEATS + 1):
            checkpoint(link)
            all_done.wait(120)

    all_done = threading.Barrier(world, action=mark)
    links = [Link(dist.TCPStore("127.0.0.1", port, wait_for_workers=False), r, world) for r in range(world)]
    with ThreadPoolExecutor(world) as ranks:
        list(ranks.map(simulate, links))
    pipe.send(False)
    server.join()
    return [(b[0] - a[0], b[1] - a[1], b[2] - a[2], b[3]) for a, b in itertools.pairwise(marks)]


def main(worlds=WORLDS):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    print("\n| Ranks | A checkpoint | CPU, all ranks | CPU, server | Keys after the first | After the last |")
    print("| --- " * 6 + "|")
    for world in worlds:
        *seconds, keys = zip(*measure(world), strict=True)
        times = [f"{statistics.median(values) * 1000:,.0f} ms" for values in seconds]
        print("|", " | ".join(map(str, [world, *times, keys[0], keys[-1]])), "|", flush=True)


if __name__ == "__main__":
    main([int(world) for world in sys.argv[1:]] or WORLDS)
