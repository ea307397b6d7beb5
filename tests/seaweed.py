"""SeaweedFS, a real S3 server, on loopback and with its telemetry off."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.s3 import KEY_ID, SECRET, environment_for

# `make test` installs it beside the environment, where micromamba is at hand.
WEED = shutil.which("weed", path=f"{sys.prefix}/seaweedfs/bin:{os.environ['PATH']}")
_PORTS = [
    f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
]


class Seaweed:
    """A server with one bucket, `runs`. Started again, it keeps its ports and its data."""

    def __init__(self, folder):
        self.folder = folder
        with contextlib.ExitStack() as stack:
            sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _PORTS]
            self.ports = {n: s.getsockname()[1] for n, s in zip(_PORTS, sockets, strict=True)}
        self.environment = environment_for(self.ports["s3.port"])

    def __enter__(self):
        self.start()
        client = botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=self.environment["AWS_ENDPOINT_URL"],
            aws_access_key_id=KEY_ID,
            aws_secret_access_key=SECRET,
            config=Config(retries={"total_max_attempts": 1}, proxies={}, defaults_mode="legacy"),
        )
        while self.process.poll() is None:
            with contextlib.suppress(BotoCoreError, ClientError):
                client.create_bucket(Bucket="runs")
                return self
            time.sleep(0.1)
        raise RuntimeError((self.folder / "log").read_text())

    def __exit__(self, *_):
        self.kill()

    def start(self):
        command = [WEED, "server", "-s3", f"-dir={self.folder}", "-ip=127.0.0.1"]
        command += ["-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none"]
        command += ["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=1024", "-volume.max=64"]
        command += [f"-{name}={port}" for name, port in self.ports.items()]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=self.environment, stdout=log, stderr=log
            )

    def kill(self):
        self.process.kill()
        self.process.wait()
