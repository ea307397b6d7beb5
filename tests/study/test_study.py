import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

import tailrace
from tailrace.cli.main import main
from tailrace.engine.model import Model
from tailrace.engine.tree.stage import Stage
from tailrace.jobs.probe.fit import ProbeFitter
from tests import models
from tests.capture.questions import questions
from tests.readouts.planted import at

DATA = [
    item | {"answer": None if i == 5 else item["answer"], "fact": f"f{i // 2}"}
    for i, item in enumerate(questions(70))
]


@pytest.fixture(scope="module")
def done(checkpoint, tmp_path_factory):
    out, events = tmp_path_factory.mktemp("study"), []
    assert tailrace.load(checkpoint()).executor == "tree"  # the self-check has stages of its own
    start, close = Stage.__init__, Model.close
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stage, "__init__", lambda *a, **k: events.append("load") or start(*a, **k))
        patch.setattr(Model, "close", lambda self: events.append("close") or close(self))
        result = tailrace.study(checkpoint(), checkpoint(seed=1), iter(DATA), out, layers="1-2")
    assert events == ["load", "close", "load", "close"]
    return out, result


def files(folder):
    found = [*folder.glob("*.*"), *folder.glob("figures/*")]
    return {path.name: path.read_bytes() for path in found if path.is_file()}


def test_predictions_are_the_models_and_the_readouts_own(checkpoint, done):
    out, result = done
    saved = pq.read_table(out / "predictions.parquet")
    kept = [item for item in range(70) if item != 5]
    assert saved == result.details and saved["item"].to_pylist() == kept
    for role, seed in (("base", 0), ("tuned", 1)):
        store, model = tailrace.open(out / role), models.load_eager(checkpoint(seed=seed))
        assert store.layers == [1, 2, 4]
        own = [
            models.eager_pass(model, row["prompt"])[1][-1, np.ravel(row["answers"])].argmax()
            for row in store.tokens.take(kept).to_pylist()
        ]
        right = np.equal(own, saved["answer"])
        assert result.summary["accuracy"][seed].as_py() == pytest.approx(right.mean())
        lens, probe = (np.array(saved[f"{r}_of_{role}"].to_pylist()) for r in ("lens", "probe"))
        np.testing.assert_array_equal(lens[:, -1], own)
        np.testing.assert_array_equal(lens[:, 1], at(tailrace.lens(store), 2, "prediction")[kept])
        np.testing.assert_array_equal(probe[:, 1], at(tailrace.probe(store), 2, "prediction"))
    assert len(set(zip(saved["fact"].to_pylist(), saved["fold"].to_pylist(), strict=True))) == 35
    assert result.path == str(out / "report.html")
    assert len(csv.read_csv(out / "numbers.csv")) == len(result.numbers)


