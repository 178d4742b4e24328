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


@triton.jit
def square_up_to_one(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return tl.minimum(x * x, 1.0)
    else:
        return tl.inline_asm_elementwise("mul.sat.f32 $0, $1, $1;", "=f,f", [x], tl.float32, True, 1)
