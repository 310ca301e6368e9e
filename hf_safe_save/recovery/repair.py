"""`repair`: finds every adapter of a folder again, then writes them all or none.

The tokenizer and the other files that belong with an adapter go along. Under its final name the new folder
is complete and verified, or not there.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from hf_safe_save.errors import SafeSaveError, fail, failure
from hf_safe_save.findings import Code, Finding, Report, error, errors_in, note, sample
from hf_safe_save.formats.adapter_config import config_text
from hf_safe_save.formats.digests import arithmetic_fields, read_record
from hf_safe_save.formats.safetensors import stage_weights
from hf_safe_save.formats.tensors import LazyTensor, adapter_digest, described
from hf_safe_save.formats.weights import holds_only_a_head, open_tensors
from hf_safe_save.recovery.configs import given_config
from hf_safe_save.recovery.conversion import converted, converted_record, read_initial
from hf_safe_save.recovery.extraction import Rebuilt
from hf_safe_save.recovery.search import SOURCES, Begin, Found, Search
from hf_safe_save.storage import atomic, layout, names
from hf_safe_save.storage.new_folder import check_output, new_folder
from hf_safe_save.verification.adapter import examine, examine_plain_file, verify_adapter
from hf_safe_save.verification.advice import run_of
from hf_safe_save.verification.discovery import not_an_adapter, refuse_foreign
from hf_safe_save.verification.latest import list_checkpoints
from hf_safe_save.verification.resume_files import is_for_resuming
from hf_safe_save.verification.surroundings import check_surroundings, standing_caveats
from hf_safe_save.verification.verify import PathLike, as_path, verify

# What a tokenizer or a processor saves, and the model card.
COMPANIONS = re.compile(
    r"README\.md|(tokenizer|vocab|merges|special_tokens_map|added_tokens|chat_template|spiece|sentencepiece"
    r"|(pre|video_pre)?processor_config|generation_config|normalizer|tekken)[\w.]*\.(json|txt|model|jinja)"
    r"|tokenizer\.model\.v\d+|[\w.-]+\.(spm|tiktoken)|bpe\.codes|(tokenization|(image_)?processing)_\w+\.py"
    r"|additional_chat_templates/[^/]+\.jinja"
)
# Trained beside the adapter: LLaMA-Factory's value head, and LLaVA's projector.
TRAINED_BESIDE = (names.VALUE_HEAD, "value_head.bin", "non_lora_trainables.bin", "mm_projector.bin")
# Sources of the adapter, and the Trainer's own records. Nobody would look for them in the output.
_NOT_MISSED = re.compile(
    rf"\..*|adapter_(model|config)\..*|(pytorch_)?model[-.].*|zero_to_\w+\.py|{names.SEAL}"
    rf"|{names.TRAINER_STATE}|{names.TRAINING_ARGUMENTS}|{names.INITIAL_WEIGHTS}"
)


def repair(path: PathLike, output: PathLike, *, config: PathLike | None = None) -> Report:
    """Rebuilds the adapter at `path` in the new folder `output`, and verifies it. Never changes `path`.

    `config` is the adapter_config.json that training used, for a folder that has none or a wrong one.
    The report says where each part came from. If it is not `ok`, nothing was written, and it says why.
    A wrong argument or an output that cannot be written raises SafeSaveError.
    """
    return repair_with_progress(path, output, config, lambda total: None)


def repair_with_progress(path: PathLike, output: PathLike, config: PathLike | None, begin: Begin) -> Report:
    source, target = as_path(path, "path"), as_path(output, "output")
    given = None if config is None else given_config(as_path(config, "config"))
    findings: list[Finding] = []
    found: dict[str, Found] = {}
    try:
        if not os.path.lexists(source):
            raise fail(Code.BAD_ARGUMENT, "There is no such file or folder.", file=source)
        check_output(target, [source], "repair")
        wanted = _adapters_at(source)
        for inside, (folder, weights) in wanted.items():
            try:
                # A config that was given is that of the only adapter, or of the one at the top.
                applies = inside == "." or len(wanted) == 1
                search = Search(examine(folder, weights), given if applies else None, begin)
                adapter = _on_original_base(search.run())
                caveats = standing_caveats(adapter.rebuilt.record, adapter.config.fields)
                if errors_in(caveats):
                    raise failure(*caveats)
                adapter.rebuilt.findings += caveats
                found[inside] = adapter
            except SafeSaveError as refusal:
                findings += refusal.findings
        if len(found) < len(wanted):
            refuse_foreign(source)
            rebuildable = [wanted[inside][0] for inside in found]
            return Report(os.fspath(path), (*findings, _give_up(source, rebuildable)))
    except OSError as refusal:
        raise fail(Code.CANNOT_CHECK, f"It cannot be read: {refusal}.", file=source) from refusal
    for adapter in found.values():
        findings += [*adapter.rebuilt.findings, adapter.config.origin]
    if len(found) > 1:
        findings += [
            finding for finding in verify(source).findings if finding.code is Code.ADAPTERS_IDENTICAL
        ]
    findings += _write_output(target, found)
    for inside in found:
        if subject := examine(target / inside).subject:
            findings += check_surroundings(target / inside, subject)
    return Report(os.fspath(output), tuple(findings))


def _on_original_base(found: Found) -> Found:
    """Converts an adapter that was saved with the factors which its initialization took out of the base."""
    record, fields = found.rebuilt.record, found.config.fields
    paths = [path for folder in found.folders if (path := folder / names.INITIAL_WEIGHTS).exists()]
    digest = record.base.initial_adapter
    if digest is None and paths and not record.base.dtype:
        # The weights came from a file with no record of the base, so the config must show that they belong.
        first = read_record(open_tensors(paths[0]).metadata, paths[0])
        digest = (
            adapter_digest(first.tensors) if first and first.config == arithmetic_fields(fields) else None
        )
    if digest is None:
        return found
    home = paths[0].parent if paths else found.folders[0]
    data = found.rebuilt.data
    tensors = {
        t.name: LazyTensor(t.dtype, t.shape, partial(data.__getitem__, t.name)) for t in record.tensors
    }
    pieces, config = converted(tensors, fields, read_initial(home, digest))
    message = f"It was converted to a LoRA of rank {config['r']}, which is exact on the original base model."
    findings = [*found.rebuilt.findings, note(Code.RECOVERED, message, file=home / names.INITIAL_WEIGHTS)]
    data = {key: piece.read() for key, piece in pieces.items()}
    rebuilt = Rebuilt(data, converted_record(record, described(pieces), config), findings)
    return replace(found, rebuilt=rebuilt, config=found.config._replace(fields=config))


def _adapters_at(source: Path) -> dict[str, tuple[Path, Path | None]]:
    """By their folder in the output: each adapter's folder, and its file if that was named."""
    if not source.is_dir():
        # These belong to the folder's adapter, and are not adapters themselves.
        others = (names.CONFIG, *(prefix for kind in SOURCES for prefix in kind.file_prefixes))
        return {".": (source.parent, None if source.name.startswith(others) else source)}
    if any(source.name.startswith(kind.folder_prefixes) for kind in SOURCES):
        return _adapters_at(layout.folder_above(source))
    children = layout.subfolders(source)
    # Beside checkpoints, a subfolder is a save of its own.
    is_run = any(map(layout.is_checkpoint, children))
    named = [
        child
        for child in children
        if layout.holds_adapter(child)
        and not (
            layout.is_checkpoint(child) or layout.is_second_copy(child) or child.name == names.FINAL_ADAPTER
        )
        and not not_an_adapter(child)
        and not (is_run and (child / names.MODEL_CARD).exists())
    ]
    adapters: dict[str, tuple[Path, Path | None]] = {child.name: (child, None) for child in named}
    return {".": (source, None)} | adapters if layout.holds_adapter(source) or not named else adapters


