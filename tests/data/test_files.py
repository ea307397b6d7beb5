"""Files as people save them give the same items, or an error that names the place and cause."""

import csv
import datetime
import io
import json
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data.files import read_sheets
from tailrace.jobs.data.items import load_items, read_items, read_table, read_texts, whole_sheets
from tailrace.jobs.data.settings import DataSettings, FileSettings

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


def test_answers_under_another_name_are_pointed_out(load, caplog):
    assert load("question,A,B,Correct\nQ,x,y,B\n")["answer"].to_pylist() == [None]
    assert "has 'Correct'. If it holds the right answers, name" in caplog.text


@pytest.mark.parametrize("mark", ["NA", "nan", "NULL"])
def test_several_last_choices_that_may_be_gaps_need_an_option(load, mark):
    text = f"question,A,B,C,answer\nP,x,y,z,A\nQ,x,y,{mark},A\nR,x,y,{mark},B\n"
    with pytest.raises(InputError, match=f"line 3: {mark} stands .* --na missing"):
        load(text)
    assert load(text, na="missing")["choices"][2].as_py() == ["x", "y"]
    assert load(text, na="text")["choices"][2].as_py() == ["x", "y", mark]


def test_r_tells_the_text_na_from_a_gap(load):
    rows = ['"Q","x","y","NA","C"', '"R","x","y","NA","A"', '"Say ""NA""","x","y",NA,"B"']
    assert triples(load("\n".join(['"question","A","B","C","answer"', *rows]))) == [
        ("Q", ["x", "y", "NA"], 2),
        ("R", ["x", "y", "NA"], 0),
        ('Say "NA"', ["x", "y"], 1),
    ]


@pytest.mark.parametrize("suffix", [".gz", ".zst", ".bz2"])
@pytest.mark.parametrize("name", ["sets_test.csv", "sets_test.jsonl", "lines.txt"])
def test_a_compressed_file_reads_as_the_plain_one(load, tmp_path, name, suffix):
    records = ({"question": q, "choices": c, "answer": a} for q, c, a in EXPECTED)
    text = {"csv": PLAIN, "txt": "a\nb\n"}.get(name[-3:]) or "\n".join(map(json.dumps, records))
    with pa.output_stream(packed := tmp_path / f"{name}{suffix}") as file:
        file.write(text.encode())
    assert load_items(packed, DataSettings())[0].equals(load(text, name))
    assert load_items(tmp_path, DataSettings())[0].equals(load(text, name))  # once, not twice
    with pytest.raises(InputError, match="cannot be read as"):
        load(packed.read_bytes()[:-9], packed.name)


def workbook(formats=None, **worksheets):
    book = openpyxl.Workbook()
    for title, rows in worksheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for place, number_format in (formats or {}).items():
            sheet[place].number_format = number_format
    book.save(content := io.BytesIO())
    return content.getvalue()


def test_a_workbook_reads_as_its_csv_file(load):
    content = workbook(notes=[["Read me"]], quiz=[["My quiz"], [], HEADER, *ROWS])
    assert load(content, "quiz.xlsx").equals(load(PLAIN))
    with pytest.raises(InputError, match=r"quiz.xlsx, row 5: the answer 'E'"):
        load(workbook(quiz=[HEADER, *ROWS, ["Q", "x", "y", None, "E"]]), "quiz.xlsx")


def test_of_several_worksheets_one_is_named(load):
    content = workbook(one=[HEADER, ROWS[0]], two=[HEADER, *ROWS])
    for wrong in (None, "three"):
        with pytest.raises(InputError, match=r"'one', 'two'. Name one of them with --worksheet"):
            load(content, "quiz.xlsx", worksheet=wrong)
    assert triples(load(content, "quiz.xlsx", worksheet="two")) == EXPECTED


def test_a_workbooks_numbers_are_what_its_cells_show(load):
    rows = [
        ["question", *"ABCDEF", "answer", "score"],
        ["Q", 4, 2.5, 1.5, 7, 0.5, True, "C", 0.456],
    ]
    formats = {"D2": "0.00", "E2": "000", "F2": "0%", "I2": "0.0"}
    [row] = load(workbook(formats, quiz=rows), "quiz.xlsx").to_pylist()
    assert (row["choices"], row["score"]) == (["4", "2.5", "1.50", "007", "50%", "TRUE"], 0.456)


