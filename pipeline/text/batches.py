"""Turns texts into batches of a model's padded inputs, and the batches' outputs back into rows."""

import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pipeline.artifact.record import POOLING_MASK, Route
from pipeline.artifact.signature import IDS, MASK, POSITIONS, TYPES, Signature
from pipeline.plugins.dtypes import Arrays
from pipeline.plugins.errors import BertfuseError

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

Row = Sequence[np.ndarray]  # one encoding's part of each output
_PLAIN = Route("")


@dataclass(slots=True)
class Batch:
    indices: list[int]  # of its rows' encodings
    feeds: Arrays
    lengths: list[int]  # of those encodings


def encode(
    tokenizer: "Tokenizer | None",
    texts: Sequence[tuple[str, ...]],
    longest: int,
    stride: int = 0,
    offsets: bool = True,
    route: Route = _PLAIN,
) -> list["Encoding"]:
    """Texts are cut at `longest`. With a stride, only the second is, and its other windows are in `overflowing`."""
    if tokenizer is None:
        raise BertfuseError("the model has no tokenizer to read text with: put its tokenizer.json beside the export")
    encode_batch = tokenizer.encode_batch if offsets else tokenizer.encode_batch_fast
    tokenizer.encode_special_tokens = route.split_special_tokens
    strategy = "only_second" if stride else route.truncation
    try:
        tokenizer.enable_truncation(longest, stride=stride, strategy=strategy, direction=route.truncation_side)
        inputs = [text if len(text) > 1 else text[0] for text in texts]
        if strategy == "longest_first" and any(len(text) > 1 and min(map(len, text)) > longest for text in texts):
            return _encode_long_pairs(tokenizer, texts, longest, route)
        return encode_batch(inputs, add_special_tokens=route.add_special_tokens)
    except Exception as error:  # the library raises nothing narrower
        raise BertfuseError(f"the texts cannot be tokenised within {longest} tokens: {error}") from error
    finally:
        tokenizer.no_truncation()


@functools.cache
def require_whole_overflow() -> None:
    """tokenizers 0.23.1 and 0.23.2 drop a long context's later windows, and any sign that a text was cut."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(4)
    if len(tokenizer.encode("a " * 40).overflowing) != 9:
        raise BertfuseError(
            f"tokenizers {tokenizers.__version__} loses the later parts of long texts: "
            "`pip install 'tokenizers>=0.23.3,<1'`"
        )


def _encode_long_pairs(
    tokenizer: "Tokenizer", texts: Sequence[tuple[str, ...]], longest: int, route: Route
) -> list["Encoding"]:
    """The library pairs every cut-off piece of one text with every piece of the other: 1 GB for two texts of 20 kB.

    So each text is first cut to just over the limit. The longer stays longer, since an odd token goes to it.
    """
    tokenizer.no_truncation()
    parts = iter(tokenizer.encode_batch([part for text in texts for part in text], add_special_tokens=False))
    tokenizer.enable_truncation(longest, direction=route.truncation_side)
    encodings = []
    for text in texts:
        pair = [next(parts) for _ in text]
        least = min(map(len, pair))
        for part, size in [(part, longest + 1 + (len(part) > least)) for part in pair]:
            part.truncate(size + 1, direction=route.truncation_side)
            part.truncate(size, direction=route.truncation_side)  # which drops the first cut's pieces
        encodings.append(tokenizer.post_process(pair[0], pair[1] if pair[1:] else None, route.add_special_tokens))
    return encodings


def were_cut(encodings: Sequence["Encoding"], longest: int) -> list[bool]:
    return [len(encoding) == longest and bool(encoding.overflowing) for encoding in encodings]


def _write_rows(target: np.ndarray, rows: Iterable[Sequence[int]]) -> None:
    """Each list of integers, at the start of its row. struct converts them nearly twice as fast as NumPy."""
    for offset, row in zip(itertools.count(0, target.strides[0]), rows):
        struct.pack_into(f"{len(row)}q", target.data, offset, *row)


def feeds_of(
    signature: Signature, encodings: Sequence["Encoding"], route: Route = _PLAIN, prompt_length: int = 0
) -> dict[str, np.ndarray]:
    """Padded on the right. A model with a fixed batch size gets the rows repeated."""
    rows = [encodings[row % len(encodings)] for row in range(size)] if (size := signature.fixed(0)) else encodings
    lengths = list(map(len, rows))
    shape, feeds = (len(rows), signature.fixed(1) or max(lengths) or 1), {}
    for each in signature.inputs:
        if each.role not in (IDS, TYPES, POSITIONS, MASK) or len(each.shape) != 2:
            raise BertfuseError(f"the model's input '{each.name}' cannot be made from text")
        values = np.zeros(shape, np.int64)
        if each.role == IDS:
            _write_rows(values, [row.ids for row in rows])
        elif each.role == TYPES:
            if route.token_types:
                _write_rows(values, [row.type_ids for row in rows])
        elif each.role == MASK and route.expansion and not route.expansion.attend:
            _write_rows(values, [row.attention_mask for row in rows])
        else:
            real = np.arange(shape[1]) < np.array(lengths)[:, None] if min(lengths) < shape[1] else True
            values[...] = real if each.role == MASK else real * np.arange(shape[1])
        if each.name == POOLING_MASK:
            values[:, :prompt_length] = 0
        feeds[each.name] = values.astype(each.dtype, copy=False)
    return feeds


def groups_of(signature: Signature, profiles: Sequence[Sequence[int]], lengths: Sequence[int]) -> list[list[int]]:
    """The indices of each batch's rows: longest first, and as many as a profile allows."""
    order, groups, start = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True), [], 0
    while start < len(order):
        size = signature.fixed(0) or max([most for most, longest in profiles if lengths[order[start]] <= longest])
        groups.append(order[start : start + size])
        start += size
    return groups


@dataclass(slots=True)
class Batches:
    """Each is made when it is due. Another thread that made them ahead would keep the GIL from the engine's calls."""

    signature: Signature
    profiles: Sequence[Sequence[int]]
    encodings: Sequence["Encoding"]
    route: Route = _PLAIN
    prompt_length: int = 0

    def __len__(self) -> int:
        return len(groups_of(self.signature, self.profiles, list(map(len, self.encodings))))

    def __iter__(self) -> Iterator[Batch]:
        lengths = list(map(len, self.encodings))
        for indices in groups_of(self.signature, self.profiles, lengths):
            feeds = feeds_of(
                self.signature, [self.encodings[index] for index in indices], self.route, self.prompt_length
            )
            yield Batch(indices, feeds, [lengths[index] for index in indices])


def rows_of(run: Callable[[Arrays], Arrays], outputs: Sequence[str], batches: Iterable[Batch]) -> list[Row]:
    """In the order of the encodings that the batches were made from."""
    rows: dict[int, Row] = {}
    for batch in batches:
        results = run(batch.feeds)
        rows.update(zip(batch.indices, zip(*(results[name] for name in outputs), strict=True), strict=False))
    return [rows[index] for index in range(len(rows))]
