"""The stand-in hub with data sets too, and a guard that refuses every other address."""

import hashlib
import json
import re
import socket
from pathlib import Path
from urllib.parse import parse_qs, unquote

import pytest

from tests.engine.stand_in_hub import COMMIT


def serve_data_sets(hub):
    """Have `hub` answer for the repositories `datasets/owner/name`, and to requests for ranges."""

    class Handler(hub.RequestHandlerClass):
        def do_GET(self):
            status, headers, body = hub.answer("GET", unquote(self.path.split("?")[0]))
            if status == 200 and (asked := re.findall(r"\d+", self.headers.get("Range", ""))):
                start, last = int(asked[0]), min(int(asked[-1]), len(body) - 1)
                headers["Content-Range"] = f"bytes {start}-{last}/{len(body)}"
                status, body = 206, body[start : last + 1]
            self.reply(status, headers, body)

        def do_POST(self):
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            name = self.path.removeprefix("/api/").partition("/paths-info/")[0]
            found = [x for x in entries(name) if x["path"] in form["paths"]]
            self.reply(200, {}, json.dumps(found).encode())

        def reply(self, status, headers, body):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def entries(name):
        root = Path(hub.repositories[name])
        return [
            {
                "type": "directory" if path.is_dir() else "file",
                "path": str(path.relative_to(root)),
                "size": path.stat().st_size,
                "oid": hashlib.sha1(bytes(path)).hexdigest(),
            }
            for path in sorted(root.rglob("*"))
        ]

    def describe(path):
        name, is_tree, inside = path.removeprefix("/api/").partition("/tree/")
        if not is_tree:
            return {"id": name, "sha": COMMIT, "tags": []}
        folder = inside.partition("/")[2]
        return [x for x in entries(name) if x["path"].startswith(f"{folder}/" if folder else "")]

    hub.RequestHandlerClass, hub.describe = Handler, describe


@pytest.fixture
def data_hub(hub, tmp_path, monkeypatch):
    """`hub.elsewhere` lists the addresses that were asked for beside its own. None is reached."""
    datasets = pytest.importorskip("datasets")
    from huggingface_hub import HfFileSystem

    serve_data_sets(hub)
    hub.elsewhere, resolve = [], socket.getaddrinfo

    def only_the_hub(host, port, *arguments, **keywords):
        if (host, port) != hub.server_address:
            hub.elsewhere.append((host, port))
            raise OSError("only the stand-in may be reached")
        return resolve(host, port, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_hub)
    for name, value in {
        "HF_ENDPOINT": hub.url,
        "HUB_DATASETS_URL": hub.url + "/datasets/{repo_id}/resolve/{revision}/{path}",
        "S3_DATASETS_BUCKET_PREFIX": f"{hub.url}/counter",
        "HF_HUB_OFFLINE": False,
        "HF_DATASETS_CACHE": tmp_path / "datasets",
        "DOWNLOADED_DATASETS_PATH": tmp_path / "datasets" / "downloads",
    }.items():
        monkeypatch.setattr(datasets.config, name, value)
    # Its columns are described by a host whose name is made from the hub's.
    viewer = "datasets.utils._dataset_viewer.get_exported_dataset_infos"
    monkeypatch.setattr(viewer, lambda **_: hub.elsewhere.append("viewer") or {})
    HfFileSystem.clear_instance_cache()
    yield hub
    HfFileSystem.clear_instance_cache()
