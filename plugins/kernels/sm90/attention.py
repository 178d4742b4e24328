"""Flash attention for sm_90, by TMA. Several blocks share a multiprocessor, and hide one another's softmax.

ATTENTION is a configs.Sm90Attention. The descriptors are [end, clip_rows, column], with one row as the stride of both
leading axes, and start clip_rows rows before their tensor. Index (e, clip_rows - n + j) is then row j of the n rows
that end at e, and the hardware clips j at n: loads give zeros there, and stores are dropped.

Shared memory is one buffer, so that its addresses are known: a ring that takes each chunk's K and V in turn, then Q.
The tail has a barrier for each slot. A `span` is the first row of the keys in the block's reach, their number, and the
column one head before theirs. `sight` is each query's own range of those keys, then the range that all of them see.
`place` is as in common/reach.py, and `turns` are rows of the rotary table, asked for well before they are used.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma

from pipeline.plugins.kernels.common.hardware import await_inputs, await_own_kernel
from pipeline.plugins.kernels.common.heads import columns_of, prepared, turns_of
from pipeline.plugins.kernels.common.packing import clamp, span_of
from pipeline.plugins.kernels.common.quantising import as_stored
from pipeline.plugins.kernels.common.reach import seen_by, seen_by_all, seen_by_any
from pipeline.plugins.kernels.portable.attention import LOG2_E, longest_first
from pipeline.plugins.kernels.sm90 import hopper, ptx
from pipeline.plugins.kernels.sm90.hopper import mma_layout
from pipeline.plugins.kernels.sm90.softmax import masked, normalised


@gluon.jit
def _address(slot: gl.tensor, ATTENTION: gl.constexpr) -> gl.tensor:
    return ptx.shared_start() + slot * ATTENTION.slot_bytes


@gluon.jit
def _barrier(slot: gl.tensor, ATTENTION: gl.constexpr) -> gl.tensor:
    return _address(ATTENTION.slots + 1, ATTENTION) + 8 * slot


@gluon.jit
def _load(SOURCE: gl.constexpr, ROWS: gl.constexpr, corner: gl.tuple, slot: gl.tensor, ATTENTION: gl.constexpr) -> None:
    ptx.expect(_barrier(slot, ATTENTION), ROWS * ATTENTION.head_size * 2)
    ptx.load(SOURCE, corner, _address(slot, ATTENTION), _barrier(slot, ATTENTION), LAST_USE=True)


@gluon.jit
def _fetch(chunk: gl.tensor, span: gl.tuple, warp: gl.tensor, ATTENTION: gl.constexpr) -> None:
    """Warp 0 loads a chunk's K, and warp 1 its V."""
    start, keys, column = span
    if chunk * ATTENTION.keys < keys:
        corner = (
            start + keys,
            ATTENTION.clip_rows - keys + chunk * ATTENTION.keys,
            column + (1 + warp) * ATTENTION.head_size,
        )
        _load(ATTENTION.keys_map, ATTENTION.keys, corner, (2 * chunk + warp).to(gl.uint32) % ATTENTION.slots, ATTENTION)


