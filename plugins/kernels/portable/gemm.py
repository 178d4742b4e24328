"""y = activation(x @ kernel.T + bias) on tensor cores, over the live rows."""

import triton
import triton.language as tl

from pipeline.plugins.kernels.common.activations import activate, gated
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
    statistics: tl.tensor,
    layout: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    EPILOGUE: tl.constexpr,
    EXACT: tl.constexpr,
    INTEGERS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
    TMA_LOAD: tl.constexpr,
    TMA_STORE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """EPILOGUE is a configs.Epilogue, which describes the operands. A skip is left to common/statistics.py.

    Under split-K, y is [SPLIT_K, rows, N], and that kernel also adds up the partial sums.
    """
    tl.static_assert(not EPILOGUE.adds_skip)
    await_inputs(DEPENDENT)
    SUMS: tl.constexpr = tl.int32 if INTEGERS else tl.float32
    WIDTH: tl.constexpr = N // EPILOGUE.products_per_result  # of y
    ACROSS: tl.constexpr = (N + TILE_N - 1) // TILE_N
    STEPS: tl.constexpr = (K + TILE_K * SPLIT_K - 1) // (TILE_K * SPLIT_K)
    live = live_rows(layout, rows)
    tiles = tl.cdiv(live, TILE_M) * ACROSS * SPLIT_K
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=TMA_STORE):
        part = tile % SPLIT_K
        m, n = tile // (SPLIT_K * ACROSS) * TILE_M, tile // SPLIT_K % ACROSS * TILE_N
        total = tl.zeros((TILE_M, TILE_N), SUMS)
        for step in range(STEPS):
            k = (part * STEPS + step) * TILE_K
            a = _tile(x, m, k, live, K, TILE_M, TILE_K, TMA_LOAD)
            b = _tile(kernel, n, k, N, K, TILE_N, TILE_K, TMA_LOAD)
            total = tl.dot(a, b.T, total, input_precision="ieee", out_dtype=SUMS)
        total = total.to(tl.float32)
        row, column = m + tl.arange(0, TILE_M)[:, None], n + tl.arange(0, TILE_N)[None, :]
        if EPILOGUE.rescales:
            total *= tl.load(kernel_scale + column, column < N, 0)
        if EPILOGUE.normalizes == "x":
            sums, squares = load_statistics(statistics, row, tl.arange(0, EPILOGUE.slots)[None, :], rows, row < live)
            total *= mean_and_gain(sums, squares, K, EPILOGUE.epsilon)[1]
        total += tl.load(bias + column, column < tl.where(part == 0, N, 0), 0).to(tl.float32)
        if EPILOGUE.gated:
            total, n = gated(total, EPILOGUE.activation, EXACT), n // 2
            column = n + tl.arange(0, TILE_N // 2)[None, :]
        else:
            total = activate(total, EPILOGUE.activation, EXACT)
        if EPILOGUE.sum_scale != 1:
            total *= EPILOGUE.sum_scale
        if TMA_STORE:
            y.store([m, n], as_stored(total, y_scale, column, WIDTH, y.dtype))
        else:
            result = as_stored(total, y_scale, column, WIDTH, y.dtype.element_ty)
            tl.store(y + (part * rows + row) * WIDTH + column, result, (row < live) & (column < WIDTH))
