"""Hides `save_total_limit` from code that would delete old checkpoints before the new one is sealed."""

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


def lifted(args: Any) -> contextlib.AbstractContextManager[None]:
    limit = args.save_total_limit
    if not limit or isinstance(limit, _NoLimit):
        return contextlib.nullcontext()
    stand_in = _NoLimit(sys.maxsize)
    stand_in.limit = limit
    return _set_to(args, stand_in)


def shown(args: Any) -> contextlib.AbstractContextManager[None]:
    """Undoes `lifted` for a while."""
    limit = args.save_total_limit
    return _set_to(args, limit.limit) if isinstance(limit, _NoLimit) else contextlib.nullcontext()


@contextlib.contextmanager
def _set_to(args: Any, limit: int) -> Iterator[None]:
    before, args.save_total_limit = args.save_total_limit, limit
    try:
        yield
    finally:
        args.save_total_limit = before
