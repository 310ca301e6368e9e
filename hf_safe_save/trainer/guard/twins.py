"""Changing what one of the Trainer's methods calls, where that is a function and cannot be overridden."""

from __future__ import annotations

import types
from collections.abc import Mapping


def twin_of(function: types.FunctionType, stand_ins: Mapping[str, object]) -> types.FunctionType:
    """The same code, which sees `stand_ins` among its globals. The function's module stays as it is."""
    scope = {**function.__globals__, **stand_ins}
    twin = types.FunctionType(
        function.__code__, scope, function.__name__, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
