"""The QKV projection and attention in one kernel for sm_90: Q, K and V never leave shared memory.

A tile is a group of short sequences (packing.py) by the 192 columns of one or more whole heads. Two warpgroups take
tiles in turn. y is a descriptor that clips, as in hopper_attention.py.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma

from pipeline.plugins.kernels import hopper, hopper_ptx, hopper_ring
from pipeline.plugins.kernels.attention import LOG2_E
from pipeline.plugins.kernels.eight_bits import as_stored
from pipeline.plugins.kernels.hardware import await_inputs
from pipeline.plugins.kernels.hopper import mma_layout
from pipeline.plugins.kernels.packing import (
    GROUP_SEQUENCES,
    GROUP_TOKENS,
    KEYS,
    START,
    clamp,
    group_count,
    group_of,
    live_rows,
    record_of,
)

ROWS = GROUP_TOKENS


@gluon.jit
def _columns(first: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    """An accumulator's column numbers, from `first` on.

    A thread's columns differ by constants. Unless the sum shows that, each holds a register for the whole kernel.
    """
    column = gl.arange(0, COUNT, gl.SliceLayout(0, mma_layout(COUNT)))[None, :]
    return (first + (column & 6)) + (column & ~6)


@gluon.jit
def _place(tile: gl.tensor, tiles: gl.tensor, layout: gl.tensor, extent: gl.tuple, C: gl.constexpr) -> tuple:
    """A tile's first sequence, first row, number of tokens and first column."""
    group, n, _ = hopper_ring.corner(tile, tiles, C)
    first_sequence, m = group_of(layout, group, extent)
    groups = group_count(layout, extent)
    end = gl.where(group + 1 < groups, group_of(layout, group + 1, extent)[1], live_rows(layout, extent[0]))
    tokens = clamp(end - m, gl.minimum(extent[0] - m, GROUP_TOKENS))
    return first_sequence, m, gl.where(group < groups, tokens, 0), n


@gluon.jit
def _key_ranges(layout: gl.tensor, first_sequence: gl.tensor, first_row: gl.tensor, extent: gl.tuple) -> gl.tensor:
    """For each row of the tile: the first key of its sequence, times 256, plus that sequence's number of keys."""
    b = _columns(first_sequence, GROUP_SEQUENCES)
    record = record_of(layout, b, extent[2])
    start = gl.load(record + START, b < extent[1], first_row + ROWS) - first_row
    ranges = start * 256 + gl.load(record + KEYS, b < extent[1], 0)
    row = gl.arange(0, ROWS, gl.SliceLayout(1, mma_layout(GROUP_SEQUENCES)))
    return gl.max(gl.where(start <= row[:, None], ranges, 0), 1)


@gluon.jit
def _stash(products: gl.tuple, gain: gl.tensor, tokens: gl.tensor, own: gl.tuple, C: gl.constexpr) -> gl.tuple:
    """Finishes the projection. Each head's K and V go to shared memory, and its Q is returned."""
    keys, values, room = own
    real = gl.arange(0, ROWS, gl.SliceLayout(1, mma_layout(C.chunk)))[:, None] < tokens
    queries = ()
    for head in gl.static_range(C.heads):
        keys[head].store(hopper.linear(products[3 * head + 1], gain, room, 3 * head + 1, C).to(keys[head].dtype))
        # Zero times NaN is NaN, so V must hold none for the other sequences. Its own get their NaN through K.
        v = hopper.linear(products[3 * head + 2], gain, room, 3 * head + 2, C)
        values[head].store(gl.where(real & (v == v), v, 0.0).to(keys[head].dtype))
        queries += (hopper.linear(products[3 * head], gain, room, 3 * head, C).to(keys[head].dtype),)
    return queries


@gluon.jit
def _attend(
    q: gl.tensor, k: gl.shared_memory_descriptor, v: gl.shared_memory_descriptor, mask: gl.tuple, C: gl.constexpr
) -> gl.tensor:
    SCORES: gl.constexpr = mma_layout(ROWS)
    MIXED: gl.constexpr = mma_layout(C.chunk)
    FACTOR: gl.constexpr = C.scale * LOG2_E
    key_ranges, alone = mask
    q = gl.convert_layout(q, gl.DotOperandLayout(0, SCORES, 2))
    scores = warpgroup_mma(q, k.permute((1, 0)), gl.zeros([ROWS, ROWS], gl.float32, SCORES), use_acc=False)
    if not alone:
        ranges = key_ranges.load(gl.SliceLayout(1, SCORES))[:, None]
        within = _columns(-(ranges >> 8), ROWS).to(gl.uint32) < (ranges & 255).to(gl.uint32)
        scores = gl.where(within, scores, float("-inf"))
    shares = gl.exp2(scores * FACTOR - gl.maximum(gl.max(scores, 1) * FACTOR, -1e30)[:, None])
    weight = gl.convert_layout(gl.sum(shares, 1), gl.SliceLayout(1, MIXED))
    shares = gl.convert_layout(shares.to(v.dtype), gl.DotOperandLayout(0, MIXED, 2))
    mixed = warpgroup_mma(shares, v, gl.zeros([ROWS, C.chunk], gl.float32, MIXED), use_acc=False)
    return mixed * (1.0 / gl.where(weight == 0, 1.0, weight))[:, None]