def test_the_predictions_alone_rebuild_every_file(done, tmp_path, capsys):
    shutil.copy(done[0] / "predictions.parquet", tmp_path)
    assert main(["report", str(tmp_path), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["report"] == str(tmp_path / "report.html")
    assert printed["summary"] == done[1].summary.to_pylist()
    rebuilt = files(tmp_path)
    assert rebuilt == files(done[0])
    assert sum(content.startswith(b"\x89PNG") for content in rebuilt.values()) == 6
    assert sum(content.startswith(b"%PDF") for content in rebuilt.values()) == 6


def test_a_rerun_loads_no_model_and_fits_nothing(checkpoint, done, tmp_path, monkeypatch, undrawn):
    out = shutil.copytree(done[0], tmp_path / "copy")
    monkeypatch.setattr(Stage, "__init__", None)
    monkeypatch.setattr(ProbeFitter, "fit", None)
    again = tailrace.study(checkpoint(), checkpoint(seed=1), DATA, out, layers="1-2")
    assert again.numbers == done[1].numbers


def test_several_pairs_and_one_with_nothing_unlocked(done, tmp_path, capsys, undrawn):
    base, tuned = (str(done[0] / role) for role in ("base", "tuned"))
    assert main(["compare", base, tuned, str(tmp_path / "both"), "--pair", base, base]) == 0
    assert "report.html" in capsys.readouterr().out
    alone = tailrace.compare(base, base, tmp_path / "alone")
    assert not any("unlocked" in name for name in alone.summary["measure"].to_pylist())
    merged = tailrace.report([done[0], tmp_path / "alone"], tmp_path / "merged")
    assert files(tmp_path / "merged") == files(tmp_path / "both")
    assert len(merged.plot().axes) == 2 and "No item is unlocked" in Path(merged.path).read_text()

    before = files(tmp_path / "alone")
    with pytest.raises(tailrace.InputError, match="holds another report"):
        tailrace.compare(base, tuned, tmp_path / "alone")
    assert files(tmp_path / "alone") == before
    assert (
        tailrace.compare(base, tuned, tmp_path / "alone", overwrite=True).numbers == done[1].numbers
    )


def test_cloze_with_tuned_lenses_on_models_of_unequal_depth(checkpoint, tmp_path, undrawn):
    kinds = (["Apple", "Berry", "Corn"], ["Pear", "Fig", "Plum"])
    data = [{**item, "choices": kinds[i % 4 == 0]} for i, item in enumerate(questions(24))]
    text = [item["question"] for item in questions(30, seed=1)]
    shallow = checkpoint(num_hidden_layers=2)
    result = tailrace.study(checkpoint(), shallow, data, tmp_path, format="cloze", tuned_lens=text)
    sizes = dict(zip(*result.summary.select(["measure", "n"]).to_pydict().values(), strict=True))
    assert [sizes[f"base {r}, all"] for r in ("lens", "tuned lens", "probe")] == [18, 18, 24]
    assert [len(result.details[f"tuned_lens_of_{r}"][1]) for r in ("base", "tuned")] == [4, 2]
    assert "cannot read 6 of 24 items" in Path(result.path).read_text()
    assert "can read only 18 of the 24 items" in result.notes[0]


def test_a_study_runs_when_the_lens_can_read_no_item(checkpoint, tmp_path, undrawn):
    result = tailrace.study(
        checkpoint(), checkpoint(seed=1), questions(12), tmp_path, format="cloze"
    )
    assert not any("lens" in name for name in result.summary["measure"].to_pylist())


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (DATA[:60], {}, "70 and 60 items"),
        (DATA[::-1], {}, "item 0 differs"),
        ([{**DATA[0], "choices": DATA[0]["choices"][::-1]}, *DATA[1:]], {}, "order of choices"),
        ([{**DATA[0], "answer": "B"}, *DATA[1:]], {}, "item 0 differs in its answer"),
        (DATA, {"format": "cloze"}, "formats are"),
        (DATA, {"layers": "1-2"}, "own answers"),
        (DATA, {"tokens": [-2]}, "last token"),
        (DATA, {"layers": 4}, "before the last"),
    ],
)
def test_compare_refuses_stores_that_do_not_match(
    checkpoint, done, tmp_path, data, options, message
):
    other = tailrace.capture(checkpoint(), data, tmp_path / "other", **options)
    with pytest.raises((tailrace.InputError, tailrace.StoreError), match=message):
        tailrace.compare(done[0] / "base", other, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_mistakes_are_found_before_any_capture(checkpoint, tmp_path):
    short = checkpoint(max_position_embeddings=16)
    for tuned, data, options, message in [
        (tmp_path / "absent", DATA, {}, "absent"),
        (short, DATA, {}, "16"),
        (checkpoint(), ["plain", "text"], {}, "questions with choices"),
        (checkpoint(), [{**DATA[0], "answer": None, "Gold": "A"}], {}, "answer-column.*Gold"),
        (checkpoint(), DATA[:4], {}, "5 folds need"),
        (checkpoint(), DATA, {"group": "topic"}, "no column 'topic'"),
        (checkpoint(), DATA, {"layers": "4"}, "before the last"),
        (checkpoint(), DATA, {"pool": "mean"}, "last token"),
        (checkpoint(), DATA, {"tuned_lens": DATA[:9]}, "in the tuned lens's text"),
        (checkpoint(), DATA, {"revision": "main"}, "whose revision"),
    ]:
        with pytest.raises((tailrace.InputError, tailrace.ModelError), match=message):
            tailrace.study(checkpoint(), tuned, data, tmp_path / "out", **options)
        assert not (tmp_path / "out").exists()


def test_a_file_that_is_not_a_studys_is_refused(done, tmp_path):
    with pytest.raises(tailrace.InputError, match="there is no"):
        tailrace.report(tmp_path)
    with pytest.raises(tailrace.InputError, match="not a study's predictions"):
        tailrace.report(done[0] / "base" / "items.parquet", tmp_path)
    whole = (done[0] / "predictions.parquet").read_bytes()
    (tmp_path / "renamed.parquet").write_bytes(whole.replace(b'"depth": 4', b'"depth": 5'))
    with pytest.raises(tailrace.InputError, match="damaged"):
        tailrace.report(tmp_path / "renamed.parquet")
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(tailrace.InputError, match="holds another report"):
        tailrace.report(done[0], tmp_path)
