"""Compares outputs with the reference's, vector by vector: each token and each row is judged on its own."""

import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from pipeline.plugins.dtypes import EIGHT_BITS
from pipeline.validation.feeds import Feed
from pipeline.validation.rounding import Rounding

EXACT = 1e-4  # the most that an element may differ in FP32, as a share of 1 + its size
EIGHT_BIT_COSINE = 0.95
LEAST_COSINE = {"fp16": 0.999, "bf16": 0.99, "fp32": None, **dict.fromkeys(EIGHT_BITS, EIGHT_BIT_COSINE)}
# Shorter vectors are logits. Their direction means little near zero, so their error counts against at least 1.
SHORTEST_DIRECTION = 32
# Where rounding alone moves a vector far, it may be off by so many times the furthest that it was seen to move.
_ROUNDING_MARGIN = 3
_MOST_SENSITIVE = 1 / 3  # of a batch's vectors. A model with more needs more bits.


@dataclass(frozen=True)
class Verdict:
    output: str
    feed: str
    least_cosine: float | None
    largest_difference: float
    fault: str | None
    share_of_limit: float = math.inf  # the worst error over the usual limit
    sensitive: int = 0  # the vectors past that limit, if rounding alone explains them all


@dataclass(frozen=True)
class Allowance:
    """For rounding, in one output of one batch."""

    draws: Callable[[int], Iterable[Sequence[np.ndarray]]]  # a row of the original's: rounded in each way, and exact
    must_be_usable: bool = True


def _error_at(cosine: float) -> float:
    return math.sqrt(1 - cosine**2)


def _vectors(values: np.ndarray, by_token: bool) -> np.ndarray:
    return np.atleast_2d(values[..., None] if by_token or values.ndim == 1 else values).astype(np.float64)


def _errors(got: np.ndarray, reference: np.ndarray, by_element: bool) -> np.ndarray:
    """One for each vector."""
    difference = np.abs(got - reference)
    if by_element:
        return (difference / (1 + np.abs(reference))).max(-1)
    shortest = 1e-30 if got.shape[-1] >= SHORTEST_DIRECTION else 1
    return np.linalg.norm(difference, axis=-1) / np.maximum(np.linalg.norm(reference, axis=-1), shortest)


def _is_spoilt(errors: np.ndarray, judged: np.ndarray, limit: float, is_exact: bool) -> bool:
    """Whether a batch is too far off to be of use, whatever the cause. FP32 cannot be given more bits."""
    if not is_exact and (errors > limit).sum() > math.ceil(_MOST_SENSITIVE * judged.sum()):
        return True
    rows = np.unique((errors > limit).nonzero()[0])
    return any(np.median(errors[[row]][judged[[row]]]) > _error_at(EIGHT_BIT_COSINE) for row in rows)


def _beyond_rounding(errors: np.ndarray, limit: float, moves: Callable[[int], Iterator[np.ndarray]]) -> np.ndarray:
    """The vectors that rounding does not explain, in the first row that has any."""
    past = errors > limit
    for row in np.unique(past.nonzero()[0]).tolist():
        for moved in moves(row):
            past[row] &= ~(errors[row] <= _ROUNDING_MARGIN * moved[0])
            if not past[row].any():
                break
        else:
            past[row + 1 :] = False
            break
    return past


