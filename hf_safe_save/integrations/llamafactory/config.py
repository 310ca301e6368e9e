"""A LLaMA-Factory config with its overrides, and the one key in it that is ours."""

from __future__ import annotations

import difflib
import inspect
from typing import TYPE_CHECKING, Any

from hf_safe_save.errors import fail
from hf_safe_save.findings import Code

if TYPE_CHECKING:
    from hf_safe_save.integrations.transformers.callback import SafeAdapterSave

KEY = "safe_adapter_save"


def read_config(words: list[str]) -> dict[str, Any] | list[str]:
    """As LLaMA-Factory reads it. Without a file the words are its `--key value` arguments, and stay so."""
    if not words[0].endswith((".yaml", ".yml", ".json")):
        return words
    import yaml
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        merged = OmegaConf.merge(OmegaConf.load(words[0]), OmegaConf.from_cli(words[1:]))
    except (OSError, ValueError, TypeError, yaml.YAMLError, OmegaConfBaseException) as error:
        reason = " ".join(str(error).split())
        message = f"The config or its overrides cannot be read: {reason}"
        raise fail(Code.BAD_ARGUMENT, message, file=words[0]) from None
    config: dict[str, Any] = OmegaConf.to_container(merged)
    # LLaMA-Factory would refuse it too, but with ALLOW_EXTRA_ARGS it would drop the options in silence.
    for near in difflib.get_close_matches(KEY, [str(key) for key in config if key != KEY], cutoff=0.8):
        raise fail(Code.BAD_ARGUMENT, f"{near!r} is not a key. Did you mean {KEY!r}?", file=words[0])
    return config


def callback_for(setting: object) -> SafeAdapterSave | None:
    """None if `setting` turns protection off."""
    if setting is False:
        return None
    options = {} if setting is True or setting is None else setting
    if not isinstance(options, dict):
        raise fail(Code.BAD_ARGUMENT, f"{KEY} must be a mapping of options, true or false, not {setting!r}.")
    from hf_safe_save.integrations.transformers.callback import SafeAdapterSave

    known = list(inspect.signature(SafeAdapterSave).parameters)
    if unknown := [str(name) for name in options if name not in known]:
        guess = "".join(
            f" Did you mean {near!r}?" for near in difflib.get_close_matches(unknown[0], known, 1)
        )
        names = ", ".join(map(repr, unknown))
        message = f"{KEY} has no option {names}.{guess} The options are: {', '.join(known)}."
        raise fail(Code.BAD_ARGUMENT, message)
    return SafeAdapterSave(**options)
