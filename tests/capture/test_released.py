"""A store of version 0.2 resumes, repairs and takes layers by its own rules, or is refused."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

import tailrace
from tailrace import StoreError
from tailrace.cli.main import main
from tests.capture.corpora import write
from tests.capture.make_released import CAPTURES
from tests.models import relative_error


@pytest.fixture
def released(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("released.zip"), tmp_path)
    return tmp_path


def lose_a_shard(released, name):
    """What the lost layer held."""
    vectors = tailrace.open(released / name).read(2)
    (released / name / "activations.zarr" / "resid" / "2" / "c.0.0").unlink()
    return vectors


def capture(released, name, path):
    data, options = CAPTURES[name]
    return tailrace.capture(released / "model", data, released / path, layers="1-3", **options)


def repair(released, name):
    return main(["verify", str(released / name), "--repair", "--model", str(released / "model")])


@pytest.mark.parametrize("name", ["plain", "transcript", "small-edit"])
def test_a_store_whose_rules_still_hold_resumes_and_takes_layers(released, name):
    lost = lose_a_shard(released, name)
    store = capture(released, name, name)
    assert store.layers == [1, 2, 3] and not store.verify()
    assert store.read(3).dtype == torch.float32
    assert relative_error(store.read(2), lost) < 1e-5


@pytest.mark.parametrize(
    ("name", "cause"), [("mean", "first token"), ("system", "token ids"), ("spaced", "token ids")]
)
def test_a_store_with_other_rules_is_refused_and_is_repaired_by_its_own(released, name, cause):
    lost = lose_a_shard(released, name)
    with pytest.raises(StoreError, match=rf"(?s)0\.2, .*{cause}.*new path.*verify --repair"):
        capture(released, name, name)
    assert repair(released, name) == 0
    store = tailrace.open(released / name)
    assert store.layers == [1, 2]
    assert relative_error(store.read(2), lost) < 1e-5
    assert relative_error(capture(released, name, "new").read(2)[-1:], lost[-1:]) > 1e-2


def test_a_store_whose_edit_was_added_twice_takes_no_new_rows(released, capsys):
    lose_a_shard(released, "named-twice")
    with pytest.raises(StoreError, match="twice"):
        capture(released, "named-twice", "named-twice")
    assert repair(released, "named-twice") == 1
    assert "twice" in capsys.readouterr().err
    assert tailrace.open(released / "named-twice").read(1).shape[0] == 2


@pytest.mark.parametrize("large", [False, True])
def test_an_append_adds_only_what_follows_the_stores_own_items(released, request, large):
    old = CAPTURES["plain"][0]
    new = [{**old[0], "question": f"Is {n} new?"} for n in range(5)]
    if large:
        request.getfixturevalue("everything_is_large")
    write(released / "c/b.jsonl", old), write(released / "c/a.jsonl", new)
    append = partial(tailrace.capture, released / "model", path=released / "plain", append=True)
    with pytest.raises(StoreError, match=r"items of .*b\.jsonl already"):
        append(data=released / "c")
    store = append(data=write(released / "grown.jsonl", old + new))
    assert store.items["question"].to_pylist() == [each["question"] for each in old + new]
