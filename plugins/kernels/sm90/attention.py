"""Flash attention for sm_90, by TMA. The warpgroups on a multiprocessor hide one another's softmax.

A warpgroup has a *band*: 64 queries of one head. The bands of a key head are numbered by their queries, then by their
head. A block has a few in a row, which share each chunk of keys: see ring.py.

ATTENTION is a configs.Sm90Attention. The descriptors are [end, clip_rows, column], with one row as the stride of both
leading axes, and start clip_rows rows before their tensor. Index (e, clip_rows - n + j) is then row j of the n rows
that end at e, and the hardware clips j at n: loads give zeros there, and stores are dropped.

`sight` is the end of the band's keys. Under a window or a causal mask, each query's own range of keys follows, and the
range that all of them see. The `state` is each row's highest score, weights and mix.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma

from pipeline.plugins.kernels.common.hardware import await_inputs, await_own_kernel
from pipeline.plugins.kernels.common.heads import columns_of
from pipeline.plugins.kernels.common.packing import clamp, span_of
from pipeline.plugins.kernels.common.quantising import as_stored
from pipeline.plugins.kernels.common.reach import seen_by, seen_by_all, seen_by_any
from pipeline.plugins.kernels.portable.attention import LOG2_E
from pipeline.plugins.kernels.sm90 import hopper, ptx, ring
from pipeline.plugins.kernels.sm90.hopper import mma_layout
from pipeline.plugins.kernels.sm90.ring import QUERIES
from pipeline.plugins.kernels.sm90.softmax import masked, normalised


@gluon.jit
def _from(key: gl.tensor, sight: gl.tuple) -> gl.tuple:
    """Counted from that key on."""
    moved = ()
    for index in gl.static_range(len(sight)):
        moved += (sight[index] - key,)
    return moved


@gluon.jit
def _softmax(scores: gl.tensor, state: gl.tuple, ATTENTION: gl.constexpr) -> tuple:
    """The shares of a chunk's keys, and the new state."""
    FACTOR: gl.constexpr = ATTENTION.scale * LOG2_E
    highest, weights, mixed = state
    raised = gl.maximum(highest, gl.convert_layout(gl.max(scores, 1), highest.type.layout) * FACTOR)
    shares, fading = gl.exp2(scores * FACTOR - hopper.by_row(raised, scores)), gl.exp2(highest - raised)
    sums = gl.convert_layout(hopper.sums_by_lane(shares), weights.type.layout)
    return shares, (raised, weights * hopper.by_row(fading, weights) + sums, mixed * hopper.by_row(fading, mixed))


@gluon.jit
def _visible(scores: gl.tensor, sight: gl.tuple, ATTENTION: gl.constexpr) -> gl.tensor:
    if ATTENTION.parts.has_reach:
        if (sight[3] > 0) | (sight[4] < scores.shape[1]):
            first, end = clamp(sight[1], scores.shape[1]), clamp(sight[2], scores.shape[1])
            scores = masked(scores, hopper.by_row(first, scores), hopper.by_row(end, scores))
    elif sight[0] < scores.shape[1]:
        scores = masked(scores, gl.to_tensor(0), sight[0])
    return scores


