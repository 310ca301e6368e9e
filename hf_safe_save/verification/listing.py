"""`list`: a row for each checkpoint of a run, in a folder or at a URL. It never writes.

Its verdicts are the quick ones of `CheckpointStatus`, which miss damage that leaves a file's size as it was.
"""

from __future__ import annotations

import bisect
import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code
from hf_safe_save.formats import trainer_state
from hf_safe_save.formats.digests import read_record
from hf_safe_save.formats.final_record import FinalRecord
from hf_safe_save.formats.metrics import Metrics, metrics_by_step, metrics_of
from hf_safe_save.formats.tensors import adapter_digest
from hf_safe_save.formats.weights import open_tensors
from hf_safe_save.storage import names
from hf_safe_save.storage.remote import Storage, is_remote
from hf_safe_save.verification.final import read_final_record
from hf_safe_save.verification.latest import choose_among, list_checkpoints, list_earlier
from hf_safe_save.verification.retention import LIMIT, retain
from hf_safe_save.verification.status import END_OF_SAVE_STATE, CheckpointStatus, Verdict

_WRITTEN_LAST = (names.SEAL, names.TRAINER_STATE, END_OF_SAVE_STATE)
# How many bytes at the end of a trainer_state.json are searched for its last loss.
_TAIL = 8192
_OF_A_TRAINER = re.compile(r"trainer-\d+/")


@dataclass
class Row:
    """One checkpoint."""

    # Relative to the run.
    folder: str
    step: int
    verdict: Verdict
    size: int
    # When its last file was written, in seconds since 1970.
    time: float | None
    metrics: Metrics
    is_best: bool = False
    is_resumed: bool = False
    # The options for whose sake the run keeps it.
    kept_by: Sequence[str] = ()


class Final(NamedTuple):
    folder: str
    # None if nothing says which step the folder holds, and then `reason` says why.
    record: FinalRecord | None
    reason: str = ""


_UNRECORDED = Final(names.FINAL_ADAPTER, None, f"it has no {names.FINAL_RECORD}")


class Listing(NamedTuple):
    # The run's path, or its URL without secrets.
    path: str
    # In the order in which they were saved.
    rows: list[Row]
    # The evaluation metric by which the best was chosen, or else a loss.
    metric: str | None
    final: Final | None
    # True if an adapter's file had changed in size, so that only its tensors could tell.
    tensors_read: bool
    # The other runs in it: those in _earlier/, or in a mirror those of a command's further Trainers.
    others: Sequence[Listing] = ()


def list_run(run: str) -> Listing:
    """Raises if the run cannot be listed. What is wrong with a checkpoint is in its row."""
    if is_remote(run):
        storage = Storage(run)
        if not (files := list(storage.files())):
            raise fail(Code.CANNOT_CHECK, "There are no files here.", file=storage.url)
        places = sorted(
            {name.partition("/")[0] for name in files if _OF_A_TRAINER.match(name)}, key=lambda p: (len(p), p)
        )
        return _at_url(storage, files)._replace(
            others=[_at_url(inner, list(inner.files())) for inner in map(storage.inside, places)]
        )
    folder = Path(os.path.expanduser(run))
    if not run or not folder.is_dir():
        raise fail(Code.CANNOT_CHECK, "There is no such folder.", file=run)
    found = list_checkpoints(folder, quick=True)
    if not found and names.step_of(folder) is not None:
        raise fail(
            Code.CANNOT_CHECK, "This is one checkpoint. List the folder above, or verify it.", file=run
        )
    earlier = [
        _listing(str(p), p, list_checkpoints(p, quick=True), _final_in_folder(p))
        for p in list_earlier(folder)
    ]
    return _listing(run, folder, found, _final_in_folder(folder))._replace(others=earlier)


def _at_url(storage: Storage, files: list[str]) -> Listing:
    return _listing(storage.url, Path(), list_checkpoints(storage, quick=True), _final_at_url(storage, files))


