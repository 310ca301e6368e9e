"""portable/index.json: all of a portable checkpoint but its tensors, and where those are.

docs/reference/formats.md has the fields. Settings of optimizers and schedulers go through `encode` and
`decode`, because the file is strict JSON.
"""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.formats import bounded_json
from hf_safe_save.storage import atomic
from hf_safe_save.storage.atomic import digest_of
from hf_safe_save.storage.names import PORTABLE_INDEX

VERSION = 1
MAX_BYTES = 100_000_000
FILE_NAME = re.compile(r"state-\d{5,}\.safetensors")

# The fp32 copy that the optimizer steps, where the model's own parameter is narrower.
MASTER = "master"
# The parameter itself, where no adapter file holds it.
WEIGHT = "weight"

# JSON has no infinity, which a scheduler's best metric starts at.
_FLOAT = "$float"
# Stands for what is neither a number, text, nor a list or dict of those. The resumed run keeps its own.
_OPAQUE = "$opaque"


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    # Its place in `Index.groups`. None if it is trainable and the optimizer does not have it.
    group: int | None
    # Such as `step`.
    counters: dict[str, float]
    # For each of its tensors, the place of the file in `Index.files`.
    tensors: dict[str, int]
    # The adapter's folder and the key that hold the parameter, if `tensors` does not.
    adapter: tuple[str, str] | None


class File(NamedTuple):
    name: str
    size: int
    digest: str


class Schedule(NamedTuple):
    kind: str
    steps: int
    state: dict[str, Any]


class LossScale(NamedTuple):
    scale: float
    steps_without_overflow: int
    # How many more overflows DeepSpeed would take before it lowers the scale.
    hysteresis: int | None


@dataclass(frozen=True)
class Index:
    step: int
    run_id: str
    backend: str
    world_size: int
    global_batch: int
    # What the state is, whichever implementation keeps it.
    optimizer: str
    groups: list[dict[str, Any]]
    scheduler: Schedule | None
    loss_scale: LossScale | None
    engine: dict[str, int]
    files: list[File]
    parameters: dict[str, Parameter]
    steps_per_epoch: int | None

    def stepped(self) -> dict[str, Parameter]:
        """The parameters that the optimizer had."""
        return {name: parameter for name, parameter in self.parameters.items() if parameter.group is not None}


def key_of(parameter: str, tensor: str) -> str:
    return f"{parameter}/{tensor}"


def file_name(place: int) -> str:
    return f"state-{place + 1:05}.safetensors"


def write_index(checkpoint: Path, index: Index) -> None:
    fields = _to_fields(index)
    text = json.dumps({**fields, "digest": _digest(fields)}, separators=(",", ":"), allow_nan=False)
    atomic.write_bytes(checkpoint / PORTABLE_INDEX, text.encode() + b"\n")


