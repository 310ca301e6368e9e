"""Times how the ranks agree, in one checkpoint and between two steps, against a real TCPStore.

Each simulated rank is a thread with its own connections, in one of a process for each core. So the time is
mostly that of the ranks' work in a row, which a cluster does at once. Only the server's share is serial.
"""

import itertools
import multiprocessing
import os
import resource
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from hf_safe_save.distributed.appointment import Appointment
from hf_safe_save.distributed.coordinator import coordinate
from hf_safe_save.distributed.store import Link

WORLDS = (8, 64, 512)
ROUNDS, REPEATS = 6, 5
# About as long as a rank's longest message in a checkpoint.
MESSAGE = "x" * 500
FORK = multiprocessing.get_context("fork")


def checkpoint(link):
    with coordinate("checkpoint", 60, "", link=link) as coordinator:
        for _ in range(ROUNDS):
            assert coordinator.decide(lambda: MESSAGE, len) == link.size


def step(link):
    """One on which nothing is due, in a run that listens for SIGTERM or the clock."""
    assert not link.appointment.arrive()


def serve(pipe):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pipe.send(store.port)
    while pipe.recv():
        pipe.send((time.process_time(), store.num_keys()))


def simulate(work, ranks, world, port, core, all_done):
    # Threads that pass the interpreter's lock between cores, or wake to ask for it, would measure that.
    os.sched_setaffinity(0, {core})
    sys.setswitchinterval(1)
    # torch warns of each connection whose name it cannot find. Python's own errors still show.
    sys.stderr = os.fdopen(os.dup(2), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    links = [Link(dist.TCPStore("127.0.0.1", port, wait_for_workers=False), rank, world) for rank in ranks]
    for link in links:
        link.appointment = Appointment(link, "alarm")
    all_done.wait()
    # Twice: the clock is read between the two.
    done_here = threading.Barrier(len(links), action=lambda: (all_done.wait(), all_done.wait()), timeout=120)

    def be_rank(link):
        link.connecting.join()
        for _ in range(REPEATS + 1):
            work(link)
            done_here.wait()

    with ThreadPoolExecutor(len(links)) as threads:
        list(threads.map(be_rank, links))


def measure(world, work=checkpoint):
    """For each checkpoint after the first: its seconds, the server's CPU seconds, and the store's keys."""
    cores = sorted(os.sched_getaffinity(0))[:world]
    (pipe, servers_end), all_done = FORK.Pipe(), FORK.Barrier(len(cores) + 1, timeout=120)
    processes = [FORK.Process(target=serve, args=(servers_end,), daemon=True)]
    processes[0].start()
    port, marks = pipe.recv(), []
    for index, core in enumerate(cores):
        arguments = (work, range(index, world, len(cores)), world, port, core, all_done)
        processes.append(FORK.Process(target=simulate, args=arguments, daemon=True))
        processes[-1].start()
    all_done.wait()
    for _ in range(REPEATS + 1):
        all_done.wait()
        pipe.send(True)
        marks.append((time.perf_counter(), *pipe.recv()))
        all_done.wait()
    for process in processes[1:]:
        process.join()
    pipe.send(False)
    processes[0].join()
    return [(b[0] - a[0], b[1] - a[1], b[2]) for a, b in itertools.pairwise(marks)]


def main(worlds=WORLDS):
    # torch would ask the name server about each of a thousand local connections.
    os.environ["RES_OPTIONS"] = "attempts:0"
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    print("\n| Ranks | A checkpoint | The server's CPU time | Keys after the first | After the last |")
    print("| --- " * 5 + "|", flush=True)
    for world in worlds:
        *seconds, keys = zip(*measure(world), strict=True)
        times = [f"{statistics.median(values) * 1000:,.0f} ms" for values in seconds]
        print("|", " | ".join(map(str, [world, *times, keys[0], keys[-1]])), "|", flush=True)
    print("\n| Ranks | A step on which nothing is due | The server's CPU time |\n" + "| --- " * 3 + "|")
    for world in worlds:
        *seconds, _ = zip(*measure(world, step), strict=True)
        print(
            "|",
            world,
            "|",
            " | ".join(f"{statistics.median(v) * 1000:.1f} ms" for v in seconds),
            "|",
            flush=True,
        )


if __name__ == "__main__":
    main([int(world) for world in sys.argv[1:]] or WORLDS)
