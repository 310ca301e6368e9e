"""Fills a folder with a full model, for `merge` and for an export that needs a new base."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from hf_safe_save.errors import fail
from hf_safe_save.findings import Code, Finding, Severity, note, printable, size_text
from hf_safe_save.formats.merge_record import MergeRecord, files_with_digests, write_merge_record
from hf_safe_save.formats.model_files import write_model
from hf_safe_save.log import logger
from hf_safe_save.merging.base import BaseWeights, CannotStream
from hf_safe_save.merging.companions import copy_companions, find_companions
from hf_safe_save.merging.configs import write_configs
from hf_safe_save.merging.inputs import Inputs
from hf_safe_save.merging.output import Output
from hf_safe_save.recovery.search import Begin
from hf_safe_save.storage.new_folder import check_room


def streamed_or_whole(
    write: Callable[[BaseWeights, list[Finding]], list[Finding]],
    base: BaseWeights,
    open_base: Callable[..., BaseWeights],
    said: list[Finding],
) -> list[Finding]:
    """Calls `write` with `base`, and again with all of it in memory if it cannot be read bit by bit."""
    try:
        return write(base, said)
    except CannotStream as obstacle:
        message = (
            f"The base cannot be read a module at a time, because {obstacle}. It is loaded whole, which "
            f"takes {size_text(base.size_in_fp32)} of memory."
        )
    # Said beforehand too, since the system may kill a process that takes too much.
    logger.info(printable(message))
    try:
        return write(open_base(whole=True), [*said, note(Code.LOADED_WHOLE, message)])
    except CannotStream as obstacle:
        raise fail(
            Code.NOT_MERGEABLE, f"The base cannot be read, because {obstacle}.", file=base.folder
        ) from None


def write_folder(
    folder: Path,
    shown: Path,
    model: Output,
    inputs: Inputs,
    held: tuple[str, ...],
    begin: Begin,
    said: list[Finding],
) -> list[Finding]:
    """Writes the weights, the other files and the record. Gives `said` with what there is to add.

    `shown` is the name that `folder` will have, and `held` the digests of the adapters already in the base.
    """
    findings = list(said)
    companions = find_companions([*inputs.folders, model.base.folder], findings)
    total = sum(tensor.size for tensor in model.tensors)
    others = sum(path.stat().st_size for path in companions.values() if isinstance(path, Path))
    check_room(folder, total + others, "The merged model", shown)
    advance = begin(total)

    def bytes_of(key: str) -> memoryview:
        data = model.bytes_of(key)
        if advance:
            advance(len(data))
        return data

    written = write_model(folder, model.tensors, bytes_of)
    copy_companions(companions, folder)
    # After the weights: without a config, what a killed merge leaves does not load.
    write_configs(folder, model.config, inputs)
    findings = [replace(f, file=f.file or str(shown)) for f in dict.fromkeys([*findings, *model.findings()])]
    caveats = tuple(f for f in findings if f.severity is Severity.WARNING or f.code is Code.UNPROVEN)
    first, *rest = (*(adapter.digest for adapter in inputs.adapters.values()), *held)
    write_merge_record(folder, MergeRecord(files_with_digests(folder, written), first, caveats, tuple(rest)))
    return findings
