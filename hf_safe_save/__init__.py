"""Proven saves of PEFT adapters. The names in `__all__` are public; the modules behind them are not."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Finding, Report

if TYPE_CHECKING:
    from hf_safe_save.adapter.save import save_adapter
    from hf_safe_save.checkpointing.loop.checkpointer import Checkpointer
    from hf_safe_save.integrations.callback import SafeAdapterSave
    from hf_safe_save.loading.load import load
    from hf_safe_save.merging.merge import merge
    from hf_safe_save.recovery.repair import repair
    from hf_safe_save.serving.export import export
    from hf_safe_save.verification.latest import latest_checkpoint
    from hf_safe_save.verification.verify import verify

__version__ = "0.3.0"
__all__ = [
    "Checkpointer",
    "Finding",
    "Report",
    "SafeAdapterSave",
    "SafeSaveError",
    "export",
    "latest_checkpoint",
    "load",
    "merge",
    "repair",
    "save_adapter",
    "verify",
]

# Loaded on first use: checking a file must not wait for torch and transformers to import.
_HOMES = {
    "Checkpointer": "checkpointing.loop.checkpointer",
    "SafeAdapterSave": "integrations.callback",
    "export": "serving.export",
    "latest_checkpoint": "verification.latest",
    "load": "loading.load",
    "merge": "merging.merge",
    "repair": "recovery.repair",
    "save_adapter": "adapter.save",
    "verify": "verification.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
