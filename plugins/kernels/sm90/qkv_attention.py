"""The QKV projection and attention in one kernel for sm_90: Q, K and V never leave shared memory.

A tile is a group of short sequences (common/packing.py) by the 192 columns of one or more whole heads. Two warpgroups
play ping-pong. y is a descriptor that clips, as in attention.py.
GEMM is a configs.Sm90Gemm, and ATTENTION a configs.TileAttention.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma

from pipeline.plugins.kernels.common.hardware import await_inputs
from pipeline.plugins.kernels.common.packing import (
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
from pipeline.plugins.kernels.common.quantising import as_stored
from pipeline.plugins.kernels.common.statistics import FEWEST_SLOTS
from pipeline.plugins.kernels.portable.attention import LOG2_E
from pipeline.plugins.kernels.sm90 import epilogue, hopper, main_loop, ptx
from pipeline.plugins.kernels.sm90.hopper import mma_layout
from pipeline.plugins.kernels.sm90.softmax import masked, normalised, numbers_or_zeros

ROWS = GROUP_TOKENS


@gluon.jit
def _columns(first: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    """An accumulator's column numbers, from `first` on.

    A thread's columns differ by constants. Unless the sum shows that, each holds a register for the whole kernel.
    """
    column = gl.arange(0, COUNT, gl.SliceLayout(0, mma_layout(COUNT)))[None, :]
    return (first + (column & 6)) + (column & ~6)


@gluon.jit
def _place(tile: gl.tensor, tiles: gl.tensor, layout: gl.tensor, extent: gl.tuple, GEMM: gl.constexpr) -> tuple:
    """A tile's first sequence, first row, number of tokens and first column."""
    group, n, _ = main_loop.corner(tile, tiles, GEMM)
    first_sequence, m = group_of(layout, group, extent)
    groups = group_count(layout, extent)
    end = gl.where(group + 1 < groups, group_of(layout, group + 1, extent)[1], live_rows(layout, extent[0]))
    tokens = clamp(end - m, gl.minimum(extent[0] - m, GROUP_TOKENS))
    return first_sequence, m, gl.where(group < groups, tokens, 0), n


@gluon.jit
def _fetch_spans(layout: gl.tensor, first_sequence: gl.tensor, extent: gl.tuple) -> gl.tuple:
    """Each lane asks for the first row and the number of keys of two of the group's sequences."""
    gl.static_assert(GROUP_SEQUENCES == 64)
    spans = ()
    for odd in gl.static_range(2):
        b = first_sequence + 2 * ptx.lane() + odd
        record = record_of(layout, b, extent[2])
        spans += ((gl.load(record + START, b < extent[1], 2**31 - 1), gl.load(record + KEYS, b < extent[1], 0)),)
    return spans


@gluon.jit
def _span_word(span: gl.tuple, first_row: gl.tensor) -> gl.tensor:
    """A sequence's first row in the tile, times 256, plus its number of keys."""
    return clamp(span[0] - first_row, 255) << 8 | clamp(span[1], ROWS)


@gluon.jit
def _key_ranges(spans: gl.tuple, first_row: gl.tensor) -> gl.tensor:
    """For each row of the tile, the word of the last sequence that starts at or before it, by bisection."""
    pair = _span_word(spans[0], first_row) << 16 | _span_word(spans[1], first_row)
    row = gl.arange(0, ROWS, gl.SliceLayout(1, mma_layout(ROWS)))[:, None]
    lane = gl.zeros_like(row)
    for bit in gl.static_range(5):
        further = lane + (16 >> bit)
        lane = gl.where(ptx.of_lane(pair, further) >> 24 & 255 <= row, further, lane)
    found = ptx.of_lane(pair, lane)
    return gl.where(found >> 8 & 255 <= row, found, found >> 16) & 0xFFFF


@gluon.jit
def _stash(
    products: gl.tuple, gain: gl.tensor, tokens: gl.tensor, own: gl.tuple, GEMM: gl.constexpr, ATTENTION: gl.constexpr
) -> gl.tuple:
    """Finishes the projection. Each head's K and V go to shared memory, and its Q is returned."""
    keys, values, vectors = own
    real = gl.arange(0, ROWS, gl.SliceLayout(1, mma_layout(GEMM.chunk)))[:, None] < tokens
    queries = ()
    for head in gl.static_range(ATTENTION.heads):
        _of_head(keys, head).store(
            epilogue.linear(products[3 * head + 1], gain, vectors, 3 * head + 1, GEMM).to(keys.dtype)
        )
        # Zero times NaN is NaN, so V must hold none for the other sequences. Its own get their NaN through K.
        v = epilogue.linear(products[3 * head + 2], gain, vectors, 3 * head + 2, GEMM).to(keys.dtype)
        _of_head(values, head).store(numbers_or_zeros(v, real))
        queries += (epilogue.linear(products[3 * head], gain, vectors, 3 * head, GEMM).to(keys.dtype),)
    return queries


