"""Flash attention within each sequence. ops/attention.py defines it, and PARTS is a configs.AttentionParts.

A block has QUERIES of one head, and takes the keys in their reach a chunk at a time.
"""

import triton
import triton.language as tl

from pipeline.plugins.kernels.common.hardware import await_inputs, await_own_kernel, tanh
from pipeline.plugins.kernels.common.heads import columns_of, prepared, turns_of
from pipeline.plugins.kernels.common.packing import position_of, span_of
from pipeline.plugins.kernels.common.quantising import as_stored
from pipeline.plugins.kernels.common.reach import seen_by, seen_by_all, seen_by_any

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def longest_first(sequence: tl.tensor, HEADS: tl.constexpr, QUERIES: tl.constexpr) -> tuple:
    """This block's first query, head and sequence. Under a causal mask, a sequence's last queries have most to do."""
    blocks, index = tl.cdiv(sequence, QUERIES), tl.num_programs(0) - 1 - tl.program_id(0)
    return index // HEADS % blocks * QUERIES, index % HEADS, index // (blocks * HEADS)


@triton.jit
def accumulated(scores: tl.tensor, FACTOR: tl.constexpr, v: tl.tensor, state: tl.tuple) -> tuple:
    """Takes in a chunk. The state is each row's highest score, weight and mix. FACTOR turns a score into bits."""
    highest, weight, mixed = state
    raised = tl.maximum(highest, tl.max(scores, 1) * FACTOR)
    shares, fading = tl.exp2(scores * FACTOR - raised[:, None]), tl.exp2(highest - raised)
    weight = weight * fading + tl.sum(shares, 1)
    return raised, weight, tl.dot(shares.to(v.dtype), v, mixed * fading[:, None], input_precision="ieee")


