"""The Trainer's pushes, with their copy into output_dir made atomic, and without our working files."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers.trainer

from hf_safe_save.checkpointing.stand_ins import standing_in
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
        f"{names.EARLIER}/*",
    )
]


@contextlib.contextmanager
def pushing_safely() -> Iterator[None]:
    """Around a method of the Trainer that pushes. Older ones call a function, and newer ones a client."""
    with (
        standing_in(shutil, "copy", _copy),
        standing_in(transformers.trainer, "upload_folder", _upload),
        standing_in(huggingface_hub.HfApi, "upload_folder", _upload),
    ):
        yield


def _copy(copy: Callable[..., Any], /, src: Any, dst: Any, **options: Any) -> Any:
    if options or os.path.isdir(dst):
        return copy(src, dst, **options)
    atomic.copy_file(Path(src), Path(dst))
    return dst


def _upload(upload: Callable[..., Any], /, *args: Any, ignore_patterns: Any = None, **kwargs: Any) -> Any:
    theirs = [ignore_patterns] if isinstance(ignore_patterns, str) else ignore_patterns or []
    return upload(*args, ignore_patterns=[*theirs, *_NEVER_PUSHED], **kwargs)
