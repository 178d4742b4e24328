"""The main loop of the sm_90 GEMMs: two warps feed a ring of shared memory by TMA, and warpgroups multiply from it.

A stage of the ring is one or more slabs, and a slab is ROW_BYTES of each row of x and then of the weights. Before the
ring lie its barriers: whether each stage is empty, whether each is full, and one for each warpgroup.

The last warpgroup feeds. The others either have a band of each tile's rows, or take whole tiles in turn, so that one
finishes its tile while the other has the tensor cores.

The blocks of a cluster either take tiles above one another, and load the weights once between them, or split the depth
of one tile, and add up their products. `extent` is the rows, batch and sequence length.
launches/hopper_gemm.py describes `C`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pipeline.plugins.kernels.common.hardware import await_inputs
from pipeline.plugins.kernels.common.packing import group_count, group_of, live_rows
from pipeline.plugins.kernels.sm90 import ptx
from pipeline.plugins.kernels.sm90.hopper import mma_layout, result_layout, sync
from pipeline.plugins.kernels.sm90.ptx import ROW_BYTES

BARRIER_BYTES = gl.constexpr(256)


@gluon.jit
def _stage(count: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return ptx.tail_end() - (C.stages - count % C.stages) * (C.slabs * C.slab_bytes)


@gluon.jit
def _barrier(index: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return _stage(0, C) - BARRIER_BYTES + 8 * index


@gluon.jit
def _empty(count: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return _barrier(count % C.stages, C)


@gluon.jit
def _full(count: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return _barrier(C.stages + count % C.stages, C)


@gluon.jit
def _own(warpgroup: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Tells a warpgroup that it is its turn or, with a split depth, that its partial sums are in."""
    return _barrier(2 * C.stages + warpgroup, C)


@gluon.jit
def band(C: gl.constexpr) -> gl.tensor:
    return ptx.warpgroup() if C.bands > 1 else 0


@gluon.jit
def turn(C: gl.constexpr) -> gl.tensor:
    return ptx.warpgroup() if C.takers > 1 else 0


@gluon.jit
def _seat(C: gl.constexpr) -> tuple:
    """This block's place in its cluster: how far down, and its part of the depth."""
    gl.static_assert(C.above == 1 or C.parts == 1)
    return gl.program_id(0) % C.above, gl.program_id(0) % C.parts


@gluon.constexpr_function
def _arrivals(stages: int, readers: int, warpgroups: int) -> tuple:
    return (4 * readers,) * stages + (2,) * stages + (4,) * warpgroups


@gluon.jit
def set_up(C: gl.constexpr) -> gl.tensor:
    """Returns whether this warpgroup is the one that feeds."""
    feeds, warp = ptx.warpgroup() == C.bands * C.takers, ptx.warp()
    if feeds:
        if warp == 0:
            ptx.init(_barrier(0, C), _arrivals(C.stages, C.bands * C.above, C.bands * C.takers))
        elif warp == 1:
            ptx.prefetch_descriptor(C.weights)
            ptx.prefetch_descriptor(C.x)
    ptx.block_sync()
    if C.cluster > 1:
        ptx.cluster_sync()
    return feeds


@gluon.jit
def schedule(layout: gl.tensor, extent: gl.tuple, C: gl.constexpr) -> tuple:
    """The first of this cluster's tiles, the number of all tiles, and the distance to its next.

    Returns once all inputs are ready or, in an early kernel, all but x, skip and their statistics.
    """
    if not C.early:
        await_inputs(True)
    clusters = gl.num_programs(0) // C.cluster
    if C.grouped:
        tiles = gl.cdiv(group_count(layout, extent), C.above) * C.across
    else:
        tiles = gl.cdiv(extent[0], C.tile_m * C.above) * C.across
        if tiles > clusters:  # a single wave is done no sooner without its padding, so it need not look
            tiles = gl.cdiv(live_rows(layout, extent[0]), C.tile_m * C.above) * C.across
    return gl.program_id(0) // C.cluster, tiles, clusters


@gluon.jit
def corner(tile: gl.tensor, tiles: gl.tensor, C: gl.constexpr) -> tuple:
    """How many tiles lie above this block's, its first column, and its part of the depth."""
    if C.backwards:
        tile = gl.maximum(tiles - 1 - tile, 0)
    down, part = _seat(C)
    n = tile % C.across * C.tile_n
    if C.repeated > 0:
        n = gl.minimum(n, C.n - C.tile_n)
    return tile // C.across * C.above + down, n, part


