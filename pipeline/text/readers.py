"""Reads examples from plain text, CSV, JSON Lines, Parquet, a JSON list or SQuAD's JSON."""

import csv
import itertools
import json
import lzma
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pipeline.console import say
from pipeline.plugins.errors import BertfuseError
from pipeline.text.columns import Columns, Places
from pipeline.text.delimited import BLANK, read_table
from pipeline.text.examples import Example
from pipeline.text.lines import STDIN, format_of, is_compressed, lines_of, not_text, opened

MAX_BYTES = 256 << 20  # of a file that is read whole
_EMPTY = "Empty or null cells taken as the empty text"
_PARQUET_ROWS = 1024  # in memory at a time


def _too_large(path: Path, advice: str) -> BertfuseError:
    return BertfuseError(f"{path} is larger than {MAX_BYTES >> 20} MiB, which is the limit: {advice}")


def _require_small(path: Path, advice: str) -> None:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise _too_large(path, advice)


class InputFile:
    """A file's examples, in order. Its ending tells its format, and any other ending means one text a line."""

    def __init__(self, path: Path, columns: Columns) -> None:
        if path is not STDIN and (path.is_dir() or not path.exists()):
            raise BertfuseError(f"{path} does not exist, or is not a file")
        self._path, self._name, self._columns = path, str(path), columns
        self._counts: Counter[str] = Counter()
        self.kept_types: dict[str, Any] = {}  # Arrow's, once a Parquet file is open

    def notes(self) -> list[str]:
        """What was skipped so far, or not taken as it stands."""
        return [f"{what}: {count:,}." for what, count in self._counts.items() if count]

    def _text(self, where: str, cell: Any) -> str:
        if cell is None or cell == "" or cell != cell:  # pandas holds a missing text as NaN
            self._counts[_EMPTY] += 1
            return ""
        if not isinstance(cell, str):
            raise BertfuseError(f"{where} has {cell!r:.60} where a text should be")
        return cell

    def _example(self, where: str, row: int, cells: Sequence[Any], places: Places) -> Example:
        texts = tuple([self._text(where, cells[place]) for place in places.texts])
        target = None if places.target is None else cells[places.target]
        kept = tuple([cells[place] for place in places.kept]) if places.kept else ()
        return Example(where, texts, target, places.text_name, row, kept)

    def _require_no_columns(self, where: str) -> None:
        if self._columns.given:
            raise BertfuseError(
                f"{where} is plain text, with no columns for --text-column, --pair-column or --keep: "
                "those need records in a .csv, .tsv, .jsonl, .json or .parquet file"
            )

    def _plain(self) -> Iterator[Example]:
        self._require_no_columns(self._name)
        for number, line in lines_of(self._path):
            if line.isspace():
                self._counts[BLANK] += 1
            else:
                yield Example(f"{self._name}, line {number}", (line.rstrip("\r\n"),), None, "text", number - 1)

    def _delimited(self) -> Iterator[Example]:
        names, rows = read_table(self._path, self._columns, self._counts)
        places = self._columns.places_in(self._name, names)
        for number, row, cells in rows:
            yield self._example(f"{self._name}, line {number}", row, cells, places)

    def _records(self, records: Iterable[tuple[str, Any]]) -> Iterator[Example]:
        """Each record may have keys of its own."""
        names, places = None, None
        for row, (where, record) in enumerate(records):
            if isinstance(record, dict):
                if (keys := tuple(record)) != names or places is None:
                    names, places = keys, self._columns.places_in(where, keys)
                yield self._example(where, row, tuple(record.values()), places)
            else:
                self._require_no_columns(where)
                yield Example(where, (self._text(where, record),), row=row)

    def _json_lines(self) -> Iterator[tuple[str, Any]]:
        for number, line in lines_of(self._path):
            if line.isspace():
                self._counts[BLANK] += 1
                continue
            where = f"{self._name}, line {number}"
            try:
                yield where, json.loads(line)
            except json.JSONDecodeError as error:
                raise BertfuseError(f"{where} is not JSON: {error.msg}") from error
            except (ValueError, RecursionError) as error:
                raise BertfuseError(f"{where} cannot be read: {error}") from error

    def _json(self) -> Iterator[tuple[str, Any]]:
        _require_small(self._path, "use JSON Lines")
        with opened(self._path) as file:
            if len(text := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise _too_large(self._path, "use JSON Lines")
        if "\0" in text:
            raise not_text(self._name)
        try:
            content = json.loads(text)
        except json.JSONDecodeError as error:
            advice = ". If it has a record on each line, name it .jsonl" if error.msg == "Extra data" else ""
            raise BertfuseError(f"{self._name}, line {error.lineno} is not JSON: {error.msg}{advice}") from error
        if isinstance(content, list):
            yield from ((f"{self._name}, item {number}", item) for number, item in enumerate(content, 1))
            return
        try:
            for paragraph in (paragraph for article in content["data"] for paragraph in article["paragraphs"]):
                for each in paragraph["qas"]:
                    answers = [str(answer["text"]) for answer in each.get("answers", [])]
                    record = {"id": each.get("id"), "question": each["question"], "context": paragraph["context"]}
                    yield f"{self._name}, question {each.get('id')}", record | {"target": answers}
        except (KeyError, TypeError, AttributeError) as error:
            raise BertfuseError(f"{self._name} is neither a JSON list nor in SQuAD's layout ({error!r})") from error

    def _parquet(self) -> Iterator[Example]:
        import pyarrow
        from pyarrow import parquet

        try:
            with parquet.ParquetFile(self._path) as file:
                schema, row = file.schema_arrow, 0
                places = self._columns.places_in(self._name, schema.names)
                kept = zip(self._columns.keep, places.kept, strict=True)
                self.kept_types.update({name: schema.types[place] for name, place in kept})
                used = {*places.texts, *places.kept, *([] if places.target is None else [places.target])}
                names = [schema.names[place] for place in sorted(used)]
                places = self._columns.places_in(self._name, names)
                for batch in file.iter_batches(_PARQUET_ROWS, columns=names):
                    for cells in zip(*(batch[name].to_pylist() for name in names), strict=True):
                        yield self._example(f"{self._name}, row {row} (from 0)", row, cells, places)
                        row += 1
        except (pyarrow.ArrowException, OSError, KeyError) as error:
            raise BertfuseError(f"{self._name} cannot be read as Parquet: {error}") from error

    def _examples(self) -> Iterator[Example]:
        match format_of(self._path):
            case ".csv" | ".tsv":
                return self._delimited()
            case ".jsonl" | ".ndjson":
                return self._records(self._json_lines())
            case ".json":
                return self._records(self._json())
            case ".parquet":
                return self._parquet()
        return self._plain()

    def __iter__(self) -> Iterator[Example]:
        try:
            examples = self._examples()
            if (first := next(examples, None)) is None:
                raise BertfuseError(f"{self._name} holds no example")
            yield from itertools.chain([first], examples)
        except (csv.Error, ValueError, RecursionError, OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            how = " as a compressed file" * is_compressed(self._path)
            raise BertfuseError(f"{self._name} cannot be read{how}: {error}") from error


def read_examples(path: Path) -> list[Example]:
    """The whole file, for `evaluate` and calibration."""
    _require_small(path, "give a sample of it")
    file, examples, characters = InputFile(path, Columns(has_flags=False)), [], 0
    for example in file:
        examples.append(example)
        characters += sum(map(len, example.texts)) + 1
        if characters > MAX_BYTES and is_compressed(path):
            raise _too_large(path, "give a sample of it")
    for note in file.notes():
        say(note)
    return examples
