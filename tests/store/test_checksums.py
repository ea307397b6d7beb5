"""No flipped bit in a table or in a file of tensors is read as another value."""

import contextlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

from tailrace.store.errors import StoreError
from tailrace.store.tensors import load_tensors, save_tensors
from tests.store.making import flip, make_store

TENSORS = {"weight": torch.arange(6.0).view(2, 3).T.bfloat16(), "step": torch.tensor(3)}


def each_flip(path):
    """Leave the file with each one of its bits flipped in turn."""
    original = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for offset, byte in enumerate(original):
            for value in [*(byte ^ 1 << bit for bit in range(8)), byte]:
                file.seek(offset)
                file.write(bytes([value]))
                if value != byte:
                    yield offset


def test_every_flipped_bit_of_a_table_is_found(tmp_path):
    table = pa.table({"item": [0, 1, 2], "scores": [[0.5], [], [1.5, 2.0]]})
    table = table.replace_schema_metadata({"sums": "12"})
    results = make_store(tmp_path, []).results("mine", {})
    results.commit(0, table)
    part, path = results.part(0), Path(results.path, "00000000.parquet")
    assert part.read().equals(table) and pq.read_table(path).equals(table)
    assert part.read().schema.metadata == {b"sums": b"12"}
    for offset in each_flip(path):
        assert part.problem(deep=True), offset
        with pytest.raises(StoreError):
            part.read()


def test_a_read_of_some_rows_checks_the_blocks_that_hold_them(tmp_path):
    n_rows = 300_000  # three row groups, of many blocks each
    rows = pa.table({"x": np.random.default_rng(0).random(n_rows)})
    store = make_store(tmp_path, [], n_rows=1)
    table = store.results("mine", {}).part(0)
    table.publish(rows)
    path = tmp_path / "results/mine" / table.key
    assert table.read().equals(rows) and pq.read_table(path).equals(rows)
    flip(path, path.stat().st_size // 2 + 200_000)
    assert table.take(np.array([n_rows - 1, 5]), None).equals(rows.take([n_rows - 1, 5]))
    with pytest.raises(StoreError, match="damaged"):
        table.take(np.array([n_rows // 2]), None)


def test_tensors_come_back_and_other_tools_read_them(tmp_path):
    save_tensors(tmp_path / "ours", TENSORS, {"layer": "3"})
    safetensors.torch.save_file({"x": torch.ones(2)}, tmp_path / "theirs")
    ours = load_tensors(tmp_path / "ours")
    assert ours.metadata == {"layer": "3"}
    for tensors in ours.tensors, safetensors.torch.load_file(tmp_path / "ours"):
        torch.testing.assert_close(tensors, TENSORS, rtol=0, atol=0)
    assert load_tensors(tmp_path / "theirs").tensors["x"].tolist() == [1, 1]


def test_no_flipped_bit_changes_what_tensors_are_read(tmp_path):
    save_tensors(tmp_path / "file", TENSORS, {"layer": "3"})
    for _ in each_flip(tmp_path / "file"):
        with contextlib.suppress(StoreError):  # only the checksum's own name can flip unnoticed
            read = load_tensors(tmp_path / "file")
            torch.testing.assert_close(read.tensors, TENSORS, rtol=0, atol=0)
            assert read.metadata["layer"] == "3"


def test_only_the_same_content_is_saved_over_a_file(tmp_path):
    for _ in range(2):
        save_tensors(tmp_path / "file", TENSORS, {"a": "1", "b": "2"}, overwrite=False)
    with pytest.raises(StoreError, match="exists already"):
        save_tensors(tmp_path / "file", TENSORS, {"a": "2"}, overwrite=False)
    assert load_tensors(tmp_path / "file").metadata == {"a": "1", "b": "2"}


def test_a_folder_in_place_of_a_tensor_file_is_named(tmp_path):
    with pytest.raises(StoreError, match="is a folder"):
        load_tensors(tmp_path)
