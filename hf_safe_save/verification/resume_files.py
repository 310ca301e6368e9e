"""Whether the files that resuming needs are there and whole. The adapter is judged apart."""

from __future__ import annotations

import functools
import os
import re
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import sample
from hf_safe_save.formats import bounded_json
from hf_safe_save.formats.seal import OF_A_RUN, Seal
from hf_safe_save.formats.torch_archive import fails_checksums
from hf_safe_save.formats.trainer_state import load_trainer_state
from hf_safe_save.storage import names
from hf_safe_save.storage.atomic import file_digest
from hf_safe_save.storage.hashing import files_in
from hf_safe_save.storage.names import PORTABLE_INDEX

_FOR_RESUMING = re.compile(
    r"(optimizer(_\d+)?(\.pt|\.bin)?|scheduler\.pt|scaler\.pt|rng_state(_\d+)?\.pth|latest|global_step\d+"
    rf"|pytorch_model_fsdp[^/]*|{names.PORTABLE})(/.*)?"
)
_ZERO_SHARD = re.compile(r"zero_pp_rank_(\d+)_mp_rank_\d+_(optim|model)_states\.pt")
_RANDOM_STATE = re.compile(r"rng_state(?:_(\d+))?\.pth")
_ARCHIVES = (".pt", ".pth", ".bin")
_MAX_METADATA_BYTES = 200_000_000


class Origin(NamedTuple):
    """What wrote a checkpoint. Without a seal, `backend` may be just "zero", "fsdp" or "replicated"."""

    backend: str
    world_size: int | None


class SavedFiles:
    """The files of a checkpoint, and whether each still holds what was saved. Reads none twice."""

    def __init__(self, folder: Path, seal: Seal | None, intact: Mapping[str, bool] | None = None) -> None:
        """`intact` is what other ranks have found out."""
        self.folder, self.seal, self.intact = folder, seal, dict(intact or {})
        self.is_of_a_run = seal is not None and seal.sequence == OF_A_RUN

    @functools.cached_property
    def names(self) -> list[str]:
        """Those that were sealed, or without a seal those that are there."""
        return list(self.seal.files) if self.seal else files_in(self.folder)

    def is_present(self, name: str) -> bool:
        return os.path.isfile(self.folder / name)

    def changed(self, candidates: Iterable[str]) -> list[str]:
        """Files that are gone do not count."""
        present = [name for name in candidates if self.is_present(name)]
        self.intact.update({name: self._is_intact(name) for name in present if name not in self.intact})
        return [name for name in present if not self.intact[name]]

    def changed_for_resuming(self, candidates: Iterable[str] | None = None) -> list[str]:
        """Among the files that the Trainer, DeepSpeed or FSDP wrote for themselves."""
        # Not only the sealed ones: shards from other nodes' disks may have been copied in.
        candidates = files_in(self.folder) if candidates is None else candidates
        return self.changed(name for name in candidates if _is_the_backends(name) and name != "latest")

    def _is_intact(self, name: str) -> bool:
        path = self.folder / name
        if self.seal and name in self.seal.files and path.stat().st_size != self.seal.files[name]:
            return False
        if self.seal and name in self.seal.digests:
            return file_digest(path) == self.seal.digests[name]
        return not (name.endswith((*_ARCHIVES, ".distcp")) and fails_checksums(path))


def is_for_resuming(relative_path: str) -> bool:
    return _FOR_RESUMING.fullmatch(relative_path) is not None


def holds_backend_weights(checkpoint: Path) -> bool:
    """DeepSpeed and FSDP resume from files of their own, not from the adapter."""
    return any(checkpoint.glob("global_step*")) or any(checkpoint.glob("pytorch_model_fsdp*"))


def holds_optimizer_state(checkpoint: Path) -> bool:
    """In the backend's own form."""
    return any(checkpoint.glob("optimizer*")) or any(checkpoint.glob("global_step*"))


def has_portable(checkpoint: Path) -> bool:
    return os.path.lexists(checkpoint / PORTABLE_INDEX)


