"""Whether a checkpoint, on the disk or at a URL, is finished, sound and resumable, and why not.

`verify`, `latest`, `list`, resuming, retention and the mirror all ask `CheckpointStatus`, so they agree.
"""

from __future__ import annotations

import functools
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from hf_safe_save.checks.completeness import may_be_a_wrong_task
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code, Finding, errors_in, printable, sample, warning
from hf_safe_save.formats import bounded_json
from hf_safe_save.formats.adapter_config import read_config
from hf_safe_save.formats.seal import (
    COMPLETE,
    MODEL,
    SAVED,
    TRAINER,
    WRITING,
    Seal,
    parse_seal,
    read_seal,
    write_seal,
)
from hf_safe_save.formats.tensors import Advance
from hf_safe_save.formats.trainer_state import load_trainer_state
from hf_safe_save.formats.weights import are_of_a_head, open_tensors, shards_of
from hf_safe_save.storage import layout, names
from hf_safe_save.storage.atomic import file_digest
from hf_safe_save.storage.hashing import sizes_in
from hf_safe_save.storage.remote import Storage
from hf_safe_save.verification.adapter import Examined, examine, examine_plain_file
from hf_safe_save.verification.resume_files import SavedFiles, never_saved

# The Trainer loads a wrapper's complete state from these, and sentence-transformers its numbered modules.
_OTHER_WEIGHTS = re.compile(
    r"(\d+_\w+/)?(model|pytorch_model|value_head)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
# accelerate writes it after the models and optimizers. Another rank's may be there before those are.
END_OF_SAVE_STATE = "random_states_0.pkl"
_FOR_ACCELERATE = (
    "accelerate's save_state wrote it, so it is for accelerator.load_state and not for a Trainer"
)
_NOT_SEALED = "it was copied or interrupted before it was sealed"
_EXPLODED = "its weights have exploded"


class Verdict(NamedTuple):
    """It is plain text, so that one rank can tell the others. Its reasons are clauses, or empty."""

    # Why training cannot resume from here.
    obstacle: str = ""
    # Why it can, but should rather take an older checkpoint.
    doubt: str = ""
    # In a word, for `list`. docs/reference/cli.md explains each.
    state: str = "damaged"

    @property
    def resumable(self) -> bool:
        return not self.obstacle


class CheckpointStatus:
    """One checkpoint, judged from its files alone. Any rank may ask, and none waits for another.

    It reads no more than a question needs:
    1. Making one reads the seal. That settles `sealed`, `finished` and their like.
    2. `glance` adds the names and sizes of the files.
    3. `verdict` reads all that resuming would load.

    It keeps what it has read, so make a new one after changing the folder. It raises only if the storage at
    a URL cannot be reached.
    """

    def __init__(
        self, path: Path, storage: Storage | None = None, *, seal: Seal | None = None, quick: bool = False
    ) -> None:
        """With a `storage`, `path` is relative to its URL. A `seal` that is given is not read again.

        If `quick`, the verdict reads only the headers of files that have the size they were sealed with.
        """
        self.path, self.storage, self.step = path, storage, names.step_of(path) or 0
        # None if the checkpoint was saved without us, or if there is a `seal_error`.
        self.seal, self._is_quick = seal, quick
        self.seal_error: SafeSaveError | None = None
        try:
            self.seal = seal or (read_seal(path) if storage is None else self._read_seal_from(storage))
        except SafeSaveError as refusal:
            if refusal.findings[0].code is Code.STORAGE_FAILED:
                raise
            self.seal_error = refusal
        state = self.seal.state if self.seal else None
        # Our save was killed or failed, or is still running.
        self.writing = state == WRITING
        # All its files were written, but they had not been synced and hashed.
        self.awaits_seal = state == SAVED
        # Our save ran to its very end.
        self.sealed = state == COMPLETE
        # The save found weights that are finite, and far too large.
        self.exploded = self.seal is not None and self.seal.exploded
        self.files = SavedFiles(path, self.seal, trusts_sizes=quick)
        # By folder, the adapters whose tensors have been read.
        self.examined: dict[Path, Examined] = {}

    @property
    def finished(self) -> bool:
        """Whether its save ran to the end. It may have been damaged since."""
        if self.storage:
            return self.sealed
        # Only for a folder that we did not write is this a guess.
        return not self.writing if self.seal else (self.path / names.TRAINER_STATE).is_file()

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """Of the files that are there now."""
        return self.storage.files(self.path.as_posix()) if self.storage else sizes_in(self.path)

    def state_digest(self) -> str:
        """Tells a checkpoint without a seal from a later one of the same name. Empty unless `finished`."""
        try:
            return file_digest(self.path / names.TRAINER_STATE) if self.finished else ""
        except OSError:
            return ""

    def adapter(self, folder: Path, advance: Advance | None = None) -> Examined:
        """The adapter in `folder`, which is the checkpoint or lies in it."""
        if folder not in self.examined:
            self.examined[folder] = examine(folder, advance=advance)
        return self.examined[folder]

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

    @property
    def glance(self) -> Verdict:
        """By the seal and the files' names and sizes. Where those raise a question, `verdict` answers it."""
        seal = self.seal
        if unfinished := self._unless_finished():
            return unfinished
        if seal is None:
            return Verdict(state="unsealed")
        damage = size_damage(seal.files, self.sizes)
        if self.storage is None and (damage or never_saved(seal) or self._lacks_trainer_state):
            return self.verdict
        # From a URL, a resume takes all files or none.
        if damage:
            return Verdict(_clause([damage]))
        if never_saved(seal) and names.PORTABLE_INDEX not in seal.files:
            return Verdict(_clause(never_saved(seal)), state="weights-only")
        return self._resumable([], self.exploded)

    @functools.cached_property
    def verdict(self) -> Verdict:
        """Whether training can resume from here. A file that cannot be read is an obstacle, not an error."""
        if self.storage:
            return self.glance if self._is_quick else self._verdict_on_a_copy(self.storage)
        try:
            if not self.path.is_dir():
                return Verdict("there is no such folder")
            return self._unless_finished() or self._verdict_on_contents()
        except (SafeSaveError, OSError) as error:
            return Verdict(_clause([str(error)]))

    def download(self, target: Path) -> str:
        """Copies a checkpoint at a URL into the new folder `target`. Gives what is wrong with it, or ""."""
        seal, storage, glance = self.seal, self.storage, self.glance
        if seal is None or storage is None or not self.sealed or glance.state == "damaged":
            return glance.obstacle

        def is_intact(name: str) -> bool:
            try:
                storage.download((self.path / name).as_posix(), target / name)
            except FileNotFoundError:
                return False
            # Version 1 of the seal has sizes only.
            return name not in seal.digests or file_digest(target / name) == seal.digests[name]

        intact = storage.side_by_side([functools.partial(is_intact, name) for name in seal.files])
        if changed := [name for name, is_good in zip(seal.files, intact, strict=True) if not is_good]:
            return _clause([f"{sample(changed)} changed after it was saved"])
        write_seal(target, seal)
        return ""

    def _read_seal_from(self, storage: Storage) -> Seal | None:
        name = (self.path / names.SEAL).as_posix()
        try:
            data = storage.read(name, bounded_json.MAX_BYTES)
        except FileNotFoundError:
            return None
        # Not every store writes a file in one step, so a kill may leave an empty one.
        return parse_seal(data, storage.url_of(name)) if data else None

    @property
    def is_a_trainers(self) -> bool:
        return self.seal is None or not self.seal.parts or TRAINER in self.seal.parts

    @property
    def _lacks_trainer_state(self) -> bool:
        return self.is_a_trainers and names.TRAINER_STATE not in self.sizes

    def _unless_finished(self) -> Verdict | None:
        """The verdict on a checkpoint whose contents do not matter."""
        if self.seal_error:
            return Verdict(_clause([str(self.seal_error)]))
        if self.writing:
            return Verdict("its save did not finish", state="unfinished")
        if self.seal is None and not self.sizes.get(names.TRAINER_STATE):
            if self.sizes.get(END_OF_SAVE_STATE):
                return Verdict(_FOR_ACCELERATE, state="accelerate")
            if self._lacks_trainer_state:
                return Verdict(f"it has no {names.TRAINER_STATE}", state="unfinished")
            return Verdict(f"its {names.TRAINER_STATE} is unreadable (it is empty)", state="unfinished")
        if self.seal is None and names.SIGTERM_MARKER in self.sizes:
            return Verdict("the Trainer marked it as incomplete", state="unfinished")
        if self.storage and not self.sealed:
            return Verdict("only a sealed checkpoint is resumed from a URL", state="unsealed")
        return None

    def _verdict_on_a_copy(self, storage: Storage) -> Verdict:
        with tempfile.TemporaryDirectory(prefix="hf_safe_save.") as scratch:
            copy = Path(scratch, self.path.name)
            damage = self.download(copy)
            verdict = Verdict(damage) if damage else CheckpointStatus(copy).verdict
        return Verdict(*(text.replace(str(copy), storage.url_of(self.path.as_posix())) for text in verdict))

    def _verdict_on_contents(self) -> Verdict:
        seal, files = self.seal, self.files
        parts = dict(seal.parts) if seal else {}
        of_the_model = parts.pop(MODEL, ())
        needed = [name for part in parts.values() for name in part]
        of_the_state = _trainer_state_obstacles(files) if self.is_a_trainers else []
        of_resuming = files.obstacles() or files.damage_to(needed, needed)
        if seal and (seal.adapters or seal.is_without_adapters):
            of_weights, problems = self._sealed_adapters(seal)
        else:
            of_weights, problems = self._found_adapters()
        # A task's head that is absent is only a doubt. The live model settles it when the run resumes.
        of_weights += [str(problem) for problem in problems if not may_be_a_wrong_task(problem)][:1]
        of_weights = (
            of_weights or files.damage_to(of_the_model, of_the_model) or _other_weights_obstacles(files)
        )
        if obstacles := of_the_state + of_resuming or of_weights:
            return Verdict(
                _clause(obstacles), state="damaged" if of_the_state or of_weights else "weights-only"
            )
        found = (finding.code for adapter in self.examined.values() for finding in adapter.findings)
        return self._resumable(problems[:1], self.exploded or Code.WEIGHTS_EXPLODED in found)

    def _resumable(self, problems: list[Finding], has_exploded: bool) -> Verdict:
        doubts = [*map(str, problems), *[_NOT_SEALED] * self.awaits_seal, *[_EXPLODED] * has_exploded]
        return Verdict(
            "", _clause(doubts), "exploded" if has_exploded else "sealed" if self.sealed else "unsealed"
        )

    def _sealed_adapters(self, seal: Seal) -> tuple[list[str], list[Finding]]:
        """Obstacles, and the errors in the adapters that the seal lists."""
        if outside := self.linked_outside():
            return [f"{outside[0]} is a link that leads outside it"], []
        obstacles, problems = [], []
        for adapter in seal.adapters:
            if not adapter.copy and not self._passes_quickly(self.path / adapter.folder):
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
        examined = (self.adapter(folder) for folder in folders if not self._passes_quickly(folder))
        problems = [finding for adapter in examined for finding in errors_in(adapter.findings)]
        if layout.holds_backend_files(self.path):
            # These backends do not read the adapter, and often saved it empty. Its NaNs are theirs too.
            return [], [finding for finding in problems if finding.code is Code.NOT_FINITE]
        return [] if folders else _full_model_obstacles(self.path), problems

    def _passes_quickly(self, folder: Path) -> bool:
        """Whether a quick verdict can spare the tensors of this adapter, as nothing speaks against them."""
        weights = layout.weights_in(folder) if self._is_quick else None
        if weights is None or self.files.changed([weights.relative_to(self.path).as_posix()]):
            return False
        try:
            return (
                bool(open_tensors(weights).tensors) and read_config(folder / names.CONFIG).fields is not None
            )
        except SafeSaveError:
            return False


def size_damage(sealed: Mapping[str, int], sizes: Mapping[str, int]) -> str:
    """What names and sizes alone show to be wrong, as a clause, or ""."""
    if lost := [name for name in sealed if name not in sizes]:
        return f"it has lost {sample(lost)}"
    resized = [name for name, size in sealed.items() if sizes[name] != size]
    return f"{sample(resized)} changed size after it was sealed" if resized else ""


def _clause(reasons: list[str]) -> str:
    return printable("; ".join(" ".join(reason.splitlines()).rstrip(".") for reason in reasons))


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
    return files.damage_to(initial if names.MODEL_CONFIG in files.names else initial + read, read + initial)
