"""The GEMM for sm_90, with its epilogues.

launches/hopper_gemm.py describes `C`, and statistics.py the deferred LayerNorm.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from pipeline.plugins.kernels.common.activations import GELU_UNIT, activate, gelu_of_units, scaled_gelu
from pipeline.plugins.kernels.common.hardware import await_inputs
from pipeline.plugins.kernels.common.quantising import narrowed
from pipeline.plugins.kernels.common.statistics import store_statistics
from pipeline.plugins.kernels.sm90 import hopper, main_loop, ptx
from pipeline.plugins.kernels.sm90.hopper import columns_of


@gluon.jit
def _narrowed(
    result: gl.tensor, y_scale: gl.tensor, room: gl.tuple, CHUNK: gl.constexpr, TYPE: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    """INT8's factors and offsets are the last two vectors."""
    offset = 0.0
    if TYPE == gl.int8:
        y_scale, offset = columns_of(room[len(room) - 2], CHUNK, C), columns_of(room[len(room) - 1], CHUNK, C)
    return narrowed(result, y_scale, offset, TYPE)


@gluon.jit
def _summed(total: gl.tensor, norms: gl.tuple, own: gl.tuple, CHUNK: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """A chunk of columns before its activation. The norms are those of the skip if there is one, else of x."""
    mean, gain = norms
    staging, _, room = own
    values = hopper.linear(total, 1.0 if C.adds_skip else gain, room, CHUNK, C)
    if C.adds_skip:
        skip = staging.index(CHUNK).load(total.type.layout).to(gl.float32)
        if C.normalizes_skip:
            skip = (skip * gain - mean * gain) * columns_of(room[1 + (C.itemsize == 1)], CHUNK, C)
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
    C: gl.constexpr,
) -> None:
    """A chunk of columns, after its activation."""
    m, n, rows = place
    y, copy = targets
    staging, copies, room = own
    n += CHUNK * C.chunk
    if C.staged == 0:
        row = m + gl.arange(0, values.shape[0], gl.SliceLayout(1, values.type.layout))[:, None]
        column = n + gl.arange(0, C.chunk, gl.SliceLayout(0, values.type.layout))[None, :]
        gl.store(y + row * C.n + column, _activated(values, C), (row < rows) & (column < C.n))
    else:
        buffer = staging.index(CHUNK % C.staged)
        if C.copies:
            copies.index(CHUNK).store(_narrowed(values, y_scale, room, CHUNK, copy.dtype, C))
        if C.activation == "gelu" and y.dtype.is_fp8() and C.takers > 1:  # where the epilogue sets the pace
            result = scaled_gelu(values, y_scale).to(y.dtype)
        else:
            result = _narrowed(_activated(values, C), y_scale, room, CHUNK, y.dtype, C)
        if CHUNK >= C.staged:
            tma.store_wait(C.staged - 1)
        buffer.store(result)
        fence_async_shared()
        hopper.store(y, [m, n], buffer)
        if C.copies:
            hopper.store(copy, [m, n], copies.index(CHUNK))


@gluon.jit
def _load_skip(
    skip: tma.tensor_descriptor,
    m: gl.tensor,
    n: gl.tensor,
    arrived: gl.shared_memory_descriptor,
    staging: gl.shared_memory_descriptor,
    C: gl.constexpr,
) -> None:
    mbarrier.expect(arrived, C.own_rows * C.tile_n * 2)
    for chunk in gl.static_range(C.staged):
        hopper.load(skip, [m, n + chunk * C.chunk], arrived, staging.index(chunk))


