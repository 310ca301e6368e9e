"""A local copy of what lies at a URL or on the Hub, so that `verify` has one way of reading files."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from hf_safe_save.base.finding import local_folder
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code, Finding, Report, size_text
from hf_safe_save.storage import layout, names
from hf_safe_save.storage.remote import Storage, is_remote, without_secrets

# The adapters, and the small files that tell what each folder is. A repository may also hold a full model.
_FROM_THE_HUB = (
    "*adapter_model*", "*.json", f"*{names.MODEL_CARD}", f"*{names.INITIAL_WEIGHTS}", "*value_head.*",
    "*scheduler.pt", "*rng_state*.pth",
)  # fmt: skip
_OF_ONE_FILE = (".safetensors", ".bin", ".ckpt", ".pt", ".pth")


def is_elsewhere(path: object) -> bool:
    """Whether `path` is a URL or may be a Hub id. A local path wins, and a name alone is taken for one."""
    if not isinstance(path, str) or os.path.lexists(os.path.expanduser(path)):
        return False
    return is_remote(path) or (path.count("/") == 1 and not path.startswith(("/", ".", "~")))


@contextlib.contextmanager
def local_copy(source: str) -> Iterator[Path]:
    """A URL's files are deleted after the block. The Hub's stay in its cache."""
    if is_remote(source):
        with tempfile.TemporaryDirectory(prefix="hf_safe_save.") as scratch:
            yield _download(source, Path(scratch))
    else:
        yield _from_the_hub(source)


def renamed(report: Report, copy: Path, source: str) -> Report:
    """`report` is on the `copy`, which means nothing to the user."""
    old, new = (copy, source) if not copy.is_file() else (copy.parent, source.rpartition("/")[0])

    def rename(text: str) -> str:
        return text.replace(str(old), new)

    def in_finding(finding: Finding) -> Finding:
        return replace(finding, message=rename(finding.message), file=finding.file and rename(finding.file))

    return replace(
        report,
        path=rename(report.path),
        findings=tuple(map(in_finding, report.findings)),
        parts=tuple(renamed(part, copy, source) for part in report.parts),
    )


def _download(url: str, scratch: Path) -> Path:
    storage = Storage(url)
    # A folder's name may say that it is a checkpoint, and of which step.
    name = Path(without_secrets(url)).name
    copy = scratch / (name if name.strip(".") else "copy")
    if copy.suffix in _OF_ONE_FILE and url.endswith(f"/{name}") and not storage.files():
        storage = Storage(url.removesuffix(f"/{name}"))
        storage.download(name, copy)
        with contextlib.suppress(FileNotFoundError):
            storage.download(names.CONFIG, scratch / names.CONFIG)
        return copy
    sizes = {path: size for path, size in storage.files().items() if not layout.is_passed_over(path)}
    if not sizes:
        raise fail(Code.CANNOT_CHECK, "There are no files here.", file=storage.url)
    if (needed := sum(sizes.values())) > (free := shutil.disk_usage(scratch).free):
        message = (
            f"Checking needs a copy of {size_text(needed)}, and {scratch.parent} has {size_text(free)} free. "
            "Name one checkpoint, or set TMPDIR to a larger disk."
        )
        raise fail(Code.CANNOT_CHECK, message, file=storage.url)
    storage.side_by_side([functools.partial(storage.download, path, copy / path) for path in sizes])
    return copy


def _from_the_hub(repository: str) -> Path:
    copy = local_folder(repository, _FROM_THE_HUB)
    homes = [Path(folder) for folder, _, _ in os.walk(copy) if layout.holds_adapter(Path(folder))]
    if not homes:
        raise fail(Code.NOT_AN_ADAPTER, "This repository of the Hub has no PEFT adapter.", file=repository)
    around = {folder for home in homes for folder in (home, *home.parents) if folder.is_relative_to(copy)}
    # Whether a checkpoint can be resumed depends on all its files.
    checkpoints = sorted(folder.relative_to(copy) for folder in around if layout.is_checkpoint(folder))
    everything = [(Path(glob.escape(str(folder))) / "*").as_posix() for folder in checkpoints]
    return local_folder(repository, [*_FROM_THE_HUB, *everything]) if checkpoints else copy
