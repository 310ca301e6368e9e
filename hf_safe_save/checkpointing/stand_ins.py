"""Replaces a library's function for the length of one call, where the library has no hook."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def standing_in(owner: object, name: str, ours: Callable[..., Any]) -> Iterator[None]:
    """This thread's calls of `owner.name` go to `ours`, with the stock function as first argument.

    `owner` is a module or a class. If this release has no such function, nothing is replaced.
    """
    if name not in getattr(owner, "__dict__", ()):
        yield
        return
    before, stock = vars(owner)[name], getattr(owner, name)
    thread: threading.Thread | None = threading.current_thread()

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        # A module that is first imported inside the block may keep this function for good.
        return (
            ours(stock, *args, **kwargs) if threading.current_thread() is thread else stock(*args, **kwargs)
        )

    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        thread = None
        setattr(owner, name, before)
