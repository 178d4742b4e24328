"""Turns texts into batches of a model's padded inputs, and the batches' outputs back into rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from pipeline.plugins.dtypes import Arrays
from pipeline.plugins.errors import BertfuseError
from pipeline.signature import IDS, MASK, POSITIONS, TYPES, Signature

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

Row = Sequence[np.ndarray]  # one encoding's part of each output


@dataclass(frozen=True)
class Batch:
    indices: list[int]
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


def feeds_of(signature: Signature, encodings: Sequence["Encoding"]) -> dict[str, np.ndarray]:
    """Padded on the right. A model with a fixed batch size gets the rows repeated."""
    rows = [encodings[row % len(encodings)] for row in range(signature.fixed(0) or len(encodings))]
    lengths = np.array(list(map(len, rows)))
    real = np.arange(signature.fixed(1) or lengths.max()) < lengths[:, None]
    by_role: dict[str, Callable[[], np.ndarray | int]] = {
        IDS: lambda: np.fromiter(chain.from_iterable(row.ids for row in rows), int),
        TYPES: lambda: np.fromiter(chain.from_iterable(row.type_ids for row in rows), int),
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
    order, batches, start = np.argsort([-len(encoding) for encoding in encodings], kind="stable").tolist(), [], 0
    while start < len(order):
        size = signature.fixed(0) or max(most for most, longest in profiles if len(encodings[order[start]]) <= longest)
        indices, start = order[start : start + size], start + size
        batches.append(Batch(indices, feeds_of(signature, [encodings[index] for index in indices])))
    return batches


def rows_of(run: Callable[[Arrays], Arrays], outputs: Sequence[str], batches: Iterable[Batch]) -> list[Row]:
    """In the order of the encodings that the batches were made from."""
    rows: dict[int, Row] = {}
    for batch in batches:
        results = run(batch.feeds)
        rows.update(zip(batch.indices, zip(*(results[name] for name in outputs), strict=True), strict=False))
    return [rows[index] for index in range(len(rows))]
