"""FC's activations, on FP32 values. All of them pass NaN on."""

import triton
import triton.language as tl

from pipeline.plugins.kernels.hardware import fast_tanh, tanh


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr, EXACT: tl.constexpr) -> tl.tensor:
    """Unless EXACT, the error may reach the rounding error of FP16."""
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "tanh":
        x = tanh(x)
    elif ACTIVATION != "none":
        if ACTIVATION == "gelu_tanh":
            inner = x * (0.79788456 + 0.035677408 * (x * x))
            curve = tanh(inner) if EXACT else fast_tanh(inner)
        elif EXACT:
            curve = tl.erf(x * 0.70710678)
        else:
            # A fit of atanh(erf(x / sqrt 2)). The clamp keeps the polynomial from turning back.
            square = tl.minimum(x * x, 50.0)
            curve = fast_tanh(x * (0.7975078 + square * (0.0370057 - 0.00035152 * square)))
        half = 0.5 * x
        x = half + half * curve
    return x


@triton.jit
def scaled_gelu(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The fit of `activate` in FP16, two values to an instruction. That is exact enough for a result in FP8."""
    TEXT: tl.constexpr = """{ .reg .b32 x, square, c, t;
        cvt.rn.f16x2.f32 x, $2, $1;
        mul.f16x2 square, x, x;
        mov.b32 c, 0x52405240; min.f16x2 square, square, c;
        mov.b32 t, 0x8dc28dc2; mov.b32 c, 0x28bd28bd; fma.rn.f16x2 t, t, square, c;
        mov.b32 c, 0x3a613a61; fma.rn.f16x2 t, t, square, c;
        mul.f16x2 t, t, x; tanh.approx.f16x2 t, t;
        fma.rn.f16x2 t, t, $3, $3; mul.f16x2 $0, t, x; }"""
    return tl.inline_asm_elementwise(TEXT, "=r,f,f,r", [x, (0.5 * scale).to(tl.float16)], tl.float16, True, 2)
