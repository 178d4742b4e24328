"""The GEMM for sm_90, with its epilogues.

GEMM is a configs.Sm90Gemm, and common/statistics.py describes the deferred norm.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from pipeline.plugins.kernels.common.activations import GELU_UNIT, activate, gated, gelu_of_units, scaled_gelu
from pipeline.plugins.kernels.common.hardware import await_inputs
from pipeline.plugins.kernels.common.quantising import narrowed
from pipeline.plugins.kernels.common.statistics import store_statistics
from pipeline.plugins.kernels.sm90 import epilogue, heads, hopper, main_loop, ptx
from pipeline.plugins.kernels.sm90.epilogue import columns_of


@gluon.jit
def _narrowed(
    result: gl.tensor,
    y_scale: gl.tensor,
    vectors: gl.tuple,
    CHUNK: gl.constexpr,
    TYPE: gl.constexpr,
    GEMM: gl.constexpr,
) -> gl.tensor:
    """FP8 has one scale, which is given. INT8's scales and zero points are vectors."""
    zero_point = 0.0
    if TYPE == gl.int8:
        y_scale = columns_of(vectors, "y_scale", CHUNK, GEMM)
        zero_point = columns_of(vectors, "y_zero_point", CHUNK, GEMM)
    return narrowed(result, y_scale, zero_point, TYPE)


@gluon.jit
def _summed(total: gl.tensor, norms: gl.tuple, own: gl.tuple, CHUNK: gl.constexpr, GEMM: gl.constexpr) -> gl.tensor:
    """A chunk of columns before its activation. The norms are those of the skip if there is one, else of x."""
    mean, gain = norms
    staging, _, vectors = own
    values = epilogue.linear(total, 1.0 if GEMM.epilogue.adds_skip else gain, vectors, CHUNK, GEMM)
    if GEMM.epilogue.sum_scale != 1:
        values *= GEMM.epilogue.sum_scale
    if GEMM.epilogue.adds_skip:
        skip = staging.index(CHUNK).load(total.type.layout).to(gl.float32)
        if GEMM.epilogue.normalizes == "skip":
            skip = (skip * gain - mean * gain) * columns_of(vectors, "skip_gamma", CHUNK, GEMM)
        if GEMM.epilogue.skip_scale != 1:
            skip *= GEMM.epilogue.skip_scale
        values += skip
    return values


@gluon.jit
def _store(
    values: gl.tensor,
    place: gl.tuple,
    y_scale: gl.tensor,
    own: gl.tuple,
    targets: gl.tuple,
    CHUNK: gl.constexpr,
    GEMM: gl.constexpr,
) -> None:
    """A chunk of columns, after its activation."""
    m, n, rows = place
    y, copy = targets
    staging, copies, vectors = own
    n += CHUNK * GEMM.chunk
    if GEMM.epilogue.gated:
        values, n = gated(values, GEMM.epilogue.activation, False), n // 2
        values = gl.convert_layout(values, hopper.mma_layout(GEMM.y_chunk), assert_trivial=True)
    if GEMM.staged_chunks == 0:
        row = m + gl.arange(0, values.shape[0], gl.SliceLayout(1, values.type.layout))[:, None]
        column = n + gl.arange(0, GEMM.y_chunk, gl.SliceLayout(0, values.type.layout))[None, :]
        gl.store(y + row * GEMM.y_width + column, _activated(values, GEMM), (row < rows) & (column < GEMM.y_width))
    else:
        buffer = staging.index(CHUNK % GEMM.staged_chunks)
        if GEMM.epilogue.copies:
            copies.index(CHUNK).store(_narrowed(values, y_scale, vectors, CHUNK, copy.dtype, GEMM))
        # Under ping-pong in FP8, the epilogue sets the pace.
        if GEMM.epilogue.plain_activation == "gelu" and y.dtype.is_fp8() and GEMM.tile.ping_pong:
            result = scaled_gelu(values, y_scale).to(y.dtype)
        else:
            result = _narrowed(_activated(values, GEMM), y_scale, vectors, CHUNK, y.dtype, GEMM)
        if CHUNK >= GEMM.staged_chunks:
            tma.store_wait(GEMM.staged_chunks - 1)
        buffer.store(result)
        fence_async_shared()
        hopper.store(y, [m, n], buffer)
        if GEMM.epilogue.copies:
            hopper.store(copy, [m, n], copies.index(CHUNK))


