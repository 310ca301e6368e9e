"""The output of `repair` and `merge`: a folder that replaces nothing, and is complete or not there."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from hf_safe_save.errors import fail
from hf_safe_save.findings import Code, size_text
from hf_safe_save.storage import atomic, layout, names


def check_output(output: Path, inputs: Iterable[Path] = (), command: str = "") -> None:
    """Raises unless `output` is new or empty, and outside the inputs. A killed run's files do not count."""
    if os.path.lexists(output) and (
        not output.is_dir() or any(not name.startswith(names.TEMPORARY_PREFIX) for name in os.listdir(output))
    ):
        raise fail(Code.BAD_ARGUMENT, "The output exists already. Name a new or empty folder.", file=output)
    for source in inputs:
        if layout.real(output).is_relative_to(layout.real(source)) and source.is_dir():
            message = (
                f"The output is inside {source}, which {command} never changes. Name a folder outside it."
            )
            raise fail(Code.BAD_ARGUMENT, message, file=output)


def check_room(folder: Path, needed: int, what: str, shown: Path) -> None:
    """Raises unless the disk of `folder` has `needed` bytes free for `what`."""
    usage = shutil.disk_usage(folder)
    # Mounts of object stores report no size at all.
    if usage.total and usage.free < needed:
        message = f"{what} needs {size_text(needed)}, and the disk has {size_text(usage.free)} free."
        raise fail(Code.WRITE_FAILED, message, file=shown)


@contextlib.contextmanager
def new_folder(output: Path, *, last: Collection[str]) -> Iterator[Path]:
    """Gives a folder to fill, which becomes `output` unless the block raises.

    Where files must be moved one by one, those named in `last` follow all others.
    """
    target = layout.real(output)
    new_parents = [parent for parent in target.parents if not parent.exists()]
    # A folder that exists may be a mount point or somebody's working directory, so it is filled in place.
    existed = target.exists()
    staging = atomic.temporary_name(target if existed else target.parent)
    try:
        atomic.clear_temporaries(staging.parent)
        staging.mkdir(parents=True)
        yield staging
        # Another process may have filled it meanwhile.
        check_output(output)
        if existed:
            for path in sorted(staging.iterdir(), key=lambda path: path.name in last):
                shutil.move(path, target / path.name)
            atomic.sync_path(target)
        else:
            atomic.move_folder(staging, target)
    except OSError as error:
        raise fail(Code.WRITE_FAILED, f"The output cannot be written: {error}.", file=output) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        for parent in new_parents:
            # Only those that are still empty go.
            with contextlib.suppress(OSError):
                parent.rmdir()
