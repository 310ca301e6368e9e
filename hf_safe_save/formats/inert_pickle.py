"""Reads a pickle as data. Nothing that it names is imported or called.

The standard unpickler cannot do this job: with any `find_class`, a damaged file can still make it
allocate gigabytes or overflow the C stack, and the classes in a shard need DeepSpeed to import.
"""

from __future__ import annotations

import os
import pickletools
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any, BinaryIO

from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code

# An operation can take 130 bytes of memory, and a byte of text four. A tensor takes about 30 operations.
MAX_BYTES = 40_000_000
MAX_OPERATIONS = 5_000_000
MAX_DEPTH = 64

_DICTS = frozenset({"collections.OrderedDict", "collections.defaultdict", "builtins.dict"})
_ALLOWED_NAMES = _DICTS | {
    "_codecs.encode", "argparse.Namespace", "builtins.bytearray", "builtins.complex", "builtins.frozenset",
    "builtins.int", "builtins.list", "builtins.set", "builtins.slice", "builtins.tuple",
    "collections.Counter",
}  # fmt: skip
_ALLOWED_PACKAGES = frozenset(
    {"accelerate", "deepspeed", "numpy", "pathlib", "peft", "torch", "transformers"}
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = frozenset(
    {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "STRING"}
    | {"BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"}
    | {"UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"}
)
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


@dataclass(eq=False, repr=False, slots=True)
class Named:
    """A class or function, by name. With `arguments`, the object that calling it would have given."""

    name: str
    arguments: Any = None
    state: Any = None


class WithAttributes(dict[Any, Any]):
    """A pickle's outermost dict, if it had attributes besides its items, as a state dict does."""

    attributes: dict[Any, Any]


def load(
    stream: BinaryIO,
    file: object,
    stored: Callable[[Any], Any] | None = None,
    max_operations: int | None = None,
) -> Any:
    """The next pickle in `stream`, which is in memory. Raises ValueError if it is malformed.

    `stored` resolves the references to data outside the pickle.
    """
    try:
        _check_length(stream, max_operations or MAX_OPERATIONS, file)
        value = _Machine(file, stored).run(stream)
    except (IndexError, KeyError, TypeError, AttributeError, OverflowError, DeprecationWarning) as error:
        raise ValueError("malformed pickle") from error
    _check_depth(value, file)
    return value


def over_limit(what: str, file: object) -> SafeSaveError:
    return fail(Code.OVER_LIMIT, f"The pickle in this file is over the limit of {what}.", file=file)


class _Machine:
    def __init__(self, file: object, stored: Callable[[Any], Any] | None) -> None:
        self.file, self.stored = file, stored
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def run(self, stream: BinaryIO) -> Any:
        stack, memo = self.stack, self.memo
        argument: Any
        for operation, argument, _ in pickletools.genops(stream):
            name = operation.name
            if name in ("BINPUT", "LONG_BINPUT", "PUT"):
                memo[argument] = stack[-1]
            elif name in _LITERALS:
                stack.append(argument)
            elif name in ("BINGET", "LONG_BINGET", "GET"):
                stack.append(memo[argument])
            elif name == "MEMOIZE":
                memo[len(memo)] = stack[-1]
            elif name == "MARK":
                self.marks.append(len(stack))
            elif name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            elif name not in ("PROTO", "FRAME", "STOP"):
                self._build(name, argument)
        return stack.pop()

    def _build(self, name: str, argument: Any) -> None:
        stack = self.stack
        if name in _TUPLES or name == "TUPLE":
            stack.append(tuple(self._take(_TUPLES.get(name))))
        elif name in ("EMPTY_LIST", "EMPTY_SET", "LIST", "FROZENSET"):
            stack.append(self._take(0 if name.startswith("EMPTY") else None))
        elif name in ("APPEND", "APPENDS", "ADDITEMS"):
            items = self._take(1 if name == "APPEND" else None)
            if not isinstance(stack[-1], Named):
                stack[-1].extend(items)
        elif name in ("EMPTY_DICT", "DICT"):
            stack.append(_pairs(self._take(None if name == "DICT" else 0)))
        elif name in ("SETITEM", "SETITEMS"):
            pairs = _pairs(self._take(2 if name == "SETITEM" else None))
            if not isinstance(stack[-1], Named):
                stack[-1].update(pairs)
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            stack.append(self._allow(*(argument.split(" ", 1) if name == "GLOBAL" else self._take(2))))
        elif name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            called, arguments = self._take(3 if name == "NEWOBJ_EX" else 2)[:2]
            stack.append({} if called.name in _DICTS else Named(called.name, arguments))
        elif name == "BUILD":
            state = stack.pop()
            if isinstance(stack[-1], Named):
                stack[-1].state = state
            elif len(stack) == 1 and type(stack[0]) is dict and type(state) is dict:
                stack[0] = outermost = WithAttributes(stack[0])
                outermost.attributes = state
        elif name == "BINPERSID" and self.stored:
            stack.append(self.stored(stack.pop()))
        elif name in ("POP", "POP_MARK"):
            self._take(1 if name == "POP" else None)
        elif name == "INST":
            raise self._refusal(argument.replace(" ", "."))
        else:
            raise ValueError(f"the operation {name} has no place in a checkpoint")

    def _take(self, count: int | None) -> list[Any]:
        """The top `count` items, or with None all since the last mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise IndexError
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def _allow(self, module: str, name: str) -> Named:
        full = ".".join((module.replace("__builtin__", "builtins"), name))
        if full not in _ALLOWED_NAMES and module.partition(".")[0] not in _ALLOWED_PACKAGES:
            raise self._refusal(full)
        return Named(full)

    def _refusal(self, name: str) -> SafeSaveError:
        return fail(
            Code.PICKLE_REFUSED,
            f"The pickle names {name[:200]}, which is not on the allow-list. Nothing in it was run. "
            "Likely cause: an object was saved in place of tensors, or the file is not to be trusted.",
            file=self.file,
        )


def _pairs(items: list[Any]) -> dict[Any, Any]:
    # Hashing nested tuples takes exponential time and unbounded stack.
    keys = (Named("builtins.tuple", key) if type(key) is tuple else key for key in items[::2])
    return dict(zip(keys, items[1::2], strict=True))


def _check_length(stream: BinaryIO, limit: int, file: object) -> None:
    """Counting builds nothing, so it refuses sooner than running would. An operation takes a byte or more."""
    start = stream.tell()
    size = stream.seek(0, os.SEEK_END) - start
    stream.seek(start)
    if size > limit and any(islice(pickletools.genops(stream), limit, limit + 1)):
        raise over_limit(f"{limit:,} operations", file)
    stream.seek(start)


def _check_depth(value: Any, file: object) -> None:
    level, seen = [value], set()
    for _ in range(MAX_DEPTH + 1):
        children: list[Any] = []
        for item in level:
            if type(item) in (dict, WithAttributes, list, tuple, Named) and item and id(item) not in seen:
                seen.add(id(item))
                if isinstance(item, Named):
                    children += (item.arguments, item.state)
                else:
                    children += (*item, *item.values()) if isinstance(item, dict) else item
        if not (level := children):
            return
    raise over_limit(f"{MAX_DEPTH} levels of nesting", file)
