"""Each sequence's maximum of a GEMM over its real tokens, without storing the product: SPLADE's head."""

import triton
import triton.language as tl

from pipeline.plugins.kernels.common.activations import activate
from pipeline.plugins.kernels.common.hardware import await_inputs
from pipeline.plugins.kernels.common.packing import span_of


@triton.jit
def gemm_max(
    x: tl.tensor,
    kernel: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    layout: tl.tensor,
    y: tl.tensor,
    batch: tl.tensor,
    sequence: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The activation never falls, so it can follow the maximum. Blocks that run together share their weights."""
    await_inputs(DEPENDENT)
    b = tl.program_id(0) % batch
    column = tl.program_id(0) // batch * TILE_N + tl.arange(0, TILE_N)
    start, _, keys = span_of(layout, b, sequence)
    depth = tl.arange(0, TILE_K)[None, :]
    weights = kernel + tl.minimum(column, N - 1).to(tl.int64)[:, None] * K + depth
    largest, check = tl.full([TILE_N], float("-inf"), tl.float32), tl.zeros([TILE_N], tl.float32)
    for first in range(0, keys, TOKENS):
        slot = first + tl.arange(0, TOKENS)
        real = slot < keys
        if mask is not None:
            real &= tl.load(mask + b * sequence + slot, real, 0) != 0
        tokens = x + (start + tl.minimum(slot, keys - 1))[:, None] * K + depth
        # Transposed, so that a thread holds many tokens of few columns, and most of the maximum is its own.
        total = tl.zeros((TILE_N, TOKENS), tl.float32)
        for k in range(0, K, TILE_K):
            if K % TILE_K == 0:
                left, right = tl.load(weights + k), tl.load(tokens + k)
            else:
                left, right = tl.load(weights + k, k + depth < K, 0.0), tl.load(tokens + k, k + depth < K, 0.0)
            total = tl.dot(left, right.T, total, input_precision="ieee")
        largest = tl.maximum(largest, tl.max(tl.where(real[None, :], total, float("-inf")), 1))
        check += tl.sum(tl.where(real[None, :], total, 0.0), 1)  # it carries the NaN that a maximum would drop
    result = activate(largest + tl.load(bias + column, column < N, 0).to(tl.float32), ACTIVATION, True)
    tl.store(y + b * N + column, tl.where(largest > float("-inf"), result, 0.0) + 0.0 * check, column < N)
