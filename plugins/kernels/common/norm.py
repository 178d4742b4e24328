"""Residual + LayerNorm, and scaling to unit length."""

import triton
import triton.language as tl

from pipeline.plugins.kernels.common.hardware import await_inputs
from pipeline.plugins.kernels.common.packing import live_rows
from pipeline.plugins.kernels.common.quantising import as_stored


@triton.jit
def layer_norm(
    x: tl.tensor, gamma: tl.tensor, beta: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, EPSILON: tl.constexpr
) -> tl.tensor:
    """x is FP32 [rows, block], zero past WIDTH."""
    column = tl.broadcast_to(column, x.shape)  # loaded in x's shape, the weights get x's layout too
    inside = column < WIDTH
    scale, shift = tl.load(gamma + column, inside, 0), tl.load(beta + column, inside, 0)
    centred = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0)
    # The mean's own rounding error: left in, it would pass for the spread of a constant row.
    drift = tl.sum(centred, 1, keep_dims=True) / WIDTH
    variance = tl.sum(centred * centred, 1, keep_dims=True) / WIDTH - drift * drift
    return (centred - drift) * tl.rsqrt(tl.abs(variance) + EPSILON) * scale + shift


@triton.jit
def skip_layer_norm(
    x: tl.tensor,
    skip: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    layout: tl.tensor,
    y: tl.tensor,
    y_scale: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    at, inside = row * WIDTH + column, (row < live_rows(layout, rows)) & (column < WIDTH)
    total = tl.load(x + at, inside, 0).to(tl.float32)
    if skip is not None:
        total += tl.load(skip + at, inside, 0).to(tl.float32)
    normal = layer_norm(total, gamma, beta, column, WIDTH, EPSILON)
    tl.store(y + at, as_stored(normal, y_scale, column, WIDTH, y.dtype.element_ty), inside)


@triton.jit
def normalize(
    x: tl.tensor, y: tl.tensor, WIDTH: tl.constexpr, EPSILON: tl.constexpr, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr
) -> None:
    await_inputs(DEPENDENT)
    column = tl.arange(0, BLOCK)
    at = tl.program_id(0) * WIDTH + column
    values = tl.load(x + at, column < WIDTH, 0).to(tl.float32)
    length = tl.sqrt(tl.sum(values * values))
    tl.store(y + at, values / tl.where(length < EPSILON, EPSILON, length), column < WIDTH)
