"""Data sets on the hub, from a stand-in on loopback."""

import pytest

import tailrace
from tailrace import InputError
from tests.capture.corpora import Stop, assert_same, documents, stop_after, write
from tests.data.stand_in_data_hub import data_hub
from tests.engine.stand_in_hub import hub

__all__ = ["data_hub", "hub"]

ADDRESS, DOCUMENTS = "hf://datasets/owner/corpus", documents(60)
SUBSETS = """---
configs:
- config_name: one
  data_files: data/train-00000-of-00002.jsonl
- config_name: two
  data_files: data/train-00001-of-00002.jsonl
---
"""


def publish(hub, folder, kind, card="A corpus."):
    for number in range(2):
        write(folder / f"data/train-0000{number}-of-00002.{kind}", DOCUMENTS[30 * number :][:30])
    write(folder / f"data/test-00000-of-00001.{kind}", documents(3, seed=1))
    (folder / "README.md").write_text(card)
    hub.repositories["datasets/owner/corpus"] = folder


@pytest.mark.parametrize("kind", ["parquet", "jsonl.gz"])
def test_a_split_is_streamed_and_resumed_from_the_hub_alone(
    model, data_hub, tmp_path, monkeypatch, request, kind
):
    publish(data_hub, tmp_path / "repository", kind)
    expected = tailrace.capture(model, DOCUMENTS, tmp_path / "whole", layers=1)
    assert tailrace.capture(model, ADDRESS, tmp_path / "test", layers=1, split="test").n_items == 3
    request.getfixturevalue("everything_is_large")
    with monkeypatch.context() as patch, pytest.raises(Stop):
        stop_after(patch, 0)
        tailrace.capture(model, ADDRESS, tmp_path / "s", layers=1)
    store = tailrace.capture(model, ADDRESS, tmp_path / "s", layers=1)
    assert len(store.segments) > 2
    assert_same(store, expected)
    assert store.items["source_file"][59].as_py() == f"{ADDRESS}/data/train-00001-of-00002.{kind}"
    assert not data_hub.elsewhere and not any("counter" in path for _, path in data_hub.requests)


def test_a_subset_or_some_files_can_be_named(model, data_hub, tmp_path):
    publish(data_hub, tmp_path / "repository", "jsonl", SUBSETS)
    for address, options, cause in [
        (ADDRESS, {}, "one.*two(.|\n)*--subset"),
        (ADDRESS, {"subset": "two", "split": "dev"}, "splits train. Name one"),
        ("hf://datasets/owner/absent", {}, "doesn't exist"),
        ("hf://datasets/corpus", {}, "owner/name"),
        (["a text"], {"split": "train"}, "--split is for"),
    ]:
        with pytest.raises(InputError, match=cause):
            tailrace.capture(model, address, tmp_path / "s", **options)
    store = tailrace.capture(model, ADDRESS, tmp_path / "two", layers=1, subset="two")
    assert store.items["n"].to_pylist() == list(range(30, 60))
    some = tailrace.capture(model, f"{ADDRESS}/data/test-*", tmp_path / "some", layers=1)
    assert some.n_items == 3 and not data_hub.elsewhere
