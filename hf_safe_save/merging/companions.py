"""The other files of a merged model. Each comes along unless the merge outdates it, the adapter's first."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection
from pathlib import Path

from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code, Finding, warning
from hf_safe_save.formats import bounded_json
from hf_safe_save.formats.bounded_json import read_object
from hf_safe_save.formats.weights import shards_of
from hf_safe_save.recovery.repair import COMPANIONS, TRAINED_BESIDE
from hf_safe_save.storage import atomic, layout, names

# The unmerged weights in any format, and an adapter's.
_WEIGHTS = re.compile(
    r"((pytorch|tf|flax|rust|openvino|adapter)_)?model\b.*\.(safetensors|bin|pth?|h5|msgpack|ot|xml|npz)(\.index.*)?"
    r"|consolidated\b.*|.*\.(gguf|ggml|onnx|onnx_data|tflite|mlmodel|nemo|ckpt|keras|llamafile|distcp)(\..*)?"
    r"|adapter_config\.json|.*-of-\d+\.(safetensors|bin)"
)
# What describes those weights or the run, and what resumes it. training_args.bin may hold a Hub token.
_OF_THE_INPUT = re.compile(
    r"README\.md|config\.json|params\.json|quant(ize|ization)?_config\.json|safe_save\w*\.json"
    r"|(trainer_state|\w+_results)\.json|trainer_log\.jsonl|training_args\.bin|latest|zero_to_\w+\.py"
    r"|(optimizer|scheduler|scaler|rng_state|random_states|pytorch_model_fsdp|custom_checkpoint|rank\d+-of).*"
    r"|global_step\d+|checkpoint-.*|last-checkpoint|runs|wandb|events\.out\..*|__pycache__|[._].*"
)
# LLaVA's scripts keep trained tensors of the base in these, which are merged.
TRAINED_BASE_FILES = tuple(name for name in TRAINED_BESIDE if not name.startswith("value_head"))
_OURS = (names.PORTABLE, names.INITIAL_WEIGHTS, names.REFUSED_WEIGHTS, *TRAINED_BASE_FILES)
_TOKENIZER, _PROCESSOR = "tokenizer_config.json", "processor_config.json"
_VOCABULARY = r"vocab\.(json|txt)|(tokenizer|spiece|sentencepiece.*)\.model"
_TEMPLATES = r"chat_template\.jinja|additional_chat_templates/.*"
# Where the adapter has a file of the first kind, transformers would let the base's of the second overrule it.
_OVERRULED = (
    (_TOKENIZER, r"special_tokens_map\.json"),
    (rf"{_VOCABULARY}|added_tokens\.json", r"tokenizer\.json"),
    (rf"{_VOCABULARY}|tokenizer\.json", r"added_tokens\.json"),
    (r"chat_template\.(jinja|json)", rf"chat_template\.json|{_TEMPLATES}"),
)
# The parts that a processor's config may hold itself, and the file that each has when it is saved alone.
# That file names the part's class in the given field.
_PROCESSOR_PARTS = (
    ("image_processor", "preprocessor_config.json", "image_processor_type"),
    ("feature_extractor", "preprocessor_config.json", "feature_extractor_type"),
    ("video_processor", "video_preprocessor_config.json", "video_processor_type"),
)


def find_companions(folders: list[Path], findings: list[Finding]) -> dict[str, Path | bytes]:
    """By their names in the output: the file to copy, or its content. The first of `folders` comes first."""
    found: dict[str, Path] = {}
    for folder in folders:
        files = _files_in(folder)
        overruled = [old for new, old in _OVERRULED if any(re.fullmatch(new, name) for name in found)]
        if _TOKENIZER in found and read_object(found[_TOKENIZER]).get("chat_template"):
            overruled.append(_TEMPLATES)
        # A module's folder comes from one place, or the base's weights might be loaded for the adapter's.
        modules = modules_in(found.get("modules.json", folder / "modules.json"))
        taken = {name.partition("/")[0] for name in found} & modules
        for name in current_files(files, modules):
            if (
                name in found
                or name.partition("/")[0] in taken
                or any(re.fullmatch(o, name) for o in overruled)
            ):
                continue
            if _is_own(folder / name, folder) or COMPANIONS.fullmatch(name):
                found[name] = folder / name
            else:
                message = "This is a link that leads out of its folder, so it was not copied."
                findings.append(warning(Code.SOURCE_REJECTED, message, file=folder / name))
    return {**found, **_mended_processor(found, folders)}


def copy_companions(companions: dict[str, Path | bytes], folder: Path) -> None:
    for name, content in companions.items():
        if isinstance(content, Path):
            atomic.copy_file(content, folder / name)
        else:
            atomic.write_bytes(folder / name, content)


def current_files(files: Collection[str], modules: Collection[str]) -> list[str]:
    """Those that a merge does not outdate. A subfolder with weights is an export, a run or an adapter."""
    exports = {name.partition("/")[0] for name in files if _WEIGHTS.fullmatch(name.rpartition("/")[2])}
    # These have weights of their own: sentence-transformers' dense layers, and audio tokenizers.
    exports -= {top for top in exports if top in modules or top.endswith("tokenizer")}
    return [
        name
        for name in sorted(files)
        for top in [name.partition("/")[0]]
        if not (top in exports or top in _OURS or _OF_THE_INPUT.fullmatch(top) or "/." in name)
        # The merge's record cannot name these.
        if name.isprintable() and "\\" not in name
    ]


def _files_in(folder: Path) -> set[str]:
    """Less the shards of a model, whatever they are called. Links to folders are not followed."""
    files = set()
    for parent, subfolders, leaves in os.walk(folder):
        subfolders[:] = [name for name in subfolders if not _OF_THE_INPUT.fullmatch(name)]
        files |= {path for name in leaves if (path := Path(parent, name)).is_file()}
    indexes = (entry for entry in layout.full_model_files(folder) if entry.suffix == ".json")
    files -= {shard for index in indexes for shard in shards_of(index)}
    return {path.relative_to(folder).as_posix() for path in files}


def _is_own(path: Path, folder: Path) -> bool:
    """In a stranger's clone, a link could put any private file into a folder that is then published."""
    target = layout.real(path)
    # The Hub's cache keeps the contents of all files there.
    return target.is_relative_to(layout.real(folder)) or "blobs" in target.parts


def modules_in(listing: Path) -> set[str]:
    """The subfolders of a sentence-transformers model."""
    try:
        modules = bounded_json.parse(bounded_json.read_bytes(listing), listing)
        return {str(module["path"]).partition("/")[0] for module in modules}
    except (OSError, SafeSaveError, ValueError, TypeError, KeyError):
        return set()


def _mended_processor(found: dict[str, Path], folders: list[Path]) -> dict[str, bytes]:
    """The base's processor with the part that was saved alone with the adapter, which it would overrule."""
    if _PROCESSOR not in found:
        return {}
    fields, nearer = read_object(found[_PROCESSOR]), folders[: folders.index(found[_PROCESSOR].parent)]
    newer = {
        part: own
        for part, file, field in _PROCESSOR_PARTS
        if part in fields and file in found and found[file].parent in nearer
        if field in (own := read_object(found[file]))
    }
    return {_PROCESSOR: json.dumps(fields | newer, indent=2).encode()} if newer else {}