def judge(
    name: str,
    feed: Feed,
    found: np.ndarray,
    wanted: np.ndarray,
    least: float | None,
    unpadded: bool,
    allowance: Allowance | None = None,
) -> Verdict:
    """With a least cosine, a vector's error may be what a turn by that angle gives. Without, EXACT applies."""
    if found.shape != wanted.shape:
        return Verdict(name, feed.label, None, math.inf, f"has shape {list(found.shape)}, not {list(wanted.shape)}")
    by_token = unpadded and found.shape == feed.real.shape
    got, reference = _vectors(found, by_token), _vectors(wanted, by_token)
    if not (is_finite := np.isfinite(got).reshape(found.shape)).all():
        return Verdict(name, feed.label, None, math.inf, f"is NaN or infinite at {np.argwhere(~is_finite)[0].tolist()}")
    stored = 2 * float(ml_dtypes.finfo(found.dtype).eps) if found.dtype.itemsize == 2 else 0
    limit = EXACT + stored if least is None else _error_at(least)
    judged = np.ones(got.shape[:-1], bool)
    if unpadded:
        judged[~feed.real] = False
    got, reference, errors = got[judged], reference[judged], np.zeros(judged.shape)
    errors[judged] = np.nan_to_num(_errors(got, reference, least is None), nan=np.inf)

    def moves(row: int) -> Iterator[np.ndarray]:
        for pair in allowance.draws(row) if allowance else ():
            yield _errors(_vectors(pair[0], by_token), _vectors(pair[1], by_token), least is None)

    wrong = errors > limit
    is_batched = found.shape[:1] == feed.real.shape[:1]
    if allowance and is_batched and not (allowance.must_be_usable and _is_spoilt(errors, judged, limit, least is None)):
        wrong = _beyond_rounding(errors, limit, moves)
    has_direction = got.shape[-1] >= SHORTEST_DIRECTION
    lengths = np.linalg.norm(reference, axis=-1) * np.linalg.norm(got, axis=-1)
    cosines = np.divide((got * reference).sum(-1), lengths, out=np.ones_like(lengths), where=lengths > 0)
    fault = None
    if wrong.any():
        worst = int(np.argmax(np.where(wrong, errors, 0)[judged]))
        fault = f"is off by {errors[judged][worst]:.2g} (limit {limit:.2g}) at {np.argwhere(judged)[worst].tolist()}"
        fault += f", where the cosine is {cosines[worst]:.4f}," * bool(least and has_direction)
    least_found, share = float(cosines.min()) if has_direction else None, float(errors.max()) / max(limit, 1e-30)
    sensitive = 0 if fault else int((errors > limit).sum())
    return Verdict(name, feed.label, least_found, float(np.abs(got - reference).max()), fault, share, sensitive)


@dataclass
class Comparison:
    """A Polygraphy comparison function. Polygraphy shows it no inputs, so it follows the feeds in step."""

    feeds: Sequence[Feed]
    least_cosine: float | None
    unpadded: Collection[str]
    by_row: bool = False  # 8 bits are judged on each row's tokens together
    rounding: Rounding | None = None  # asked only about vectors that are past the limit
    verdicts: list[Verdict] = field(default_factory=list)
    calls: int = 0

    @property
    def first_fault(self) -> Verdict | None:
        return next((verdict for verdict in self.verdicts if verdict.fault), None)

    @property
    def limit(self) -> str:
        """In words."""
        if self.least_cosine is None:
            return f"each value within {EXACT:g} x (1 + its size)"
        return f"cosine similarity {self.least_cosine} for each {'text' if self.by_row else 'token and text'}"

    def _as_judged(self, name: str, values: np.ndarray, real: np.ndarray) -> np.ndarray:
        if not self.by_row:
            return values
        if name in self.unpadded:
            values = np.where(real.reshape(*real.shape, *[1] * (values.ndim - 2)), values, 0)
        return values.reshape(len(values), -1)

    def _allowance(self, name: str, feed: Feed) -> Allowance | None:
        """Nobody sends random ids, so where there is text, only that need give usable answers."""
        if (rounding := self.rounding) is None:
            return None

        def draws(row: int) -> Iterator[list[np.ndarray]]:
            for pair in rounding.draws(feed, name, row):
                yield [self._as_judged(name, values, feed.real[[row]]) for values in pair]

        return Allowance(draws, feed.is_text or not any(each.is_text for each in self.feeds))

    def __call__(self, found: Mapping[str, np.ndarray], wanted: Mapping[str, np.ndarray]) -> "OrderedDict[str, bool]":
        feed = self.feeds[self.calls % len(self.feeds)]
        self.calls += 1
        found, wanted = ({n: self._as_judged(n, v, feed.real) for n, v in side.items()} for side in (found, wanted))
        unpadded = () if self.by_row else self.unpadded
        verdicts = [
            judge(name, feed, found[name], values, self.least_cosine, name in unpadded, self._allowance(name, feed))
            if name in found
            else Verdict(name, feed.label, None, math.inf, "is missing")
            for name, values in wanted.items()
        ]
        self.verdicts += verdicts
        return OrderedDict((verdict.output, verdict.fault is None) for verdict in verdicts)
