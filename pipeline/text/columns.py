"""Which columns of a file hold the texts, the right answer, and what is to be copied to the output."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.plugins.errors import BertfuseError

OPENS_PAIR = ("sentence1", "text1", "texta", "question", "query", "premise")
_TEXT = ("text", "sentence", *OPENS_PAIR)
_PAIR = ("textpair", "sentence2", "text2", "textb", "context", "passage", "hypothesis")
_TARGET = ("label", "score", "target", "similarity")
_MOST_LISTED = 30


@functools.lru_cache(1024)
def plain(name: str) -> str:
    """Without case and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(f"'{name:.60}'" for name in names[:_MOST_LISTED]) + more or "none"


@dataclass(frozen=True)
class Places:
    """Positions among a row's cells."""

    texts: tuple[int, ...]
    target: int | None
    kept: tuple[int, ...]
    text_name: str  # the usual name by which the first text was found, or "text" if the user chose it


@dataclass(frozen=True)
class Columns:
    """What the user asked for. A text column that is not given is found by its usual names."""

    text: str | None = None
    pair: str | None = None
    keep: tuple[str, ...] = ()
    has_flags: bool = True  # only `run` has --text-column and --pair-column

    @property
    def given(self) -> bool:
        return self.text is not None or self.pair is not None or bool(self.keep)

    def names_a_text(self, cells: Sequence[str]) -> bool:
        wanted = (*_TEXT, *_PAIR) if self.text is None else (plain(self.text),)
        return any(plain(cell) in wanted for cell in cells)

    def _usual(
        self, where: str, names: Sequence[str], usual: Sequence[str], flag: str, taken: int | None
    ) -> int | None:
        found = [place for place, name in enumerate(names) if plain(name) in usual and place != taken]
        if len(found) > 1:
            one, other = (names[place] for place in found[:2])
            remedy = f"choose with {flag}" if self.has_flags and one != other else "rename one"
            raise BertfuseError(f"{where} has both '{one}' and '{other}', and either could be the text: {remedy}")
        return found[0] if found else None

    def places_in(self, where: str, names: Sequence[str]) -> Places:
        pair = None if self.pair is None else _place(where, names, self.pair, "--pair-column")
        if self.text is not None:
            text, text_name = _place(where, names, self.text, "--text-column"), "text"
        elif (usual := self._usual(where, names, _TEXT, "--text-column", pair)) is not None:
            text, text_name = usual, plain(names[usual])
            pair = self._usual(where, names, _PAIR, "--pair-column", text) if pair is None else pair
        else:
            raise self.no_text(where, names)
        plains = list(map(plain, names))
        target = next((plains.index(name) for name in _TARGET if name in plains), None)
        kept = tuple(_place(where, names, name, "--keep") for name in self.keep)
        return Places((text,) if pair is None else (text, pair), target, kept, text_name)

    def no_text(self, where: str, names: Sequence[str]) -> BertfuseError:
        if self.text is not None:
            return _missing(where, names, self.text, "--text-column")
        remedy = "choose one with --text-column" if self.has_flags else "name one text, or a pair text and text_pair"
        return BertfuseError(f"{where} has no text under a usual name. Its columns are {_listed(names)}: {remedy}")


def _missing(where: str, names: Sequence[str], wanted: str, flag: str) -> BertfuseError:
    return BertfuseError(f"{where} has no column '{wanted}' for {flag}, only {_listed(names)}")


def _place(where: str, names: Sequence[str], wanted: str, flag: str) -> int:
    found = [place for place, name in enumerate(names) if name == wanted]
    found = found or [place for place, name in enumerate(names) if plain(name) == plain(wanted) != ""]
    if len(found) > 1:
        raise BertfuseError(f"{where} has {len(found)} columns named '{wanted}', so {flag} is unclear: rename one")
    if not found:
        raise _missing(where, names, wanted, flag)
    return found[0]
