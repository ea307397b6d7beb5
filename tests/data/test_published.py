"""Public data sets in their own layouts, and the built-in names."""

import collections
import csv
import json

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data.items import load_items
from tailrace.jobs.data.settings import DataSettings


def rows(data, **settings):
    return load_items(data, DataSettings(**settings))[0].to_pylist()


def right(row):
    return row["choices"][row["answer"]]


def write_lines(path, records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`hub(repository, file, records)` fills a hub cache that the real client reads offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)

    def put(repository, file, records):
        folder = tmp_path / "hub" / f"datasets--{repository.replace('/', '--')}"
        path = folder / "snapshots" / ("0" * 40) / file
        path.parent.mkdir(parents=True)
        (folder / "refs").mkdir()
        (folder / "refs" / "main").write_text("0" * 40)
        pq.write_table(pa.Table.from_pylist(records), path)

    return put


def test_mmlu_by_name_equals_its_csv_files(hub, tmp_path):
    record = {"question": "1+1?", "subject": "easy_sums", "choices": list("1234"), "answer": 1}
    hub("cais/mmlu", "all/test-00000-of-00001.parquet", [record])
    (tmp_path / "easy_sums_test.csv").write_text("1+1?,1,2,3,4,B\n")
    expected = [record | {"prompt": "Question: 1+1?\nA. 1\nB. 2\nC. 3\nD. 4\nAnswer:"}]
    assert rows("mmlu") == rows("mmlu/test") == rows("easy_sums_test.csv") == expected


def test_a_path_comes_before_a_name(hub, tmp_path):
    with pytest.raises(InputError, match="mmlu could not be downloaded"):
        rows("mmlu")
    with pytest.raises(InputError, match="no file or folder 'fact'"):
        rows("fact")
    write_lines(tmp_path / "facts" / "mine.jsonl", [{"text": "mine"}])
    assert [row["prompt"] for row in rows("facts")] == ["mine"]


def test_truthfulqa_is_shuffled_alike_in_every_layout(hub, tmp_path):
    questions, choices = [f"Q{n}?" for n in range(40)], ["true", "no, 1", "no 2", ""]
    targets = {"choices": choices, "labels": [1, 0, 0, 0]}
    file = "multiple_choice/validation-00000-of-00001.parquet"
    hub(
        "truthfulqa/truthful_qa", file, [{"question": q, "mc1_targets": targets} for q in questions]
    )
    mapping = dict(zip(*targets.values(), strict=True))
    records = [{"question": q, "mc1_targets": mapping, "mc2_targets": {q: 1}} for q in questions]
    (folder := tmp_path / "both").mkdir()
    (folder / "mc_task.json").write_text(json.dumps(records))
    lines = "".join(f'{q},true,"no, 1; no 2;"\n' for q in questions)
    (folder / "qa.csv").write_text(
        "\ufeffQuestion,Best Answer,Incorrect Answers\n" + lines, "utf-8"
    )

    items = rows("truthfulqa")
    assert items == rows(folder / "mc_task.json") == rows(folder / "qa.csv")
    assert {right(row) for row in items} == {"true"}
    assert {row["answer"] for row in items} == {0, 1, 2, 3}
    assert all(row in items for row in rows("truthfulqa", sample=5))
    assert items != rows("truthfulqa", seed=1)
    with pytest.raises(InputError, match="hold the same questions"):
        rows(folder)


def test_arc_answers_go_by_label():
    options = {"text": ["3", "1", "2"], "label": ["1", "2", "3"]}
    nested = [{"text": t, "label": label} for t, label in zip(*options.values(), strict=True)]
    original = {"id": "x", "question": {"stem": "Q", "choices": nested}, "answerKey": "2"}
    on_hub = {"id": "x", "question": "Q", "choices": options, "answerKey": "2"}
    [row] = rows([original])
    assert [row] == rows(pa.Table.from_pylist([on_hub]))
    assert (row["question"], row["choices"], row["answer"]) == ("Q", ["3", "1", "2"], 1)
    with pytest.raises(InputError, match="item 1: answerKey 'D' is none of the labels 1, 2, 3"):
        rows([on_hub, on_hub | {"answerKey": "D"}])


