"""Every rank's rollouts in one Parquet file, written by rank 0 alone."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from hf_safe_save.distributed.coordinator import Coordinator, checked_timeout, coordinate, is_distributed
from hf_safe_save.distributed.gather import Gather
from hf_safe_save.distributed.shards import LocalShard, Region, flat_region
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code, Report, size_text
from hf_safe_save.log import logger
from hf_safe_save.storage import atomic

_ADVICE = "Every rank must call save_rollouts(), with empty columns if it has no rows; only one rank writes."


def save_rollouts(
    columns: Mapping[str, Any], path: str | os.PathLike[str], *, timeout: float | None = None
) -> Report:
    """Writes all ranks' rows to the Parquet file `path`, in the order of the ranks, or every rank raises.

    Every rank calls it with its own rows. Each column is a list, tensor or array with one entry a row;
    entries may be of any length. A file that is already there stays until the new one is proven.
    """
    started = time.perf_counter()
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not is_distributed():
        message = (
            "This is one of several processes, but they have no process group, so each would write over the "
            "others' rows. Create the Accelerator or the Trainer first, or call init_process_group()."
        )
        raise fail(Code.UNSUPPORTED_SETUP, message)
    with coordinate("rollouts", checked_timeout(timeout), _ADVICE) as coordinator:
        file = coordinator.agree(lambda: _checked_file(path))
        # Imports pyarrow, which TRL's users have and others need not.
        from hf_safe_save.integrations.trl import tables

        table = coordinator.agree(lambda: tables.table_of(columns))
        coordinator.decide(lambda: table.column_names, tables.require_same_columns)
        parts = _collect(coordinator, coordinator.agree(lambda: tables.serialize(table)))

        def write() -> None:
            joined = tables.join(parts)
            with atomic.Transaction() as transaction:
                atomic.clear_temporaries(file.parent)
                tables.stage_parquet(transaction, file, joined)
                transaction.commit()
            logger.info(
                "Saved and verified %d rollouts (%s) from %d rank%s in %.2f s: %s",
                joined.num_rows,
                size_text(file.stat().st_size),
                coordinator.size,
                "s" if coordinator.size > 1 else "",
                time.perf_counter() - started,
                file,
            )

        coordinator.from_leader(write)
    return Report(str(file))


def _checked_file(path: object) -> Path:
    if importlib.util.find_spec("pyarrow") is None:
        raise fail(Code.UNSUPPORTED_SETUP, "save_rollouts() needs pyarrow, which is not installed.")
    if not isinstance(path, (str, os.PathLike)) or os.path.isdir(path):
        raise fail(Code.BAD_ARGUMENT, f"path must be the name of a file, not {path!r:.200}.")
    return Path(path)


def _collect(coordinator: Coordinator, own: bytearray) -> list[bytes]:
    """On the leader, each rank's bytes. They go over the process group: nodes need not share a disk."""
    if coordinator.size == 1:
        return [bytes(own)]
    sizes: list[int] = coordinator.decide(lambda: len(own), list)
    # The ranks' bytes, back to back, are gathered as one sharded tensor.
    bounds, peers = [0, *itertools.accumulate(sizes)], tuple(coordinator.ranks)
    local, region = torch.frombuffer(own, dtype=torch.uint8), functools.partial(_share, bounds)
    shards = {"rows": LocalShard((bounds[-1],), torch.uint8, False, local, peers, region)}
    gather = coordinator.agree(lambda: Gather(shards, coordinator.rank, coordinator.leads))
    gather.run([coordinator.leader])

    def split() -> list[bytes]:
        spans = list(itertools.pairwise(bounds))
        return [rows[start:stop].tobytes() for rows in gather.finish().values() for start, stop in spans]

    return coordinator.agree(split)


def _share(bounds: list[int], rank: int) -> Region:
    return flat_region(bounds[-1], bounds[rank], bounds[rank + 1])
