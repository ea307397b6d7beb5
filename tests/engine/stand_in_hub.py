"""A stand-in for the hub on loopback. It announces weights as the public one does, through Xet."""

import hashlib
import http.server
import json
import shutil
import socket
import threading
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download

COMMIT = "a" * 40


def xet_hash(data):
    return hashlib.blake2s(data).hexdigest()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, headers, body = self.server.answer(self.command, self.path.split("?")[0])
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


class Hub(http.server.ThreadingHTTPServer):
    """Serves each folder of `repositories`. `busy(method, path)` says when to answer 429."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.requests = {}, []
        self.busy = lambda method, path: False
        self.is_mirror = False  # a mirror does not say why a file is not found

    def answer(self, method, path):
        self.requests.append((method, path))
        if self.busy(method, path):
            return 429, {}, b""
        name, resolves, rest = path[1:].partition("/resolve/")
        if not resolves:
            return 200, {}, json.dumps(self.describe(path)).encode()
        if name not in self.repositories:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        file = Path(self.repositories[name], rest.split("/", 1)[1])
        if not file.is_file():
            reason = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
            return 404, {} if self.is_mirror else reason, b""
        data = file.read_bytes()
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest()}
        if file.suffix == ".safetensors":
            headers |= {
                "X-Linked-Etag": hashlib.sha256(data).hexdigest(),
                "X-Linked-Size": str(len(data)),
                "X-Xet-Hash": xet_hash(data),
                "X-Xet-Refresh-Route": f"{self.url}/token",
            }
        return 200, headers, data

    def describe(self, path):
        name, is_tree, inside = path.removeprefix("/api/models/").partition("/tree/")
        if not is_tree:
            return {"id": name, "sha": COMMIT, "tags": []}
        files = () if "/" in inside else Path(self.repositories[name]).iterdir()
        return [
            {"type": "file", "path": f.name, "size": f.stat().st_size, "oid": "0"} for f in files
        ]

    def transfer(self, *, incomplete_path, xet_file_data, **_):
        """Stands for the Xet protocol alone: the cache and its links are the client's own."""
        files = (f for d in self.repositories.values() for f in Path(d).glob("*.safetensors"))
        source = next(f for f in files if xet_hash(f.read_bytes()) == xet_file_data.file_hash)
        shutil.copyfile(source, incomplete_path)


def point_client(monkeypatch, url):
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # it keeps one too
    huggingface_hub.close_session()


def closed_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A running stand-in, with the client pointed at it and at an empty cache."""
    server = Hub()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(file_download, "xet_get", server.transfer)
    point_client(monkeypatch, server.url)
    yield server
    server.shutdown()
    server.server_close()
    huggingface_hub.close_session()