@gluon.jit
def _arrived(
    room: gl.shared_memory_descriptor, count: gl.tensor, ATTENTION: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The K or V that has so many before it."""
    count = count.to(gl.uint32)
    ptx.wait(_barrier(count % ATTENTION.slots, ATTENTION), count // ATTENTION.slots & 1)
    return room.index((count % ATTENTION.slots).to(gl.int32))


@gluon.constexpr_function
def _row_layout(head_size: int) -> object:
    """A thread has 16 bytes of a head, and a warp has whole heads."""
    return gl.BlockedLayout([1, 8], [256 // head_size, head_size // 8], [4, 1], [1, 0])


@gluon.jit
def _channels(ATTENTION: gl.constexpr) -> gl.tensor:
    return gl.arange(0, ATTENTION.head_size, gl.SliceLayout(0, _row_layout(ATTENTION.head_size)))[None, :]


@gluon.jit
def _turns(rotary: gl.tensor, place: gl.tuple, first: gl.tensor, ROWS: gl.constexpr, ATTENTION: gl.constexpr) -> tuple:
    slot = first + gl.arange(0, ROWS, gl.SliceLayout(1, _row_layout(ATTENTION.head_size)))[:, None]
    return turns_of(rotary, place, slot, _channels(ATTENTION), ATTENTION.head_size, ATTENTION.parts)


@gluon.jit
def _prepare(heads: gl.shared_memory_descriptor, gamma: gl.tensor, turns: gl.tensor, ATTENTION: gl.constexpr) -> None:
    """In place, for the tensor cores to read."""
    values = heads.load(_row_layout(ATTENTION.head_size))
    heads.store(prepared(values, gamma, turns, _channels(ATTENTION), ATTENTION.head_size, ATTENTION.parts))
    fence_async_shared()
    hopper.sync()


@gluon.jit
def _sight(first: gl.tensor, first_key: gl.tensor, place: gl.tuple, keys: gl.tensor, ATTENTION: gl.constexpr) -> tuple:
    query = first + gl.arange(0, ATTENTION.queries, gl.SliceLayout(1, mma_layout(ATTENTION.keys)))
    own = seen_by(query, place, keys, ATTENTION.parts)
    return _from(first_key, own + seen_by_all(first, ATTENTION.queries, place, keys, ATTENTION.parts))


@gluon.jit
def _from(key: gl.tensor, sight: gl.tuple) -> gl.tuple:
    """Counted from that key on."""
    moved = ()
    for index in gl.static_range(len(sight)):
        moved += (sight[index] - key,)
    return moved


@gluon.jit
def _softmax(scores: gl.tensor, left: gl.tensor, sight: gl.tuple, state: gl.tuple, ATTENTION: gl.constexpr) -> tuple:
    """The shares of a chunk's keys, of which so many are `left`, and the rows' new highest scores, weights and mix."""
    FACTOR: gl.constexpr = ATTENTION.scale * LOG2_E
    highest, weights, mixed = state
    if ATTENTION.parts.has_reach:
        if (sight[2] > 0) | (sight[3] < scores.shape[1]):
            first, end = clamp(sight[0], scores.shape[1]), clamp(sight[1], scores.shape[1])
            scores = masked(scores, hopper.by_row(first, scores), hopper.by_row(end, scores))
    elif left < scores.shape[1]:
        scores = masked(scores, gl.to_tensor(0), left)
    raised = gl.maximum(highest, gl.convert_layout(gl.max(scores, 1), highest.type.layout) * FACTOR)
    shares = gl.exp2(scores * FACTOR - hopper.by_row(raised, scores))
    fading = gl.exp2(highest - raised)
    weights = weights * hopper.by_row(fading, weights) + gl.convert_layout(
        hopper.sums_by_lane(shares), weights.type.layout
    )
    return shares, (raised, weights, mixed * hopper.by_row(fading, mixed))


@gluon.jit
def _half_softmax(
    scores: gl.tensor, left: gl.tensor, sight: gl.tuple, state: gl.tuple, ATTENTION: gl.constexpr
) -> tuple:
    """For a chunk that is at least half empty. The products stay whole: ptxas has miscompiled them in a branch."""
    front, _ = gl.split(scores.reshape((ATTENTION.queries, 2, ATTENTION.keys // 2)).permute((0, 2, 1)))
    front, state = _softmax(
        gl.convert_layout(front, mma_layout(ATTENTION.keys // 2), assert_trivial=True), left, sight, state, ATTENTION
    )
    whole = gl.join(front, gl.zeros_like(front)).permute((0, 2, 1)).reshape((ATTENTION.queries, ATTENTION.keys))
    return gl.convert_layout(whole, scores.type.layout, assert_trivial=True), state


@gluon.jit
def _mix(
    room: gl.shared_memory_descriptor,
    span: gl.tuple,
    sight: gl.tuple,
    preparation: gl.tuple,
    warp: gl.tensor,
    ATTENTION: gl.constexpr,
) -> gl.tensor:
    query_gamma, key_gamma, rotary, place, first_key, query_turns, key_turns = preparation
    SCORES: gl.constexpr = mma_layout(ATTENTION.keys)
    SHARES: gl.constexpr = gl.DotOperandLayout(0, mma_layout(ATTENTION.head_size), 2)
    blank = gl.zeros([ATTENTION.queries, ATTENTION.keys], gl.float32, SCORES)
    lowest = gl.full([ATTENTION.queries], -1e30, gl.float32, gl.SliceLayout(1, SCORES))
    state = (
        lowest,
        hopper.sums_by_lane(blank),
        gl.zeros([ATTENTION.queries, ATTENTION.head_size], gl.float32, mma_layout(ATTENTION.head_size)),
    )
    ptx.wait(_barrier(ATTENTION.slots, ATTENTION), 0)
    q = room.index(ATTENTION.slots).slice(0, ATTENTION.queries)
    if ATTENTION.parts.prepares_queries:
        _prepare(q, query_gamma, query_turns, ATTENTION)
    for chunk in range(gl.cdiv(span[1], ATTENTION.keys)):
        k = _arrived(room, 2 * chunk, ATTENTION)
        if ATTENTION.parts.prepares_keys:
            _prepare(k, key_gamma, key_turns, ATTENTION)
            key_turns = _turns(rotary, place, first_key + (chunk + 1) * ATTENTION.keys, ATTENTION.keys, ATTENTION)
        scores = warpgroup_mma(q, k.permute((1, 0)), blank, use_acc=False)
        left = span[1] - chunk * ATTENTION.keys
        if left > (ATTENTION.slots // 2 - 1) * ATTENTION.keys:  # this K is used up, and so is the V before it
            hopper.sync()
            if warp < 2 and warp <= chunk:
                _fetch(chunk + ATTENTION.slots // 2 - warp, span, warp, ATTENTION)
        if left <= ATTENTION.keys // 2:
            scores, state = _half_softmax(scores, left, _from(chunk * ATTENTION.keys, sight), state, ATTENTION)
        else:
            scores, state = _softmax(scores, left, _from(chunk * ATTENTION.keys, sight), state, ATTENTION)
        shares = gl.convert_layout(scores.to(room.dtype), SHARES)
        state = (state[0], state[1], warpgroup_mma(shares, _arrived(room, 2 * chunk + 1, ATTENTION), state[2]))
    return normalised(state[2], gl.sum(state[1], 1))


@gluon.jit
def attend(
    queries: tma.tensor_descriptor,
    keys_and_values: tma.tensor_descriptor,
    query_gamma: gl.tensor,
    key_gamma: gl.tensor,
    rotary: gl.tensor,
    layout: gl.tensor,
    y: tma.tensor_descriptor,
    y_scale: gl.tensor,
    sequence: gl.tensor,
    ATTENTION: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    # Backwards, since the rows that the projection wrote last are still in L2.
    index = (gl.num_programs(0) - 1 - gl.program_id(0)).to(gl.uint32)
    blocks = gl.cdiv(sequence, ATTENTION.queries).to(gl.uint32)
    pair, warp = index // blocks, ptx.warp()
    b, head = (pair // ATTENTION.heads).to(gl.int32), (pair % ATTENTION.heads).to(gl.int32)
    first = (index - pair * blocks).to(gl.int32) * ATTENTION.queries
    if ATTENTION.parts.is_causal:
        first, head, b = longest_first(sequence, ATTENTION.heads, ATTENTION.queries)
    if not ATTENTION.follows_own_kernel:
        await_inputs(DEPENDENT)
    start, length, keys = span_of(layout, b, sequence)
    if warp == 0:
        ptx.init(_barrier(0, ATTENTION), ptx.repeated(1, ATTENTION.slots + 1))
    elif warp == 1:
        ptx.prefetch_descriptor(ATTENTION.queries_map)
        ptx.prefetch_descriptor(ATTENTION.keys_map)
    first_key, end_of_keys = seen_by_any(first, ATTENTION.queries, length, keys, ATTENTION.parts)
    place, sight, query_turns, key_turns = (layout, b, length, sequence), (), 0, 0
    if ATTENTION.parts.has_reach:
        sight = _sight(first, first_key, place, keys, ATTENTION)
    if ATTENTION.parts.prepares_queries:
        query_turns = _turns(rotary, place, first, ATTENTION.queries, ATTENTION)
    if ATTENTION.parts.prepares_keys:
        key_turns = _turns(rotary, place, first_key, ATTENTION.keys, ATTENTION)
    hopper.sync()
    if ATTENTION.follows_own_kernel:  # which has waited for all of the plugin's inputs, the layout among them
        await_own_kernel(DEPENDENT)

    if first < length:
        end, row = start + length, ATTENTION.clip_rows - length + first
        query_column, before_keys = head * 3 * ATTENTION.head_size, head * 3 * ATTENTION.head_size
        if ATTENTION.parts.group > 1:
            query_column, before_keys = columns_of(head, ATTENTION.head_size, ATTENTION.parts)
            before_keys -= ATTENTION.head_size
        span = (start + first_key, end_of_keys - first_key, before_keys)
        if warp < 2:
            for chunk in gl.static_range(ATTENTION.slots // 2):
                _fetch(chunk, span, warp, ATTENTION)
        elif warp == 2:
            _load(
                ATTENTION.queries_map,
                ATTENTION.queries,
                (end, row, query_column),
                gl.to_tensor(ATTENTION.slots),
                ATTENTION,
            )
        LAYOUT: gl.constexpr = gl.NVMMASharedLayout(2 * ATTENTION.head_size, 16, 2)
        room = gl.allocate_shared_memory(
            queries.dtype, [ATTENTION.slots + 1, ATTENTION.keys, ATTENTION.head_size], LAYOUT
        )
        preparation = (query_gamma, key_gamma, rotary, place, first_key, query_turns, key_turns)
        mixed = _mix(room, span, sight, preparation, warp, ATTENTION)

        staging = hopper.buffers(y, 1).index(0)
        column = (
            head * ATTENTION.head_size
            + gl.arange(0, ATTENTION.head_size, gl.SliceLayout(0, mixed.type.layout))[None, :]
        )
        result = as_stored(mixed, y_scale, column, ATTENTION.heads * ATTENTION.head_size, y.dtype)
        hopper.sync()
        staging.reshape((ATTENTION.queries, ATTENTION.head_size)).store(result)
        fence_async_shared()
        hopper.store(y, [end, row, head * ATTENTION.head_size], staging)
        tma.store_wait(0)
