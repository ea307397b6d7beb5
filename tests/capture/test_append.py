"""`append=True` adds what a store lacks, once."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

import tailrace
from tailrace import Edit, InputError, StoreError
from tailrace.cli.main import main
from tailrace.jobs.capture.job import prepare
from tailrace.jobs.capture.settings import CaptureSettings
from tailrace.jobs.data import objects
from tests.capture.corpora import Stop, assert_same, documents, files_of, stop_after, write
from tests.capture.questions import questions

FIRST, SECOND, THIRD = (documents(40, seed) for seed in range(3))


@pytest.fixture(scope="module")
def whole(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("whole")
    return tailrace.capture(model, FIRST + SECOND + THIRD, path, layers=[2])


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("kind", ["list", "iterator", "a.jsonl", "a.parquet"])
def test_the_same_call_again_adds_nothing(
    model, whole, tmp_path, monkeypatch, request, kind, large
):
    if large:
        request.getfixturevalue("everything_is_large")
    files = [write(tmp_path / f"{n}/{kind}", x) for n, x in enumerate([FIRST, SECOND, THIRD])]

    def append(number, **keywords):
        records = [FIRST, SECOND, THIRD][number]
        data = {"list": records, "iterator": iter(records)}.get(kind, files[number])
        return tailrace.capture(model, data, tmp_path / "s", append=True, **keywords)

    append(0, layers=[2])
    with monkeypatch.context() as patch, pytest.raises(Stop):
        stop_after(patch, 0)
        append(1)
    append(1)
    assert_same(append(2), whole)
    before = files_of(tmp_path / "s")
    for number in (1, 0, 2):
        assert append(number).n_items == 120
    assert files_of(tmp_path / "s") == before


@pytest.mark.parametrize("large", [False, True])
def test_only_new_files_and_new_rows_are_added(model, whole, tmp_path, request, large):
    if large:
        request.getfixturevalue("everything_is_large")
    file, path = write(tmp_path / "c/b.jsonl", FIRST), tmp_path / "s"
    file.write_text(file.read_text().rstrip())
    tailrace.capture(model, file.parent, path, layers=[2])
    write(file, FIRST + SECOND)
    with pytest.raises(StoreError, match="append=True"):
        tailrace.capture(model, file.parent, path, layers=[2])
    tailrace.capture(model, file.parent, path, append=True)
    moved = shutil.move(file.parent, tmp_path / "moved")
    write(moved / "a.csv", THIRD)
    store = tailrace.capture(model, moved, path, append=True)
    assert_same(store, whole)
    assert store.items["source_file"][-1].as_py() == str(moved / "a.csv")


@pytest.mark.parametrize("large", [False, True])
def test_files_by_another_path_or_with_idle_options_are_not_added_again(
    model, whole, tmp_path, request, large
):
    if large:
        request.getfixturevalue("everything_is_large")
    write(tmp_path / "c/a.jsonl", FIRST)
    second, path = write(tmp_path / "c/b.jsonl", SECOND), tmp_path / "s"
    tailrace.capture(model, second.parent, path, layers=[2])
    (link := tmp_path / "link.jsonl").symlink_to(second)
    assert tailrace.capture(model, link, path, append=True).n_items == 80
    with pytest.raises(StoreError, match="prompt_column") if large else nullcontext():
        tailrace.capture(model, second.parent, path, append=True, prompt_column="text")
    copy = shutil.copytree(second.parent, tmp_path / "copy")
    third = write(copy / "c.jsonl", THIRD)
    with pytest.raises(InputError, match="listed 2 times"):
        tailrace.capture(model, [third, third], path, append=True)
    assert_same(tailrace.capture(model, copy, path, append=True), whole)
    namesake = write(tmp_path / "other/a.jsonl", documents(40, seed=3))
    assert tailrace.capture(model, namesake, path, append=True).n_items == 160
    assert tailrace.capture(model, namesake, path, append=True, prompt_column="n").n_items == 200


def test_another_model_or_other_settings_are_refused(checkpoint, model, tmp_path):
    tailrace.capture(model, FIRST, tmp_path / "s", layers=[2])
    retokenised = shutil.copytree(checkpoint(), tmp_path / "model")
    saved = json.loads((retokenised / "tokenizer.json").read_text())
    (retokenised / "tokenizer.json").write_text(json.dumps(saved | {"post_processor": None}))
    before = files_of(tmp_path / "s")
    for other, data, options, cause in [
        (checkpoint(seed=1), SECOND, {}, "weights"),
        (checkpoint(), SECOND, {"dtype": "bfloat16"}, "dtype"),
        (retokenised, SECOND, {}, "token id"),
        (model, SECOND, {"tokens": "all"}, "tokens"),
        (model, SECOND, {"chat": True}, "chat"),
        (model, SECOND, {"edits": [Edit(layer=1, scale=2)]}, "edits"),
        (model, questions(3), {}, "format"),
    ]:
        with pytest.raises(ValueError, match=cause):
            tailrace.capture(other, data, tmp_path / "s", append=True, **options)
    with pytest.raises(InputError, match="item 1"):
        tailrace.capture(model, ["fine", ""], tmp_path / "s", append=True)
    assert files_of(tmp_path / "s") == before


def test_scores_and_layers_extend_over_every_segment(model, tmp_path):
    items = questions(9)
    expected = tailrace.capture(model, items, tmp_path / "whole", layers=[1, 4])
    tailrace.capture(model, items[:4], tmp_path / "s", layers=[1])
    store = tailrace.capture(model, items[4:], tmp_path / "s", layers=[4], append=True)
    assert_same(store, expected, ["prompt", "answer"])
    for ours, theirs in zip(*(x.scores().to_pylist() for x in (store, expected)), strict=True):
        assert ours == theirs | {"scores": pytest.approx(theirs["scores"], abs=1e-4)}


@pytest.mark.parametrize("large", [False, True])
def test_writers_that_race_add_each_input_once(checkpoint, model, tmp_path, request, large):
    tailrace.capture(model, FIRST, tmp_path / "s", layers=[2])
    inputs = [SECOND, THIRD, SECOND]
    if large:
        request.getfixturevalue("everything_is_large")
        inputs = [write(tmp_path / "a.jsonl", SECOND + THIRD)] * 3
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda x: tailrace.capture(model, x, tmp_path / "s", append=True), inputs))
    store = tailrace.open(tmp_path / "s")
    expected = sorted(each["text"] for each in FIRST + SECOND + THIRD)
    assert sorted(store.items["prompt"].to_pylist()) == expected and store.info()["complete"]


def test_an_appended_iterator_goes_on_once_its_bad_row_is_mended(
    model, whole, everything_is_large, tmp_path, monkeypatch
):
    monkeypatch.setattr(objects, "SMALL_BYTES", 800)  # so the bad row is among those read ahead
    tailrace.capture(model, FIRST, tmp_path, layers=[2])
    with pytest.raises(InputError, match="item 8"):
        tailrace.capture(
            model, iter([*SECOND[:8], {"text": ""}, *SECOND[9:]]), tmp_path, append=True
        )
    assert_same(tailrace.capture(model, iter(SECOND + THIRD), tmp_path, append=True), whole)


def test_writers_that_race_to_begin_a_store_both_add_to_it(model, tmp_path):
    late = prepare(CaptureSettings(model, SECOND, tmp_path, layers=[2], append=True))
    tailrace.capture(model, FIRST, tmp_path, layers=[2], append=True)
    assert late.run().items["prompt"].to_pylist() == [each["text"] for each in FIRST + SECOND]


def test_a_list_of_stores_is_not_made_a_store(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, records in {"a": FIRST, "b": SECOND}.items():
        tailrace.capture(model, records, name, layers=[2])
    with pytest.raises(StoreError, match="several stores"):
        tailrace.capture(model, THIRD, "a,b", append=True)
    assert tailrace.open("a,b").n_items == 80


def test_an_appended_segment_that_is_lost_is_written_again_by_its_own_call(model, whole, tmp_path):
    inputs, path = [FIRST, write(tmp_path / "b.csv", SECOND), THIRD], tmp_path / "s"
    for data in inputs:
        items = tailrace.capture(model, data, path, layers=[2], append=True).items
    shutil.rmtree(min(path.glob("segments/*")))
    with pytest.raises(StoreError, match="missing"):
        tailrace.capture(model, THIRD, path, append=True)
    store = tailrace.capture(model, inputs[1], path, append=True)
    assert_same(store, whole)
    assert store.items.equals(items) and not store.verify()


def test_the_command_appends(checkpoint, tmp_path):
    for name, records in {"a.jsonl": FIRST, "b.jsonl": SECOND}.items():
        arguments = checkpoint(), write(tmp_path / name, records), tmp_path / "s"
        assert main(["capture", *map(str, arguments), "--append", "--tokens", "-2,-1"]) == 0
    store = tailrace.open(tmp_path / "s")
    assert store.n_rows == 160
    assert set(store.items["source_file"].to_pylist()) == set(map(str, tmp_path.glob("*.jsonl")))


def test_the_command_takes_the_files_that_a_shell_gives_it(checkpoint, whole, tmp_path):
    files = [write(tmp_path / f"{n}.csv", x) for n, x in enumerate([FIRST, SECOND, THIRD])]
    assert (
        main(["capture", *map(str, [checkpoint(), *files, tmp_path / "s"]), "--layers", "2"]) == 0
    )
    assert_same(tailrace.open(tmp_path / "s"), whole)
