"""Turns a Hub id into a local folder, in huggingface_hub's own cache."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from hf_safe_save.errors import fail
from hf_safe_save.findings import Code

# `name` or `owner/name`. No other text is sent to the Hub.
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def local_folder(path_or_id: str | os.PathLike[str], patterns: Sequence[str]) -> Path:
    """The local path if there is one. Otherwise the files of that Hub repository which match `patterns`.

    The token, the cache and offline mode are huggingface_hub's own settings. A path object is never an id.
    """
    path = Path(os.path.expanduser(path_or_id))
    if os.path.lexists(path):
        return path
    if not isinstance(path_or_id, str) or not _HUB_ID.fullmatch(path_or_id):
        raise fail(Code.CANNOT_CHECK, "There is no such file or folder.", file=path_or_id)
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(path_or_id, allow_patterns=list(patterns)))
    except Exception as error:  # Its errors share no base class, and differ between releases.
        reason = " ".join(str(error).split())[:400].rstrip(".")
        message = (
            "There is no such file or folder, and the Hub did not give a repository of that name "
            f"({type(error).__name__}: {reason})."
        )
        raise fail(Code.CANNOT_CHECK, message, file=path_or_id) from error
