"""Reads CSV and TSV. The header line decides the delimiter, and a stray quote never joins two rows in silence."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.plugins.errors import BertfuseError
from pipeline.text.columns import Columns
from pipeline.text.lines import MAX_LINE, format_of, lines_of

BLANK = "Blank lines skipped"
_TITLE = "Title lines skipped above the header"
_UNQUOTED = "Rows whose quotes were read as a spreadsheet's quoting, and not as text"
_JOINED = "Rows whose quotes join lines that could each be a row"
_DELIMITERS = "\t;,"
_ONE_COLUMN = "\0"  # as a delimiter: no line holds it
_FIRST_LINES = 200
_WITHOUT_HEADER = {1: ["text"], 2: ["text", "label"], 3: ["text", "text_pair", "label"]}
_NEEDS_QUOTES = re.compile(r'["\t,\r\n]|^$')

Line = tuple[int, str]


@dataclass(frozen=True)
class _Layout:
    names: list[str]
    delimiter: str
    start: int  # the lines before the first row of data
    padded: bool = False  # a space follows each delimiter
    quotes_may_be_text: bool = False  # most TSV files are written without quoting


def _split(lines: Sequence[str], delimiter: str) -> list[list[str]]:
    return [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]


def _cells(line: str, delimiter: str) -> list[str]:
    return _split([line], delimiter)[0]


def _is_blank(line: str) -> bool:
    return not line.strip(_DELIMITERS + " \r\n")


def _is_padded(line: str, delimiter: str) -> bool:
    return line.count(delimiter) == line.count(delimiter + " ") > 0


def _is_title(lines: Sequence[str], header: Sequence[str], delimiter: str) -> bool:
    """A title fills only the first cell. Empty cells or a blank line tell it from the top of a lone column."""
    lines = [line for line in lines if not line.startswith(("# ", "sep="))]
    rows = [_cells(line, delimiter) for line in lines if not _is_blank(line)]
    set_apart = len(rows) < len(lines) or all(len(row) == len(header) for row in rows)
    return sum(map(bool, header)) > 1 and set_apart and not any(any(row[1:]) for row in rows)


def _with_header(lines: Sequence[str], columns: Columns, is_tsv: bool, notes: Counter[str]) -> _Layout | None:
    filled = [index for index, line in enumerate(lines) if not _is_blank(line)]
    for index, delimiter in itertools.product(filled[:10], _DELIMITERS):
        line, above = lines[index], lines[filled[0] : index]
        names = _cells(line, delimiter)
        if len(names) == 1 and any(len(_cells(line, other)) > 1 for other in _DELIMITERS) and columns.text != names[0]:
            continue
        if columns.names_a_text(names) and (not above or _is_title(above, names, delimiter)):
            notes.update({_TITLE: filled.index(index), BLANK: index - filled.index(index)})
            loose = (delimiter == "\t" if len(names) > 1 else is_tsv) and not line.rstrip().endswith('"')
            delimiter = delimiter if len(names) > 1 else _ONE_COLUMN
            return _Layout(names, delimiter, index + 1, _is_padded(line, delimiter), loose)
    return None


def _without_header(path: Path, lines: Sequence[str], columns: Columns, notes: Counter[str]) -> _Layout:
    """`evaluate` and calibration take up to three columns by their order."""

    def rows_split_alike(delimiter: str) -> int:
        widths = [len(row) for row in _split(lines, delimiter) if any(row)]
        return widths.count(widths[0]) if widths and widths[0] > 1 else 0

    delimiter = max(_DELIMITERS, key=rows_split_alike)
    first, *rest = [row for row in _split(lines, delimiter) if any(row)] or [[]]
    starts_with_ids = len(first) > 1 and rest and all(row[0].isdigit() for row in rest)
    if columns.has_flags or len(first) not in _WITHOUT_HEADER or starts_with_ids:
        raise columns.no_text(f"{path}, whose first line must be its header,", first)
    names = _WITHOUT_HEADER[len(first)]
    notes[f"Columns without a header, read in order as {', '.join(names)}"] = len(names)
    loose = delimiter == "\t" if len(first) > 1 else format_of(path) == ".tsv"
    delimiter = delimiter if len(first) > 1 else _ONE_COLUMN
    return _Layout(names, delimiter, 0, all(_is_padded(line, delimiter) for line in lines if line.strip()), loose)


class _Rows:
    """Splits lines into cells. Lines that a quote drew in can be put back, if the quote turns out to be text."""

    def __init__(self, path: Path, lines: Iterator[Line], layout: _Layout, notes: Counter[str]) -> None:
        self._path, self._lines, self._layout, self._notes = path, lines, layout, notes
        self._put_back: deque[Line] = deque()

    def _next(self) -> Line | None:
        return self._put_back.popleft() if self._put_back else next(self._lines, None)

    def _as_written(self, line: str) -> list[str]:
        cells = line.rstrip("\r\n").split(self._layout.delimiter)
        return [cell.lstrip(" ") for cell in cells] if self._layout.padded else cells

    def _quoted(self, number: int, line: str) -> list[str]:
        layout, drawn_in = self._layout, []

        def source() -> Iterator[str]:
            yield line
            while following := self._next():
                drawn_in.append(following)
                yield following[1]

        try:
            cells = next(csv.reader(source(), delimiter=layout.delimiter, skipinitialspace=layout.padded, strict=True))
        except csv.Error as error:
            if layout.quotes_may_be_text:
                self._put_back.extendleft(reversed(drawn_in))
                return self._as_written(line)
            fault = "opens a quote that it never closes" if drawn_in or line.count('"') % 2 else "goes on after a quote"
            raise BertfuseError(
                f'{self._path}, line {number} {fault}: put the whole cell in quotes, and write each quote in it as ""'
            ) from error
        lines = [line, *(text for _, text in drawn_in)]
        if layout.quotes_may_be_text:
            return self._unless_text(number, lines, cells)
        if drawn_in and self._each_is_a_row(lines):
            self._notes[_JOINED] += 1
        return cells

    def _each_is_a_row(self, lines: list[str]) -> bool:
        return all(len(self._as_written(line)) == len(self._layout.names) for line in lines if line.strip())

    def _unless_text(self, number: int, lines: list[str], cells: list[str]) -> list[str]:
        """Quotes that are well formed count as quoting only around a cell that a spreadsheet would quote."""
        each_is_a_row = self._each_is_a_row(lines)
        if len(lines) > 1 and each_is_a_row:
            raise BertfuseError(
                f"{self._path}, line {number} opens a quote that ends on line {number + len(lines) - 1}, so these "
                "lines could be one row or several: remove the quote, or save the file as CSV or JSON Lines"
            )
        if len(lines) == 1 and each_is_a_row:
            written = self._as_written(lines[0])
            changed = [cell for cell, own in zip(cells, written, strict=False) if cell != own]
            if len(cells) != len(written) or not any(map(_NEEDS_QUOTES.search, changed)):
                return written
        self._notes[_UNQUOTED] += any(cells)
        return cells

    def __iter__(self) -> Iterator[tuple[int, int, list[str]]]:
        width, row = len(self._layout.names), 0
        nothing = " \t\r\n" + self._layout.delimiter
        while numbered := self._next():
            number, line = numbered
            if not line.strip(nothing):
                self._notes[BLANK] += 1
                row += self._layout.delimiter in line  # pandas and pyarrow count a row of empty cells
                continue
            cells = self._quoted(number, line) if '"' in line else self._as_written(line)
            if len(cells) != width and (len(cells) < width or any(map(str.strip, cells[width:]))):
                raise BertfuseError(
                    f"{self._path}, line {number} has {len(cells)} cells, not {width}: "
                    "give each row every column, and quote any text that holds the delimiter"
                )
            yield number, row, cells
            row += 1


def read_table(
    path: Path, columns: Columns, notes: Counter[str]
) -> tuple[list[str], Iterator[tuple[int, int, list[str]]]]:
    """The columns' names, and each row's line, index and cells. `notes` counts what was not taken as it stands."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    lines = lines_of(path)
    first = list(itertools.islice(lines, _FIRST_LINES))
    if all(map(_is_blank, texts := [line for _, line in first])):
        raise BertfuseError(f"{path} holds no example")
    layout = _with_header(texts, columns, format_of(path) == ".tsv", notes) or _without_header(
        path, texts, columns, notes
    )
    return layout.names, iter(_Rows(path, itertools.chain(first[layout.start :], lines), layout, notes))
