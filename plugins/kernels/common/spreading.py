"""INT8 has no NaN, so attention turns one token's into wrong numbers for the others. This spoils them all instead."""

import triton
import triton.language as tl

from pipeline.plugins.kernels.common.hardware import await_own_kernel
from pipeline.plugins.kernels.common.packing import real_rows


@triton.jit
def holds_nan(
    x: tl.tensor, mask: tl.tensor, layout: tl.tensor, b: tl.tensor, sequence: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Whether any real token of sequence b does. After a norm, one column tells."""
    found = tl.zeros([128], tl.int32)
    for first in range(0, sequence, 128):
        row, real = real_rows(layout, mask, b, first + tl.arange(0, 128), sequence)
        sample = tl.load(x + row * WIDTH, real, 0)
        found |= (sample != sample).to(tl.int32)
    return tl.max(found) != 0


@triton.jit
def spread_nan(y: tl.tensor, sequence: tl.tensor, WIDTH: tl.constexpr, DEPENDENT: tl.constexpr) -> None:
    """In place, on a plugin's padded result."""
    await_own_kernel(DEPENDENT)
    b, size = tl.program_id(0), sequence * WIDTH
    if holds_nan(y, None, None, b, sequence, WIDTH):
        for first in range(0, size, 1024):
            at = first + tl.arange(0, 1024)
            tl.store(y + b * size + at, tl.full([1024], float("nan"), tl.float32), at < size)
