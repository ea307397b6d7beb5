import json
import os
import shlex
import shutil
import subprocess
import sys

import pyarrow as pa
import pytest
import torch

import tailrace
from tailrace.cli.main import main
from tests.models import D_MODEL, eager_pass, load_eager
from tests.store.making import flip, make_store, shard, snapshot


@pytest.fixture
def run(capsys):
    def run(*arguments):
        capsys.readouterr()
        code = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return code, json.loads(out) if "--json" in arguments else out + err

    return run


def test_info_imports_neither_torch_nor_pyarrow(tmp_path):
    make_store(tmp_path)
    command = [sys.executable, "-X", "importtime", "-m", "tailrace", "info", tmp_path, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "torch" not in done.stderr
    assert "pyarrow" not in done.stderr
    facts = {"rows": 150, "layers": [1, 2], "bytes": 150 * 24 * 4 * 2, "complete": True}
    assert facts.items() <= json.loads(done.stdout).items()


def test_info_for_people(tmp_path, run):
    shard(make_store(tmp_path, provenance={"model": "a\x1b[2Jb"}), 1, 0).unlink()
    code, text = run("info", tmp_path)
    assert code == 0
    assert "5 of 6 shards" in text
    assert "\x1b" not in text
    code, text = run("info", tmp_path / "absent")
    assert (code, text.count("\n")) == (1, 1)


def test_a_folder_of_stores_names_them(tmp_path, run):
    make_store(tmp_path / "base")
    assert f"Did you mean {tmp_path}/base?" in run("info", tmp_path)[1]


def test_file_names_and_labels_stay_text(tmp_path, run):
    store = make_store(tmp_path / "a\x1b[2J $(b) [red]")
    (tmp_path / "labels.csv").write_text("id,\x1b]0;x\x07[bold]\n1001,yes\n")
    shard(store, 1, 0).unlink()
    for command in (["label", tmp_path / "labels.csv"], ["info"], ["verify"], ["label", "\x1bc"]):
        text = run(command[0], store.path, *command[1:])[1]
        assert "\\x1b" in text and not {"\x1b", "\x07"} & set(text)
    assert "[bold]" in run("info", store.path)[1]
    with pytest.raises(tailrace.StoreError) as error:
        store.read(1)
    assert shlex.split(str(error.value).split("`")[1])[-1] == store.path


def test_verify_fails_on_a_fault_and_deletes_nothing(tmp_path, run):
    store = make_store(tmp_path)
    assert run("verify", tmp_path)[0] == 0
    flip(shard(store, 2, 1), 999)
    before = snapshot(tmp_path)
    code, report = run("verify", tmp_path, "--json")
    assert code == 1
    assert report["faults"] == [{"file": "activations.zarr/resid/2/c.1.0", "problem": "damaged"}]
    assert "--repair" in run("verify", tmp_path)[1]
    assert snapshot(tmp_path) == before


def test_repair_gives_the_store_back(tmp_path, run, checkpoint):
    items = [{"question": f"q{i}", "choices": ["a", "b"], "answer": i % 2} for i in range(5)]
    store = tailrace.capture(str(checkpoint()), items, tmp_path)
    before = snapshot(tmp_path)
    flip(shard(store, 1, 0), 600)
    shard(store, store.layers[-1], 0).unlink()
    os.truncate(tmp_path / "results/scores/00000000.parquet", 10)
    os.truncate(tmp_path / "activations.zarr/head/unembed/c.0.0", 10)
    code, report = run("verify", tmp_path, "--repair", "--json")
    assert (code, report["repaired"], report["faults"]) == (0, 4, [])
    assert snapshot(tmp_path) == before


def test_label_reads_a_file(tmp_path, run):
    store = make_store(tmp_path / "store")
    (tmp_path / "labels.csv").write_text("ID,lie\n1001,yes\n7,no\n")
    code, report = run("label", store.path, tmp_path / "labels.csv", "--json")
    assert (code, report["added"]) == (0, [{"column": "lie", "labelled": 1}])
    assert report["notes"] == ["1 of 2 labels match no item, such as id '7'"]
    assert store.items["lie"].to_pylist()[:2] == [None, "yes"]


def test_label_keeps_a_text_key_as_typed(tmp_path, run):
    items = pa.table({"prompt": ["a", "b"], "code": ["7", "007"]})
    store = make_store(tmp_path / "store", n_rows=2, items=items)
    (tmp_path / "labels.csv").write_text("code,y\n007,1\n")
    assert "--on" in run("label", store.path, tmp_path / "labels.csv")[1]
    assert run("label", store.path, tmp_path / "labels.csv", "--on", "code")[0] == 0
    assert store.items["y"].to_pylist() == [None, 1]


def test_a_model_option_without_repair_is_refused(tmp_path, run):
    make_store(tmp_path)
    code, text = run("verify", tmp_path, "--device", "cpu")
    assert code != 0 and "only with --repair" in text


def test_a_steered_store_says_so_and_its_edits_are_checked(tmp_path, run, checkpoint):
    edit = tailrace.Edit(layer=2, positions="all", add=torch.full([D_MODEL], 0.5))
    store = tailrace.capture(checkpoint(), ["What is"], tmp_path, edits=[edit])
    assert store.info()["steered"] and store.verify() == []
    assert "a vector is added at layer 2" in run("info", tmp_path)[1]

    root = tmp_path / "activations.zarr/zarr.json"
    root.write_text(root.read_text().replace("0.5", "0.7", 1))
    shard(store, 3, 0).unlink()
    assert "activations.zarr/zarr.json" in [
        fault.file for fault in tailrace.open(tmp_path).verify()
    ]
    code, text = run("verify", tmp_path, "--repair")
    assert code == 1 and "edits" in text and not shard(store, 3, 0).exists()
    with pytest.raises(tailrace.StoreError, match="edits"):
        tailrace.capture(checkpoint(), ["What is"], tmp_path, edits=[edit])


@pytest.mark.parametrize(("format", "kind"), [("letters", "logit"), ("cloze", "log_probability")])
def test_scores_say_what_they_are(tmp_path, checkpoint, format, kind):
    items = [{"question": "What is", "choices": ["A", "B"], "answer": 0}]
    store = tailrace.capture(checkpoint(), items, tmp_path, format=format)
    (tokens,), (row,) = store.tokens.to_pylist(), store.scores().to_pylist()
    logits = eager_pass(load_eager(checkpoint()), tokens["prompt"])[1][-1]
    expected = (logits if kind == "logit" else logits.log_softmax(0))[
        [a for (a,) in tokens["answers"]]
    ]
    assert row["kind"] == store.score_kind == kind and not store.info()["steered"]
    torch.testing.assert_close(torch.tensor(row["scores"]), expected, atol=1e-4, rtol=0)


def test_commands_take_several_stores(tmp_path, run):
    a = make_store(tmp_path / "a", n_rows=3)
    b = make_store(tmp_path / "b,2", n_rows=2, identity=a.identity | {"token_ids": "b"})
    (tmp_path / "labels.csv").write_text("item,y\n0,yes\n4,no\n")
    assert run("label", a.path, b.path, tmp_path / "labels.csv")[0] == 0
    assert tailrace.open(b.path).items["y"].to_pylist() == [None, "no"]
    code, facts = run("info", a.path, b.path, "--json")
    assert (code, facts["items"], facts["columns"]) == (0, 5, ["prompt", "id", "y", "store"])
    flip(shard(b, 1, 0), 600)
    assert run("verify", a.path, b.path, "--json")[1]["faults"][0]["file"] == str(shard(b, 1, 0))
    c = make_store(tmp_path / "c", identity={"weights": "w2", "tokens": "last"})
    code, text = run("info", f"{a.path},{c.path}")
    assert code == 1 and 'weights ("w1" there, "w2" now)' in text


def test_verify_expects_every_part_of_what_a_capture_reduced(tmp_path, run):
    store = make_store(tmp_path, [], ended=False)
    codes = store.row_results("codes", {})
    for shard_number in 0, 2:
        codes.commit(shard_number, pa.table({"x": [1]}))
    assert [(fault.shard, fault.problem) for fault in store.verify()] == [(1, "missing")]
    codes.commit(1, pa.table({"x": [1]}))
    code, text = run("verify", tmp_path)
    assert code == 1 and "its input has more" in text


def test_repair_gives_every_segment_back(tmp_path, run, checkpoint):
    items = [{"question": f"q{i}", "choices": ["a", "b"], "answer": i % 2} for i in range(9)]
    keywords = {"layers": "all", "sites": ["blocks.0.attn.hook_z"]}
    tailrace.capture(str(checkpoint()), items[:5], tmp_path, **keywords)
    store = tailrace.capture(str(checkpoint()), items[5:], tmp_path, append=True)
    before, (second,) = snapshot(tmp_path), tmp_path.glob("segments/*")
    assert store.scores()["item"].to_pylist() == list(range(9))
    flip(shard(store, "blocks.0.attn.hook_z", 1), 600)
    shutil.rmtree(second / "activations.zarr/head")
    (second / "results/scores/00000000.parquet").unlink()
    code, report = run("verify", tmp_path, "--repair", "--json")
    assert (code, report["faults"]) == (0, [])
    assert snapshot(tmp_path) == before


def test_negative_positions_are_a_value_and_one_edited_position_is_described(
    tmp_path, run, checkpoint
):
    (tmp_path / "texts.txt").write_text("What is the capital\n")
    command = "capture", checkpoint(), tmp_path / "texts.txt", tmp_path / "a", "--tokens", "-2,-1"
    assert run(*command)[0] == 0 and tailrace.open(tmp_path / "a").n_rows == 2
    edit = tailrace.Edit(layer=2, positions=-1, add=torch.ones(D_MODEL))
    tailrace.capture(checkpoint(), ["What is"], tmp_path / "b", edits=[edit])
    assert "a vector is added at layer 2, positions" in run("info", tmp_path / "b")[1]
