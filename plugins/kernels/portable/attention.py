"""Flash attention within each sequence. A row of qkv is [head, q/k/v, head size]."""

import triton
import triton.language as tl

from pipeline.plugins.kernels.common.hardware import await_inputs
from pipeline.plugins.kernels.common.packing import HEADER, record_of, span_of
from pipeline.plugins.kernels.common.quantising import as_stored

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _positions(layout: tl.tensor, b: tl.tensor, slot: tl.tensor, length: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    if layout is not None:
        slot = tl.load(record_of(layout, b, sequence) + HEADER + sequence + slot, slot < length, 0)
    return slot


@triton.jit
def attend(
    qkv: tl.tensor,
    mask: tl.tensor,
    relative_bias: tl.tensor,
    layout: tl.tensor,
    y: tl.tensor,
    y_scale: tl.tensor,
    sequence: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    DISTANCES: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    STRIDE: tl.constexpr = 3 * HEADS * SIZE
    blocks = tl.cdiv(sequence, QUERIES)
    first = tl.program_id(0) % blocks * QUERIES
    head, b = tl.program_id(0) // blocks % HEADS, tl.program_id(0) // (blocks * HEADS)
    start, length, keys = span_of(layout, b, sequence)
    if first < length:
        query, channel = first + tl.arange(0, QUERIES), tl.arange(0, BLOCK)[None, :]
        source = qkv + start * STRIDE + head * 3 * SIZE + channel
        wanted = (query < length)[:, None] & (channel < SIZE)
        q = tl.load(source + query[:, None] * STRIDE, wanted, 0)

        highest = tl.full([QUERIES], -1e30, tl.float32)
        weight = tl.zeros([QUERIES], tl.float32)
        mixed = tl.zeros([QUERIES, BLOCK], tl.float32)
        for chunk in range(0, keys, KEYS):
            key = chunk + tl.arange(0, KEYS)
            real = key < keys
            if mask is not None:
                real &= tl.load(mask + b * sequence + key, real, 0) != 0
            # Other rows may hold NaN, and zero times NaN is NaN: they must not be loaded.
            loaded = real[:, None] & (channel < SIZE)
            k = tl.load(source + key[:, None] * STRIDE + SIZE, loaded, 0)
            v = tl.load(source + key[:, None] * STRIDE + 2 * SIZE, loaded, 0)
            scores = tl.dot(q, k.T, input_precision="ieee") * (SCALE * LOG2_E)
            if relative_bias is not None:
                here = _positions(layout, b, query, length, sequence)[:, None]
                there = _positions(layout, b, key, keys, sequence)[None, :]
                entry = tl.minimum(tl.maximum(there - here + DISTANCES // 2, 0), DISTANCES - 1)
                scores += tl.load(relative_bias + head * DISTANCES + entry).to(tl.float32) * LOG2_E
            scores += tl.where(real, 0.0, float("-inf"))[None, :]
            raised = tl.maximum(highest, tl.max(scores, 1))
            shares, fading = tl.exp2(scores - raised[:, None]), tl.exp2(highest - raised)
            weight = weight * fading + tl.sum(shares, 1)
            mixed = tl.dot(shares.to(v.dtype), v, mixed * fading[:, None], input_precision="ieee")
            highest = raised

        mixed *= (1.0 / tl.where(weight == 0, 1.0, weight))[:, None]  # a sequence with no key gives zeros
        result = as_stored(mixed, y_scale, head * SIZE + channel, HEADS * SIZE, y.dtype.element_ty)
        tl.store(y + (start + query[:, None]) * (HEADS * SIZE) + head * SIZE + channel, result, wanted)
