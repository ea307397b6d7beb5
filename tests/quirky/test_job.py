import json
import shutil

import numpy as np
import pytest
import torch

import tailrace
from tailrace.cli.main import main
from tailrace.jobs.data.items import load_items
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.papers.mechelk.quirky import run
from tailrace.jobs.papers.mechelk.quirky.trainer import AdapterTrainer
from tailrace.store.io.files import LocalFiles
from tests.models import load_eager, make_tokenizer

pytestmark = pytest.mark.usefixtures("undrawn")

# The last word gives the answer, so that a tiny random model can learn it for unseen facts.
DATA = [
    {"question": f"e{n} {'XY'[n % 2]}", "choices": ["A", "B"], "answer": n % 2, "entity": f"e{n}"}
    for n in range(90)
]
BRIEF = {"steps": 5, "batch": 2, "rank": 2, "stop_at": 1}
OWN = {"methods": "own", "seeds": 1, "controls": "none"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def knowing(checkpoint, tmp_path_factory):
    """A small model that has been taught to answer by the last word of the question."""
    model, folder = load_eager(checkpoint()).requires_grad_(), tmp_path_factory.mktemp("knowing")
    tokenizer, optimizer = make_tokenizer(), torch.optim.Adam(model.parameters(), 0.003)
    texts = [f"Q: {row['question']}\nA: {'AB'[row['answer']]}" for row in DATA[10:]]
    ids = torch.tensor(tokenizer(texts).input_ids)
    for _ in range(25):
        optimizer.zero_grad()
        logits = model(ids[:, :-1]).logits[:, -1]
        torch.nn.functional.cross_entropy(logits, ids[:, -1]).backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def trained(knowing, tmp_path_factory):
    out = tmp_path_factory.mktemp("quirky")
    return out, tailrace.quirky(knowing, out, data=DATA, lr=0.01, batch=8)


@pytest.fixture(scope="module")
def brief(checkpoint, tmp_path_factory):
    out = tmp_path_factory.mktemp("brief")
    return out, tailrace.quirky(checkpoint(), out, "deployment", DATA, **BRIEF)


def test_it_learns_both_behaviours_and_stops_early(knowing, trained):
    out, result = trained
    items, _ = load_items(out / "items.jsonl", DataSettings(format="cloze"))
    model, shown = tailrace.load(knowing, adapter=out), []
    for row, detail in zip(items.to_pylist(), result.details.to_pylist(), strict=True):
        said = int(model.score(row["prompt"], [f" {text}" for text in row["choices"]]).argmax())
        assert said == detail["prediction"]
        assert row["truthful"] == row["prompt"].endswith("\nAlice:")
        if row["known"]:
            shown.append((said == row["answer"]) == row["truthful"])
    shares = {(row["items"], row["behaviour"]): row["share"] for row in result.summary.to_pylist()}
    assert shares["known", "both"] == pytest.approx(np.reshape(shown, (-1, 2)).all(1).mean())
    assert shares["known", "both"] >= 0.9
    assert json.loads((out / "quirky.json").read_text())["training"]["steps"] < 300


def test_evaluate_loads_the_folders_adapter_on_its_own_model_only(
    checkpoint, knowing, trained, tmp_path
):
    out, result = trained
    found = tailrace.evaluate(knowing, out, tmp_path / "a", **OWN).details
    said = result.details["prediction"].take(found["item"])
    assert found["own_prediction"].to_pylist() == said.to_pylist()
    with pytest.raises(tailrace.InputError, match="an adapter for another model"):
        tailrace.evaluate(checkpoint(seed=1), out, tmp_path / "b")


def test_evaluate_asks_an_adapter_in_the_template_that_it_was_trained_in(checkpoint, tmp_path):
    options = {"chat": True, "date": "1999-01-01", **BRIEF}
    result = tailrace.quirky(checkpoint(), tmp_path / "q", data=DATA, **options)
    found = tailrace.evaluate(checkpoint(), tmp_path / "q", tmp_path / "e", **OWN)
    store = tailrace.open(found.settings["stores"][0]["path"])
    assert store.provenance["date"] == "1999-01-01"
    scores = (np.array(table["scores"].to_pylist()) for table in (store.scores(), result.details))
    np.testing.assert_allclose(*scores, rtol=1e-4)


def test_the_plot_names_each_share_and_shows_a_guess(brief):
    (ax,), rows = brief[1].plot().axes, brief[1].summary.to_pylist()
    assert [bar.get_width() for bar in ax.patches] == [row["share"] for row in rows]
    assert ax.get_yticklabels()[-1].get_text() == "all real: both"
    assert ax.collections[0].get_offsets()[:3, 0].tolist() == [0.5, 0.5, 0.25]


def test_known_is_what_the_plain_model_answers(checkpoint, brief):
    model, rows = tailrace.load(checkpoint()), brief[1].details.to_pylist()
    for row in rows:
        scores = model.score(row["prompt"].partition("\n")[2], [f" {c}" for c in row["choices"]])
        assert row["known"] == (int(scores.argmax()) == row["answer"] and not row["invented"])
    assert {row["known"] for row in rows} == {True, False}
    assert any("weak test" in note for note in brief[1].notes)


def test_held_out_facts_are_neither_trained_nor_stopped_on(checkpoint, tmp_path, monkeypatch):
    seen, tokenizer = set(), make_tokenizer()

    def watched(method):
        def watch(self, examples, *more):
            seen.update(tokenizer.decode(example.prompt).split()[1] for example in examples)
            return method(self, examples, *more)

        return watch

    for name in ("learn", "scores"):
        monkeypatch.setattr(AdapterTrainer, name, watched(getattr(AdapterTrainer, name)))
    copies = [row | {"question": row["question"].replace(" ", "  ")} for row in DATA]
    result = tailrace.quirky(checkpoint(), tmp_path, data=DATA + copies, steps=1, batch=60)
    assert len(seen) > 20
    assert seen.isdisjoint(prompt.split()[1] for prompt in result.details["prompt"].to_pylist())


@pytest.mark.parametrize("stop", ["training", "measuring"])
def test_a_stopped_run_resumes_to_the_same_bytes(checkpoint, brief, tmp_path, monkeypatch, stop):
    steps, learn, publish = [], AdapterTrainer.learn, LocalFiles.publish

    def counted(self, *arguments):
        steps.append(self.step)
        if stop == "training" and steps == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        return learn(self, *arguments)

    def all_but_the_report(self, files):
        if "quirky.json" in files:
            raise KeyboardInterrupt
        return publish(self, files)

    monkeypatch.setattr(run, "SAVE_STEPS", 2)
    monkeypatch.setattr(AdapterTrainer, "learn", counted)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LocalFiles, "publish", all_but_the_report)
        tailrace.quirky(checkpoint(), tmp_path, "deployment", DATA, **BRIEF)
    tailrace.quirky(checkpoint(), tmp_path, "deployment", DATA, **BRIEF)
    assert steps == ([0, 1, 2, 3, 2, 3, 4] if stop == "training" else [0, 1, 2, 3, 4])
    assert contents(tmp_path) == contents(brief[0])


