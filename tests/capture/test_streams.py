"""A large input gives what it would if it were read whole, and goes on from where it stopped."""

import json
import os
import shutil

import pytest

import tailrace
from tailrace import InputError, StoreError
from tailrace.cli.main import main
from tailrace.jobs.capture import shards
from tailrace.jobs.capture.rows import RowMap
from tailrace.jobs.data import readers
from tests.capture.corpora import Stop, assert_same, documents, files_of, stop_after, write
from tests.capture.questions import questions

DOCUMENTS = documents(90)
KEEP = {"layers": [1], "tokens": "all"}


@pytest.fixture(scope="module")
def whole(model, tmp_path_factory):
    return tailrace.capture(model, DOCUMENTS, tmp_path_factory.mktemp("whole"), **KEEP)


def stopped(monkeypatch, *arguments, **keywords):
    with monkeypatch.context() as patch, pytest.raises(Stop):
        stop_after(patch, 1)
        tailrace.capture(*arguments, **keywords)
    store = tailrace.open(arguments[2])
    assert store.n_items < len(DOCUMENTS) and not store.info()["complete"]
    return store


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.zst", "a.csv.gz", "a.parquet", "a.json"])
@pytest.mark.parametrize("touched", [False, True])
def test_a_file_is_streamed_and_resumed(
    model, whole, everything_is_large, tmp_path, monkeypatch, name, touched
):
    data = write(tmp_path / name, DOCUMENTS)
    stopped(monkeypatch, model, data, tmp_path / "s", **KEEP)
    if touched:
        data = shutil.move(data, tmp_path / f"moved-{name}")
    store = tailrace.capture(model, data, tmp_path / "s", **KEEP)
    assert len(store.segments) > 3
    assert_same(store, whole)
    before = files_of(tmp_path / "s")
    tailrace.capture(model, data, tmp_path / "s", **KEEP)
    assert files_of(tmp_path / "s") == before


@pytest.mark.parametrize("kind", ["table", "stream", "generator", "list"])
def test_an_object_is_streamed_and_resumed(
    model, whole, everything_is_large, tmp_path, monkeypatch, kind
):
    datasets = pytest.importorskip("datasets")
    make = {
        "table": lambda: datasets.Dataset.from_list(DOCUMENTS),
        "stream": lambda: datasets.Dataset.from_list(DOCUMENTS).to_iterable_dataset(3),
        "generator": lambda: iter(DOCUMENTS),
        "list": lambda: DOCUMENTS,
    }[kind]
    stopped(monkeypatch, model, make(), tmp_path, **KEEP)
    with pytest.raises(StoreError):
        tailrace.capture(model, iter(documents(90, seed=1)), tmp_path, **KEEP)
    assert_same(tailrace.capture(model, make(), tmp_path, **KEEP), whole)


def test_a_pattern_names_each_items_file_and_finished_files_are_not_opened(
    model, whole, everything_is_large, tmp_path, monkeypatch
):
    files = [write(tmp_path / f"c/{i}.jsonl.gz", DOCUMENTS[30 * i :][:30]) for i in range(3)]
    (tmp_path / "c/README.md").write_text("Not data.")
    files[2].write_bytes(b"no gzip")
    with pytest.raises(InputError, match=r"2\.jsonl\.gz cannot be read"):
        tailrace.capture(model, f"{tmp_path}/c/*", tmp_path / "s", **KEEP)
    write(files[2], DOCUMENTS[60:])
    opened, read = [], readers._read_text
    monkeypatch.setattr(readers, "_read_text", lambda *x: opened.append(x[0]) or read(*x))
    store = tailrace.capture(model, f"{tmp_path}/c/*", tmp_path / "s", **KEEP)
    assert_same(store, whole)
    assert store.items["source_file"].to_pylist() == [str(x) for x in files for _ in range(30)]
    assert files[0] not in opened


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{broken", "not JSON"),
        ('{"text": ""}', "empty"),
        (json.dumps({"text": "é" * 600}), "context"),
    ],
)
def test_a_bad_row_stops_the_job_and_loses_nothing(
    model, whole, everything_is_large, tmp_path, line, cause
):
    data = write(tmp_path / "a.jsonl", DOCUMENTS)
    lines = data.read_text().splitlines()
    data.write_text("\n".join([*lines[:70], line, *lines[71:]]))
    with pytest.raises(InputError, match=f"a.jsonl, line 71.*{cause}"):
        tailrace.capture(model, data, tmp_path / "s", **KEEP)
    store = tailrace.open(tmp_path / "s")
    assert store.n_items == 64 and not store.pending() and not store.info()["complete"]
    before = files_of(tmp_path / "s")
    write(data, DOCUMENTS)
    assert_same(tailrace.capture(model, data, tmp_path / "s", **KEEP), whole)
    assert before.items() <= files_of(tmp_path / "s").items()


