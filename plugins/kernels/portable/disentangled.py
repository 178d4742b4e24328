"""Attention with DeBERTa's position terms. ops/attention.py defines it, and PARTS is a configs.AttentionParts.

Tiles are of padded positions, wherever those tokens are packed. Each diagonal of a tile then has one distance, and so
one row of each table. A product with those rows gives every term, and a gather shifts the terms into place.
"""

import triton
import triton.language as tl

from pipeline.plugins.kernels.common.hardware import await_inputs
from pipeline.plugins.kernels.common.heads import columns_of, prepared, turns_of
from pipeline.plugins.kernels.common.packing import clamp, is_unbroken, locate, position_of, real_rows, span_of
from pipeline.plugins.kernels.common.quantising import as_stored
from pipeline.plugins.kernels.portable.attention import LOG2_E, accumulated, bias_at, finished, nothing_yet


@triton.jit
def _rows_for(
    distance: tl.tensor, distance_buckets: tl.tensor, head: tl.tensor, DISTANCES: tl.constexpr, BUCKETS: tl.constexpr
) -> tl.tensor:
    bucket = tl.load(distance_buckets + clamp(distance + DISTANCES // 2, DISTANCES - 1))
    return head * BUCKETS + clamp(bucket, BUCKETS - 1)


@triton.jit
def spread_by_distance(
    distance_buckets: tl.tensor,
    position_keys: tl.tensor,
    position_queries: tl.tensor,
    by_distance: tl.tensor,
    reach: tl.tensor,
    SIZE: tl.constexpr,
    BUCKETED_DISTANCES: tl.constexpr,
    BUCKETS: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Fills [heads, 2 * reach, 2, SIZE] with both tables' rows for each distance, from -reach on."""
    await_inputs(DEPENDENT)
    row, channel = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, SIZE)[None, :]
    source = _rows_for(row % (2 * reach) - reach, distance_buckets, row // (2 * reach), BUCKETED_DISTANCES, BUCKETS)
    tl.store(by_distance + 2 * row * SIZE + channel, tl.load(position_keys + source * SIZE + channel))
    tl.store(by_distance + (2 * row + 1) * SIZE + channel, tl.load(position_queries + source * SIZE + channel))


@triton.jit
def _terms(tokens: tl.tensor, table: tl.tensor, rows: tl.tuple, SIZE: tl.constexpr) -> tl.tensor:
    """Entry (i, j) is token i times the table's row for diagonal j - i. `rows` start at -TILE and at 0."""
    TILE: tl.constexpr = tokens.shape[0]
    i, j, channel = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :], tl.arange(0, tokens.shape[1])[None, :]
    below = tl.dot(tokens, tl.load(table + rows[0] * SIZE + channel, channel < SIZE, 0.0).T, input_precision="ieee")
    above = tl.dot(tokens, tl.load(table + rows[1] * SIZE + channel, channel < SIZE, 0.0).T, input_precision="ieee")
    return tl.gather(tl.where(i + j < TILE, above, below), (j - i) & (TILE - 1), 1)


@triton.jit
def attend(
    qkv: tl.tensor,
    mask: tl.tensor,
    relative_bias: tl.tensor,
    query_gamma: tl.tensor,
    key_gamma: tl.tensor,
    rotary: tl.tensor,
    distance_buckets: tl.tensor,
    position_keys: tl.tensor,
    position_queries: tl.tensor,
    layout: tl.tensor,
    y: tl.tensor,
    y_scale: tl.tensor,
    sequence: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    PARTS: tl.constexpr,
    DISTANCES: tl.constexpr,
    BUCKETED_DISTANCES: tl.constexpr,
    BUCKETS: tl.constexpr,
    ONLY_BROKEN: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """With ONLY_BROKEN, it leaves out the sequences that sm90/disentangled.py takes."""
    await_inputs(DEPENDENT)
    STRIDE: tl.constexpr = (HEADS + 2 * (HEADS // PARTS.group)) * SIZE
    blocks = tl.cdiv(sequence, TILE)
    first = tl.program_id(0) % blocks * TILE
    head, b = tl.program_id(0) // blocks % HEADS, tl.program_id(0) // (blocks * HEADS)
    down, across = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    row, is_there, _ = locate(layout, b, first + down, sequence)
    if ONLY_BROKEN:
        is_there &= ~is_unbroken(layout, b, sequence)
    if tl.max(is_there.to(tl.int32)) > 0:
        channel, padded = tl.arange(0, BLOCK)[None, :], (None, b, sequence, sequence)
        column, key_column = columns_of(head, SIZE, PARTS)
        wanted = is_there & (channel < SIZE)
        q = tl.load(qkv + row * STRIDE + column + channel, wanted, 0.0)
        if PARTS.prepares_queries:
            turns = turns_of(rotary, padded, first + down, channel, SIZE, PARTS)
            q = prepared(q, query_gamma, turns, channel, SIZE, PARTS)

        keys = span_of(layout, b, sequence)[2]
        first_key = clamp(position_of(layout, b, keys * 0, keys, sequence), sequence)
        end = clamp(position_of(layout, b, tl.maximum(keys - 1, 0), keys, sequence) + 1, sequence)
        if PARTS.reach_back is not None:
            first_key = tl.maximum(first_key, first - PARTS.reach_back)
        if PARTS.reach_ahead is not None:
            end = tl.minimum(end, first + (TILE + PARTS.reach_ahead))
        state = nothing_yet(TILE, BLOCK)
        for chunk in range(first_key, end, TILE):
            key_row, real = real_rows(layout, mask, b, chunk + tl.arange(0, TILE), sequence)
            source, loaded = qkv + key_row[:, None] * STRIDE + key_column + channel, real[:, None] & (channel < SIZE)
            k, v = tl.load(source, loaded, 0.0), tl.load(source + SIZE, loaded, 0.0)
            if PARTS.prepares_keys:
                key_turns = turns_of(rotary, padded, chunk + down, channel, SIZE, PARTS)
                k = prepared(k, key_gamma, key_turns, channel, SIZE, PARTS)
            scores = tl.dot(q, k.T, input_precision="ieee")

            if position_keys is not None:
                below = _rows_for(chunk - first + down - TILE, distance_buckets, head, BUCKETED_DISTANCES, BUCKETS)
                above = _rows_for(chunk - first + down, distance_buckets, head, BUCKETED_DISTANCES, BUCKETS)
                scores += _terms(q, position_keys, (below, above), SIZE)
            if position_queries is not None:  # transposed, so distances fall along its rows
                below = _rows_for(chunk - first - down + TILE, distance_buckets, head, BUCKETED_DISTANCES, BUCKETS)
                above = _rows_for(chunk - first - down, distance_buckets, head, BUCKETED_DISTANCES, BUCKETS)
                scores += _terms(k, position_queries, (below, above), SIZE).T
            scores *= SCALE * LOG2_E

            distance, seen = chunk - first + across - down, real[None, :]
            if relative_bias is not None:
                scores += bias_at(relative_bias, head, distance, DISTANCES)
            if PARTS.reach_back is not None:
                seen = seen & (distance >= -PARTS.reach_back)
            if PARTS.reach_ahead is not None:
                seen = seen & (distance <= PARTS.reach_ahead)
            state = accumulated(tl.where(seen, scores, float("-inf")), 1.0, v, state)

        result = as_stored(finished(state), y_scale, head * SIZE + channel, HEADS * SIZE, y.dtype.element_ty)
        tl.store(y + row * (HEADS * SIZE) + head * SIZE + channel, result, wanted)
