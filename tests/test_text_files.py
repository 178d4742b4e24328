"""No row of an input file is dropped, merged or changed in silence, and the writers keep every value."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from pipeline import BertfuseError
from pipeline.text import readers
from pipeline.text.columns import Columns
from pipeline.text.readers import InputFile, read_examples
from pipeline.text.tasks import Task
from pipeline.text.writers import Records, writer_for

LONG = "x" * 200_000


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(name, content, **columns):
    if isinstance(content, dict):
        parquet.write_table(pyarrow.table(content), name)
    else:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return InputFile(Path(name), Columns(**columns))


def texts_of(file):
    return [text for example in file for text in example.texts]


def short(value):
    return repr(value)[:30]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text\nred\n""\noslo\n'),
        ("a.csv", "id,text\n1,red\n2,\n3,oslo\n"),
        ("a.tsv", 'text\nred\n""\noslo\n'),
        ("a.tsv", "text\tid\nred\t1\n\t2\noslo\t3\n"),
        ("a.jsonl", '{"text": "red"}\n{"text": null}\n{"text": "oslo"}'),
        ("a.jsonl", '{"text": "red"}\n{"text": NaN}\n{"text": "oslo"}'),
        ("a.jsonl", '"red"\n""\n"oslo"'),
        ("a.json", '["red", null, {"text": "oslo"}]'),
        ("a.parquet", {"text": ["red", None, "oslo"]}),
        ("a.parquet", {"text": ["red", "", "oslo"]}),
    ],
    ids=short,
)
def test_empty_cell_is_the_empty_text(name, content):
    file = saved(name, content)
    assert [(example.row, *example.texts) for example in file] == [(0, "red"), (1, ""), (2, "oslo")]
    assert file.notes() == ["Empty or null cells taken as the empty text: 1."]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", "text\nGood; very good\nLate; cold\n", ["Good; very good", "Late; cold"]),
        ("a.csv", "text\nGood, very good\nquery,passage\n", ["Good, very good", "query,passage"]),
        ("a.csv", "id,text\n1,  indented \n", ["  indented "]),
        ("a.csv", 'id, text\n1, "a, b"\n2, c\n', ["a, b", "c"]),
        ("a.csv", 'id,text\n1,the nail is 5"\n2,"two\nlines, here"\n', ['the nail is 5"', "two\nlines, here"]),
        ("a.csv", "# Exported on Monday, by the shop\nid,text\n1,# a\n", ["# a"]),
        ("a.csv", "sep=;\nid;text\n1;a, b\n", ["a, b"]),
        ("a.tsv", 'id\ttext\n1\t"Hello" he said.\n', ['"Hello" he said.']),
        ("a.tsv", 'id\ttext\n1\t"Hello"\n', ['"Hello"']),
        ("a.tsv", 'id\ttext\n1\t"open\n2\tsecond\n3\t"Hi" there\n', ['"open', "second", '"Hi" there']),
        ("a.tsv", 'text\tid\n"open\t5"\n', ['"open']),
        ("a.txt", " indented\x0c\u2028line \r\n", [" indented\x0c\u2028line "]),
        ("a.csv", f'id,text\n1,"{LONG}"\n', [LONG]),
        ("a.csv", f'notes,text\n"{LONG * 6}",a\n', ["a"]),
        ("a.csv.gz", gzip.compress(b"id,text\n1,a\n"), ["a"]),
        ("a.jsonl.bz2", bz2.compress(b'"a"\n'), ["a"]),
        ("a.json.xz", lzma.compress(b'["a"]'), ["a"]),
        ("a.gz", gzip.compress(b"a\nb"), ["a", "b"]),
    ],
    ids=short,
)
def test_texts_are_read_as_written(name, content, texts):
    assert texts_of(saved(name, content)) == texts


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_what_a_csv_library_wrote_comes_back(delimiter, quoting):
    texts = ['"Hello"', '"Hello" he said', '5"', "a,b;c", "a\tb", "two\r\nlines", "gap\n\nhere", "", " pad ", "text"]
    csv.writer(content := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(
        [("id", "text"), *enumerate(texts)]
    )
    file = saved("a.tsv" if delimiter == "\t" else "a.csv", content.getvalue(), keep=("id",))
    assert [(e.row, e.kept, e.texts) for e in file] == [(n, (str(n),), (text,)) for n, text in enumerate(texts)]


COMPLAINTS = "id,category,message\n1,complaint,It broke\n2,question,How?\n3,praise,Good\n"


@pytest.mark.parametrize(
    ("name", "content", "columns", "said"),
    [
        ("a.csv", COMPLAINTS, {}, "'id', 'category', 'message': choose one with --text-column"),
        ("a.csv", "message\nhello\nquestion,answer\ntext\n", {}, "are 'message': choose one with --text-column"),
        ("a.csv", COMPLAINTS, {"text": "praise"}, "no column 'praise' for --text-column, only 'id', "),
        ("a.csv", COMPLAINTS, {"text": "message", "keep": ("key",)}, "no column 'key' for --keep"),
        ("a.csv", "id,id,text\n1,2,a\n", {"keep": ("id",)}, "2 columns named 'id'"),
        ("a.csv", "query,context,passage\na,b,c\n", {}, "choose with --pair-column"),
        ("a.csv", 'id,text\n1,"Hello" he said.\n', {}, "line 2 goes on after a quote"),
        ("a.tsv", 'id\ttext\n1\t"I never close this\n2\tsecond\n3\tthe nail is 5"\n', {}, "line 2 opens a quote"),
        ("a.jsonl", '{"body": "a"}', {}, "line 1 .* 'body': choose one with --text-column"),
        ("a.jsonl", '{"text": 7}', {}, "line 1 has 7 where a text should be"),
        ("a.jsonl", '{"text": "a", "id": 1}\n{"text": "b"}', {"keep": ("id",)}, "line 2 has no column 'id'"),
        ("a.json", '{"text": "a"}\n{"text": "b"}', {}, "name it .jsonl"),
        ("a.parquet", {"body": ["a"]}, {}, "'body': choose one with --text-column"),
        ("a.txt", "a", {"keep": ("id",)}, "is plain text"),
        ("a.csv", gzip.compress(b"text\na\n"), {}, "is compressed with gzip"),
        ("a.csv.gz", gzip.compress(b"text\na\n")[:-9], {}, "cannot be read as a compressed file"),
        ("a.xlsx", b"PK\x03\x04", {}, "a spreadsheet"),
    ],
    ids=short,
)
def test_unclear_file_is_refused_with_its_cause(name, content, columns, said):
    with pytest.raises(BertfuseError, match=said):
        list(saved(name, content, **columns))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "ID,Ask,text,context\n7,when,at seven,unused\n"),
        ("a.jsonl", '{"context": "unused", "text": "at seven", "Ask": "when", "ID": "7"}'),
        ("a.parquet", {"text": ["at seven"], "context": ["unused"], "Ask": ["when"], "ID": ["7"]}),
    ],
    ids=short,
)
def test_flags_choose_the_columns(name, content):
    (example,) = saved(name, content, text="ask", pair="text", keep=("id", "context"))
    assert (example.texts, example.kept) == (("when", "at seven"), ("7", "unused"))
    assert texts_of(saved(name, content, text="text")) == ["at seven"]


@pytest.mark.parametrize(
    ("name", "content", "rows"),
    [
        ("a.txt", "a\n\n \nb\n", [0, 3]),
        ("a.jsonl", '"a"\n\n\n"b"', [0, 1]),
        ("a.csv", "id,text\n1,a\n\n,\n2,b\n", [0, 2]),
    ],
)
def test_blank_lines_are_counted_and_rows_keep_their_numbers(name, content, rows):
    file = saved(name, content)
    assert [example.row for example in file] == rows
    assert file.notes() == ["Blank lines skipped: 2."]


def test_csv_quotes_that_join_what_could_be_rows_are_counted():
    file = saved("a.csv", 'id,text\n1,"open\n2,the nail is 5"\n3,"two\nlines"\n')
    assert texts_of(file) == ["open\n2,the nail is 5", "two\nlines"]
    assert file.notes() == ["Rows whose quotes join lines that could each be a row: 1."]


def test_calibration_does_not_take_ids_for_texts_and_says_how_it_read_a_bare_file(capsys):
    Path("a.csv").write_text(COMPLAINTS)
    with pytest.raises(BertfuseError, match="'message': name one text"):
        read_examples(Path("a.csv"))
    Path("a.csv").write_text("It broke,complaint\nHow?,question\n")
    assert [(e.texts, e.target) for e in read_examples(Path("a.csv"))] == [
        (("It broke",), "complaint"),
        (("How?",), "question"),
    ]
    assert "read in order as text, label: 2" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "content"), [("a.txt.gz", b"a\n" * 900), ("a.json.gz", b" " * 1800)], ids=short)
def test_limit_on_a_whole_file_counts_it_unpacked(name, content, monkeypatch):
    monkeypatch.setattr(readers, "MAX_BYTES", 1000)
    Path(name).write_bytes(gzip.compress(content))
    with pytest.raises(BertfuseError, match="which is the limit"):
        read_examples(Path(name))


def written(name, *chunks):
    with Path(name).open("wb") as file:
        writer_for(Path(name), Task.SPARSE)(file, chunks)
    if name.endswith(".parquet"):
        return parquet.read_table(name).to_pylist()
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_vectors_of_every_kind_are_written_exactly(name):
    numbers = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    columns = {
        "embedding": [numbers[0], numbers[:4, 1]],
        "indices": [np.array([], np.int64), np.array([3, 9])],
        "values": [numbers[0, :0], numbers[0, :2]],
        "embeddings": [numbers[:2], numbers[2:]],
    }
    found = written(name, *(Records({key: own[rows] for key, own in columns.items()}) for rows in np.s_[:1, :]))
    for record, row in zip(found, [0, 0, 1], strict=True):
        for key, own in columns.items():
            np.testing.assert_array_equal(np.array(record[key], own[row].dtype), own[row], strict=True)


def test_kept_cells_keep_their_values_and_types():
    table = {"day": [None, datetime.date(2024, 2, 1)], "sum": [None, Decimal("1.10")], "id": [None, 2**62 + 1]}
    file = saved("a.parquet", table | {"text": ["a", "b"]}, keep=tuple(table))
    chunks = [Records({k: [v] for k, v in zip(table, e.kept, strict=True)}, file.kept_types) for e in file]
    written("out.parquet", *chunks)
    assert parquet.read_table("out.parquet").equals(pyarrow.table(table))
    assert written("out.jsonl", *chunks)[1] == {"day": "2024-02-01", "sum": "1.10", "id": 2**62 + 1}
    assert written("out.jsonl", Records({"id": [2**70]})) == [{"id": 2**70}]
