"""Describes the training data by a sample of its rows, so that one experiment can be told from another.

It looks only at what a dataset stores, and calls none of its code but `len`. Asking for a row may augment it,
move a random state or read from a disk, and a stream cannot be read twice.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
import os
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import IterableDataset, Subset

from hf_safe_save.integrations.transformers.patching import derives_from
from hf_safe_save.log import logger

_ROWS, _ITEMS_OF_A_ROW, _DEPTH = 128, 2048, 5
_LARGEST_COLUMN = 16_000_000
_SHORTEST_HEADER = 8
# Where a file lies differs from one machine to the next, and its name does not.
_PATH = re.compile(r"(/|~/|\.\.?/|[A-Za-z]:\\|\w+://)[^\n]{1,1000}\.\w{1,5}")
# Attributes that have an entry for each row, and serve to augment it.
_DRAWN = re.compile(r"seed|rng|random|noise|cache", re.I)
_ARRAYS = (torch.Tensor, np.ndarray)


def describe_data(dataset: Any) -> str | None:
    """Such as "1,200 rows with the digest 5f0c2a9e". None if there is no telling."""
    if dataset is None:
        return None
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        return "a stream"
    try:
        count = len(dataset)
        places = sorted({n * (count - 1) // (_ROWS - 1) for n in range(_ROWS)}) if count else []
        columns: dict[str, list[Any]] = {}
        for name, value in _stored(dataset, places, "", _DEPTH):
            columns.setdefault(name, []).append(value)
    except Exception as error:  # A dataset may be anything, and no run must end over its description.
        logger.debug("The training data cannot be described: %r", error)
        return None
    # Numbers that a model has computed, such as DPO's reference scores, differ between devices.
    exact = {name: values for name, values in columns.items() if not any(map(_has_floats, values))}
    text = repr([(name, _without_header(values)) for name, values in sorted((exact or columns).items())])
    return f"{count:,} rows with the digest {xxhash.xxh3_64_hexdigest(text.encode(errors='replace'))[:8]}"


def _stored(dataset: Any, places: list[int], name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Each value in the rows at `places`, with the name of its column."""
    if isinstance(dataset, Subset):
        yield from _stored(dataset.dataset, [int(dataset.indices[place]) for place in places], name, depth)
    elif derives_from(dataset, "datasets", "Dataset"):
        # As Arrow, no transform runs and no image is decoded.
        (raw := copy.copy(dataset)).set_format("arrow")
        table = raw[places]
        for column in (c for c in table.column_names if table[c].nbytes < _LARGEST_COLUMN):
            yield from _stored(table[column].to_pylist(), list(range(len(places))), f"{name}.{column}", depth)
    elif derives_from(dataset, "pandas"):
        yield from _stored(dataset.iloc[places].to_numpy().tolist(), list(range(len(places))), name, depth)
    elif type(dataset) is dict and 0 in dataset:
        yield from _stored(list(dataset.values()), places, name, depth)
    elif type(dataset) in (list, tuple, range, deque) or isinstance(dataset, _ARRAYS):
        for place in places:
            yield from _values(dataset[place], name, depth)
    elif depth:
        # Any other object is described by those of its attributes that hold rows, or else by its numbers.
        fields = dict(dataset) if isinstance(dataset, Mapping) else getattr(dataset, "__dict__", {})
        found = [
            pair
            for key, held in fields.items()
            if not _DRAWN.search(str(key))
            for pair in _held(held, dataset, places, f"{name}.{key}", depth - 1)
        ]
        yield from found or ((f"{name}.{key}", value) for key, value in fields.items() if type(value) is int)


def _held(held: Any, owner: Any, places: list[int], name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """The same for an attribute of the dataset `owner`, unless it is a setting, a cache or a tokenizer."""
    is_rows = hasattr(held, "__getitem__") and not isinstance(held, (str, bytes, IterableDataset))
    if isinstance(held, Mapping) and not (type(held) is dict and 0 in held and len(held) == len(owner)):
        # Columns by their names, as a tokenizer gives them.
        if len(held) <= _ROWS and all(isinstance(key, str) for key in held):
            for key, column in held.items():
                yield from _held(column, owner, places, f"{name}.{key}", depth - 1) if depth > 0 else ()
    elif is_rows and hasattr(held, "__len__") and getattr(held, "shape", None) != ():
        if len(held) >= len(owner):
            # It has a row for each of the owner's, or is cut into them.
            yield from _stored(held, [place * len(held) // len(owner) for place in places], name, depth)
        elif (
            isinstance(held, (list, tuple))
            and len(held) <= _ROWS
            and all(hasattr(part, "__len__") and not isinstance(part, str) for part in held)
        ):
            # The parts of a concatenation or of a TensorDataset.
            for number, part in enumerate(held):
                yield from _stored(
                    part,
                    sorted({p * len(part) // len(owner) for p in places}) if len(part) else [],
                    f"{name}.{number}",
                    depth,
                )


def _values(row: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(row, (*_ARRAYS, np.generic)):
        flat = row.reshape(-1)
        yield name, (flat[:_ITEMS_OF_A_ROW].tolist() + flat[_ITEMS_OF_A_ROW:][-_ITEMS_OF_A_ROW:].tolist())
    elif isinstance(row, (str, os.PathLike)):
        is_path = isinstance(row, os.PathLike) or _PATH.fullmatch(row)
        yield name, re.split(r"[/\\]", str(row))[-1] if is_path else _ends(str(row))
    elif isinstance(row, bytes):
        yield name, xxhash.xxh3_64_hexdigest(row)
    elif isinstance(row, (int, float)):
        yield name, row
    elif (
        isinstance(row, (list, tuple))
        and row
        and isinstance(row[0], (int, float))
        and isinstance(row[-1], (int, float))
    ):
        yield name, _ends(list(row))
    elif depth and isinstance(row, (Mapping, list, tuple)):
        for key, value in list(row.items() if isinstance(row, Mapping) else enumerate(row))[:32]:
            yield from _values(value, f"{name}.{key}", depth - 1)
    elif depth and (dataclasses.is_dataclass(row) or hasattr(row, "input_ids")):
        yield from _values(getattr(row, "__dict__", {}), name, depth - 1)


def _ends(items: Any) -> Any:
    """Padding may fill either end of a long row."""
    return items[:_ITEMS_OF_A_ROW] + items[_ITEMS_OF_A_ROW:][-_ITEMS_OF_A_ROW:]


def _has_floats(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, list) and value else value, float)


def _without_header(values: Sequence[Any]) -> Sequence[Any]:
    """Drops the beginning that all rows share, where some chat templates put today's date."""
    if all(isinstance(value, str) for value in values) or all(isinstance(value, list) for value in values):
        shared = len(
            list(itertools.takewhile(lambda items: len(set(items)) == 1, zip(*values, strict=False)))
        )
        if shared >= _SHORTEST_HEADER and any(len(value) > shared for value in values):
            return [value[shared:] for value in values]
    return values
