"""How ranks agree through the store: what it costs, and what a restart leaves behind."""

import collections
import contextlib
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

from hf_safe_save import SafeSaveError
from hf_safe_save.distributed.coordinator import announce_solo_save, await_solo_save, coordinate
from hf_safe_save.distributed.store import default_link, waiting_turns
from support import ranks


def add_up(rounds=1, purpose="test", timeout=20):
    with coordinate(purpose, timeout, "") as coordinator:
        return [coordinator.decide(ranks.rank, sum) for _ in range(rounds)][-1]


def count_requests():
    """Those on the connection that this rank shares with torch. Its own carries one wait a round."""
    link, requests = default_link(), collections.Counter()
    link.connecting.join()

    class Counting:
        def __getattr__(self, name, store=link.store):
            return lambda *args: (requests.update([name]), getattr(store, name)(*args))[1]

    link.store = Counting()
    return requests


@pytest.mark.parametrize("late", [0, 1])
def test_requests_follow_neither_the_number_of_ranks_nor_its_square(late):
    def job():
        dist.init_process_group("gloo")
        requests = count_requests()
        with coordinate("test", 30, "") as coordinator:
            requests.clear()
            for _ in range(10):
                coordinator.agree(lambda: None)
            prompt = requests.total() / 10
            requests.clear()
            started = time.monotonic()
            coordinator.agree(lambda: time.sleep(1.2 * (ranks.rank() == late)))
            return prompt, requests.total() / (time.monotonic() - started)

    for prompt, each_second in (outcome.value for outcome in ranks.run(8, job)):
        assert prompt < 12
        assert each_second < 18


def test_the_store_does_not_grow_over_a_run():
    def job():
        dist.init_process_group("gloo")
        sizes = []
        for _ in range(12):
            add_up(3)
            with contextlib.suppress(SafeSaveError), coordinate("test", 20, "") as coordinator:
                coordinator.agree(lambda: 1 / ranks.rank())
            await_solo_save("save", 20, "") or announce_solo_save()
            dist.barrier()
            sizes.append(default_link().store.num_keys())
            dist.barrier()
        return sizes

    sizes = ranks.run(3, job)[0].value
    assert len(set(sizes)) == 1


def test_a_rank_without_its_own_connection_polls_beside_those_that_wait():
    def job():
        dist.init_process_group("gloo")
        if ranks.rank() == 1:
            dist.TCPStore.__init__ = lambda *args, **options: torch.empty(-1)
        default_link().connecting.join()
        requests = count_requests()
        with coordinate("test", 20, "") as coordinator:
            answer = coordinator.from_leader(lambda: time.sleep(0.2) or "late")
        return answer, requests["check"] > 10

    assert [outcome.value for outcome in ranks.run(3, job)][1:] == [("late", True), ("late", False)]


def test_the_threads_are_quiet_between_saves_and_end_with_the_process_group():
    def job():
        dist.init_process_group("gloo")
        add_up(timeout=1)
        requests = count_requests()
        time.sleep(0.6)
        assert not requests
        dist.barrier()
        dist.destroy_process_group()
        for waited in waiting_turns():
            if not [thread for thread in threading.enumerate() if "hf_safe_save" in thread.name]:
                break
            assert waited < 10

    ranks.run(2, job)


def test_a_store_on_the_file_system(tmp_path):
    def job():
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=ranks.rank(), world_size=3)
        total = add_up(3)
        if ranks.rank() < 2:
            with pytest.raises(SafeSaveError, match="ranks-missing on rank 2"):
                add_up(timeout=1)
        return total

    assert [outcome.value for outcome in ranks.run(3, job)] == [3, 3, 3]


@pytest.mark.parametrize("absent", [[0], [2], [0, 2], [1, 2]])
def test_those_who_stay_away_are_named_and_the_next_save_works(absent):
    def job():
        dist.init_process_group("gloo")
        if ranks.rank() not in absent:
            with pytest.raises(SafeSaveError) as raised:
                add_up(timeout=0.5)
            assert raised.value.findings[0].ranks == tuple(absent)
        dist.barrier()
        return add_up()

    assert [outcome.value for outcome in ranks.run(3, job)] == [3, 3, 3]


@pytest.mark.parametrize("interrupted", [0, 1])
def test_ctrl_c_ends_a_wait_and_the_others_hear_of_it(interrupted):
    def job():
        dist.init_process_group("gloo")
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with coordinate("test", 60, "") as coordinator:
            signal.setitimer(signal.ITIMER_REAL, 0.1 * (ranks.rank() == interrupted))
            coordinator.agree(lambda: time.sleep(0.4 * (ranks.rank() != interrupted)))
            coordinator.agree(lambda: None)

    outcomes = ranks.launch(2, job, limit=30)
    assert outcomes[interrupted].error_type == "KeyboardInterrupt"
    assert f"on rank {interrupted}] KeyboardInterrupt" in outcomes[1 - interrupted].error


@pytest.fixture
def attempt():
    """Runs ranks against a store that outlives them, as an agent's does."""
    port, (ready, tell) = ranks.free_port(), os.pipe()
    server = os.fork()
    if server == 0:
        try:
            store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
            os.write(tell, str(store.port).encode())
            time.sleep(300)
        finally:
            os._exit(0)
    os.close(tell)
    assert os.read(ready, 8)

    def launch(world, body):
        def job():
            from torch.testing._internal.distributed import fake_pg  # noqa: F401

            # A group with no connections of its own, so that only our keys are in the store.
            store = dist.TCPStore("127.0.0.1", port, wait_for_workers=False)
            dist.init_process_group("fake", store=store, rank=ranks.rank(), world_size=world)
            return body()

        return ranks.launch(world, job, limit=60)

    yield launch
    os.close(ready)
    os.kill(server, signal.SIGKILL)
    os.waitpid(server, 0)


def die_soon():
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    signal.signal(signal.SIGALRM, lambda *_: os._exit(1))


@pytest.mark.parametrize("late", [0, 2])
@pytest.mark.parametrize("where", ["roll call", "round"])
def test_a_restart_does_not_meet_the_keys_of_a_half_finished_save(attempt, where, late):
    def dies():
        add_up()
        die_soon()
        time.sleep(9 * (ranks.rank() == 1 and where == "roll call"))
        with coordinate("test", 20, "") as coordinator:
            coordinator.decide(lambda: time.sleep(9 * (ranks.rank() == 1)) or 100, sum)

    def again():
        time.sleep(0.3 * (ranks.rank() == late))
        came = time.monotonic()
        with coordinate("test", 10, "") as coordinator:
            entered = time.monotonic()
            return entered > coordinator.decide(lambda: came, max), coordinator.decide(ranks.rank, sum)

    assert {outcome.ending for outcome in attempt(4, dies)} == {"killed"}
    assert [outcome.value for outcome in attempt(3, again)] == [(True, 3)] * 3


def test_a_restart_does_not_read_the_failure_that_caused_it(attempt):
    def save(error, delay):
        if ranks.rank() == 0:
            time.sleep(delay)
            announce_solo_save(error)
            return True
        return await_solo_save("save", 10, "")

    assert attempt(2, lambda: save(OSError("disk full"), 0))[1].codes == ("write-failed",)
    assert attempt(2, lambda: save(None, 0.3))[1].value is True
