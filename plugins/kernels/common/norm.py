"""Norms, residuals, and scaling to unit length."""

import triton
import triton.language as tl

from pipeline.plugins.kernels.common.hardware import await_inputs
from pipeline.plugins.kernels.common.packing import live_rows
from pipeline.plugins.kernels.common.quantising import as_stored
from pipeline.plugins.kernels.common.statistics import store_row_statistics


@triton.jit
def _layer_norm(
    x: tl.tensor, gamma: tl.tensor, beta: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, EPSILON: tl.constexpr
) -> tl.tensor:
    column = tl.broadcast_to(column, x.shape)  # loaded in x's shape, the weights get x's layout too
    inside = column < WIDTH
    scale, shift = tl.load(gamma + column, inside, 0), tl.load(beta + column, inside, 0)
    centred = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0)
    # The mean's own rounding error: left in, it would pass for the spread of a constant row.
    drift = tl.sum(centred, 1, keep_dims=True) / WIDTH
    variance = tl.sum(centred * centred, 1, keep_dims=True) / WIDTH - drift * drift
    return (centred - drift) * tl.rsqrt(tl.abs(variance) + EPSILON) * scale + shift


@triton.jit
def normalised(
    x: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
    NORM: tl.constexpr,
) -> tl.tensor:
    """x is FP32 [rows, block], zero past WIDTH. With no gamma, it stays as it is."""
    if gamma is not None:
        if NORM == "layer":
            x = _layer_norm(x, gamma, beta, column, WIDTH, EPSILON)
        else:
            tl.static_assert(NORM == "rms", "unknown norm")
            column = tl.broadcast_to(column, x.shape)
            scale, shift = tl.load(gamma + column, column < WIDTH, 0), tl.load(beta + column, column < WIDTH, 0)
            squares = tl.sum(x * x, 1, keep_dims=True) / WIDTH
            # As under LayerNorm, an infinity makes its whole row NaN. It would otherwise leave zeros.
            x = x * (tl.rsqrt(squares + EPSILON) + 0.0 * squares) * scale + shift
    return x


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
    NORM: tl.constexpr,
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
    normal = normalised(total, gamma, beta, column, WIDTH, EPSILON, NORM)
    tl.store(y + at, as_stored(normal, y_scale, column, WIDTH, y.dtype.element_ty), inside)


@triton.jit
def residual(
    x: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    skip: tl.tensor,
    layout: tl.tensor,
    y: tl.tensor,
    y_statistics: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
    NORM: tl.constexpr,
    SUM_SCALE: tl.constexpr,
    SKIP_SCALE: tl.constexpr,
    CENTRES: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The ops Residual and NormSkip."""
    await_inputs(DEPENDENT)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    live = row < live_rows(layout, rows)
    at, inside = row * WIDTH + column, live & (column < WIDTH)
    total = tl.load(skip + at, inside, 0).to(tl.float32) * SKIP_SCALE
    total += (
        normalised(tl.load(x + at, inside, 0).to(tl.float32), gamma, beta, column, WIDTH, EPSILON, NORM) * SUM_SCALE
    )
    if CENTRES:
        total = tl.where(inside, total - tl.sum(total, 1, keep_dims=True) / WIDTH, 0)
    tl.store(y + at, total, inside)
    if y_statistics is not None:
        store_row_statistics(y_statistics, total, row, rows, live, SLOTS, CENTRES)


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