@gluon.jit
def first_row(above: gl.tensor, rows: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """TMA is slow past a matrix's edge. So the last tile overlaps the one before, and both store the same values."""
    return gl.minimum(above * C.tile_m, gl.maximum(rows - C.tile_m, 0))


@gluon.jit
def _source_row(
    tile: gl.tensor, tiles: gl.tensor, layout: gl.tensor, extent: gl.tuple, WEIGHTS: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    above, row, _ = corner(tile, tiles, C)
    if not WEIGHTS:
        row = group_of(layout, above, extent)[1] if C.grouped else first_row(above, extent[0], C)
    return row


@gluon.jit
def _stream(layout: gl.tensor, extent: gl.tuple, WEIGHTS: gl.constexpr, C: gl.constexpr) -> None:
    """Loads x, or this block's share of the weights for all the blocks that need them."""
    ROWS: gl.constexpr = C.tile_n if WEIGHTS else C.tile_m
    SHARERS: gl.constexpr = C.above if WEIGHTS else 1
    SOURCE: gl.constexpr = C.weights if WEIGHTS else C.x
    down, part = _seat(C)
    share = down * (ROWS // SHARERS) if WEIGHTS else 0
    first, tiles, stride = schedule(layout, extent, C)
    count = gl.to_tensor(0).to(gl.uint32)
    following = _source_row(first, tiles, layout, extent, WEIGHTS, C)
    if C.early and not WEIGHTS:
        await_inputs(True)
    for tile in range(first, tiles, stride):
        row, following = following, _source_row(tile + stride, tiles, layout, extent, WEIGHTS, C)
        for step in range(C.steps):
            ptx.wait(_empty(count, C), count // C.stages & 1 ^ 1)
            ptx.expect(_full(count, C), ROWS * ROW_BYTES * C.slabs)
            for slab in gl.static_range(C.slabs):
                column = ((part * C.steps + step) * C.slabs + slab) * (ROW_BYTES // C.itemsize)
                place = _stage(count, C) + slab * C.slab_bytes + (C.tile_m * WEIGHTS + share) * ROW_BYTES
                ptx.load(SOURCE, (row + share, column), place, _full(count, C), SHARERS, C.last_use and not WEIGHTS)
            count += 1
    if C.above > 1 and not WEIGHTS:  # a block must outlast the others' last arrivals at its barriers
        for _ in range(C.stages):
            ptx.wait(_empty(count, C), count // C.stages & 1 ^ 1)
            count += 1


@gluon.jit
def _prefetch(upcoming: gl.tensor, C: gl.constexpr) -> None:
    """Starts this block's share of the next GEMM's weights on their way to L2."""
    size = gl.cdiv(C.upcoming_bytes // 128, gl.num_programs(0) * 32) * 128
    first = (gl.program_id(0) * 32 + ptx.lane()) * size
    ptx.prefetch(upcoming.to(gl.int64) + first, gl.minimum(size, C.upcoming_bytes - first))


@gluon.jit
def feed(upcoming: gl.tensor, layout: gl.tensor, extent: gl.tuple, C: gl.constexpr) -> None:
    ptx.set_registers("dec", C.feeder_registers)
    warp = ptx.warp()
    if warp == 0:
        _stream(layout, extent, 1, C)
        if C.upcoming_bytes > 0:
            _prefetch(upcoming, C)
    elif warp == 1:
        _stream(layout, extent, 0, C)
    if C.parts > 1:
        for _ in gl.static_range(2):  # those of _add_parts
            ptx.cluster_sync()


@gluon.jit
def _release(count: gl.tensor, C: gl.constexpr) -> None:
    """Each warp tells all the blocks that load into this stage."""
    barrier = _empty(count, C)
    if C.above > 1:
        barrier = ptx.in_block(barrier, ptx.lane() % C.above)
    ptx.arrive(barrier, ptx.lane() < C.above, "cluster" if C.above > 1 else "cta")


@gluon.jit
def _count(done: gl.tensor, step: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Of the stages that the ring has given out before this one."""
    return ((done * C.takers + turn(C)) * C.steps + step).to(gl.uint32)


@gluon.jit
def _step(totals: gl.tuple, count: gl.tensor, FIRST: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    ptx.wait(_full(count, C), count // C.stages & 1)
    stage = _stage(count, C)
    left = stage + band(C) * (C.tile_m // C.bands) * ROW_BYTES
    return ptx.product(totals, left, stage + C.tile_m * ROW_BYTES, FIRST, C)


@gluon.jit
def begin(done: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """Issues step 0 of the tile that follows `done` others of this warpgroup. Gives its accumulator, in chunks."""
    TYPE: gl.constexpr = gl.int32 if C.kind == "i8" else gl.float32
    totals = ()
    for _ in gl.static_range(C.tile_n // C.chunk):
        totals += (gl.zeros((C.tile_m // C.bands, C.chunk), TYPE, mma_layout(C.chunk)),)
    if C.takers > 1:
        ptx.wait(_own(turn(C), C), done & 1 ^ (turn(C) == 0))
    return _step(totals, _count(done, 0, C), True, C)


@gluon.jit
def multiply(totals: gl.tuple, done: gl.tensor, first: gl.tensor, last: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """Issues later steps. Each frees the stage before it."""
    for step in range(first, last):
        totals = _step(totals, _count(done, step, C), False, C)
        _release(_count(done, step - 1, C), C)
    return totals


@gluon.jit
def end(totals: gl.tuple, done: gl.tensor, first: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """Issues the remaining steps, and gives up the turn. Until `collect`, other work costs the tensor cores nothing."""
    totals = multiply(totals, done, first, C.steps, C)
    if C.takers > 1:
        ptx.arrive(_own((turn(C) + 1) % C.takers, C), ptx.lane() == 0, "cta")
    return totals


@gluon.jit
def _add_parts(totals: gl.tuple, C: gl.constexpr) -> gl.tuple:
    """Each part gets its share of the band's rows from all parts, and adds them up. This uses up the ring."""
    PITCH: gl.constexpr = 4 * C.tile_n + 32  # the extra bytes spread a column over the banks
    OF_WARP: gl.constexpr = 16 * PITCH
    SENT: gl.constexpr = mma_layout(C.chunk)
    KEPT: gl.constexpr = result_layout(C.chunk, C.parts)
    gl.static_assert(2 * C.tile_m * PITCH <= C.stages * C.slabs * C.slab_bytes)
    outgoing, arrived = _stage(0, C) + band(C) * 8 * OF_WARP, _own(band(C), C)
    incoming = outgoing + 4 * OF_WARP
    row, part = 16 * ptx.warp(), _seat(C)[1]
    owner, target = row // C.own_rows, incoming + (part * C.own_rows + row % C.own_rows) * PITCH
    source = gl.where(owner == part, target, outgoing + row * PITCH)
    places = source + PITCH * (gl.arange(0, 64, gl.SliceLayout(1, SENT))[:, None] % 16)
    places += 4 * gl.arange(0, C.chunk, gl.SliceLayout(0, SENT))[None, :]
    ptx.cluster_sync()
    for chunk in gl.static_range(len(totals)):
        ptx.write(totals[chunk], places + 4 * chunk * C.chunk)
    ptx.publish()
    if owner == part:
        ptx.arrive(arrived, ptx.lane() == 0, "cta")
    else:  # as many warps send to this block as it has that send
        ptx.expect(arrived, OF_WARP)
        ptx.send(source, ptx.in_block(target, owner), ptx.in_block(arrived, owner), OF_WARP)

    kept = incoming + PITCH * gl.arange(0, C.own_rows, gl.SliceLayout(1, KEPT))[:, None]
    kept += 4 * gl.arange(0, C.chunk, gl.SliceLayout(0, KEPT))[None, :]
    sync()
    ptx.wait(arrived, 0)
    ptx.cluster_arrive()  # for `leave`
    sums = ()
    for chunk in gl.static_range(len(totals)):
        total = ptx.read(kept + 4 * chunk * C.chunk)
        for part in gl.static_range(1, C.parts):
            total += ptx.read(kept + (part * C.own_rows * PITCH + 4 * chunk * C.chunk))
        sums += (total,)
    return sums


@gluon.jit
def leave(C: gl.constexpr) -> None:
    """After a tile. A block must not end while another still copies its partial sums."""
    if C.parts > 1:
        ptx.cluster_wait()


@gluon.jit
def collect(totals: gl.tuple, done: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """Waits for a tile's products, frees its last stage, and gives the chunks in FP32."""
    totals = ptx.finish_products(totals)
    _release(_count(done, C.steps - 1, C), C)
    floats = ()
    for chunk in gl.static_range(len(totals)):
        floats += (totals[chunk].to(gl.float32),)
    if C.parts > 1:
        floats = _add_parts(floats, C)
    return floats