def was_portable(checkpoint: Path, seal: Seal | None) -> bool:
    """Also when the portable files have been deleted since."""
    return has_portable(checkpoint) or (seal is not None and PORTABLE_INDEX in seal.files)


def origin_of(checkpoint: Path, seal: Seal | None) -> Origin:
    if seal:
        return Origin(seal.backend, seal.world_size)
    shards = [match for path in checkpoint.glob("global_step*/*") if (match := _ZERO_SHARD.search(path.name))]
    states = [
        match for path in checkpoint.glob("rng_state*") if (match := _RANDOM_STATE.fullmatch(path.name))
    ]
    world_size = max((int(match[1] or 0) + 1 for match in shards or states), default=None)
    if any(checkpoint.glob("global_step*")):
        stage = 3 if any(match[2] == "model" for match in shards) else 1 if shards else 0
        return Origin("zero" if stage == 1 else f"zero{stage}", world_size)
    return Origin("fsdp" if holds_backend_weights(checkpoint) else "replicated", world_size)


def resume_obstacles(files: SavedFiles) -> list[str]:
    """Each reason why training cannot go on from the checkpoint, as a clause.

    The backend's own files will do without the portable ones, and these without those.
    """
    checkpoint, seal = files.folder, files.seal
    if not files.is_present(names.TRAINER_STATE) and any(checkpoint.glob("random_states_*.pkl")):
        return ["accelerate's save_state wrote it, so it is for accelerator.load_state and not for a Trainer"]
    obstacles = backend_obstacles(checkpoint, seal)
    if not obstacles and (changed := files.changed_for_resuming()):
        obstacles = [f"{sample(changed)} changed after it was saved"]
    if was_portable(checkpoint, seal) and (obstacles or not holds_optimizer_state(checkpoint)):
        damage = portable_obstacles(checkpoint, seal)
        obstacles = obstacles + damage if damage else []
    if seal is None and (checkpoint / names.SIGTERM_MARKER).exists():
        obstacles = ["the Trainer marked it as incomplete"]
    return _state_obstacles(files) + obstacles


def portable_obstacles(checkpoint: Path, seal: Seal | None) -> list[str]:
    """Reads the portable files in full."""
    # Imported here, so that only those who use the option load it.
    from hf_safe_save.verification.portable import portable_damage

    return [
        f"{Path(finding.file or '').name} is unusable ({finding.message.rstrip('.')})"
        for finding in portable_damage(checkpoint, seal)[:4]
    ]


def has_whole_portable(checkpoint: Path, seal: Seal | None) -> bool:
    return has_portable(checkpoint) and not portable_obstacles(checkpoint, seal)


def backend_obstacles(checkpoint: Path, seal: Seal | None) -> list[str]:
    """What is wrong with the files that the Trainer, DeepSpeed or FSDP wrote for themselves.

    It reads only their ends. `SavedFiles` reads them in full.
    """
    if seal is None:
        return _unsealed_obstacles(checkpoint)
    obstacles = []
    needed = {name: size for name, size in seal.files.items() if _is_the_backends(name)}
    if missing := [name for name in needed if not (checkpoint / name).is_file()]:
        obstacles.append(f"it has lost {sample(missing)}")
    present = [name for name in needed if name not in missing]
    # `latest` is text, which a copy may have given other line ends.
    changed = [n for n in present if n != "latest" and (checkpoint / n).stat().st_size != needed[n]]
    if changed:
        obstacles.append(f"{sample(changed)} changed size after it was sealed")
    obstacles += _broken_archives(checkpoint, [name for name in present if name not in changed])
    if "latest" in present and not any(name.startswith(f"{_latest_tag(checkpoint)}/") for name in needed):
        obstacles.append("its file `latest` does not name the folder of DeepSpeed's own files")
    if seal.backend.startswith("zero") and not any(name.startswith("global_step") for name in needed):
        obstacles.append("it has none of DeepSpeed's own files, as when it was made with save_only_model")
    return obstacles


