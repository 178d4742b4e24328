"""The QKV projection and attention in one kernel for sm_90: Q, K and V never leave shared memory.

A tile is a group of short sequences (packing.py) by the 192 columns of one or more whole heads. Two warpgroups take
tiles in turn, so that one attends while the other has the tensor cores. y is a descriptor that clips, as in
hopper_attention.py.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma

from pipeline.plugins.kernels import hopper, hopper_ring
from pipeline.plugins.kernels.attention import LOG2_E
from pipeline.plugins.kernels.hardware import await_inputs
from pipeline.plugins.kernels.hopper import mma_layout
from pipeline.plugins.kernels.packing import (
    GROUP_SEQUENCES,
    GROUP_TOKENS,
    KEYS,
    START,
    clamp,
    group_of,
    live_rows,
    record_of,
)
from pipeline.plugins.kernels.statistics import mean_and_gain

ROWS = GROUP_TOKENS


@gluon.jit
def _place(tile: gl.tensor, tiles: gl.tensor, layout: gl.tensor, extent: gl.tuple, C: gl.constexpr) -> tuple:
    """A tile's first sequence, first row, number of tokens and first column. Tiles run backwards."""
    tile = gl.maximum(tiles - 1 - tile, 0)
    group = tile // C.across
    first_sequence, m = group_of(layout, group, extent)
    following = group_of(layout, gl.minimum(group + 1, extent[1] - 1), extent)[1]
    end = gl.where((group + 1) * C.across < tiles, following, live_rows(layout, extent[0]))
    return first_sequence, m, clamp(end - m, gl.minimum(extent[0] - m, ROWS)), tile % C.across * C.tile_n


@gluon.jit
def _key_ranges(layout: gl.tensor, first_sequence: gl.tensor, first_row: gl.tensor, extent: gl.tuple) -> gl.tensor:
    """For each row of the tile: the first key of its sequence, times 256, plus that sequence's number of keys."""
    LAYOUT: gl.constexpr = mma_layout(GROUP_SEQUENCES)
    b = first_sequence + gl.arange(0, GROUP_SEQUENCES, gl.SliceLayout(0, LAYOUT))
    record = record_of(layout, b, extent[2])
    start = gl.load(record + START, b < extent[1], first_row + ROWS) - first_row
    ranges = start * 256 + gl.load(record + KEYS, b < extent[1], 0)
    row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return gl.max(gl.where(start[None, :] <= row[:, None], ranges[None, :], 0), 1)


