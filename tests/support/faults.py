"""Numbers every file operation under a folder, and lets one of them kill the process or fail."""

import builtins
import errno
import io
import os
import signal
import sys
import threading

import torch

_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "os.truncate")
_WRITING = os.O_WRONLY | os.O_RDWR


class FileOperations:
    """Install it inside a rank. `fault` is "kill", "ENOSPC" or "EIO", and strikes operation number `at`."""

    def __init__(self, root, at=None, fault=None):
        self.root, self.at, self.fault = str(root), at, fault
        self.seen, self.armed, self._numbering = [], False, threading.Lock()
        sys.addaudithook(self._audit)
        self._fsync, self._open, self._save = os.fsync, builtins.open, torch.save
        os.fsync, builtins.open, io.open, torch.save = self.fsync, self.open, self.open, self.save

    def operation(self, kind, path, before_striking=lambda: None):
        if self.armed and str(path).startswith(self.root):
            # Files are synced side by side.
            with self._numbering:
                place = len(self.seen)
                self.seen.append(f"{kind} {str(path)[len(self.root) :]}")
            if place == self.at:
                print(f"STRUCK {self.seen[place]}", flush=True)
                before_striking()
                if self.fault == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                number = getattr(errno, self.fault)
                raise OSError(number, os.strerror(number))

    def fsync(self, descriptor):
        self.operation("fsync", os.readlink(f"/proc/self/fd/{descriptor}"))
        self._fsync(descriptor)

    def open(self, file, mode="r", *args, **kwargs):
        opened = self._open(file, mode, *args, **kwargs)
        return _Writer(self, opened, file) if self.armed and set(mode) & set("wxa") else opened

    def save(self, value, file, *args, **kwargs):
        """torch writes from C++, where no hook sees it."""
        self._save(value, file, *args, **kwargs)
        if isinstance(file, (str, os.PathLike)):
            self.operation("write", file, lambda: os.truncate(file, os.path.getsize(file) // 2))

    def _audit(self, event, args):
        if not self.armed or event not in _EVENTS or isinstance(args[0], int):
            return
        if event == "open" and not args[2] & _WRITING:
            return
        # rmtree works relative to an open folder.
        is_relative = event in ("os.remove", "os.rmdir") and args[1] not in (None, -1)
        path = os.path.join(os.readlink(f"/proc/self/fd/{args[1]}"), args[0]) if is_relative else args[0]
        if not (event == "os.mkdir" and os.path.isdir(path)):
            self.operation(event, path)


class _Writer:
    """The first write to a file is an operation, of which half gets through."""

    def __init__(self, operations, file, path):
        self._operations, self._file, self._path, self._is_first = operations, file, path, True

    def write(self, data):
        if self._is_first:
            self._is_first = False
            self._operations.operation(
                "write", self._path, lambda: (self._file.write(data[: len(data) // 2]), self._file.flush())
            )
        return self._file.write(data)

    def __getattr__(self, name):
        return getattr(self._file, name)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._file.close()


def failing(module, name, number, when=lambda *args: True):
    """Makes `module.name` raise OSError. Call it inside a rank."""
    real = getattr(module, name)

    def stand_in(*args, **kwargs):
        if when(*args):
            raise OSError(number, os.strerror(number))
        return real(*args, **kwargs)

    setattr(module, name, stand_in)
