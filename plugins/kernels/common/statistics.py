"""The deferred norm: FCSkip leaves its sum unnormalised, and its readers finish the job in their epilogues.

The sum's tensor holds dense [rows, width] values, then the statistics. Each row has slots, and a slot is a pair in
FP32: a partial sum of the row, and of its squares. A row's slots add up to its totals. For RMSNorm, which takes away
no mean, the writer stores sums of zero, so readers need not know the kind of norm.
"""

import triton
import triton.language as tl

from pipeline.plugins import constants
from pipeline.plugins.kernels.common.hardware import await_own_kernel
from pipeline.plugins.kernels.common.packing import live_rows
from pipeline.plugins.kernels.common.quantising import as_stored

FEWEST_SLOTS = tl.constexpr(constants.FEWEST_SLOTS)


@triton.jit
def _pair_at(statistics: tl.tensor, row: tl.tensor, slot: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Many slots lie apart, as many blocks are slow to write into one cache line. A few are read faster together."""
    SLOTS: tl.constexpr = slot.shape[1]
    return statistics.to(tl.pointer_type(tl.uint64)) + (
        slot * rows + row if SLOTS > FEWEST_SLOTS else row * SLOTS + slot
    )


@triton.jit
def load_statistics(
    statistics: tl.tensor, row: tl.tensor, slot: tl.tensor, rows: tl.tensor, wanted: tl.tensor
) -> tuple:
    """The sums and the squares."""
    pair = tl.load(_pair_at(statistics, row, slot, rows), wanted, 0)
    return pair.to(tl.uint32).to(tl.float32, bitcast=True), (pair >> 32).to(tl.uint32).to(tl.float32, bitcast=True)


@triton.jit
def store_statistics(
    statistics: tl.tensor,
    row: tl.tensor,
    slot: tl.tensor,
    rows: tl.tensor,
    totals: tl.tuple,
    used: tl.tensor,
    wanted: tl.tensor,
) -> None:
    """`totals` is each row's sum and squares. A slot that is not `used` gets zeros."""
    sums, squares = totals[0].to(tl.uint32, bitcast=True), totals[1].to(tl.uint32, bitcast=True)
    pair = sums.to(tl.uint64) | squares.to(tl.uint64) << 32
    tl.store(_pair_at(statistics, row, slot, rows), tl.where(used, pair, 0), wanted)


@triton.jit
def store_row_statistics(
    statistics: tl.tensor,
    values: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    SLOTS: tl.constexpr,
    CENTRES: tl.constexpr,
) -> None:
    """Of whole rows."""
    slot, squares = tl.arange(0, SLOTS)[None, :], tl.sum(values * values, 1, keep_dims=True)
    sums = tl.sum(values, 1, keep_dims=True) if CENTRES else tl.zeros_like(squares)
    store_statistics(statistics, row, slot, rows, (sums, squares), slot == 0, wanted)


@triton.jit
def mean_and_gain(sums: tl.tensor, squares: tl.tensor, WIDTH: tl.constexpr, EPSILON: tl.constexpr) -> tuple:
    """One pass is enough here: folding has centred everything in the sum but the previous norm's own output."""
    mean = tl.sum(sums, 1, keep_dims=True) * (1.0 / WIDTH)
    return mean, tl.rsqrt(tl.abs(tl.sum(squares, 1, keep_dims=True) * (1.0 / WIDTH) - mean * mean) + EPSILON)


@triton.jit
def add_skip(
    x: tl.tensor,
    skip: tl.tensor,
    gamma: tl.tensor,
    y_statistics: tl.tensor,
    layout: tl.tensor,
    y: tl.tensor,
    copy: tl.tensor,
    y_scale: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    SPLIT_K: tl.constexpr,
    SLOTS: tl.constexpr,
    EPSILON: tl.constexpr,
    SKIP_SCALE: tl.constexpr,
    CENTRES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """FCSkip's epilogue as a kernel of its own. x is [SPLIT_K, rows, WIDTH]: the partial sums of the GEMM."""
    await_own_kernel(DEPENDENT)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    live = live_rows(layout, rows)
    at, inside = row * WIDTH + column, (row < live) & (column < WIDTH)
    total = tl.load(skip + at, inside, 0).to(tl.float32)
    product = tl.load(x + at, inside, 0).to(tl.float32)
    for part in tl.static_range(1, SPLIT_K):
        product += tl.load(x + part * rows * WIDTH + at, inside, 0).to(tl.float32)
    if gamma is not None:
        scale = tl.load(gamma + tl.broadcast_to(column, total.shape), inside, 0)
        mean, gain = mean_and_gain(total, total * total, WIDTH, EPSILON)
        total = (total - mean) * gain * scale
    if SKIP_SCALE != 1:
        total *= SKIP_SCALE
    total += product
    tl.store(y + at, total, inside)
    if copy is not None:
        tl.store(copy + at, as_stored(total, y_scale, column, WIDTH, copy.dtype.element_ty), inside)
    store_row_statistics(y_statistics, total, row, rows, row < live, SLOTS, CENTRES)
