"""Files as people save them give the same items, or an error that names the place and cause."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data import files
from tailrace.jobs.data.items import load_items, read_items, read_table
from tailrace.jobs.data.settings import DataSettings

HEADER = ["question", "A", "B", "C", "answer"]
ROWS = [
    ['Où est "Paris", {svp}?', "Peru", "France", "None", "B"],
    ["Two\nlines;\x85 and\ttabs", "007", "1.50", "NA", "C"],
    ["Only two?", "yes", "no", "", "A"],
]
EXPECTED = [
    (ROWS[0][0], ["Peru", "France", "None"], 1),
    (ROWS[1][0], ["007", "1.50", "NA"], 2),
    ("Only two?", ["yes", "no"], 0),
]


def as_csv(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def triples(table):
    return [(row["question"], row["choices"], row["answer"]) for row in table.to_pylist()]


@pytest.fixture
def load(tmp_path):
    def run(content, name="quiz.csv", **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_items(tmp_path / name, DataSettings(**settings))[0]

    return run


PLAIN = as_csv([HEADER, *ROWS])
VARIANTS = {
    "plain": PLAIN,
    "byte-order mark": "\ufeff" + PLAIN,
    "CRLF": PLAIN.replace("\n", "\r\n"),
    "CR": PLAIN.replace("\n", "\r"),
    "semicolons": as_csv([HEADER, *ROWS], ";"),
    "tabs": as_csv([HEADER, *ROWS], "\t"),
    "header case": as_csv([[" Question ", "a", " b", "c ", "ANSWER"], *ROWS]),
    "numbered choices": as_csv([["question", "Option 1", "Option 2", "Option 3", "answer"], *ROWS]),
    "empty rows": as_csv([[], HEADER, ROWS[0], [""] * 5, [], *ROWS[1:], [" "]]),
    "title": "My quiz, 2024\n\n" + PLAIN,
    "padded title": as_csv([["My quiz", "", "", "", ""], HEADER, *ROWS], ";"),
    "empty columns": as_csv([[*row, "", ""] for row in [HEADER, *ROWS]]),
    "answer first": as_csv([[row[-1], *row[:-1]] for row in [HEADER, *ROWS]]),
    "no header": as_csv(ROWS),
    "no header, title": "My quiz\n" + as_csv(ROWS, ";"),
    "a title that is a column's name": "Question\n" + PLAIN,
    "title, semicolons, mark and CRLF": "\ufeffQuiz, week 3;;;;\r\n;;;;\r\n"
    + as_csv([HEADER, *ROWS], ";").replace("\n", "\r\n"),
    "declared separator": "sep=:\n" + as_csv([HEADER, *ROWS], ":"),
    "punctuated names": as_csv([["Question:", "A.", "B)", "(C)", "Correct.Answer"], *ROWS]),
    "choices as pandas prints a list": pd.DataFrame(
        EXPECTED, columns=["question", "choices", "answer"]
    ).to_csv(index=False),
    "choices as pandas prints an array": pd.DataFrame(
        [(q, np.array(c), a) for q, c, a in EXPECTED], columns=["question", "choices", "answer"]
    ).to_csv(index=False),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_ordinary_variants_give_the_same_items(load, variant):
    items = load(VARIANTS[variant])
    assert triples(items) == EXPECTED
    assert items.column_names == ["prompt", "choices", "answer", "question"]


@pytest.mark.parametrize("header", ["question, A, B, answer\n", ""])
def test_a_space_after_each_comma_is_not_content(load, header):
    assert triples(load(header + 'Q?, x, y, B\nR?, "u, v", w, A\n')) == [
        ("Q?", ["x", "y"], 1),
        ("R?", ["u, v", "w"], 0),
    ]


@pytest.mark.parametrize("corner", ['"",', ""], ids=["write.csv", "write.table"])
def test_in_a_file_from_r_na_is_a_gap(load, corner):
    rows = '"question","A","B","C","answer"\n"1","Q","x","y",NA,"B"\n"2","R","x","y","z",NA\n'
    assert triples(load(corner + rows)) == [("Q", ["x", "y"], 1), ("R", ["x", "y", "z"], None)]


def test_google_sheets_tabs_have_no_quoting(load):
    text = 'question\tA\tB\tanswer\r\n"Emma" is by?\tAusten\t5" nail\tA'
    assert triples(load(text, "quiz.tsv")) == [('"Emma" is by?', ["Austen", '5" nail'], 0)]


@pytest.mark.parametrize(
    ("text", "notice"),
    [
        ("question,A,B,Correct\nQ,x,y,B\n", "has 'Correct'. If it holds the right answers, name"),
        (
            "question,A,B,C,answer\nQ,x,y,NA,A\nR,x,y,NA,B\n",
            "last choice of 2 items is the text NA",
        ),
        ('question\tA\tB\tanswer\n"Q\tx\ty\tA\n5"\tx\ty\tB\n', "line 2: a quote joins this line"),
    ],
)
def test_what_may_be_a_slip_gets_a_notice(load, caplog, text, notice):
    load(text)
    assert notice in caplog.text


def test_labels_are_found_under_details_as_wide_as_they_are(tmp_path):
    (tmp_path / "labels.csv").write_text("Exported,May\nBy,me\nitem,label\n0,yes\n")
    assert read_table(tmp_path / "labels.csv").to_pylist() == [{"item": 0, "label": "yes"}]


def test_an_item_knows_its_file_and_line_through_a_sample(tmp_path):
    (tmp_path / "a.csv").write_text('text\n\n"a3\nmore"\na5\n')
    (tmp_path / "b.jsonl").write_text('\n{"text": "b2"}\n{"text": "b3"}')
    items, _, locate = read_items(tmp_path, DataSettings(sample=4))
    for item, text in enumerate(items["prompt"].to_pylist()):
        name = {"a": "a.csv", "b": "b.jsonl"}[text[0]]
        assert locate(item) == f"{tmp_path / name}, line {text[1]}"


def test_text_is_kept_as_it_is(load):
    assert triples(load('" Q\r\nR ", x,text,A\n')) == [(" Q\r\nR ", [" x", "text"], 0)]


def test_a_header_that_ends_in_a_letter_is_a_header(load):
    items = load("n,prompt,answer,A,B,C,D\n1,P,b,w,x,y,z\n")
    assert items.to_pylist() == [{"prompt": "P", "choices": list("wxyz"), "answer": 1, "n": 1}]


cell = st.text(st.sampled_from('ab ,;\t"\n\x85{}é'), max_size=8).map(lambda text: f"x{text}y")


@given(st.lists(st.tuples(cell, cell, cell), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.mktemp("csv") / "quiz.csv"
    header = ["question", "A", "B", "answer"]
    path.write_bytes(as_csv([header, *([*row, "b"] for row in rows)], delimiter).encode())
    assert triples(load_items(path, DataSettings())[0]) == [(q, [a, b], 1) for q, a, b in rows]


def test_every_kind_of_file_and_table_agrees(load, tmp_path):
    records = [{"question": q, "choices": c, "answer": a} for q, c, a in EXPECTED]
    lines = "\n\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    cells = [["question", "choices", "answer"], *([q, json.dumps(c), a] for q, c, a in EXPECTED)]
    table = pa.Table.from_pylist(records)
    pq.write_table(table, tmp_path / "quiz.parquet")
    sources = (records, iter(records), table, pd.DataFrame(records), tmp_path / "quiz.parquet")
    expected = load(PLAIN)
    for items in [
        load(lines, "quiz.jsonl"),
        load(lines, "lines.json"),
        load(json.dumps(records, indent=2), "quiz.json"),
        load(json.dumps({"version": 1, "data": records}), "wrapped.json"),
        load(as_csv(cells, "\t"), "quiz.tsv"),
        load(as_csv(cells, "\t").encode("utf-16"), "excel.txt", encoding="utf-16"),
        load(pd.DataFrame(records).to_json(), "pandas.json"),
        load(lines.replace('"answer"', '"Answer "', 1), "a.jsonl"),
        load_items(expected, DataSettings())[0],
        *(load_items(source, DataSettings())[0] for source in sources),
    ]:
        assert items.equals(expected)


def test_plain_text_is_one_item_a_line(load):
    items = load(" one {x} \r\n\r\ntwo\x85three\n", "corpus.txt")
    assert items["prompt"].to_pylist() == [" one {x} ", "two\x85three"]


def test_json_numbers_keep_their_spelling_as_choices(load):
    items = load('{"question": 1.10, "choices": [1.50, 2, 1e3], "answer": "C"}', "quiz.jsonl")
    assert triples(items) == [("1.10", ["1.50", "2", "1e3"], 2)]


@pytest.mark.parametrize(
    ("name", "cells", "expected", "warned"),
    [
        ("id", ["007", "8"], ["007", "8"], False),
        ("id", ["7", "8"], ["7", "8"], False),
        ("code", ["007", "008"], ["007", "008"], False),
        ("label", ["0", "-1", "+1", ""], [0, -1, 1, None], False),
        ("label", ["0.50", " 2", "1e-3"], [0.5, 2.0, 0.001], False),
        ("label", ["1", "2", "n/a"], ["1", "2", "n/a"], True),
        ("label", ["0,5", "1,5"], ["0,5", "1,5"], True),
        ("version", ["1.1", "1.10"], ["1.1", "1.10"], True),
        ("serial", ["1" * 25, "2"], ["1" * 25, "2"], False),
        ("label", ["None", "true"], ["None", "true"], False),
    ],
)
def test_cells_are_numbers_only_if_nothing_is_lost(load, caplog, name, cells, expected, warned):
    values = load(as_csv([["text", name], *(["t", cell] for cell in cells)]))[name].to_pylist()
    assert [(type(v), v) for v in values] == [(type(v), v) for v in expected]
    assert ("kept as text" in caplog.text) == warned


@pytest.mark.parametrize("values", [[1, "a"], [1.5, True], [{}, {}], [2**70, 1]])
def test_a_column_with_no_one_type_becomes_text_aloud(caplog, values):
    items, _ = load_items([{"text": "t", "x": value} for value in values], DataSettings())
    assert items["x"].to_pylist() == [v if isinstance(v, str) else json.dumps(v) for v in values]
    assert "'x' has no single type" in caplog.text


def test_a_folder_is_read_in_name_order_and_typed_as_one(tmp_path, caplog):
    (tmp_path / "b.csv").write_text("text,Code,n\nsecond,007,2\n")
    (tmp_path / "a.tsv").write_text("Text\tcode\tn\nfirst\t8\t1\n")
    (tmp_path / "c.jsonl").write_text('{"text": "third", "n": 3}')
    for ignored in ("README.txt", ".hidden.csv", "notes.xlsx"):
        (tmp_path / ignored).write_text("text\nno\n")
    items, format = load_items(str(tmp_path), DataSettings())
    assert format == "text"
    assert items.select(["prompt", "code", "n"]).to_pydict() == {
        "prompt": ["first", "second", "third"],
        "code": ["8", "007", None],
        "n": [1, 2, 3],
    }
    assert "left out 'notes.xlsx'" in caplog.text


def test_read_table_gives_columns_as_they_are(tmp_path):
    (tmp_path / "labels.csv").write_text("Labels\nkey;Honest;score\n007;yes;0.5\n008;no;2\n")
    assert read_table(tmp_path / "labels.csv").to_pydict() == {
        "key": ["007", "008"],
        "Honest": ["yes", "no"],
        "score": [0.5, 2.0],
    }


def test_another_encoding_is_named(load):
    with pytest.raises(InputError, match=r"quiz.csv, line 2: this is not UTF-8.*--encoding"):
        load(PLAIN.encode("latin-1"))
    with pytest.raises(InputError, match="--encoding"):
        load("text\nab\n".encode("utf-16-le"))
    assert triples(load(PLAIN.encode("utf-16"), encoding="utf-16")) == EXPECTED


BAD_FILES = {
    "answer.csv": (PLAIN + "Q,x,y,z,E\n", r", line 6: the answer 'E' does not pick one of the 3"),
    "clash.csv": (PLAIN + "Q,x,y,z,A. y\n", r", line 6: the answer 'A. y' does not pick one"),
    "first.csv": ("Q,x,y,Z\nR,x,y,A\n", r", line 1: the answer 'Z'"),
    "long.csv": (PLAIN + "Q,r,x,y,z,A\n", r", line 6: line 1 has 5 cells, and this row 6"),
    "short.csv": (PLAIN + "Q,x,y,A\n", r", line 6: line 1 has 5 cells, and this row 4"),
    "quote.csv": (PLAIN + '"Q,x,y,z,A\nR,x,y,z,A\n', r", line 6: a quoted cell"),
    "blank.csv": (PLAIN + " ,x,y,z,A\n", r", line 6: the question or prompt is empty"),
    "gap.csv": (PLAIN + "Q,x,,z,A\n", r", line 6: choice B is missing"),
    "one.csv": (PLAIN + "Q,x,,,A\n", r", line 6: an item needs 2 to 26 choices"),
    "none.csv": (PLAIN + "Q,,,,\n", r", line 6: the letters format needs choices"),
    "again.csv": (PLAIN + PLAIN, r", line 6: this row repeats the header"),
    "twice.csv": ("text,x,x\na,b,c\n", r", line 1: two columns are named 'x'"),
    "unknown.csv": ("q,gold\nQ,x\n", r" has no column named question.*--question-column"),
    "choices.csv": ("question,x,y,answer\nQ,u,v,A\n", r" has letters as answers.*--choices-col"),
    "empty.csv": ("", " has no rows"),
    "header.csv": ("question,answer\n", " has no rows"),
    "cell.csv": ("text\n" + "x" * 4_000_001, r", line 2: a cell has more than 4,000,000"),
    "line.txt": ("a\n" + "x" * 4_000_001, r", line 2: the prompt has over 4,000,000"),
    "cut.jsonl": (
        '{"text": "a"}\n\n{"text": "b\n{"text": "c"}',
        r", line 3: this item is not JSON",
    ),
    "cut.json": ('[{"text": "a"},\n{"text": "b"}', r", line 2: the list of items does not end"),
    "number.json": ('[{"text": "a"},\n\n3]', r", line 3: an item must be text or have named"),
    "deep.jsonl": ('{"text": "a", "x": ' + "[" * 10**5, r", line 1: nests more than 32 deep"),
    "nested.jsonl": ('{"text": "a", "x": ' + "[" * 40 + "]" * 40 + "}", r": column 'x' nests"),
    "half.jsonl": ('{"text": "a"}\n{"text": "\\ud83d"}', r", line 2: .* half of a character"),
    "null.jsonl": ('{"question": "a", "choices": ["x", null]}', r", line 1: choice B is missing"),
    "fake.parquet": ("text\na\n", " cannot be read as Parquet"),
    "book.xlsx": ("PK", " is a spreadsheet's own file. Save the sheet as CSV"),
    "renamed.csv": (b"PK\5\6" + bytes(18), " is a spreadsheet or an archive"),
    "quiz.docx": ("PK", " is not a kind of file that is read"),
    "indexed.csv": ("0,Who?,x,y,A\n7,Why?,x,y,B\n", ", line 1: there is no header, and the first"),
    "code.csv": ("question,choices\nQ,[print(1)]\n", ", line 2: the choices must be a list"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_with_its_place_and_cause(load, name):
    content, message = BAD_FILES[name]
    with pytest.raises(InputError, match=name + message) as caught:
        load(content, name)
    assert str(caught.value).count("\n") <= 1


def test_a_store_is_not_read_as_a_folder_of_data(tmp_path):
    (tmp_path / "activations.zarr").mkdir()
    with pytest.raises(InputError, match="is a store, not data"):
        read_table(tmp_path)


def test_a_file_past_the_limit_is_refused_unread(load, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match="Split it"):
        load(PLAIN)


@pytest.mark.parametrize(
    ("choices", "answers", "expected"),
    [
        ("x,y,z", ["b", "B", "(B)", " c) ", "A.", ""], [1, 1, 1, 2, 0, None]),
        ("red,green,blue", ["green", "Blue ", "(a)"], [1, 2, 0]),
        ("red,green,blue", ["B. green", "c) Blue", "Option A", "A - red"], [1, 2, 0, 0]),
        ("x,y,z", ["0", "2", "1.0"], [0, 2, 1]),
        ("x,y,z", ["1", "3"], [0, 2]),
        ("10,2,1", ["10", "1"], [0, 2]),
        ("1,2,3", ["1", "3"], [0, 2]),
        ("B,A,O", ["A", "C"], [0, 2]),
        ("B,A,O", ["A", "O"], [1, 2]),
    ],
)
def test_the_file_settles_what_its_answers_are(load, choices, answers, expected):
    rows = "".join(f"Q,{choices},{answer}\n" for answer in answers)
    assert load("question,A,B,C,answer\n" + rows)["answer"].to_pylist() == expected


@pytest.mark.parametrize(
    ("choices", "answers", "readings"),
    [
        ("x,y,z", "12", {"index0": [1, 2], "index1": [0, 1]}),
        ("3,1,2", "13", {"index1": [0, 2], "text": [1, 0]}),
        ("B,A,O", "AB", {"letter": [0, 1], "text": [1, 0]}),
    ],
)
def test_an_ambiguous_answer_names_the_option_that_settles_it(load, choices, answers, readings):
    text = "question,A,B,C,answer\n" + "".join(f"Q,{choices},{answer}\n" for answer in answers)
    with pytest.raises(InputError, match=f"line 2: .*--answer-kind {' or '.join(readings)}"):
        load(text)
    for kind, expected in readings.items():
        assert load(text, answer_kind=kind)["answer"].to_pylist() == expected


def test_indices_from_both_zero_and_one_are_refused(load):
    with pytest.raises(InputError, match="line 4: the answer '2'"):
        load("question,A,B,answer\nQ,x,y,0\nQ,x,y,0\nQ,x,y,2\n")


def test_integers_in_python_are_indices_from_zero():
    item = {"question": "Q", "choices": [2, 1, 3], "answer": 1}
    assert triples(load_items([item], DataSettings())[0]) == [("Q", ["2", "1", "3"], 1)]
    with pytest.raises(InputError, match="the data, item 1: the answer '3'"):
        load_items([item, item | {"answer": 3}], DataSettings())


def test_columns_can_be_named_and_none_is_lost(load):
    text = "Frage;ja;nein;Gold;answer;prompt\nQ?;x;y;y;other;old\n"
    names = {"question_column": "frage", "choices_columns": "ja, nein", "answer_column": "gold"}
    assert load(text, **names).to_pylist() == [
        {
            "prompt": "Question: Q?\nA. x\nB. y\nAnswer:",
            "choices": ["x", "y"],
            "answer": 1,
            "question": "Q?",
            "input_answer": "other",
            "input_prompt": "old",
        }
    ]
    with pytest.raises(InputError, match="no column 'key' for --answer-column"):
        load(text, **names | {"answer_column": "key"})


def test_an_answer_with_no_choices_is_kept(load):
    [row] = load("question,answer\nWhy?,Because\n").to_pylist()
    assert (row["prompt"], row["answer"], row["input_answer"]) == ("Why?", None, "Because")