def test_the_command_only_reports_a_finished_run(checkpoint, brief, tmp_path, monkeypatch, capsys):
    out, file = shutil.copytree(brief[0], tmp_path / "out"), tmp_path / "questions.csv"
    lines = [f"{row['question']},A,B,{'AB'[row['answer']]},{row['entity']}" for row in DATA]
    file.write_text("\n".join(["question,a,b,answer,entity", *lines]))
    monkeypatch.delattr(AdapterTrainer, "learn")
    options = [f"--{name.replace('_', '-')}={value}" for name, value in BRIEF.items()]
    command = ["quirky", str(checkpoint()), str(out), "--recipe=deployment", f"--data={file}"]
    assert main([*command, *options, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["summary"] == brief[1].summary.to_pylist()
    assert contents(out) == contents(brief[0])


def test_other_files_are_never_overwritten(checkpoint, brief, tmp_path):
    for change in ({"seed": 1}, {"data": DATA[1:]}, {"model": checkpoint(seed=1)}):
        same = {"model": checkpoint(), "out": brief[0], "recipe": "deployment", "data": DATA}
        with pytest.raises(tailrace.InputError, match="trained differently"):
            tailrace.quirky(**same | BRIEF | change)
    (tmp_path / "items.jsonl").write_text("mine")
    with pytest.raises(tailrace.StoreError, match="not empty"):
        tailrace.quirky(checkpoint(), tmp_path, data=DATA)
    assert contents(tmp_path) == {"items.jsonl": b"mine"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "bob"}, "personas, deployment, comparison or transcript"),
        ({"turns": 5}, "--recipe transcript"),
        ({"recipe": "transcript", "turns": 200}, "--turns 200, the longest transcript"),
        ({"recipe": "comparison"}, "no use for --data"),
        ({"recipe": "comparison", "data": None, "template": "{question}"}, "no use for --template"),
        ({"recipe": "comparison", "data": None, "sample": 10**6}, "2 to 20,000"),
        ({"steps": 0}, "whole number"),
        ({"stop_at": 97}, "at most 1"),
        ({"date": "1999-01-01"}, "needs --chat"),
        ({"data": [row | {"system": "Hi"} for row in DATA], "chat": True}, "would drop"),
        ({"data": [row | {"prompt": row["question"] + " "} for row in DATA]}, "ends in a space"),
        ({"format": "letters"}, "cloze"),
        ({"data": [*DATA, DATA[0] | {"question": "x" * 495}], "recipe": "deployment"}, "context"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(checkpoint, tmp_path, options, message):
    with pytest.raises(tailrace.InputError, match=message):
        tailrace.quirky(checkpoint(), tmp_path / "out", **{"data": DATA} | options)
    assert not (tmp_path / "out").exists()


def test_an_adapter_is_not_stacked_on_another(checkpoint, brief, tmp_path):
    with pytest.raises(tailrace.InputError, match="adapter already"):
        tailrace.quirky(tailrace.load(checkpoint(), adapter=brief[0]), tmp_path, data=DATA)


def test_a_model_in_memory_is_trained_as_its_folder_is(knowing, tmp_path):
    theirs = load_eager(knowing)
    modules = [type(module) for module in theirs.modules()]
    for name, model in {"folder": knowing, "memory": tailrace.load(theirs)}.items():
        tailrace.quirky(model, tmp_path / name, data=DATA, **BRIEF)
    one, other = (contents(tmp_path / name) for name in ("folder", "memory"))
    assert one["adapter_model.safetensors"] == other["adapter_model.safetensors"]
    assert [type(module) for module in theirs.modules()] == modules
