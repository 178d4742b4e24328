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
