"""A whole run with the callback. It is apart from `training`, which uses none of the package."""

from hf_safe_save import SafeAdapterSave
from support import oracle, ranks
from support.backends import world_of
from support.training import train


def fine_tune(backend, base, folder, *, safe=None, others=(), **options):
    """Rank 0's outcome. Its value has the live logits."""

    def body():
        callbacks = [*([] if safe is False else [SafeAdapterSave(**(safe or {}))]), *others]
        return oracle.observe(train(backend, base, folder, callbacks, **options))

    return ranks.run(world_of(backend), body)[0]
