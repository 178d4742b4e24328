"""y = activation(x @ kernel.T + bias) on tensor cores, over the live rows."""

import triton
import triton.language as tl

from pipeline.plugins.kernels.common.activations import activate
from pipeline.plugins.kernels.common.hardware import await_inputs
from pipeline.plugins.kernels.common.packing import live_rows
from pipeline.plugins.kernels.common.quantising import as_stored
from pipeline.plugins.kernels.common.statistics import load_statistics, mean_and_gain


@triton.jit
def _tile(
    source: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """A block of a matrix, with zeros past its edges."""
    if TMA:
        block = source.load([row, column])
    else:
        down, across = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
        block = tl.load(source + down * WIDTH + across, (down < rows) & (across < WIDTH), 0.0)
    return block


@triton.jit
def gemm(
    x: tl.tensor,
    kernel: tl.tensor,
    bias: tl.tensor,
    kernel_scale: tl.tensor,
    y_scale: tl.tensor,
    known: tl.tensor,
    layout: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    EXACT: tl.constexpr,
    INTEGERS: tl.constexpr,
    SLOTS: tl.constexpr,
    EPSILON: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    PARTS: tl.constexpr,
    TMA_LOAD: tl.constexpr,
    TMA_STORE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """With `known` statistics, x is a deferred LayerNorm's sum.

    With PARTS above 1, the depth is split and y is [PARTS, rows, N], to be summed by the next kernel.
    """
    await_inputs(DEPENDENT)
    SUMS: tl.constexpr = tl.int32 if INTEGERS else tl.float32
    ACROSS: tl.constexpr = (N + TILE_N - 1) // TILE_N
    STEPS: tl.constexpr = (K + TILE_K * PARTS - 1) // (TILE_K * PARTS)
    live = live_rows(layout, rows)
    tiles = tl.cdiv(live, TILE_M) * ACROSS * PARTS
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=TMA_STORE):
        part = tile % PARTS
        m, n = tile // (PARTS * ACROSS) * TILE_M, tile // PARTS % ACROSS * TILE_N
        total = tl.zeros((TILE_M, TILE_N), SUMS)
        for step in range(STEPS):
            k = (part * STEPS + step) * TILE_K
            a = _tile(x, m, k, live, K, TILE_M, TILE_K, TMA_LOAD)
            b = _tile(kernel, n, k, N, K, TILE_N, TILE_K, TMA_LOAD)
            total = tl.dot(a, b.T, total, input_precision="ieee", out_dtype=SUMS)
        total = total.to(tl.float32)
        row, column = m + tl.arange(0, TILE_M)[:, None], n + tl.arange(0, TILE_N)[None, :]
        if kernel_scale is not None:
            total *= tl.load(kernel_scale + column, column < N, 0)
        if known is not None:
            sums, squares = load_statistics(known, row, tl.arange(0, SLOTS)[None, :], rows, row < live)
            total *= mean_and_gain(sums, squares, K, EPSILON)[1]
        total += tl.load(bias + column, column < tl.where(part == 0, N, 0), 0).to(tl.float32)
        total = activate(total, ACTIVATION, EXACT)
        if TMA_STORE:
            y.store([m, n], as_stored(total, y_scale, column, N, y.dtype))
        else:
            result = as_stored(total, y_scale, column, N, y.dtype.element_ty)
            tl.store(y + (part * rows + row) * N + column, result, (row < live) & (column < N))
