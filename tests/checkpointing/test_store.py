"""The store by itself: a plain loop, with no Trainer and no adapter."""

import errno
import functools
import itertools
import os
import shutil
import threading

import pytest
import torch
import torch.distributed as dist

from hf_safe_save import SafeSaveError, latest_checkpoint
from hf_safe_save.checkpointing.store.part import Part
from hf_safe_save.checkpointing.store.resuming import Search, restore
from hf_safe_save.checkpointing.store.settings import Settings
from hf_safe_save.checkpointing.store.store import CheckpointStore
from hf_safe_save.formats.keep import Keep
from hf_safe_save.verification.listing import list_run
from support import ranks
from support.faults import FileOperations, failing
from support.training import checkpoints

pytestmark = pytest.mark.quick
BOTH_MODES = pytest.mark.parametrize("background", [False, True])


class State(Part):
    """An object with `state_dict`, of which each rank has its own."""

    def __init__(self, name, stateful, world):
        self.name, self.stateful = name, stateful
        self.files = [f"{name}-{rank}.pt" for rank in range(world)]

    def write(self, checkpoint):
        state, path = self.stateful.state_dict(), checkpoint.folder / self.files[ranks.rank()]
        if staging := checkpoint.staging:
            staging.later(functools.partial(torch.save, staging.copy_of(state), path))
        else:
            torch.save(state, path)

    def restore(self, folder, coordinator):
        self.stateful.load_state_dict(torch.load(folder / self.files[ranks.rank()], weights_only=True))


def loop(folder, steps=6, each_step=lambda step, store: None, **options):
    """Saves every second step. Gives the step that it resumed from, and the final weights."""
    world = int(os.environ.get("WORLD_SIZE", 1))
    if world > 1:
        dist.init_process_group("gloo")
    torch.manual_seed(ranks.rank())
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    parts = [State("weights", model, world), State("moments", optimizer, world)]
    is_first = ranks.rank() == 0
    settings = Settings(
        folder,
        world_size=world,
        writes=is_first,
        leads_node=is_first,
        timeout=20,
        keep=Keep(options.pop("save_total_limit", None)),
        **options,
    )
    store = CheckpointStore(settings)
    with settings.coordinate("begin") as coordinator:
        search = Search(settings, coordinator, "auto", auto_resume=True)
        if found := search.find():
            restore(coordinator, found.path, parts)
        store.open(coordinator, search.run, found and found.path)
    try:
        for step in range(found.step + 1 if found else 1, steps + 1):
            model(torch.full((4,), float(step))).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            each_step(step, store)
            if step % 2 == 0:
                store.save(step, parts)
        store.wait()
    finally:
        store.close()
    return found and found.step, model.weight.tolist()


def run(world, folder, *args, **options):
    return [outcome.value for outcome in ranks.run(world, lambda: loop(folder, *args, **options))]


@BOTH_MODES
@pytest.mark.parametrize("world", [1, 3])
def test_a_new_machine_resumes_from_the_mirror_to_the_weights_of_an_unbroken_run(tmp_path, world, background):
    options = {"background": background, "save_total_limit": 1, "mirror": f"file://{tmp_path}/mirror"}
    unbroken = run(world, tmp_path / "unbroken")
    run(world, tmp_path / "first", 5, **options)
    assert run(world, tmp_path / "second", **options) == [(4, weights) for _, weights in unbroken]
    for place in (tmp_path / "second", tmp_path / "mirror"):
        assert checkpoints(place) == ["checkpoint-6"]
    for place in (str(tmp_path / "second"), options["mirror"]):
        assert [(row.verdict.state, row.is_resumed) for row in list_run(place).rows] == [("sealed", True)]
        assert latest_checkpoint(place) == f"{place}/checkpoint-6"


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("harm", [flip, os.unlink])
def test_damage_to_a_parts_file_sends_the_resume_to_the_checkpoint_before(tmp_path, harm):
    unbroken = run(2, tmp_path)
    harm(tmp_path / "checkpoint-6/moments-1.pt")
    assert latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-4")
    assert run(2, tmp_path) == [(4, weights) for _, weights in unbroken]


@BOTH_MODES
def test_training_never_waits_for_the_disk_and_nothing_is_deleted_before_the_seal(tmp_path, background):
    is_open, fsync, seen = threading.Event(), os.fsync, []

    def slow_fsync(descriptor):
        assert is_open.wait(20), "training waits for the disk"
        fsync(descriptor)

    def each_step(step, store):
        if step == 4:
            store.join()
            os.fsync = slow_fsync
        if step == 5:
            seen.extend([checkpoints(tmp_path), latest_checkpoint(tmp_path)])
            is_open.set()

    def job():
        loop(tmp_path, 5, each_step, background=background, save_total_limit=1)
        return seen

    assert ranks.run(1, job)[0].value == [["checkpoint-2", "checkpoint-4"], str(tmp_path / "checkpoint-2")]
    assert checkpoints(tmp_path) == ["checkpoint-4"]


@BOTH_MODES
def test_a_part_that_fails_on_one_rank_fails_on_all(tmp_path, background):
    def job():
        failing(torch, "save", errno.ENOSPC, lambda _, path: str(path).endswith("checkpoint-4/moments-1.pt"))
        loop(tmp_path, background=background, save_total_limit=1)

    assert all("on rank 1" in outcome.error for outcome in ranks.refused(2, job, "write-failed"))
    assert checkpoints(tmp_path) == ["checkpoint-2"]
    assert (tmp_path / "_failed/step-4").is_dir()


@pytest.mark.parametrize("wrote", [[], ["other"]])
def test_a_part_that_does_not_write_its_file_gets_no_seal(tmp_path, wrote):
    class Forgetful(Part):
        name, files = "forgetful", ["needed"]

        def write(self, checkpoint):
            for name in wrote:
                (checkpoint.folder / name).touch()

    store = CheckpointStore(Settings(tmp_path))
    with pytest.raises(SafeSaveError, match="did not write needed"):
        store.save(1, [Forgetful()])
        store.wait()
    store.close()
    assert checkpoints(tmp_path) == []


def test_ranks_at_different_steps_write_nothing(tmp_path):
    def job():
        dist.init_process_group("gloo")
        CheckpointStore(Settings(tmp_path, world_size=2, writes=ranks.rank() == 0)).save(1 + ranks.rank(), [])

    ranks.refused(2, job, "ranks-disagree")
    assert not list(tmp_path.iterdir())


@BOTH_MODES
def test_a_kill_at_any_file_operation_leaves_a_checkpoint_to_resume(tmp_path, background):
    options = {"background": background, "save_total_limit": 1}
    ((_, unbroken),) = run(1, tmp_path / "unbroken", 5)
    folder, resumed_from = tmp_path / "run", []

    def killed_at(place):
        def arm(step, store):
            store.join()
            operations.armed = step == 4

        operations = FileOperations(folder, place, "kill")
        loop(folder, 4, arm, **options)

    for place in itertools.count():
        if ranks.launch(1, functools.partial(killed_at, place))[0].ending == "returned":
            break
        ((step, weights),) = run(1, folder, 5, **options)
        assert weights == unbroken
        resumed_from.append(step)
        shutil.rmtree(folder)
    assert resumed_from == sorted(resumed_from) and set(resumed_from) == {2, 4}
