"""Steps that need particular instructions, each with what the interpreter and older GPUs do instead."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def await_inputs(DEPENDENT: tl.constexpr) -> None:
    """Every block calls this before it reads or writes anything, even if it has no work."""
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def await_own_kernel(DEPENDENT: tl.constexpr) -> None:
    """For a plugin's later kernels. Its first has waited for all the plugin's inputs, so the next may start now."""
    if DEPENDENT:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def as_stored(x: tl.tensor, y_scale: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """FP32 values in an output's type. FP8 has a scale, and saturates."""
    if y_scale is not None:
        x *= tl.load(y_scale)
        if INTERPRETED:  # its own cast rounds wrongly, but keeps values that lie on the grid
            x = tl.where(tl.abs(x) > 448.0, tl.where(x < 0, -448.0, 448.0), x)
            step = tl.exp2(tl.floor(tl.log2(tl.maximum(tl.abs(x), 0.015625))) - 3)
            x = (x / step + 12582912.0 - 12582912.0) * step
    return x.to(TYPE)


@triton.jit
def fast_tanh(x: tl.tensor) -> tl.tensor:
    """Good to 2^-11 of the result."""
    if INTERPRETED:
        return tanh(x)
    else:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    falling = tl.exp(-2.0 * tl.abs(x))
    size = (1.0 - falling) / (1.0 + falling)
    return tl.where(x < 0, -size, size)
