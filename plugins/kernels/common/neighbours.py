"""Each token beside its neighbours, so that a GEMM can do a convolution."""

import triton
import triton.language as tl

from pipeline.plugins.kernels.common.hardware import await_inputs
from pipeline.plugins.kernels.common.packing import locate, positions_of, real_rows


@triton.jit
def gather(
    x: tl.tensor,
    mask: tl.tensor,
    layout: tl.tensor,
    y: tl.tensor,
    sequence: tl.tensor,
    WIDTH: tl.constexpr,
    REACH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Padding gives zeros, as do positions outside the sequence."""
    await_inputs(DEPENDENT)
    SIZE: tl.constexpr = 2 * REACH + 1
    b, position = positions_of(sequence, TOKENS)
    row, kept, _ = locate(layout, b, position, sequence)
    column = tl.arange(0, BLOCK)[None, :]
    for index in range(SIZE):
        neighbour = position + (index - REACH)
        source, real = real_rows(layout, mask, b, tl.where(neighbour < 0, sequence, neighbour), sequence)
        values = tl.load(x + source[:, None] * WIDTH + column, real[:, None] & (column < WIDTH), 0)
        tl.store(y + (row[:, None] * SIZE + index) * WIDTH + column, values, kept[:, None] & (column < WIDTH))
