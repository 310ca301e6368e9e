"""`repair`: find every adapter of a folder again, then write them all or none."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from hf_safe_save.errors import SafeSaveError, fail, failure
from hf_safe_save.findings import Code, Finding, Report, error, errors_in, note
from hf_safe_save.formats.digests import arithmetic_fields, read_record
from hf_safe_save.formats.tensors import adapter_digest
from hf_safe_save.formats.weights import open_tensors
from hf_safe_save.recovery.assembly import Rebuilt
from hf_safe_save.recovery.configs import given_config
from hf_safe_save.recovery.conversion import converted, converted_record, described, read_initial
from hf_safe_save.recovery.lazy_tensor import LazyTensor
from hf_safe_save.recovery.output import check_output, write_output
from hf_safe_save.recovery.search import SOURCES, Begin, Found, Search
from hf_safe_save.storage import layout, names
from hf_safe_save.verification.adapter import examine
from hf_safe_save.verification.advice import run_of
from hf_safe_save.verification.discovery import not_an_adapter, refuse_foreign
from hf_safe_save.verification.latest import list_checkpoints
from hf_safe_save.verification.surroundings import check_surroundings, standing_caveats
from hf_safe_save.verification.verify import PathLike, as_path, verify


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
        check_output(target, source)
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
    findings += write_output(target, found)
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
    except OSError:
        checkpoints = []
    own = (layout.real(folder), layout.real(folder).parent)
    sound = next((path for path in checkpoints if layout.real(path) not in own and verify(path).ok), None)
    if sound:
        message += f" The newest sound checkpoint is {sound}."
    elif checkpoints:
        message += " No other checkpoint of the run is sound as it stands; repair may rebuild one."
    return error(Code.NOT_REPAIRABLE, message, file=source)
