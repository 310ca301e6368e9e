"""The callback's arguments, checked."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from hf_safe_save.adapter.options import Contents, checked_timeout, require_flag
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.storage.names import step_of
from hf_safe_save.verification.resume_files import is_for_resuming


@dataclass(frozen=True)
class Options:
    subdir: str | None
    contents: Contents
    guard_trainer: bool
    on_checkpoint_failure: str
    timeout: float | None
    portable: bool
    on_changed_model: str = "raise"

    def __post_init__(self) -> None:
        require_flag("guard_trainer", self.guard_trainer)
        require_flag("portable", self.portable)
        checked_timeout(self.timeout)
        if self.on_checkpoint_failure not in ("raise", "continue"):
            message = (
                f'on_checkpoint_failure must be "raise" or "continue", not {self.on_checkpoint_failure!r}.'
            )
            raise fail(Code.BAD_ARGUMENT, message)
        if self.on_changed_model not in ("raise", "warn"):
            message = f'on_changed_model must be "raise" or "warn", not {self.on_changed_model!r}.'
            raise fail(Code.BAD_ARGUMENT, message)

    @property
    def call_timeout(self) -> float:
        """For a save that the script asks for, where a missing rank is most likely a mistake."""
        return checked_timeout(self.timeout)


def checked_subdir(subdir: object) -> str | None:
    if subdir is None:
        return None
    path = Path(subdir) if isinstance(subdir, (str, os.PathLike)) else None
    if path is None or not path.parts or path.is_absolute() or ".." in path.parts:
        raise fail(
            Code.BAD_ARGUMENT, f"subdir must be the name of a folder inside output_dir, not {subdir!r}."
        )
    if step_of(Path(path.parts[0])) is not None or is_for_resuming(path.parts[0]):
        raise fail(Code.BAD_ARGUMENT, f"subdir={subdir!r} is a name that checkpoints use. Choose another.")
    return path.as_posix()
