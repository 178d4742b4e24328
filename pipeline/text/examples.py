"""One text or pair of texts, with where it came from."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

from pipeline.plugins.errors import BertfuseError
from pipeline.text.columns import OPENS_PAIR
from pipeline.text.lines import is_text, not_text

MAX_CHARACTERS = 1 << 20  # of one text
_COUNTS = {1: "one text", 2: "a pair of texts"}


def is_plain(value: Any) -> TypeGuard[str]:
    """Whether it is one text that can be taken as it is."""
    return isinstance(value, str) and len(value) <= MAX_CHARACTERS and is_text(value)


@dataclass(slots=True)  # a frozen one takes three times as long to make, and there is one for each row
class Example:
    where: str
    texts: tuple[str, ...]  # one, or a pair
    target: Any = None  # a label, a score, or the list of a question's right answers
    column: str = "text"  # that the first text came from
    row: int = 0  # in the input, from 0
    kept: tuple[Any, ...] = ()  # cells to copy to the output

    def __post_init__(self) -> None:
        for text in self.texts:
            if len(text) > MAX_CHARACTERS:
                raise BertfuseError(
                    f"{self.where} is longer than {MAX_CHARACTERS:,} characters, which is the limit: split it"
                )
            if not is_text(text):
                raise not_text(self.where)

    def require_texts(self, count: int | None, use: str) -> None:
        """With no count, either will do, but not half of a pair."""
        if count is None and len(self.texts) == 1 and self.column in OPENS_PAIR:
            raise BertfuseError(
                f"{self.where} has the column '{self.column}' but no second text: name that one text_pair, or "
                f"give `run` its name with --pair-column. If there is none, rename '{self.column}' to text, or give "
                "it with --text-column"
            )
        if count and len(self.texts) != count:
            raise BertfuseError(f"{self.where} has {_COUNTS[len(self.texts)]}, but {use} takes {_COUNTS[count]}")


def from_values(values: Iterable[Any]) -> Iterator[Example]:
    """Each value is a text or a pair of them."""
    for number, value in enumerate(values, 1):
        if isinstance(value, str):
            yield Example(f"text {number}", (value,), None, "text", number - 1)
        elif isinstance(value, tuple | list) and len(value) in _COUNTS and all(isinstance(v, str) for v in value):
            yield Example(f"text {number}", tuple(value), None, "text", number - 1)
        else:
            raise BertfuseError(f"text {number} is neither a string nor a pair of strings, but {value!r:.60}")
