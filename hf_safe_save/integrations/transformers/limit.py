"""Hides `save_total_limit` from the Trainer, which would delete checkpoints that must stay until a seal."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, SupportsIndex


class _NoLimit(int):
    """Too large to reach. In a pickle, such as training_args.bin, it is the limit that it stands in for."""

    limit: int

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[type, tuple[int]]:
        return int, (self.limit,)


def limit_of(args: Any) -> int | None:
    """The user's `save_total_limit`, hidden or not."""
    limit: int | None = getattr(args, "save_total_limit", None)
    return limit.limit if isinstance(limit, _NoLimit) else limit


def is_hidden(args: Any) -> bool:
    return isinstance(getattr(args, "save_total_limit", None), _NoLimit)


def hidden(args: Any) -> contextlib.AbstractContextManager[None]:
    if is_hidden(args) or not (limit := limit_of(args)):
        return contextlib.nullcontext()
    stand_in = _NoLimit(sys.maxsize)
    stand_in.limit = limit
    return _set_to(args, stand_in)


def shown(args: Any) -> contextlib.AbstractContextManager[None]:
    """Undoes `hidden` for a while."""
    return _set_to(args, limit_of(args)) if is_hidden(args) else contextlib.nullcontext()


@contextlib.contextmanager
def _set_to(args: Any, limit: int | None) -> Iterator[None]:
    before, args.save_total_limit = args.save_total_limit, limit
    try:
        yield
    finally:
        args.save_total_limit = before
