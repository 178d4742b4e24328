"""Turns encodings into batches of a model's padded inputs, and the batches' outputs back into rows."""

import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pipeline.artifact.record import POOLING_MASK, Route
from pipeline.artifact.signature import IDS, MASK, POSITIONS, TYPES, Signature
from pipeline.plugins.dtypes import Arrays
from pipeline.plugins.errors import BertfuseError

if TYPE_CHECKING:
    from tokenizers import Encoding

Run = Callable[[Arrays], Arrays]  # it may return at once, with outputs that wait for the GPU when they are read
Row = Sequence[np.ndarray]  # one encoding's part of each output
_PLAIN = Route("")


def joined(encodings: Sequence["Encoding"], field: str) -> np.ndarray:
    """A list that each encoding has, such as `ids`, end to end. NumPy reads lists of integers several times slower."""
    values = array.array("I")
    for encoding in encodings:
        values.fromlist(getattr(encoding, field))
    return np.frombuffer(values, np.uintc)


def _padded(values: np.ndarray, shape: tuple[int, int], real: np.ndarray | None, dtype: np.dtype) -> np.ndarray:
    if real is None:
        return values.astype(dtype).reshape(shape)
    padded = np.zeros(shape, dtype)
    padded[real] = values
    return padded


class Feeder:
    """Makes a model's inputs from encodings."""

    def __init__(self, signature: Signature) -> None:
        self._inputs, self._rows, self._length = signature.inputs, signature.fixed(0), signature.fixed(1)
        roles = (IDS, TYPES, POSITIONS, MASK)
        self._other = next((each for each in self._inputs if each.role not in roles or len(each.shape) != 2), None)

    def groups(self, profiles: Sequence[Sequence[int]], lengths: Sequence[int]) -> list[list[int]]:
        """The indices of each batch's rows: longest first, and as many as a profile allows."""
        if len(lengths) == 1:
            return [[0]]
        order, groups, start = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True), [], 0
        while start < len(order):
            size = self._rows or max([most for most, longest in profiles if lengths[order[start]] <= longest])
            groups.append(order[start : start + size])
            start += size
        return groups

    def feeds(
        self, encodings: Sequence["Encoding"], route: Route = _PLAIN, prompt_length: int = 0
    ) -> dict[str, np.ndarray]:
        """Padded on the right. A model with a fixed batch size gets the rows repeated."""
        if self._other:
            raise BertfuseError(f"the model's input '{self._other.name}' cannot be made from text")
        rows = [encodings[row % len(encodings)] for row in range(self._rows)] if self._rows else encodings
        lengths = list(map(len, rows))
        shape, feeds = (len(rows), self._length or max(lengths) or 1), {}
        real = np.arange(shape[1]) < np.array(lengths)[:, None] if min(lengths) < shape[1] else None
        for each in self._inputs:
            if each.role == IDS:
                values = _padded(joined(rows, "ids"), shape, real, each.dtype)
            elif each.role == TYPES and route.token_types:
                values = _padded(joined(rows, "type_ids"), shape, real, each.dtype)
            elif each.role == TYPES:
                values = np.zeros(shape, each.dtype)
            elif each.role == MASK and route.expansion and not route.expansion.attend:
                values = _padded(joined(rows, "attention_mask"), shape, real, each.dtype)
            else:
                values = np.empty(shape, each.dtype)
                values[...] = 1 if real is None else real
                if each.role == POSITIONS:
                    values[...] = values * np.arange(shape[1])
            if each.name == POOLING_MASK:
                values[:, :prompt_length] = 0
            feeds[each.name] = values
        return feeds


@dataclass(slots=True)
class Batches:
    """Each is made when it is due. Another thread that made them ahead would keep the GIL from the engine's calls."""

    feeder: Feeder
    encodings: Sequence["Encoding"]
    groups: list[list[int]]  # the indices of each batch's encodings
    route: Route = _PLAIN
    prompt_length: int = 0

    def feeds(self, indices: list[int]) -> Arrays:
        return self.feeder.feeds([self.encodings[index] for index in indices], self.route, self.prompt_length)

    def outputs(self, run: Run) -> Iterator[tuple[list[int], Arrays]]:
        """With each batch's indices. While the GPU runs one, the caller reads the one before, and the next is made."""
        earlier = None
        for indices in self.groups:
            later = indices, run(self.feeds(indices))
            if earlier:
                yield earlier
            earlier = later
        if earlier:
            yield earlier

    def rows(self, run: Run, names: Sequence[str]) -> list[Row]:
        """In the order of the encodings."""
        rows: dict[int, Row] = {}
        for indices, outputs in self.outputs(run):
            rows.update(zip(indices, zip(*(outputs[name] for name in names), strict=True), strict=False))
        return [rows[index] for index in range(len(rows))]
