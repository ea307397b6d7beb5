"""Corpora that count as large without being so, and the files that hold them."""

import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tailrace
from tailrace.jobs.capture import intake, past, pieces
from tailrace.jobs.data import items, objects, source
from tests.models import relative_error

BATCH_ROWS = 8


@pytest.fixture
def everything_is_large(monkeypatch):
    """Inputs of over 300 bytes are streamed, in batches of 8 rows and segments of at most 24."""
    for module in (source, objects, intake):
        monkeypatch.setattr(module, "SMALL_BYTES", 300)
    for module in (source, objects, items, intake, past):
        monkeypatch.setattr(module, "BATCH_ROWS", BATCH_ROWS)
    monkeypatch.setattr(pieces, "MAX_ITEMS", 24)


@pytest.fixture(scope="module")
def model(checkpoint):
    return tailrace.load(checkpoint())


def documents(count, seed=0, longest=12):
    rng = np.random.default_rng(seed)
    texts = ("".join(rng.choice(list("abcé d"), rng.integers(1, longest))) for _ in range(count))
    return [{"text": f"{seed}.{n} {text}.", "n": n} for n, text in enumerate(texts)]


def write(path, records):
    """Save records as the path's suffixes say."""
    kinds = path.suffixes
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".parquet" in kinds:
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=20)
        return path
    text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    if ".csv" in kinds:
        writer = csv.DictWriter(table := io.StringIO(), list(records[0]))
        writer.writeheader()
        writer.writerows(records)
        text = table.getvalue()
    elif ".json" in kinds:
        text = json.dumps(records, indent=1)
    with pa.output_stream(path) as file:
        file.write(text.encode())
    return path


def assert_same(store, expected, columns=("prompt", "n")):
    """The same items, ids, rows and values, however they are cut into segments."""
    assert store.items.select(columns).to_pylist() == expected.items.select(columns).to_pylist()
    assert store.tokens["prompt"].to_pylist() == expected.tokens["prompt"].to_pylist()
    assert store.rows.to_pylist() == expected.rows.to_pylist()
    assert store.sites == expected.sites and store.info()["complete"]
    for site in expected.sites:
        assert relative_error(store.read(site), expected.read(site)) < 1e-4


def files_of(path):
    return {file: file.stat().st_mtime_ns for file in path.rglob("*") if file.is_file()}


class Stop(Exception):
    """Stands for a kill."""


def stop_after(monkeypatch, n_requests):
    """Have the model fail once it has been given so many requests."""
    run = tailrace.Model.run

    def some(requests):
        for count, request in enumerate(requests):
            if count == n_requests:
                raise Stop
            yield request

    monkeypatch.setattr(tailrace.Model, "run", lambda model, requests: run(model, some(requests)))
