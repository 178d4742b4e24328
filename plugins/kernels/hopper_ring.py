"""The main loop of the sm_90 GEMMs: one warp feeds a ring of shared memory by TMA, and warpgroups multiply from it.

A ring is the buffers of x, of the weights and of the rest of the weights, then the barriers: first whether each
stage is empty, then whether each is full, then the kernel's own. `extent` is the rows, batch and sequence length.
launches/hopper_gemm.py describes `C`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from pipeline.plugins.kernels import hopper
from pipeline.plugins.kernels.hardware import await_inputs
from pipeline.plugins.kernels.hopper import mma_layout
from pipeline.plugins.kernels.packing import group_count, group_of, live_rows


@gluon.jit
def _empty(barriers: gl.shared_memory_descriptor, count: gl.tensor, C: gl.constexpr) -> gl.shared_memory_descriptor:
    return barriers.index(count % C.stages)


@gluon.jit
def _full(barriers: gl.shared_memory_descriptor, count: gl.tensor, C: gl.constexpr) -> gl.shared_memory_descriptor:
    return barriers.index(C.stages + count % C.stages)


@gluon.jit
def tile_count(layout: gl.tensor, extent: gl.tuple, C: gl.constexpr) -> gl.tensor:
    """Returns once all inputs are ready or, in an early kernel, all but x, skip and their statistics."""
    if not C.early:
        await_inputs(True)
    if C.grouped:
        tiles = group_count(layout, extent) * C.across
    else:
        tiles = gl.cdiv(extent[0], C.tile_m) * (C.across * C.parts)
        if tiles > gl.num_programs(0):  # a single wave is done no sooner without its padding, so it need not look
            tiles = gl.cdiv(live_rows(layout, extent[0]), C.tile_m) * (C.across * C.parts)
    return tiles


@gluon.jit
def corner(tile: gl.tensor, tiles: gl.tensor, layout: gl.tensor, extent: gl.tuple, C: gl.constexpr) -> tuple:
    """A tile's first row, first column and part of the depth."""
    if C.backwards:
        tile = tiles - 1 - tile
    down = tile // (C.parts * C.across)
    return (
        group_of(layout, down, extent)[1] if C.grouped else down * C.tile_m,
        tile // C.parts % C.across * C.tile_n,
        tile % C.parts,
    )


@gluon.jit
def _load_weights(
    sources: gl.tuple, ring: gl.tuple, count: gl.tensor, n: gl.tensor, k: gl.tensor, C: gl.constexpr
) -> None:
    _, kernel, kernel_rest = sources
    _, b, b_rest, barriers = ring
    mbarrier.expect(_full(barriers, count, C), (C.tile_m + C.tile_n) * C.tile_k * C.itemsize)
    hopper.load(kernel, [n, k], _full(barriers, count, C), b.index(count % C.stages))
    if C.rest_n > 0:
        hopper.load(kernel_rest, [n + C.main_n, k], _full(barriers, count, C), b_rest.index(count % C.stages))


@gluon.jit
def feed(sources: gl.tuple, layout: gl.tensor, extent: gl.tuple, ring: gl.tuple, C: gl.constexpr) -> None:
    x, a, barriers = sources[0], ring[0], ring[3]
    AHEAD: gl.constexpr = min(C.stages, C.steps) if C.early else 0
    tiles, count = tile_count(layout, extent, C), 0
    if C.early:
        if gl.program_id(0) < tiles:
            _, first_n, first_part = corner(gl.program_id(0), tiles, layout, extent, C)
            for ahead in range(AHEAD):
                _load_weights(sources, ring, ahead, first_n, (first_part * C.steps + ahead) * C.tile_k, C)
        await_inputs(True)
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        m, n, part = corner(tile, tiles, layout, extent, C)
        for step in range(C.steps):
            k = (part * C.steps + step) * C.tile_k
            if count >= AHEAD:
                mbarrier.wait(_empty(barriers, count, C), count // C.stages & 1 ^ 1)
                _load_weights(sources, ring, count, n, k, C)
            for band in gl.static_range(C.bands):
                place = a.index(count % C.stages * C.bands + band)
                hopper.load(x, [m + band * a.shape[1], k], _full(barriers, count, C), place)
            count += 1


@gluon.jit
def multiply(
    totals: gl.tuple,
    ring: gl.tuple,
    band: gl.tensor,
    base: gl.tensor,
    FIRST: gl.constexpr,
    LAST: gl.constexpr,
    C: gl.constexpr,
) -> tuple:
    """Issues these steps of a tile. Each frees the stage of the step before it."""
    a, b, b_rest, barriers = ring
    main, rest = totals
    for step in range(FIRST, LAST):
        count = base + step
        stage = count % C.stages
        mbarrier.wait(_full(barriers, count, C), count // C.stages & 1)
        left = a.index(stage * C.bands + band)
        main = warpgroup_mma(left, b.index(stage).permute((1, 0)), main, use_acc=step > 0, is_async=True)
        if C.rest_n > 0:
            rest = warpgroup_mma(left, b_rest.index(stage).permute((1, 0)), rest, use_acc=step > 0, is_async=True)
            main_now, rest_now = warpgroup_mma_wait(2, deps=(main, rest))
            main, rest = warpgroup_mma_init(main_now), warpgroup_mma_init(rest_now)
        else:
            main = warpgroup_mma_init(warpgroup_mma_wait(1, deps=(main,)))
        mbarrier.arrive(_empty(barriers, count + (C.stages - 1), C), pred=step > 0)
    return main, rest


@gluon.jit
def blank(ROWS: gl.constexpr, C: gl.constexpr) -> tuple:
    """A tile's accumulators. Without a rest, the second is never used."""
    REST: gl.constexpr = max(C.rest_n, 8)
    main = warpgroup_mma_init(gl.zeros((ROWS, C.main_n), gl.float32, mma_layout(C.main_n, C.itemsize)))
    return main, warpgroup_mma_init(gl.zeros((ROWS, REST), gl.float32, mma_layout(REST, C.itemsize)))


@gluon.jit
def collect(totals: gl.tuple, ring: gl.tuple, base: gl.tensor, C: gl.constexpr) -> tuple:
    """Waits for a tile's products, and frees its last stage."""
    if C.rest_n > 0:
        main, rest = warpgroup_mma_wait(0, deps=totals)
    else:
        main = warpgroup_mma_wait(0, deps=(totals[0],))
        rest = main
    mbarrier.arrive(_empty(ring[3], base + (C.steps - 1), C))
    return main, rest