def _give_up(source: Path, rebuildable: list[Path]) -> Finding:
    message = "No source has the whole adapter, so nothing was written."
    if rebuildable:
        alone = ", ".join(
            str(folder / names.CONFIG if folder == source else folder) for folder in rebuildable
        )
        message = (
            f"Some adapters have no source, so nothing was written. These can be repaired alone: {alone}."
        )
    folder = source if source.is_dir() else source.parent
    try:
        checkpoints = [checkpoint.path for checkpoint in reversed(list_checkpoints(run_of(folder)))]
    except SafeSaveError:
        checkpoints = []
    own = (layout.real(folder), layout.real(folder).parent)
    sound = next((path for path in checkpoints if layout.real(path) not in own and verify(path).ok), None)
    if sound:
        message += f" The newest sound checkpoint is {sound}."
    elif checkpoints:
        message += " No other checkpoint of the run is sound as it stands; repair may rebuild one."
    return error(Code.NOT_REPAIRABLE, message, file=source)


def _write_output(output: Path, adapters: Mapping[str, Found]) -> list[Finding]:
    """`adapters` are by their folder inside `output`."""
    with new_folder(output, last=[names.WEIGHTS]) as staging:
        findings = [
            finding for inside, found in adapters.items() for finding in _write(staging / inside, found)
        ]
        if errors := errors_in(f for inside in adapters for f in verify_adapter(staging / inside).findings):
            raise failure(*errors)
    return findings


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
        copied = [name for name in files if COMPANIONS.fullmatch(name) or _is_sound_head(origin / name)]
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
    return path.name in TRAINED_BESIDE and not examine_plain_file(path)
