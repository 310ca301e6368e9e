"""The files that belong with an adapter, and go along to its new folder."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code, Finding, note, sample
from hf_safe_save.formats.weights import are_of_a_head, open_tensors
from hf_safe_save.storage import atomic, layout, names
from hf_safe_save.verification.adapter import examine_plain_file
from hf_safe_save.verification.resume_files import is_for_resuming

# What a tokenizer or a processor saves, and the model card.
_COMPANIONS = re.compile(
    r"README\.md|(tokenizer|vocab|merges|special_tokens_map|added_tokens|chat_template|spiece|sentencepiece"
    r"|(pre|video_pre)?processor_config|generation_config|normalizer|tekken)[\w.]*\.(json|txt|model|jinja)"
    r"|tokenizer\.model\.v\d+|[\w.-]+\.(spm|tiktoken)|bpe\.codes|(tokenization|(image_)?processing)_\w+\.py"
    r"|additional_chat_templates/[^/]+\.jinja"
)
# Trained beside the adapter: LLaMA-Factory's value head, and LLaVA's projector.
_TRAINED_BESIDE = (names.VALUE_HEAD, "value_head.bin", "non_lora_trainables.bin", "mm_projector.bin")
# Sources of the adapter, and the Trainer's own records. Nobody would look for them in the output.
_NOT_MISSED = re.compile(
    rf"\..*|adapter_(model|config)\..*|(pytorch_)?model[-.].*|zero_to_\w+\.py|{names.SEAL}"
    rf"|{names.TRAINER_STATE}|{names.TRAINING_ARGUMENTS}|{names.INITIAL_WEIGHTS}"
)


def copy_companions(folders: Sequence[Path], output: Path) -> Iterator[Finding]:
    """`folders` begins with the damaged adapter's. Of files with one name, the first is taken."""
    above = [layout.folder_above(folders[0])] if layout.is_second_copy(folders[0]) else []
    for origin in dict.fromkeys([*folders, *above]):
        paths = sorted([*origin.iterdir(), *origin.glob("additional_chat_templates/*")])
        files = [path.relative_to(origin).as_posix() for path in paths if path.is_file()]
        files = [name for name in files if not (output / name).exists()]
        copied = [name for name in files if _COMPANIONS.fullmatch(name) or _is_sound_head(origin / name)]
        for name in copied:
            atomic.copy_file(origin / name, output / name)
        if copied:
            yield note(Code.RECOVERED, f"Copied along: {sample(copied, 12)}.", file=origin)
        left = [n for n in files if not (n in copied or _NOT_MISSED.fullmatch(n) or is_for_resuming(n))]
        if left and origin == folders[0]:
            yield note(Code.RECOVERED, f"Not copied: {sample(left, 12)}.", file=origin)


def _is_sound_head(path: Path) -> bool:
    return (path.name in _TRAINED_BESIDE or _is_trls_head(path)) and not examine_plain_file(path)


def _is_trls_head(path: Path) -> bool:
    """TRL keeps the value head under the name of a full model's weights."""
    try:
        tensors = open_tensors(path).tensors if path.name in layout.FULL_MODELS else {}
    except SafeSaveError:
        return False
    return bool(tensors) and are_of_a_head(tensors)
