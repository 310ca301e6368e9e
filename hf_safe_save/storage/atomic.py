"""Replacing files and folders so that a final name only ever holds bytes that were synced and read back.

`Transaction` replaces files, and `commit_folder` a folder. Both also work where there is no rename.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import errno
import functools
import os
import shutil
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from types import TracebackType
from typing import BinaryIO, TypeVar

import xxhash

from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.storage import names

# How object stores and FUSE mounts say that they have no fsync, or no rename for files.
# ENOTSUP and EOPNOTSUPP differ on macOS.
UNSUPPORTED = frozenset(
    {errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, errno.EXDEV}
)
# Small enough to be hashed while it is still in the processor's cache.
READ_BLOCK = 256 * 1024
_WRITE_BLOCK = 4 * 2**20
_ABANDONED_AFTER_SECONDS = 3600
_STALE_LOCK_SECONDS = 30
_RENAME_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0, 2.0)
# Windows' IO_REPARSE_TAG_MOUNT_POINT.
_JUNCTION = 0xA0000003
# Linux's, for renameat2.
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2

_MOST_THREADS = 32

Chunks = Iterable[bytes | memoryview]
T = TypeVar("T")

_SYNCED_LATER: ContextVar[Path | None] = ContextVar("synced_later", default=None)


@contextlib.contextmanager
def syncing_later(folder: Path) -> Iterator[None]:
    """While this lasts, this thread's transactions inside `folder` do not wait for the disk."""
    before = _SYNCED_LATER.set(folder)
    try:
        yield
    finally:
        _SYNCED_LATER.reset(before)


def _is_synced_later(path: Path) -> bool:
    folder = _SYNCED_LATER.get()
    return folder is not None and path.absolute().is_relative_to(folder)


class Transaction:
    """Stage any number of files, then `commit`. Until then no final name has changed."""

    def __init__(self, temporaries: Path | None = None) -> None:
        """With a folder for the `temporaries`, they do not lie beside their files, and no folder is made."""
        self._temporaries = temporaries
        self._staged: list[tuple[Path, Path]] = []
        self._unproven: list[Callable[[], None]] = []

    def __enter__(self) -> Transaction:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        for temporary, _ in self._staged:
            remove_quietly(temporary)

    def stage(self, path: Path, write: Callable[[BinaryIO], object], prove: Callable[[Path], None]) -> None:
        """`prove` is later given the synced temporary file, and raises unless it holds what `write` meant."""
        if self._temporaries is None:
            path.parent.mkdir(parents=True, exist_ok=True)
        for _, other in self._staged:
            if other.name == path.name and other != path and other.parent.samefile(path.parent):
                message = (
                    f"This is the same file as {other}, by a link or on a file system that ignores case, so "
                    "one would replace the other. Give the adapters other names."
                )
                raise fail(Code.BAD_ARGUMENT, message, file=path)
        temporary = temporary_name(self._temporaries or path.parent)
        self._staged.append((temporary, path))
        with open(temporary, "xb") as file:
            write(file)
        syncs = not _is_synced_later(path)

        def sync_and_prove() -> None:
            if syncs:
                sync_path(temporary)
            prove(temporary)

        self._unproven.append(sync_and_prove)

    def stage_chunks(self, path: Path, chunks: Chunks, *, overlapped: bool = False) -> str:
        """Gives the digest of the file. With `overlapped`, a thread writes each chunk as the next is made."""
        written = xxhash.xxh3_64()

        def write(file: BinaryIO) -> None:
            for chunk in chunks:
                written.update(chunk)
                file.write(chunk)

        def write_overlapped(file: BinaryIO) -> None:
            def put(chunk: bytes | memoryview) -> None:
                written.update(chunk)
                write_eagerly(file, [chunk])

            with ThreadPoolExecutor(1, "hf_safe_save disk") as pool:
                writing = pool.submit(put, b"")
                for chunk in chunks:
                    writing.result()
                    writing = pool.submit(put, chunk)
                writing.result()

        self.stage(
            path,
            write_overlapped if overlapped else write,
            lambda temporary: _prove(temporary, written.hexdigest(), path),
        )
        return written.hexdigest()

    def stage_copy(self, source: Path, path: Path) -> None:
        with open(source, "rb") as file:
            self.stage_chunks(path, iter(lambda: file.read(READ_BLOCK), b""))

    def stage_bytes(self, path: Path, data: bytes) -> None:
        """Leaves alone a file that already holds `data`."""
        if not (path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data):
            self.stage_chunks(path, [data])

    def prove(self) -> None:
        """Syncs and reads back all that is staged. `commit` begins with this."""
        unproven, self._unproven = self._unproven, []
        side_by_side(unproven)

    def commit(self) -> None:
        """Renames in the order of staging. A config is put back if its weights do not follow it."""
        self.prove()
        old_config: tuple[Path, bytes] | None = None
        for temporary, path in self._staged:
            is_config = path.name == names.CONFIG and path.is_file()
            replaced = (path, path.read_bytes()) if is_config else None
            try:
                publish(temporary, path)
            except BaseException:
                if old_config and old_config[0].parent == path.parent:
                    with contextlib.suppress(Exception):
                        write_bytes(*old_config)
                raise
            old_config = replaced
        folders = dict.fromkeys(path.parent for _, path in self._staged)
        self._staged.clear()
        sync_paths(folder for folder in folders if not _is_synced_later(folder))


