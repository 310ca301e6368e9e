"""Stores for a mirror: `store://FOLDER`, which outlives a killed rank, and an S3 server on localhost."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import fsspec
import xxhash
from fsspec.implementations.local import LocalFileSystem

from support.ranks import free_port


class Store(fsspec.AbstractFileSystem):
    """A folder with no rename, where a file is written in two halves.

    `before` is given each operation's kind and path, and may wait, raise or kill. See `watch`.
    """

    protocol, root_marker, cachable = "store", "/", False
    before = staticmethod(lambda kind, path: None)
    disk = LocalFileSystem()

    def __init__(self, **options):
        super().__init__()

    @classmethod
    def _strip_protocol(cls, path):
        return fsspec.utils.infer_storage_options(path)["path"] if "://" in path else path

    def ls(self, path, detail=True, **options):
        Store.before("list", path)
        return self.disk.ls(path, detail=detail)

    def info(self, path, **options):
        Store.before("info", path)
        return self.disk.info(path)

    def cat_file(self, path, start=None, end=None, **options):
        Store.before("read", path)
        return Path(path).read_bytes()[start:end]

    def get_file(self, path, local, **options):
        Store.before("get", path)
        shutil.copyfile(path, local)

    def pipe_file(self, path, data, **options):
        Store.before("write", path)
        Path(path).write_bytes(data)

    def put_file(self, local, path, **options):
        Store.before("put", path)
        data = Path(local).read_bytes()
        Path(path).write_bytes(data[: len(data) // 2])
        Store.before("put the rest", path)
        Path(path).write_bytes(data)

    def makedirs(self, path, exist_ok=False):
        os.makedirs(path, exist_ok=exist_ok)

    def rm_file(self, path):
        Store.before("remove", path)
        os.remove(path)

    def rmdir(self, path):
        os.rmdir(path)


fsspec.register_implementation("store", Store)
CHANGES = ("write", "put", "put the rest", "remove")


def watch(action, *kinds, containing=""):
    """Calls `action(path)` before each operation of these kinds, or of any, on such a path."""
    earlier = Store.before

    def before(kind, path):
        earlier(kind, path)
        if containing in path and (not kinds or kind in kinds):
            action(path)

    Store.before = before


def join_uploads():
    for thread in threading.enumerate():
        if thread.name == "hf_safe_save mirror":
            thread.join()


def whole_in(folder):
    """The steps of the checkpoints that claim to be whole. Asserts that each is, with none of our code."""
    steps = []
    for path in Path(folder).rglob("safe_save.json"):
        seal = json.loads(path.read_text())
        if seal["state"] == "complete":
            assert "adapter_model.safetensors" in seal["files"]
            found = {
                name: xxhash.xxh3_64_hexdigest((path.parent / name).read_bytes()) for name in seal["files"]
            }
            assert found == seal["digests"], path
            steps.append(seal["step"])
    return sorted(steps)


@contextlib.contextmanager
def s3_server():
    """Gives moto's process, and points s3fs at it. Nothing looks elsewhere for credentials."""
    port, before = free_port(), dict(os.environ)
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_DEFAULT_REGION="us-east-1",
    )
    settings = {
        "key": "dummy-key",
        "secret": "dummy-secret",
        "endpoint_url": f"http://127.0.0.1:{port}",
        "config_kwargs": {"retries": {"max_attempts": 0}},
    }
    server = subprocess.Popen(
        [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    fsspec.config.conf["s3"] = settings
    try:
        while server.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        assert server.poll() is None, "moto's server did not start"
        yield server
    finally:
        server.kill()
        server.wait()
        del fsspec.config.conf["s3"]
        os.environ.clear()
        os.environ.update(before)
