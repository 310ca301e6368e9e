"""Rollouts as Arrow tables: one rank's columns, all ranks' together, and their file."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Set
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from hf_safe_save.errors import SafeSaveError, fail, failure
from hf_safe_save.findings import Code, Finding, Severity
from hf_safe_save.storage.atomic import Transaction

# `datasets` holds a whole row group in memory.
_ROW_GROUP_BYTES = 64 * 2**20


def table_of(columns: object) -> Any:
    if not isinstance(columns, Mapping) or not all(isinstance(name, str) for name in columns):
        message = f"columns must map names to lists, tensors or arrays, and is {columns!r:.100}."
        raise fail(Code.BAD_ARGUMENT, message)
    arrays = {name: _array(name, column) for name, column in columns.items()}
    rows = mode(map(len, arrays.values())) if arrays else 0
    if uneven := [name for name, array in arrays.items() if len(array) != rows]:
        usual = next(name for name in arrays if name not in uneven)
        found = ", ".join(f"{name!r} has {len(arrays[name])}" for name in uneven)
        message = f"Each column needs one entry a row. The column {usual!r} has {rows}, but {found}."
        raise fail(Code.BAD_ARGUMENT, message)
    return pa.table(arrays)


def require_same_columns(names_by_rank: list[list[str]]) -> None:
    findings = []
    for name in dict.fromkeys(name for names in names_by_rank for name in names):
        lacking = tuple(rank for rank, names in enumerate(names_by_rank) if name not in names)
        if lacking:
            holder = next(rank for rank, names in enumerate(names_by_rank) if name in names)
            message = f"The column {name!r} is missing, which rank {holder} has. Nothing was written."
            findings.append(Finding(Code.RANKS_DISAGREE, Severity.ERROR, message, ranks=lacking))
    if findings:
        raise failure(*findings)
    if not names_by_rank[0]:
        raise fail(Code.BAD_ARGUMENT, "There are no columns.")


def serialize(table: Any) -> bytearray:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytearray(sink.getvalue())


def join(parts: list[bytes]) -> Any:
    """`parts` are the ranks' serialized tables."""
    tables = [pa.ipc.open_stream(part).read_all() for part in parts]
    if not any(table.num_rows for table in tables):
        raise fail(Code.BAD_ARGUMENT, "No rank has any rows, and `datasets` cannot load such a file.")
    return pa.table({name: _joined_column(tables, name) for name in tables[0].column_names})


def stage_parquet(transaction: Transaction, path: Path, table: Any) -> None:
    rows = max(1, table.num_rows * _ROW_GROUP_BYTES // max(table.nbytes, 1))
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, row_group_size=min(rows, table.num_rows))
    data = sink.getvalue()
    # These bytes hold the table, and the transaction proves that the disk holds these bytes.
    found = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
    if changed := [name for name in table.column_names if not _same(table[name], found[name])]:
        message = f"Parquet does not give back the column {changed[0]!r} as it was written."
        raise fail(Code.READ_BACK_DIFFERS, message, file=path)
    transaction.stage_chunks(path, [memoryview(data)])


def _array(name: str, column: Any) -> Any:
    is_listing = isinstance(column, Collection) and not isinstance(column, (str, bytes, Mapping, Set))
    if not is_listing or getattr(column, "ndim", 1) == 0:
        message = f"The column {name!r} must have one entry a row, and is {column!r:.100}."
        raise fail(Code.BAD_ARGUMENT, message)
    entries = column if isinstance(column, (torch.Tensor, np.ndarray)) else list(column)
    types: set[object] = set()
    try:
        plain = _plain(entries, types)
        # Among numbers of several types Arrow would refuse some, and round others to the first one's.
        array = pa.array(plain if len(types) <= 1 else _plain(entries, None))
        # Parquet lacks some of Arrow's types, such as a mapping with no keys.
        pq.write_table(pa.table({"column": array[:0]}), pa.MockOutputStream())
        return array
    except (pa.ArrowException, OverflowError, ValueError, TypeError, RuntimeError) as error:
        message = f"The entries of the column {name!r} are not of one type that Parquet can hold: {error}"
        raise fail(Code.BAD_ARGUMENT, message) from error


def _plain(value: Any, types: set[object] | None) -> Any:
    """What Arrow understands: no tensors, and no arrays of several dimensions.

    Arrays keep their types, which are noted in `types`. Without it, all numbers become Python's.
    """
    if isinstance(value, torch.Tensor):
        # float32 holds every narrower float exactly.
        is_narrow = value.is_floating_point() and value.element_size() < 4
        value = (value.float() if is_narrow else value).detach().cpu().numpy()
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype != object:
        # An empty tensor is float unless it is told otherwise, which says nothing about its column.
        if types is None or not value.size or value.dtype.kind not in "iufb":
            return value.tolist()
        if value.ndim <= 1:
            value = value.astype(np.float32) if value.dtype == np.float16 else value
            types.add(value.dtype)
            return value[()]
    if isinstance(value, Mapping):
        return {key: _plain(entry, types) for key, entry in value.items()}
    if isinstance(value, (list, tuple, np.ndarray)):
        return [_plain(entry, types) for entry in value] if _is_nested(value, types) else value
    if types is not None and value is not None:
        types.add(type(value))
    return value


def _is_nested(entries: Any, types: set[object] | None) -> bool:
    """False for a list of Python's numbers, which may be long and needs no work."""
    found = set(map(type, entries))
    if isinstance(entries, np.ndarray) or not found <= {int, float}:
        return True
    if types is not None:
        types |= found
    return False


def _joined_column(tables: list[Any], name: str) -> Any:
    """Integers give way to floats, and an empty list to any list."""
    columns = {rank: table.select([name]) for rank, table in enumerate(tables) if table.num_rows}
    schema = next(iter(columns.values())).schema
    for rank, column in columns.items():
        try:
            schema = pa.unify_schemas([schema, column.schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise _misfit(rank, column, schema) from error
    chunks = []
    for rank, column in columns.items():
        try:
            chunks += column.cast(schema)[name].chunks
        except pa.ArrowException as error:
            raise _misfit(rank, column, schema) from error
    return pa.chunked_array(chunks)


def _misfit(rank: int, column: Any, schema: Any) -> SafeSaveError:
    message = (
        f"The column {schema.names[0]!r} holds {column.schema.types[0]}, which does not fit the "
        f"{schema.types[0]} of other ranks. Nothing was written."
    )
    return failure(Finding(Code.RANKS_DISAGREE, Severity.ERROR, message, ranks=(rank,)))


def _same(written: Any, found: Any) -> bool:
    # Arrow takes no NaN for equal to another.
    return bool(written.equals(found)) or repr(written.to_pylist()) == repr(found.to_pylist())