def side_by_side(steps: Sequence[Callable[[], T]], at_once: int = _MOST_THREADS) -> list[T]:
    """Runs the steps in threads. On network storage, each is a long wait for an answer.

    After a failure no other step begins, and those under way are waited for. Ctrl-C waits for none.
    """
    # No thread may start once the interpreter has begun to exit, which is when `atexit` saves.
    if not threading.main_thread().is_alive():
        return [step() for step in steps]
    waiting = collections.deque(enumerate(steps))
    results: dict[int, T] = {}
    errors: dict[int, BaseException] = {}

    def work() -> None:
        while True:
            try:
                index, step = waiting.popleft()
            except IndexError:
                return
            try:
                results[index] = step()
            except BaseException as error:
                waiting.clear()
                errors[index] = error

    # Not a pool, whose threads the interpreter joins at exit even if the storage hangs.
    threads = [threading.Thread(target=work, name="hf_safe_save disk", daemon=True) for _ in steps[:at_once]]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        waiting.clear()
    if errors:
        raise errors[min(errors)]
    return [results[index] for index in range(len(steps))]


def sync_paths(paths: Iterable[Path]) -> None:
    """Syncs files and folders side by side, and passes over those that an uploader has taken away."""

    def sync(path: Path) -> None:
        with contextlib.suppress(FileNotFoundError):
            sync_path(path)

    side_by_side([functools.partial(sync, path) for path in paths])


def write_eagerly(file: BinaryIO, chunks: Chunks) -> None:
    """Sets the disk to work while later bytes are still being copied, so that the fsync has little left."""
    sent = written = file.tell()
    is_eager = hasattr(os, "posix_fadvise") and not _is_synced_later(Path(file.name))
    for chunk in chunks:
        for start in range(0, len(chunk), _WRITE_BLOCK):
            written += file.write(chunk[start : start + _WRITE_BLOCK])
            if written - sent >= _WRITE_BLOCK and is_eager:
                # For pages that are dirty, this advice starts their writeback and keeps them cached.
                with contextlib.suppress(OSError):
                    os.posix_fadvise(file.fileno(), sent, written - sent, os.POSIX_FADV_DONTNEED)
                sent = written


def write_bytes(path: Path, data: bytes, temporaries: Path | None = None) -> None:
    with Transaction(temporaries) as transaction:
        transaction.stage_bytes(path, data)
        transaction.commit()


def copy_file(source: Path, path: Path) -> None:
    with Transaction() as transaction:
        transaction.stage_copy(source, path)
        transaction.commit()


