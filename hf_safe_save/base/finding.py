"""Where a base model is: in a folder, beside the adapter, in the Hub's cache, or on the Hub.

The token, the cache and offline mode are huggingface_hub's own settings. It is imported only for a name that
is no folder, because that takes longer than checking a small adapter.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from hf_safe_save.errors import SafeSaveError, fail, failure
from hf_safe_save.findings import Code
from hf_safe_save.formats.digests import DigestRecord
from hf_safe_save.formats.weights import model_weights_in
from hf_safe_save.storage import layout, names

# Configs, and the files of a tokenizer or a processor.
SMALL_FILES = ["*.json", "*.txt", "*.model", "*.model.v*", "*.jinja", "*.spm", "*.tiktoken", "*.codes"]
_WEIGHTS = (["model.safetensors", "model*-of-*.safetensors"], ["pytorch_model*.bin"])
# `name` or `owner/name`. No other text is sent to the Hub.
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*", re.ASCII)


class BaseName(NamedTuple):
    """A base model's folder or Hub id. A path object is never taken for an id."""

    name: str | os.PathLike[str]
    # The revision that the adapter's config pins, and the commit that training loaded.
    revision: str | None = None
    commit: str | None = None

    def find(self, *, weights: bool = False) -> Path | None:
        """Its folder on this machine, if that has the config, and the `weights` too. Asks no server."""
        if os.path.isdir(folder := Path(os.path.expanduser(self.name))):
            candidates = [folder if os.path.isfile(folder / names.MODEL_CONFIG) else None]
        else:
            candidates = [_cached(self.name, revision) for revision in self._revisions()]
        return next((f for f in candidates if f and (not weights or model_weights_in(f))), None)

    def fetch(self, *, weights: bool = True, code: bool = False, **hub_options: Any) -> Path:
        """Its folder, downloaded if need be. Raises with the cause if there is none."""
        # A commit never changes, so the Hub need not be asked about it.
        pinned = _cached(self.name, self.commit) if self.commit and not (code or hub_options) else None
        if pinned and not os.path.isdir(self.name) and (not weights or model_weights_in(pinned)):
            return pinned
        *preferred, last = self._revisions()
        for revision in preferred:
            try:
                return self._download(revision, weights, code, hub_options)
            except SafeSaveError:
                continue  # The fingerprint tells whether the next one has the same weights.
        return self._download(last, weights, code, hub_options)

    def _revisions(self) -> list[str | None]:
        return [self.commit, self.revision] if self.commit not in (None, self.revision) else [self.revision]

    def _download(self, revision: str | None, weights: bool, code: bool, options: Mapping[str, Any]) -> Path:
        patterns = [*(SMALL_FILES if weights else [names.MODEL_CONFIG]), *(["*.py"] if code else [])]
        for kind in _WEIGHTS if weights else ([],):
            folder = local_folder(self.name, [*patterns, *kind], revision=revision, **options)
            if layout.full_model_files(folder):
                break
        return folder


def base_of(
    fields: Mapping[str, Any],
    record: DigestRecord | None = None,
    folder: Path | None = None,
    given: str | os.PathLike[str] | None = None,
) -> BaseName | None:
    """The base that the user has `given`, or else the one that an adapter names. None if there is neither.

    `fields` are the adapter's config, `record` its digests, and `folder` where it lies.
    """
    named, revision = (_text(fields.get(key)) for key in ("base_model_name_or_path", "revision"))
    if given is not None and given != named:
        return BaseName(given)
    if given is None and record and folder and (own := own_base_near(folder, record)):
        return BaseName(own)
    return BaseName(named, revision, _text(record and record.base_revision)) if named else None


