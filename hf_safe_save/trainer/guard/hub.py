"""The Trainer's push of a checkpoint, with its copy into output_dir made atomic."""

from __future__ import annotations

import shutil
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hf_safe_save.disk import atomic
from hf_safe_save.trainer.guard.twins import twin_of


def with_atomic_copies(push: Any) -> Callable[..., object]:
    """A twin of `push` that sees another `shutil.copy`."""
    function = getattr(push, "__func__", None)
    if not isinstance(function, types.FunctionType) or function.__globals__.get("shutil") is not shutil:
        return push  # type: ignore[no-any-return]
    stand_in = types.SimpleNamespace(**{**vars(shutil), "copy": _copy})
    return types.MethodType(twin_of(function, {"shutil": stand_in}), push.__self__)


def _copy(source: str, target: str) -> None:
    atomic.copy_file(Path(source), Path(target))