@pytest.mark.parametrize("cell", [datetime.date(2025, 1, 2), 1200, "#DIV/0!"])
def test_a_choice_that_a_workbook_does_not_store_as_shown_is_refused(load, cell):
    formats = {"C2": "$#,##0"} if cell == 1200 else {}
    with pytest.raises(InputError, match="row 2: choice B is a date, an error or a formatted"):
        load(workbook(formats, quiz=[HEADER, ["Q", "x", cell, "z", "A"]]), "quiz.xlsx")


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.txt", "a.parquet"])
def test_batches_are_the_files_rows_in_order(tmp_path, name):
    texts, path = [f"line {number}" for number in range(100)], tmp_path / name
    frame = pd.DataFrame({"text": texts})
    {
        "a.csv": lambda: frame.to_csv(path, index=False),
        "a.jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        "a.txt": lambda: path.write_text("\n".join(texts)),
        "a.parquet": lambda: frame.to_parquet(path),
    }[name]()
    [whole], batches = (
        read_sheets(path, FileSettings()),
        list(read_sheets(path, FileSettings(), (), 7)),
    )
    assert list(map(len, batches)) == [7] * 14 + [2]
    assert [text for batch in batches for text in batch.values("text")] == texts
    assert [place for batch in batches for place in batch.places] == list(whole.places)
    assert read_texts(path, ["text"], FileSettings()).to_pylist() == texts


