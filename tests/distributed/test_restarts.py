"""Restarts by real torchrun agents, one for each node. Run as a script, this file is their worker."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from hf_safe_save.distributed.coordinator import coordinate

ROOT = Path(__file__).parents[2]


@pytest.fixture
def agent(tmp_path):
    from support.ranks import free_port

    port, started = free_port(), []
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}

    def start(nodes, scenario):
        options = (
            f"--nnodes {nodes} --nproc_per_node 1 --max_restarts 3 --rdzv_backend c10d --rdzv_id test "
            f"--rdzv_endpoint 127.0.0.1:{port} --local_addr 127.0.0.1 "
            f"--rdzv_conf is_host={int(not started)},last_call_timeout=1"
        )
        worker = [__file__, scenario, str(len(started)), str(tmp_path)]
        command = [sys.executable, "-m", "torch.distributed.run", *options.split(), *worker]
        started.append(subprocess.Popen(command, env=environment))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.wait()


def results(folder, agents):
    assert [process.wait(240) for process in agents] == [0] * len(agents)
    return [json.loads((folder / f"result{node}").read_text()) for node in range(len(agents))]


def test_the_ranks_meet_after_one_nodes_worker_has_died(agent, tmp_path):
    first, second = results(tmp_path, [agent("2", "dies"), agent("2", "dies")])
    assert (first["restarts"], second["restarts"]) == ("0", "1")
    assert first["answers"] == second["answers"] == ["after"] * 2


@pytest.mark.exhaustive
def test_the_ranks_meet_after_a_restart_that_keeps_the_count(agent, tmp_path):
    """A third node asks to join in the middle of a save, and is gone before it can."""
    agents = [agent("2:3", "grows"), agent("2:3", "grows")]
    wait_for(tmp_path / "half-finished")
    third = agent("2:3", "grows")
    wait_for(tmp_path / "stopping")
    third.kill()
    (tmp_path / "may-stop").touch()
    assert results(tmp_path, agents) == [{"restarts": "0", "answers": ["after"] * 2}] * 2


def wait_for(path):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def work(scenario, node, folder):
    mark = folder / "half-finished"
    is_restarted = mark.exists()
    # gloo would dial the addresses that the last attempt left in the store.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore("job", store)
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    dist.init_process_group("fake", store=store, rank=rank, world_size=size)

    def stop(*_):
        (folder / "stopping").touch()
        wait_for(folder / "may-stop")
        os._exit(1)

    if scenario == "grows":
        signal.signal(signal.SIGTERM, stop)

    def step():
        if not is_restarted and node == "1":
            time.sleep(0.5)
            mark.touch()
            os._exit(1) if scenario == "dies" else time.sleep(300)
        return "after" if is_restarted else "before"

    if scenario == "grows":
        # Only the first node answers the roll call. After the restart, it is the last to come.
        time.sleep(3 * (is_restarted == (node == "0")))
        step()
    with coordinate("checkpoint", 60, "") as coordinator:
        answers = coordinator.decide(step, list)
    result = {"restarts": os.environ["TORCHELASTIC_RESTART_COUNT"], "answers": answers}
    (folder / f"result{node}").write_text(json.dumps(result))


if __name__ == "__main__":
    work(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
