"""Answers from span logits, and SQuAD's scores for them."""

import itertools
import math
import re
import string
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pipeline.artifact.record import Route
from pipeline.plugins.errors import BertfuseError
from pipeline.text.batches import Row
from pipeline.text.examples import Example
from pipeline.text.tokenising import SharedTokenizer

if TYPE_CHECKING:
    from tokenizers import Encoding

Window = tuple["Encoding", Row]  # with its start and end logits
Windows = Sequence[Window]  # of one context
_WINDOW, _OVERLAP = 384, 128
_LONGEST_ANSWER, _CANDIDATES = 15, 12  # tokens, and spans a window: those of transformers' pipeline
_LONGEST_SQUAD_ANSWER = 30
_MOST_SPECIAL_TOKENS = 4
_WINDOWS_AT_ONCE = 64  # their logits fit in a core's cache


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


def require_short_question(tokenizer: SharedTokenizer, example: Example, longest: int, route: Route) -> None:
    (length, overlap), question = window_of(longest), example.texts[0]
    most = length - overlap - _MOST_SPECIAL_TOKENS
    # An ASCII character is at most one token, and one more that marks the start of a word.
    if question.isascii() and 2 * len(question) + _MOST_SPECIAL_TOKENS <= most:
        return
    try:  # with the windows' settings, since others would wait for the chunks that are being tokenised
        tokens = len(tokenizer.encode([(question,)], length, overlap, route=route)[0])
    except BertfuseError as error:
        if error.__cause__ is None:
            raise
        tokens = length  # it has no second text to cut
    if tokens > most:
        raise BertfuseError(f"{example.where} has a question of more than {most} tokens: is it the context?")


def windows_of(
    tokenizer: SharedTokenizer, pairs: Sequence[tuple[str, ...]], longest: int, route: Route
) -> list[list["Encoding"]]:
    """Each question with overlapping parts of its context."""
    return [[first, *first.overflowing] for first in tokenizer.encode(pairs, *window_of(longest), route=route)]


class _Choices(NamedTuple):
    """What one window offers. Each logit is the sum of a start's and an end's."""

    spans: list[tuple[int, int, float]]  # the best first: its first token, its last, and its logit
    abstaining: float  # token 0's logit
    total: float  # the logarithm of the sum that turns these logits into probabilities


def _highest(values: np.ndarray, count: int) -> np.ndarray:
    """The columns of each row's highest values, in order. NaN comes first, so that it shows in the answer's score."""
    return np.argsort(np.fmax(-values, -np.inf), kind="stable")[:, :count]


def _choices(windows: Windows, longest: int, count: int) -> Iterator[_Choices]:
    """Of equal spans, the one that starts first wins, and then the shorter."""
    parts = [encoding.sequence_ids for encoding, _ in windows]
    sizes = [part.count(1) for part in parts]
    offsets = [part.index(1) if size else 0 for part, size in zip(parts, sizes, strict=True)]
    # [window, start or end, token]: token 0, then the context, then room for the ends of its last spans.
    width, rows = max(*sizes, 1), np.arange(len(windows))[:, None]
    logits = np.full((len(windows), 2, width + longest), -np.inf)
    for own, (_, row), offset, size in zip(logits, windows, offsets, sizes, strict=True):
        for side in (0, 1):
            own[side, 0], own[side, 1 : size + 1] = row[side][0], row[side][offset : offset + size]
    peaks = logits.max(2)
    totals = (peaks + np.log(np.exp(logits - peaks[..., None]).sum(2))).sum(1)

    # The best spans begin at the starts whose own best spans are best, so the others need no sums.
    starts, ends = logits[:, 0, 1 : width + 1], sliding_window_view(logits[:, 1, 1:], longest, axis=1)
    firsts = np.sort(_highest(starts + ends.transpose(2, 0, 1).copy().max(0), count))
    sums = (starts[rows, firsts, None] + ends[rows, firsts]).reshape(len(windows), -1)
    best = _highest(sums, count)
    firsts = firsts[rows, best // longest]
    columns = (
        each.tolist() for each in (firsts, firsts + best % longest, sums[rows, best], logits[:, :, 0].sum(1), totals)
    )
    for offset, size, *spans, abstaining, total in zip(offsets, sizes, *columns, strict=True):
        inside = [(offset + a, offset + b, logit) for a, b, logit in zip(*spans, strict=True) if b < size]
        yield _Choices(inside, abstaining, total)


def _all_choices(windows: Iterable[Window], longest: int, count: int) -> Iterator[_Choices]:
    for some in itertools.batched(windows, _WINDOWS_AT_ONCE):
        yield from _choices(some, longest, count)


def _word_at(encoding: "Encoding", token: int) -> tuple[int, int]:
    word = encoding.token_to_word(token)
    return (word is not None and encoding.word_to_chars(word, 1)) or encoding.offsets[token]


def best_span(context: str, windows: Windows) -> Span:
    return best_spans([(context, windows)])[0]


def best_spans(contexts: Sequence[tuple[str, Windows]]) -> list[Span]:
    choices = _all_choices((window for _, windows in contexts for window in windows), _LONGEST_ANSWER, _CANDIDATES)
    return [_best_of(context, [(encoding, next(choices)) for encoding, _ in windows]) for context, windows in contexts]


def _best_of(context: str, windows: Iterable[tuple["Encoding", _Choices]]) -> Span:
    """As transformers' pipeline chooses: spans grow to whole words, and those with the same text add up."""
    places: dict[str, tuple[int, int]] = {}
    scores: defaultdict[str, float] = defaultdict(float)
    abstaining = 1.0
    for encoding, (spans, abstaining_logit, total) in windows:
        abstaining = min(abstaining, math.exp(abstaining_logit - total))
        for first, last, logit in spans:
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
    for (encoding, _), choices in zip(windows, _all_choices(windows, _LONGEST_SQUAD_ANSWER, 1), strict=True):
        abstaining = min(abstaining, choices.abstaining)
        for first, last, logit in choices.spans:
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
