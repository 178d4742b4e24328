"""The inputs that a model is judged on: real text and random ids, at several shapes, under every kind of padding."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pipeline.artifact.signature import IDS, MASK, POSITIONS, TYPES, Input, Signature

if TYPE_CHECKING:
    from tokenizers import Tokenizer

PADDINGS = ("right", "left", "scattered", "none")
# A larger batch repeats this many rows, so that the reference need not run them all.
DISTINCT_ROWS, _DISTINCT_TOKENS = 5, 5120
_SENTENCES = (Path(__file__).parent / "sentences.txt").read_text(encoding="utf-8").splitlines()


@dataclass(frozen=True)
class Feed:
    label: str
    arrays: dict[str, np.ndarray]
    real: np.ndarray  # [batch, sequence]
    is_text: bool = False


def distinct_rows(sequence: int) -> int:
    return min(max(_DISTINCT_TOKENS // sequence, 1), DISTINCT_ROWS)


def _mask(padding: str, length: int, sequence: int, generator: np.random.Generator) -> np.ndarray:
    if padding == "scattered":
        return generator.permutation(sequence) < length
    real = np.arange(sequence) < length
    return real[::-1] if padding == "left" else real


def _text(tokenizer: "Tokenizer", row: int, most: int) -> tuple[list[int], list[int]]:
    """Ids and token types of as many sentences as fit. Every other row is a pair of texts."""
    first, *rest = itertools.islice(itertools.cycle(_SENTENCES), 3 * row, 3 * row + 2 + most // 8)
    encoding = tokenizer.encode(*((first, " ".join(rest)) if row % 2 else (" ".join([first, *rest]),)))
    kept = [*range(min(len(encoding.ids), most) - 1), -1]
    return [encoding.ids[i] for i in kept], [encoding.type_ids[i] for i in kept]


def _values(each: Input, shape: tuple[int, ...], real: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    if each.role == MASK:
        return np.broadcast_to(real.reshape(len(real), *[1] * (len(shape) - 2), -1)[: shape[0]], shape)
    if each.role == POSITIONS:
        return np.broadcast_to(np.maximum(real.cumsum(1) - 1, 0)[: shape[0]], shape)
    return generator.normal(size=shape) if each.dtype.kind == "f" else generator.integers(0, each.limit or 2, shape)


def make_feed(
    signature: Signature, batch: int, sequence: int, paddings: tuple[str, ...], tokenizer: "Tokenizer | None" = None
) -> Feed:
    """Rows take the paddings in turn. Without a tokenizer, and under the padding, ids are random."""
    batch, sequence = signature.fixed(0) or batch, signature.fixed(1) or sequence
    rows = batch if signature.fixed(0) else min(batch, distinct_rows(sequence))
    generator = np.random.default_rng([batch, sequence, *map(PADDINGS.index, paddings)])
    masked = any(each.role == MASK for each in signature.inputs)
    masks, texts = [], []
    for row, padding in zip(range(rows), itertools.cycle(paddings if masked else ["none"])):
        length = sequence if padding == "none" else int(generator.integers((sequence + 2) // 3, max(sequence, 2)))
        texts.append(_text(tokenizer, row, length) if tokenizer else None)
        masks.append(_mask(padding, length, sequence, generator))
        for most, from_end in zip(signature.real_within, (masks[-1], masks[-1][::-1]), strict=True):
            from_end[0] |= most > 0 and not from_end[:most].any()  # an engine refuses any other row
    real, arrays, repeated = np.stack(masks), {}, np.arange(batch) % rows
    for each in signature.inputs:
        values = _values(each, each.shape_at(rows, sequence), real, generator).astype(each.dtype, order="C")
        for row, text in enumerate(texts if each.role in (IDS, TYPES) and values.shape == real.shape else []):
            if text:
                values[row, real[row]] = np.resize(text[each.role == TYPES], real[row].sum()) % (each.limit or 2**31)
        if each.role == IDS and signature.last_word:  # an engine refuses such rows too
            values[signature.rows_with_stray_word(values, real)[:, None] & ~real] = signature.last_word[0]
        arrays[each.name] = values[repeated] if rows < batch and each.shape[0] is None else values
    label = (
        f"{batch} x {sequence} tokens ({'text' if tokenizer else 'random ids'}, padding: {', '.join(paddings[:rows])})"
    )
    return Feed(label, arrays, real[repeated], tokenizer is not None)


def _odd_shape(profile: tuple[int, int]) -> tuple[int, int]:
    return min(profile[0], 3), min(profile[1], 37)


def odd_feed(signature: Signature, profile: tuple[int, int], tokenizer: "Tokenizer | None") -> Feed:
    return make_feed(signature, *_odd_shape(profile), PADDINGS, tokenizer)


def all_feeds(signature: Signature, profiles: list[tuple[int, int]], tokenizer: "Tokenizer | None") -> Iterator[Feed]:
    yield make_feed(signature, 1, 1, ("none",))
    for padding in PADDINGS[:3]:
        for source in dict.fromkeys([tokenizer, None]):
            yield make_feed(signature, *_odd_shape(max(profiles, key=_odd_shape)), (padding,), source)
    for profile in profiles:
        yield make_feed(signature, *profile, PADDINGS[::-1], tokenizer)
