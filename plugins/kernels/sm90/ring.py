"""The ring of shared memory through which attention's keys and values pass. ATTENTION is a configs.Sm90Attention.

Shared memory is slots of one size. Each band has one for its Q, which is all that the compiler lays out. The ring
follows, and takes each chunk's K and V in turn. Then come a barrier for each slot, and for each stage one that counts
the warps which have left it. No warp waits to refill a stage: the last to leave does it.

A `span` is the first row of the keys in the block's reach, their number, and their column. A `count` is the number of
Ks and Vs before one.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pipeline.plugins import constants
from pipeline.plugins.kernels.sm90 import hopper, ptx

QUERIES = gl.constexpr(constants.WGMMA_ROWS)  # of a band


@gluon.jit
def band(ATTENTION: gl.constexpr) -> gl.tensor:
    return ptx.warpgroup() if ATTENTION.bands > 1 else gl.to_tensor(0)


@gluon.jit
def _slot(count: gl.tensor, ATTENTION: gl.constexpr) -> gl.tensor:
    return ATTENTION.bands + (count.to(gl.uint32) % (2 * ATTENTION.stages)).to(gl.int32)


@gluon.jit
def _address(slot: gl.tensor, ATTENTION: gl.constexpr) -> gl.tensor:
    return ptx.shared_start() + (slot - band(ATTENTION)) * ATTENTION.slot_bytes


@gluon.jit
def _barrier(index: gl.tensor, ATTENTION: gl.constexpr) -> gl.tensor:
    return _address(ATTENTION.slots, ATTENTION) + 8 * index


@gluon.constexpr_function
def _arrivals(slots: int, stages: int, bands: int) -> tuple:
    return (1,) * slots + (4 * bands,) * (stages if bands > 1 else 0)


@gluon.jit
def set_up(warp: gl.tensor, ATTENTION: gl.constexpr) -> None:
    """`sync` must follow."""
    ARRIVALS: gl.constexpr = _arrivals(ATTENTION.slots, ATTENTION.stages, ATTENTION.bands)
    if band(ATTENTION) == 0:
        if warp == 0:
            ptx.init(_barrier(0, ATTENTION), ARRIVALS, ATTENTION.stages if ATTENTION.bands > 1 else 0)
        elif warp == 1:
            ptx.prefetch_descriptor(ATTENTION.queries_map)
            ptx.prefetch_descriptor(ATTENTION.keys_map)


@gluon.jit
def sync(ATTENTION: gl.constexpr) -> None:
    """With `block_sync`, a block takes 16 of its multiprocessor's 64 barriers, so a fifth block would not fit."""
    if ATTENTION.bands > 1:
        ptx.block_sync()
    else:
        hopper.sync()


@gluon.jit
def _load(SOURCE: gl.constexpr, ROWS: gl.constexpr, corner: gl.tuple, slot: gl.tensor, ATTENTION: gl.constexpr) -> None:
    """A wide head lies in slabs, each as wide as a swizzled row."""
    ptx.expect(_barrier(slot, ATTENTION), ROWS * ATTENTION.head_size * 2)
    for slab in gl.static_range(ATTENTION.head_size // ATTENTION.slab_width):
        place = _address(slot, ATTENTION) + slab * ATTENTION.keys * ATTENTION.slab_width * 2
        moved = (corner[0], corner[1], corner[2] + slab * ATTENTION.slab_width)
        ptx.load(SOURCE, moved, place, _barrier(slot, ATTENTION), LAST_USE=ATTENTION.bands < 3)


@gluon.jit
def fetch_queries(corner: gl.tuple, ATTENTION: gl.constexpr) -> None:
    _load(ATTENTION.queries_map, QUERIES, corner, band(ATTENTION), ATTENTION)


@gluon.jit
def await_queries(ATTENTION: gl.constexpr) -> None:
    ptx.wait(_barrier(band(ATTENTION), ATTENTION), 0)


@gluon.jit
def _fetch(chunk: gl.tensor, is_value: gl.tensor, span: gl.tuple, ATTENTION: gl.constexpr) -> None:
    start, keys, column = span
    if chunk * ATTENTION.keys < keys:
        row = ATTENTION.clip_rows - keys + chunk * ATTENTION.keys
        corner = (start + keys, row, column + is_value * ATTENTION.head_size)
        _load(ATTENTION.keys_map, ATTENTION.keys, corner, _slot(2 * chunk + is_value, ATTENTION), ATTENTION)


@gluon.jit
def fill(span: gl.tuple, warp: gl.tensor, ATTENTION: gl.constexpr) -> None:
    """At the start, by warps 0 and 1."""
    for chunk in gl.static_range(ATTENTION.stages):
        _fetch(gl.to_tensor(chunk), warp, span, ATTENTION)


@gluon.jit
def _await(count: gl.tensor, ATTENTION: gl.constexpr) -> None:
    ptx.wait(_barrier(_slot(count, ATTENTION), ATTENTION), count.to(gl.uint32) // (2 * ATTENTION.stages) & 1)


@gluon.jit
def arrived(own: gl.shared_memory_descriptor, count: gl.tensor, ATTENTION: gl.constexpr) -> gl.shared_memory_descriptor:
    """A K or a V. `own` is the band's slot, from which the index runs on into the ring."""
    _await(count, ATTENTION)
    return own.index(_slot(count, ATTENTION) - band(ATTENTION))


@gluon.jit
def leave(chunk: gl.tensor, span: gl.tuple, warp: gl.tensor, ATTENTION: gl.constexpr) -> None:
    """This chunk's K is used up, and so is the V before it."""
    following = chunk + ATTENTION.stages
    if (following - 1) * ATTENTION.keys < span[1]:
        if ATTENTION.bands == 1:
            hopper.sync()
            if warp < 2 and warp <= chunk:
                _fetch(following - warp, warp, span, ATTENTION)
        else:
            stage, turn = chunk.to(gl.uint32) % ATTENTION.stages, chunk.to(gl.uint32) // ATTENTION.stages
            empty = _barrier(ATTENTION.slots + stage.to(gl.int32), ATTENTION)
            if ptx.arrives_last(empty, empty + 8 * ATTENTION.stages, 4 * ATTENTION.bands):
                ptx.wait(empty, turn & 1)
                if chunk > 0:
                    _fetch(following - 1, 1, span, ATTENTION)
                _fetch(following, 0, span, ATTENTION)


@gluon.jit
def pass_by(first: gl.tensor, end: gl.tensor, span: gl.tuple, warp: gl.tensor, ATTENTION: gl.constexpr) -> None:
    """Chunks that only the other bands need. A barrier's phases can be told apart only by waiting for each."""
    if ATTENTION.bands > 1:
        for chunk in range(first, end):
            _await(2 * chunk, ATTENTION)
            leave(chunk, span, warp, ATTENTION)
            _await(2 * chunk + 1, ATTENTION)
