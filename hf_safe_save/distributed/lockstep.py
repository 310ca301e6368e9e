"""A forward pass on all ranks that ends on all of them if it raises on one.

A sharded model gathers its weights as it runs, so a rank that left alone would keep the others waiting.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from hf_safe_save.distributed.gather import on_any_rank


class PeerFailed(Exception):
    """The pass raised on another rank."""


@contextlib.contextmanager
def in_lockstep(model: nn.Module, world_size: int, *, by_module: bool) -> Iterator[None]:
    """At the end of the block the ranks ask whether one has failed, and `by_module` before each module."""
    if world_size == 1:
        yield
        return

    def ask(*_: Any) -> None:
        if on_any_rank(False, ()):
            raise PeerFailed

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules() if by_module else ():
            # Ranks may run different experts.
            if ".experts." not in name:
                # Ahead of the backend's own hooks, which gather.
                hooks.enter_context(module.register_forward_pre_hook(ask, prepend=True))
        try:
            yield
        except PeerFailed:
            raise
        except Exception:
            # This answers the others' next question.
            on_any_rank(True, ())
            raise
        ask()
