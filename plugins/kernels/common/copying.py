"""Copies matrices of bytes to others with longer or shorter rows. runtime/copier.py launches this."""

import triton
import triton.language as tl

from pipeline.plugins.kernels.common.hardware import await_inputs


@triton.jit
def _copy_block(
    target: tl.tensor, source: tl.tensor, target_width: tl.tensor, source_width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row, column = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + row * source_width + column, column < source_width, 0)
    tl.store(target + row * target_width + column, values, column < target_width)


@triton.jit
def _copy(
    target: tl.tensor,
    source: tl.tensor,
    target_width: tl.tensor,
    source_width: tl.tensor,
    rows: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    if tl.program_id(1) < rows:
        if (target_width | source_width) % 16 == 0:
            # Rounding the widths shows the compiler that it may move 16 bytes at once.
            _copy_block(target, source, target_width // 16 * 16, source_width // 16 * 16, BLOCK)
        else:
            _copy_block(target, source, target_width, source_width, BLOCK)


@triton.jit
def copy_rows(
    target_0: tl.tensor,
    source_0: tl.tensor,
    target_width_0: tl.tensor,
    source_width_0: tl.tensor,
    rows_0: tl.tensor,
    target_1: tl.tensor,
    source_1: tl.tensor,
    target_width_1: tl.tensor,
    source_width_1: tl.tensor,
    rows_1: tl.tensor,
    target_2: tl.tensor,
    source_2: tl.tensor,
    target_width_2: tl.tensor,
    source_width_2: tl.tensor,
    rows_2: tl.tensor,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A row is cut short, or filled up with zeros. The grid is blocks of a row, rows, and copies."""
    await_inputs(DEPENDENT)
    if tl.program_id(2) == 0:
        _copy(target_0, source_0, target_width_0, source_width_0, rows_0, BLOCK)
    elif tl.program_id(2) == 1:
        _copy(target_1, source_1, target_width_1, source_width_1, rows_1, BLOCK)
    else:
        _copy(target_2, source_2, target_width_2, source_width_2, rows_2, BLOCK)