@gluon.jit
def _load_skip(
    skip: tma.tensor_descriptor,
    m: gl.tensor,
    n: gl.tensor,
    arrived: gl.shared_memory_descriptor,
    staging: gl.shared_memory_descriptor,
    GEMM: gl.constexpr,
) -> None:
    mbarrier.expect(arrived, GEMM.tile.own_rows * GEMM.tile.n * 2)
    for chunk in gl.static_range(GEMM.staged_chunks):
        hopper.load(skip, [m, n + chunk * GEMM.chunk], arrived, staging.index(chunk))


@gluon.jit
def _store_statistics(
    y_statistics: gl.tensor, sums: gl.tuple, m: gl.tensor, n: gl.tensor, rows: gl.tensor, GEMM: gl.constexpr
) -> None:
    """This tile's slot gets its sums. The slots that no tile has are zeroed, by all tiles together."""
    row, slot = epilogue.slots_of(m, GEMM)
    totals = hopper.by_row(gl.sum(sums[0], 1), row), hopper.by_row(gl.sum(sums[1], 1), row)
    if not GEMM.epilogue.centres:
        totals = gl.zeros_like(totals[1]), totals[1]
    wanted = (row < rows) & (slot % GEMM.tiles_n == (n + GEMM.overlap) // GEMM.tile.n)
    store_statistics(y_statistics, row, slot, rows, totals, slot < GEMM.tiles_n, wanted)


@gluon.constexpr_function
def _shrinks(activation: str, narrowest_type: str) -> bool:
    """Whether the epilogue works on values times GELU_UNIT."""
    return activation == "gelu" and narrowest_type != "fp8e4nv"


@gluon.jit
def _put_in_place(vectors: gl.tuple, fetched: gl.tuple, sums: gl.tuple, GEMM: gl.constexpr) -> tuple:
    """Stores the tile's vectors, and gives its rows' means and gains."""
    UNIT: gl.constexpr = GELU_UNIT if _shrinks(GEMM.epilogue.plain_activation, GEMM.epilogue.narrowest_type) else 1.0
    epilogue.store_vectors(vectors, (fetched[0] * UNIT,) + fetched[1:])  # noqa: RUF005 (the bias comes first)
    WIDTH: gl.constexpr = GEMM.k if GEMM.epilogue.normalizes == "x" else GEMM.n
    mean, gain = epilogue.row_norms(sums, WIDTH, GEMM) if len(sums) else (0.0, 1.0)
    return mean, gain * UNIT


@gluon.jit
def _activated(values: gl.tensor, GEMM: gl.constexpr) -> gl.tensor:
    SHRUNK: gl.constexpr = _shrinks(GEMM.epilogue.plain_activation, GEMM.epilogue.narrowest_type)
    return gelu_of_units(values) if SHRUNK else activate(values, GEMM.epilogue.plain_activation, False)


@gluon.jit
def _consume(
    tensors: gl.tuple,
    sources: gl.tuple,
    scale_address: gl.tensor,
    statistics: gl.tensor,
    y_statistics: gl.tensor,
    rotary: gl.tensor,
    positions: gl.tensor,
    layout: gl.tensor,
    rows: gl.tensor,
    GEMM: gl.constexpr,
) -> None:
    # The steps before a later tile asks for its skip, or any tile for the turns at its positions.
    LEAD: gl.constexpr = (GEMM.steps + 1) // 2 if rotary is not None else min(1 + GEMM.epilogue.adds_skip, GEMM.steps)
    y, copy, skip = tensors
    vectors = epilogue.allocate_vectors(GEMM)
    staging = hopper.buffers(y, GEMM.staged_chunks) if GEMM.staged_chunks > 0 else vectors[0]
    own = (staging, hopper.buffers(copy, GEMM.staged_chunks) if GEMM.epilogue.copies else vectors[0], vectors)
    arrived = hopper.barriers(1).index(0) if GEMM.epilogue.adds_skip else vectors[0]
    fence_async_shared()
    # Starts the epilogue's vectors on their way to L2. One block does it: many asking for the same lines are slow.
    line = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])) * 32
    if gl.program_id(0) + ptx.warpgroup() == 0:
        for index in gl.static_range(len(sources)):
            if not isinstance(sources[index], gl.tuple):
                hopper.prefetch(sources[index] + line, line < GEMM.n)
        if GEMM.epilogue.narrowest_type == "fp8e4nv":
            hopper.prefetch(scale_address + line, line == 0)
    first, tiles, stride = main_loop.schedule(layout, (rows,), GEMM)
    if GEMM.early:
        await_inputs(True)
    y_scale, done = gl.load(scale_address) if GEMM.epilogue.narrowest_type == "fp8e4nv" else 1.0, 0
    for tile in range(first + main_loop.turn(GEMM) * stride, tiles, GEMM.tile.turns * stride):
        tile_row, n, part = main_loop.corner(tile, tiles, GEMM)
        m = main_loop.first_row(tile_row, rows, GEMM)
        m += (main_loop.band(GEMM) * GEMM.tile.split_k + part) * GEMM.tile.own_rows

        # The epilogue's operands are asked for now, and put in place while the last products run.
        if GEMM.epilogue.adds_skip and done == 0:
            _load_skip(skip, m, n, arrived, staging, GEMM)
        fetched = epilogue.fetch_vectors(sources, n, GEMM)
        earlier_sums = epilogue.fetch_statistics(statistics, m, rows, rows, GEMM) if statistics is not None else ()
        position = heads.fetch_positions(positions, m, rows, GEMM) if rotary is not None else 0
        totals = main_loop.multiply(main_loop.begin(done, GEMM), done, 1, LEAD, GEMM)
        turns = heads.fetch_turns(rotary, position, GEMM) if rotary is not None else ()
        if GEMM.epilogue.adds_skip and done > 0:  # only now has the last tile left the staging
            tma.store_wait(0)
            _load_skip(skip, m, n, arrived, staging, GEMM)
        totals = main_loop.end(totals, done, LEAD, GEMM)
        tma.store_wait(0)
        mean, gain = _put_in_place(vectors, fetched, earlier_sums, GEMM)
        if GEMM.epilogue.adds_skip:
            mbarrier.wait(arrived, done & 1)
        if rotary is not None:
            turns = heads.spread_turns(turns, GEMM)
        products = main_loop.collect(totals, done, GEMM)

        for chunk in gl.static_range(len(products)):
            if GEMM.epilogue.heads is None:
                values = _summed(products[chunk], (mean, gain), own, chunk, GEMM)
            else:
                if chunk * GEMM.chunk % GEMM.epilogue.heads.size == 0:
                    head = heads.finished_head(products, gain, turns, vectors, n, chunk, y.dtype, GEMM)
                values = head[chunk % len(head)]
            _store(values, (m, n, rows), y_scale, own, (y, copy), chunk, GEMM)
            if chunk == 0:
                sums = (hopper.sums_by_lane(values), hopper.sums_by_lane(values * values))
            else:
                sums = (sums[0] + hopper.sums_by_lane(values), sums[1] + hopper.sums_by_lane(values * values))
            if (chunk + 1) * GEMM.chunk == GEMM.overlap:  # in the last tile, these columns count for the one before
                sums = (gl.where(n % GEMM.tile.n == 0, sums[0], 0.0), gl.where(n % GEMM.tile.n == 0, sums[1], 0.0))
        if GEMM.epilogue.adds_skip:
            _store_statistics(y_statistics, sums, m, n, rows, GEMM)
        main_loop.leave(GEMM)
        done += 1
    tma.store_wait(0)


