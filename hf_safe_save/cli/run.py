"""`hf-safe-save run`: the flags, and the environment by which a command's Python processes get the callback.

`startup/sitecustomize.py` takes over in each of those processes.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hf_safe_save.cli.supervisor import end_like, supervise
from hf_safe_save.findings import printable
from hf_safe_save.integrations.options import Option, callback_options
from hf_safe_save.integrations.request import VARIABLE, Request

# As in a shell.
_CANNOT_EXECUTE, _NOT_FOUND = 126, 127
_STARTUP = Path(__file__).absolute().with_name("startup")
_FLAGS = {"true": True, "false": False}
_NONE_PROTECTED = (
    "No Trainer was protected: on this machine, none was seen to train. If one did, its "
    "Python lacks this package, was started with -E, -I or -S, or lost the PYTHONPATH that this command sets."
)


def main(argv: list[str]) -> int:
    """Gives the command's exit status."""
    parser = _parser()
    options = vars(parser.parse_args(argv))
    words = options.pop("command")
    if not (command := words[1:] if words[:1] == ["--"] else words) or not command[0]:
        parser.error("there is no command to run")
    return end_like(run_protected(command, options, os.environ))


def run_protected(command: list[str], options: dict[str, Any], environment: Mapping[str, str]) -> int:
    """Gives the exit status, or the negative of the signal that ended the command."""
    with tempfile.TemporaryDirectory(prefix="hf-safe-save-", ignore_cleanup_errors=True) as folder:
        receipt = Path(folder, "protected")
        request = Request.of_this_process().adding(options, str(receipt))
        path = os.pathsep.join(filter(None, [str(_STARTUP), environment.get("PYTHONPATH")]))
        try:
            status = supervise(command, {**environment, "PYTHONPATH": path, VARIABLE: request.encode()})
        except OSError as error:
            advice = " Put `python` in front of a script." if command[0].endswith(".py") else ""
            _say(f"Cannot run {printable(command[0])}: {error.strerror}.{advice}")
            return _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_EXECUTE
        if not receipt.exists():
            _say(_NONE_PROTECTED)
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hf-safe-save run",
        usage="%(prog)s [OPTIONS] -- COMMAND...",
        description="Runs COMMAND. Every Trainer in it or in its child processes gets SafeAdapterSave.",
        epilog="Exit status: that of COMMAND.",
        argument_default=argparse.SUPPRESS,
        # A later option must not make a script's abbreviation ambiguous.
        allow_abbrev=False,
    )
    for option in callback_options():
        meaning = f"{option.meaning} (default: {option.default})".replace("%", "%%")
        parser.add_argument(f"--{option.name.replace('_', '-')}", help=meaning, **_form_of(option))
    parser.add_argument("command", nargs=argparse.REMAINDER, default=[], help=argparse.SUPPRESS)
    return parser


def _form_of(option: Option) -> dict[str, Any]:
    if option.types == {"bool"}:
        return {"action": argparse.BooleanOptionalAction}
    if option.words:
        choices = {**{word: word for word in option.words}, **(_FLAGS if "bool" in option.types else {})}
        return {"type": _one_of(choices), "metavar": "{" + ",".join(choices) + "}"}
    return {"type": float if "float" in option.types else int if "int" in option.types else str}


def _one_of(choices: dict[str, Any]) -> Callable[[str], Any]:
    def choose(word: str) -> Any:
        if word.lower() not in choices:
            raise argparse.ArgumentTypeError(f"{word!r} is not one of {', '.join(choices)}")
        return choices[word.lower()]

    return choose


def _say(message: str) -> None:
    """A standard error that is closed must not change the exit status, nor send this to standard output."""
    with contextlib.suppress(OSError):
        if sys.stderr is not None:
            os.write(2, f"hf-safe-save: {message}\n".encode(errors="backslashreplace"))
