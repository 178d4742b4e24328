"""Padding removal: the layout tensor, how it is made, and how other kernels read it.

Packed tokens fill the first rows of a [batch * sequence, width] buffer, one sequence after another.
A sequence holds its real tokens in order, which are its keys, then the token that a pooling picks, if that is padding.
The layout is int32, and HEADER + 2 * sequence wide. It starts with a row for each sequence, which holds:

    START, LENGTH, KEYS   the sequence's first packed row, its tokens, and how many of those are real
    TOTAL                 the tokens of all sequences (in row 0 only)
    GROUPS                the number of groups (in row 0 only)
    GROUP_SEQUENCE, GROUP_ROW   in row g: the first sequence of group g, and its first packed row
    FAULTY                whether the sequence's mask holds anything but ones and zeros
    slots[sequence]       each position's place within the packed sequence, or -1
    positions[sequence]   the reverse

If Pack has `lists_positions`, the rows after those hold the position of each packed row, one after another.

A group is consecutive sequences with at most GROUP_TOKENS tokens together: one tile of the kernel that does both
projection and attention. Groups mean nothing if sequences may be longer than that.

TensorRT's builder times plugins on arbitrary contents, so every reader clamps what it finds.
Where the layout is None, tokens are in their padded places.
"""

import triton
import triton.language as tl

from pipeline.plugins import constants
from pipeline.plugins.kernels.common.hardware import await_inputs

START = tl.constexpr(0)
LENGTH = tl.constexpr(1)
KEYS = tl.constexpr(2)
TOTAL = tl.constexpr(3)
GROUPS = tl.constexpr(4)
GROUP_SEQUENCE = tl.constexpr(5)
GROUP_ROW = tl.constexpr(6)
FAULTY = tl.constexpr(7)
HEADER = tl.constexpr(constants.LAYOUT_HEADER)

GROUP_TOKENS = tl.constexpr(constants.GROUP_TOKENS)
GROUP_SEQUENCES = tl.constexpr(64)  # every run of so many sequences is grouped on its own


@triton.jit
def clamp(x: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0), most)


