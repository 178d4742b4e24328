"""What attention does to the heads of Q and K before their product: an RMSNorm, then rotary positions.

On sm_90 the projection does it instead, where it can: see sm90/heads.py. Otherwise a query is prepared by the block
that attends with it. Many blocks read a key, so at length `prepare_keys` goes first.
PARTS is a configs.AttentionParts, and ops/attention.py defines the operands.
"""

import triton
import triton.language as tl

from pipeline.plugins.kernels.common.hardware import await_own_kernel
from pipeline.plugins.kernels.common.packing import clamp, position_of, span_of


@triton.jit
def columns_of(head: tl.tensor, SIZE: tl.constexpr, PARTS: tl.constexpr) -> tuple:
    """Where a query head starts in a row of qkv, and where its key head does. The value head follows that."""
    shared = head // PARTS.group
    return (head + 2 * shared) * SIZE, (shared * (PARTS.group + 2) + PARTS.group) * SIZE


@triton.jit
def turns_of(
    rotary: tl.tensor, place: tl.tuple, slot: tl.tensor, channel: tl.tensor, SIZE: tl.constexpr, PARTS: tl.constexpr
) -> tl.tensor:
    """The rotary table's rows for some tokens. `place` is as in reach.py."""
    turns = 0
    if rotary is not None:
        layout, b, length, sequence = place
        position = clamp(position_of(layout, b, slot, length, sequence), PARTS.positions - 1)
        turns = tl.load(rotary + position * SIZE + channel, (slot < length) & (channel < SIZE), 0.0)
    return turns


@triton.jit
def prepared(
    x: tl.tensor, gamma: tl.tensor, turns: tl.tensor, channel: tl.tensor, SIZE: tl.constexpr, PARTS: tl.constexpr
) -> tl.tensor:
    """Each row of x is a head, with zeros past its SIZE."""
    wide = x.to(tl.float32)
    if gamma is not None:
        gain = tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) * (1.0 / SIZE) + PARTS.epsilon)
        wide = wide * gain * tl.load(gamma + channel, channel < SIZE, 0.0).to(tl.float32)
    if PARTS.positions > 0:
        a, b = wide.reshape((x.shape[0], x.shape[1] // 2, 2)).split()
        cos, sin = turns.to(tl.float32).reshape((x.shape[0], x.shape[1] // 2, 2)).split()
        wide = tl.join(a * cos - b * sin, b * cos + a * sin).reshape((x.shape[0], x.shape[1]))
    return wide.to(x.dtype)


@triton.jit
def prepare_keys(
    qkv: tl.tensor,
    key_gamma: tl.tensor,
    rotary: tl.tensor,
    layout: tl.tensor,
    sequence: tl.tensor,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """In place. A block has so many ROWS of one sequence, each a key head of a token."""
    blocks = tl.cdiv(sequence * KEY_HEADS, ROWS)
    index = tl.num_programs(0) - 1 - tl.program_id(0)  # the rows that the projection wrote last are still in L2
    b, row = index // blocks, index % blocks * ROWS + tl.arange(0, ROWS)[:, None]
    slot, channel = row // KEY_HEADS, tl.arange(0, BLOCK)[None, :]
    start, _, keys = span_of(layout, b, sequence)
    turns = turns_of(rotary, (layout, b, keys, sequence), slot, channel, SIZE, PARTS)
    await_own_kernel(DEPENDENT)
    at = qkv + ((start * KEY_HEADS + row) * (PARTS.group + 2) + PARTS.group) * SIZE + channel
    wanted = (slot < keys) & (channel < SIZE)
    tl.store(at, prepared(tl.load(at, wanted, 0.0), key_gamma, turns, channel, SIZE, PARTS), wanted)