def read_index(checkpoint: Path) -> Index:
    path = checkpoint / PORTABLE_INDEX
    try:
        fields = bounded_json.parse(bounded_json.read_bytes(path, MAX_BYTES), path)
        if fields["format_version"] > VERSION:
            message = (
                f"The index has format version {fields['format_version']}. Upgrade hf_safe_save to read it."
            )
            raise fail(Code.FORMAT_TOO_NEW, message, file=path)
        if fields.pop("digest") != _digest(fields):
            raise ValueError("it changed after it was saved")
        return _from_fields(fields)
    except (OSError, ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        message = f"The index is unreadable ({type(error).__name__}: {str(error)[:200]})."
        raise fail(Code.PORTABLE_DAMAGED, message, file=path) from None


def _digest(fields: dict[str, Any]) -> str:
    """Of the values and not of the text, which a copy may have given other line ends."""
    return digest_of(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())


def _to_fields(index: Index) -> dict[str, Any]:
    schedule, scale = index.scheduler, index.loss_scale
    return {
        "format_version": VERSION,
        "step": index.step,
        "run_id": index.run_id,
        "backend": index.backend,
        "world_size": index.world_size,
        "global_batch": index.global_batch,
        "optimizer": index.optimizer,
        "groups": index.groups,
        "scheduler": schedule and {"kind": schedule.kind, "steps": schedule.steps, "state": schedule.state},
        "loss_scale": _loss_scale_fields(scale) if scale else None,
        "engine": index.engine,
        "files": [{"name": file.name, "size": file.size, "digest": file.digest} for file in index.files],
        "parameters": {name: _parameter_fields(parameter) for name, parameter in index.parameters.items()},
        "steps_per_epoch": index.steps_per_epoch,
    }


def _from_fields(fields: dict[str, Any]) -> Index:
    files = [File(file["name"], int(file["size"]), str(file["digest"])) for file in fields["files"]]
    if not all(FILE_NAME.fullmatch(file.name) for file in files):
        raise ValueError("it names a file that is not one of ours")
    groups = [dict(group) for group in fields["groups"]]
    schedule, scale = fields["scheduler"], fields["loss_scale"]
    return Index(
        int(fields["step"]),
        str(fields["run_id"]),
        str(fields["backend"]),
        int(fields["world_size"]),
        int(fields["global_batch"]),
        str(fields["optimizer"]),
        groups,
        Schedule(str(schedule["kind"]), int(schedule["steps"]), dict(schedule["state"]))
        if schedule
        else None,
        _loss_scale(scale) if scale else None,
        {name: int(count) for name, count in fields["engine"].items()},
        files,
        {name: _parameter(entry, len(groups), len(files)) for name, entry in fields["parameters"].items()},
        int(fields.get("steps_per_epoch") or 0) or None,
    )


def _loss_scale_fields(scale: LossScale) -> dict[str, Any]:
    return {
        "scale": scale.scale,
        "steps_without_overflow": scale.steps_without_overflow,
        "hysteresis": scale.hysteresis,
    }


def _loss_scale(fields: dict[str, Any]) -> LossScale:
    scale, hysteresis = float(fields["scale"]), fields["hysteresis"]
    if not math.isfinite(scale):
        raise ValueError("its loss scale is not finite")
    return LossScale(scale, int(fields["steps_without_overflow"]), hysteresis and int(hysteresis))


def _parameter_fields(parameter: Parameter) -> dict[str, Any]:
    return {
        "shape": parameter.shape,
        "group": parameter.group,
        "counters": parameter.counters,
        "tensors": parameter.tensors,
        "adapter": parameter.adapter,
    }


def _parameter(fields: dict[str, Any], groups: int, files: int) -> Parameter:
    adapter = None
    if fields["adapter"] is not None:
        folder, key = fields["adapter"]
        if PurePosixPath(folder).is_absolute() or ".." in PurePosixPath(folder.replace("\\", "/")).parts:
            raise ValueError(f"the path {folder!r} leads outside the checkpoint")
        adapter = folder, str(key)
    return Parameter(
        tuple(int(length) for length in fields["shape"]),
        None if fields["group"] is None else range(groups)[fields["group"]],
        {name: float(value) for name, value in fields["counters"].items()},
        {name: range(files)[place] for name, place in fields["tensors"].items()},
        adapter,
    )


def encode(value: Any) -> Any:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {_FLOAT: str(value)}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, (list, tuple)):
        return [encode(item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: encode(item) for key, item in value.items()}
    return {_OPAQUE: type(value).__name__}


def decode(saved: Any, live: Any) -> Any:
    """`saved` in the form of `live`, which is the value that it replaces."""
    if isinstance(saved, list):
        matches = isinstance(live, (list, tuple)) and len(live) == len(saved)
        items = [decode(item, live[place] if matches else None) for place, item in enumerate(saved)]
        return tuple(items) if isinstance(live, tuple) else items
    if isinstance(saved, dict):
        if _OPAQUE in saved:
            return live
        if _FLOAT in saved:
            return float(saved[_FLOAT])
        present = live if isinstance(live, dict) else {}
        return {**present, **{key: decode(item, present.get(key)) for key, item in saved.items()}}
    return live.new_tensor(saved) if hasattr(live, "new_tensor") and saved is not None else saved
