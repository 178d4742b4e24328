"""Reads examples from plain text, CSV, JSON Lines, Parquet, a JSON list or SQuAD's JSON."""

import csv
import functools
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.plugins.errors import BertfuseError

STDIN = Path("standard input")
MAX_BYTES = 256 << 20  # of a file that is read whole
MAX_CHARACTERS = 1 << 20  # of one text
_UNDECODED = re.compile("[\ud800-\udfff]")  # undecodable bytes arrive as surrogates
_OPENS_PAIR = ("sentence1", "text1", "texta", "question", "query", "premise")
_FIRST = ("text", "sentence", *_OPENS_PAIR)
_SECOND = ("textpair", "sentence2", "text2", "textb", "context", "passage", "hypothesis")
_TARGET = ("label", "score", "target", "similarity")
_COUNTS = {1: "one text", 2: "a pair of texts"}
_NAMING = "name the columns text (or sentence1 and sentence2), and label or score"
_HEADER_WITHIN = 10  # rows: spreadsheets often have a title above it
_SAMPLE = 200  # lines that show a CSV file's delimiter


@dataclass(slots=True)  # a frozen one takes three times as long to make, and there is one for each row
class Example:
    where: str
    texts: tuple[str, ...]  # one, or a pair
    target: Any = None  # a label, a score, or the list of a question's right answers
    column: str = "text"  # that the first text came from

    def __post_init__(self) -> None:
        for text in self.texts:
            _require_text(self.where, text)

    def require_texts(self, count: int | None, use: str) -> None:
        """With no count, either will do, but not half of a pair."""
        if count is None and len(self.texts) == 1 and self.column in _OPENS_PAIR:
            raise BertfuseError(
                f"{self.where} has the column '{self.column}' but no second text: name that one text_pair or, "
                f"if there is none, rename '{self.column}' to text"
            )
        if count and len(self.texts) != count:
            raise BertfuseError(f"{self.where} has {_COUNTS[len(self.texts)]}, but {use} takes {_COUNTS[count]}")


def _require_text(where: str, text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise BertfuseError(f"{where} is longer than {MAX_CHARACTERS:,} characters, which is the limit: split it")
    if "\0" in text or (not text.isascii() and _UNDECODED.search(text)):
        raise BertfuseError(f"{where} is not UTF-8 text: save it as UTF-8")


@functools.lru_cache(1024)
def _plain(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name).lower())


def _from_record(where: str, record: Any) -> Example:
    if isinstance(record, str):
        return Example(where, (record,))
    fields = {_plain(name): value for name, value in record.items()} if isinstance(record, Mapping) else {}
    if len(firsts := [name for name in _FIRST if name in fields]) > 1:
        raise BertfuseError(
            f"{where} has both '{firsts[0]}' and '{firsts[1]}', and either could be the text: "
            "name a pair text and text_pair, or rename the column that is not wanted"
        )
    first, second, target = (
        next((fields[n] for n in names if n in fields), None) for names in (_FIRST, _SECOND, _TARGET)
    )
    if first == "" or second == "":
        raise BertfuseError(f"{where} has an empty text: fill it in, or remove the row")
    if not isinstance(first, str) or not isinstance(second, str | None):
        raise BertfuseError(f"{where} has no text: {_NAMING}")
    return Example(where, (first,) if second is None else (first, second), target, firsts[0])


def from_values(values: Iterable[Any]) -> Iterator[Example]:
    """Each value is a text or a pair of them."""
    for number, value in enumerate(values, 1):
        if isinstance(value, str):
            yield Example(f"text {number}", (value,))
        elif isinstance(value, tuple | list) and len(value) in _COUNTS and all(isinstance(v, str) for v in value):
            yield Example(f"text {number}", tuple(value))
        else:
            raise BertfuseError(f"text {number} is neither a string nor a pair of strings, but {value!r:.60}")


def _lines(path: Path) -> Iterator[str]:
    source = sys.stdin.fileno() if path is STDIN else path
    with open(source, encoding="utf-8-sig", errors="surrogateescape", newline="", closefd=source is path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), 1):
            _require_text(f"{path}, line {number}", line)
            yield line


