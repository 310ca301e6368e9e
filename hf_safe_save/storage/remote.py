"""A folder at any fsspec URL. Credentials, settings and retries are fsspec's and its drivers'."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code, size_text
from hf_safe_save.storage import atomic

T = TypeVar("T")

_URL = re.compile(r"[a-z][\w+.-]+(::|://)", re.I)
# A password may hold "/" and "@" unescaped. Without one, an "@" after the first "/" is part of the path.
_LOGIN = re.compile(r"(?<=://)([^/:\s]*:\S*|[^/\s]*)@")
_QUERY = re.compile(r"(://[^?\s]*)\?(\S*)")
_SECRET_SETTING = re.compile(r"secret|token|pass|key|credential|connection_string|authorization", re.I)
_SHORTEST_SECRET = 4
_TRANSFERS_AT_ONCE = 4
# s3fs holds ten parts of a file in memory, by default of 50 MiB each. S3 takes 10,000 parts.
_PART_BYTES, _MOST_PARTS = 8 * 2**20, 10_000


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def is_remote(path: object) -> bool:
    """Whether a user's argument is a URL. A local path that looks like one wins."""
    return isinstance(path, str) and is_url(path) and not os.path.lexists(path)


def without_secrets(text: str) -> str:
    """`text`, with no login and no query in the URLs that it holds."""
    return _QUERY.sub(r"\1", _LOGIN.sub("", text))


