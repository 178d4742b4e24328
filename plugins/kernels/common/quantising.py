"""Writes FP32 values as the 8-bit input of a GEMM. Both formats saturate."""

import triton
import triton.language as tl

from pipeline.plugins.kernels.common.hardware import INTERPRETED

# In a sum with this, FP32 has no bit left for a fraction, and the lowest bits are the rounded number.
_ROUNDER = tl.constexpr(12582912.0)


@triton.jit
def narrowed(x: tl.tensor, scale: tl.tensor, zero_point: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """x in an output's type. For 8 bits, x is multiplied by the scale. INT8 then adds the zero point."""
    if TYPE == tl.int8:
        x = (tl.minimum(tl.maximum(x * scale + zero_point, -128.0), 127.0) + _ROUNDER).to(tl.int32, bitcast=True)
    elif TYPE.is_fp8():
        x *= scale
        if INTERPRETED:  # its own cast rounds wrongly, but keeps values that lie on the grid
            x = tl.where(tl.abs(x) > 448.0, tl.where(x < 0, -448.0, 448.0), x)
            step = tl.exp2(tl.floor(tl.log2(tl.maximum(tl.abs(x), 0.015625))) - 3)
            x = (x / step + _ROUNDER - _ROUNDER) * step
    return x.to(TYPE)


@triton.jit
def as_stored(
    x: tl.tensor, y_scale: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """FP8's y_scale is one scale. INT8's is each column's scale, then each one's zero point."""
    scale, zero_point = 1.0, 0.0
    if TYPE == tl.int8:
        scale = tl.load(y_scale + column, column < WIDTH, 0)
        zero_point = tl.load(y_scale + WIDTH + column, column < WIDTH, 0)
    elif y_scale is not None:
        scale = tl.load(y_scale)
    return narrowed(x, scale, zero_point, TYPE)