@gluon.jit
def _store_statistics(
    made: gl.tensor, sums: gl.tuple, m: gl.tensor, n: gl.tensor, rows: gl.tensor, C: gl.constexpr
) -> None:
    """This tile's slot gets its sums. The slots that no tile has are zeroed, by all tiles together."""
    row, slot = hopper.slots_of(m, C)
    totals = hopper.by_row(gl.sum(sums[0], 1), row), hopper.by_row(gl.sum(sums[1], 1), row)
    wanted = (row < rows) & (slot % C.across == (n + C.repeated) // C.tile_n)
    store_statistics(made, row, slot, rows, totals, slot < C.across, wanted)


@gluon.constexpr_function
def _shrinks(activation: str, writes: str) -> bool:
    """Whether the epilogue works on values times GELU_UNIT."""
    return activation == "gelu" and writes != "fp8e4nv"


@gluon.jit
def _put_in_place(room: gl.tuple, fetched: gl.tuple, statistics: gl.tuple, C: gl.constexpr) -> tuple:
    """Stores the tile's vectors, and gives its rows' means and gains."""
    UNIT: gl.constexpr = GELU_UNIT if _shrinks(C.activation, C.writes) else 1.0
    hopper.store_vectors(room, (fetched[0] * UNIT,) + fetched[1:])  # noqa: RUF005
    mean, gain = hopper.row_norms(statistics, C.k if C.normalizes_x else C.n, C) if len(statistics) else (0.0, 1.0)
    return mean, gain * UNIT


@gluon.jit
def _activated(values: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return gelu_of_units(values) if _shrinks(C.activation, C.writes) else activate(values, C.activation, False)


@gluon.jit
def _consume(
    tensors: gl.tuple,
    vectors: gl.tuple,
    scale_address: gl.tensor,
    known: gl.tensor,
    made: gl.tensor,
    layout: gl.tensor,
    rows: gl.tensor,
    C: gl.constexpr,
) -> None:
    LEAD: gl.constexpr = min(2, C.steps) if C.adds_skip else 1  # steps before a later tile asks for its skip
    NORMALIZES: gl.constexpr = C.normalizes_x or C.normalizes_skip
    y, copy, skip = tensors
    room = hopper.vectors(len(vectors), C)
    staging = hopper.buffers(y, C.staged) if C.staged > 0 else room[0]
    own = (staging, hopper.buffers(copy, C.staged) if C.copies else room[0], room)
    arrived = hopper.barriers(1).index(0) if C.adds_skip else room[0]
    fence_async_shared()
    # Starts the epilogue's vectors on their way to L2. One block does it: many asking for the same lines are slow.
    line = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])) * 32
    if gl.program_id(0) + ptx.warpgroup() == 0:
        for index in gl.static_range(len(vectors)):
            hopper.prefetch(vectors[index] + line, line < C.n)
        if C.writes == "fp8e4nv":
            hopper.prefetch(scale_address + line, line == 0)
    first, tiles, stride = main_loop.schedule(layout, (rows,), C)
    if C.early:
        await_inputs(True)
    y_scale, done = gl.load(scale_address) if C.writes == "fp8e4nv" else 1.0, 0
    for tile in range(first + main_loop.turn(C) * stride, tiles, C.takers * stride):
        above, n, part = main_loop.corner(tile, tiles, C)
        m = main_loop.first_row(above, rows, C) + (main_loop.band(C) * C.parts + part) * C.own_rows

        # The epilogue's operands are asked for now, and put in place while the last products run.
        if C.adds_skip and done == 0:
            _load_skip(skip, m, n, arrived, staging, C)
        fetched = hopper.fetch_vectors(vectors, n, C)
        statistics = hopper.fetch_statistics(known, m, rows, rows, C) if NORMALIZES else ()
        totals = main_loop.multiply(main_loop.begin(done, C), done, 1, LEAD, C)
        if C.adds_skip and done > 0:  # only now has the last tile left the staging
            tma.store_wait(0)
            _load_skip(skip, m, n, arrived, staging, C)
        totals = main_loop.end(totals, done, LEAD, C)
        tma.store_wait(0)
        mean, gain = _put_in_place(room, fetched, statistics, C)
        if C.adds_skip:
            mbarrier.wait(arrived, done & 1)
        products = main_loop.collect(totals, done, C)

        for chunk in gl.static_range(len(products)):
            values = _summed(products[chunk], (mean, gain), own, chunk, C)
            _store(values, (m, n, rows), y_scale, own, (y, copy), chunk, C)
            if chunk == 0:
                sums = (hopper.sums_by_lane(values), hopper.sums_by_lane(values * values))
            else:
                sums = (sums[0] + hopper.sums_by_lane(values), sums[1] + hopper.sums_by_lane(values * values))
            if (chunk + 1) * C.chunk == C.repeated:  # in the last tile, these columns count for the one before
                sums = (gl.where(n % C.tile_n == 0, sums[0], 0.0), gl.where(n % C.tile_n == 0, sums[1], 0.0))
        if C.adds_skip:
            _store_statistics(made, sums, m, n, rows, C)
        main_loop.leave(C)
        done += 1
    tma.store_wait(0)


@gluon.jit
def gemm(
    x: tma.tensor_descriptor,
    kernel: tma.tensor_descriptor,
    bias: gl.tensor,
    skip: tma.tensor_descriptor,
    gamma: gl.tensor,
    kernel_scale: gl.tensor,
    y_scale: gl.tensor,
    known: gl.tensor,
    made: gl.tensor,
    upcoming: gl.tensor,
    layout: gl.tensor,
    y: tma.tensor_descriptor,
    copy: tma.tensor_descriptor,
    rows: gl.tensor,
    C: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    """The ring reads the first two parameters. `known` holds the statistics of x or of skip, and `made` gets y's."""
    vectors = (bias,)
    if C.itemsize == 1:
        vectors += (kernel_scale,)
    if C.normalizes_skip:
        vectors += (gamma,)
    if C.writes == "i8":
        vectors += (y_scale, y_scale + C.n)
    if main_loop.set_up(C):
        main_loop.feed(upcoming, layout, (rows,), C)
    else:
        ptx.set_registers("inc", C.registers)
        tensors = (y, copy if C.copies else y, skip if C.adds_skip else y)  # y stands in for what is never used
        _consume(tensors, vectors, y_scale, known, made, layout, rows, C)