class Storage:
    """The few operations that a mirror needs. None renames. Names are relative, with "/" between folders.

    A file that is not there raises FileNotFoundError when it is read, and any other failure SafeSaveError.
    Neither holds a secret.
    """

    def __init__(self, url: str) -> None:
        """`url` may also be a local path."""
        import fsspec
        from fsspec.implementations.local import LocalFileSystem

        # For messages.
        self.url = without_secrets(url).rstrip("/")
        self._secrets = _secrets_in_url(url) | _secrets_in_settings(fsspec.config.conf)
        self._fs: Any = None
        with self._trying("opened"):
            self._fs, root = fsspec.core.url_to_fs(url)
        self._root: str = root.rstrip("/")
        self._is_local = isinstance(self._fs, LocalFileSystem)

    def url_of(self, name: str) -> str:
        return f"{self.url}/{name}" if name else self.url

    def folders(self, name: str = "") -> list[str]:
        """The names of the folders right inside `name`. Empty if there is no such folder."""
        with self._trying("listed", name), contextlib.suppress(FileNotFoundError):
            entries = self._fs.ls(self._path(name), detail=True)
            paths = (entry["name"].rstrip("/") for entry in entries if entry["type"] == "directory")
            return sorted(path.rpartition("/")[2] for path in paths)
        return []

    def files(self, name: str = "") -> dict[str, int]:
        """The size of each file at any depth, by its path inside `name`. No path leads outside it."""
        prefix = f"{self._path(name)}/".lstrip("/")
        with self._trying("listed", name), contextlib.suppress(FileNotFoundError):
            found = self._fs.find(self._path(name), detail=True)
            sizes = {path.lstrip("/"): int(entry["size"] or 0) for path, entry in found.items()}
            inside = {path[len(prefix) :]: size for path, size in sizes.items() if path.startswith(prefix)}
            return {path: size for path, size in inside.items() if _is_plain(path)}
        return {}

    def read(self, name: str, limit: int) -> bytes:
        """The whole file. Raises `over-limit` if it has more than `limit` bytes."""
        with self._trying("read", name, may_be_absent=True):
            if (self._fs.size(self._path(name)) or 0) <= limit:
                return bytes(self._fs.cat_file(self._path(name)))
        message = f"The file is larger than the limit of {size_text(limit)}."
        raise fail(Code.OVER_LIMIT, message, file=self.url_of(name))

    def read_range(self, name: str, start: int, end: int) -> bytes:
        """Empty if there is no such file."""
        with self._trying("read", name), contextlib.suppress(FileNotFoundError):
            return bytes(self._fs.cat_file(self._path(name), start=start, end=end))
        return b""

    def modified(self, name: str) -> float | None:
        """In seconds since 1970. None if the driver cannot tell, or there is no such file."""
        with self._trying("read", name), contextlib.suppress(FileNotFoundError, NotImplementedError):
            return float(self._fs.modified(self._path(name)).timestamp())
        return None

    def download(self, name: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._trying("downloaded", name, may_be_absent=True):
            self._fs.get_file(self._path(name), str(path))

    def write(self, name: str, data: bytes) -> None:
        with self._trying("written", name):
            if self._is_local:
                atomic.write_bytes(Path(self._path(name)), data)
            else:
                self._make_folder_for(name)
                self._fs.pipe_file(self._path(name), data)

    def upload(self, path: Path, name: str) -> None:
        with self._trying("written", name):
            self._make_folder_for(name)
            self._fs.put_file(str(path), self._path(name), **self._part_size(path.stat().st_size))
            if self._is_local:
                atomic.sync_paths([Path(self._path(name)), Path(self._path(name)).parent])

    def remove(self, name: str, *, last: str = "") -> None:
        """A file, or a folder with all that is in it and its file `last` last. It need not be there."""
        with self._trying("deleted", name):
            # Not `rm`, which takes a path such as "run[1]" for a pattern, and would delete "run1".
            path = self._path(name)
            found = self._fs.find(path, withdirs=True, detail=True)
            folders = {path} | {entry for entry, about in found.items() if about["type"] == "directory"}
            files = [entry for entry, about in found.items() if about["type"] != "directory"]
            late = [file for file in files if last and file.endswith(f"{name}/{last}")]
            for group in ([file for file in files if file not in late], late):
                self.side_by_side([functools.partial(self._fs.rm_file, file) for file in group])
            for folder in sorted(folders, reverse=True) if folders - set(files) and found else ():
                # In an object store it went with its last file.
                with contextlib.suppress(OSError, NotImplementedError):
                    self._fs.rmdir(folder)

    def side_by_side(self, transfers: Sequence[Callable[[], T]]) -> list[T]:
        """Runs a few at a time, if the driver allows it. Others share one connection among all threads."""
        return atomic.side_by_side(
            transfers, _TRANSFERS_AT_ONCE if self._fs.async_impl or self._is_local else 1
        )

    def _path(self, name: str) -> str:
        if name and not _is_plain(name):
            raise ValueError("the name leads outside the folder")
        return f"{self._root}/{name}" if name else self._root

    def _make_folder_for(self, name: str) -> None:
        # Object stores need no folders, and would make a bucket of a mistyped name.
        if self._is_local or self._has_top_folder:
            self._fs.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)

    @functools.cached_property
    def _has_top_folder(self) -> bool:
        top = re.match(r"/*[^/]*", self._root)
        return bool(top and self._fs.exists(top[0]))

    def _part_size(self, size: int) -> dict[str, int]:
        put = getattr(self._fs, "_put_file", None)
        if put is None or "chunksize" not in inspect.signature(put).parameters:
            return {}
        return {"chunksize": _PART_BYTES * (1 + size // (_PART_BYTES * _MOST_PARTS))}

    @contextlib.contextmanager
    def _trying(self, done: str, name: str = "", *, may_be_absent: bool = False) -> Iterator[None]:
        """Drivers raise anything, and may quote the URL. So their errors are not even kept as the cause."""
        try:
            if self._fs is not None:
                # Other processes write here too.
                self._fs.invalidate_cache()
            yield
        except Exception as error:
            if may_be_absent and isinstance(error, FileNotFoundError):
                raise FileNotFoundError(f"There is no {self.url_of(name)}") from None
            raise self._failure(done, name, error) from None

    def _failure(self, done: str, name: str, error: Exception) -> SafeSaveError:
        # For a missing driver, fsspec's text names the package to install.
        text = without_secrets(" ".join(f"{type(error).__name__}: {error}".split()))
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) >= _SHORTEST_SECRET else text
        message = f"It cannot be {done} ({text[:600].rstrip('.')})."
        return fail(Code.STORAGE_FAILED, message, file=self.url_of(name))


def _is_plain(name: str) -> bool:
    """An object's key may be any text, such as "a/../../b", or end in "/" to stand for a folder."""
    parts = re.split(r"[/\\]", name)
    return not ({"", ".", ".."} & set(parts) or "\0" in name or os.path.splitdrive(name)[0])


def _secrets_in_url(url: str) -> set[str]:
    passwords = [login.partition(":")[2] or login for login in _LOGIN.findall(url)]
    values = [pair.partition("=")[2] or pair for _, query in _QUERY.findall(url) for pair in query.split("&")]
    # A driver that splits the URL in another place quotes only a piece.
    pieces = [piece for password in passwords for piece in re.split(r"[/?#@:]", password)]
    return {form for secret in passwords + values + pieces for form in (secret, unquote(secret))}


def _secrets_in_settings(settings: Mapping[str, Any]) -> set[str]:
    secrets = set()
    for name, value in settings.items():
        if isinstance(value, Mapping):
            secrets |= _secrets_in_settings(value)
        elif isinstance(value, str) and _SECRET_SETTING.search(str(name)):
            secrets.add(value)
    return secrets
