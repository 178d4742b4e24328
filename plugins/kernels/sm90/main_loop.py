"""The main loop of the sm_90 GEMMs: two warps feed a ring of shared memory by TMA, and warpgroups multiply from it.

A stage of the ring is one or more slabs, and a slab is ROW_BYTES of each row of x and then of the weights. Before the
ring lie its barriers: whether each stage is empty, whether each is full, and one for each warpgroup.

The last warpgroup is the producer, and the others are consumers. These either have a band of each tile's rows, or play
ping-pong: they take whole tiles in turn, so that one finishes its tile while the other has the tensor cores.

The blocks of a cluster either take tiles above one another, and load the weights once between them, or share the depth
of one tile (split-K), and add up their products. `extent` is the rows, batch and sequence length.
GEMM is a configs.Sm90Gemm.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pipeline.plugins import constants
from pipeline.plugins.kernels.common.hardware import await_inputs
from pipeline.plugins.kernels.common.packing import group_count, group_of, live_rows
from pipeline.plugins.kernels.sm90 import ptx
from pipeline.plugins.kernels.sm90.hopper import mma_layout, result_layout, sync
from pipeline.plugins.kernels.sm90.ptx import ROW_BYTES

BARRIER_BYTES = gl.constexpr(constants.RING_BARRIER_BYTES)


@gluon.jit
def _stage(count: gl.tensor, GEMM: gl.constexpr) -> gl.tensor:
    return ptx.tail_end() - (GEMM.tile.stages - count % GEMM.tile.stages) * (GEMM.slabs * GEMM.slab_bytes)


@gluon.jit
def _barrier(index: gl.tensor, GEMM: gl.constexpr) -> gl.tensor:
    return _stage(0, GEMM) - BARRIER_BYTES + 8 * index


@gluon.jit
def _empty(count: gl.tensor, GEMM: gl.constexpr) -> gl.tensor:
    return _barrier(count % GEMM.tile.stages, GEMM)


@gluon.jit
def _full(count: gl.tensor, GEMM: gl.constexpr) -> gl.tensor:
    return _barrier(GEMM.tile.stages + count % GEMM.tile.stages, GEMM)


@gluon.jit
def _own(warpgroup: gl.tensor, GEMM: gl.constexpr) -> gl.tensor:
    """Tells a warpgroup that it is its turn or, under split-K, that its partial sums are in."""
    return _barrier(2 * GEMM.tile.stages + warpgroup, GEMM)


@gluon.jit
def band(GEMM: gl.constexpr) -> gl.tensor:
    return ptx.warpgroup() if GEMM.tile.bands > 1 else 0


@gluon.jit
def turn(GEMM: gl.constexpr) -> gl.tensor:
    return ptx.warpgroup() if GEMM.tile.ping_pong else 0


@gluon.jit
def _seat(GEMM: gl.constexpr) -> tuple:
    """This block's place in its cluster: how far down, and its part of the depth."""
    gl.static_assert(GEMM.tile.cluster_m == 1 or GEMM.tile.split_k == 1)
    return gl.program_id(0) % GEMM.tile.cluster_m, gl.program_id(0) % GEMM.tile.split_k


@gluon.constexpr_function
def _arrivals(stages: int, readers: int, warpgroups: int) -> tuple:
    return (4 * readers,) * stages + (2,) * stages + (4,) * warpgroups


@gluon.jit
def set_up(GEMM: gl.constexpr) -> gl.tensor:
    """Returns whether this warpgroup is the producer."""
    is_producer, warp = ptx.warpgroup() == GEMM.tile.consumers, ptx.warp()
    if is_producer:
        if warp == 0:
            ptx.init(
                _barrier(0, GEMM),
                _arrivals(GEMM.tile.stages, GEMM.tile.bands * GEMM.tile.cluster_m, GEMM.tile.consumers),
            )
        elif warp == 1:
            ptx.prefetch_descriptor(GEMM.weights_map)
            ptx.prefetch_descriptor(GEMM.x_map)
    ptx.block_sync()
    if GEMM.tile.cluster_size > 1:
        ptx.cluster_sync()
    return is_producer


