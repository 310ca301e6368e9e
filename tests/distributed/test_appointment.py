"""However the ranks' requests interleave, all meet after the same step, and the first that none had left."""

import random
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from hf_safe_save.distributed.appointment import Appointment

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("seed", range(40))
def test_all_ranks_meet_after_the_same_step(seed):
    draw, store = random.Random(seed), dist.HashStore()
    world = draw.randint(2, 5)
    each = [Appointment(SimpleNamespace(store=store, rank=rank), "key") for rank in range(world)]
    steps, waiting, expected, meetings = [0] * world, set(), None, 0
    for _ in range(600):
        rank = draw.randrange(world)
        if draw.random() < 0.05:
            each[rank].ask()
            expected = expected or max(steps) + 1
        elif rank not in waiting:
            steps[rank] += 1
            assert each[rank].arrive() == (steps[rank] == expected)
            waiting |= {rank} if steps[rank] == expected else set()
        if len(waiting) == world:
            each[0].clear()
            waiting, expected, meetings = set(), None, meetings + 1
    assert meetings
