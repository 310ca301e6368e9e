"""The gather on its own: any layout, in buckets of any size, with no pairwise operation."""

import ast
import functools
import itertools
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import hf_safe_save
from hf_safe_save.distributed import gather, host_memory
from hf_safe_save.distributed.coordinator import coordinate
from hf_safe_save.distributed.gather import Gather
from hf_safe_save.distributed.shards import LocalShard, Region, flat_region
from hf_safe_save.distributed.store import waiting_turns
from support import ranks, strict_device

TYPES = (torch.uint8, torch.bool, torch.bfloat16, torch.float32, torch.float64, torch.complex128)


def cut_at_random(choice, world):
    """A tensor, and this rank's LocalShard of it. Every rank draws the same."""
    shape, dtype = tuple(choice.choices([0, 1, 2, 5, 11, 11], k=choice.randint(1, 3))), choice.choice(TYPES)
    count = math.prod(shape)
    data = np.frombuffer(choice.randbytes(count * dtype.itemsize), np.uint8)
    whole = host_memory.as_tensor(data % (2 if dtype is torch.bool else 255), dtype, shape)
    groups = choice.choice([[range(world)], [(0, 1), (2, 3)], [(2, 0), (3, 1)], [(r,) for r in range(world)]])
    (peers,) = (tuple(group) for group in groups if ranks.rank() in group)
    axis = choice.choice([None, *range(len(shape))])
    length = count if axis is None else shape[axis]
    bounds = [0, *sorted(choice.choices(range(length + 1), k=len(peers) - 1)), length]

    def region(place):
        start, stop = bounds[place : place + 2]
        if axis is None:
            return flat_region(count, start, stop)
        index = tuple(slice(start, stop) if d == axis else slice(0, n) for d, n in enumerate(shape))
        return Region(shape, index, tuple(part.stop - part.start for part in index))

    own = region(peers.index(ranks.rank()))
    local = strict_device.on_device(whole.view(own.frame)[own.index])
    return whole, LocalShard(shape, dtype, True, local, peers, region, scattered=bool(axis))


def test_any_layout_arrives_bit_for_bit():
    def job():
        dist.init_process_group("gloo")
        strict_device.install()
        choice = random.Random(0)
        for gather.LARGEST_BUCKET in (500, 1000, 4096, 10**6):
            drawn = {str(n): cut_at_random(choice, 4) for n in range(20)}
            parts, writers = {n: h for n, (_, h) in drawn.items()}, choice.sample(range(4), 2)
            expected = {name: host_memory.host_bytes(whole).tobytes() for name, (whole, _) in drawn.items()}
            gathering = Gather(parts, ranks.rank(), ranks.rank() in writers)
            gathering.run(writers)
            found = {name: data.tobytes() for name, data in gathering.finish().items()}
            assert found == (expected if ranks.rank() in writers else {})
            with coordinate("test", 30, "") as coordinator:
                values = {name: whole for name, (whole, _) in drawn.items() if coordinator.leads}
                handed = gather.from_leader(coordinator, parts, values)
                assert {name: host_memory.host_bytes(value).tobytes() for name, value in handed} == expected

    ranks.run(4, job)


@pytest.mark.parametrize("offloaded", [False, True])
def test_a_large_tensor_takes_one_bucket_of_device_memory_and_gives_it_back(offloaded):
    def job():
        dist.init_process_group("gloo")
        runtime, half = strict_device.install(offloaded=offloaded), 36_000_000
        local = runtime.live(torch.full((1, half), ranks.rank() + 1, dtype=torch.uint8))
        region = functools.partial(Region, (2, half), shape=(1, half))
        shard = LocalShard((2, half), torch.uint8, True, local, (0, 1), lambda p: region((slice(p, p + 1),)))
        gather = Gather({"rows": shard}, ranks.rank(), ranks.rank() == 0)
        gather.run([0])
        for data in gather.finish().values():
            assert (data.reshape(2, half) == [[1], [2]]).all()
        # gloo's thread lets go of a tensor a moment after the collective has returned.
        for waited in waiting_turns():
            if not runtime.memory or waited > 10:
                break
        return runtime.peak_memory, runtime.memory

    for outcome in ranks.run(2, job):
        assert outcome.value == (gather.LARGEST_BUCKET, 0)
    assert gather.LARGEST_BUCKET <= 64_000_000


def test_the_package_has_no_pairwise_operation_and_no_copy_that_does_not_block():
    sources = Path(hf_safe_save.__file__).parent.rglob("*.py")
    for node in itertools.chain.from_iterable(ast.walk(ast.parse(path.read_text())) for path in sources):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("dist", "torch.distributed"):
            assert node.attr not in strict_device.PAIRWISE
        if isinstance(node, ast.ImportFrom) and node.module == "torch.distributed":
            assert not {alias.name for alias in node.names} & set(strict_device.PAIRWISE)
        assert not (isinstance(node, ast.keyword) and node.arg == "non_blocking")