@triton.jit
def record_of(layout: tl.tensor, b: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    return layout + b * (HEADER + 2 * sequence)


@triton.jit
def live_rows(layout: tl.tensor, rows: tl.tensor) -> tl.tensor:
    if layout is not None:
        rows = clamp(tl.load(layout + TOTAL), rows)
    return rows


@triton.jit
def span_of(layout: tl.tensor, b: tl.tensor, sequence: tl.tensor) -> tuple:
    """Sequence b's first row, its number of tokens, and its number of keys."""
    start, length, keys = b * sequence, sequence, sequence
    if layout is not None:
        record = record_of(layout, b, sequence)
        start = clamp(tl.load(record + START), start)
        length = clamp(tl.load(record + LENGTH), sequence)
        keys = clamp(tl.load(record + KEYS), length)
    return start, length, keys


@triton.jit
def position_of(layout: tl.tensor, b: tl.tensor, slot: tl.tensor, length: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    """The padded positions of some of the first `length` tokens of sequence b."""
    if layout is not None:
        slot = tl.load(record_of(layout, b, sequence) + HEADER + sequence + slot, slot < length, 0)
    return slot


@triton.jit
def is_unbroken(layout: tl.tensor, b: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    """Whether all tokens of sequence b are real, with no padding between them."""
    _, length, keys = span_of(layout, b, sequence)
    first = position_of(layout, b, keys * 0, keys, sequence)
    return (length == keys) & (position_of(layout, b, tl.maximum(keys - 1, 0), keys, sequence) - first < keys)


@triton.jit
def group_count(layout: tl.tensor, extent: tl.tuple) -> tl.tensor:
    return clamp(tl.load(layout + GROUPS), extent[1])


@triton.jit
def group_of(layout: tl.tensor, group: tl.tensor, extent: tl.tuple) -> tuple:
    """A group's first sequence and first row. `extent` is the rows, batch and sequence length."""
    record = record_of(layout, tl.minimum(group, extent[1] - 1), extent[2])
    return clamp(tl.load(record + GROUP_SEQUENCE), extent[1] - 1), clamp(tl.load(record + GROUP_ROW), extent[0])


@triton.jit
def positions_of(sequence: tl.tensor, TOKENS: tl.constexpr) -> tuple:
    """This block's sequence and positions, where each block has TOKENS of them."""
    blocks = tl.cdiv(sequence, TOKENS)
    return tl.program_id(0) // blocks, tl.program_id(0) % blocks * TOKENS + tl.arange(0, TOKENS)


@triton.jit
def locate(layout: tl.tensor, b: tl.tensor, position: tl.tensor, sequence: tl.tensor) -> tuple:
    """For some positions of sequence b: their rows, whether they have one, and whether they are real."""
    start, length, keys = span_of(layout, b, sequence)
    slot = position
    if layout is not None:
        slot = tl.load(record_of(layout, b, sequence) + HEADER + position, position < sequence, -1)
    return start + slot, (slot >= 0) & (slot < length), (slot >= 0) & (slot < keys)


@triton.jit
def real_rows(layout: tl.tensor, mask: tl.tensor, b: tl.tensor, position: tl.tensor, sequence: tl.tensor) -> tuple:
    """The rows of some positions, and whether the layout and the mask both take them for real."""
    row, _, real = locate(layout, b, position, sequence)
    if mask is not None:
        real &= tl.load(mask + b * sequence + position, real, 0) != 0
    return row, real


@triton.jit
def measure(
    mask: tl.tensor,
    input_ids: tl.tensor,
    layout: tl.tensor,
    positions: tl.tensor,
    batch: tl.tensor,
    sequence: tl.tensor,
    KEEP: tl.constexpr,
    PADDING_ID: tl.constexpr,
    SEQUENCES: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Fills the records of some sequences as if there were no others, and without groups. `stack` does the rest."""
    await_inputs(DEPENDENT)
    b = tl.program_id(0) * SEQUENCES + tl.arange(0, SEQUENCES)[:, None]
    record, position = record_of(layout, b, sequence), tl.arange(0, BLOCK)[None, :]
    inside = (b < batch) & (position < sequence)
    given = tl.load(mask + b * sequence + position, inside, 0)
    real = (given != 0).to(tl.int32)
    keys, faulty = tl.sum(real, 1, keep_dims=True), tl.max(tl.where(given != 1, real, 0), 1, keep_dims=True)
    slot = tl.where(real != 0, tl.cumsum(real, 1) - 1, -1)
    if KEEP != "none":  # a mode of pooling
        if KEEP == "last_word":
            is_word = inside & (tl.load(input_ids + b * sequence + position, inside, 0) != PADDING_ID)
            kept = tl.max(tl.where(is_word, position, 0), 1, keep_dims=True)
        else:
            tl.static_assert(KEEP == "first" or KEEP == "last", "unknown token to keep")
            kept = 0 if KEEP == "first" else sequence - 1
        slot = tl.where(inside & (position == kept) & (real == 0), keys, slot)
    length = tl.max(slot, 1, keep_dims=True) + 1
    tl.store(record + HEADER + position, slot, inside)
    tl.store(record + HEADER + sequence + slot, position, slot >= 0)
    # Not a cumsum: Triton 3.6 crashes on one down a single column.
    earlier = tl.arange(0, SEQUENCES)[None, :] < tl.arange(0, SEQUENCES)[:, None]
    start = tl.sum(tl.where(earlier, tl.trans(length), 0), 1, keep_dims=True)
    if positions is not None:
        if batch <= SEQUENCES:
            tl.store(positions + start + slot, position, slot >= 0)
    field = tl.arange(0, HEADER)[None, :]
    header = tl.where(field == START, start, tl.where(field == TOTAL, tl.sum(length), 0))
    header = tl.where(field == LENGTH, length, tl.where(field == KEYS, keys, tl.where(field == FAULTY, faulty, header)))
    tl.store(record + field, header, b < batch)


@triton.jit
def _count_before(counts: tl.tensor) -> tl.tensor:
    """The sum of all earlier entries of a matrix, row after row."""
    rows = tl.sum(counts, 1)
    return (tl.cumsum(rows, 0) - rows)[:, None] + tl.cumsum(counts, 1) - counts


@triton.jit
def _at(table: tl.tensor, member: tl.tensor, beyond: tl.tensor) -> tl.tensor:
    """Looks up each run's members in its row."""
    return tl.where(member < GROUP_SEQUENCES, tl.gather(table, tl.minimum(member, GROUP_SEQUENCES - 1), 1), beyond)


@triton.jit
def _group_openers(start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """For each run, the member that opens its first group, its second, and so on. Each group takes all that fit."""
    BITS: tl.constexpr = 6
    tl.static_assert(1 << BITS == GROUP_SEQUENCES)
    number = tl.broadcast_to(tl.arange(0, GROUP_SEQUENCES)[None, :], start.shape)
    last = number  # of the group that each member would open, by bisection
    for bit in range(BITS):
        further = last + (GROUP_SEQUENCES // 2 >> bit)
        last = tl.where(_at(end, further, start + GROUP_TOKENS + 1) <= start + GROUP_TOKENS, further, last)
    opener, ahead = tl.zeros_like(number), last + 1  # by 2^bit groups
    for bit in range(BITS):
        opener = tl.where((number >> bit & 1) != 0, _at(ahead, opener, GROUP_SEQUENCES), opener)
        ahead = _at(ahead, ahead, GROUP_SEQUENCES)
    return opener


@triton.jit
def stack(
    layout: tl.tensor,
    batch: tl.tensor,
    sequence: tl.tensor,
    RUNS: tl.constexpr,
    GROUPED: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    total, groups = 0, 0
    member = tl.arange(0, GROUP_SEQUENCES)[None, :]
    for first in range(0, batch, RUNS * GROUP_SEQUENCES):
        runs = first + tl.arange(0, RUNS) * GROUP_SEQUENCES
        b = runs[:, None] + member
        record = record_of(layout, b, sequence)
        length = tl.load(record + LENGTH, b < batch, 0)
        start = total + _count_before(length)
        tl.store(record + START, start, b < batch)
        total += tl.sum(length)
        if GROUPED:
            opener = _group_openers(start, start + length)
            opens = (opener < GROUP_SEQUENCES) & (runs[:, None] + opener < batch)
            entry = record_of(layout, groups + _count_before(opens.to(tl.int32)), sequence)
            tl.store(entry + GROUP_SEQUENCE, runs[:, None] + opener, opens)
            tl.store(entry + GROUP_ROW, _at(start, opener, 0), opens)
            groups += tl.sum(opens.to(tl.int32))
    tl.store(layout + TOTAL, total)
    tl.store(layout + GROUPS, groups)


@triton.jit
def list_positions(
    layout: tl.tensor, positions: tl.tensor, sequence: tl.tensor, TOKENS: tl.constexpr, DEPENDENT: tl.constexpr
) -> None:
    """After `stack`. A batch that one block measures has its list already."""
    await_inputs(DEPENDENT)
    b, slot = positions_of(sequence, TOKENS)
    start, length, _ = span_of(layout, b, sequence)
    tl.store(positions + start + slot, position_of(layout, b, slot, length, sequence), slot < length)
