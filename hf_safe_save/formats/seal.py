"""A checkpoint's seal, safe_save.json: how far its save came, and what it held then.

docs/reference/formats.md has the fields. Keys are spelled out in the reader and the writer, so that the
classes can change and the files cannot.
"""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code
from hf_safe_save.formats import bounded_json
from hf_safe_save.formats.identity import Identity
from hf_safe_save.formats.keep import Keep
from hf_safe_save.formats.metrics import Metrics, for_json
from hf_safe_save.formats.trainer_state import read_trainer_state
from hf_safe_save.storage import atomic, names

VERSION = 3

# A seal's states, in order. `CheckpointStatus` says what follows from them.
WRITING = "writing"
# All files are written, but not yet synced and hashed. A copy that another callback makes says this.
SAVED = "saved"
COMPLETE = "complete"

# The sequence number of a seal on output_dir itself. Those of checkpoints start at 1.
OF_A_RUN = 0
# The names of the parts that stand for the Trainer's own files, and for the weights of a full model.
TRAINER, MODEL = "trainer", "model"


@dataclass(frozen=True)
class SealedAdapter:
    name: str
    # Relative to the checkpoint; "." is the checkpoint itself.
    folder: str
    digest: str
    # Differs from `digest` when another callback replaced the file with a sound one.
    live_digest: str
    # True for the second copy that `subdir=` asks for.
    copy: bool = False
    # True if its weights are finite, and far too large.
    exploded: bool = False


@dataclass(frozen=True)
class Seal:
    state: str
    step: int
    run_id: str
    sequence: int
    world_size: int
    backend: str
    versions: dict[str, str] = field(default_factory=dict)
    adapters: tuple[SealedAdapter, ...] = ()
    files: dict[str, int] = field(default_factory=dict)
    # Unsealed checkpoints with higher steps that were there first, each with the digest of its state.
    outdates: dict[str, str] = field(default_factory=dict)
    # Settings that were on, and by which the backend orders the values in its own files.
    ordered_by: tuple[str, ...] = ()
    # Of each file's bytes. Version 1, and the seal of a run's own folder, have only the value head's.
    digests: dict[str, str] = field(default_factory=dict)
    # By name, what the checkpoint holds, each with the files that must be exactly as they were sealed for it
    # to be restored. Before version 3 this is empty, and the checkpoint is a Trainer's.
    parts: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # None before version 3.
    metrics: Metrics | None = None
    identity: Identity = field(default_factory=Identity)
    # When the job began, in milliseconds since 1970, and later than any job that it knew of. 0 before version
    # 3.
    began: int = 0
    # Which checkpoints the run kept, and whether the clock asked for this one.
    keep: Keep = field(default_factory=Keep)
    timed: bool = False
    # The files for resuming that were deleted later, as only its weights are kept. `files` no longer has
    # them.
    dropped: tuple[str, ...] = ()
    # Whether the weights of a full model are finite, and far too large.
    has_exploded: bool = False
    # Whether a callback had ended the run at this step's evaluation, as early stopping does.
    stopped_early: bool = False

    @property
    def age(self) -> tuple[int, int]:
        """Sorts the oldest first. A job that was replaced may save on, but its replacement's are newer."""
        return self.began, self.sequence

    @property
    def best(self) -> str | None:
        """The name of the run's best checkpoint when this one was saved."""
        return self.metrics.best if self.metrics else None

    @property
    def is_without_adapters(self) -> bool:
        """Whether it was meant to have none, as for a full model."""
        return not self.adapters and bool(self.parts) and (MODEL in self.parts or TRAINER not in self.parts)

    @property
    def exploded(self) -> bool:
        return self.has_exploded or any(adapter.exploded for adapter in self.adapters)


def write_seal(checkpoint: Path, seal: Seal) -> None:
    atomic.write_bytes(checkpoint / names.SEAL, seal_bytes(seal))


def seal_bytes(seal: Seal) -> bytes:
    fields = {
        "format_version": VERSION,
        "state": seal.state,
        "step": seal.step,
        "run_id": seal.run_id,
        "sequence": seal.sequence,
        "world_size": seal.world_size,
        "backend": seal.backend,
        "versions": seal.versions,
        "adapters": [
            {
                "name": a.name,
                "folder": a.folder,
                "digest": a.digest,
                "live_digest": a.live_digest,
                "copy": a.copy,
                **({"exploded": True} if a.exploded else {}),
            }
            for a in seal.adapters
        ],
        "files": seal.files,
        "outdates": seal.outdates,
        "ordered_by": seal.ordered_by,
        "digests": seal.digests,
        "parts": seal.parts,
        "metrics": seal.metrics and _metrics_to_fields(seal.metrics),
        "identity": seal.identity.to_fields(),
        "began": seal.began,
        **({"keep": seal.keep.to_fields()} if seal.keep != Keep() else {}),
        **({"timed": True} if seal.timed else {}),
        **({"exploded": True} if seal.has_exploded else {}),
        **({"stopped_early": True} if seal.stopped_early else {}),
        **({"dropped": seal.dropped} if seal.dropped else {}),
    }
    return as_json_file(fields)


