"""A stand-in for the Hub on localhost, written from the client's requests. Its argument is the port.

It has the bucket me/bucket, and shows the same files as the repository me/model.
"""

import contextlib
import hashlib
import http.server
import json
import re
import sys
import time
import urllib.request
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

# Bytes by their hash, and what a listing says of each file by its path.
BLOBS, FILES = {}, {}


class XetSession:
    """Takes the place of hf_xet's in the client, and sends each file in one request."""

    def __init__(self, endpoint):
        self.endpoint = endpoint

    def new_upload_commit(self, **_):
        return contextlib.nullcontext(self)

    def start_upload_file(self, path, **_):
        data = Path(path).read_bytes()
        with urllib.request.build_opener().open(f"{self.endpoint}/blobs", data) as response:
            info = SimpleNamespace(hash=json.load(response), file_size=len(data))
        return SimpleNamespace(result=lambda: SimpleNamespace(xet_info=info))


def now():
    return time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime())


def tree(folder, is_recursive):
    entries, start = {}, f"{folder}/".lstrip("/")
    for path, entry in sorted(FILES.items()):
        name, is_deeper, _ = path.removeprefix(start).partition("/")
        if path.startswith(start) and is_deeper and not is_recursive:
            entries[name] = {"type": "directory", "path": start + name, "oid": "0", "uploadedAt": now()}
        elif path.startswith(start):
            entries[path] = entry
    return list(entries.values())


def change(operation):
    path = operation["path"]
    if operation["type"] == "deleteFile":
        FILES.pop(path, None)
    else:
        blob = operation["xetHash"]
        about = {"size": len(BLOBS[blob]), "xetHash": blob, "oid": blob, "mtime": now()}
        FILES[path] = {"type": "file", "path": path, **about}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        path, query = unquote(url.path), parse_qs(url.query.lower())
        if path in ("/api/buckets/me/bucket", "/api/models/me/model"):
            self.answer({"id": "me/any", "private": True, "createdAt": now(), "size": 0, "totalFiles": 0})
        elif asked := re.fullmatch(r"/api/(buckets/me/bucket/tree|models/me/model/tree/main)/?(.*)", path):
            entries = tree(asked[2], query.get("recursive") == ["true"])
            self.answer(entries) if entries or "buckets" in asked[1] else self.refuse("EntryNotFound")
        elif asked := re.fullmatch(r"/(buckets/me/bucket/resolve|me/model/resolve/main)/(.*)", path):
            self.send_file(FILES[asked[2]]) if asked[2] in FILES else self.refuse("EntryNotFound")
        else:
            self.refuse("RepoNotFound")

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/blobs":
            BLOBS[digest := hashlib.sha256(body).hexdigest()] = body
            self.answer(digest)
        elif self.path == "/api/buckets/me/bucket/batch":
            for line in body.splitlines():
                change(json.loads(line))
            self.answer({})
        elif "/paths-info" in self.path:
            paths = (json.loads(body) if body.startswith(b"{") else parse_qs(body.decode()))["paths"]
            self.answer([FILES[path] for path in paths if path in FILES])
        else:
            self.refuse("RepoNotFound")

    def send_file(self, entry):
        data = BLOBS[entry["xetHash"]]
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            self.send(206, data[int(asked[1]) : int(asked[2]) + 1])
        else:
            self.send(200, data)

    def answer(self, value):
        self.send(200, json.dumps(value).encode())

    def refuse(self, code):
        self.send(404, b"", {"X-Error-Code": code})

    def send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Hub).serve_forever()