@gluon.jit
def _stash(
    total: gl.tensor, gain: gl.tensor, tokens: gl.tensor, own: gl.tuple, FIRST: gl.constexpr, C: gl.constexpr
) -> None:
    """Finishes these columns of the projection, and puts them in shared memory as Q, K or V of their heads."""
    WIDTH: gl.constexpr = total.shape[1]
    LAYOUT: gl.constexpr = mma_layout(C.size)
    if WIDTH > C.size:
        left, right = hopper.halves(total)
        _stash(left, gain, tokens, own, FIRST, C)
        _stash(right, gain, tokens, own, FIRST + WIDTH // 2, C)
    else:
        pieces, biases, _ = own
        values, bias = gl.convert_layout(total, LAYOUT), biases.slice(FIRST, WIDTH).load(gl.SliceLayout(0, LAYOUT))
        values = values * gain[:, None] + bias[None, :] if C.normalizes_x else values + bias[None, :]
        if FIRST // WIDTH % 3 == 2:
            # Zero times NaN is NaN, so V must hold none for the other sequences. Its own get their NaN through K.
            row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
            values = gl.where((row < tokens)[:, None] & (values == values), values, 0.0)
        pieces.index(FIRST // WIDTH).reshape((ROWS, WIDTH)).store(values.to(pieces.dtype))


@gluon.jit
def _attend(
    pieces: gl.shared_memory_descriptor, head: gl.tensor, ranges: gl.tensor, alone: gl.tensor, C: gl.constexpr
) -> None:
    """Leaves the head's result in place of its Q."""
    SCORES: gl.constexpr = mma_layout(ROWS)
    MIXED: gl.constexpr = mma_layout(C.size)
    FACTOR: gl.constexpr = C.scale * LOG2_E
    q = pieces.index(3 * head).reshape((ROWS, C.size))
    k, v = pieces.index(3 * head + 1).reshape((ROWS, C.size)), pieces.index(3 * head + 2).reshape((ROWS, C.size))
    scores = warpgroup_mma(q, k.permute((1, 0)), gl.zeros([ROWS, ROWS], gl.float32, SCORES), use_acc=False)
    if not alone:
        key = gl.arange(0, ROWS, gl.SliceLayout(0, SCORES))
        within = (key[None, :] - (ranges >> 8)[:, None]).to(gl.uint32) < (ranges & 255).to(gl.uint32)[:, None]
        scores = gl.where(within, scores, float("-inf"))
    shares = gl.exp2(scores * FACTOR - gl.maximum(gl.max(scores, 1) * FACTOR, -1e30)[:, None])
    weight = gl.convert_layout(gl.sum(shares, 1), gl.SliceLayout(1, MIXED))
    shares = gl.convert_layout(shares.to(pieces.dtype), gl.DotOperandLayout(0, MIXED, 2))
    mixed = warpgroup_mma(shares, v, gl.zeros([ROWS, C.size], gl.float32, MIXED), use_acc=False)
    q.store((mixed * (1.0 / gl.where(weight == 0, 1.0, weight))[:, None]).to(pieces.dtype))


@gluon.jit
def _consume(
    operands: gl.tuple,
    known: gl.tensor,
    layout: gl.tensor,
    extent: gl.tuple,
    ring: gl.tuple,
    own: gl.tuple,
    INDEX: gl.constexpr,
    C: gl.constexpr,
) -> None:
    y, bias = operands
    pieces, biases, key_ranges = own
    BY_SLOT: gl.constexpr = mma_layout(8)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(C.size))
    HEADS: gl.constexpr = C.tile_n // (3 * C.size)
    tiles, done = hopper_ring.tile_count(layout, extent, C), 0
    if C.early:
        await_inputs(True)
    upcoming = _place(gl.program_id(0) + INDEX * gl.num_programs(0), tiles, layout, extent, C)
    for tile in range(gl.program_id(0) + INDEX * gl.num_programs(0), tiles, 2 * gl.num_programs(0)):
        first_sequence, m, tokens, n = upcoming
        upcoming = _place(tile + 2 * gl.num_programs(0), tiles, layout, extent, C)
        alone = gl.load(record_of(layout, first_sequence, extent[2]) + KEYS) == ROWS
        column = gl.arange(0, biases.shape[0], gl.BlockedLayout([1], [32], [4], [0]))
        bias_values = gl.load(bias + n + column, column < C.tile_n, 0.0)
        gain = gl.zeros([ROWS], gl.float32, BY_ROW)
        if C.normalizes_x:
            row = gl.arange(0, ROWS, gl.SliceLayout(1, BY_SLOT))[:, None]
            at = known + (m + row) * (2 * C.slots) + gl.arange(0, C.slots, gl.SliceLayout(0, BY_SLOT))[None, :]
            found = mean_and_gain(
                gl.load(at, row < tokens, 0.0), gl.load(at + C.slots, row < tokens, 0.0), C.k, C.epsilon
            )
            gain = gl.convert_layout(gl.sum(found[1], 1), BY_ROW)
        biases.store(bias_values)
        if not alone:
            key_ranges.store(_key_ranges(layout, first_sequence, m, extent))

        base = (2 * done + INDEX) * C.steps
        mbarrier.wait(ring[3].index(2 * C.stages + INDEX), done & 1 ^ (1 - INDEX))
        totals = hopper_ring.multiply(hopper_ring.blank(ROWS, C), ring, 0, base, 0, C.steps, C)
        mbarrier.arrive(ring[3].index(2 * C.stages + 1 - INDEX))
        main, rest = hopper_ring.collect(totals, ring, base, C)

        tma.store_wait(0)
        hopper.sync()
        _stash(main, gain, tokens, own, 0, C)
        _stash(rest, gain, tokens, own, C.main_n, C)
        fence_async_shared()
        hopper.sync()
        for head in range(HEADS):
            _attend(pieces, head, key_ranges.load(gl.SliceLayout(1, mma_layout(ROWS))), alone, C)
            fence_async_shared()
            hopper.sync()
            hopper.store(y, [m + tokens, C.reach - tokens, n // 3 + head * C.size], pieces.index(3 * head))
        done += 1
    tma.store_wait(0)


@gluon.jit
def _private(y: tma.tensor_descriptor, C: gl.constexpr) -> tuple:
    """One warpgroup's Q, K and V for each head, its bias, and its rows' key ranges."""
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    biases = gl.allocate_shared_memory(gl.float32, [2 * C.main_n], PLAIN)
    return hopper.buffers(y, C.tile_n // C.size), biases, gl.allocate_shared_memory(gl.int32, [ROWS], PLAIN)


@gluon.jit
def attend(
    x: tma.tensor_descriptor,
    kernel: tma.tensor_descriptor,
    kernel_rest: tma.tensor_descriptor,
    bias: gl.tensor,
    known: gl.tensor,
    layout: gl.tensor,
    y: tma.tensor_descriptor,
    rows: gl.tensor,
    batch: gl.tensor,
    sequence: gl.tensor,
    C: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    a, b, b_rest = hopper.buffers(x, C.stages), hopper.buffers(kernel, C.stages), hopper.buffers(kernel_rest, C.stages)
    first, second, extent = _private(y, C), _private(y, C), (rows, batch, sequence)
    # Our own barriers tell each group that it is its turn.
    ring = (a, b, b_rest, hopper.barriers(2 * C.stages + 2))
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consume, ((y, bias), known, layout, extent, ring, first, gl.constexpr(0), C)),
            (_consume, ((y, bias), known, layout, extent, ring, second, gl.constexpr(1), C)),
            (hopper_ring.feed, ((x, kernel, kernel_rest), layout, extent, ring, C)),
        ],
        [4, 1],
        [240, 24],
    )