def _listing(path: str, top: Path, checkpoints: list[CheckpointStatus], final: Final | None) -> Listing:
    newest_first = checkpoints[::-1]
    rows = {
        found: Row(
            "/".join(found.path.parts[len(top.parts) :]),
            found.step,
            found.glance,
            sum(found.sizes.values()),
            _time_of(found),
            metrics,
        )
        for found, metrics in zip(newest_first, _metrics_of_each(newest_first), strict=True)
    }

    def look_closer(found: CheckpointStatus) -> Verdict:
        """Reading headers takes too long for all checkpoints, so only the candidates for a resume get it."""
        rows[found].verdict = found.verdict
        return found.verdict

    if chosen := choose_among(newest_first, look_closer)[0]:
        rows[chosen].is_resumed = True
    # The newest knows the best, even if it has nothing to resume from.
    finished = {found: row for found, row in rows.items() if row.verdict.state != "unfinished"}
    logged_by = (row for row in finished.values() if row.verdict.state not in ("damaged", "accelerate"))
    last = next((row.metrics for row in logged_by), Metrics())
    if best := next((row for found, row in finished.items() if found.path.name == last.best), None):
        best.is_best = True
    newest = next((found for found in newest_first if found.sealed), None)
    if newest and newest.seal:
        keep = newest.seal.keep
        reasons = retain(checkpoints, keep, newest.path.name, newest.seal.best).reasons
        for found, row in rows.items():
            row.kept_by = [why for why in reasons.get(found.path.name, ()) if keep.limit or why != LIMIT]
    # The Trainer stores the metric's name only in a pickle, so it is told by its value.
    at_best = [name for name, v in best.metrics.evaluation.items() if v == last.best_metric] if best else []
    logged = [name for row in rows.values() for name in row.metrics.evaluation]
    at_best += [name for name in logged if newest and newest.seal and name == newest.seal.keep.metric]
    metric = next(iter(at_best + [name for name in logged if name.endswith("loss")] + logged), None)
    return Listing(path, list(rows.values())[::-1], metric, final, any(found.examined for found in rows))


def _metrics_of_each(newest_first: list[CheckpointStatus]) -> Iterator[Metrics]:
    """From the seal, or else from the Trainer's log.

    Each checkpoint has the log of all the run so far, so to parse every one would take quadratic time. A
    later checkpoint's log serves for an earlier one that ends with the same loss.
    """
    later: list[tuple[int, Metrics]] = []
    parsed = Metrics()
    for found in newest_first:
        place = bisect.bisect(later, found.step, key=lambda entry: entry[0])
        known = later[place - 1][1] if place else Metrics()
        if found.seal and found.seal.metrics:
            yield found.seal.metrics
        elif known.loss is not None and repr(known.loss).encode() in _end_of_state(found):
            yield known._replace(best=parsed.best, best_metric=parsed.best_metric)
        else:
            state = _trainer_state(found)
            later = sorted(metrics_by_step(state.get("log_history", ())).items())
            yield (parsed := metrics_of(state))


def _end_of_state(found: CheckpointStatus) -> bytes:
    path, size = found.path / names.TRAINER_STATE, found.sizes.get(names.TRAINER_STATE, 0)
    if found.storage:
        return found.storage.read_range(path.as_posix(), max(0, size - _TAIL), size) if size else b""
    with contextlib.suppress(OSError):
        if size:
            with open(path, "rb") as file:
                file.seek(max(0, size - _TAIL))
                return file.read(_TAIL)
    return b""


def _trainer_state(found: CheckpointStatus) -> dict[str, Any]:
    if found.storage is None:
        return trainer_state.read_trainer_state(found.path)
    name = (found.path / names.TRAINER_STATE).as_posix()
    with contextlib.suppress(SafeSaveError, OSError, ValueError):
        return trainer_state.parse_trainer_state(
            found.storage.read(name, trainer_state.MAX_BYTES).decode(), name
        )
    return {}


def _time_of(found: CheckpointStatus) -> float | None:
    last = next((found.path / name for name in _WRITTEN_LAST if name in found.sizes), None)
    with contextlib.suppress(OSError):
        if last:
            return found.storage.modified(last.as_posix()) if found.storage else last.stat().st_mtime
    return None


def _final_among(folders: list[str]) -> str | None:
    """Of the folders that have a record. `subdir` gives the final adapter another name."""
    return names.FINAL_ADAPTER if names.FINAL_ADAPTER in folders else min(folders, default=None)


def _final_in_folder(run: Path) -> Final | None:
    others = (name for name in os.listdir(run) if not name.startswith(("checkpoint-", "_")))
    folder = _final_among([name for name in others if os.path.isfile(run / name / names.FINAL_RECORD)])
    if folder is None:
        return _UNRECORDED if (run / names.FINAL_ADAPTER).is_dir() else None
    try:
        record = read_final_record(run, folder)
        for home, digest in record.adapters.items():
            if not (weights := run / folder / home / names.WEIGHTS).with_suffix(".bin").exists():
                digests = read_record(open_tensors(weights).metadata, weights)
                if digests and adapter_digest(digests.tensors) != digest:
                    return Final(folder, None, "other weights were saved over it")
    except (SafeSaveError, OSError) as error:
        return Final(folder, None, str(error).rstrip("."))
    return Final(folder, record)


def _final_at_url(storage: Storage, files: list[str]) -> Final | None:
    places = (path.partition("/") for path in files if not path.startswith(("checkpoint-", "_")))
    folder = _final_among([top for top, _, name in places if name == names.FINAL_RECORD])
    if folder is None:
        return _UNRECORDED if any(path.startswith(f"{names.FINAL_ADAPTER}/") for path in files) else None
    try:
        return Final(folder, read_final_record(storage, folder))
    except (SafeSaveError, OSError) as error:
        return Final(folder, None, str(error).rstrip("."))
