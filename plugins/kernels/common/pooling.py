"""One vector for each sequence. ops/bodies.py defines the modes."""

import triton
import triton.language as tl

from pipeline.plugins.kernels.common.hardware import await_inputs
from pipeline.plugins.kernels.common.packing import locate, real_rows
from pipeline.plugins.kernels.common.spreading import holds_nan

_SCANNED = tl.constexpr(1024)  # positions at a time


@triton.jit
def _real_ends(layout: tl.tensor, mask: tl.tensor, b: tl.tensor, sequence: tl.tensor) -> tuple:
    """The first and last real positions. With none, they lie outside the sequence."""
    first, last = sequence, -1
    for chunk in range(0, sequence, _SCANNED):
        position = chunk + tl.arange(0, _SCANNED)
        _, real = real_rows(layout, mask, b, position, sequence)
        first = tl.minimum(first, tl.min(tl.where(real, position, sequence)))
        last = tl.maximum(last, tl.max(tl.where(real, position, -1)))
    return first, last


@triton.jit
def _last_word(input_ids: tl.tensor, b: tl.tensor, sequence: tl.tensor, PADDING_ID: tl.constexpr) -> tl.tensor:
    last = 0
    for chunk in range(0, sequence, _SCANNED):
        position = chunk + tl.arange(0, _SCANNED)
        ids = tl.load(input_ids + b * sequence + position, position < sequence, 0)
        last = tl.maximum(last, tl.max(tl.where((position < sequence) & (ids != PADDING_ID), position, 0)))
    return last


@triton.jit
def _sees_only_padding(
    layout: tl.tensor, mask: tl.tensor, b: tl.tensor, sequence: tl.tensor, earliest: tl.tensor, latest: tl.tensor
) -> tl.tensor:
    """Whether the sequence has real tokens, but none between these positions."""
    real_count, seen_count = 0, 0
    for chunk in range(0, sequence, _SCANNED):
        position = chunk + tl.arange(0, _SCANNED)
        _, real = real_rows(layout, mask, b, position, sequence)
        real_count += tl.sum(real.to(tl.int32))
        seen_count += tl.sum((real & (position >= earliest) & (position <= latest)).to(tl.int32))
    return (real_count > 0) & (seen_count == 0)


@triton.jit
def pool(
    x: tl.tensor,
    mask: tl.tensor,
    input_ids: tl.tensor,
    layout: tl.tensor,
    y: tl.tensor,
    sequence: tl.tensor,
    WIDTH: tl.constexpr,
    MODE: tl.constexpr,
    ONE_TOKEN: tl.constexpr,
    PADDING_ID: tl.constexpr,
    REACH_BACK: tl.constexpr,
    REACH_AHEAD: tl.constexpr,
    SPREADS_NAN: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    ACROSS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    b = tl.program_id(0) // ACROSS
    column = tl.program_id(0) % ACROSS * BLOCK + tl.arange(0, BLOCK)[None, :]
    if ONE_TOKEN:
        position = tl.arange(0, 1)
        if MODE == "last":
            position += sequence - 1
        elif MODE == "last_word":
            position += _last_word(input_ids, b, sequence, PADDING_ID)
        elif MODE == "first_real":
            position += _real_ends(layout, mask, b, sequence)[0]
        elif MODE == "last_real":
            last = _real_ends(layout, mask, b, sequence)[1]
            position += tl.where(last < 0, sequence, last)
        else:
            tl.static_assert(MODE == "first", "unknown pooling mode")
        row, kept, _ = locate(layout, b, position, sequence)
        pooled = tl.load(x + row[:, None] * WIDTH + column, kept[:, None] & (column < WIDTH), 0)
        if REACH_BACK is not None:
            if tl.max(real_rows(layout, mask, b, position, sequence)[1].to(tl.int32)) == 0:
                picked = tl.max(position)
                is_blind = _sees_only_padding(layout, mask, b, sequence, picked - REACH_BACK, picked + REACH_AHEAD)
                pooled = tl.where(is_blind, float("nan"), pooled.to(tl.float32)).to(pooled.dtype)
    else:
        first = _real_ends(layout, mask, b, sequence)[0] if MODE == "weighted_mean" else 0
        total = tl.zeros([TOKENS, BLOCK], tl.float32)
        largest = tl.full([TOKENS, BLOCK], float("-inf"), tl.float32)
        weights = tl.zeros([TOKENS], tl.float32)
        for chunk in range(0, sequence, TOKENS):
            position = chunk + tl.arange(0, TOKENS)
            row, real = real_rows(layout, mask, b, position, sequence)
            weight = real.to(tl.float32)
            if MODE == "weighted_mean":
                weight *= position - first + 1
            values = tl.load(x + row[:, None] * WIDTH + column, real[:, None] & (column < WIDTH), 0).to(tl.float32)
            total += values * weight[:, None]
            largest = tl.maximum(largest, tl.where(real[:, None], values, float("-inf")))
            weights += weight

        pooled, count = tl.sum(total, 0, keep_dims=True), tl.sum(weights)
        if MODE == "max":  # the sum carries the NaN that a maximum would drop
            pooled = tl.where(count > 0, tl.max(largest, 0, keep_dims=True), 0.0) + 0.0 * pooled
        elif MODE == "mean_sqrt":
            pooled /= tl.sqrt(tl.maximum(count, 1.0))
        else:
            tl.static_assert(MODE == "mean" or MODE == "weighted_mean", "unknown pooling mode")
            pooled /= tl.maximum(count, 1.0)
    if SPREADS_NAN:
        pooled = tl.where(holds_nan(x, mask, layout, b, sequence, WIDTH), float("nan"), pooled)
    tl.store(y + b * WIDTH + column, pooled, column < WIDTH)