def test_batches_come_before_a_bad_row_is_met(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n' * 10 + "{broken")
    batches = read_sheets(tmp_path / "a.jsonl", FileSettings(), batch_rows=10)
    assert len(next(batches)) == 10
    with pytest.raises(InputError, match="line 11"):
        next(batches)


def test_named_columns_are_read_as_typed(tmp_path):
    (path := tmp_path / "pairs.csv").write_text(
        "Pairs\nClean,answer,wrong\n8 / 2 =,4,\n3 / 2 =,1.50,2\n"
    )
    [sheet] = whole_sheets(path, FileSettings(), ["clean"])
    assert sheet.texts("answer") == ["4", "1.50"]
    assert read_table(path, text=["Answer"])["answer"].to_pylist() == ["4", "1.50"]
    with pytest.raises(InputError, match="line 3: 'wrong' is missing"):
        sheet.texts("wrong")


@pytest.mark.parametrize(
    "paths", [["a.csv", "b.jsonl.gz"], [Path("a")], (__file__,), iter(["mmlu", "truthfulqa"])]
)
def test_a_list_of_paths_is_not_prompts(paths):
    with pytest.raises(InputError, match="a list of paths"):
        load_items(paths, DataSettings())


@pytest.mark.parametrize(
    "texts", [["Open a.csv", "b.csv"], ["tests", "docs"], [".", "/"], ["x" * 999]]
)
def test_prompts_may_look_a_little_like_paths(texts):
    assert load_items(texts, DataSettings())[0]["prompt"].to_pylist() == texts


@pytest.mark.parametrize("kind", [None, "torch", "numpy"])
def test_a_formatted_data_set_gives_plain_values(kind):
    import datasets

    records = [
        {"question": f"Q{n}", "choices": [n, 5], "answer": n, "label": n, "more": {"x": [0.5, n]}}
        for n in range(2)
    ]
    items, _ = load_items(datasets.Dataset.from_list(records).with_format(kind), DataSettings())
    assert items.equals(load_items(records, DataSettings())[0])
    assert items["label"].to_pylist() == [0, 1]


def test_conversations_and_tools_are_kept_as_written(load):
    def record(**arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        messages = [{"role": "assistant", "content": "", "tool_calls": [call]}]
        return {"messages": messages, "tools": [{"name": "f", **arguments}], "system": "Be brief."}

    records = [record(b=1, a=None), record(a=1.5, c="x", b="007")]
    cells = [
        list(records[0]),
        *([json.dumps(x["messages"]), json.dumps(x["tools"]), x["system"]] for x in records),
    ]
    for items in (
        load("\n".join(map(json.dumps, records)), "log.jsonl"),
        load(as_csv(cells)),
        *(load_items(data, DataSettings())[0] for data in (records, pd.DataFrame(records))),
    ):
        for row, given_record in zip(items.to_pylist(), records, strict=True):
            calls = {"tool_calls": given_record["messages"][0]["tool_calls"]}
            assert row["messages"][0]["extra"] == json.dumps(calls)
            assert (row["tools"], row["system"]) == (json.dumps(given_record["tools"]), "Be brief.")


def test_sharegpt_from_a_table_has_no_fields_of_other_rows():
    turns = [{"from": "human", "value": "Hi"}], [{"from": "gpt", "value": "Yes", "name": "x"}]
    items, _ = load_items(pa.table({"conversations": list(turns)}), DataSettings())
    assert items["messages"][0].as_py() == [{"role": "user", "content": "Hi", "extra": None}]


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("a.jsonl", '{"text": "a"}', {"delimiter": ";"}, "--delimiter is for"),
        ("a.csv", "text\na", {"worksheet": "one"}, "--worksheet is for"),
        ("a.csv", "text\na", {"na": "text"}, "--na is for"),
        ("a.csv", "question,A,B\nQ,x,y", {"answer_kind": "letter"}, "--answer-kind is for"),
        ("a.csv", "text,gold\na,(A)", {"answer_column": "gold"}, "--answer-column picks one"),
        ("a.csv", PLAIN, {"choices": "No,Yes"}, "has its own choices"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(load, name, text, options, message):
    with pytest.raises(InputError, match=message):
        load(text, name, **options)


def test_every_item_can_be_given_the_same_choices(load):
    items = load("question,answer\nQ,yes\nR,No\n", choices="No, Yes")
    assert triples(items) == [("Q", ["No", "Yes"], 1), ("R", ["No", "Yes"], 0)]


@pytest.mark.parametrize("mark", ["{})", "({}) ", "{}. ", "{}: "])
@pytest.mark.parametrize("answer", ["B", "6", "B)6"])
def test_choices_lose_the_letters_that_they_carry(mark, answer):
    choices = [mark.format(letter) + text for letter, text in zip("ABC", "567", strict=True)]
    item = {"question": "Q", "options": choices, "answer": answer}
    assert triples(load_items([item], DataSettings())[0]) == [("Q", ["5", "6", "7"], 1)]


def test_initials_are_not_letters():
    lists = [["A. Smith", "B. Jones"], ["x", "y"], ["B) x", "A) y"], ["(A)", "(B)"]]
    items, _ = load_items([{"question": "Q", "choices": x} for x in lists], DataSettings())
    assert items["choices"].to_pylist() == lists


def test_labels_are_found_under_details_as_wide_as_they_are(tmp_path):
    (tmp_path / "labels.csv").write_text("Exported,May\nBy,me\nitem,label\n0,yes\n")
    assert read_table(tmp_path / "labels.csv").to_pylist() == [{"item": 0, "label": "yes"}]


def test_an_item_knows_its_file_and_line_through_a_sample(tmp_path):
    (tmp_path / "a.csv").write_text('text\n\n"a3\nmore"\na5\n')
    (tmp_path / "b.jsonl").write_text('\n{"text": "b2"}\n{"text": "b3"}')
    items, _, locate, _ = read_items(tmp_path, DataSettings(sample=4))
    for item, text in enumerate(items["prompt"].to_pylist()):
        name = {"a": "a.csv", "b": "b.jsonl"}[text[0]]
        assert locate(item) == f"{tmp_path / name}, line {text[1]}"


def test_text_is_kept_as_it_is(load):
    assert triples(load('" Q\r\nR ", x,text,A\n')) == [(" Q\r\nR ", [" x", "text"], 0)]


def test_a_header_that_ends_in_a_letter_is_a_header(load):
    items = load("n,prompt,answer,A,B,C,D\n1,P,b,w,x,y,z\n")
    assert items.to_pylist() == [{"prompt": "P", "choices": list("wxyz"), "answer": 1, "n": 1}]


cell = st.text(st.sampled_from('ab ,;\t"\n\x85{}é'), max_size=8).map(lambda text: f"x{text}y")


@settings(derandomize=True, deadline=None)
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
        load("\n".join(json.dumps(record, indent=2) for record in records), "jq.json"),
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
    ("name", "cells", "expected"),
    [
        ("id", ["007", "8"], ["007", "8"]),
        ("id", ["7", "8"], ["7", "8"]),
        ("code", ["007", "008"], ["007", "008"]),
        ("label", ["0", "-1", "+1", ""], [0, -1, 1, None]),
        ("label", ["0.50", " 2", "1e-3"], [0.5, 2.0, 0.001]),
        ("label", ["1", "2", "n/a"], ["1", "2", "n/a"]),
        ("label", ["0,5", "1,5"], ["0,5", "1,5"]),
        ("version", ["1.1", "1.10"], ["1.1", "1.10"]),
        ("serial", ["1" * 25, "2"], ["1" * 25, "2"]),
        ("label", ["None", "true"], ["None", "true"]),
    ],
)
def test_cells_are_numbers_only_if_nothing_is_lost(load, name, cells, expected):
    values = load(as_csv([["text", name], *(["t", cell] for cell in cells)]))[name].to_pylist()
    assert [(type(v), v) for v in values] == [(type(v), v) for v in expected]


@pytest.mark.parametrize("values", [[1, "a"], [1.5, True], [{}, {}], [2**70, 1]])
def test_a_column_with_no_one_type_becomes_text(values):
    items, _ = load_items([{"text": "t", "x": value} for value in values], DataSettings())
    assert items["x"].to_pylist() == [v if isinstance(v, str) else json.dumps(v) for v in values]


def test_a_folder_is_read_in_name_order_and_typed_as_one(tmp_path, caplog):
    (tmp_path / "b.csv").write_text("text,Code,n\nsecond,007,2\n")
    (tmp_path / "a.tsv").write_text("Text\tcode\tn\nfirst\t8\t1\n")
    (tmp_path / "c.jsonl").write_text('{"text": "third", "n": 3}')
    for ignored in ("README.txt", ".hidden.csv", "notes.pdf"):
        (tmp_path / ignored).write_text("text\nno\n")
    items, format = load_items(str(tmp_path), DataSettings())
    assert format == "text"
    assert items.select(["prompt", "code", "n"]).to_pydict() == {
        "prompt": ["first", "second", "third"],
        "code": ["8", "007", None],
        "n": [1, 2, 3],
    }
    assert "left out 'notes.pdf'" in caplog.text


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
        r", line 3: this is not JSON",
    ),
    "cut.json": ('[{"text": "a"},\n{"text": "b"}', r", line 2: this is not JSON"),
    "number.json": ('[{"text": "a"},\n\n3]', r", item 1: an item must be text or have named"),
    "deep.jsonl": ('{"text": "a", "x": ' + "[" * 10**5, r", line 1: nests more than 32 deep"),
    "nested.jsonl": ('{"text": "a", "x": ' + "[" * 40 + "]" * 40 + "}", r": column 'x' nests"),
    "half.jsonl": ('{"text": "a"}\n{"text": "\\ud83d"}', r", line 2: .* half of a character"),
    "null.jsonl": ('{"question": "a", "choices": ["x", null]}', r", line 1: choice B is missing"),
    "fake.parquet": ("text\na\n", " cannot be read as .parquet"),
    "book.xlsx": ("PK", " cannot be read as .xlsx"),
    "renamed.csv": (b"PK\5\6" + bytes(18), ", line 1: .* correct the file's suffix"),
    "quiz.docx": ("PK", " is not a kind of file that is read"),
    "indexed.csv": ("0,Who?,x,y,A\n7,Why?,x,y,B\n", ", line 1: there is no header, and the first"),
    "list.json": (json.dumps([{"text": "a"}, {"text": ""}], indent=1), ", line 5: the question"),
    "joined.tsv": ('question\tA\tB\tanswer\n"Q\tx\ty\tA\n5"\tx\ty\tB\n', ", line 2: a quote joins"),
    "three.tsv": ('Title\ntext\tlabel\n"a\t1\t\nb\t0\nc"\t1\n', ", line 3: a quote joins"),
    "sorted.csv": (
        as_csv([["z", "y", "x", "w", "none"], HEADER, *ROWS]),
        ", line 1: this may be an item",
    ),
    "sorted.tsv": ("apes\t1\ntext\tlabel\nzoos\t1\n", ", line 1: this may be an item"),
    "wide.csv": ("text" + ",x" * 10_000 + "\na", " has 10,001 columns"),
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


def test_a_file_past_the_limit_is_refused_before_it_is_held(tmp_path):
    with (tmp_path / "sparse.csv").open("wb") as file:
        file.truncate(2**31 + 1)
    (tmp_path / "packed.txt.zst").write_bytes(pa.compress(b"a" * 2**24, "zstd", asbytes=True) * 129)
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="holds over 2 GiB"):
            read_table(path)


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