@gluon.jit
def schedule(layout: gl.tensor, extent: gl.tuple, GEMM: gl.constexpr) -> tuple:
    """The first of this cluster's tiles, the number of all tiles, and the distance to its next.

    Returns once all inputs are ready or, in an early kernel, all but x, skip and their statistics.
    """
    if not GEMM.early:
        await_inputs(True)
    clusters = gl.num_programs(0) // GEMM.tile.cluster_size
    if GEMM.grouped:
        tiles = gl.cdiv(group_count(layout, extent), GEMM.tile.cluster_m) * GEMM.tiles_n
    else:
        tiles = gl.cdiv(extent[0], GEMM.tile.m * GEMM.tile.cluster_m) * GEMM.tiles_n
        if tiles > clusters:  # a single wave is done no sooner without its padding, so it need not look
            tiles = gl.cdiv(live_rows(layout, extent[0]), GEMM.tile.m * GEMM.tile.cluster_m) * GEMM.tiles_n
    return gl.program_id(0) // GEMM.tile.cluster_size, tiles, clusters


@gluon.jit
def corner(tile: gl.tensor, tiles: gl.tensor, GEMM: gl.constexpr) -> tuple:
    """How many tiles lie above this block's, its first column, and its part of the depth."""
    if GEMM.backwards:
        tile = gl.maximum(tiles - 1 - tile, 0)
    down, part = _seat(GEMM)
    n = tile % GEMM.tiles_n * GEMM.tile.n
    if GEMM.overlap > 0:
        n = gl.minimum(n, GEMM.n - GEMM.tile.n)
    return tile // GEMM.tiles_n * GEMM.tile.cluster_m + down, n, part


@gluon.jit
def first_row(tile_row: gl.tensor, rows: gl.tensor, GEMM: gl.constexpr) -> gl.tensor:
    """TMA is slow past a matrix's edge. So the last tile overlaps the one before, and both store the same values."""
    return gl.minimum(tile_row * GEMM.tile.m, gl.maximum(rows - GEMM.tile.m, 0))


@gluon.jit
def _source_row(
    tile: gl.tensor, tiles: gl.tensor, layout: gl.tensor, extent: gl.tuple, WEIGHTS: gl.constexpr, GEMM: gl.constexpr
) -> gl.tensor:
    tile_row, row, _ = corner(tile, tiles, GEMM)
    if not WEIGHTS:
        row = group_of(layout, tile_row, extent)[1] if GEMM.grouped else first_row(tile_row, extent[0], GEMM)
    return row