def _cells(lines: Iterable[str], delimiter: str, path: Path | None = None) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with its line. With a path, a stray quote may not join lines into one row."""
    lines, again = itertools.tee(lines)
    reader, done = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    for row in reader:
        own = list(itertools.islice(again, reader.line_num - done))
        if path and len(own) > 1:
            try:
                list(csv.reader(own, delimiter=delimiter, skipinitialspace=True, strict=True))
            except csv.Error as error:
                raise BertfuseError(f"{path}, line {done + 1} opens a quote that it never closes") from error
        done = reader.line_num
        if any(cells := [cell.strip() for cell in row]):
            yield done, cells


def _header_at(rows: list[tuple[int, list[str]]]) -> int | None:
    return next(
        (i for i, (_, row) in enumerate(rows[:_HEADER_WITHIN]) if set(map(_plain, row)) & {*_FIRST, *_SECOND}), None
    )


def _from_csv(path: Path, needs_header: bool) -> Iterator[Example]:
    def fit(delimiter: str) -> tuple[bool, float]:
        """A delimiter is right if it reveals a header, or else gives most rows the same several cells."""
        rows = list(_cells(sample, delimiter))
        widths = [len(row) for _, row in rows] or [1]
        usual = max(set(widths), key=widths.count)
        return _header_at(rows) is not None, (usual > 1) * widths.count(usual) / len(widths)

    sample = list(itertools.islice(lines := _lines(path), _SAMPLE))
    delimiter = max("\t;,", key=fit)
    first, rows = list(_cells(sample, delimiter)), _cells(itertools.chain(sample, lines), delimiter, path)
    if (at := _header_at(first)) is not None:
        header, rows = first[at][1], itertools.islice(rows, at + 1, None)
        names = list(map(_plain, header))
        if twice := next((name for name in (*_FIRST, *_SECOND) if names.count(name) > 1), None):
            raise BertfuseError(f"{path} has two columns named '{twice}': rename one, such as to text_pair for a pair")
    else:
        width = len(first[0][1]) if first else 1
        if width > 3 or (first and needs_header):
            raise BertfuseError(f"{path} has no header that says which columns to use: {_NAMING}")
        header = [["text"], ["text", "label"], ["text", "text_pair", "label"]][width - 1]
    for line, row in rows:
        if len(row) < len(header) or any(row[len(header) :]):
            raise BertfuseError(
                f"{path}, line {line} has {len(row)} cells, not {len(header)}: quote any text that holds the delimiter"
            )
        yield _from_record(f"{path}, line {line}", dict(zip(header, row, strict=False)))


def _require_small(path: Path, advice: str) -> None:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise BertfuseError(f"{path} is larger than {MAX_BYTES >> 20} MiB, which is the limit: {advice}")


def _from_json(path: Path) -> Iterator[Example]:
    _require_small(path, "use JSON Lines")
    content = json.loads(path.read_text("utf-8-sig"))
    if isinstance(content, list):
        yield from (_from_record(f"{path}, item {index}", item) for index, item in enumerate(content, 1))
        return
    try:
        for paragraph in (paragraph for article in content["data"] for paragraph in article["paragraphs"]):
            for each in paragraph["qas"]:
                answers = [str(answer["text"]) for answer in each.get("answers", [])]
                texts = str(each["question"]), str(paragraph["context"])
                yield Example(f"{path}, question {each.get('id')}", texts, answers)
    except (KeyError, TypeError, AttributeError) as error:
        raise BertfuseError(f"{path} is neither a JSON list nor in SQuAD's layout ({error!r})") from error


def _from_parquet(path: Path) -> Iterator[Example]:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            columns = [name for name in file.schema_arrow.names if _plain(name) in (*_FIRST, *_SECOND, *_TARGET)]
            records = (record for batch in file.iter_batches(1024, columns=columns) for record in batch.to_pylist())
            yield from (_from_record(f"{path}, row {number}", record) for number, record in enumerate(records, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise BertfuseError(f"{path} cannot be read as Parquet: {error}") from error


def _from_lines(path: Path) -> Iterator[Example]:
    holds_json = path.suffix.lower() in (".jsonl", ".ndjson")
    for number, line in enumerate(_lines(path), 1):
        where = f"{path}, line {number}"
        try:
            if line.strip():
                yield _from_record(where, json.loads(line) if holds_json else line.strip())
        except json.JSONDecodeError as error:
            raise BertfuseError(f"{where} is not JSON: {error.msg}") from error
        except (ValueError, RecursionError) as error:
            raise BertfuseError(f"{where} cannot be read: {error}") from error


def stream_examples(path: Path, needs_header: bool = False) -> Iterator[Example]:
    """The file's ending tells its format. Any other is one text a line."""
    if path is not STDIN and (path.is_dir() or not path.exists()):
        raise BertfuseError(f"{path} does not exist, or is not a file")
    from_csv = functools.partial(_from_csv, needs_header=needs_header)
    readers: dict[str, Callable[[Path], Iterator[Example]]] = {
        ".csv": from_csv,
        ".tsv": from_csv,
        ".json": _from_json,
        ".parquet": _from_parquet,
    }
    try:
        examples = readers.get(path.suffix.lower(), _from_lines)(path)
        if (first := next(examples, None)) is None:
            raise BertfuseError(f"{path} holds no example")
        yield first
        yield from examples
    except UnicodeDecodeError as error:
        raise BertfuseError(f"{path} is not UTF-8 text (byte {error.start}): save it as UTF-8") from error
    except (csv.Error, ValueError, RecursionError) as error:
        raise BertfuseError(f"{path} cannot be read: {error}") from error


def read_examples(path: Path) -> list[Example]:
    _require_small(path, "give a sample of it")
    return list(stream_examples(path))