@triton.jit
def nothing_yet(QUERIES: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    return (
        tl.full([QUERIES], -1e30, tl.float32),
        tl.zeros([QUERIES], tl.float32),
        tl.zeros([QUERIES, BLOCK], tl.float32),
    )


@triton.jit
def finished(state: tl.tuple) -> tl.tensor:
    _, weight, mixed = state
    return mixed * (1.0 / tl.where(weight == 0, 1.0, weight))[:, None]  # a query that sees no key gives zeros


@triton.jit
def bias_at(relative_bias: tl.tensor, head: tl.tensor, distance: tl.tensor, DISTANCES: tl.constexpr) -> tl.tensor:
    """In bits."""
    entry = tl.minimum(tl.maximum(distance + DISTANCES // 2, 0), DISTANCES - 1)
    return tl.load(relative_bias + head * DISTANCES + entry).to(tl.float32) * LOG2_E


@triton.jit
def _within(scores: tl.tensor, chunk: tl.tensor, own: tl.tuple, PARTS: tl.constexpr) -> tl.tensor:
    """Hides the keys outside each query's own range."""
    key = tl.arange(0, scores.shape[1])[None, :]
    seen = key < own[1] - chunk
    if PARTS.reach_back is not None:
        seen &= key >= own[0] - chunk
    return tl.where(seen, scores, float("-inf"))


@triton.jit
def attend(
    qkv: tl.tensor,
    mask: tl.tensor,
    relative_bias: tl.tensor,
    query_gamma: tl.tensor,
    key_gamma: tl.tensor,
    rotary: tl.tensor,
    layout: tl.tensor,
    y: tl.tensor,
    y_scale: tl.tensor,
    sequence: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    SCORE_CAP: tl.constexpr,
    PARTS: tl.constexpr,
    DISTANCES: tl.constexpr,
    FOLLOWS_OWN_KERNEL: tl.constexpr,
    ONLY_EDGES: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """With ONLY_EDGES, scores are left as they are in a chunk that all queries see whole. That needs a positive SCALE,
    and no cap, mask or bias.
    """
    if not FOLLOWS_OWN_KERNEL:  # which has waited for the layout and the tables
        await_inputs(DEPENDENT)
    STRIDE: tl.constexpr = (HEADS + 2 * (HEADS // PARTS.group)) * SIZE
    if PARTS.is_causal:
        first, head, b = longest_first(sequence, HEADS, QUERIES)
    else:
        blocks = tl.cdiv(sequence, QUERIES)
        first = tl.program_id(0) % blocks * QUERIES
        head, b = tl.program_id(0) // blocks % HEADS, tl.program_id(0) // (blocks * HEADS)
    start, length, keys = span_of(layout, b, sequence)
    if first < length:
        query, channel = first + tl.arange(0, QUERIES), tl.arange(0, BLOCK)[None, :]
        if PARTS.group == 1:
            column, to_key = head * 3 * SIZE, SIZE
        else:
            column, key_column = columns_of(head, SIZE, PARTS)
            to_key = key_column - column
        source, place = qkv + start * STRIDE + column + channel, (layout, b, length, sequence)
        wanted = (query < length)[:, None] & (channel < SIZE)
        turns = turns_of(rotary, place, query[:, None], channel, SIZE, PARTS)
        first_key, end = seen_by_any(first, QUERIES, length, keys, PARTS)
        own, common = (0, keys), (0, keys)
        if PARTS.has_reach:
            own, common = seen_by(query[:, None], place, keys, PARTS), seen_by_all(first, QUERIES, place, keys, PARTS)
        if FOLLOWS_OWN_KERNEL:
            await_own_kernel(DEPENDENT)

        q = tl.load(source + query[:, None] * STRIDE, wanted, 0)
        if PARTS.prepares_queries:
            q = prepared(q, query_gamma, turns, channel, SIZE, PARTS)
        state = nothing_yet(QUERIES, BLOCK)
        for chunk in range(first_key, end, KEYS):
            key = chunk + tl.arange(0, KEYS)
            real = key < end
            if mask is not None:
                real &= tl.load(mask + b * sequence + key, real, 0) != 0
            # Other rows may hold NaN, and zero times NaN is NaN: they must not be loaded.
            loaded = real[:, None] & (channel < SIZE)
            k = tl.load(source + key[:, None] * STRIDE + to_key, loaded, 0)
            v = tl.load(source + key[:, None] * STRIDE + (to_key + SIZE), loaded, 0)
            if PARTS.prepares_keys:
                key_turns = turns_of(rotary, place, key[:, None], channel, SIZE, PARTS)
                k = prepared(k, key_gamma, key_turns, channel, SIZE, PARTS)
            scores = tl.dot(q, k.T, input_precision="ieee")
            if ONLY_EDGES:
                if (chunk < common[0]) | (chunk + KEYS > common[1]):
                    scores = _within(scores, chunk, own, PARTS)
                state = accumulated(scores, SCALE * LOG2_E, v, state)
            else:
                if SCORE_CAP > 0:
                    scores = tanh(scores * (SCALE / SCORE_CAP)) * (SCORE_CAP * LOG2_E)
                else:
                    scores *= SCALE * LOG2_E
                if relative_bias is not None:
                    here = position_of(layout, b, query, length, sequence)[:, None]
                    there = position_of(layout, b, key, keys, sequence)[None, :]
                    scores += bias_at(relative_bias, head, there - here, DISTANCES)
                scores += tl.where(real, 0.0, float("-inf"))[None, :]
                state = accumulated(_within(scores, chunk, own, PARTS) if PARTS.has_reach else scores, 1.0, v, state)

        result = as_stored(finished(state), y_scale, head * SIZE + channel, HEADS * SIZE, y.dtype.element_ty)
        tl.store(y + (start + query[:, None]) * (HEADS * SIZE) + head * SIZE + channel, result, wanted)
    elif FOLLOWS_OWN_KERNEL:
        await_own_kernel(DEPENDENT)
