"""Answers from span logits, and SQuAD's scores for them."""

import math
import re
import string
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import logsumexp

from pipeline.artifact.record import Route
from pipeline.plugins.errors import BertfuseError
from pipeline.text.batches import Row, encode
from pipeline.text.examples import Example

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

Windows = Iterable[tuple["Encoding", Row]]  # of one context, each with its start and end logits
_WINDOW, _OVERLAP = 384, 128
_LONGEST_ANSWER, _CANDIDATES = 15, 12  # tokens, and spans a window: those of transformers' pipeline
_LONGEST_SQUAD_ANSWER = 30
_MOST_SPECIAL_TOKENS = 4


@dataclass(frozen=True)
class Span:
    answer: str = ""
    start: int = 0
    end: int = 0
    score: float = 0.0  # the sum of the probabilities of the likely spans with this text
    no_answer: bool = True  # the model prefers token 0, which SQuAD 2 models use to abstain


def window_of(longest: int) -> tuple[int, int]:
    """Its length, and its overlap with the next."""
    length = min(longest, _WINDOW)
    return length, length * _OVERLAP // _WINDOW


def require_short_question(tokenizer: "Tokenizer | None", example: Example, longest: int) -> None:
    length, overlap = window_of(longest)
    if len(encode(tokenizer, [example.texts[:1]], length)[0]) > (most := length - overlap - _MOST_SPECIAL_TOKENS):
        raise BertfuseError(f"{example.where} has a question of more than {most} tokens: is it the context?")


def windows_of(
    tokenizer: "Tokenizer | None", pairs: Sequence[tuple[str, ...]], longest: int, route: Route
) -> list[list["Encoding"]]:
    """Each question with overlapping parts of its context."""
    return [[first, *first.overflowing] for first in encode(tokenizer, pairs, *window_of(longest), route=route)]


def _spans(
    encoding: "Encoding", starts: np.ndarray, ends: np.ndarray, longest: int, count: int
) -> Iterator[tuple[int, int, float]]:
    """The context's best spans, best first: the first token, the last, and the sum of their logits."""
    inside = _context(encoding)
    firsts, extra = np.nonzero(np.arange(inside.size)[:, None] + np.arange(longest) < inside.size)
    firsts, lasts = inside[firsts], inside[firsts + extra]
    sums = starts[firsts].astype(float) + ends[lasts]
    best = np.argsort(-sums, kind="stable")[:count]
    return zip(firsts[best].tolist(), lasts[best].tolist(), sums[best].tolist(), strict=True)


def _context(encoding: "Encoding") -> np.ndarray:
    return np.flatnonzero([part == 1 for part in encoding.sequence_ids])


def _word_at(encoding: "Encoding", token: int) -> tuple[int, int]:
    word = encoding.token_to_word(token)
    return (word is not None and encoding.word_to_chars(word, 1)) or encoding.offsets[token]


def best_span(context: str, windows: Windows) -> Span:
    """As transformers' pipeline chooses: spans grow to whole words, and those with the same text add up."""
    places: dict[str, tuple[int, int]] = {}
    scores: defaultdict[str, float] = defaultdict(float)
    abstaining = 1.0
    for encoding, (starts, ends) in windows:
        allowed = [0, *_context(encoding)]
        total = logsumexp(starts[allowed].astype(float)) + logsumexp(ends[allowed].astype(float))
        abstaining = min(abstaining, math.exp(float(starts[0]) + float(ends[0]) - total))
        for first, last, logit in _spans(encoding, starts, ends, _LONGEST_ANSWER, _CANDIDATES):
            start, end = _word_at(encoding, first)[0], _word_at(encoding, last)[1]
            places.setdefault(text := context[start:end].lower(), (start, end))
            scores[text] += math.exp(logit - total)
    if not scores:
        return Span()
    start, end = places[best := max(scores, key=scores.__getitem__)]
    return Span(context[start:end], start, end, scores[best], abstaining > scores[best])


def squad_answer(context: str, windows: Windows, may_abstain: bool) -> str:
    """As published SQuAD scores choose: the one span with the highest logits."""
    best, answer, abstaining = -math.inf, "", math.inf
    for encoding, (starts, ends) in windows:
        abstaining = min(abstaining, float(starts[0]) + float(ends[0]))
        for first, last, logit in _spans(encoding, starts, ends, _LONGEST_SQUAD_ANSWER, 1):
            if logit > best:
                best, answer = logit, context[encoding.offsets[first][0] : encoding.offsets[last][1]]
    return "" if may_abstain and abstaining > best else answer


def _words(text: str) -> list[str]:
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def exact_and_f1(answer: str, right_answers: list[str]) -> tuple[float, float]:
    found, exact, f1 = _words(answer), 0.0, 0.0
    for wanted in map(_words, right_answers or [""]):
        shared = (Counter(found) & Counter(wanted)).total()
        exact = max(exact, float(found == wanted))
        f1 = max(f1, 2 * shared / (len(found) + len(wanted)) if found and wanted else float(found == wanted))
    return exact, f1
