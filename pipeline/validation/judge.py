"""Compares outputs with the reference's, vector by vector: each token and each row is judged on its own."""

import math
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from pipeline.plugins.dtypes import EIGHT_BITS
from pipeline.validation.feeds import Feed

EXACT = 1e-4  # the most that an element may differ in FP32, as a share of 1 + its size
EIGHT_BIT_COSINE = 0.95
LEAST_COSINE = {"fp16": 0.999, "bf16": 0.99, "fp32": None, **dict.fromkeys(EIGHT_BITS, EIGHT_BIT_COSINE)}
# Shorter vectors are logits. Their direction means little near zero, so their error counts against at least 1.
_SHORTEST_DIRECTION = 32


@dataclass(frozen=True)
class Verdict:
    output: str
    feed: str
    least_cosine: float | None
    largest_difference: float
    fault: str | None
    share_of_limit: float = math.inf  # the worst error over the most that it may be


def judge(name: str, feed: Feed, found: np.ndarray, wanted: np.ndarray, least: float | None, unpadded: bool) -> Verdict:
    """With a least cosine, a vector's error may be what a turn by that angle gives. Without, EXACT applies."""
    if found.shape != wanted.shape:
        return Verdict(name, feed.label, None, math.inf, f"has shape {list(found.shape)}, not {list(wanted.shape)}")
    if not np.isfinite(wide := found.astype(np.float64)).all():
        where = np.argwhere(~np.isfinite(wide))[0].tolist()
        return Verdict(name, feed.label, None, math.inf, f"is NaN or infinite at {where}")
    rounding = 2 * float(ml_dtypes.finfo(found.dtype).eps) if found.dtype.itemsize == 2 else 0
    by_token = unpadded and found.shape == feed.real.shape
    got, reference = (
        np.atleast_2d(v[..., None] if by_token or v.ndim == 1 else v) for v in (wide, wanted.astype(np.float64))
    )
    places = np.argwhere(feed.real if unpadded else np.ones(got.shape[:-1], bool))
    got, reference = got[tuple(places.T)], reference[tuple(places.T)]

    difference, size = np.abs(got - reference), np.linalg.norm(reference, axis=-1)
    has_direction = got.shape[-1] >= _SHORTEST_DIRECTION
    lengths = size * np.linalg.norm(got, axis=-1)
    cosines = np.divide((got * reference).sum(-1), lengths, out=np.ones_like(size), where=lengths > 0)
    if least is None:
        errors, limit = (difference / (1 + np.abs(reference))).max(-1), EXACT + rounding
    else:
        errors = np.linalg.norm(difference, axis=-1) / np.maximum(size, 1e-30 if has_direction else 1)
        limit = math.sqrt(1 - least**2)
    worst = int(np.argmax(errors))
    fault = (
        None
        if errors[worst] <= limit
        else f"is off by {errors[worst]:.2g} (limit {limit:.2g}) at {places[worst].tolist()}"
    )
    if fault and least and has_direction:
        fault += f", where the cosine is {cosines[worst]:.4f},"
    least_found, share = float(cosines.min()) if has_direction else None, float(errors[worst]) / max(limit, 1e-30)
    return Verdict(name, feed.label, least_found, float(difference.max()), fault, share)


@dataclass
class Comparison:
    """A Polygraphy comparison function. Polygraphy shows it no inputs, so it follows the feeds in step."""

    feeds: Sequence[Feed]
    least_cosine: float | None
    unpadded: Collection[str]
    by_row: bool = False  # 8 bits are judged on each row's tokens together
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

    def _rows(self, name: str, values: np.ndarray, feed: Feed) -> np.ndarray:
        if name in self.unpadded:
            values = np.where(feed.real.reshape(*feed.real.shape, *[1] * (values.ndim - 2)), values, 0)
        return values.reshape(len(values), -1)

    def __call__(self, found: Mapping[str, np.ndarray], wanted: Mapping[str, np.ndarray]) -> "OrderedDict[str, bool]":
        feed = self.feeds[self.calls % len(self.feeds)]
        self.calls += 1
        if self.by_row:
            found, wanted = ({name: self._rows(name, v, feed) for name, v in side.items()} for side in (found, wanted))
        verdicts = [
            judge(name, feed, found[name], values, self.least_cosine, name in self.unpadded and not self.by_row)
            if name in found
            else Verdict(name, feed.label, None, math.inf, "is missing")
            for name, values in wanted.items()
        ]
        self.verdicts += verdicts
        return OrderedDict((verdict.output, verdict.fault is None) for verdict in verdicts)