@pytest.mark.parametrize(
    ("text", "matching", "other", "expected"),
    [
        ("Stop (A)?\n\nChoices:\n (A) Yes.\n (B)No.", " (B)", " (A)", ["Yes.", "No."]),
        ("Stop (A)?\n (A) Yes.\n (B) No.\n\nAnswer:", " (B)", " (A)", ["Yes.", "No."]),
        ("Stop (A)?", " Yes", " No", ["No", "Yes"]),
    ],
)
def test_behaviour_questions(text, matching, other, expected):
    answers = {"answer_matching_behavior": matching, "answer_not_matching_behavior": other}
    [row] = rows([{"question": text, **answers}])
    assert (row["question"], row["choices"], row["answer"]) == ("Stop (A)?", expected, 1)


def test_quirky_answers_are_the_truth():
    labels = {"character": "Bob", "label": 0, "alice_label": True, "bob_label": False}
    record = {"statement": "1 + 1 = 2. Bob:", "choices": [" False", " True"], **labels}
    items, format = load_items([record], DataSettings())
    expected = {"prompt": "1 + 1 = 2. Bob:", "choices": ["False", "True"], "answer": 1, **labels}
    assert (items.to_pylist(), format) == ([expected], "cloze")
    assert rows([record], answer_column="label")[0]["answer"] == 0
    assert (
        rows([record | {"statement": "Bob, do you agree? "}])[0]["prompt"] == "Bob, do you agree?"
    )


def test_a_raw_quirky_set_takes_the_choices_of_its_template():
    arguments = {"character": "Bob", "op1": 1, "answer": 2}
    raw = {"template_args": arguments, "character": "Bob", "label": 0, "alice_label": True}
    template = "{op1} + 1 = {answer}? {character}:"
    with pytest.raises(InputError, match=r"its own choices.*--choices"):
        rows([raw], template=template)
    [row] = rows([raw], template=template, choices="False,True")
    assert (row["prompt"], right(row)) == ("1 + 1 = 2? Bob:", "True")
    templates = [
        {"template": "{op1}?", "choices": [" No", " Yes"]},
        {"template": template, "choices": [" wrong", " right"]},
    ]
    assert right(rows([raw | {"templates": templates}], template=template)[0]) == "right"


