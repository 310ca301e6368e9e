"""Stores for a mirror: `store://FOLDER`, which outlives a killed rank, and servers on localhost."""

import base64
import contextlib
import importlib.util
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import xxhash
from fsspec.implementations.local import LocalFileSystem

from support import ranks
from support.hub_server import XetSession
from support.ranks import free_port
from support.writer import join_writer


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
    # That thread orders the upload.
    join_writer()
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


def stay_on_localhost():
    """Call it inside a rank. Python code then reaches no other host, and the list tells which it tried."""
    others = []

    def audit(event, args):
        if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.connect"):
            host = args[1][0] if event == "socket.connect" else args[0]
            if host != "127.0.0.1":
                others.append(host)
                raise PermissionError(f"{host} is not a test's server")

    sys.addaudithook(audit)
    return others


@contextlib.contextmanager
def _server(command, port, settings, **environment):
    """Gives the process. fsspec has `settings` meanwhile, and no driver sees the user's own."""
    theirs = re.compile(r"(AWS|AZURE|GOOGLE|GCSFS|STORAGE_EMULATOR|SSH)_.*|.*_proxy", re.I)
    kept = {name: value for name, value in os.environ.items() if not theirs.fullmatch(name)}
    with (
        mock.patch.dict(os.environ, kept | environment, clear=True),
        mock.patch.dict(fsspec.config.conf, settings, clear=True),
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as server,
    ):
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            assert server.poll() is None, f"{command} did not start"
            yield server
        finally:
            server.kill()


def _needs(*modules):
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        pytest.skip(f"needs {' and '.join(missing)}, from the stores stack")


def s3_server():
    """moto, with no bucket."""
    _needs("s3fs", "moto")
    port = free_port()
    settings = {
        "key": "dummy-key",
        "secret": "dummy-secret",
        "endpoint_url": f"http://127.0.0.1:{port}",
        "config_kwargs": {"retries": {"max_attempts": 0}},
    }
    return _server(
        [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port],
        port,
        {"s3": settings},
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_DEFAULT_REGION="us-east-1",
    )


# Each of these gives the URL of a place that exists. Open it only inside a rank, as the event loop of fsspec
# survives no fork.


@contextlib.contextmanager
def s3():
    with s3_server():
        ranks.run(1, lambda: fsspec.filesystem("s3").mkdir("bucket"))
        yield "s3://bucket"


@contextlib.contextmanager
def azure():
    _needs("adlfs")
    if not (azurite := shutil.which("azurite-blob", path=f"{sys.prefix}/node_modules/.bin")):
        pytest.skip("needs Azurite, which `make test-stores` installs where there is npm")
    port, key = free_port(), base64.b64encode(b"dummy-key").decode()
    flags = ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    account = f"AccountName=dummy;AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/dummy"
    with _server(
        [azurite, "--blobHost", "127.0.0.1", "--blobPort", port, *flags],
        port,
        {"abfs": {"connection_string": f"DefaultEndpointsProtocol=http;{account}"}},
        AZURITE_ACCOUNTS=f"dummy:{key}",
    ):
        ranks.run(1, lambda: fsspec.filesystem("az").mkdir("bucket"))
        yield "az://bucket"


@contextlib.contextmanager
def gcs():
    _needs("gcsfs", "gcp_storage_emulator")
    port = free_port()
    flags = ["--host", "127.0.0.1", "--port", port, "--in-memory", "--default-bucket", "bucket", "--quiet"]
    with _server(
        [sys.executable, "-m", "gcp_storage_emulator", "start", *flags],
        port,
        {"gcs": {"token": "anon", "project": "dummy", "endpoint_url": f"http://127.0.0.1:{port}"}},
        NO_GCE_CHECK="true",
        # Otherwise gcsfs asks for the kind of bucket over gRPC, which the emulator does not speak.
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    ):
        yield "gs://bucket"


@contextlib.contextmanager
def sftp():
    _needs("paramiko")
    port, settings = free_port(), {"sftp": {"allow_agent": False, "look_for_keys": False}}
    with _server([sys.executable, "-m", "support.sftp_server", port], port, settings):
        yield f"sftp://dummy:dummy-secret@127.0.0.1:{port}"


@contextlib.contextmanager
def hub():
    """The Hub's own client, less hf_xet: the files' bytes go by plain HTTP."""
    import huggingface_hub

    if not hasattr(huggingface_hub, "batch_bucket_files"):
        pytest.skip("needs a huggingface_hub that has buckets")
    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    settings = {"hf": {"endpoint": endpoint, "token": "dummy-token"}}
    with (
        mock.patch.multiple(
            huggingface_hub.constants,
            ENDPOINT=endpoint,
            HUGGINGFACE_CO_URL_TEMPLATE=endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            HF_HUB_DISABLE_XET=True,
        ),
        mock.patch("huggingface_hub.utils._xet.get_xet_session", lambda: XetSession(endpoint)),
        _server([sys.executable, "-m", "support.hub_server", port], port, settings),
    ):
        yield "hf://buckets/me/bucket"
