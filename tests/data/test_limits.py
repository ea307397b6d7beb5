"""Files that would inflate too far are refused, and reading goes on from any mark."""

import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tailrace import InputError
from tailrace.jobs.data import inflation, parquet, text, workbook
from tailrace.jobs.data.files import open_source, read_sheets
from tailrace.jobs.data.marks import ChangedError, Portion
from tailrace.jobs.data.settings import FileSettings

POOL = pa.proxy_memory_pool(pa.default_memory_pool())  # it must outlive what it has given


def repeated(value, count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [value])


@pytest.mark.parametrize("batch_rows", [None, 100])
@pytest.mark.parametrize(
    "column",
    [
        lambda: repeated("a" * 1_000_000, 3000),
        lambda: pa.ListArray.from_arrays([0, 3000], repeated("a" * 1_000_000, 3000)),
        lambda: pa.nulls(10_000_000, pa.int8()),
    ],
    ids=["a repeated text", "the same in one list", "a run of nulls"],
)
def test_a_small_parquet_file_is_refused_before_it_is_inflated(tmp_path, column, batch_rows):
    path, usual = tmp_path / "a.parquet", pa.default_memory_pool()
    pq.write_table(pa.table({"text": column()}), path, compression="zstd", store_schema=False)
    assert path.stat().st_size < 100_000
    pa.set_memory_pool(POOL)
    try:
        with pytest.raises(InputError, match=r"inflate|holds over"):
            next(read_sheets(path, FileSettings(), batch_rows=batch_rows))
    finally:
        pa.set_memory_pool(usual)
    assert POOL.max_memory() < 50 << 20


def test_shared_prefixes_count_in_a_parquet_files_size(tmp_path):
    table, path = pa.table({"text": ["a" * 100_000] * 200}), tmp_path / "a.parquet"
    pq.write_table(table, path, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY")
    assert parquet.parquet_size(lambda: pa.OSFile(str(path)), 1 << 30) >= 20_000_000


def test_compressed_text_and_workbooks_are_refused_alike(tmp_path):
    (tmp_path / "a.json.zst").write_bytes(pa.compress(b" " * 2**24, "zstd", asbytes=True) * 5)
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=4) as book:
        book.writestr("xl/sharedStrings.xml", b" " * (inflation.ALWAYS_ALLOWED_BYTES + 1))
    for path in tmp_path.iterdir():
        for batch_rows in (None, 100):
            with pytest.raises(InputError, match="would inflate"):
                next(read_sheets(path, FileSettings(), batch_rows=batch_rows))


def test_a_workbooks_repeated_texts_count(tmp_path, monkeypatch):
    import openpyxl

    book = openpyxl.Workbook()
    for cell in ["text"] + ["a" * 30_000] * 50:
        book.active.append([cell])
    book.save(tmp_path / "a.xlsx")
    monkeypatch.setattr(workbook, "inflation_limit", lambda _: 1_000_000)
    with pytest.raises(InputError, match="would inflate"):
        next(read_sheets(tmp_path / "a.xlsx", FileSettings()))


def test_an_endless_line_is_refused_with_its_place(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_CHARACTERS", 50)
    (path := tmp_path / "a.txt").write_text("one\n" * 9 + "a" * 99)
    with pytest.raises(InputError, match="line 10: it has over 50"):
        list(read_sheets(path, FileSettings(), batch_rows=4))


@pytest.mark.parametrize(
    ("name", "encoding", "content"),
    [
        ("a.txt", "utf-8", "\ufeffé1\n\n2\r3\n4\n5"),
        ("a.txt.gz", "utf-16", "é1\r\n2\r\n\r\n3\r4\r\n"),
        ("a.jsonl", "cp1252", '"é1"\n"2", "3"\n\n"4"\n"5"\n'),
        ("a.csv", "utf-8", 'sep=;\nTitle\ntext;id\n"é\n1";1\n2;2\n\n"3;";3\n4;4'),
        ("a.csv", "utf-8", '"text","id"\r\n"1","a\r\nb",1\r\n"2","NA",2\r\n"3","c",NA\r\n'),
        ("a.csv", "utf-8", "```csv\ntext,id\n1,1\n2,2\n3,3\n```\n"),
    ],
)
@pytest.mark.parametrize("unchanged", [False, True])
def test_reading_goes_on_from_every_mark(tmp_path, name, encoding, content, unchanged):
    def save(content):
        with pa.output_stream(tmp_path / name) as stream:
            stream.write(content.encode(encoding))

    def read(**portion):
        sheets = list(file.read(Portion(marked=True, **portion)))
        return sheets, [row for x in sheets for row in zip(x.places, x.values("text"), strict=True)]

    save(content)
    [file] = open_source(tmp_path / name, FileSettings(encoding=encoding)).files
    (_, whole), (sheets, rows) = read(), read(batch_rows=1)
    assert rows == whole and len(sheets) >= 3
    for index, sheet in enumerate(sheets, 1):
        rest, rows = read(batch_rows=1, start=sheet.end, unchanged=unchanged)
        assert rows == whole[sum(map(len, sheets[:index])) :]
        assert [x.end for x in rest] == [x.end for x in sheets[index:]]
    save(content.replace("2", "7"))
    with pytest.raises(ChangedError):
        read(start=sheets[-1].end)


def test_a_last_line_that_has_grown_is_a_change(tmp_path):
    (path := tmp_path / "a.txt").write_text("one\ntwo")
    [file] = open_source(path, FileSettings()).files
    [sheet] = file.read(Portion(marked=True))
    path.write_text("one\ntwofold\n")
    with pytest.raises(ChangedError):
        next(file.read(Portion(start=sheet.end, marked=True)))
