"""Writes the new folder. Under its final name it is whole and verified, or not there."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from hf_safe_save.errors import fail, failure
from hf_safe_save.findings import Code, Finding, errors_in
from hf_safe_save.formats.safetensors import stage_weights
from hf_safe_save.recovery.companions import copy_companions
from hf_safe_save.recovery.search import Found
from hf_safe_save.storage import atomic, layout, names
from hf_safe_save.verification.adapter import verify_adapter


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
    # Only the top level is sorted: in rank_pattern and its like, the first match wins.
    config = json.dumps(dict(sorted(found.config.fields.items())), indent=2).encode()
    with atomic.Transaction() as transaction:
        transaction.stage_bytes(folder / names.CONFIG, config)
        stage_weights(transaction, folder / names.WEIGHTS, found.rebuilt.record, found.rebuilt.data)
        transaction.commit()
    yield from copy_companions(found.folders, folder)