@gluon.jit
def _pieces(C: gl.constexpr) -> tuple:
    """Room for each head's K, or its V: all together, and head by head."""
    TYPE: gl.constexpr = gl.bfloat16 if C.kind == "bf16" else gl.float16
    whole = gl.allocate_shared_memory(TYPE, [C.heads, ROWS, C.chunk], gl.NVMMASharedLayout(2 * C.chunk, 16, 2))
    each = ()
    for head in gl.static_range(C.heads):
        each += (whole.index(head),)
    return whole, each


@gluon.jit
def _consume(
    y: tma.tensor_descriptor,
    y_scale: gl.tensor,
    vectors: gl.tuple,
    known: gl.tensor,
    layout: gl.tensor,
    extent: gl.tuple,
    C: gl.constexpr,
) -> None:
    keys, keys_by_head = _pieces(C)
    values, values_by_head = _pieces(C)
    staging, room = hopper.buffers(y, C.heads), hopper.vectors(len(vectors), C)
    key_ranges = gl.allocate_shared_memory(gl.int32, [ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    first, tiles, stride = hopper_ring.schedule(layout, extent, C)
    first, done = first + hopper_ring.turn(C) * stride, 0
    upcoming = _place(first, tiles, layout, extent, C)
    if C.early:
        await_inputs(True)
    for tile in range(first, tiles, 2 * stride):
        first_sequence, m, tokens, n = upcoming
        first_keys = gl.load(record_of(layout, first_sequence, extent[2]) + KEYS)
        fetched = hopper.fetch_vectors(vectors, n, C)
        statistics = hopper.fetch_statistics(known, m, m + tokens, C) if C.normalizes_x else ()
        hopper.store_vectors(room, fetched)
        gain = hopper.row_norms(statistics, C.k, C)[1] if C.normalizes_x else 1.0
        alone = first_keys == ROWS
        if not alone:
            key_ranges.store(_key_ranges(layout, first_sequence, m, extent))
        products = hopper_ring.collect(hopper_ring.multiply(hopper_ring.blank(C), done, 0, C.steps, C), done, C)

        tma.store_wait(0)
        hopper.sync()
        queries = _stash(products, gain, tokens, (keys_by_head, values_by_head, room), C)
        fence_async_shared()
        hopper.sync()
        upcoming = _place(tile + 2 * stride, tiles, layout, extent, C)
        for head in range(C.heads):  # not unrolled, so that the code stays in the instruction cache
            mixed = _attend(queries[0], keys.index(head), values.index(head), (key_ranges, alone), C)
            queries = queries[1:] + queries[:1]
            left = n // 3 + head * C.chunk
            result = as_stored(mixed, y_scale, _columns(left, C.chunk), C.n // 3, y.dtype)
            staging.index(head).reshape((ROWS, C.chunk)).store(result)
            fence_async_shared()
            hopper.sync()
            hopper.store(y, [m + tokens, C.reach - tokens, left], staging.index(head))
        done += 1
    tma.store_wait(0)


@gluon.jit
def attend(
    x: tma.tensor_descriptor,
    kernel: tma.tensor_descriptor,
    bias: gl.tensor,
    kernel_scale: gl.tensor,
    y_scale: gl.tensor,
    known: gl.tensor,
    upcoming: gl.tensor,
    layout: gl.tensor,
    y: tma.tensor_descriptor,
    rows: gl.tensor,
    batch: gl.tensor,
    sequence: gl.tensor,
    C: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    """The ring reads the first two parameters."""
    vectors = (bias, kernel_scale) if C.itemsize == 1 else (bias,)
    if hopper_ring.set_up(C):
        hopper_ring.feed(upcoming, layout, (rows, batch, sequence), C)
    else:
        hopper_ptx.set_registers("inc", C.registers)
        _consume(y, y_scale, vectors, known, layout, (rows, batch, sequence), C)
