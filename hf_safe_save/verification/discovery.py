"""Finding what there is to verify in a tree of folders.

`find_units` gives the checkpoints and adapters, each of which gets a row in the report. `not_an_adapter`
names what holds no PEFT adapter and has lost none, so that it is not called damaged.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from hf_safe_save.errors import SafeSaveError, failure
from hf_safe_save.findings import Code, Finding, Severity, error, sample, warning
from hf_safe_save.formats import bounded_json
from hf_safe_save.formats.adapter_config import read_config
from hf_safe_save.formats.bounded_json import read_object
from hf_safe_save.formats.weights import are_of_a_head, open_tensors
from hf_safe_save.storage import layout, names

# The files that other libraries write, and what each shows its folder to be.
_KINDS = {
    "random_states_*.pkl": "a training state from accelerate's save_state",
    "*adapters.safetensors": "an adapter of mlx-lm",
    "*adapters.npz": "an adapter of mlx-lm",
    "pytorch_lora_weights*": "a LoRA of diffusers",
    "diffusion_pytorch_model*": "a model of diffusers",
    "model_index.json": "a pipeline of diffusers",
    "pytorch_adapter.bin": "an adapter of AdapterHub's `adapters`",
    "adapter.safetensors": "an adapter of AdapterHub's `adapters`",
    "*.gguf": "a GGUF adapter or model, for llama.cpp",
}
# What the Trainer pickles beside an adapter. Unlike those above, they show that a folder may have had one.
_OF_A_TRAINER = {
    "optimizer*": "an optimizer's state",
    "scheduler*": "the state of a learning rate's scheduler",
    "scaler*": "the state of a loss scaler",
    "rng_state*": "the state of random generators",
    names.TRAINING_ARGUMENTS: "a Trainer's file of arguments",
}
# How torch.save begins a file: as an archive, or in its legacy format.
_TORCH_MAGIC = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")
# Only a save of a PEFT adapter leaves these, or a protected save of any kind.
_OF_AN_ADAPTER = ("adapter_model*", names.SEAL, f"{names.TEMPORARY_PREFIX}*", f"{names.BACKUP_PREFIX}*")
# These show that a model's save had begun.
_OF_A_SAVE = (names.MODEL_CARD, names.TRAINING_ARGUMENTS, names.TRAINER_STATE)
_PEFT_KEY = re.compile(r"(^|\.)(base_model|base_layer|default|prompt_encoder|lora_(embedding_)?[AB])(\.|$)")


@dataclass
class Unit:
    """A checkpoint with all the adapters in it, one adapter outside any checkpoint, or a merged model."""

    folder: Path
    is_checkpoint: bool
    adapters: list[Path] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    is_merged: bool = False


def find_units(root: Path, findings: list[Finding]) -> list[Unit]:
    """`findings` gets a warning for each folder that could not be searched.

    It also gets a note for each that only looks like a unit, or an error if there is nothing else.
    """
    units: list[Unit] = []
    seen: set[Path] = set()
    foreign: dict[Path, Finding] = {}

    def is_foreign(folder: Path) -> bool:
        if finding := not_an_adapter(folder):
            foreign[folder] = finding
        return finding is not None

    def visit(folder: Path, checkpoint: Unit | None, depth: int) -> None:
        # Links may lead in a circle.
        if (real := layout.real(folder)) in seen:
            return
        seen.add(real)
        try:
            children = layout.subfolders(folder)
        except OSError as refusal:
            if folder == root:
                raise
            findings.append(
                warning(Code.CANNOT_CHECK, f"It was not searched: {refusal.strerror}.", file=folder)
            )
            return
        if layout.is_checkpoint(folder if depth else real) or layout.is_checkpoint(folder):
            units.append(checkpoint := Unit(folder, True))
        if layout.holds_adapter(folder) and not is_foreign(folder):
            if checkpoint:
                checkpoint.adapters.append(folder)
            else:
                units.append(Unit(folder, False, [folder]))
        elif not checkpoint and layout.holds_backend_files(folder) and not is_foreign(folder):
            units.append(Unit(folder, False))
        if os.path.lexists(folder / names.MERGE_RECORD):
            units.append(Unit(folder, False, is_merged=True))
        if children and depth == layout.MAX_DEPTH:
            message = f"Its subfolders were not searched: they are over {layout.MAX_DEPTH} levels down."
            findings.append(warning(Code.OVER_LIMIT, message, file=folder))
            return
        # A link such as `best` or `last` does not take the row of the checkpoint that it points to.
        for child in sorted(children, key=Path.is_symlink):
            visit(child, checkpoint, depth + 1)

    visit(root, None, 0)
    units = [unit for unit in units if unit.adapters or unit.is_merged or not is_foreign(unit.folder)]
    if not units and not foreign and not is_foreign(root):
        units = [Unit(root, is_checkpoint=False)]
    findings += [replace(f, severity=Severity.INFO) if units else f for f in foreign.values()]
    return units


def not_an_adapter(path: Path) -> Finding | None:
    """The error that says what `path` is. None if it has a PEFT adapter, or may have lost one."""
    kind = _kind_of_folder(path) if path.is_dir() else _kind_of_file(path)
    if kind is None:
        return None
    message = f"This is {kind}. There is no PEFT adapter here to check."
    if path.is_dir() and _has_adapter_in_state(path):
        message += " The model's weights may have one among them, which repair takes out if given --config."
    return error(Code.NOT_AN_ADAPTER, message, file=path)


def refuse_foreign(path: Path) -> None:
    """For `repair`, once it has found no source: raises if that is because there never was an adapter."""
    if (finding := not_an_adapter(path)) and not (path.is_dir() and _has_adapter_in_state(path)):
        raise failure(finding)


def _kind_of_folder(folder: Path) -> str | None:
    present = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    # Its files have PEFT's names.
    if read_object(folder / names.CONFIG).keys() & {"swift_type", "peft_type"} == {"swift_type"}:
        return "a tuner of ms-swift's own"
    if any(fnmatchcase(name, pattern) for name in present for pattern in _OF_AN_ADAPTER):
        return None
    has_save = any(name in present for name in _OF_A_SAVE)
    if names.CONFIG in present:
        fields = read_config(folder / names.CONFIG).fields or {}
        if "peft_type" in fields:
            return None if has_save else _lone_config(folder, present, fields.get("inference_mode"))
        return _known_kind(present) or ("the config of mlx-lm" if "lora_parameters" in fields else None)
    # A Trainer's checkpoint from FSDP or DeepSpeed keeps its adapter in their files.
    if names.TRAINER_STATE in present and layout.holds_backend_files(folder):
        return None
    if kind := _known_kind(present):
        return kind
    if _has_adapter_in_state(folder):
        return None
    if layout.full_model_files(folder):
        return "a full model, such as a base or one into which an adapter was merged"
    others = [name for name in present if name not in _OF_A_SAVE]
    if not others or _is_pefts_card(folder / names.MODEL_CARD) or names.TRAINING_ARGUMENTS in present:
        return None
    pickles = (name for name in others if name.endswith((".ckpt", ".pt", ".pth")))
    # Only the first is read, as a folder may have thousands.
    state = next((name for name in pickles if not _known_kind([name], _OF_A_TRAINER)), None)
    if state and names.TRAINER_STATE not in present and (kind := _kind_of_pickle(folder / state)):
        return f"a folder with {kind}"
    if layout.is_checkpoint(folder):
        return None
    return f"a folder with {sample(others)}, and with no {names.WEIGHTS} or {names.CONFIG}"


def _known_kind(present: list[str], kinds: Mapping[str, str] = _KINDS) -> str | None:
    found = (
        (kind, name) for pattern, kind in kinds.items() for name in present if fnmatchcase(name, pattern)
    )
    return next((f"{kind} ({name})" for kind, name in found), None)


def _lone_config(folder: Path, present: list[str], inference_mode: object) -> str | None:
    """PEFT writes a model card, then the weights, and last a config in which `inference_mode` is true."""
    if layout.is_checkpoint(folder) or layout.is_checkpoint(layout.folder_above(folder)):
        return None
    if any(map(layout.is_checkpoint, layout.subfolders(folder))):
        return "a run in progress, or one that was stopped: it has a config, and no final adapter yet"
    # transformers saves its own adapters with `inference_mode` false, beside a generation config.
    if (
        inference_mode is False
        and "generation_config.json" not in present
        and not _has_adapter_in_state(folder)
    ):
        return "a config that was saved on its own, as axolotl does before it trains"
    return None


def _is_pefts_card(path: Path) -> bool:
    try:
        return b"library_name: peft" in bounded_json.read_bytes(path)
    except (SafeSaveError, OSError):
        return False


def _has_adapter_in_state(folder: Path) -> bool:
    """Whether a backend's files or a full model's weights may have an adapter among them."""
    return layout.holds_backend_files(folder) or any(map(_may_be_of_peft, layout.full_model_files(folder)))


def _may_be_of_peft(path: Path) -> bool:
    """True too for a file that cannot be read, and for a value head, which belongs beside an adapter."""
    try:
        keys = read_object(path).get("weight_map") if path.suffix == ".json" else open_tensors(path).tensors
    except (SafeSaveError, OSError):
        return True
    return not (isinstance(keys, dict) and keys) or are_of_a_head(keys) or any(map(_PEFT_KEY.search, keys))


def _kind_of_file(path: Path) -> str | None:
    if path.name == names.CONFIG:
        return _kind_of_folder(path.parent)
    if path.name.startswith("adapter_model"):
        return None
    if kind := _known_kind([path.name]) or _kind_of_pickle(path):
        return kind
    # Beside an adapter's config, a file under another name is judged as that adapter's.
    if layout.holds_adapter(path.parent) or _may_be_of_peft(path):
        return None
    return "a file whose tensors are not named as PEFT names an adapter's"


def _kind_of_pickle(path: Path) -> str | None:
    """What torch.save wrote, unless that is a file of named tensors or is damaged."""
    if path.suffix == ".safetensors" or not path.is_file():
        return None
    # Imported here so that checking a safetensors file starts sooner.
    from hf_safe_save.formats.torch_archive import TorchFile

    remark = ""
    try:
        with open(path, "rb") as stream:
            if not (start := stream.read(4096)).startswith(_TORCH_MAGIC):
                return None
        file = TorchFile(path)
        if isinstance(file.root, dict):
            has_pefts_keys = any(
                type(key) is str and "." in key and _PEFT_KEY.search(key) for key in file.root
            )
            if has_pefts_keys or all(map(file.tensor, file.root.values())):
                return None
    except OSError:
        return None
    except SafeSaveError as refusal:
        # Hyperparameters and arguments are often of a script's own classes.
        if refusal.findings[0].code is not Code.PICKLE_REFUSED:
            return None
        remark = ". " + refusal.findings[0].message.partition(". Likely cause")[0]
    # Lightning writes this key before anything large, so it shows even if the pickle is refused.
    if b"pytorch-lightning_version" in start:
        return f"a checkpoint of PyTorch Lightning ({path.name}), from which PEFT loads nothing{remark}"
    other = f"a training state or another object from torch.save ({path.name}), not a file of named tensors"
    return (_known_kind([path.name], _OF_A_TRAINER) or other) + remark
