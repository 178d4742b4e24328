"""Attention with both of DeBERTa's position terms on sm_90, for the sequences that have no padding between tokens.

Each diagonal of a tile then has one distance. The tile's queries and keys are multiplied by the tables' rows for all
128 distances, and the products pass through shared memory, where they are read along the diagonals.
portable/disentangled.py lays out `by_distance`, and attends in the other sequences.

ATTENTION and the descriptors that clip are as in attention.py, with one band. The tail of shared memory has the
products of the queries, and then those of the keys.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from pipeline.plugins import constants
from pipeline.plugins.kernels.common.hardware import await_inputs
from pipeline.plugins.kernels.common.packing import is_unbroken, span_of
from pipeline.plugins.kernels.sm90 import hopper, ptx
from pipeline.plugins.kernels.sm90.attention import edge_softmax, first_state, place_of_block, store_mix
from pipeline.plugins.kernels.sm90.softmax import normalised

TILE = gl.constexpr(constants.WGMMA_ROWS)
PITCH = gl.constexpr(constants.TERMS_PITCH)


@gluon.jit
def _addresses(ROW_STEP: gl.constexpr, COLUMN_STEP: gl.constexpr) -> gl.tensor:
    """In bytes. A thread's entries differ by constants, and unless the sum shows that, each holds a register."""
    row = gl.arange(0, TILE, gl.SliceLayout(1, hopper.mma_layout(TILE)))[:, None]
    column = gl.arange(0, TILE, gl.SliceLayout(0, hopper.mma_layout(TILE)))[None, :]
    own = ptx.shared_end() - 2 * TILE * PITCH + (row & ~8) * ROW_STEP + (column & 6) * COLUMN_STEP
    return own + ((row & 8) * ROW_STEP + (column & ~6) * COLUMN_STEP)


@gluon.jit
def _with_terms(scores: gl.tensor) -> gl.tensor:
    """For query i and key j, the distance is in column TILE + j - i of the products."""
    of_queries, of_keys = _addresses(PITCH - 2, 2) + 2 * TILE, _addresses(-2, PITCH + 2) + (2 * TILE + TILE * PITCH)
    return scores + (ptx.read_halves(of_queries).to(gl.float32) + ptx.read_halves(of_keys).to(gl.float32))


@gluon.jit
def _fetch_tables(
    by_distance: tma.tensor_descriptor, corner: gl.tensor, step: gl.tensor, room: gl.tuple, ATTENTION: gl.constexpr
) -> None:
    """The rows of both for a further TILE of distances. They replace the older of the two that are held."""
    tables, arrived = room
    for term in gl.static_range(2):
        target = tables.index(2 * term + (step & 1))
        hopper.load(by_distance, [corner + step * TILE, term * ATTENTION.head_size], arrived, target)


@gluon.jit
def _matrix(heads: gl.shared_memory_descriptor, INDEX: gl.constexpr) -> gl.shared_memory_descriptor:
    return heads.index(INDEX).reshape((TILE, heads.shape[3]))


@gluon.jit
def _multiply(heads: gl.shared_memory_descriptor, tables: gl.shared_memory_descriptor, chunk: gl.tensor) -> gl.tensor:
    """Gives Q K', and leaves the products with the tables in shared memory."""
    blank = gl.zeros([TILE, TILE], gl.float32, hopper.mma_layout(TILE))
    started = ()
    for part in gl.static_range(4):
        rows = tables.index(part // 2 * 2 + (chunk + part & 1)).permute((1, 0))
        started += (warpgroup_mma(_matrix(heads, part // 2), rows, blank, use_acc=False, is_async=True),)
    scores = warpgroup_mma(_matrix(heads, 0), _matrix(heads, 1).permute((1, 0)), blank, use_acc=False, is_async=True)
    for part in gl.static_range(4):
        products = warpgroup_mma_wait(4 - part, [started[part]]).to(gl.float16)
        ptx.write_halves(products, _addresses(PITCH, 2) + (part // 2 * TILE * PITCH + part % 2 * 2 * TILE))
    return warpgroup_mma_wait(0, [scores])


@gluon.jit
def attend(
    queries: tma.tensor_descriptor,
    keys_and_values: tma.tensor_descriptor,
    by_distance: tma.tensor_descriptor,
    layout: gl.tensor,
    y: tma.tensor_descriptor,
    y_scale: gl.tensor,
    sequence: gl.tensor,
    ATTENTION: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    SIZE: gl.constexpr = ATTENTION.head_size
    b, head, band = place_of_block(sequence, ATTENTION)
    first, barriers = band.to(gl.int32) * TILE, hopper.barriers(2)
    fence_async_shared()
    await_inputs(DEPENDENT)
    start, length, _ = span_of(layout, b, sequence)
    if (first < length) & is_unbroken(layout, b, sequence):
        heads, tables = hopper.buffers(queries, 3), hopper.buffers(by_distance, 4)  # Q, K and V; two of each table
        has_keys, has_values = barriers.index(0), barriers.index(1)
        end, row, column = start + length, ATTENTION.clip_rows - length, 3 * head * SIZE
        corner = (2 * head + 1) * gl.cdiv(sequence, TILE) * TILE - first - TILE
        mbarrier.expect(has_keys, 6 * ATTENTION.slot_bytes)
        hopper.load(queries, [end, row + first, column], has_keys, heads.index(0))
        hopper.load(keys_and_values, [end, row, column + SIZE], has_keys, heads.index(1))
        for step in gl.static_range(2):
            _fetch_tables(by_distance, corner, step, (tables, has_keys), ATTENTION)

        state = first_state(ATTENTION)
        for chunk in range(gl.cdiv(length, TILE)):
            hopper.sync()  # the last chunk's V and products are used up
            mbarrier.expect(has_values, ATTENTION.slot_bytes)
            hopper.load(keys_and_values, [end, row + chunk * TILE, column + 2 * SIZE], has_values, heads.index(2))
            mbarrier.wait(has_keys, chunk & 1)
            scores, left = _multiply(heads, tables, chunk), length - chunk * TILE
            hopper.sync()
            if left > TILE:
                mbarrier.expect(has_keys, 3 * ATTENTION.slot_bytes)
                hopper.load(keys_and_values, [end, row + (chunk + 1) * TILE, column + SIZE], has_keys, heads.index(1))
                _fetch_tables(by_distance, corner, chunk + 2, (tables, has_keys), ATTENTION)
            shares, state = edge_softmax(_with_terms(scores), (left,), state, ATTENTION)
            operand = gl.convert_layout(shares.to(heads.dtype), gl.DotOperandLayout(0, state[2].type.layout, 2))
            mbarrier.wait(has_values, chunk & 1)
            state = (state[0], state[1], warpgroup_mma(operand, _matrix(heads, 2), state[2]))
        store_mix(normalised(state[2], gl.sum(state[1], 1)), y, y_scale, (end, row + first, head * SIZE), ATTENTION)
    for index in gl.static_range(2):  # only now may the compiler reuse their memory
        mbarrier.invalidate(barriers.index(index))
