"""Moves packed tokens back to their padded places."""

import triton
import triton.language as tl

from pipeline.plugins.kernels.common.hardware import await_inputs
from pipeline.plugins.kernels.common.norm import normalised
from pipeline.plugins.kernels.common.packing import locate, positions_of


@triton.jit
def unpack(
    x: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    layout: tl.tensor,
    y: tl.tensor,
    sequence: tl.tensor,
    WIDTH: tl.constexpr,
    FIRST_COLUMN: tl.constexpr,
    COLUMNS: tl.constexpr,
    FILL: tl.constexpr,
    EPSILON: tl.constexpr,
    NORM: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Copies some columns of each real token, in y's type. With gamma they pass a norm, and fit in one block."""
    await_inputs(DEPENDENT)
    b, position = positions_of(sequence, TOKENS)
    row, _, real = locate(layout, b, position, sequence)
    for first in range(0, COLUMNS, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        values = tl.load(x + row[:, None] * WIDTH + FIRST_COLUMN + column, real[:, None] & (column < COLUMNS), 0)
        if gamma is not None:
            values = normalised(values.to(tl.float32), gamma, beta, column, WIDTH, EPSILON, NORM)
        values = tl.where(real[:, None], values.to(y.dtype.element_ty), FILL)
        inside = (position < sequence)[:, None] & (column < COLUMNS)
        tl.store(y + (b * sequence + position)[:, None] * COLUMNS + column, values, inside)
