"""`hf-safe-save llamafactory train`: what `hf-safe-save run` does, with the options in the run's config.

LLaMA-Factory refuses our key, so it gets the config without: in this process, or as a temporary file where
its own command has to start ranks.
"""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hf_safe_save.cli.run import run_protected
from hf_safe_save.cli.supervisor import supervise
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.integrations.injection import inject
from hf_safe_save.integrations.llamafactory.modes import is_enabled, refuse_unprotected_modes
from hf_safe_save.integrations.options import options_under, refuse_misspelt
from hf_safe_save.integrations.request import Request
from hf_safe_save.log import logger
from hf_safe_save.storage import atomic, names

# The one key in a LLaMA-Factory config that is ours.
KEY = "safe_adapter_save"
_USAGE = f"""usage: hf-safe-save llamafactory train CONFIG.yaml [key=value ...]

Runs `llamafactory-cli train` with SafeAdapterSave. Its options go in the config under `{KEY}:`.
For everything but training, use llamafactory-cli itself."""


def main(argv: list[str]) -> int:
    """Gives the exit status. LLaMA-Factory's own errors pass through, as from its own command."""
    if argv[:1] != ["train"] or len(argv) < 2:
        asks_for_help = argv[:1] in (["-h"], ["--help"])
        print(_USAGE, file=sys.stdout if asks_for_help else sys.stderr)
        return 0 if asks_for_help else 2
    if importlib.util.find_spec("llamafactory") is None:
        raise fail(Code.UNSUPPORTED_SETUP, "LLaMA-Factory is not installed in this environment.")
    if is_enabled("USE_V1"):
        message = (
            "Saves cannot be proven under LLaMA-Factory's v1 trainer. Unset USE_V1, or use llamafactory-cli."
        )
        raise fail(Code.UNSUPPORTED_SETUP, message)
    config = _read_config(argv[1:])
    options = options_under(KEY, config.pop(KEY, True) if isinstance(config, dict) else True)
    if options is not None:
        from hf_safe_save.integrations.callback import SafeAdapterSave

        # Refuses a wrong value before the model is loaded.
        SafeAdapterSave(**options)
        refuse_unprotected_modes(config, f"set `{KEY}: false`")
    if options is None and os.environ.get("RANK", "0") == "0":
        logger.info("%s is false, so this run's saves are not protected.", KEY)
        _unseal_output(config)
    if _would_start_ranks():
        return _hand_over(config, options)

    from llamafactory.train.tuner import run_exp

    if options is not None:
        inject(Request.of_this_process().adding(options))
    run_exp(config)
    return 0


def _read_config(words: list[str]) -> dict[str, Any] | list[str]:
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
    # LLaMA-Factory would refuse it too, but not with ALLOW_EXTRA_ARGS.
    refuse_misspelt(KEY, config, words[0])
    return config


def _unseal_output(config: dict[str, Any] | list[str]) -> None:
    """A protected run's seal would call the adapter of this run damaged."""
    if isinstance(config, dict) and config.get("do_train") and config.get("output_dir"):
        atomic.remove_quietly(Path(str(config["output_dir"]), names.SEAL))


def _would_start_ranks() -> bool:
    # Set by torchrun, deepspeed and accelerate: this process is a rank already.
    if "LOCAL_RANK" in os.environ:
        return False
    from llamafactory.extras.misc import get_device_count

    if is_enabled("FORCE_TORCHRUN") or is_enabled("USE_MCA"):
        return True
    return get_device_count() > 1 and not is_enabled("USE_RAY") and not is_enabled("USE_KT")


def _hand_over(config: dict[str, Any] | list[str], options: dict[str, Any] | None) -> int:
    """Runs `llamafactory-cli train`, which splits its arguments at spaces on their way to the ranks."""
    from omegaconf import OmegaConf

    # It takes torchrun from PATH, and this Python's environment may not be activated.
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    # Not `python -m`, under which a datasets.py in the working folder would hide the package.
    if (program := shutil.which("llamafactory-cli", path=path)) is None:
        raise fail(Code.UNSUPPORTED_SETUP, "llamafactory-cli is not on PATH, and it has to start the ranks.")
    parent = None if _is_one_word(tempfile.gettempdir()) else "/tmp"
    with tempfile.TemporaryDirectory(
        prefix="hf-safe-save-", dir=parent, ignore_cleanup_errors=True
    ) as folder:
        if isinstance(config, dict):
            file = Path(folder, "config.yaml")
            # It may hold a token.
            file.touch(mode=0o600)
            OmegaConf.save(config, file)
            config = [str(file)]
        if split := [word for word in config if not _is_one_word(word)]:
            message = f"LLaMA-Factory's launcher cannot pass on {split[0]!r}. Put it in a config file."
            raise fail(Code.BAD_ARGUMENT, message)
        line, environment = [program, "train", *config], {**os.environ, "PATH": path}
        status = (
            supervise(line, environment) if options is None else run_protected(line, options, environment)
        )
    return status if status >= 0 else 128 - status


def _is_one_word(text: str) -> bool:
    return text.split() == [text]
