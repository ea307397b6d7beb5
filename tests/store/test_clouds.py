"""Each kind of bucket, a web server, and servers in trouble. All are stand-ins on loopback."""

import base64
import itertools
import logging
import os
import socket
import traceback
import uuid
from pathlib import Path

import pyarrow as pa
import pytest
import torch

import tailrace
from tailrace.jobs.core.store import Store
from tailrace.store.errors import StoreError
from tailrace.store.io import objects, server
from tailrace.store.io.files import open_files
from tests.s3 import KEY_ID, SECRET
from tests.store.making import append, expected, make_store, write
from tests.store.stand_in_cloud import serving

KEYS = {
    "s3": {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET},
    "gs": {"GOOGLE_BEARER_TOKEN": SECRET},
    "az": {"AZURE_STORAGE_ACCOUNT_KEY": base64.b64encode(SECRET.encode()).decode()},
}


@pytest.fixture
def metadata():
    with serving() as listener:
        listener.mishap = lambda handler: handler.refuse(400, "BadRequest")
        yield listener


@pytest.fixture
def cloud(metadata, monkeypatch, tmp_path):
    """Every client's server and metadata address lead to loopback, and each has its keys."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
        monkeypatch.delenv(name)
    with serving() as cloud:
        host = metadata.url.removeprefix("http://")
        variables = {
            "AWS_ENDPOINT_URL": cloud.url,
            "GOOGLE_BASE_URL": cloud.url,
            "AZURE_STORAGE_ENDPOINT": cloud.url,
            "AZURE_STORAGE_ACCOUNT_NAME": "lab",
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": metadata.url,
            "AWS_METADATA_ENDPOINT": metadata.url,
            "GCE_METADATA_HOST": host,
            "GCE_METADATA_IP": host,
            "AZURE_MSI_ENDPOINT": metadata.url,
            "AWS_DEFAULTS_MODE": "auto",
            "HOME": str(tmp_path),
            "no_proxy": "127.0.0.1",
        }
        for name, value in (variables | KEYS["s3"] | KEYS["gs"] | KEYS["az"]).items():
            monkeypatch.setenv(name, value)
        yield cloud


@pytest.fixture
def bucket():
    return uuid.uuid4().hex[:12]


def small_store(path):
    return make_store(path, [1], head=None)


@pytest.mark.parametrize("scheme", KEYS)
def test_a_store_is_written_once_and_read_in_each_cloud(cloud, metadata, bucket, scheme):
    store = small_store(f"{scheme}://{bucket}/a b")
    store.add_labels({"item": [1], "y": ["b"]})
    write(store, 0, [1], shift=1)
    store = Store(store.path)
    assert torch.equal(store.read(1), expected(store, 1))
    assert (store.verify(), store.items["y"][1].as_py()) == ([], "b")
    assert all("Authorization" in headers for _, _, headers in cloud.requests)
    assert not metadata.requests


@pytest.mark.parametrize("scheme", KEYS)
def test_with_no_keys_a_public_bucket_is_read_and_no_metadata_address_is_asked(
    cloud, metadata, bucket, scheme, monkeypatch
):
    path = small_store(f"{scheme}://{bucket}/run").path
    for name in KEYS[scheme]:
        monkeypatch.delenv(name)
    cloud.mishap = lambda handler: handler.command == "PUT" and handler.refuse(403, "AccessDenied")
    store = Store(path)
    assert torch.equal(store.read(1), expected(store, 1))
    with pytest.raises(StoreError, match="no credentials"):
        store.results("mine", {})
    assert not metadata.requests


def test_half_of_azures_credentials_do_not_lead_to_its_metadata(cloud, metadata, monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
    monkeypatch.setenv("AZURE_CLIENT_SECRET", SECRET)
    with pytest.raises(StoreError, match="credentials or settings"):
        Store("az://bucket/run")
    assert not metadata.requests


@pytest.mark.parametrize(
    ("scheme", "name", "value"),
    [
        ("s3", "AWS_EC2_METADATA_DISABLED", "false"),
        ("gs", "NO_GCE_CHECK", "false"),
        ("az", "AZURE_CREDENTIAL_TYPE", "managed_identity"),
    ],
)
def test_the_metadata_address_is_asked_once_it_is_turned_on(
    cloud, metadata, bucket, monkeypatch, scheme, name, value
):
    for key in KEYS[scheme]:
        monkeypatch.delenv(key)
    monkeypatch.setenv(name, value)
    with pytest.raises(StoreError):
        Store(f"{scheme}://{bucket}/run")
    assert metadata.requests


def test_requests_are_signed_for_the_buckets_own_region(cloud, bucket):
    moved = {"x-amz-bucket-region": "eu-north-1"}
    cloud.mishap = lambda handler: (
        handler.key == bucket and (handler.command == "HEAD" and handler.reply(403, headers=moved))
    )
    small_store(f"s3://{bucket}")
    assert "/eu-north-1/s3/" in cloud.requests[-1][2]["Authorization"]


def test_a_web_server_with_no_listings_serves_a_store(cloud, tmp_path):
    local = append(append(make_store(tmp_path / "local", [1, 2]), 9), 70)
    local.add_sites({"blocks.0.attn.hook_z": [4, 6]})
    for index in range(local.n_shards):
        rows = local.shard_range(index)
        local.write(index, {"blocks.0.attn.hook_z": local.read(1, rows).view(-1, 4, 6)})
    local.add_labels({"item": [1], "y": ["b"]})
    for path in filter(Path.is_file, (tmp_path / "local").rglob("*")):
        cloud.objects[f"a b/{path.relative_to(tmp_path / 'local')}"] = path.read_bytes()
    store = tailrace.open(f"{cloud.url}/a%20b/")
    assert (store.layers, store.items) == ([1, 2], local.items)
    assert store.info()["complete"] and store.verify() == []
    assert torch.equal(store.read(2, [200, 3]), expected(store, 2)[[200, 3]])
    assert torch.equal(store.read("blocks.0.attn.hook_z").flatten(1), expected(store, 1))
    with pytest.raises(StoreError, match="read-only"):
        store.results("mine", {})
    store.results("mine", {}, out=tmp_path / "out").commit(0, pa.table({"x": [1]}))
    assert {method for method, _, _ in cloud.requests} == {"GET", "HEAD"}


def test_a_bucket_holds_segments_that_few_requests_open(cloud, bucket):
    store = make_store(f"s3://{bucket}/run", [1], n_rows=3, head=None)
    for _ in range(7):
        append(store, 2, head=None)
    store.add_labels({"item": [16], "y": [1]})
    cloud.requests.clear()
    store = tailrace.open(store.path)
    assert len(cloud.requests) <= 6  # the root, two listings, and the log's files 4, 6 and 7
    assert torch.equal(store.read(1), expected(store, 1)) and store.verify() == []
    assert store.map(lambda rows, x: rows, name="rows").array().tolist() == list(range(17))
    assert store.to_xarray()["1"][16, 0] == expected(store, 1)[16, 0]


def test_a_web_server_without_ranges_is_named_as_the_cause(cloud):
    cloud.mishap = lambda handler: handler.reply(200, b"{}")
    with pytest.raises(StoreError, match="does not serve byte ranges"):
        tailrace.open(f"{cloud.url}/run")


def cut_short(handler):
    if handler.command == "PUT":  # it arrives, and its reply does not
        handler.store()
    elif "Range" in handler.headers and (whole := handler.server.objects.get(handler.key)):
        first, last = map(int, handler.headers["Range"].removeprefix("bytes=").split("-"))
        part = whole[first : last + 1]
        span = f"bytes {first}-{first + len(part) - 1}/{len(whole)}"
        handler.reply(206, part[:-1], {"Content-Range": span, "Content-Length": len(part)})
    return handler.hang_up()


@pytest.mark.parametrize(
    "mishap",
    [
        cut_short,
        lambda handler: handler.refuse(503, "SlowDown"),
        lambda handler: handler.command == "PUT" and handler.refuse(409, "Conflict"),
        lambda handler: handler.wfile.write(b"no HTTP at all\r\n\r\n") and handler.hang_up(),
    ],
)
def test_broken_replies_change_nothing(cloud, bucket, mishap):
    count = itertools.count()
    cloud.mishap = lambda handler: next(count) % 3 == 0 and mishap(handler)
    store = small_store(f"s3://{bucket}")
    assert torch.equal(store.read(1), expected(store, 1))


def test_an_upload_whose_reply_was_lost_is_still_ours(cloud, bucket):
    files, count = open_files(f"gs://{bucket}"), itertools.count()
    cloud.mishap = lambda handler: not next(count) and cut_short(handler)
    assert files.publish({"claim": [b"ours"]}) == []
    assert files.publish({"claim": [b"ours"]}) == ["claim"]


def test_a_server_that_stays_in_trouble_is_named_and_not_taken_for_damage(
    cloud, bucket, monkeypatch
):
    """What is called damaged gets deleted."""
    store = small_store(f"s3://{bucket}")
    monkeypatch.setattr(objects, "FIRST_BYTES", 1)
    monkeypatch.setattr(server, "OUTAGE_S", 0.1)
    for failing in ".parquet", "c.1.0":
        cloud.mishap = lambda handler, failing=failing: (
            handler.key.endswith(failing)
            and not handler.headers["Range"].startswith("bytes=0-")
            and handler.refuse(503, "SlowDown")
        )
        with pytest.raises(StoreError, match=r"gave up .* 503 SlowDown") as caught:
            store.verify()
        assert "credentials" not in str(caught.value)


@pytest.mark.parametrize("scheme", KEYS)
def test_a_wrong_address_is_named_as_the_cause(cloud, bucket, scheme, monkeypatch):
    monkeypatch.setattr(server, "FIRST_CONTACT_S", 0.1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in "AWS_ENDPOINT_URL", "GOOGLE_BASE_URL", "AZURE_STORAGE_ENDPOINT":
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(StoreError, match="cannot be reached"):
            Store(f"{scheme}://{bucket}/run")


def test_a_server_that_would_overwrite_is_refused(cloud, bucket):
    cloud.mishap = lambda handler: handler.headers.__delitem__("If-None-Match")
    with pytest.raises(StoreError, match="ignores If-None-Match"):
        small_store(f"s3://{bucket}")
    assert not cloud.objects
    cloud.mishap = lambda handler: handler.command == "PUT" and handler.refuse(501, "No")
    with pytest.raises(StoreError, match="only if its name is free"):
        small_store(f"s3://{bucket}")


def test_keys_reach_neither_the_store_nor_logs_nor_errors(cloud, bucket, caplog):
    caplog.set_level(logging.DEBUG)
    store = small_store(f"s3://{bucket}")
    texts = [caplog.text, str(store.info()), *(x.decode("latin-1") for x in cloud.objects.values())]
    for code, message in ("AccessDenied", "out="), ("InvalidAccessKeyId", "InvalidAccessKeyId"):
        cloud.mishap = lambda handler, code=code: (
            handler.command == "PUT" and handler.refuse(403, code, KEY_ID)
        )
        with pytest.raises(StoreError, match=message) as caught:
            store.results("mine", {})
        texts += traceback.format_exception(caught.value)
    for path in (
        f"s3://{KEY_ID}:{SECRET}@{bucket}/run",
        f"{cloud.url.replace('//', f'//{KEY_ID}:{SECRET}@')}/run",
        f"{cloud.url}/run?signature={SECRET}",
    ):
        with pytest.raises(StoreError, match="must be") as caught:
            Store(path)
        texts.append(str(caught.value))
    assert not any(secret in "".join(texts) for secret in (KEY_ID, SECRET))
