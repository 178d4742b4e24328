"""One vector for each sequence. ops/bodies.py defines the modes."""

import triton
import triton.language as tl

from pipeline.plugins.kernels.common.hardware import await_inputs
from pipeline.plugins.kernels.common.packing import locate, real_rows
from pipeline.plugins.kernels.common.spreading import holds_nan


@triton.jit
def pool(
    x: tl.tensor,
    mask: tl.tensor,
    layout: tl.tensor,
    y: tl.tensor,
    sequence: tl.tensor,
    WIDTH: tl.constexpr,
    MODE: tl.constexpr,
    SPREADS_NAN: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    ACROSS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    b = tl.program_id(0) // ACROSS
    column = tl.program_id(0) % ACROSS * BLOCK + tl.arange(0, BLOCK)[None, :]
    if MODE == "first":
        row, kept, _ = locate(layout, b, tl.arange(0, 1), sequence)
        pooled = tl.load(x + row[:, None] * WIDTH + column, kept[:, None] & (column < WIDTH), 0)
    else:
        first, last = sequence, -1
        if MODE == "first_real" or (MODE == "last_real" or MODE == "weighted_mean"):
            for chunk in range(0, sequence, TOKENS):
                position = chunk + tl.arange(0, TOKENS)
                row, real = real_rows(layout, mask, b, position, sequence)
                first = tl.minimum(first, tl.min(tl.where(real, position, sequence)))
                last = tl.maximum(last, tl.max(tl.where(real, position, -1)))

        total = tl.zeros([TOKENS, BLOCK], tl.float32)
        largest = tl.full([TOKENS, BLOCK], float("-inf"), tl.float32)
        weights = tl.zeros([TOKENS], tl.float32)
        for chunk in range(0, sequence, TOKENS):
            position = chunk + tl.arange(0, TOKENS)
            row, real = real_rows(layout, mask, b, position, sequence)
            if MODE == "first_real":
                real &= position == first
            if MODE == "last_real":
                real &= position == last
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
            IS_MEAN: tl.constexpr = MODE == "mean" or MODE == "weighted_mean"
            tl.static_assert(IS_MEAN or (MODE == "first_real" or MODE == "last_real"), "unknown pooling mode")
            pooled /= tl.maximum(count, 1.0)
    if SPREADS_NAN:
        pooled = tl.where(holds_nan(x, mask, layout, b, sequence, WIDTH), float("nan"), pooled)
    tl.store(y + b * WIDTH + column, pooled, column < WIDTH)