@gluon.jit
def gemm(
    x: tma.tensor_descriptor,
    kernel: tma.tensor_descriptor,
    bias: gl.tensor,
    skip: tma.tensor_descriptor,
    skip_gamma: gl.tensor,
    kernel_scale: gl.tensor,
    query_gamma: gl.tensor,
    key_gamma: gl.tensor,
    rotary: gl.tensor,
    positions: gl.tensor,
    y_scale: gl.tensor,
    statistics: gl.tensor,
    y_statistics: gl.tensor,
    upcoming: gl.tensor,
    upcoming_bytes: gl.tensor,
    layout: gl.tensor,
    y: tma.tensor_descriptor,
    copy: tma.tensor_descriptor,
    rows: gl.tensor,
    GEMM: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    """configs.Epilogue describes the operands."""
    head_gammas = (query_gamma, key_gamma) if query_gamma is not None else ()
    sources = epilogue.vector_sources(bias, kernel_scale, skip_gamma, head_gammas, y_scale, GEMM)
    if main_loop.set_up(GEMM):
        main_loop.produce(upcoming, upcoming_bytes, layout, (rows,), GEMM)
    else:
        ptx.set_registers("inc", GEMM.consumer_registers)
        # y stands in for what is never used.
        tensors = (y, copy if GEMM.epilogue.copies else y, skip if GEMM.epilogue.adds_skip else y)
        _consume(tensors, sources, y_scale, statistics, y_statistics, rotary, positions, layout, rows, GEMM)
