"""`hf-safe-save llamafactory train`: what `hf-safe-save run` does, with the options in the run's config.

It starts the ranks itself, since LLaMA-Factory's launcher refuses our key and does not pass SIGTERM on.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from hf_safe_save.cli.supervisor import supervise
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.integrations.injection import Request, inject
from hf_safe_save.integrations.llamafactory.modes import is_enabled, refuse_unprotected_modes
from hf_safe_save.integrations.options import options_under, refuse_misspelt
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
    if _needs_torchrun():
        return _run_to_its_end([*_torchrun(), "--no-python", *_python("hf_safe_save"), "llamafactory", *argv])
    if options is None and os.environ.get("RANK", "0") == "0":
        logger.info("%s is false, so this run's saves are not protected.", KEY)
        _unseal_output(config)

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


def _needs_torchrun() -> bool:
    # Set by torchrun, deepspeed and accelerate, whether we started them or the user did.
    if "LOCAL_RANK" in os.environ:
        return False
    from llamafactory.extras.misc import get_device_count

    if is_enabled("FORCE_TORCHRUN") or is_enabled("USE_MCA"):
        return True
    return get_device_count() > 1 and not is_enabled("USE_RAY") and not is_enabled("USE_KT")


def _torchrun() -> list[str]:
    """What LLaMA-Factory's launcher makes of the environment. That one can only start its own file."""
    from llamafactory.extras.misc import find_available_port, get_device_count

    setting = os.environ.get
    address, port = setting("MASTER_ADDR", "127.0.0.1"), setting("MASTER_PORT") or find_available_port()
    options = {
        "nnodes": setting("NNODES", "1"),
        "nproc_per_node": setting("NPROC_PER_NODE", get_device_count()),
    }
    if "RDZV_ID" in os.environ:
        if "MIN_NNODES" in os.environ and "MAX_NNODES" in os.environ:
            options["nnodes"] = f"{setting('MIN_NNODES')}:{setting('MAX_NNODES')}"
        options.update(
            rdzv_id=setting("RDZV_ID"),
            rdzv_backend="c10d",
            rdzv_endpoint=f"{address}:{port}",
            max_restarts=setting("MAX_RESTARTS", "0"),
        )
    else:
        options.update(node_rank=setting("NODE_RANK", "0"), master_addr=address, master_port=port)
    return [*_python("torch.distributed.run"), *(f"--{k}={v}" for k, v in options.items())]


def _python(module: str) -> list[str]:
    """`-m` would let a user's datasets.py in the working folder hide the package, unless it does already."""
    if os.getcwd() in sys.path:
        return [sys.executable, "-u", "-m", module]
    run = f"runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    return [
        sys.executable,
        "-u",
        "-c",
        f"import sys; sys.path[:] = filter(None, sys.path); import runpy; {run}",
    ]


def _run_to_its_end(command: list[str]) -> int:
    environment = dict(os.environ)
    if is_enabled("OPTIM_TORCH", "1"):
        environment.update(
            PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True", TORCH_NCCL_AVOID_RECORD_STREAMS="1"
        )
    status = supervise(command, environment)
    return status if status >= 0 else 128 - status