def test_gap_marks_are_counted_over_a_folder_and_in_any_kind_of_file(load, tmp_path):
    load("question,A,B,C,answer\nP,x,y,NA ,A\n")
    load('{"question": "Q", "A": "x", "B": "y", "C": "NA", "answer": "A"}', "more.jsonl")
    with pytest.raises(InputError, match="NA stands several times"):
        load_items(tmp_path, DataSettings())
    table, _ = load_items(tmp_path, DataSettings(na="missing"))
    assert table["choices"].to_pylist() == [["x", "y"]] * 2


def test_a_row_of_totals_is_not_an_item(load):
    with pytest.raises(InputError, match="line 5: this row sums the others"):
        load("text,label\nGood,1\nBad,0\nFine,1\nTotal,2\n")
    assert len(load("text,label\nGood,1\nBad,0\nFine,1\nTotal,1\n")) == 4


@pytest.mark.parametrize("table", ["text\nGood\nBad\n", "text,label\nGood,1\nBad,0\n"])
def test_a_code_fence_round_a_table_is_not_an_item(load, table):
    assert load(f"```csv\n{table}```\n").equals(load(table))


def test_a_title_in_a_text_file_does_not_hide_its_table(load):
    table = load("Quiz\n\nquestion\tA\tB\tanswer\nQ\tx\ty\tB\n", "quiz.txt")
    assert triples(table) == [("Q", ["x", "y"], 1)]
    assert len(load("Two words:\nquestion, answer\n", "prose.txt")) == 2


