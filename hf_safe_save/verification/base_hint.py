"""The config of the base that an adapter names, from this machine only. It sharpens what can be inferred."""

from __future__ import annotations

import os
import re
from pathlib import Path

from hf_safe_save.checks.adapter_config import AdapterConfig
from hf_safe_save.checks.subject import BaseHint
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.formats import bounded_json
from hf_safe_save.formats.adapter_config import read_object
from hf_safe_save.storage import names


def find_base_hint(config: AdapterConfig) -> BaseHint:
    return hint_in(local_base(config.text("base_model_name_or_path")))


def hint_in(folder: Path | None) -> BaseHint:
    return BaseHint(read_object(folder / names.MODEL_CONFIG) if folder else {})


def local_base(name: str | None) -> Path | None:
    if name is None:
        return None
    if os.path.isdir(name):
        return Path(name)
    if not re.fullmatch(r"[\w.-]{1,96}(/[\w.-]{1,96})?", name, re.ASCII):
        return None
    # Importing huggingface_hub to ask would take longer than checking a small adapter.
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = Path(os.path.expanduser(os.environ.get("HF_HUB_CACHE") or Path(home, "hub")))
    repository = cache / f"models--{name.replace('/', '--')}"
    try:
        revision = bounded_json.read_bytes(repository / "refs" / "main", 100).decode().strip()
    except (OSError, ValueError, SafeSaveError):
        return None
    return repository / "snapshots" / revision if revision.isalnum() else None
