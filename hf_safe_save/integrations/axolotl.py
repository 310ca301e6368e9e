"""The plugin by which an axolotl config asks for the callback. Only axolotl imports this module."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from hf_safe_save.integrations.callback import SafeAdapterSave
from hf_safe_save.integrations.options import options_under, refuse_misspelt
from hf_safe_save.integrations.request import Request
from hf_safe_save.log import logger

__all__ = ["SafeSavePlugin"]

KEY = "safe_save"


class SafeSaveArgs(BaseModel):  # type: ignore[misc]
    """axolotl drops the keys that no schema declares. The callback checks the values."""

    safe_save: Any = None


class SafeSavePlugin(BasePlugin):  # type: ignore[misc]
    """Gives axolotl's Trainer a `SafeAdapterSave`, with the options under the config's key `safe_save`."""

    def get_input_args(self) -> str:
        return f"{__name__}.{SafeSaveArgs.__name__}"

    def register(self, cfg: Mapping[str, Any]) -> None:
        """Refuses wrong options before the data and the model are loaded."""
        refuse_misspelt(KEY, cfg)
        _callback_for(cfg)

    def add_callbacks_pre_trainer(self, cfg: Mapping[str, Any], model: Any) -> list[SafeAdapterSave]:
        if callback := _callback_for(cfg):
            return [callback]
        logger.info("%s is false, so the plugin does not protect this run.", KEY)
        return []


def _callback_for(cfg: Mapping[str, Any]) -> SafeAdapterSave | None:
    options = options_under(KEY, cfg.get(KEY))
    if options is None:
        return None
    options = Request.of_this_process().adding(options).options
    if cfg.get("auto_resume_from_checkpoints") and options.get("guard_trainer", True):
        # axolotl names the checkpoint with the highest number, also if it is half written.
        options.setdefault("auto_resume", True)
    return SafeAdapterSave(**options)