@gluon.jit
def edge_softmax(scores: gl.tensor, sight: gl.tuple, state: gl.tuple, ATTENTION: gl.constexpr) -> tuple:
    """A half-empty chunk takes half the work. Its products stay whole: ptxas has miscompiled them in a branch."""
    if sight[0] <= ATTENTION.keys // 2:
        front, _ = gl.split(scores.reshape((QUERIES, 2, ATTENTION.keys // 2)).permute((0, 2, 1)))
        front = gl.convert_layout(front, mma_layout(ATTENTION.keys // 2), assert_trivial=True)
        half, state = _softmax(_visible(front, sight, ATTENTION), state, ATTENTION)
        whole = gl.join(half, gl.zeros_like(half)).permute((0, 2, 1)).reshape((QUERIES, ATTENTION.keys))
        shares = gl.convert_layout(whole, scores.type.layout, assert_trivial=True)
    else:
        shares, state = _softmax(_visible(scores, sight, ATTENTION), state, ATTENTION)
    return shares, state


@gluon.jit
def _take_in(chunk: gl.tensor, source: gl.tuple, sight: gl.tuple, state: gl.tuple, ATTENTION: gl.constexpr) -> gl.tuple:
    """With an empty `sight`, all queries see all of the chunk.

    Q stays in shared memory. It is a little faster in registers, but ptxas has let the shares overwrite it there.
    """
    own, span, warp = source
    blank = gl.zeros([QUERIES, ATTENTION.keys], gl.float32, mma_layout(ATTENTION.keys))
    k = ring.arrived(own, 2 * chunk, ATTENTION)
    scores = warpgroup_mma(own.index(0).slice(0, QUERIES), k.permute((1, 0)), blank, use_acc=False)
    ring.leave(chunk, span, warp, ATTENTION)
    if len(sight):
        shares, state = edge_softmax(scores, _from(chunk * ATTENTION.keys, sight), state, ATTENTION)
    else:
        shares, state = _softmax(scores, state, ATTENTION)
    operand = gl.convert_layout(shares.to(own.dtype), gl.DotOperandLayout(0, state[2].type.layout, 2))
    return state[0], state[1], warpgroup_mma(operand, ring.arrived(own, 2 * chunk + 1, ATTENTION), state[2])


@gluon.jit
def first_state(ATTENTION: gl.constexpr) -> tuple:
    SCORES: gl.constexpr = mma_layout(ATTENTION.keys)
    return (
        gl.full([QUERIES], -1e30, gl.float32, gl.SliceLayout(1, SCORES)),
        hopper.sums_by_lane(gl.zeros([QUERIES, ATTENTION.keys], gl.float32, SCORES)),
        gl.zeros([QUERIES, ATTENTION.head_size], gl.float32, mma_layout(ATTENTION.head_size)),
    )


@gluon.jit
def _mix(source: gl.tuple, first_chunk: gl.tensor, sight: gl.tuple, ATTENTION: gl.constexpr) -> gl.tensor:
    state = first_state(ATTENTION)
    ring.await_queries(ATTENTION)
    if ATTENTION.bands > 1 and ATTENTION.parts.reach_back is None:  # in long sequences, a loop with no masks pays
        first_chunk = (gl.minimum(sight[0], sight[4]) if ATTENTION.parts.has_reach else sight[0]) // ATTENTION.keys
        for chunk in range(first_chunk):
            state = _take_in(chunk, source, (), state, ATTENTION)
    for chunk in range(first_chunk, gl.cdiv(sight[0], ATTENTION.keys)):
        state = _take_in(chunk, source, sight, state, ATTENTION)
    return normalised(state[2], gl.sum(state[1], 1))


@gluon.jit
def store_mix(
    mixed: gl.tensor, y: tma.tensor_descriptor, y_scale: gl.tensor, corner: gl.tuple, ATTENTION: gl.constexpr
) -> None:
    """Through shared memory that the loop is done with."""
    staging = hopper.buffers(y, 1).index(0)
    column = corner[2] + gl.arange(0, ATTENTION.head_size, gl.SliceLayout(0, mixed.type.layout))[None, :]
    result = as_stored(mixed, y_scale, column, ATTENTION.heads * ATTENTION.head_size, y.dtype)
    hopper.sync()
    staging.reshape((QUERIES, ATTENTION.head_size)).store(result)
    fence_async_shared()
    hopper.store(y, [corner[0], corner[1], corner[2]], staging)
    tma.store_wait(0)


@gluon.jit
def place_of_block(sequence: gl.tensor, ATTENTION: gl.constexpr) -> tuple:
    """This block's sequence, key head and first band.

    Backwards, since the rows that the projection wrote last are still in L2, and the last causal queries take longest.
    """
    KEY_HEADS: gl.constexpr = ATTENTION.heads // ATTENTION.parts.group
    index = (gl.num_programs(0) - 1 - gl.program_id(0)).to(gl.uint32)
    blocks = gl.cdiv(gl.cdiv(sequence.to(gl.uint32), QUERIES) * ATTENTION.parts.group, ATTENTION.bands)
    if ATTENTION.parts.is_causal:
        b, key_head = index // KEY_HEADS // blocks, index % KEY_HEADS
        block = index // KEY_HEADS - b * blocks
    else:
        pair = index // blocks
        b, key_head, block = pair // KEY_HEADS, pair % KEY_HEADS, index - pair * blocks
    return b.to(gl.int32), key_head.to(gl.int32), block * ATTENTION.bands


@gluon.jit
def _first_query(band: gl.tensor, ATTENTION: gl.constexpr) -> gl.tensor:
    return (band // ATTENTION.parts.group).to(gl.int32) * QUERIES


@gluon.jit
def attend(
    queries: tma.tensor_descriptor,
    keys_and_values: tma.tensor_descriptor,
    layout: gl.tensor,
    y: tma.tensor_descriptor,
    y_scale: gl.tensor,
    sequence: gl.tensor,
    ATTENTION: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    PARTS: gl.constexpr = ATTENTION.parts
    b, key_head, top = place_of_block(sequence, ATTENTION)
    band, warp = top + ring.band(ATTENTION).to(gl.uint32), ptx.warp()
    first, head = _first_query(band, ATTENTION), key_head * PARTS.group + (band % PARTS.group).to(gl.int32)
    if not ATTENTION.follows_own_kernel:
        await_inputs(DEPENDENT)
    start, length, keys = span_of(layout, b, sequence)
    ring.set_up(warp, ATTENTION)

    # The block's keys are those in reach of its first band, its last, or any between.
    upper = seen_by_any(_first_query(top, ATTENTION), QUERIES, length, keys, PARTS)
    lower = seen_by_any(_first_query(top + ATTENTION.bands - 1, ATTENTION), QUERIES, length, keys, PARTS)
    own_first, own_end = seen_by_any(first, QUERIES, length, keys, PARTS)
    first_key, sight = gl.minimum(upper[0], lower[0]), (own_end,)
    if PARTS.has_reach:
        query = first + gl.arange(0, QUERIES, gl.SliceLayout(1, mma_layout(ATTENTION.keys)))
        place = (layout, b, length, sequence)
        sight += seen_by(query, place, keys, PARTS) + seen_by_all(first, QUERIES, place, keys, PARTS)
    ring.sync(ATTENTION)
    if ATTENTION.follows_own_kernel:  # which has waited for all of the plugin's inputs, the layout among them
        await_own_kernel(DEPENDENT)

    query_column, key_column = columns_of(head, ATTENTION.head_size, PARTS)
    span = (start + first_key, lower[1] - first_key, key_column)
    chunks = gl.cdiv(span[1], ATTENTION.keys)
    if first < length:
        end, row = start + length, ATTENTION.clip_rows - length + first
        if warp < 2:
            if band == top:
                ring.fill(span, warp, ATTENTION)
        elif warp == 2:
            ring.fetch_queries((end, row, query_column), ATTENTION)
        LAYOUT: gl.constexpr = gl.NVMMASharedLayout(2 * ATTENTION.slab_width, 16, 2)
        own = gl.allocate_shared_memory(queries.dtype, [1, ATTENTION.keys, ATTENTION.head_size], LAYOUT)
        first_chunk = (own_first - first_key) // ATTENTION.keys
        ring.pass_by(0, first_chunk, span, warp, ATTENTION)
        mixed = _mix((own, span, warp), first_chunk, _from(first_key, sight), ATTENTION)
        ring.pass_by(gl.cdiv(own_end - first_key, ATTENTION.keys), chunks, span, warp, ATTENTION)
        store_mix(mixed, y, y_scale, (end, row, head * ATTENTION.head_size), ATTENTION)
    elif _first_query(top, ATTENTION) < length:
        ring.pass_by(0, chunks, span, warp, ATTENTION)
