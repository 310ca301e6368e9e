"""`list`: a row for each checkpoint of a run, in a folder or at a URL. It never writes.

It reads seals, the ends of logs, and the names and sizes of files, but no tensors. So it misses damage
that leaves a file's size as it was, which `CheckpointStatus` finds.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code
from hf_safe_save.formats import bounded_json
from hf_safe_save.formats.digests import read_record
from hf_safe_save.formats.seal import COMPLETE, WRITING, FinalRecord, Seal, parse_final_record
from hf_safe_save.formats.tensors import adapter_digest
from hf_safe_save.formats.trainer_log import LogEnd, ReadRange, read_best, read_log_end
from hf_safe_save.formats.weights import open_tensors
from hf_safe_save.storage import names
from hf_safe_save.storage.remote import Storage, is_remote
from hf_safe_save.verification.latest import ONLY_SEALED, choose_among, list_checkpoints
from hf_safe_save.verification.mirrored import list_mirrored, size_damage
from hf_safe_save.verification.resume_files import is_for_resuming
from hf_safe_save.verification.status import FOR_ACCELERATE, CheckpointStatus, Verdict

_WEIGHTS = re.compile(r"(adapter_model|initial_adapter|value_head)\.(safetensors|bin)")
# save_state writes it after the models and optimizers. Another rank's may be there before those are.
_END_OF_SAVE_STATE = "random_states_0.pkl"
_WRITTEN_LAST = (names.SEAL, names.TRAINER_STATE, _END_OF_SAVE_STATE)


@dataclass
class Row:
    """One checkpoint. docs/reference/cli.md explains the states."""

    # Relative to the run.
    folder: str
    step: int
    state: str
    verdict: Verdict
    size: int
    # When its last file was written, in seconds since 1970.
    time: float | None
    log: LogEnd
    is_best: bool = False
    is_resumed: bool = False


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


class _Found(NamedTuple):
    """A checkpoint, wherever it lies."""

    folder: str
    seal: Seal | None
    seal_error: SafeSaveError | None
    sizes: Mapping[str, int]
    time: float | None
    # Of its trainer_state.json.
    read: ReadRange
    # None at a URL.
    status: CheckpointStatus | None = None

    @property
    def state_size(self) -> int:
        return self.sizes.get(names.TRAINER_STATE, 0)


def list_run(run: str) -> Listing:
    """Raises if the run cannot be listed. What is wrong with a checkpoint is in its row."""
    if is_remote(run):
        storage = Storage(run)
        if not (sizes := storage.files()):
            raise fail(Code.CANNOT_CHECK, "There are no files here.", file=storage.url)
        return _listing(storage.url, list(_at_url(storage, sizes)), _final_at_url(storage, sizes))
    folder = Path(os.path.expanduser(run))
    if not run or not folder.is_dir():
        raise fail(Code.CANNOT_CHECK, "There is no such folder.", file=run)
    found = list(_in_folder(folder))
    if not found and names.step_of(folder) is not None:
        raise fail(
            Code.CANNOT_CHECK, "This is one checkpoint. List the folder above, or verify it.", file=run
        )
    return _listing(run, found, _final_in_folder(folder))


def _listing(path: str, checkpoints: list[_Found], final: Final | None) -> Listing:
    rows: dict[Path, Row] = {}
    before = LogEnd()
    for found in checkpoints:
        log = read_log_end(found.read, found.state_size, before)
        before, folder = log if log.last_entry else before, Path(found.folder)
        size = sum(found.sizes.values())
        rows[folder] = Row(found.folder, names.step_of(folder) or 0, *_judge(found), size, found.time, log)
    by_folder = dict(zip(rows, checkpoints, strict=True))
    chosen = choose_among(reversed(rows), lambda f: _look_closer(rows[f], by_folder[f])).checkpoint
    if chosen:
        rows[chosen].is_resumed = True
    # The newest knows the best, even if it has nothing to resume from.
    unlogged = ("unfinished", "damaged", "accelerate")
    newest = next((by_folder[f] for f in reversed(rows) if rows[f].state not in unlogged), None)
    best, best_metric = read_best(newest.read, newest.state_size) if newest else (None, None)
    # By name: the path may be from another machine.
    name = re.split(r"[/\\]", (best or "").rstrip("/\\"))[-1]
    namesakes = [row for folder, row in rows.items() if folder.name == name and row.state != "unfinished"]
    if namesakes:
        namesakes[-1].is_best = True
    return Listing(path, list(rows.values()), _metric_of(list(rows.values()), best_metric), final)


def _judge(found: _Found) -> tuple[str, Verdict]:
    """The state, and whether it can be resumed as far as names and sizes tell."""
    seal = found.seal
    if found.seal_error:
        return "damaged", Verdict(found.seal_error.findings[0].message.rstrip("."))
    if not seal and names.TRAINER_STATE not in found.sizes and found.sizes.get(_END_OF_SAVE_STATE):
        return "accelerate", Verdict(FOR_ACCELERATE)
    if seal.state == WRITING if seal else not found.state_size or names.SIGTERM_MARKER in found.sizes:
        return "unfinished", Verdict("its save did not finish")
    if found.status is None and (seal is None or seal.state != COMPLETE):
        return "unsealed", Verdict(ONLY_SEALED)
    if seal is None:
        return "unsealed", Verdict()
    homes = {adapter.folder for adapter in seal.adapters if not adapter.copy}
    # From a URL, a resume takes all files or none.
    needed = {n: size for n, size in seal.files.items() if found.status is None or _is_weights(n, homes)}
    if damage := size_damage(needed, found.sizes):
        return "damaged", Verdict(damage)
    if not found.state_size:
        return "damaged", Verdict(f"it has lost {names.TRAINER_STATE}")
    if obstacle := _resume_files_obstacle(seal, found.sizes):
        return "weights-only", Verdict(obstacle)
    if seal.exploded:
        return "exploded", Verdict(doubt="its weights have exploded")
    if seal.state != COMPLETE:
        return "unsealed", Verdict(doubt="the other callbacks had not finished with it")
    return "sealed", Verdict()


def _is_weights(name: str, homes: set[str]) -> bool:
    folder, _, file = name.rpartition("/")
    return (folder or ".") in homes and _WEIGHTS.fullmatch(file) is not None


def _resume_files_obstacle(seal: Seal, sizes: Mapping[str, int]) -> str:
    """The backend's own files will do without the portable ones, and these without those."""
    own = {name: size for name, size in seal.files.items() if is_for_resuming(name)}
    portable = {name: own.pop(name) for name in list(own) if name.startswith(f"{names.PORTABLE}/")}
    if portable and not size_damage(portable, sizes):
        return ""
    if not any(name.startswith(("optimizer", "global_step")) for name in own):
        if seal.backend.startswith("zero") and not portable:
            return "it has none of DeepSpeed's own files"
        own |= portable
    # `latest` is text, which a copy may have given other line ends.
    return size_damage({n: sizes.get(n, 0) if n == "latest" else size for n, size in own.items()}, sizes)


