"""Answers from span logits, and SQuAD's scores for them."""

import re
import string
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from tokenizers import Encoding

WINDOW, OVERLAP = 384, 128
_LONGEST_ANSWER = 30  # tokens


def best_answer(context: str, windows: Iterable[tuple["Encoding", np.ndarray, np.ndarray]], may_abstain: bool) -> str:
    """Each window has its start and end logits. Token 0 stands for no answer."""
    best, answer, abstaining = -np.inf, "", np.inf
    for encoding, starts, ends in windows:
        inside = np.flatnonzero([part == 1 for part in encoding.sequence_ids])
        abstaining = min(abstaining, float(starts[0]) + float(ends[0]))
        if not inside.size:
            continue
        lengths = inside - inside[:, None]
        scores = np.where((lengths >= 0) & (lengths < _LONGEST_ANSWER), starts[inside, None] + ends[inside], -np.inf)
        first, last = np.unravel_index(scores.argmax(), scores.shape)
        if scores[first, last] > best:
            best = scores[first, last]
            answer = context[encoding.offsets[inside[first]][0] : encoding.offsets[inside[last]][1]]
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
