"""Files of a checkpoint that are no longer what was saved. Adapters and portable files are judged apart."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import PurePosixPath

from hf_safe_save.findings import Code, Finding, note, sample, warning
from hf_safe_save.storage import names
from hf_safe_save.verification.resume_files import SavedFiles, is_for_resuming

_OF_AN_ADAPTER = (names.WEIGHTS, names.PICKLED_WEIGHTS, names.CONFIG)


def check_files(files: SavedFiles) -> Iterator[Finding]:
    if files.is_of_a_run:
        # Logs, results and the Trainer's state are written there after the seal.
        return
    homes = [adapter.folder for adapter in files.seal.adapters] if files.seal else []
    apart = {str(PurePosixPath(home, name)) for home in homes for name in _OF_AN_ADAPTER}
    apart |= {names.TRAINER_STATE, names.VALUE_HEAD, "latest"}
    others = [name for name in files.names if name not in apart and not name.startswith(f"{names.PORTABLE}/")]
    if files.seal is None:
        others = [name for name in others if is_for_resuming(name)]
    # People delete optimizer state to save room.
    if gone := [name for name in others if not files.is_present(name) and not is_for_resuming(name)]:
        message = f"The checkpoint was sealed with {sample(gone)}, which it has lost."
        yield warning(Code.FILE_CHANGED, message, file=files.folder)
    changed = files.changed(others)
    edited = [name for name in changed if _looks_edited(files, name)]
    if damaged := [name for name in changed if name not in edited]:
        message = (
            f"{sample(damaged)} was cut short or changed after it was saved. Unless that was meant, likely "
            "cause: faulty storage or a bad copy."
        )
        yield warning(Code.FILE_CHANGED, message, file=files.folder)
    if edited:
        yield note(Code.FILE_CHANGED, f"{sample(edited)} was edited after the seal.", file=files.folder)
    yield from check_state(files)


def check_state(files: SavedFiles) -> Iterator[Finding]:
    if files.seal and not files.is_of_a_run and files.changed([names.TRAINER_STATE]):
        message = (
            "The file changed after the checkpoint was sealed. Unless that was meant, a run that resumes "
            "from here may not be the one that was interrupted."
        )
        yield warning(Code.FILE_CHANGED, message, file=files.folder / names.TRAINER_STATE)


def _looks_edited(files: SavedFiles, name: str) -> bool:
    """A model card is there to be edited, and damage does not make a file longer, as logging does."""
    if files.seal is None or is_for_resuming(name):
        return False
    has_grown = (files.folder / name).stat().st_size > files.seal.files[name]
    return has_grown or PurePosixPath(name).name == names.MODEL_CARD
