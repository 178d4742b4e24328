"""Opens a text file, compressed or not, and gives its lines."""

import bz2
import gzip
import io
import lzma
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.plugins.errors import BertfuseError

STDIN = Path("standard input")
MAX_LINE = 1 << 24  # characters, with all of its columns
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_NOT_TEXT = {
    b"\x1f\x8b": "is compressed with gzip: unpack it, or give a file whose name ends in .gz",
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard: unpack it",
    b"PK\x03\x04": "is a compressed ZIP archive or a spreadsheet: unpack it, or save it as CSV in UTF-8",
}


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _OPENERS


def format_of(path: Path) -> str:
    """The ending, such as .csv for texts.csv.gz."""
    return Path(path.stem if is_compressed(path) else path).suffix.lower()


def is_text(text: str) -> bool:
    try:
        return "\0" not in text and (text.isascii() or bool(text.encode()))
    except UnicodeEncodeError:  # undecodable bytes arrive as surrogates
        return False


def not_text(where: str) -> BertfuseError:
    return BertfuseError(f"{where} is not UTF-8 text: save it as UTF-8")


@contextmanager
def opened(path: Path) -> Iterator[io.TextIOWrapper]:
    opener = _OPENERS.get(path.suffix.lower(), open)
    with open(sys.stdin.fileno(), "rb", closefd=False) if path is STDIN else opener(path, "rb") as file:
        if kind := next((said for start, said in _NOT_TEXT.items() if file.peek(4).startswith(start)), None):
            raise BertfuseError(f"{path} {kind}")
        with io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline="") as text:
            yield text


def lines_of(path: Path) -> Iterator[tuple[int, str]]:
    """Each with its number and its line break."""
    with opened(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise BertfuseError(f"{path}, line {number} is longer than the limit of {MAX_LINE:,} characters")
            if not is_text(line):
                raise not_text(f"{path}, line {number}")
            yield number, line