def _is_the_backends(relative_path: str) -> bool:
    return is_for_resuming(relative_path) and not relative_path.startswith(f"{names.PORTABLE}/")


def _state_obstacles(files: SavedFiles) -> list[str]:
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


def _unsealed_obstacles(checkpoint: Path) -> list[str]:
    files = [name for name in files_in(checkpoint) if _is_the_backends(name)]
    if not files:
        # save_only_model: the Trainer resumes from the weights alone.
        return []
    obstacles = _broken_archives(checkpoint, files)
    if "latest" in files or any(checkpoint.glob("global_step*")):
        return obstacles + _deepspeed_obstacles(checkpoint, files)
    if not any(name.startswith("optimizer") for name in files):
        obstacles.append("it has no optimizer state")
    if "scheduler.pt" not in files:
        obstacles.append("it has no scheduler.pt")
    if not any(name.startswith("rng_state") for name in files):
        obstacles.append("it has no random state")
    sharded = {name.rpartition("/")[0] for name in files if name.endswith((".distcp", "/.metadata"))}
    return obstacles + [
        reason for folder in sorted(sharded) for reason in _shard_obstacles(checkpoint / folder)
    ]


def _shard_obstacles(folder: Path) -> list[str]:
    if not (folder / ".metadata").is_file():
        return [f"{folder.name} has no .metadata"]
    # It is a pickle, in which the shards' names stand as plain text.
    index = bounded_json.read_bytes(folder / ".metadata", _MAX_METADATA_BYTES)
    shards = sorted({match[0].decode() for match in re.finditer(rb"__\d{1,9}_\d{1,9}\.distcp", index)})
    missing = [name for name in shards if not (folder / name).is_file()]
    return [f"{folder.name} has lost {sample(missing)}"] if missing else []


def _deepspeed_obstacles(checkpoint: Path, files: list[str]) -> list[str]:
    if "latest" not in files:
        return ["DeepSpeed did not finish it: there is no file named latest"]
    tag = _latest_tag(checkpoint)
    shards = [name for name in files if name.startswith(f"{tag}/")]
    if not any(name.endswith("model_states.pt") for name in shards):
        return ["DeepSpeed's model state is missing"]
    matches = [match for name in shards if (match := _ZERO_SHARD.search(name))]
    optimizer_ranks = {int(match[1]) for match in matches if match[2] == "optim"}
    model_ranks = {int(match[1]) for match in matches if match[2] == "model"}
    # Each rank leaves its random state where it leaves its shard, also on a node with a disk of its own.
    ranks = {int(found[1]) for name in files if (found := re.fullmatch(r"rng_state_(\d+)\.pth", name))}
    ranks |= model_ranks | optimizer_ranks
    lacking = (ranks - optimizer_ranks if matches else set()) | (
        ranks - model_ranks if model_ranks else set()
    )
    return [f"DeepSpeed's shard of rank {rank} is missing" for rank in sorted(lacking)[:4]]


def _latest_tag(checkpoint: Path) -> str:
    with open(checkpoint / "latest", errors="replace") as file:
        return file.read(200).strip()


def _broken_archives(checkpoint: Path, files: list[str]) -> list[str]:
    """torch.save writes a zip archive, whose directory comes last. Nothing is unpickled."""
    archives = [name for name in files if name.endswith(_ARCHIVES)]
    broken = [name for name in archives if not zipfile.is_zipfile(checkpoint / name)]
    broken += [name for name in files if name.endswith(".distcp") and _is_cut_short(checkpoint / name)]
    return [f"{sample(broken)} is cut short or damaged"] if broken else []


def _is_cut_short(shard: Path) -> bool:
    """A shard of torch.distributed.checkpoint is archives back to back, or empty."""
    with open(shard, "rb") as file:
        if file.read(2) != b"PK":
            return False
        file.seek(max(0, shard.stat().st_size - 22))
        return file.read(4) != b"PK\x05\x06"