def test_an_input_may_end_where_its_bad_row_was(model, everything_is_large, tmp_path):
    data = write(tmp_path / "a.jsonl", [*DOCUMENTS[:32], {"text": None}])
    with pytest.raises(InputError, match="line 33"):
        tailrace.capture(model, data, tmp_path / "s", **KEEP)
    store = tailrace.capture(model, write(data, DOCUMENTS[:32]), tmp_path / "s", **KEEP)
    assert store.n_items == 32 and store.info()["complete"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.zst", "a.parquet"])
@pytest.mark.parametrize("append", [False, True])
def test_a_change_to_what_was_captured_is_refused(
    model, everything_is_large, tmp_path, monkeypatch, name, append
):
    data = write(tmp_path / name, DOCUMENTS)
    stopped(monkeypatch, model, data, tmp_path / "s", **KEEP)
    status, before = data.stat(), files_of(tmp_path / "s")
    write(data, [{**each, "n": 4} if each["n"] == 3 else each for each in DOCUMENTS])
    os.utime(data, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(StoreError, match=f"{name} has changed"):
        tailrace.capture(model, data, tmp_path / "s", append=append, **KEEP)
    assert files_of(tmp_path / "s") == before


def test_other_settings_and_other_files_are_refused(
    checkpoint, model, everything_is_large, tmp_path, monkeypatch
):
    folder = write(tmp_path / "c/b.jsonl", DOCUMENTS).parent
    stopped(monkeypatch, model, folder, tmp_path / "s", **KEEP)
    for other, options, cause in [
        (checkpoint(seed=1), {}, "weights"),
        (model, {"tokens": "last"}, "tokens"),
        (model, {"template": "Say {question}"}, "template"),
        (model, {"prompt_column": "n"}, "prompt_column"),
    ]:
        with pytest.raises(StoreError, match=cause):
            tailrace.capture(other, folder, tmp_path / "s", **KEEP | options)
    with pytest.raises(StoreError, match="not reached the end"):
        tailrace.capture(model, ["more"], tmp_path / "s", append=True, **KEEP)
    write(folder / "a.jsonl", documents(20, seed=1))
    with pytest.raises(StoreError, match=r"a\.jsonl has items"):
        tailrace.capture(model, folder, tmp_path / "s", **KEEP)


def test_a_first_segment_that_was_left_without_tables_is_mended(
    model, whole, everything_is_large, tmp_path, monkeypatch
):
    data = write(tmp_path / "a.jsonl", DOCUMENTS)
    stopped(monkeypatch, model, data, tmp_path / "s", **KEEP)
    for table in (tmp_path / "s").glob("*.parquet"):
        table.unlink()
    assert_same(tailrace.capture(model, data, tmp_path / "s", **KEEP), whole)


@pytest.mark.parametrize("keep", [KEEP, {"layers": [1], "pack": 16}])
def test_later_segments_that_are_lost_are_written_again(model, everything_is_large, tmp_path, keep):
    data = write(tmp_path / "a.jsonl.gz", DOCUMENTS)
    expected = tailrace.capture(model, data, tmp_path / "whole", **keep)
    path = shutil.copytree(tmp_path / "whole", tmp_path / "s")
    folders = sorted(path.glob("segments/*"))
    (folders[0] / "items.parquet").unlink()
    for folder in folders[2:]:
        shutil.rmtree(folder)
    store = tailrace.capture(model, data, path, **keep)
    assert_same(store, expected, ["prompt", "n", "source_file"])
    assert not store.verify()


def test_a_sample_is_the_one_that_the_whole_would_give(model, tmp_path, request):
    expected = tailrace.capture(model, DOCUMENTS, tmp_path / "whole", sample=40, seed=3, **KEEP)
    request.getfixturevalue("everything_is_large")
    for name, data in {"file": write(tmp_path / "a.csv", DOCUMENTS), "it": iter(DOCUMENTS)}.items():
        store = tailrace.capture(model, data, tmp_path / name, sample=40, seed=3, **KEEP)
        assert_same(store, expected)


def test_many_questions_are_settled_whole_and_scored_in_segments(model, tmp_path, request):
    # Only the last answer shows that they count from 0.
    items = [{**item, "answer": 1} for item in questions(40)]
    data = write(tmp_path / "q.jsonl", [*items[:-1], {**items[-1], "answer": 0}])
    expected = tailrace.capture(model, data, tmp_path / "whole", layers=[4], format="cloze")
    request.getfixturevalue("everything_is_large")
    store = tailrace.capture(model, data, tmp_path / "s", layers=[4], format="cloze")
    assert len(store.segments) > 1
    for options in ({}, {"format": "letters"}, {"format": "letters", "append": True}):
        with pytest.raises(StoreError, match="differ"):
            tailrace.capture(model, data, tmp_path / "s", **options)
    assert_same(store, expected, ["prompt", "answer"])
    for ours, theirs in zip(*(x.scores().to_pylist() for x in (store, expected)), strict=True):
        assert ours == theirs | {"scores": pytest.approx(theirs["scores"], abs=1e-4)}


def test_free_answers_stay_in_one_column(model, everything_is_large, tmp_path):
    answers = [*["Lima"] * 8, *range(8), "A"]
    records = [{**each, "answer": x} for each, x in zip(DOCUMENTS, answers, strict=False)]
    store = tailrace.capture(model, write(tmp_path / "a.jsonl", records), tmp_path / "s", **KEEP)
    assert store.items["input_answer"].to_pylist() == list(map(str, answers))
    assert store.items["answer"].null_count == len(answers)


def test_conversations_in_some_batches_shift_no_role(model, tmp_path, request):
    talk = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    data = write(tmp_path / "a.jsonl", [*DOCUMENTS[:20], {"messages": talk}, *DOCUMENTS[20:40]])
    expected = tailrace.capture(model, data, tmp_path / "whole", **KEEP)
    request.getfixturevalue("everything_is_large")
    assert_same(tailrace.capture(model, data, tmp_path / "s", **KEEP), expected)


def test_layers_are_added_to_every_segment_and_repaired_there(
    checkpoint, model, whole, everything_is_large, tmp_path
):
    data, path = write(tmp_path / "a.jsonl", DOCUMENTS), tmp_path / "s"
    tailrace.capture(model, data, path, layers=[0], tokens="all")
    tailrace.capture(model, data, path, **KEEP)
    for shard in sorted(path.glob("segments/*/activations.zarr/resid/1/c.0.0"))[::2]:
        shard.unlink()
    assert main(["verify", str(path), "--repair"]) == 0
    assert (tailrace.open(path).read(1) - whole.read(1)).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("tokens_per_s", "in_flight", "expected"),
    [(30_000, 2, 3264), (30_000, 8, 1472), (400, 2, 64), (None, 2, 256)],
)
def test_a_shard_is_as_large_as_a_kill_may_lose(monkeypatch, tokens_per_s, in_flight, expected):
    import pyarrow as pa

    monkeypatch.setattr(shards.allowance, "free_memory", lambda: 1 << 40)
    answers = pa.nulls(5000, pa.list_(pa.list_(pa.int32())))
    table = pa.table({"prompt": [[1] * 100] * 5000, "answers": answers})
    rows = RowMap(table, format="text", tokens="last", pool=None)
    pace = shards.Pace(tokens=tokens_per_s or 0, elapsed_s=1.0, in_flight=in_flight)
    # 80 layers of a 70B model.
    assert shards.choose_shard_rows(rows, 80 * 8192 * 2, pace) == expected
