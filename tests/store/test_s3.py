"""A store on an S3 server, which the tests run on loopback."""

import os

import pyarrow as pa
import pytest
import torch

from tailrace.jobs.core.store import Store
from tailrace.store.errors import StoreError
from tailrace.store.io import objects
from tests.s3 import KEY_ID, SECRET, client, s3, s3_server  # noqa: F401
from tests.store.making import arguments, expected, fill, make_store, snapshot, write


@pytest.fixture(autouse=True)
def bucket(s3):  # noqa: F811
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
    monkeypatch.setattr(objects, "FIRST_BYTES", 500)  # so that tables take ranged requests too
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


def test_a_missing_bucket_is_a_clear_error():
    with pytest.raises(StoreError, match="no such bucket"):
        Store("s3://absent/run")


def test_a_profile_gives_the_keys_and_the_server(bucket, tmp_path, monkeypatch):
    make_store(f"s3://{bucket}", [1], head=None)
    (tmp_path / "config").write_text(
        f"[profile lab]\naws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET}\n"
        f"endpoint_url = {os.environ['AWS_ENDPOINT_URL']}\n"
    )
    # Were the profile's server ignored, the request would still stay on this machine.
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:9")
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:9")
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL":
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    store = Store(f"s3://{bucket}")
    assert torch.equal(store.read(1), expected(store, 1))


@pytest.mark.timeout(60)
def test_forked_workers_of_a_data_loader_read_it_and_leave_their_parent_working(bucket):
    store = make_store(f"s3://{bucket}", [1], head=None)
    batches = store.batches(1, 20, seed=0)
    loader = torch.utils.data.DataLoader(
        batches, batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=30
    )
    rows, vectors = map(torch.cat, zip(*loader, strict=True))
    assert torch.equal(vectors[rows.argsort()], expected(store, 1))
    assert torch.equal(store.read(1), expected(store, 1))
