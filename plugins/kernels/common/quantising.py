"""Writes FP32 values as the 8-bit input of a GEMM. Both formats saturate."""

import triton
import triton.language as tl

from pipeline.plugins.kernels.common.hardware import INTERPRETED

# In a sum with this, FP32 has no bit left for a fraction, and the lowest bits are the rounded number.
_ROUNDER = tl.constexpr(12582912.0)


@triton.jit
def narrowed(x: tl.tensor, factor: tl.tensor, offset: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """x in an output's type. FP8 needs the factor, and INT8 the offset too."""
    if TYPE == tl.int8:
        x = (tl.minimum(tl.maximum(x * factor + offset, -128.0), 127.0) + _ROUNDER).to(tl.int32, bitcast=True)
    elif TYPE.is_fp8():
        x *= factor
        if INTERPRETED:  # its own cast rounds wrongly, but keeps values that lie on the grid
            x = tl.where(tl.abs(x) > 448.0, tl.where(x < 0, -448.0, 448.0), x)
            step = tl.exp2(tl.floor(tl.log2(tl.maximum(tl.abs(x), 0.015625))) - 3)
            x = (x / step + _ROUNDER - _ROUNDER) * step
    return x.to(TYPE)


@triton.jit
def as_stored(
    x: tl.tensor, y_scale: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """FP8's y_scale is one factor. INT8's is each column's factor, then each one's offset."""
    factor, offset = 1.0, 0.0
    if TYPE == tl.int8:
        factor = tl.load(y_scale + column, column < WIDTH, 0)
        offset = tl.load(y_scale + WIDTH + column, column < WIDTH, 0)
    elif y_scale is not None:
        factor = tl.load(y_scale)
    return narrowed(x, factor, offset, TYPE)