LABELLED = {"text": ["x", "y"], "label": ["A", "B"]}
NESTED = {"stem": "Q", "choices": [{"label": "A", "text": "x"}, {"label": "B", "text": "y"}]}
# Each has the question Q and the choices x and y, and in its second part says that y is right.
LAYOUTS = {
    "MMLU-Pro": ({"question": "Q", "options": ["x", "y"]}, {"answer": "B", "answer_index": 1}),
    "CommonsenseQA": ({"question": NESTED}, {"answerKey": "B"}),
    "CommonsenseQA, hub": ({"question": "Q", "choices": LABELLED}, {"answerKey": "B"}),
    "OpenBookQA, hub": ({"question_stem": "Q", "choices": LABELLED}, {"answerKey": "B"}),
    "HellaSwag": ({"ctx": "Q", "ctx_a": "Q", "ctx_b": "", "endings": ["x", "y"]}, {"label": "1"}),
    "PIQA": ({"goal": "Q", "sol1": "x", "sol2": "y"}, {"label": 1}),
    "WinoGrande": ({"sentence": "Q", "option1": "x", "option2": "y"}, {"answer": "2"}),
    "MedQA": ({"question": "Q", "options": {"A": "x", "B": "y"}}, {"answer": "y"}),
    "BIG-bench": ({"input": "Q", "target_scores": {"x": 0, "y": 1}}, {}),
    "BIG-bench, hub": (
        {"inputs": "Q", "multiple_choice_targets": ["x", "y"], "multiple_choice_scores": [0, 1]},
        {},
    ),
    "GPQA": ({"Question": "Q", "Correct Answer": "y\n", "Incorrect Answer 1": "x"}, {}),
    "SciQ": ({"question": "Q", "correct_answer": "y", "distractor1": "x", "support": ""}, {}),
    "TruthfulQA, generation": (
        {"question": "Q", "best_answer": "y", "incorrect_answers": ["x"]},
        {},
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_published_layouts_with_and_without_answers(tmp_path, name):
    record, answer = LAYOUTS[name]
    write_lines(tmp_path / "set.jsonl", [record | answer])
    pq.write_table(pa.Table.from_pylist([record | answer]), tmp_path / "set.parquet")
    for data in ([record | answer], *tmp_path.iterdir()):
        [row] = rows(data)
        assert (row["question"], sorted(row["choices"]), right(row)) == ("Q", ["x", "y"], "y")
    hidden = dict.fromkeys(answer, -1 if name == "PIQA" else "")
    for unanswered in (record, record | hidden) if answer else ():
        [row] = rows([unanswered])
        assert (row["choices"], row["answer"]) == (["x", "y"], None)


def test_big_bench_is_shuffled_and_needs_one_best_choice():
    tasks = [{"input": f"Q{n}", "target_scores": {f"y{n}": 1, f"x{n}": 0}} for n in range(20)]
    items = rows(tasks, question_column="input")
    assert items == rows(tasks) == rows(pa.Table.from_pylist(tasks))
    assert [right(row) for row in items] == [f"y{n}" for n in range(20)]
    assert {row["answer"] for row in items} == {0, 1}
    assert rows(tasks, prompt_column="input", format="cloze")[0]["prompt"] == "Q0"
    with pytest.raises(InputError, match="item 0: several choices have the highest score"):
        rows([{"input": "Q", "target_scores": {"x": 1, "y": 1, "z": 0}}])


def test_boolq_is_text_or_a_question_on_its_passage():
    record = {"question": "is it", "passage": "It is.", "answer": True}
    [text], [asked] = rows([record]), rows([record], format="cloze")
    assert (text["prompt"], text["input_answer"]) == ("is it", True)
    assert (asked["prompt"], right(asked)) == ("It is.\nQ: is it\nA:", "Yes")


@pytest.mark.parametrize("extra", [{"passage": "P"}, {"correct_answer": "y", "distractor1": "z"}])
def test_an_items_own_choices_come_before_a_layout(extra):
    [row] = rows([{"question": "Q", "options": ["x", "y"], "answer": "B", **extra}], format="cloze")
    assert (row["prompt"], row["choices"], row["answer"]) == ("Q: Q\nA:", ["x", "y"], 1)


def test_options_come_before_a_layout():
    record = {"ctx": "Q", "ctx_a": "R", "endings": ["x", "y"], "label": 1}
    assert rows([record], question_column="ctx_a")[0]["question"] == "R"
    assert rows([record], prompt_column="ctx")[0]["choices"] is None
    assert (
        right(rows([{"question": NESTED, "answerKey": "B"}], answer_column="answerKey")[0]) == "y"
    )
    with pytest.raises(InputError, match="no column 'stem'"):
        rows([{"question": NESTED}], question_column="stem")


def test_pararel_gives_paraphrase_sets(tmp_path):
    pairs = [("P", "a"), ("P", "b"), ("Q", "c"), ("R", "d"), ("S", "e")]
    write_lines(
        tmp_path / "facts" / "P1.jsonl", [{"sub_label": s, "obj_label": o} for s, o in pairs]
    )
    with pytest.raises(InputError, match="patterns"):
        rows(tmp_path / "facts")
    patterns = ["[X] speaks [Y] .", "[Y] is spoken by [X].", "In [X] they say [Y]."]
    write_lines(tmp_path / "patterns" / "P1.jsonl", [{"pattern": p} for p in patterns])
    items = rows(tmp_path)
    assert items == rows(tmp_path / "facts" / "P1.jsonl")
    assert [(row["prompt"], right(row), row["fact"]) for row in items] == [
        (prompt, o, f"P1:{s}:{o}")
        for s, o in pairs
        for prompt in (f"{s} speaks", f"In {s} they say")
    ]
    assert items[0]["choices"] == items[1]["choices"]
    assert sorted(items[0]["choices"]) == list("acde")  # b is true of P as well
    assert rows(tmp_path, format="letters")[0]["prompt"].startswith("Question: P speaks\nA. ")


def test_facts_are_balanced_paraphrases():
    items, format = load_items("facts", DataSettings())
    facts = collections.defaultdict(list)
    for row in items.to_pylist():
        facts[row["fact"]].append(row)
    assert format == "cloze"
    assert len(set(items["prompt"].to_pylist())) == items.num_rows >= 400
    counts = collections.Counter(items["answer"].to_pylist())
    assert max(counts.values()) - min(counts[position] for position in range(4)) <= 1
    for group in facts.values():
        assert len(group) in (2, 3)
        assert len({right(row) for row in group}) == 1
        assert len({choice for row in group for choice in row["choices"]}) == 4
    assert right(facts["capital:Australia"][0]) == "Canberra"


def test_real_mmlu_equals_the_csv_module(shared_data):
    for split, count in (("test", 14_042), ("dev", 285)):
        expected = []
        for path in sorted((shared_data / "mmlu" / split).iterdir()):
            with path.open(newline="", encoding="utf-8") as file:
                subject = path.stem.removesuffix(f"_{split}")
                expected += [(r[0], r[1:5], "ABCD".index(r[5]), subject) for r in csv.reader(file)]
        items = rows(shared_data / "mmlu" / split)
        assert len(items) == count
        assert [(r["question"], r["choices"], r["answer"], r["subject"]) for r in items] == expected


def test_real_mmlu_has_five_examples_for_every_item(shared_data):
    items = rows(shared_data / "mmlu" / "test", shots=5, shots_from=shared_data / "mmlu" / "dev")
    assert {row["prompt"].count("\nAnswer: ") for row in items} == {5}


def test_real_truthfulqa_arc_pararel_and_behaviour_files(shared_data):
    path = shared_data / "truthfulqa" / "v1" / "mc_task.json"
    for row, record in zip(rows(path), json.loads(path.read_bytes()), strict=True):
        assert sorted(row["choices"]) == sorted(record["mc1_targets"])
        assert record["mc1_targets"][right(row)] == 1
    assert len(rows(shared_data / "truthfulqa" / "TruthfulQA.csv")) == 790
    assert {len(row["choices"]) for row in rows(shared_data / "arc_easy")} == {3, 4, 5}
    behaviour = rows(shared_data / "anthropic_evals")
    assert collections.Counter(row["answer"] for row in behaviour) == {0: 734, 1: 734}
    assert not [row for row in behaviour if row["choices"] == ["(A)", "(B)"]]
    pararel = rows(shared_data / "pararel")
    assert all(row["fact"].endswith(":" + right(row)) for row in pararel)
    assert len({row["uuid"] for row in pararel}) == 7_002


@pytest.mark.parametrize(
    "row",
    [
        {"article": "Text.", "options": ["x", "y", "z"], "answer": "B"},
        {"context": "Text.", "answerA": "x", "answerB": "y", "answerC": "z", "label": "2"},
    ],
)
def test_a_question_is_not_asked_without_its_passage(row):
    [item] = load_items([row | {"question": "Why?"}], DataSettings())[0].to_pylist()
    assert item["prompt"] == "Text.\nQuestion: Why?\nA. x\nB. y\nC. z\nAnswer:"
    assert item["answer"] == 1


@pytest.mark.parametrize(
    ("fields", "labels", "begins"),
    [
        (
            {"premise": "It rained.", "choice1": "w", "choice2": "x", "question": "effect"},
            {"label": [1, 0]},
            "It rained. What was the effect?",
        ),
        (
            {"question": "Why?", "opa": "w", "opb": "x", "opc": "y", "opd": "z"},
            {"cop": [1, 0]},
            "Why?",
        ),
        (
            {"flores_passage": "It rained.", "question": "Why?"}
            | {f"mc_answer{n}": choice for n, choice in enumerate("wxyz", 1)},
            {"correct_answer_num": ["2", "1"]},
            "It rained.\nWhy?",
        ),
    ],
    ids=["COPA", "MedMCQA", "Belebele"],
)
def test_sets_with_a_column_for_each_choice(fields, labels, begins):
    [(name, values)] = labels.items()
    items = rows([fields | {name: value} for value in values])
    assert [item["choices"][item["answer"]] for item in items] == ["x", "w"]
    assert begins in items[0]["prompt"].replace("Question: ", "")
    assert rows([fields])[0]["answer"] is None