def test_stray_quotes_do_not_swallow_a_short_row(load):
    with pytest.raises(InputError, match="line 2: a quote joins"):
        load('text\tlabel\tnote\n"Hi\t1\t\nFine\t0\nIt is 5"\t1\t\n', "quiz.tsv")


@pytest.mark.parametrize("mark", [-1, "?"])
def test_answers_that_are_all_withheld_are_no_answers(mark):
    rows = [{"question": text, "choices": ["x", "y"], "answer": mark} for text in "PQ"]
    assert load_items(rows, DataSettings())[0]["answer"].to_pylist() == [None, None]
    with pytest.raises(InputError, match="does not pick one"):
        load_items([*rows, rows[0] | {"answer": 1}], DataSettings())


def test_minus_one_may_be_the_right_choice(load):
    assert triples(load("question,A,B,answer\n1 - 2,1,-1,-1\n")) == [("1 - 2", ["1", "-1"], 1)]


def test_choices_may_be_records_of_a_label_and_a_text():
    choices = [{"label": "A", "text": "x"}, {"label": "B", "text": "y"}]
    rows = [{"question": "Q", "choices": choices, "answerKey": "B"}]
    assert triples(load_items(rows, DataSettings())[0]) == [("Q", ["x", "y"], 1)]


def test_a_list_of_paths_is_refused_though_one_is_mistyped(tmp_path):
    (path := tmp_path / "train.csv").write_text("text\nHi\n")
    with pytest.raises(InputError, match="list of paths"):
        load_items([str(path), "my tset"], DataSettings())


def test_a_donor_column_stays_as_typed(load):
    assert load("text,donor\n1.25,1.50\n")["donor"].to_pylist() == ["1.50"]


@pytest.mark.parametrize("kind", ["torch", "pandas", "arrow"])
def test_a_data_sets_format_changes_no_value(kind):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_list([{"text": "Hi", "score": 0.1}]).with_format(kind)
    assert load_items(data, DataSettings())[0]["score"].to_pylist() == [0.1]
