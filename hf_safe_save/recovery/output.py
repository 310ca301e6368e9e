"""Writes the repaired folder: the adapters, and the tokenizer and other files that belong with them.

Under its final name it is complete and verified, or not there.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from hf_safe_save.errors import fail, failure
from hf_safe_save.findings import Code, Finding, errors_in, note, sample
from hf_safe_save.formats.adapter_config import config_text
from hf_safe_save.formats.safetensors import stage_weights
from hf_safe_save.formats.weights import holds_only_a_head, open_tensors
from hf_safe_save.recovery.search import Found
from hf_safe_save.storage import atomic, layout, names
from hf_safe_save.verification.adapter import examine_plain_file, verify_adapter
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


def check_output(output: Path, source: Path) -> None:
    if os.path.lexists(output) and (not output.is_dir() or any(output.iterdir())):
        raise fail(Code.BAD_ARGUMENT, "The output exists already. Name a new or empty folder.", file=output)
    if layout.real(output).is_relative_to(layout.real(source)) and source.is_dir():
        message = f"The output is inside {source}, which repair never changes. Name a folder outside it."
        raise fail(Code.BAD_ARGUMENT, message, file=output)


def write_output(output: Path, adapters: Mapping[str, Found]) -> list[Finding]:
    """`adapters` are by their folder inside `output`."""
    target = layout.real(output)
    new_parents = [parent for parent in target.parents if not parent.exists()]
    # A folder that exists may be a mount point or somebody's working directory, so it is filled in place.
    existed = target.exists()
    staging = atomic.temporary_name(target if existed else target.parent)
    try:
        findings = [
            finding for inside, found in adapters.items() for finding in _write(staging / inside, found)
        ]
        if errors := errors_in(f for inside in adapters for f in verify_adapter(staging / inside).findings):
            raise failure(*errors)
        if existed:
            for path in sorted(staging.iterdir(), key=lambda path: path.name == names.WEIGHTS):
                shutil.move(path, target / path.name)
            atomic.sync_path(target)
        else:
            atomic.move_folder(staging, target)
        return findings
    except OSError as error:
        raise fail(Code.WRITE_FAILED, f"The output cannot be written: {error}.", file=output) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        for parent in new_parents:
            # Only those that are still empty go.
            with contextlib.suppress(OSError):
                parent.rmdir()


def _write(folder: Path, found: Found) -> Iterator[Finding]:
    with atomic.Transaction() as transaction:
        transaction.stage_bytes(folder / names.CONFIG, config_text(found.config.fields))
        stage_weights(transaction, folder / names.WEIGHTS, found.rebuilt.record, found.rebuilt.data)
        transaction.commit()
    yield from _copy_companions(found.folders, folder)


def _copy_companions(folders: Sequence[Path], output: Path) -> Iterator[Finding]:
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
    if path.name in layout.FULL_MODELS:
        # TRL keeps the value head under such a name. A file without tensors is not worth copying.
        return holds_only_a_head(path) and not examine_plain_file(path) and bool(open_tensors(path).tensors)
    return path.name in _TRAINED_BESIDE and not examine_plain_file(path)
