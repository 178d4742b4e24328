"""Embedding lookups and their norm, if any, written straight to the tokens' packed rows."""

import triton
import triton.language as tl

from pipeline.plugins.kernels.common.hardware import await_inputs
from pipeline.plugins.kernels.common.norm import normalised
from pipeline.plugins.kernels.common.packing import FAULTY, locate, positions_of, record_of
from pipeline.plugins.kernels.common.quantising import as_stored


@triton.jit
def _look_up(
    table: tl.tensor, index: tl.tensor, wanted: tl.tensor, column: tl.tensor, ENTRIES: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """An index outside the table gives NaN, which attention spreads over that sequence alone."""
    valid = (index >= 0) & (index < ENTRIES)
    entry = tl.where(valid, index, 0).to(tl.int64)[:, None]
    found = tl.load(table + entry * WIDTH + column, wanted[:, None] & (column < WIDTH), 0).to(tl.float32)
    return tl.where(valid[:, None], found, float("nan"))


@triton.jit
def embed(
    input_ids: tl.tensor,
    token_type_ids: tl.tensor,
    position_ids: tl.tensor,
    word_embeddings: tl.tensor,
    position_embeddings: tl.tensor,
    token_type_embeddings: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    layout: tl.tensor,
    y: tl.tensor,
    copy: tl.tensor,
    y_scale: tl.tensor,
    sequence: tl.tensor,
    type_stride: tl.tensor,
    position_stride: tl.tensor,
    WORDS: tl.constexpr,
    POSITIONS: tl.constexpr,
    TYPES: tl.constexpr,
    WIDTH: tl.constexpr,
    POSITIONS_FROM: tl.constexpr,
    OFFSET: tl.constexpr,
    EPSILON: tl.constexpr,
    NORM: tl.constexpr,
    WORD_SCALE: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    tl.static_assert(POSITIONS_FROM == "ids" or POSITIONS_FROM == "sequence", "unknown way to count positions")
    await_inputs(DEPENDENT)
    b, position = positions_of(sequence, TOKENS)
    inside = position < sequence
    column = tl.arange(0, BLOCK)[None, :]
    ids = tl.load(input_ids + b * sequence + position, inside, 0)
    row, kept, _ = locate(layout, b, position, sequence)
    spoilt = tl.load(record_of(layout, b, sequence) + FAULTY) != 0 if layout is not None else False

    if position_ids is not None:
        place = tl.load(position_ids + b * position_stride + position, inside, 0)
    elif POSITIONS_FROM == "ids":  # RoBERTa counts the ids that are not its padding id, which is OFFSET
        first, before = tl.min(position), 0
        for chunk in range(0, first, 512):
            earlier = chunk + tl.arange(0, 512)
            seen = tl.load(input_ids + b * sequence + earlier, earlier < first, OFFSET)
            before += tl.sum((seen != OFFSET).to(tl.int32))
        step = (ids != OFFSET).to(tl.int32)
        place = (before + tl.cumsum(step, 0)) * step + OFFSET
    else:
        place = position + OFFSET

    total = _look_up(word_embeddings, ids, kept, column, WORDS, WIDTH)
    if WORD_SCALE != 1:
        total *= WORD_SCALE
    if token_type_embeddings is not None:
        kind = tl.zeros_like(position)
        if token_type_ids is not None:
            kind = tl.load(token_type_ids + b * type_stride + position, inside, 0)
        total += _look_up(token_type_embeddings, kind, kept, column, TYPES, WIDTH)
    if position_embeddings is not None:
        total += _look_up(position_embeddings, place, kept, column, POSITIONS, WIDTH)
    normal = normalised(tl.where(spoilt, float("nan"), total), gamma, beta, column, WIDTH, EPSILON, NORM)
    at, wanted = row[:, None] * WIDTH + column, kept[:, None] & (column < WIDTH)
    tl.store(y + at, normal, wanted)
    if copy is not None:
        tl.store(copy + at, as_stored(normal, y_scale, column, WIDTH, copy.dtype.element_ty), wanted)
