"""A store on an S3 server, which the tests run on loopback."""

import logging
import socket
import traceback
from unittest import mock

import pyarrow as pa
import pytest
import torch
from botocore.client import BaseClient
from botocore.exceptions import ClientError
from botocore.utils import IMDSFetcher

from tailrace.jobs.core.store import Store
from tailrace.store.errors import StoreError
from tailrace.store.io import s3 as s3_files
from tests.s3 import KEY_ID, SECRET, client, s3, s3_server  # noqa: F401
from tests.store.making import arguments, expected, fill, make_store, snapshot, write


@pytest.fixture(autouse=True)
def bucket(s3, monkeypatch):  # noqa: F811
    """The bucket's name. No test here can so much as look up another host."""
    lookup = socket.getaddrinfo

    def only_loopback(host, *args, **keywords):
        if host != "127.0.0.1":
            pytest.fail(f"tried to reach {host}")
        return lookup(host, *args, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    return s3.removeprefix("s3://")


def download(bucket, folder):
    server = client()
    for entry in server.list_objects_v2(Bucket=bucket)["Contents"]:
        path = folder / entry["Key"]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(server.get_object(Bucket=bucket, Key=entry["Key"])["Body"].read())
    return folder


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_it_is_the_store_that_a_folder_holds(bucket, tmp_path, monkeypatch, compression):
    monkeypatch.setattr(s3_files, "FIRST_BYTES", 500)  # so that tables take ranged requests too
    assert not Store.exists(f"s3://{bucket}/a b")
    for path in tmp_path / "local", f"s3://{bucket}/a b/":
        store = make_store(path, compression=compression)
        store.results("mine", {}).commit(0, pa.table({"x": [1]}))
        store.add_labels({"item": [1], "y": ["b"]})
    assert snapshot(download(bucket, tmp_path / "s3") / "a b") == snapshot(tmp_path / "local")
    assert store.info() == Store(tmp_path / "local").info() | {"path": f"s3://{bucket}/a b"}
    assert torch.equal(store.read(2, [149, 3]), expected(store, 2)[[149, 3]])
    assert all(torch.equal(x, expected(store, 1)[r]) for r, x in store.batches(1, 50, seed=0))
    assert store.read_rows([8])["position"].to_pylist() == [1]
    assert store.items["y"][1].as_py() == "b"
    assert (store.verify(), store.pending()) == ([], {})


def test_a_woken_writer_changes_no_committed_byte(bucket, tmp_path):
    sleeper = Store.create(f"s3://{bucket}", **arguments(head=None))
    sleeper.add_layers([1])
    assert 0 in sleeper.pending()
    fill(Store(sleeper.path))
    before = snapshot(download(bucket, tmp_path / "before"))
    write(sleeper, 0, [1], shift=1)
    assert snapshot(download(bucket, tmp_path / "after")) == before


def test_harmed_shards_are_named_and_written_again(bucket):
    store, server = make_store(f"s3://{bucket}", [1], head=None), client()
    where = [{"Bucket": bucket, "Key": store.array(1).key(shard)} for shard in range(3)]
    server.put_object(**where[0], Body=server.get_object(**where[0])["Body"].read()[:-1])
    server.put_object(**where[1], Body=b"")
    server.delete_object(**where[2])
    for shard, problem in enumerate(["truncated", "truncated", "missing"]):
        with pytest.raises(StoreError, match=rf"c\.{shard}\.0 .* is {problem}"):
            store.read(1, [64 * shard])
    assert store.pending() == {0: [1], 1: [1], 2: [1]}
    assert torch.equal(fill(store).read(1), expected(store, 1))


def test_a_prefix_with_other_objects_is_refused(bucket):
    client().put_object(Bucket=bucket, Key="run/notes.txt", Body=b"mine")
    with pytest.raises(StoreError, match="is not empty"):
        Store.create(f"s3://{bucket}/run", **arguments())
    assert Store.create(f"s3://{bucket}/ru", **arguments(head=None)).n_rows == 150


def intercept_puts(change):
    real = BaseClient._make_api_call

    def call(self, operation, parameters):
        return real(self, operation, change(parameters) if operation == "PutObject" else parameters)

    return mock.patch.object(BaseClient, "_make_api_call", call)


def refusal(code):
    return ClientError({"Error": {"Code": code, "Message": f"key {KEY_ID}"}}, "PutObject")


def test_a_server_that_would_overwrite_is_refused(bucket):
    careless = intercept_puts(lambda put: {k: v for k, v in put.items() if k != "IfNoneMatch"})
    with careless, pytest.raises(StoreError, match="ignores If-None-Match"):
        Store.create(f"s3://{bucket}", **arguments())
    assert not Store.exists(f"s3://{bucket}")


def test_a_conflicting_upload_is_tried_again(bucket):
    conflicts = [refusal("ConditionalRequestConflict")]

    def conflict_once(put):
        if conflicts:
            raise conflicts.pop()
        return put

    with intercept_puts(conflict_once):
        assert Store.create(f"s3://{bucket}", **arguments(head=None)).verify() == []


def test_keys_reach_neither_the_store_nor_logs_nor_errors(bucket, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    store = make_store(f"s3://{bucket}", [1], head=None)
    texts = [caplog.text, str(store.info())]
    texts += [p.read_text("latin-1") for p in download(bucket, tmp_path).rglob("*") if p.is_file()]
    for code, message in ("AccessDenied", "out="), ("InvalidAccessKeyId", "InvalidAccessKeyId"):
        refuse = intercept_puts(mock.Mock(side_effect=refusal(code)))
        with refuse, pytest.raises(StoreError, match=message) as caught:
            store.results("mine", {})
        texts += traceback.format_exception(caught.value)
    with pytest.raises(StoreError, match="AWS_ACCESS_KEY_ID") as caught:
        Store(f"s3://{KEY_ID}:{SECRET}@{bucket}/run")
    text = "".join([*texts, str(caught.value)])
    assert KEY_ID not in text
    assert SECRET not in text


def test_a_server_in_trouble_is_not_taken_for_damage(bucket, monkeypatch):
    """What is called damaged gets deleted."""
    store = make_store(f"s3://{bucket}", [1], head=None)
    real = s3_files.S3Files.fetch
    monkeypatch.setattr(s3_files, "FIRST_BYTES", 1)

    def fetch(self, key, offset, n_bytes):
        if offset and key.endswith(failing):
            raise StoreError("SlowDown")
        return real(self, key, offset, n_bytes)

    monkeypatch.setattr(s3_files.S3Files, "fetch", fetch)
    for failing in ".parquet", "c.1.0":  # noqa: B007
        with pytest.raises(StoreError, match="SlowDown"):
            store.verify()


def test_a_missing_bucket_is_a_clear_error():
    with pytest.raises(StoreError, match="NoSuchBucket"):
        Store("s3://absent/run")


@pytest.mark.parametrize("keys", [False, True])
def test_the_metadata_service_is_not_asked_by_default(bucket, monkeypatch, keys):
    """Both of botocore's ways to that service are replaced first, so a failure sends nothing."""
    asked = mock.Mock(side_effect=AssertionError("asked the metadata service"))
    monkeypatch.setattr(IMDSFetcher, "_fetch_metadata_token", asked)
    monkeypatch.setattr(IMDSFetcher, "_get_request", asked)
    monkeypatch.setenv("AWS_DEFAULTS_MODE", "auto")
    for name in "AWS_EC2_METADATA_DISABLED", "AWS_DEFAULT_REGION":
        monkeypatch.delenv(name)
    for name in () if keys else ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with pytest.raises(StoreError, match="there is no store" if keys else "no credentials"):
        Store(f"s3://{bucket}/run")
    asked.assert_not_called()
