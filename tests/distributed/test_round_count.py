"""What a checkpoint of a real run asks of the store."""

import pytest
import torch.distributed as dist

from hf_safe_save import SafeAdapterSave
from hf_safe_save.distributed.store import default_link
from support import ranks
from support.backends import needs_newest
from support.training import on, train
from support.writer import join_writer


@pytest.mark.parametrize(
    "backend", ["ddp", "zero3", pytest.param("fsdp2", marks=[needs_newest, pytest.mark.exhaustive])]
)
def test_a_checkpoint_takes_a_roll_call_and_six_rounds_at_most(base, tmp_path, backend):
    def job():
        posts, seen = [], []

        class Watching:
            def __init__(self, store):
                self._store = store

            def __getattr__(self, name):
                return getattr(self._store, name)

            def append(self, key, message):
                posts.append(message)
                self._store.append(key, message)

        def note(args, state, control, model):
            join_writer()
            link = default_link()
            link.store = link.store if state.global_step else Watching(link.store)
            dist.barrier()
            seen.append((len(posts), max(map(len, posts), default=0), link.store.num_keys()))
            dist.barrier()
            posts.clear()

        callbacks = [SafeAdapterSave(), on("on_step_begin", note)]
        train(backend, base, tmp_path, callbacks, save_steps=1, save_total_limit=1)
        # The first checkpoint may call the roll twice, as it might be the first after a restart.
        return seen[2:]

    for outcome in ranks.run(2, job):
        (rounds, longest, keys), (*_, later_keys) = outcome.value
        # FSDP2's own two files are gathered, and the ranks first agree that each has room for that.
        assert 1 < rounds <= 1 + 6 + 2 * (backend == "fsdp2")
        assert longest < 500
        assert later_keys == keys