def own_base_near(folder: Path, record: DigestRecord) -> Path | None:
    """The base that the adapter's run wrote for it, which is found even if the run's folder has moved."""
    here = Path(os.path.abspath(folder))
    places = (here, *here.parents[: layout.MAX_DEPTH]) if record.base.own_folder else ()
    if record.base.own_folder == names.EXPORTED_BASE:
        # Any folder above may have another model under so common a name.
        places = (here,)
    candidates = (place / str(record.base.own_folder) for place in places)
    return next((path for path in candidates if os.path.isfile(path / names.MODEL_CONFIG)), None)


def fetch_named(base: BaseName | None, adapter: Path, option: str, **options: Any) -> Path:
    """`fetch` for the base that an adapter names. Its errors say how to give another, with `option`."""
    advice = f"Name the base with {option}."
    if base is None:
        raise fail(Code.CANNOT_CHECK, f"The adapter's config names no base. {advice}", file=adapter)
    if base.revision not in (None, "main"):
        command = shlex.join(["hf", "download", str(base.name), "--revision", str(base.revision)])
        advice += f" Or get that revision: {command}"
    try:
        return base.fetch(**options)
    except SafeSaveError as refusal:
        prefix = "The adapter names this as its base."
        raise failure(
            *(replace(f, message=f"{prefix} {f.message} {advice}") for f in refusal.findings)
        ) from None


def local_folder(path_or_id: str | os.PathLike[str], patterns: Sequence[str], **hub_options: Any) -> Path:
    """The local path if there is one. Otherwise the files of that Hub repository which match `patterns`."""
    path = Path(os.path.expanduser(path_or_id))
    if os.path.lexists(path):
        return path
    if not _is_on_hub(path_or_id, hub_options.get("revision")):
        raise fail(Code.CANNOT_CHECK, "There is no such file or folder.", file=path_or_id)
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(path_or_id, allow_patterns=list(patterns), **hub_options))
    except Exception as error:  # Its errors share no base class, and differ between releases.
        reason = " ".join(str(error).split())[:400].rstrip(".")
        message = (
            "There is no such file or folder, and the Hub did not give a repository of that name "
            f"({type(error).__name__}: {reason})."
        )
        raise fail(Code.CANNOT_CHECK, message, file=path_or_id) from error


def commit_of(folder: Path) -> str | None:
    """The commit whose files `folder` holds, if it lies in the Hub's cache."""
    is_snapshot = folder.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", folder.name)
    return folder.name if is_snapshot else None


def snapshot_of(folder: Path) -> tuple[str, str, Path] | None:
    """If `folder` lies in the Hub's cache: its repository, the commit, and the folder of that commit."""
    for top in filter(commit_of, (folder, *folder.parents)):
        repository = top.parents[1].name.removeprefix("models--").replace("--", "/")
        if _is_on_hub(repository, None):
            return repository, top.name, top
    return None


def _cached(name: object, revision: str | None) -> Path | None:
    if not _is_on_hub(name, revision):
        return None
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, names.MODEL_CONFIG, revision=revision)
    except (ValueError, OSError):  # Not the name of a repository, or a cache that cannot be read.
        return None
    return Path(config).parent if isinstance(config, str) else None


def _is_on_hub(name: object, revision: str | None) -> bool:
    """Whether both could be the Hub's. They come from files, and become part of a path or a URL."""
    return isinstance(name, str) and bool(_HUB_ID.fullmatch(name) and _REVISION.fullmatch(revision or "main"))


def _text(value: object) -> str | None:
    return value if isinstance(value, str) and value and "\0" not in value else None


def result_in(folder: Path) -> Path:
    """What a run's folder stands for: its final adapter, unless the script saved one at the top afterwards.

    An earlier one there is the copy that a push makes of a checkpoint, or another run's.
    """
    final = folder / names.FINAL_ADAPTER
    weights, record = layout.weights_in(folder), final / names.FINAL_RECORD
    if weights is None or not record.is_file() or commit_of(folder):
        # On the Hub, the top is what its author published.
        return final if final.is_dir() and not layout.holds_adapter(folder) else folder
    return folder if weights.stat().st_mtime_ns > record.stat().st_mtime_ns else final
