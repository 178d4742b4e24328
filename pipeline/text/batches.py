"""Turns texts into batches of a model's padded inputs, and the batches' outputs back into rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np

from pipeline.artifact.signature import IDS, MASK, POSITIONS, TYPES, Signature
from pipeline.plugins.dtypes import Arrays
from pipeline.plugins.errors import BertfuseError

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

Row = Sequence[np.ndarray]  # one encoding's part of each output


@dataclass(frozen=True)
class Batch:
    indices: np.ndarray  # of its rows' encodings
    feeds: Arrays


def encode(
    tokenizer: "Tokenizer | None", texts: Sequence[tuple[str, ...]], longest: int, stride: int = 0, offsets: bool = True
) -> list["Encoding"]:
    """Texts are cut at `longest`. With a stride, only the second is, and its other windows are in `overflowing`."""
    if tokenizer is None:
        raise BertfuseError("the model has no tokenizer to read text with: put its tokenizer.json beside the export")
    tokenizer.enable_truncation(longest, stride=stride, strategy="only_second" if stride else "longest_first")
    encode_batch = tokenizer.encode_batch if offsets else tokenizer.encode_batch_fast
    try:
        return encode_batch([text if len(text) > 1 else text[0] for text in texts])
    except Exception as error:  # the library raises nothing narrower
        raise BertfuseError(f"the texts cannot be tokenised within {longest} tokens: {error}") from error
    finally:
        tokenizer.no_truncation()


def _lengths(encodings: Sequence["Encoding"]) -> np.ndarray:
    return np.fromiter(map(len, encodings), int, len(encodings))


def count_cut(encodings: Sequence["Encoding"], longest: int) -> int:
    return sum(bool(encodings[row].overflowing) for row in np.flatnonzero(_lengths(encodings) == longest).tolist())


def feeds_of(signature: Signature, encodings: Sequence["Encoding"]) -> dict[str, np.ndarray]:
    """Padded on the right. A model with a fixed batch size gets the rows repeated."""
    rows = [encodings[row % len(encodings)] for row in range(size)] if (size := signature.fixed(0)) else encodings
    lengths = _lengths(rows)
    real = np.arange(signature.fixed(1) or lengths.max()) < lengths[:, None]
    by_role: dict[str, Callable[[], np.ndarray | int]] = {
        IDS: lambda: np.fromiter(chain.from_iterable(map(attrgetter("ids"), rows)), int, lengths.sum()),
        TYPES: lambda: np.fromiter(chain.from_iterable(map(attrgetter("type_ids"), rows)), int, lengths.sum()),
        POSITIONS: lambda: real.nonzero()[1],
        MASK: lambda: 1,
    }
    feeds = {}
    for each in signature.inputs:
        if each.role not in by_role or len(each.shape) != 2:
            raise BertfuseError(f"the model's input '{each.name}' cannot be made from text")
        feeds[each.name] = np.zeros(real.shape, each.dtype)
        feeds[each.name][real] = by_role[each.role]()
    return feeds


def batches_of(signature: Signature, profiles: Sequence[Sequence[int]], encodings: Sequence["Encoding"]) -> list[Batch]:
    """Longest first, each as large as a profile allows."""
    order, batches, start = np.argsort(-_lengths(encodings), kind="stable"), [], 0
    while start < len(order):
        size = signature.fixed(0) or max(most for most, longest in profiles if len(encodings[order[start]]) <= longest)
        indices, start = order[start : start + size], start + size
        batches.append(Batch(indices, feeds_of(signature, [encodings[index] for index in indices.tolist()])))
    return batches


def rows_of(run: Callable[[Arrays], Arrays], outputs: Sequence[str], batches: Iterable[Batch]) -> list[Row]:
    """In the order of the encodings that the batches were made from."""
    rows: dict[int, Row] = {}
    for batch in batches:
        results = run(batch.feeds)
        rows.update(zip(batch.indices.tolist(), zip(*(results[name] for name in outputs), strict=True), strict=False))
    return [rows[index] for index in range(len(rows))]


def table_of(run: Callable[[Arrays], Arrays], output: str, batches: Iterable[Batch], rows: int) -> np.ndarray:
    """An output that has one vector for each encoding, in their order."""
    table = np.empty((0, 0), np.float32)
    for batch in batches:
        vectors = run(batch.feeds)[output]
        if not len(table):  # exports need not declare the width
            table = np.empty((rows, vectors.shape[1]), vectors.dtype)
        table[batch.indices] = vectors[: len(batch.indices)]
    return table
