"""The Trainer's pushes, with their copy into output_dir made atomic, and without our working files."""

from __future__ import annotations

import copy
import functools
import shutil
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hf_safe_save.integrations.transformers.patching import is_stock, rebind_globals
from hf_safe_save.storage import atomic, names

# The Trainer's own pattern, "_*", matches only at the top of the folder.
_NEVER_PUSHED = [
    f"{above}{name}"
    for above in ("", "*/")
    for name in (
        f"{names.TEMPORARY_PREFIX}*",
        f"{names.BACKUP_PREFIX}*",
        f"{names.FAILED}/*",
        f"{names.REPLACED}/*",
    )
]


def safe_push(push: Any, state: Any = None) -> Callable[..., Any]:
    """A copy of the method `push` that sees another `shutil.copy` and another `upload_folder`.

    If a `state` is given, the method takes that for the Trainer's.
    """
    function = getattr(push, "__func__", None)
    if not isinstance(function, types.FunctionType) or not is_stock(function):
        return push  # type: ignore[no-any-return]
    scope = function.__globals__
    stand_ins: dict[str, object] = {}
    if scope.get("shutil") is shutil:
        stand_ins["shutil"] = types.SimpleNamespace(**{**vars(shutil), "copy": _copy})
    # Older Trainers call the function, and newer ones a client's method.
    if "upload_folder" in scope:
        stand_ins["upload_folder"] = functools.partial(_upload, scope["upload_folder"])
    if "hf_api" in scope:
        stand_ins["hf_api"] = functools.partial(_client, scope["hf_api"])
    trainer = push.__self__ if state is None else _WithState(push.__self__, state)
    return types.MethodType(rebind_globals(function, stand_ins), trainer)


class _WithState:
    """The Trainer in all but its `state`."""

    def __init__(self, trainer: Any, state: Any) -> None:
        vars(self).update(trainer=trainer, state=state)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.trainer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.trainer, name, value)


def _copy(source: str, target: str) -> None:
    atomic.copy_file(Path(source), Path(target))


def _client(make: Callable[[], Any]) -> Any:
    original = make()
    client = copy.copy(original)
    client.upload_folder = functools.partial(_upload, original.upload_folder)
    return client


def _upload(upload: Callable[..., Any], /, *args: Any, ignore_patterns: Any = None, **kwargs: Any) -> Any:
    theirs = [ignore_patterns] if isinstance(ignore_patterns, str) else ignore_patterns or []
    return upload(*args, ignore_patterns=[*theirs, *_NEVER_PUSHED], **kwargs)