def _metrics_to_fields(metrics: Metrics) -> dict[str, Any]:
    return {
        "loss": for_json(metrics.loss),
        "evaluation": {name: for_json(value) for name, value in metrics.evaluation.items()},
        "evaluated_step": metrics.evaluated_step,
        "best": metrics.best,
        "best_metric": for_json(metrics.best_metric),
    }


def _metrics_from_fields(fields: dict[str, Any]) -> Metrics:
    def optional(kind: Callable[[Any], Any], key: str) -> Any:
        return None if fields[key] is None else kind(fields[key])

    return Metrics(
        optional(float, "loss"),
        {name: float(value) for name, value in fields["evaluation"].items()},
        optional(int, "evaluated_step"),
        optional(str, "best"),
        optional(float, "best_metric"),
    )


def read_seal(checkpoint: Path) -> Seal | None:
    """None for a checkpoint that was saved without us."""
    path = checkpoint / names.SEAL
    if not os.path.lexists(path):
        return None
    try:
        seal = parse_seal(bounded_json.read_bytes(path), path)
    except OSError as error:
        raise _unreadable(error, path) from None
    return None if _is_outlived(checkpoint, seal) else seal


def parse_seal(data: bytes, file: object) -> Seal:
    """`file` is named in errors."""
    try:
        fields = bounded_json.parse(data.removeprefix(b"\xef\xbb\xbf"), file)
        if fields["format_version"] > VERSION:
            raise fail(
                Code.FORMAT_TOO_NEW,
                f"The seal has format version {fields['format_version']}. Upgrade hf_safe_save to read it.",
                file=file,
            )
        return _from_fields(fields)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        raise _unreadable(error, file) from None


def _unreadable(error: Exception, file: object) -> SafeSaveError:
    return fail(
        Code.SEAL_UNREADABLE,
        f"The seal is unreadable ({type(error).__name__}: {str(error)[:200]}). Delete it to have the "
        "checkpoint judged by its contents.",
        file=file,
    )


def trained_digests(checkpoint: Path) -> dict[str, str]:
    """The digest of the value head's file, by which one from another step is noticed."""
    head = checkpoint / names.VALUE_HEAD
    return {head.name: atomic.file_digest(head)} if head.is_file() else {}


def _is_outlived(folder: Path, seal: Seal) -> bool:
    """Whether this is the seal of a run's own folder, in which training went on without us."""
    if seal.sequence != OF_A_RUN:
        return False
    step = read_trainer_state(folder).get("global_step")
    return type(step) is int and step > seal.step


def _from_fields(fields: dict[str, Any]) -> Seal:
    if fields["state"] not in (WRITING, SAVED, COMPLETE):
        raise ValueError("unknown state")
    return Seal(
        state=fields["state"],
        step=int(fields["step"]),
        run_id=str(fields["run_id"]),
        sequence=int(fields["sequence"]),
        world_size=int(fields["world_size"]),
        backend=str(fields["backend"]),
        versions={name: str(version) for name, version in fields["versions"].items()},
        adapters=tuple(
            SealedAdapter(
                str(a["name"]),
                checked_inside(a["folder"]),
                str(a["digest"]),
                str(a["live_digest"]),
                bool(a["copy"]),
                bool(a.get("exploded")),
            )
            for a in fields["adapters"]
        ),
        files={checked_inside(name): int(size) for name, size in fields["files"].items()},
        outdates={name: str(digest) for name, digest in fields["outdates"].items()},
        ordered_by=tuple(map(str, fields.get("ordered_by", ()))),
        digests={checked_inside(name): str(digest) for name, digest in fields.get("digests", {}).items()},
        parts={name: tuple(map(checked_inside, files)) for name, files in fields.get("parts", {}).items()},
        metrics=None if fields.get("metrics") is None else _metrics_from_fields(fields["metrics"]),
        identity=Identity.from_fields(fields.get("identity")),
        began=int(fields.get("began", 0)),
        keep=Keep.from_fields(fields["keep"]) if "keep" in fields else Keep(),
        has_exploded=bool(fields.get("exploded")),
        stopped_early=bool(fields.get("stopped_early")),
        timed=bool(fields.get("timed")),
        dropped=tuple(map(checked_inside, fields.get("dropped", ()))),
    )


# The seals of a run list the same names again and again.
@functools.lru_cache(maxsize=4096)
def checked_inside(relative: str) -> str:
    path = PurePosixPath(relative.replace("\\", "/"))
    # Only on Windows is "C:x" a path on a drive, and not a name.
    has_drive = relative[1:3] in (":/", ":\\") or bool(os.path.splitdrive(relative)[0])
    if path.is_absolute() or ".." in path.parts or "\0" in relative or has_drive:
        raise ValueError(f"the path {relative!r} leads outside the checkpoint")
    # Refuses the lone surrogates that JSON allows and file names do not.
    os.fsencode(relative)
    return relative


def as_json_file(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, indent=1).encode() + b"\n"