def _look_closer(row: Row, found: _Found) -> Verdict:
    """Reading headers takes too long for all checkpoints, so only the candidates for a resume get it."""
    status = found.status if row.verdict.resumable else None
    if status and (obstacle := status.obstacle_in_headers()):
        row.state, row.verdict = "damaged", Verdict(obstacle)
    return row.verdict


def _metric_of(rows: list[Row], best_metric: object) -> str | None:
    """The Trainer stores the metric's name only in a pickle, so it is told by its value."""
    best = next((row.log.evaluation for row in rows if row.is_best), None) or {}
    at_best = [name for name, value in best.items() if value == best_metric]
    logged = [name for row in reversed(rows) for name in row.log.evaluation or ()]
    return next(iter(at_best + [name for name in logged if name.endswith("loss")] + logged), None)


def _in_folder(run: Path) -> Iterator[_Found]:
    for status in list_checkpoints(run):
        files = dict(_files_below(str(status.path)))
        yield _Found(
            "/".join(status.path.parts[len(run.parts) :]),
            status.seal,
            status.seal_error,
            {name: file.st_size for name, file in files.items()},
            next((files[name].st_mtime for name in _WRITTEN_LAST if name in files), None),
            functools.partial(_read_range, status.path / names.TRAINER_STATE),
            status,
        )


def _files_below(folder: str, prefix: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """A running job may delete any of them meanwhile."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                if entry.is_file():
                    yield prefix + entry.name, entry.stat()
                elif entry.is_dir(follow_symlinks=False):
                    yield from _files_below(entry.path, f"{prefix}{entry.name}/")


def _read_range(path: Path, start: int, end: int) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        file.seek(start)
        return file.read(end - start)
    return b""


def _at_url(storage: Storage, sizes: Mapping[str, int]) -> Iterator[_Found]:
    inside: dict[str, dict[str, int]] = {}
    for path, size in sizes.items():
        *top, name = path.split("/", 2 if path.startswith(f"{names.REPLACED}/") else 1)
        inside.setdefault("/".join(top), {})[name] = size
    for folder, seal, seal_error in list_mirrored(storage):
        files = inside.get(folder, {})
        time = next((storage.modified(f"{folder}/{name}") for name in _WRITTEN_LAST if name in files), None)
        read = functools.partial(storage.read_range, f"{folder}/{names.TRAINER_STATE}")
        yield _Found(folder, seal, seal_error, files, time, read)


def _final_among(folders: list[str]) -> str | None:
    """Of the folders that have a record. `subdir` gives the final adapter another name."""
    return names.FINAL_ADAPTER if names.FINAL_ADAPTER in folders else min(folders, default=None)


def _final_in_folder(run: Path) -> Final | None:
    others = (name for name in os.listdir(run) if not name.startswith(("checkpoint-", "_")))
    folder = _final_among([name for name in others if os.path.isfile(run / name / names.FINAL_RECORD)])
    if folder is None:
        return _UNRECORDED if (run / names.FINAL_ADAPTER).is_dir() else None
    try:
        path = run / folder / names.FINAL_RECORD
        record = parse_final_record(bounded_json.read_bytes(path), path)
        for home, digest in record.adapters.items():
            if not (weights := run / folder / home / names.WEIGHTS).with_suffix(".bin").exists():
                digests = read_record(open_tensors(weights).metadata, weights)
                if digests and adapter_digest(digests.tensors) != digest:
                    return Final(folder, None, "other weights were saved over it")
    except (SafeSaveError, OSError) as error:
        return Final(folder, None, str(error).rstrip("."))
    return Final(folder, record)


def _final_at_url(storage: Storage, sizes: Mapping[str, int]) -> Final | None:
    places = (path.partition("/") for path in sizes if not path.startswith(("checkpoint-", "_")))
    folder = _final_among([top for top, _, name in places if name == names.FINAL_RECORD])
    if folder is None:
        return _UNRECORDED if any(path.startswith(f"{names.FINAL_ADAPTER}/") for path in sizes) else None
    name = f"{folder}/{names.FINAL_RECORD}"
    try:
        return Final(
            folder, parse_final_record(storage.read(name, bounded_json.MAX_BYTES), storage.url_of(name))
        )
    except (SafeSaveError, OSError) as error:
        return Final(folder, None, str(error).rstrip("."))
