"""Answers from span logits, and SQuAD's scores for them."""

import re
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import softmax

from pipeline.plugins.errors import BertfuseError
from pipeline.text.batches import Row, encode
from pipeline.text.examples import Example

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

_WINDOW, _OVERLAP = 384, 128
_LONGEST_ANSWER = 30  # tokens
_MOST_SPECIAL_TOKENS = 4


@dataclass(frozen=True)
class Span:
    answer: str = ""
    start: int = 0
    end: int = 0
    score: float = 0.0  # the probability of this start and this end, in their window
    no_answer: bool = True  # the model prefers token 0, which SQuAD 2 models use to abstain


def _window(longest: int) -> tuple[int, int]:
    """Its length, and its overlap with the next."""
    length = min(longest, _WINDOW)
    return length, length * _OVERLAP // _WINDOW


def require_short_question(tokenizer: "Tokenizer | None", example: Example, longest: int) -> None:
    length, overlap = _window(longest)
    if len(encode(tokenizer, [example.texts[:1]], length)[0]) > (most := length - overlap - _MOST_SPECIAL_TOKENS):
        raise BertfuseError(f"{example.where} has a question of more than {most} tokens: is it the context?")


def windows_of(tokenizer: "Tokenizer | None", pairs: Sequence[tuple[str, ...]], longest: int) -> list[list["Encoding"]]:
    """Each question with overlapping parts of its context."""
    return [[first, *first.overflowing] for first in encode(tokenizer, pairs, *_window(longest))]


def best_span(context: str, windows: Iterable[tuple["Encoding", Row]]) -> Span:
    """Each window has its start and end logits."""
    best, span, abstaining = -np.inf, Span(), np.inf
    for encoding, logits in windows:
        starts, ends = (values.astype(float) for values in logits)
        inside = np.flatnonzero([part == 1 for part in encoding.sequence_ids])
        abstaining = min(abstaining, starts[0] + ends[0])
        if not inside.size:
            continue
        lengths = inside - inside[:, None]
        scores = np.where((lengths >= 0) & (lengths < _LONGEST_ANSWER), starts[inside, None] + ends[inside], -np.inf)
        first, last = np.unravel_index(scores.argmax(), scores.shape)
        if scores[first, last] > best:
            best, allowed = scores[first, last], [*inside, 0]
            start, end = encoding.offsets[inside[first]][0], encoding.offsets[inside[last]][1]
            score = softmax(starts[allowed])[first] * softmax(ends[allowed])[last]
            span = Span(context[start:end], start, end, float(score))
    return replace(span, no_answer=bool(abstaining > best))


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
