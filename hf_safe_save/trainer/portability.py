"""Where `portable=True` enters a run. The package that does the work is imported only when it is needed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.live.meeting import Meeting
from hf_safe_save.trainer.run import Run


def check_at_start(run: Run, meeting: Meeting, optimizer: Any) -> None:
    """Every rank calls this when training begins."""
    if run.options.portable:
        raise fail(Code.UNSUPPORTED_SETUP, "portable=True is not available yet.")


def add_to_checkpoint(run: Run, meeting: Meeting, folder: Path) -> None:
    """Every rank calls this once per checkpoint, after the Trainer's files and before the seal."""


@contextlib.contextmanager
def resuming(run: Run, checkpoint: Path) -> Iterator[None]:
    """On every rank, around a `train()` that resumes from `checkpoint`."""
    yield