@gluon.jit
def _attend(
    q: gl.tensor,
    k: gl.shared_memory_descriptor,
    v: gl.shared_memory_descriptor,
    mask: gl.tuple,
    GEMM: gl.constexpr,
    ATTENTION: gl.constexpr,
) -> gl.tensor:
    SCORES: gl.constexpr = mma_layout(ROWS)
    MIXED: gl.constexpr = mma_layout(GEMM.chunk)
    FACTOR: gl.constexpr = ATTENTION.scale * LOG2_E
    ranges, alone = mask
    q = gl.convert_layout(q, gl.DotOperandLayout(0, SCORES, 2))
    scores = warpgroup_mma(q, k.permute((1, 0)), gl.zeros([ROWS, ROWS], gl.float32, SCORES), use_acc=False)
    if not alone:
        scores = masked(scores, ranges >> 8, (ranges >> 8) + (ranges & 255))
    shares = gl.exp2(scores * FACTOR - gl.maximum(gl.max(scores, 1) * FACTOR, -1e30)[:, None])
    weight = gl.sum(shares, 1)
    shares = gl.convert_layout(shares.to(v.dtype), gl.DotOperandLayout(0, MIXED, 2))
    mixed = warpgroup_mma(shares, v, gl.zeros([ROWS, GEMM.chunk], gl.float32, MIXED), use_acc=False)
    return normalised(mixed, weight)


@gluon.jit
def _pieces(GEMM: gl.constexpr, ATTENTION: gl.constexpr) -> gl.shared_memory_descriptor:
    """Room for each head's K, or its V."""
    TYPE: gl.constexpr = gl.bfloat16 if GEMM.x_type == "bf16" else gl.float16
    return gl.allocate_shared_memory(
        TYPE, [ATTENTION.heads, 1, ROWS, GEMM.chunk], gl.NVMMASharedLayout(2 * GEMM.chunk, 16, 3)
    )


@gluon.jit
def _of_head(pieces: gl.shared_memory_descriptor, head: gl.tensor) -> gl.shared_memory_descriptor:
    return pieces.index(head).reshape((ROWS, pieces.shape[3]))


@gluon.jit
def _consume(
    y: tma.tensor_descriptor,
    y_scale: gl.tensor,
    sources: gl.tuple,
    statistics: gl.tensor,
    layout: gl.tensor,
    extent: gl.tuple,
    GEMM: gl.constexpr,
    ATTENTION: gl.constexpr,
) -> None:
    # More statistics do not fit in registers beside the accumulator.
    LATE: gl.constexpr = GEMM.epilogue.slots <= FEWEST_SLOTS
    keys, values, vectors = _pieces(GEMM, ATTENTION), _pieces(GEMM, ATTENTION), epilogue.allocate_vectors(GEMM)
    staging = keys if y.dtype == keys.dtype else hopper.buffers(y, ATTENTION.heads)  # a head's K is used up by then
    first, tiles, stride = main_loop.schedule(layout, extent, GEMM)
    first, done = first + main_loop.turn(GEMM) * stride, 0
    upcoming = _place(first, tiles, layout, extent, GEMM)
    if GEMM.early:
        await_inputs(True)
    for tile in range(first, tiles, 2 * stride):
        first_sequence, m, tokens, n = upcoming
        spans, fetched = _fetch_spans(layout, first_sequence, extent), epilogue.fetch_vectors(sources, n, GEMM)
        sums = epilogue.fetch_statistics(statistics, m, m + tokens, extent[0], GEMM) if statistics is not None else ()
        gain = epilogue.row_norms(sums, GEMM.k, GEMM)[1] if statistics is not None and not LATE else 1.0
        totals = main_loop.end(main_loop.begin(done, GEMM), done, 1, GEMM)
        upcoming = _place(tile + 2 * stride, tiles, layout, extent, GEMM)
        gain = epilogue.row_norms(sums, GEMM.k, GEMM)[1] if statistics is not None and LATE else gain
        alone = ptx.of_lane(spans[0][1], 0) == ROWS
        key_ranges = gl.zeros([ROWS, 1], gl.int32, mma_layout(ROWS))
        if not alone:
            key_ranges = _key_ranges(spans, m)
        tma.store_wait(0)
        epilogue.store_vectors(vectors, fetched)
        hopper.sync()
        queries = _stash(main_loop.collect(totals, done, GEMM), gain, tokens, (keys, values, vectors), GEMM, ATTENTION)
        fence_async_shared()
        hopper.sync()
        for head in range(ATTENTION.heads):  # not unrolled, so that the code stays in the instruction cache
            mixed = _attend(
                queries[0], _of_head(keys, head), _of_head(values, head), (key_ranges, alone), GEMM, ATTENTION
            )
            queries = queries[1:] + queries[:1]
            left = n // 3 + head * GEMM.chunk
            result = as_stored(mixed, y_scale, _columns(left, GEMM.chunk), GEMM.n // 3, y.dtype)
            hopper.sync()
            _of_head(staging, head).store(result)
            fence_async_shared()
            hopper.sync()
            hopper.store(y, [m + tokens, ATTENTION.clip_rows - tokens, left], staging.index(head))
        done += 1
    tma.store_wait(0)


@gluon.jit
def attend(
    x: tma.tensor_descriptor,
    kernel: tma.tensor_descriptor,
    bias: gl.tensor,
    kernel_scale: gl.tensor,
    y_scale: gl.tensor,
    statistics: gl.tensor,
    upcoming: gl.tensor,
    upcoming_bytes: gl.tensor,
    layout: gl.tensor,
    y: tma.tensor_descriptor,
    rows: gl.tensor,
    batch: gl.tensor,
    sequence: gl.tensor,
    GEMM: gl.constexpr,
    ATTENTION: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    """The epilogue is the projection's. `y_scale` is for the result of attention."""
    sources = epilogue.vector_sources(bias, kernel_scale, None, None, None, GEMM)
    if main_loop.set_up(GEMM):
        main_loop.produce(upcoming, upcoming_bytes, layout, (rows, batch, sequence), GEMM)
    else:
        ptx.set_registers("inc", GEMM.consumer_registers)
        _consume(y, y_scale, sources, statistics, layout, (rows, batch, sequence), GEMM, ATTENTION)
