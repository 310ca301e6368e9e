"""The files of a checkpoint beside its adapters: whether they are there, and as they were saved.

Training resumes from either of two sets: the backend's own files, which the Trainer, DeepSpeed or FSDP
wrote, or our portable ones. This module gives the evidence on each, and `CheckpointStatus` the verdict.
An obstacle is a clause that says why training cannot resume.
"""

from __future__ import annotations

import functools
import os
import re
import zipfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code, Finding, error, sample
from hf_safe_save.formats import bounded_json
from hf_safe_save.formats.optimizer_index import Index, key_of, read_index
from hf_safe_save.formats.seal import OF_A_RUN, Seal
from hf_safe_save.formats.torch_archive import fails_checksums
from hf_safe_save.formats.trainer_state import read_history
from hf_safe_save.formats.weights import open_tensors
from hf_safe_save.storage import layout, names
from hf_safe_save.storage.atomic import file_digest
from hf_safe_save.storage.hashing import files_in
from hf_safe_save.storage.names import PORTABLE_INDEX

_FOR_RESUMING = re.compile(
    r"(optimizer(_\d+)?(\.pt|\.bin)?|scheduler\.pt|scaler\.pt|(rng|data|loop)_state(_\d+)?\.pth|latest|global_step\d+"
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
    """The files of one checkpoint. It hashes none twice. Get it from `CheckpointStatus.files`."""

    def __init__(self, folder: Path, seal: Seal | None, *, trusts_sizes: bool = False) -> None:
        """With `trusts_sizes` no file is hashed, and one that has its sealed size counts as intact."""
        self.folder, self.seal, self._trusts_sizes = folder, seal, trusts_sizes
        # LLaMA-Factory's PPO seals output_dir itself, where logs and results are written after the seal.
        self.is_of_a_run = seal is not None and seal.sequence == OF_A_RUN
        # Whether each file that was read holds what was saved. Ranks add what the others have read.
        self.intact: dict[str, bool] = {}

    @functools.cached_property
    def names(self) -> list[str]:
        """Those that were sealed, or without a seal those that are there."""
        return list(self.seal.files) if self.seal else files_in(self.folder)

    def is_present(self, name: str) -> bool:
        return os.path.isfile(self.folder / name)

    def changed(self, candidates: Iterable[str]) -> list[str]:
        """Reads each in full. Files that are gone do not count."""
        present = [name for name in candidates if self.is_present(name)]
        self.intact.update({name: self._is_intact(name) for name in present if name not in self.intact})
        return [name for name in present if not self.intact[name]]

    def changed_for_resuming(self, candidates: Iterable[str] | None = None) -> list[str]:
        """Among the backend's own files."""
        # Not only the sealed ones: shards from other nodes' disks may have been copied in.
        candidates = files_in(self.folder) if candidates is None else candidates
        return self.changed(name for name in candidates if _is_the_backends(name) and name != "latest")

    def damage_to(self, needed: Iterable[str], read: Iterable[str]) -> list[str]:
        """An obstacle if one of the files `needed` is gone, or one of those to be `read` has changed."""
        if lost := [name for name in needed if not self.is_present(name)]:
            return [f"it has lost {sample(lost)}"]
        changed = self.changed(read)
        return [f"{sample(changed)} changed after it was saved"] if changed else []

    def _is_intact(self, name: str) -> bool:
        path = self.folder / name
        if self.seal and name in self.seal.files and path.stat().st_size != self.seal.files[name]:
            return False
        if self._trusts_sizes:
            return True
        if self.seal and name in self.seal.digests:
            return file_digest(path) == self.seal.digests[name]
        return not (name.endswith((*_ARCHIVES, ".distcp")) and fails_checksums(path))

    @property
    def origin(self) -> Origin:
        return Origin(self.seal.backend, self.seal.world_size) if self.seal else apparent_origin(self.folder)

    @property
    def has_optimizer_state(self) -> bool:
        """In the backend's own form."""
        return any(self.folder.glob("optimizer*")) or any(self.folder.glob("global_step*"))

    def backend_obstacles(self) -> list[str]:
        """Reads only the ends of the backend's own files. `changed_for_resuming` reads them in full."""
        return _sealed_obstacles(self.folder, self.seal) if self.seal else _unsealed_obstacles(self.folder)

    @property
    def has_portable(self) -> bool:
        return os.path.lexists(self.folder / PORTABLE_INDEX)

    @property
    def was_portable(self) -> bool:
        """Also when the portable files have been deleted since."""
        return (self.seal is not None and PORTABLE_INDEX in self.seal.files) or self.has_portable

    @property
    def has_undamaged_portable(self) -> bool:
        return self.has_portable and not self.portable_damage

    @functools.cached_property
    def portable_damage(self) -> list[Finding]:
        """Reads the portable files in full. Those of another checkpoint count as damaged."""
        try:
            index = read_index(self.folder)
        except SafeSaveError as refusal:
            return [_as_damage(refusal)]
        step = self.seal.step if self.seal else read_history(self.folder).step
        if step not in (None, index.step) or (self.seal and self.seal.run_id != index.run_id):
            message = (
                f"These files belong to another checkpoint: step {index.step} of the run {index.run_id[:32]}."
            )
            return [error(Code.PORTABLE_DAMAGED, message, file=self.folder / PORTABLE_INDEX)]
        places = range(len(index.files))
        found = (_portable_file_damage(self.folder, index, place, self._trusts_sizes) for place in places)
        return [finding for finding in found if finding]

    def obstacles(self) -> list[str]:
        """Either set of files, the backend's or the portable one, is enough to resume."""
        obstacles = self.backend_obstacles()
        if not obstacles and (changed := self.changed_for_resuming()):
            obstacles = [f"{sample(changed)} changed after it was saved"]
        if self.was_portable and (obstacles or not self.has_optimizer_state):
            damage = self.portable_obstacles()
            obstacles = obstacles + damage if damage else []
        return obstacles

    def portable_obstacles(self) -> list[str]:
        return [
            f"{Path(finding.file or '').name} is unusable ({finding.message.rstrip('.')})"
            for finding in self.portable_damage[:4]
        ]


def is_for_resuming(relative_path: str) -> bool:
    """Whether a checkpoint's file or folder of this name is the backend's own, or a portable one."""
    return _FOR_RESUMING.fullmatch(relative_path) is not None


def _is_the_backends(relative_path: str) -> bool:
    return is_for_resuming(relative_path) and not relative_path.startswith(f"{names.PORTABLE}/")


def has_loadable_weights(seal: Seal) -> bool:
    """False if a full model is only in DeepSpeed's or FSDP's own files."""
    return bool(seal.adapters) or any(
        name.removesuffix(".index.json") in layout.FULL_MODELS for name in seal.files
    )


def without_resume_files(seal: Seal) -> Seal:
    """The seal of a checkpoint that is to keep only its weights."""
    dropped = [name for name in seal.files if is_for_resuming(name)]
    if not has_loadable_weights(seal):
        dropped = [
            name for name in dropped if not name.startswith(("global_step", "latest", "pytorch_model_fsdp"))
        ]
    return replace(
        seal,
        files={name: size for name, size in seal.files.items() if name not in dropped},
        digests={name: digest for name, digest in seal.digests.items() if name not in dropped},
        dropped=(*seal.dropped, *dropped),
    )


def apparent_origin(checkpoint: Path) -> Origin:
    """Going by the names of the files alone."""
    shards = [match for path in checkpoint.glob("global_step*/*") if (match := _ZERO_SHARD.search(path.name))]
    states = [
        match for path in checkpoint.glob("rng_state*") if (match := _RANDOM_STATE.fullmatch(path.name))
    ]
    world_size = max((int(match[1] or 0) + 1 for match in shards or states), default=None)
    if any(checkpoint.glob("global_step*")):
        stage = 3 if any(match[2] == "model" for match in shards) else 1 if shards else 0
        return Origin("zero" if stage == 1 else f"zero{stage}", world_size)
    return Origin("fsdp" if layout.holds_backend_files(checkpoint) else "replicated", world_size)


def _sealed_obstacles(checkpoint: Path, seal: Seal) -> list[str]:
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
    return obstacles + never_saved(seal)


def never_saved(seal: Seal) -> list[str]:
    """The obstacle of a checkpoint whose seal lacks the files that its backend resumes from."""
    if seal.dropped:
        return ["only its weights are kept"]
    if seal.backend.startswith("zero") and not any(name.startswith("global_step") for name in seal.files):
        return ["it has none of DeepSpeed's own files, as when it was made with save_only_model"]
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


def _portable_file_damage(checkpoint: Path, index: Index, place: int, trusts_size: bool) -> Finding | None:
    file = index.files[place]
    path = checkpoint / names.PORTABLE / file.name
    try:
        tensors = open_tensors(path).tensors
        if path.stat().st_size != file.size or (not trusts_size and file_digest(path) != file.digest):
            return error(Code.PORTABLE_DAMAGED, "The file's bytes are not those that were saved.", file=path)
    except SafeSaveError as refusal:
        return _as_damage(refusal)
    except OSError as refusal:
        return error(Code.CANNOT_CHECK, f"It cannot be read: {refusal.strerror or refusal}.", file=path)
    listed = {
        key_of(name, tensor): parameter.shape
        for name, parameter in index.parameters.items()
        for tensor, where in parameter.tensors.items()
        if where == place
    }
    if {key: tensor.shape for key, tensor in tensors.items()} != listed:
        message = "The file does not hold the tensors that the index lists."
        return error(Code.PORTABLE_DAMAGED, message, file=path)
    return None


def _as_damage(refusal: SafeSaveError) -> Finding:
    finding = refusal.findings[0]
    return finding if finding.code is Code.FORMAT_TOO_NEW else replace(finding, code=Code.PORTABLE_DAMAGED)
