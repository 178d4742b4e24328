"""Reads examples from plain text, CSV, JSON Lines, a JSON list or SQuAD's JSON."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.plugins.errors import BertfuseError

MAX_BYTES = 256 << 20
_FIRST = ("text", "sentence", "sentence1", "text1", "texta", "question", "query", "premise")
_SECOND = ("textpair", "sentence2", "text2", "textb", "context", "passage", "hypothesis")
_TARGET = ("label", "score", "target", "similarity")
_NAMING = "name the columns text (or sentence1 and sentence2), and label or score"
_HEADER_WITHIN = 10  # rows: spreadsheets often have a title above it


@dataclass(frozen=True)
class Example:
    where: str
    texts: tuple[str, ...]  # one, or a pair
    target: Any = None  # a label, a score, or the list of a question's right answers


def _plain(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name).lower())


def _from_record(where: str, record: Any) -> Example:
    if isinstance(record, str):
        return Example(where, (record,))
    fields = {_plain(name): value for name, value in record.items()} if isinstance(record, Mapping) else {}
    first, second, target = (
        next((fields[n] for n in names if n in fields), None) for names in (_FIRST, _SECOND, _TARGET)
    )
    if first == "" or second == "":
        raise BertfuseError(f"{where} has an empty text: fill it in, or remove the row")
    if not isinstance(first, str) or not isinstance(second, str | None):
        raise BertfuseError(f"{where} has no text: {_NAMING}")
    return Example(where, (first,) if second is None else (first, second), target)


def _cells(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """Each row that is not blank, with its line."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    return [(line, row) for line, row in rows if any(row)]


def _header_at(rows: list[tuple[int, list[str]]]) -> int | None:
    return next(
        (i for i, (_, row) in enumerate(rows[:_HEADER_WITHIN]) if set(map(_plain, row)) & {*_FIRST, *_SECOND}), None
    )


def _from_csv(path: Path, text: str) -> Iterator[Example]:
    def fit(rows: list[tuple[int, list[str]]]) -> tuple[bool, float]:
        """A delimiter is right if it reveals a header, or else gives most rows the same several cells."""
        widths = [len(row) for _, row in rows] or [1]
        usual = max(set(widths), key=widths.count)
        return _header_at(rows) is not None, (usual > 1) * widths.count(usual) / len(widths)

    rows = max((_cells(text, delimiter) for delimiter in "\t;,"), key=fit)
    if (at := _header_at(rows)) is not None:
        header, rows = rows[at][1], rows[at + 1 :]
    else:
        width = len(rows[0][1]) if rows else 1
        if width > 3:
            raise BertfuseError(f"{path} has {width} columns and no header that says which to use: {_NAMING}")
        header = [["text"], ["text", "label"], ["text", "text_pair", "label"]][width - 1]
    for line, row in rows:
        if len(row) < len(header) or any(row[len(header) :]):
            raise BertfuseError(
                f"{path}, line {line} has {len(row)} cells, not {len(header)}: quote any text that holds the delimiter"
            )
        yield _from_record(f"{path}, line {line}", dict(zip(header, row, strict=False)))


def _from_json(path: Path, text: str) -> Iterator[Example]:
    content = json.loads(text)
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


def _from_lines(path: Path, text: str) -> Iterator[Example]:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        where = f"{path}, line {number}"
        try:
            if line.strip():
                yield _from_record(
                    where, json.loads(line) if path.suffix.lower() in (".jsonl", ".ndjson") else line.strip()
                )
        except json.JSONDecodeError as error:
            raise BertfuseError(f"{where} is not JSON: {error.msg}") from error


def read_examples(path: Path) -> list[Example]:
    """The file's ending tells its format. Any other is one text a line."""
    if not path.is_file():
        raise BertfuseError(f"{path} does not exist, or is not a file")
    if path.stat().st_size > MAX_BYTES:
        raise BertfuseError(f"{path} is larger than {MAX_BYTES >> 20} MiB, which is the limit: give a sample of it")
    reader = {".csv": _from_csv, ".tsv": _from_csv, ".json": _from_json}.get(path.suffix.lower(), _from_lines)
    try:
        text = path.read_bytes().decode("utf-8-sig")
        if "\0" in text:
            raise BertfuseError(f"{path} is not UTF-8 text (it holds zero bytes): save it as UTF-8")
        examples = list(reader(path, text))
    except UnicodeDecodeError as error:
        raise BertfuseError(f"{path} is not UTF-8 text (byte {error.start}): save it as UTF-8") from error
    except (csv.Error, json.JSONDecodeError, RecursionError) as error:
        raise BertfuseError(f"{path} cannot be read: {error}") from error
    if not examples:
        raise BertfuseError(f"{path} holds no example")
    return examples
