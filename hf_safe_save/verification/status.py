"""Whether a checkpoint is finished, sound and resumable, and why not.

`verify`, `latest`, resuming and retention all ask `CheckpointStatus`, so they cannot disagree.
"""

from __future__ import annotations

import functools
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from hf_safe_save.checks.completeness import may_be_a_wrong_task
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code, Finding, errors_in, printable, sample, warning
from hf_safe_save.formats.adapter_config import read_config
from hf_safe_save.formats.seal import COMPLETE, SAVED, WRITING, Seal, read_seal
from hf_safe_save.formats.tensors import Advance
from hf_safe_save.formats.trainer_state import load_trainer_state
from hf_safe_save.formats.weights import are_of_a_head, open_tensors, shards_of
from hf_safe_save.storage import layout, names
from hf_safe_save.storage.atomic import file_digest
from hf_safe_save.verification.adapter import Examined, examine, examine_plain_file
from hf_safe_save.verification.resume_files import SavedFiles

# The Trainer loads a wrapper's complete state from these, and sentence-transformers its numbered modules.
_OTHER_WEIGHTS = re.compile(
    r"(\d+_\w+/)?(model|pytorch_model|value_head)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
FOR_ACCELERATE = "accelerate's save_state wrote it, so it is for accelerator.load_state and not for a Trainer"


class Verdict(NamedTuple):
    """Each field is a clause, or empty. It is plain text, so that one rank can tell the others."""

    # Why training cannot resume from here.
    obstacle: str = ""
    # Why it can, but should rather take an older checkpoint.
    doubt: str = ""

    @property
    def resumable(self) -> bool:
        return not self.obstacle


class CheckpointStatus:
    """One checkpoint, judged from its files alone. Any rank may ask, and none waits for another.

    It reads no more than a question needs:
    1. Making one reads the seal, and never raises. That settles `sealed`, `finished` and their like.
    2. `files` and `adapter` read what they are asked about.
    3. `verdict` reads all that resuming would load.

    It keeps what it has read, so make a new one after changing the folder.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.step = path, names.step_of(path) or 0
        # None if the checkpoint was saved without us, or if there is a `seal_error`.
        self.seal: Seal | None = None
        self.seal_error: SafeSaveError | None = None
        try:
            self.seal = read_seal(path)
        except SafeSaveError as refusal:
            self.seal_error = refusal
        state = self.seal.state if self.seal else None
        # Our save was killed or failed, or is still running.
        self.writing = state == WRITING
        # The Trainer's files are complete, but other callbacks had not finished with the folder.
        self.awaits_callbacks = state == SAVED
        # Our save ran to its very end.
        self.sealed = state == COMPLETE
        # The save found weights that are finite, and far too large.
        self.exploded = self.seal is not None and self.seal.exploded
        self.files = SavedFiles(path, self.seal)
        self._adapters: dict[Path, Examined] = {}

    @property
    def finished(self) -> bool:
        """Whether the Trainer's save ran to the end, with us or without. It may have been damaged since."""
        return not self.writing and (self.path / names.TRAINER_STATE).is_file()

    def state_digest(self) -> str:
        """Tells a checkpoint without a seal from a later one of the same name. Empty unless `finished`."""
        try:
            return file_digest(self.path / names.TRAINER_STATE) if self.finished else ""
        except OSError:
            return ""

    def adapter(self, folder: Path, advance: Advance | None = None) -> Examined:
        """The adapter in `folder`, which is the checkpoint or lies in it."""
        if folder not in self._adapters:
            self._adapters[folder] = examine(folder, advance=advance)
        return self._adapters[folder]

    def linked_outside(self) -> list[Path]:
        """The sealed adapters' folders that are links to somewhere else."""
        folders = (self.path / adapter.folder for adapter in (self.seal.adapters if self.seal else ()))
        return [
            folder for folder in folders if not layout.real(folder).is_relative_to(layout.real(self.path))
        ]

    def state_warnings(self) -> list[Finding]:
        """An edited trainer_state.json is no obstacle, since people edit it on purpose."""
        if not self.seal or self.files.is_of_a_run or not self.files.changed([names.TRAINER_STATE]):
            return []
        message = (
            "The file changed after the checkpoint was sealed. Unless that was meant, a run that resumes "
            "from here may not be the one that was interrupted."
        )
        return [warning(Code.FILE_CHANGED, message, file=self.path / names.TRAINER_STATE)]

    def obstacle_in_headers(self) -> str:
        """Those of `verdict`'s obstacles that show without reading a tensor."""
        homes = [self.path / a.folder for a in self.seal.adapters if not a.copy] if self.seal else []
        try:
            if not homes and layout.holds_adapter(self.path) and not layout.holds_backend_files(self.path):
                homes = [self.path]
            for home in homes:
                open_tensors(layout.weights_in(home) or home / names.WEIGHTS)
                config = read_config(home / names.CONFIG)
                if config.fields is None:
                    return _clause([str(config.problem)])
            # With portable files, only reading them tells whether the backend's own are needed.
            backends = [] if self.files.was_portable else self.files.backend_obstacles()
            return _clause(_trainer_state_obstacles(self.files) + backends)
        except (SafeSaveError, OSError) as error:
            return _clause([str(error)])

    @functools.cached_property
    def verdict(self) -> Verdict:
        """Whether training can resume from here. A file that cannot be read is an obstacle, not an error."""
        try:
            return self._judge()
        except (SafeSaveError, OSError) as error:
            return Verdict(_clause([str(error)]))

    def _judge(self) -> Verdict:
        if not self.path.is_dir():
            return Verdict("there is no such folder")
        if self.seal_error:
            raise self.seal_error
        if self.writing:
            return Verdict("its save did not finish")
        if obstacles := _resume_files_obstacles(self.files):
            return Verdict(_clause(obstacles))
        seal = self.seal
        obstacles, problems = (
            self._sealed_adapters(seal) if seal and seal.adapters else self._found_adapters()
        )
        # A task's head that is absent is only a doubt. The live model settles it when the run resumes.
        obstacles += [str(problem) for problem in problems if not may_be_a_wrong_task(problem)][:1]
        doubts = [str(problem) for problem in problems[:1]]
        doubts += ["the other callbacks had not finished with it"] if self.awaits_callbacks else []
        found = (finding.code for adapter in self._adapters.values() for finding in adapter.findings)
        doubts += ["its weights have exploded"] if Code.WEIGHTS_EXPLODED in found else []
        return Verdict(_clause(obstacles or _other_weights_obstacles(self.files)), _clause(doubts))

    def _sealed_adapters(self, seal: Seal) -> tuple[list[str], list[Finding]]:
        """Obstacles, and the errors in the adapters that the seal lists."""
        if outside := self.linked_outside():
            return [f"{outside[0]} is a link that leads outside it"], []
        obstacles, problems = [], []
        for adapter in (adapter for adapter in seal.adapters if not adapter.copy):
            examined = self.adapter(self.path / adapter.folder)
            found = errors_in(examined.findings)
            problems += found
            if examined.digest != adapter.digest and all(map(may_be_a_wrong_task, found)):
                obstacles.append(f"{examined.weights} is not the adapter that was sealed")
        return obstacles, problems

    def _found_adapters(self) -> tuple[list[str], list[Finding]]:
        """The same, where no seal lists any."""
        folders = [self.path, *sorted(path for path in self.path.iterdir() if path.is_dir())]
        folders = [path for path in folders if layout.weights_in(path) or (path / names.CONFIG).exists()]
        # Beside an adapter at the top, a subfolder may be anything that a callback left.
        folders = [self.path] if self.path in folders else folders
        problems = [finding for folder in folders for finding in errors_in(self.adapter(folder).findings)]
        if layout.holds_backend_files(self.path):
            # These backends do not read the adapter, and often saved it empty. Its NaNs are theirs too.
            return [], [finding for finding in problems if finding.code is Code.NOT_FINITE]
        return [] if folders else _full_model_obstacles(self.path), problems


def _clause(reasons: list[str]) -> str:
    return printable("; ".join(" ".join(reason.splitlines()).rstrip(".") for reason in reasons))


def _resume_files_obstacles(files: SavedFiles) -> list[str]:
    """The backend's own files will do without the portable ones, and these without those."""
    if not files.is_present(names.TRAINER_STATE) and any(files.folder.glob("random_states_*.pkl")):
        return [FOR_ACCELERATE]
    obstacles = files.backend_obstacles()
    if not obstacles and (changed := files.changed_for_resuming()):
        obstacles = [f"{sample(changed)} changed after it was saved"]
    if files.was_portable and (obstacles or not files.has_optimizer_state):
        damage = files.portable_obstacles()
        obstacles = obstacles + damage if damage else []
    if files.seal is None and (files.folder / names.SIGTERM_MARKER).exists():
        obstacles = ["the Trainer marked it as incomplete"]
    return _trainer_state_obstacles(files) + obstacles


def _trainer_state_obstacles(files: SavedFiles) -> list[str]:
    path, seal = files.folder / names.TRAINER_STATE, files.seal
    if not path.is_file():
        return [f"it has no {names.TRAINER_STATE}"]
    try:
        state = load_trainer_state(path)
    except (SafeSaveError, OSError, ValueError) as error:
        # Past our limits it cannot be parsed here, but the seal shows that it is as the Trainer wrote it.
        is_sealed = seal is not None and names.TRAINER_STATE in seal.files
        if isinstance(error, SafeSaveError) and is_sealed and not files.changed([names.TRAINER_STATE]):
            return []
        return [f"its {names.TRAINER_STATE} is unreadable ({error})"]
    if type(step := state.get("global_step")) is not int:
        return [f"its {names.TRAINER_STATE} has no whole number for global_step"]
    if seal and not files.is_of_a_run and step != seal.step:
        return [f"its {names.TRAINER_STATE} has global_step {step}, and it was sealed at step {seal.step}"]
    # Trainer.train records the batch size. The PPO of LLaMA-Factory and that of TRL have loops of their own.
    if state.get("train_batch_size", 0) is None and (
        "episode" in state or any(path.parent.glob("value_head.*"))
    ):
        return ["a PPO trainer wrote it, and PPO cannot resume"]
    return []


def _full_model_obstacles(checkpoint: Path) -> list[str]:
    """Without an adapter, the Trainer resumes from a full model's weights."""
    if not (models := layout.full_model_files(checkpoint)):
        return ["it holds no weights"]
    shards = shards_of(models[0])
    if lost := [shard.name for shard in shards if not shard.is_file()]:
        return [f"it has lost {sample(lost)}"]
    # A pickled model may hold objects that torch loads and we do not.
    keys = [list(open_tensors(shard).tensors) for shard in shards if shard.suffix == ".safetensors"]
    return ["it holds no adapter"] if keys and all(map(are_of_a_head, keys)) else []


def _other_weights_obstacles(files: SavedFiles) -> list[str]:
    """Of the weights that resuming reads beside the adapters."""
    head = files.folder / names.VALUE_HEAD
    if head.exists() and (problems := errors_in(examine_plain_file(head))):
        return [str(problems[0])]
    weights = [name for name in files.names if _OTHER_WEIGHTS.fullmatch(name)]
    heads = [name for name in weights if name.startswith("value_head")]
    if not all(map(files.is_present, heads)):
        return ["it has lost its value head"]
    read = heads if layout.holds_backend_files(files.folder) or files.is_of_a_run else weights
    homes = [adapter.folder for adapter in files.seal.adapters if not adapter.copy] if files.seal else []
    initial = [n for home in homes if (n := str(PurePosixPath(home, names.INITIAL_WEIGHTS))) in files.names]
    # Without a config they are a wrapper's state, and not a merged copy that resuming can do without.
    needed = initial if names.MODEL_CONFIG in files.names else initial + read
    if lost := [name for name in needed if not files.is_present(name)]:
        return [f"it has lost {sample(lost)}"]
    changed = files.changed(read + initial)
    return [f"{sample(changed)} changed after it was saved"] if changed else []
