"""Norms, residuals, and scaling to unit length."""

import triton
import triton.language as tl

from pipeline.plugins.kernels.common.hardware import await_inputs
from pipeline.plugins.kernels.common.packing import live_rows
from pipeline.plugins.kernels.common.quantising import as_stored
from pipeline.plugins.kernels.common.statistics import store_row_statistics


@triton.jit
def norm_weights(gamma: tl.tensor, beta: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Loaded in the shape of the values, they get their layout too."""
    return tl.load(gamma + column, column < WIDTH, 0), tl.load(beta + column, column < WIDTH, 0)


@triton.jit
def normalised_by(
    x: tl.tensor, weights: tl.tuple, column: tl.tensor, WIDTH: tl.constexpr, EPSILON: tl.constexpr, NORM: tl.constexpr
) -> tl.tensor:
    """x is FP32 [rows, block], zero past WIDTH."""
    if NORM == "layer":
        centred = tl.where(column < WIDTH, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0)
        # The mean's own rounding error: left in, it would pass for the spread of a constant row.
        drift = tl.sum(centred, 1, keep_dims=True) / WIDTH
        variance = tl.sum(centred * centred, 1, keep_dims=True) / WIDTH - drift * drift
        x = (centred - drift) * tl.rsqrt(tl.abs(variance) + EPSILON)
    else:
        tl.static_assert(NORM == "rms", "unknown norm")
        squares = tl.sum(x * x, 1, keep_dims=True) / WIDTH
        # As under LayerNorm, an infinity makes its whole row NaN. It would otherwise leave zeros.
        x *= tl.rsqrt(squares + EPSILON) + 0.0 * squares
    return x * weights[0] + weights[1]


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
    """With no gamma, x stays as it is."""
    if gamma is not None:
        column = tl.broadcast_to(column, x.shape)
        x = normalised_by(x, norm_weights(gamma, beta, column, WIDTH), column, WIDTH, EPSILON, NORM)
    return x


@triton.jit
def _terms(
    x: tl.tensor, skip: tl.tensor, row: tl.tensor, live: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    at, inside = row * WIDTH + column, (row < live) & (column < WIDTH)
    terms = (tl.load(x + at, inside, 0),)
    if skip is not None:
        terms += (tl.load(skip + at, inside, 0),)
    return terms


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
    """A block may take many turns. It then loads the weights once, and each turn's rows during the turn before."""
    await_inputs(DEPENDENT)
    live, stride = live_rows(layout, rows), tl.num_programs(0) * ROWS
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], (ROWS, BLOCK))
    weights, terms = norm_weights(gamma, beta, column, WIDTH), _terms(x, skip, row, live, column, WIDTH)
    for _ in range(tl.program_id(0) * ROWS, live, stride):
        total = terms[0].to(tl.float32) + terms[1].to(tl.float32) if skip is not None else terms[0].to(tl.float32)
        terms = _terms(x, skip, row + stride, live, column, WIDTH)
        normal = normalised_by(total, weights, column, WIDTH, EPSILON, NORM)
        result = as_stored(normal, y_scale, column, WIDTH, y.dtype.element_ty)
        tl.store(y + row * WIDTH + column, result, (row < live) & (column < WIDTH))
        row += stride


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
    branch = tl.load(x + at, inside, 0).to(tl.float32)
    total += normalised(branch, gamma, beta, column, WIDTH, EPSILON, NORM) * SUM_SCALE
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