@gluon.jit
def _stream(layout: gl.tensor, extent: gl.tuple, WEIGHTS: gl.constexpr, GEMM: gl.constexpr) -> None:
    """Loads x, or this block's share of the weights for all the blocks that need them."""
    ROWS: gl.constexpr = GEMM.tile.n if WEIGHTS else GEMM.tile.m
    SHARERS: gl.constexpr = GEMM.tile.cluster_m if WEIGHTS else 1
    SOURCE: gl.constexpr = GEMM.weights_map if WEIGHTS else GEMM.x_map
    down, part = _seat(GEMM)
    share = down * (ROWS // SHARERS) if WEIGHTS else 0
    first, tiles, stride = schedule(layout, extent, GEMM)
    count = gl.to_tensor(0).to(gl.uint32)
    following = _source_row(first, tiles, layout, extent, WEIGHTS, GEMM)
    if GEMM.early and not WEIGHTS:
        await_inputs(True)
    for tile in range(first, tiles, stride):
        row, following = following, _source_row(tile + stride, tiles, layout, extent, WEIGHTS, GEMM)
        for step in range(GEMM.steps):
            ptx.wait(_empty(count, GEMM), count // GEMM.tile.stages & 1 ^ 1)
            ptx.expect(_full(count, GEMM), ROWS * ROW_BYTES * GEMM.slabs)
            for slab in gl.static_range(GEMM.slabs):
                column = ((part * GEMM.steps + step) * GEMM.slabs + slab) * (ROW_BYTES // GEMM.itemsize)
                place = _stage(count, GEMM) + slab * GEMM.slab_bytes + (GEMM.tile.m * WEIGHTS + share) * ROW_BYTES
                ptx.load(
                    SOURCE, (row + share, column), place, _full(count, GEMM), SHARERS, GEMM.evicts_x and not WEIGHTS
                )
            count += 1
    if GEMM.tile.cluster_m > 1 and not WEIGHTS:  # a block must outlast the others' last arrivals at its barriers
        for _ in range(GEMM.tile.stages):
            ptx.wait(_empty(count, GEMM), count // GEMM.tile.stages & 1 ^ 1)
            count += 1


@gluon.jit
def _prefetch(upcoming: gl.tensor, upcoming_bytes: gl.tensor) -> None:
    """Starts this block's share of the next GEMM's weights on their way to L2."""
    size = gl.cdiv(upcoming_bytes // 128, gl.num_programs(0) * 32) * 128
    first = (gl.program_id(0) * 32 + ptx.lane()) * size
    ptx.prefetch(upcoming.to(gl.int64) + first, gl.minimum(size, upcoming_bytes - first))


@gluon.jit
def produce(
    upcoming: gl.tensor, upcoming_bytes: gl.tensor, layout: gl.tensor, extent: gl.tuple, GEMM: gl.constexpr
) -> None:
    ptx.set_registers("dec", GEMM.producer_registers)
    warp = ptx.warp()
    if warp == 0:
        _stream(layout, extent, 1, GEMM)
        if upcoming is not None:
            _prefetch(upcoming, upcoming_bytes)
    elif warp == 1:
        _stream(layout, extent, 0, GEMM)
    if GEMM.tile.split_k > 1:
        for _ in gl.static_range(2):  # those of _reduce_split_k
            ptx.cluster_sync()


@gluon.jit
def _release(count: gl.tensor, GEMM: gl.constexpr) -> None:
    """Each warp tells all the blocks that load into this stage."""
    barrier = _empty(count, GEMM)
    if GEMM.tile.cluster_m > 1:
        barrier = ptx.in_block(barrier, ptx.lane() % GEMM.tile.cluster_m)
    ptx.arrive(barrier, ptx.lane() < GEMM.tile.cluster_m, "cluster" if GEMM.tile.cluster_m > 1 else "cta")


@gluon.jit
def _count(done: gl.tensor, step: gl.tensor, GEMM: gl.constexpr) -> gl.tensor:
    """Of the stages that the ring has given out before this one."""
    return ((done * GEMM.tile.turns + turn(GEMM)) * GEMM.steps + step).to(gl.uint32)


@gluon.jit
def _step(totals: gl.tuple, count: gl.tensor, FIRST: gl.constexpr, GEMM: gl.constexpr) -> gl.tuple:
    ptx.wait(_full(count, GEMM), count // GEMM.tile.stages & 1)
    stage = _stage(count, GEMM)
    left = stage + band(GEMM) * (GEMM.tile.m // GEMM.tile.bands) * ROW_BYTES
    return ptx.product(totals, left, stage + GEMM.tile.m * ROW_BYTES, FIRST, GEMM)


@gluon.jit
def begin(done: gl.tensor, GEMM: gl.constexpr) -> gl.tuple:
    """Issues step 0 of the tile that follows `done` others of this warpgroup. Gives its accumulator, in chunks."""
    TYPE: gl.constexpr = gl.int32 if GEMM.x_type == "i8" else gl.float32
    totals = ()
    for _ in gl.static_range(GEMM.tile.n // GEMM.chunk):
        totals += (gl.zeros((GEMM.tile.m // GEMM.tile.bands, GEMM.chunk), TYPE, mma_layout(GEMM.chunk)),)
    if GEMM.tile.ping_pong:
        ptx.wait(_own(turn(GEMM), GEMM), done & 1 ^ (turn(GEMM) == 0))
    return _step(totals, _count(done, 0, GEMM), True, GEMM)


@gluon.jit
def multiply(totals: gl.tuple, done: gl.tensor, first: gl.tensor, last: gl.tensor, GEMM: gl.constexpr) -> gl.tuple:
    """Issues later steps. Each frees the stage before it."""
    for step in range(first, last):
        totals = _step(totals, _count(done, step, GEMM), False, GEMM)
        _release(_count(done, step - 1, GEMM), GEMM)
    return totals


@gluon.jit
def end(totals: gl.tuple, done: gl.tensor, first: gl.tensor, GEMM: gl.constexpr) -> gl.tuple:
    """Issues the remaining steps, and gives up the turn. Until `collect`, other work costs the tensor cores nothing."""
    totals = multiply(totals, done, first, GEMM.steps, GEMM)
    if GEMM.tile.ping_pong:
        ptx.arrive(_own((turn(GEMM) + 1) % GEMM.tile.turns, GEMM), ptx.lane() == 0, "cta")
    return totals


@gluon.jit
def _reduce_split_k(totals: gl.tuple, GEMM: gl.constexpr) -> gl.tuple:
    """Each part gets its share of the band's rows from all parts, and adds them up. This uses up the ring."""
    PITCH: gl.constexpr = 4 * GEMM.tile.n + 32  # the extra bytes spread a column over the banks
    OF_WARP: gl.constexpr = 16 * PITCH
    SENT: gl.constexpr = mma_layout(GEMM.chunk)
    KEPT: gl.constexpr = result_layout(GEMM.chunk, GEMM.tile.split_k)
    gl.static_assert(2 * GEMM.tile.m * PITCH <= GEMM.ring_bytes)
    outgoing, arrived = _stage(0, GEMM) + band(GEMM) * 8 * OF_WARP, _own(band(GEMM), GEMM)
    incoming = outgoing + 4 * OF_WARP
    row, part = 16 * ptx.warp(), _seat(GEMM)[1]
    owner, target = row // GEMM.tile.own_rows, incoming + (part * GEMM.tile.own_rows + row % GEMM.tile.own_rows) * PITCH
    source = gl.where(owner == part, target, outgoing + row * PITCH)
    places = source + PITCH * (gl.arange(0, 64, gl.SliceLayout(1, SENT))[:, None] % 16)
    places += 4 * gl.arange(0, GEMM.chunk, gl.SliceLayout(0, SENT))[None, :]
    ptx.cluster_sync()
    for chunk in gl.static_range(len(totals)):
        ptx.write(totals[chunk], places + 4 * chunk * GEMM.chunk)
    ptx.publish()
    if owner == part:
        ptx.arrive(arrived, ptx.lane() == 0, "cta")
    else:  # as many warps send to this block as it has that send
        ptx.expect(arrived, OF_WARP)
        ptx.send(source, ptx.in_block(target, owner), ptx.in_block(arrived, owner), OF_WARP)

    kept = incoming + PITCH * gl.arange(0, GEMM.tile.own_rows, gl.SliceLayout(1, KEPT))[:, None]
    kept += 4 * gl.arange(0, GEMM.chunk, gl.SliceLayout(0, KEPT))[None, :]
    sync()
    ptx.wait(arrived, 0)
    ptx.cluster_arrive()  # for `leave`
    sums = ()
    for chunk in gl.static_range(len(totals)):
        total = ptx.read(kept + 4 * chunk * GEMM.chunk)
        for part in gl.static_range(1, GEMM.tile.split_k):
            total += ptx.read(kept + (part * GEMM.tile.own_rows * PITCH + 4 * chunk * GEMM.chunk))
        sums += (total,)
    return sums


@gluon.jit
def leave(GEMM: gl.constexpr) -> None:
    """After a tile. A block must not end while another still copies its partial sums."""
    if GEMM.tile.split_k > 1:
        ptx.cluster_wait()


@gluon.jit
def collect(totals: gl.tuple, done: gl.tensor, GEMM: gl.constexpr) -> gl.tuple:
    """Waits for a tile's products, frees its last stage, and gives the chunks in FP32."""
    totals = ptx.finish_products(totals)
    _release(_count(done, GEMM.steps - 1, GEMM), GEMM)
    floats = ()
    for chunk in gl.static_range(len(totals)):
        floats += (totals[chunk].to(gl.float32),)
    if GEMM.tile.split_k > 1:
        floats = _reduce_split_k(floats, GEMM)
    return floats
