"""An S3 server on loopback. To use it: `from tests.s3 import s3, s3_server  # noqa: F401`."""

import contextlib
import functools
import logging
import os
import uuid

import botocore.session
import pytest

KEY_ID, SECRET = "AKIATAILRACETESTKEY0", "tailrace-test-secret-that-must-not-leak"


def environment_for(port):
    """The variables that lead clients to a server on loopback, and to it alone."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }


@contextlib.contextmanager
def serve():
    """Run moto's server on a thread. Yields the environment that leads clients to it alone."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    try:
        yield environment_for(server.get_host_and_port()[1])
    finally:
        server.stop()


def client():
    """A client of the server, for use while `s3` has set the environment."""
    assert os.environ["AWS_ENDPOINT_URL"].startswith("http://127.0.0.1:")
    return _client(os.environ["AWS_ENDPOINT_URL"])


@functools.cache
def _client(endpoint):
    return botocore.session.Session().create_client("s3", endpoint_url=endpoint)


@pytest.fixture(scope="session")
def s3_server():
    """The server's environment, for processes that start before a test does."""
    with serve() as environment:
        yield environment


@pytest.fixture
def s3(s3_server, monkeypatch):
    """`s3://bucket`, new and empty. Child processes inherit the way to it."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_server.items():
        monkeypatch.setenv(name, value)
    bucket = f"test-{uuid.uuid4().hex[:12]}"
    client().create_bucket(Bucket=bucket)
    return f"s3://{bucket}"
