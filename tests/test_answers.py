"""Answers that are worked out for a whole batch equal those worked out plainly, a token at a time."""

import itertools
import math
import random

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from pipeline.text import squad, tasks
from pipeline.text.tokenising import SharedTokenizer
from tests.servers import letter_tokenizer

LABELS = ("O", "B-X", "I-X", "I-Y", "Y", "S-O")


def texts_of(count):
    draw = random.Random(0)
    return [
        " ".join(draw.choices(["a", "ab", "B", "cab", "é"], k=draw.randrange(size))) for size in range(1, count + 1)
    ]


def plain_entities(logits, text, encoding):
    scores, groups, last = softmax(logits.astype(float), axis=1), [], None
    for token in np.flatnonzero(np.logical_not(encoding.special_tokens_mask)):
        tag = LABELS[scores[token].argmax()]
        kind = tag.removeprefix("B-").removeprefix("I-")
        if tag.startswith("B-") or kind != last:
            groups.append((tag.split("-")[-1], []))
        groups[-1][1].append(token)
        last = kind
    for label, tokens in groups:
        start, end, score = (
            encoding.offsets[tokens[0]][0],
            encoding.offsets[tokens[-1]][1],
            scores[tokens].max(1).mean(),
        )
        if label != "O":
            yield {"label": label, "score": pytest.approx(score), "start": start, "end": end, "text": text[start:end]}


@pytest.mark.parametrize(("count", "outside"), [(1, 0), (30, 0), (30, 2), (30, 100)])
def test_entities(count, outside):
    encodings = letter_tokenizer().encode_batch(texts := texts_of(count))
    logits = np.random.default_rng(0).normal(size=(count, max(map(len, encodings)), len(LABELS))).astype(np.float32)
    logits[..., 0] += outside
    wanted = [{"entities": list(plain_entities(*each))} for each in zip(logits, texts, encodings, strict=True)]
    assert tasks.entities(logits, LABELS, texts, encodings) == wanted


def plain_choices(encoding, starts, ends):
    inside = [token for token, part in enumerate(encoding.sequence_ids) if part == 1]
    spans = [(a, b, starts[a] + ends[b]) for a, b in itertools.product(inside, inside) if 0 <= b - a < 15]
    total = logsumexp(starts[[0, *inside]]) + logsumexp(ends[[0, *inside]])
    return sorted(spans, key=lambda span: -span[2])[:12], starts[0] + ends[0], pytest.approx(total)


@pytest.mark.parametrize("levels", [1, 3, 1000], ids=lambda levels: f"{levels} values of a logit")
def test_candidate_spans_even_with_ties(levels):
    encodings = letter_tokenizer().encode_batch([("a b", text) for text in texts_of(70)])
    draw = np.random.default_rng(0)
    windows = [(each, 8 * draw.integers(levels, size=(2, len(each) + 3)) / levels) for each in encodings]
    assert list(squad._all_choices(windows, 15, 12)) == [plain_choices(each, *logits) for each, logits in windows]


def test_span_from_logits_that_are_not_numbers_has_no_score():
    (window,) = SharedTokenizer(letter_tokenizer()).encode([("a b", context := "c " * 20)], 64)
    assert math.isnan(squad.best_span(context, [(window, np.full((2, len(window)), np.nan))]).score)
