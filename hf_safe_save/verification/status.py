"""Whether a checkpoint can be resumed, and why not. `verify`, `latest` and `train()` all ask here."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from hf_safe_save.checks.completeness import may_be_a_wrong_task
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code, Finding, errors_in, printable, sample
from hf_safe_save.formats.safetensors import read_header, weights_in
from hf_safe_save.formats.seal import SAVED, WRITING, Seal, read_seal
from hf_safe_save.formats.weights import are_of_a_head
from hf_safe_save.storage import layout, names
from hf_safe_save.verification.adapter import Examined, examine, examine_plain_file
from hf_safe_save.verification.resume_files import SavedFiles, holds_backend_weights, resume_obstacles

# The Trainer loads a wrapper's whole state from these, and sentence-transformers its numbered modules.
_OTHER_WEIGHTS = re.compile(
    r"(\d+_\w+/)?(model|pytorch_model|value_head)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)

Examine = Callable[[Path], Examined]


class CheckpointStatus(NamedTuple):
    """Each field is a clause, or empty. Judged from files alone, so any rank may ask."""

    # Why training cannot resume from here.
    obstacle: str = ""
    # Why it can, but should rather take an older checkpoint.
    doubt: str = ""

    @property
    def resumable(self) -> bool:
        return not self.obstacle


def status_of(
    checkpoint: Path, files: SavedFiles | None = None, examine: Examine = examine
) -> CheckpointStatus:
    """`files` and `examine` let a caller pass on what it has read already."""
    try:
        if not checkpoint.is_dir():
            return CheckpointStatus("there is no such folder")
        seal = read_seal(checkpoint)
        if seal and seal.state == WRITING:
            return CheckpointStatus("its save did not finish")
        files = files or SavedFiles(checkpoint, seal)
        if obstacles := resume_obstacles(files):
            return CheckpointStatus(_clause(obstacles))
        is_listed = seal is not None and seal.adapters
        obstacles, problems = _sealed(files, examine) if is_listed else _unsealed(checkpoint, examine)
        # A task's head that is absent is only a doubt. The live model settles it when the run resumes.
        obstacles += [str(problem) for problem in problems if not may_be_a_wrong_task(problem)][:1]
        obstacles = obstacles or _other_weights(files)
    except (SafeSaveError, OSError) as error:
        return CheckpointStatus(_clause([str(error)]))
    doubts = [str(problem) for problem in problems[:1]]
    doubts += ["the other callbacks had not finished with it"] if seal and seal.state == SAVED else []
    return CheckpointStatus(_clause(obstacles), _clause(doubts))


def linked_outside(checkpoint: Path, seal: Seal) -> list[Path]:
    """The sealed adapters' folders that are links to somewhere else."""
    folders = (checkpoint / adapter.folder for adapter in seal.adapters)
    return [folder for folder in folders if not layout.real(folder).is_relative_to(layout.real(checkpoint))]


def _clause(reasons: list[str]) -> str:
    return printable("; ".join(" ".join(reason.splitlines()).rstrip(".") for reason in reasons))


def _sealed(files: SavedFiles, examine: Examine) -> tuple[list[str], list[Finding]]:
    assert files.seal is not None
    if outside := linked_outside(files.folder, files.seal):
        return [f"{outside[0]} is a link that leads outside it"], []
    obstacles, problems = [], []
    for adapter in (adapter for adapter in files.seal.adapters if not adapter.copy):
        examined = examine(files.folder / adapter.folder)
        found = errors_in(examined.findings)
        problems += found
        if examined.digest != adapter.digest and all(map(may_be_a_wrong_task, found)):
            obstacles.append(f"{examined.weights} is not the adapter that was sealed")
    return obstacles, problems


def _unsealed(checkpoint: Path, examine: Examine) -> tuple[list[str], list[Finding]]:
    folders = [checkpoint, *sorted(path for path in checkpoint.iterdir() if path.is_dir())]
    folders = [folder for folder in folders if weights_in(folder) or (folder / names.CONFIG).exists()]
    # Beside an adapter at the top, a subfolder may be anything that a callback left.
    folders = [checkpoint] if checkpoint in folders else folders
    problems = [finding for folder in folders for finding in errors_in(examine(folder).findings)]
    if holds_backend_weights(checkpoint):
        # These backends do not read the adapter, and often saved it empty. NaN there is NaN in their files.
        return [], [finding for finding in problems if finding.code is Code.NOT_FINITE]
    if folders:
        return [], problems
    full_model = [*checkpoint.glob("model*.safetensors"), *checkpoint.glob("pytorch_model*.bin")]
    for path in full_model:
        if path.suffix == ".safetensors":
            with open(path, "rb") as file:
                if are_of_a_head(tensor.name for tensor in read_header(file, path).tensors):
                    return ["it holds no adapter"], []
    return [] if full_model else ["it holds no weights"], []


def _other_weights(files: SavedFiles) -> list[str]:
    """Those that resuming reads beside the adapters."""
    head = files.folder / names.VALUE_HEAD
    if head.exists() and (problems := errors_in(examine_plain_file(head))):
        return [str(problems[0])]
    weights = [name for name in files.names if _OTHER_WEIGHTS.fullmatch(name)]
    heads = [name for name in weights if name.startswith("value_head")]
    if not all(map(files.is_present, heads)):
        return ["it has lost its value head"]
    read = heads if holds_backend_weights(files.folder) or files.is_of_a_run else weights
    homes = [adapter.folder for adapter in files.seal.adapters if not adapter.copy] if files.seal else []
    initial = [n for home in homes if (n := str(PurePosixPath(home, names.INITIAL_WEIGHTS))) in files.names]
    # Without a config they are a wrapper's state, and not a merged copy that resuming can do without.
    needed = initial if names.MODEL_CONFIG in files.names else initial + read
    if lost := [name for name in needed if not files.is_present(name)]:
        return [f"it has lost {sample(lost)}"]
    changed = files.changed(read + initial)
    return [f"{sample(changed)} changed after it was saved"] if changed else []