def digest_of(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def file_digest(path: Path) -> str:
    digest, block = xxhash.xxh3_64(), memoryview(bytearray(READ_BLOCK))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(block):
            digest.update(block[:count])
    return digest.hexdigest()


def sync_path(path: Path) -> int:
    """Syncs a file or folder that anybody wrote, and gives its size."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:
        # Windows and some mounts cannot open a folder.
        if path.is_dir():
            return 0
        raise
    try:
        try:
            _sync(descriptor)
        except OSError as error:
            if error.errno != errno.EBADF:
                raise
            # Windows syncs only what is open for writing. What cannot be opened so, we did not just write.
            with contextlib.suppress(PermissionError, IsADirectoryError), open(path, "r+b") as file:
                _sync(file.fileno())
        # On NFS, only an open file is sure to show what another node wrote.
        return os.fstat(descriptor).st_size
    finally:
        os.close(descriptor)


def rename(source: Path, target: Path) -> None:
    """On Windows, `target` must not exist."""
    _patiently(os.rename, source, target)


def _patiently(move: Callable[[Path, Path], None], source: Path, target: Path) -> None:
    """Windows moves nothing that is open, and virus scanners and indexers open each new file briefly."""
    for pause in _RENAME_PAUSES:
        try:
            return move(source, target)
        except PermissionError as error:
            if error.errno != errno.EACCES:
                raise
        time.sleep(pause)
    return move(source, target)


def move_folder(source: Path, target: Path) -> None:
    """`target` must not exist. If this raises, `source` is still whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if not _rename_folder(source, target):
        _copy_folder(source, target)
        remove_folder(source)
    sync_path(target.parent)


def _rename_folder(source: Path, target: Path) -> bool:
    """False if it is refused. Mounts give any reason: gcsfuse says "Too many open files"."""
    try:
        rename(source, target)
    except OSError:
        return False
    return True


def _copy_folder(source: Path, target: Path) -> None:
    # The seal goes last and the state before it, so that half a copy is never taken for a checkpoint.
    last = {Path(names.TRAINER_STATE): 1, Path(names.SEAL): 2}
    entries = sorted(_entries(source), key=lambda entry: last.get(entry, 0))
    target.mkdir()
    try:
        for entry in entries:
            if (source / entry).is_symlink():
                (target / entry).symlink_to(os.readlink(source / entry))
            elif (source / entry).is_dir():
                (target / entry).mkdir()
            else:
                _copy_in_place(source / entry, target / entry)
        sync_paths({target.parent, *((target / entry).parent for entry in entries)})
    except BaseException:
        remove_folder(target)
        raise


def _entries(folder: Path) -> Iterator[Path]:
    """Relative paths, each folder before what it holds. `rglob` would pass over one that it cannot read."""
    for path in sorted(folder.iterdir()):
        yield Path(path.name)
        if path.is_dir() and not path.is_symlink():
            yield from (path.name / entry for entry in _entries(path))


def remove_folder(folder: Path) -> None:
    if _is_link(folder):
        # What it points to may be another run's.
        remove_quietly(folder)
        return
    # These two go first, so that what a kill leaves is never taken for a checkpoint.
    remove_quietly(folder / names.TRAINER_STATE)
    remove_quietly(folder / names.SEAL)
    shutil.rmtree(folder, ignore_errors=True)


def _is_link(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return path.is_symlink() or getattr(os.lstat(path), "st_reparse_tag", 0) == _JUNCTION
    return False


def remove_quietly(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def temporary_name(folder: Path) -> Path:
    return folder / f"{names.TEMPORARY_PREFIX}{_host()}.{os.getpid()}.{uuid.uuid4().hex[:12]}"


def clear_temporaries(folder: Path, *, all_abandoned: bool = False) -> None:
    """Removes what killed saves left in `folder`, but not what a save that is running has staged."""
    for path in folder.glob(f"{names.TEMPORARY_PREFIX}*"):
        with contextlib.suppress(OSError):
            if all_abandoned or _is_abandoned(path):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _is_abandoned(path: Path) -> bool:
    if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
        return True
    host, _, rest = path.name.removeprefix(names.TEMPORARY_PREFIX).partition(".")
    process = rest.partition(".")[0]
    if os.name != "posix" or host != _host() or not process.isdigit():
        return False
    try:
        os.kill(int(process), 0)
    except ProcessLookupError:
        return True
    return False


def _host() -> str:
    return digest_of(socket.gethostname().encode())[:8]


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":
            import fcntl

            # There, fsync leaves the bytes in the drive's cache. Not every file system has this call.
            with contextlib.suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


def _prove(file: Path, digest: str, final: Path) -> None:
    if file_digest(file) != digest:
        raise fail(
            Code.READ_BACK_DIFFERS,
            "The bytes read back are not those that were written. The storage is faulty: use another.",
            file=final,
        )


def publish(temporary: Path, path: Path) -> None:
    """Gives a file its final name, also where there is no rename."""
    try:
        _patiently(os.replace, temporary, path)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        with _taking_turns(path):
            _publish_by_copy(temporary, path)


@contextlib.contextmanager
def _taking_turns(path: Path) -> Iterator[None]:
    """Replicas may all save to one folder. A lock whose holder has stopped writing there is taken over."""
    lock = path.with_name(f"{names.TEMPORARY_PREFIX}lock.{path.name}")
    sizes, last_progress = None, time.monotonic()
    while time.monotonic() - last_progress < _STALE_LOCK_SECONDS:
        with contextlib.suppress(FileExistsError):
            lock.touch(exist_ok=False)
            break
        with contextlib.suppress(FileNotFoundError):
            if sizes != (sizes := [entry.stat().st_size for entry in path.parent.iterdir()]):
                last_progress = time.monotonic()
        time.sleep(0.05)
    try:
        yield
    finally:
        remove_quietly(lock)


def _publish_by_copy(temporary: Path, path: Path) -> None:
    """Without rename the final name must be written in place, so the old file gets a backup first."""
    backup = path.with_name(names.BACKUP_PREFIX + path.name)
    had_file = path.exists()
    if had_file and file_digest(path) == file_digest(temporary):
        remove_quietly(temporary)
        return
    # A backup that a killed save left may be the only undamaged copy.
    if had_file and not backup.exists():
        _copy_in_place(path, backup)
    try:
        _copy_in_place(temporary, path)
    except BaseException:
        if had_file:
            with contextlib.suppress(Exception):
                _copy_in_place(backup, path)
                backup.unlink()
        raise
    remove_quietly(backup)
    remove_quietly(temporary)


def _copy_in_place(source: Path, target: Path) -> None:
    # Object stores refuse to overwrite, and a reader that has the old file mapped must keep it.
    target.unlink(missing_ok=True)
    try:
        with open(source, "rb") as reader, open(target, "xb") as writer:
            shutil.copyfileobj(reader, writer, READ_BLOCK)
            writer.flush()
            _sync(writer.fileno())
        _prove(target, file_digest(source), target)
    except BaseException:
        remove_quietly(target)
        raise


def commit_folder(staged: Path, target: Path, *, last: str, obsolete: Collection[Path] = ()) -> None:
    """Moves all that is in `staged` to `target`, in one step where the file system can.

    What only `target` has stays, except for the relative paths in `obsolete`. Where it takes several
    steps, each file is replaced atomically, and the one called `last` is absent until all others are new.
    If this raises, `staged` is still whole.
    """
    entries = list(_entries(staged))
    sync_paths([*(staged / entry for entry in entries), staged])
    target = Path(os.path.realpath(target))
    target.parent.mkdir(parents=True, exist_ok=True)
    if _exchange(staged, target, obsolete) if target.exists() else _rename_folder(staged, target):
        sync_path(target.parent)
    else:
        _copy_each(staged, target, sorted(entries, key=lambda entry: entry == Path(last)), last)
        for entry in obsolete:
            (target / entry).unlink(missing_ok=True)
    remove_folder(staged)


def _exchange(staged: Path, target: Path, obsolete: Collection[Path]) -> bool:
    """Linux can swap two folders. Two renames would leave a moment in which neither has the name."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if swap is None:
        return False

    def keep(old: str, new: str) -> None:
        if not os.path.lexists(new) and Path(new).relative_to(staged) not in obsolete:
            os.link(old, new)

    with contextlib.suppress(OSError):
        shutil.copytree(target, staged, symlinks=True, copy_function=keep, dirs_exist_ok=True)
        # The copy has the old folder's time, by which it would be taken for abandoned.
        os.utime(staged)
        for folder, _, _ in os.walk(staged):
            sync_path(Path(folder))
        return bool(swap(_AT_FDCWD, bytes(staged), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) == 0)
    return False


def _copy_each(staged: Path, target: Path, entries: list[Path], last: str) -> None:
    with Transaction() as transaction:
        for entry in entries:
            if (staged / entry).is_dir():
                (target / entry).mkdir(parents=True, exist_ok=True)
            else:
                transaction.stage_copy(staged / entry, target / entry)
        (target / last).unlink(missing_ok=True)
        transaction.commit()
