"""The options of `SafeAdapterSave`, for whatever takes them as text: flags, and keys in a framework's config.

They are read from the source of the callback's signature and docstring. Importing the class would load torch,
which costs `hf-safe-save run` seconds, and memory for as long as its command runs.
"""

from __future__ import annotations

import ast
import difflib
import functools
import re
from collections.abc import Iterable, Mapping
from importlib import resources
from typing import Any, NamedTuple

from hf_safe_save.errors import fail
from hf_safe_save.findings import Code


class Option(NamedTuple):
    name: str
    default: object
    # The names in its annotation, such as "bool" and "float".
    types: frozenset[str]
    # The strings of a `Literal` in its annotation.
    words: tuple[str, ...]
    meaning: str


@functools.cache
def callback_options() -> tuple[Option, ...]:
    """In the order of the signature."""
    source = resources.files("hf_safe_save.integrations").joinpath("callback.py").read_text(encoding="utf-8")
    callback = _definition(ast.parse(source).body, "SafeAdapterSave")
    signature = _definition(callback.body, "__init__").args
    meanings = dict(re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", ast.get_docstring(callback) or "", re.M))
    options = []
    for argument, default in zip(signature.kwonlyargs, signature.kw_defaults, strict=True):
        nodes = list(ast.walk(argument.annotation))
        option = Option(
            argument.arg,
            ast.literal_eval(default),
            frozenset(node.id for node in nodes if isinstance(node, ast.Name)),
            tuple(n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)),
            " ".join(meanings.get(argument.arg, "").split()),
        )
        options.append(option)
    return tuple(options)


def _definition(statements: Iterable[ast.stmt], name: str) -> Any:
    return next(statement for statement in statements if getattr(statement, "name", None) == name)


def options_under(key: str, setting: object) -> dict[str, Any] | None:
    """The callback's arguments, from what a framework's config has under `key`. None turns protection off."""
    if setting is False:
        return None
    options = {} if setting is True or setting is None else setting
    if not isinstance(options, Mapping):
        raise fail(Code.BAD_ARGUMENT, f"{key} must be a mapping of options, true or false, not {setting!r}.")
    known = [option.name for option in callback_options()]
    if unknown := [str(name) for name in options if name not in known]:
        guesses = difflib.get_close_matches(unknown[0], known, 1)
        guess = f" Did you mean {guesses[0]!r}?" if guesses else ""
        names = ", ".join(map(repr, unknown))
        message = f"{key} has no option {names}.{guess} The options are: {', '.join(known)}."
        raise fail(Code.BAD_ARGUMENT, message)
    return dict(options)


def refuse_misspelt(key: str, keys: Iterable[object], file: object = None) -> None:
    """A framework that drops unknown keys would drop the options under a misspelt `key` in silence."""
    for near in difflib.get_close_matches(key, [str(other) for other in keys if other != key], cutoff=0.8):
        raise fail(Code.BAD_ARGUMENT, f"{near!r} is not a key. Did you mean {key!r}?", file=file)
