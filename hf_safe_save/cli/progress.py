"""A progress bar on a terminal's standard error, for work that is large enough to wait for."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

SMALLEST_BYTES = 200_000_000


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int], Callable[[int], object] | None]]:
    """Gives a function that starts a bar for so many bytes, in place of the last."""
    with ExitStack() as shown:

        def begin(total: int) -> Callable[[int], object] | None:
            shown.close()
            if total < SMALLEST_BYTES or not sys.stderr.isatty():
                return None
            from rich.console import Console
            from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

            columns = (description, BarColumn(), DownloadColumn(), TimeRemainingColumn())
            bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            task = bar.add_task(description, total=total)
            shown.enter_context(bar)
            return lambda count: bar.advance(task, count)

        yield begin
