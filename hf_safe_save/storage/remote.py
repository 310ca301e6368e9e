"""A folder at any fsspec URL. Credentials, settings and retries are fsspec's and its drivers'.

All that is known of a store comes from `ls` and `info`. What `find` returns differs from driver to driver,
and fsspec's own takes a store that fails for an empty one.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code, size_text
from hf_safe_save.storage import atomic

T = TypeVar("T")
# As `ls` and `info` give it. Only "name", "type" and "size" are sure to be there.
Entry = Mapping[str, Any]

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
        self._connect = functools.partial(fsspec.core.url_to_fs, url)
        try:
            self._fs, root = self._connect()
        except Exception as error:
            raise self._failure("opened", "", error) from None
        self._root: str = root.rstrip("/")
        self._is_local = isinstance(self._fs, LocalFileSystem)
        # Async drivers have a pool of connections, which they mend themselves.
        self._has_one_connection = not (self._fs.async_impl or self._is_local)

    def inside(self, name: str) -> Storage:
        """The folder `name` of this one, as a storage of its own."""
        inner = copy.copy(self)
        inner.url, inner._root = self.url_of(name), self._path(name)
        return inner

    def url_of(self, name: str) -> str:
        return f"{self.url}/{name}" if name else self.url

    def folders(self, name: str = "") -> list[str]:
        """The names of the folders right inside `name`. Empty if there is no such folder."""
        entries = self._attempt("listed", name, self._list)
        return sorted(child for child, entry in entries.items() if _is_folder(entry))

    def files(self, name: str = "") -> dict[str, int]:
        """The size of each file at any depth, by its path inside `name`. No path leads outside it."""
        entries = self._attempt("listed", name, self._walk)
        return {path: int(entry["size"] or 0) for path, entry in entries.items() if not _is_folder(entry)}

    def read(self, name: str, limit: int) -> bytes:
        """The whole file. Raises `over-limit` if it has more than `limit` bytes."""

        def read(path: str) -> bytes | None:
            return bytes(self._fs.cat_file(path)) if (self._fs.info(path)["size"] or 0) <= limit else None

        if (data := self._attempt("read", name, read, may_be_absent=True)) is None:
            message = f"The file is larger than the limit of {size_text(limit)}."
            raise fail(Code.OVER_LIMIT, message, file=self.url_of(name))
        return data

    def read_range(self, name: str, start: int, end: int) -> bytes:
        """Empty if there is no such file."""

        def read(path: str) -> bytes:
            with contextlib.suppress(FileNotFoundError):
                # HTTP servers refuse a range that begins at the end or later.
                if start < (stop := min(end, self._fs.info(path)["size"] or 0)):
                    return bytes(self._fs.cat_file(path, start=start, end=stop))
            return b""

        return self._attempt("read", name, read)

    def modified(self, name: str) -> float | None:
        """In seconds since 1970. None if the driver cannot tell, or there is no such file."""

        def ask(path: str) -> float | None:
            with contextlib.suppress(FileNotFoundError, NotImplementedError):
                return float(self._fs.modified(path).timestamp())
            return None

        return self._attempt("read", name, ask)

    def download(self, name: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._attempt(
            "downloaded", name, lambda there: self._fs.get_file(there, str(path)), may_be_absent=True
        )

    def write(self, name: str, data: bytes) -> None:
        def write(path: str) -> None:
            if self._is_local:
                atomic.write_bytes(Path(path), data)
            else:
                self._make_folder_for(path)
                self._fs.pipe_file(path, data)

        self._attempt("written", name, write)

    def upload(self, path: Path, name: str) -> None:
        def upload(there: str) -> None:
            self._make_folder_for(there)
            self._fs.put_file(str(path), there, **self._part_size(path.stat().st_size))
            if self._is_local:
                atomic.sync_paths([Path(there), Path(there).parent])

        self._attempt("written", name, upload)

    def remove(self, name: str, *, last: str = "") -> None:
        """A file, or a folder with all that is in it and its file `last` last. It need not be there."""

        # Not `rm`, which takes a path such as "run[1]" for a pattern, and would delete "run1".
        def remove_file(path: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                self._fs.rm_file(path)

        def remove(path: str) -> None:
            if (top := self._info(path)) is None:
                return
            entries = self._walk(path) if _is_folder(top) else {name: {**top, "name": path}}
            files = {inner: entry["name"] for inner, entry in entries.items() if not _is_folder(entry)}
            late = [files.pop(last)] if last in files else []
            for group in (files.values(), late):
                self.side_by_side([functools.partial(remove_file, file) for file in group])
            folders = [entry["name"] for entry in entries.values() if _is_folder(entry)]
            # The root stays, as it may be a bucket.
            for folder in folders[::-1] + [path] * bool(name and _is_folder(top)):
                # In an object store it went with its last file, unless an object "folder/" stands for it.
                with contextlib.suppress(OSError, NotImplementedError):
                    self._fs.rmdir(folder)
                with contextlib.suppress(Exception):
                    if self._info(folder):
                        self._fs.rm_file(f"{folder.rstrip('/')}/")

        self._attempt("deleted", name, remove)

    def side_by_side(self, transfers: Sequence[Callable[[], T]]) -> list[T]:
        """Runs a few at a time if the driver allows it, as `atomic.side_by_side` does."""
        return atomic.side_by_side(transfers, 1 if self._has_one_connection else _TRANSFERS_AT_ONCE)

    def _info(self, path: str) -> Entry | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return dict(self._fs.info(path))
        return None

    def _list(self, path: str) -> dict[str, Entry]:
        """What is right inside, by name. Drivers also list the folder itself, and names that begin alike."""
        prefix, entries = f"{path}/".lstrip("/"), {}
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for entry in self._fs.ls(path or "/", detail=True):
                full = entry["name"].lstrip("/")
                name = full.removeprefix(prefix).rstrip("/")
                if full.startswith(prefix) and _is_plain(name):
                    entries[name] = entry
        return entries

    def _walk(self, path: str) -> dict[str, Entry]:
        """The same at any depth, each folder before what it holds."""
        entries = {}
        for name, entry in sorted(self._list(path).items()):
            entries[name] = entry
            if _is_folder(entry):
                entries.update({f"{name}/{inner}": it for inner, it in self._walk(f"{path}/{name}").items()})
        return entries

    def _path(self, name: str) -> str:
        if name and not _is_plain(name):
            raise ValueError("the name leads outside the folder")
        return f"{self._root}/{name}" if name else self._root

    def _make_folder_for(self, path: str) -> None:
        if self._may_make_folders:
            self._fs.makedirs(path.rpartition("/")[0] or "/", exist_ok=True)

    @functools.cached_property
    def _may_make_folders(self) -> bool:
        """Not if the path begins with a bucket that is absent: a mistyped name would become one."""
        top = self._root.partition("/")[0]
        with contextlib.suppress(Exception):
            return bool(self._is_local or not top or self._info(top))
        return False

    def _part_size(self, size: int) -> dict[str, int]:
        put = getattr(self._fs, "_put_file", None)
        if put is None or "chunksize" not in inspect.signature(put).parameters:
            return {}
        return {"chunksize": _PART_BYTES * (1 + size // (_PART_BYTES * _MOST_PARTS))}

    def _attempt(self, done: str, name: str, action: Callable[[str], T], *, may_be_absent: bool = False) -> T:
        """Gives `action` the driver's path for `name`. It runs again if the connection was lost."""
        try:
            path = self._path(name)
            # Other processes write here too.
            self._fs.invalidate_cache()
            try:
                return action(path)
            except Exception as error:
                if isinstance(error, FileNotFoundError) or not self._has_lost_connection():
                    raise
            self._fs, _ = self._connect(skip_instance_cache=True)
            return action(path)
        except Exception as error:
            if may_be_absent and isinstance(error, FileNotFoundError):
                raise FileNotFoundError(f"There is no {self.url_of(name)}") from None
            raise self._failure(done, name, error) from None

    def _has_lost_connection(self) -> bool:
        """Asks, since fsspec has no error for that, and no way to close a connection that still works."""
        try:
            if self._has_one_connection:
                self._info(self._root or "/")
        except Exception:
            return True
        return False

    def _failure(self, done: str, name: str, error: Exception) -> SafeSaveError:
        """Drivers raise anything, and may quote the URL. So their errors are not even kept as the cause."""
        # For a missing driver, fsspec's text names the package to install.
        text = without_secrets(" ".join(f"{type(error).__name__}: {error}".split()))
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) >= _SHORTEST_SECRET else text
        message = f"It cannot be {done} ({text[:600].rstrip('.')})."
        return fail(Code.STORAGE_FAILED, message, file=self.url_of(name))


def _is_folder(entry: Entry) -> bool:
    return bool(entry["type"] == "directory")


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
