"""Where adapters, checkpoints and full models lie in a tree of folders."""

from __future__ import annotations

import os
import re
from pathlib import Path

from hf_safe_save.storage import names
from hf_safe_save.storage.names import step_of

MAX_DEPTH = 8

FULL_MODELS = ("model.safetensors", "pytorch_model.bin")
_NOT_SEARCHED = re.compile(
    rf"\..*|{names.FAILED}|{names.REPLACED}|{names.EARLIER}|{names.PORTABLE}|global_step\d+|pytorch_model_fsdp.*|optimizer_\d+"
    rf"|tmp-checkpoint-\d+|{re.escape(names.TEMPORARY_PREFIX)}.*|{re.escape(names.BACKUP_PREFIX)}.*"
)
# What home-made callbacks call the folder of their second copy.
_NAME_OF_A_COPY = re.compile(
    r"((pt|sft|dpo|rm|ppo|hf)_)?(lora|adapter|peft)([_-](adapter|(?P<saved>model|weights)))?", re.I
)


def is_passed_over(relative_path: str) -> bool:
    """Whether a file lies in a folder that is hidden, or set aside by a save."""
    aside = (".", names.TEMPORARY_PREFIX, names.BACKUP_PREFIX)
    folders = relative_path.split("/")[:-1]
    return any(
        name in (names.FAILED, names.REPLACED, names.EARLIER) or name.startswith(aside) for name in folders
    )


def holds_adapter(folder: Path) -> bool:
    return any(os.path.lexists(folder / n) for n in (names.WEIGHTS, names.PICKLED_WEIGHTS, names.CONFIG))


def weights_in(folder: Path) -> Path | None:
    """The file that PEFT would load from `folder`."""
    candidates = (folder / name for name in (names.WEIGHTS, names.PICKLED_WEIGHTS))
    return next((path for path in candidates if path.exists()), None)


def is_checkpoint(folder: Path) -> bool:
    """A run's own folder may have a trainer_state.json too, but none of the files for resuming."""
    if step_of(folder) is not None or os.path.lexists(folder / names.SEAL):
        return True
    marks = ("optimizer.pt", "scheduler.pt", "latest", "rng_state.pth", "rng_state_0.pth")
    return os.path.lexists(folder / names.TRAINER_STATE) and any(os.path.lexists(folder / m) for m in marks)


def is_second_copy(folder: Path) -> bool:
    """Whether a subfolder is a save of its own, and not an adapter that PEFT put there under its name.

    PEFT writes a model card only into the folder that it was asked to save to.
    """
    has_card = os.path.lexists(folder / names.MODEL_CARD)
    if named := _NAME_OF_A_COPY.fullmatch(folder.name):
        # People also call their adapters `lora` or `sft_adapter`, but not `adapter_model`.
        return bool(named["saved"]) or has_card or not os.path.lexists(folder.parent / names.MODEL_CARD)
    return has_card and is_checkpoint(folder.parent)


def home_of(adapter: str, folder: Path) -> Path:
    """Where PEFT puts the adapter of this name when it saves to `folder`."""
    return folder if adapter == "default" else folder / adapter


def full_model_files(folder: Path) -> list[Path]:
    """Each full model's only file, or its index: what transformers would load. Empty if there is none."""
    candidates = (folder / f"{name}{suffix}" for name in FULL_MODELS for suffix in ("", ".index.json"))
    return [path for path in candidates if os.path.isfile(path)]


def holds_backend_files(folder: Path) -> bool:
    """Whether DeepSpeed or FSDP left files of their own, from which they resume in place of the adapter."""
    try:
        return any(name.startswith(("global_step", "pytorch_model_fsdp")) for name in os.listdir(folder))
    except OSError:
        return False


def subfolders(folder: Path) -> list[Path]:
    """Checkpoints in order of their steps, then the others by name."""
    with os.scandir(folder) as entries:
        found = [
            Path(e.path) for e in entries if os.path.isdir(e.path) and not _NOT_SEARCHED.fullmatch(e.name)
        ]
    return sorted(found, key=lambda path: (step_of(path) is None, step_of(path) or 0, path.name))


def folder_above(folder: Path) -> Path:
    """Keeps a path as the user wrote it, where that is possible."""
    return Path(os.path.abspath(folder)).parent if folder.name in ("", "..") else folder.parent


def real(path: Path) -> Path:
    """Unlike Path.resolve, it does not raise for links that lead in a circle."""
    return Path(os.path.realpath(path))
