"""FC's activations, on FP32 values. All of them pass NaN on."""

import triton
import triton.language as tl

from pipeline.plugins import constants
from pipeline.plugins.kernels.common.hardware import fast_tanh, square_up_to_one, tanh

GELU_UNIT = tl.constexpr(50**-0.5)
GATE_BLOCK = tl.constexpr(constants.GATE_BLOCK)


@triton.jit
def gelu_of_units(u: tl.tensor) -> tl.tensor:
    """GELU of u / GELU_UNIT, by a fit of atanh(erf(x / sqrt 2)). The clamp keeps the polynomial from turning back."""
    square = square_up_to_one(u)
    curve = fast_tanh(u * (5.6392317 + square * (13.083491 - 6.2140544 * square)))
    return u * (0.5 / GELU_UNIT + 0.5 / GELU_UNIT * curve)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr, EXACT: tl.constexpr) -> tl.tensor:
    """Unless EXACT, the error may reach the rounding error of FP16."""
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "tanh":
        x = tanh(x)
    elif ACTIVATION == "log1p_relu":
        x = tl.log(1.0 + tl.where(x < 0, 0.0, x))
    elif ACTIVATION == "log1p_log1p_relu":
        x = tl.log(1.0 + tl.log(1.0 + tl.where(x < 0, 0.0, x)))
    elif ACTIVATION == "gelu" and not EXACT:
        x = gelu_of_units(x * GELU_UNIT)
    elif ACTIVATION != "none":
        if ACTIVATION == "gelu_tanh" or ACTIVATION == "silu":
            inner = 0.5 * x if ACTIVATION == "silu" else x * (0.79788456 + 0.035677408 * (x * x))
            curve = tanh(inner) if EXACT else fast_tanh(inner)
        else:
            tl.static_assert(ACTIVATION == "gelu", "unknown activation")
            curve = tl.erf(x * 0.70710678)
        half = 0.5 * x
        x = half + half * curve
    return x


@triton.jit
def gated(x: tl.tensor, ACTIVATION: tl.constexpr, EXACT: tl.constexpr) -> tl.tensor:
    """Half as many columns: see ops/gates.py."""
    blocks = x.reshape((x.shape[0], x.shape[1] // (2 * GATE_BLOCK), 2, GATE_BLOCK))
    values, multipliers = blocks.permute((0, 1, 3, 2)).split()
    return (activate(values, ACTIVATION, EXACT) * multipliers).reshape((x.shape[0], x.shape[1] // 2))


@triton.jit
def scaled_gelu(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The fit of `gelu_of_units` in FP16, two values to an instruction. That is exact enough for a result in FP8."""
    TEXT: tl.constexpr = """{ .reg .b32 x, square, c, t;
        cvt.rn.f16x2.f32 x, $2, $1;
        mul.f16x2 square, x, x;
        mov.b32 c, 0x52405240; min.f16x2 square, square, c;
        mov.b32 t, 0x8dc28dc2; mov.b32 c, 0x28bd28bd; fma.rn.f16x2 t, t, square, c;
        mov.b32 c, 0x3a613a61; fma.rn.f16x2 t, t, square, c;
        mul.f16x2 t, t, x; tanh.approx.f16x2 t, t;
        fma.rn.f16x2 t, t, $3, $3; mul.f16x2 $0, t, x; }"""
    return tl.inline_asm_elementwise(TEXT, "=r,f,f,r", [x, (0.5 * scale).to(tl.float16)], tl.float16, True, 2)
