"""The GEMM for sm_90, with its epilogues.

launches/hopper_gemm.py describes `C`, and statistics.py the deferred LayerNorm.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from pipeline.plugins.kernels import hopper, hopper_ptx, hopper_ring
from pipeline.plugins.kernels.activations import activate, scaled_gelu
from pipeline.plugins.kernels.eight_bits import as_int8
from pipeline.plugins.kernels.hardware import await_inputs
from pipeline.plugins.kernels.hopper import columns_of


@gluon.jit
def _narrowed(
    result: gl.tensor, y_scale: gl.tensor, room: gl.tuple, CHUNK: gl.constexpr, TYPE: gl.constexpr
) -> gl.tensor:
    """As eight_bits.as_stored, with INT8's factors and offsets as the last two vectors."""
    if TYPE == gl.int8:
        factors, offsets = room[len(room) - 2], room[len(room) - 1]
        result = as_int8(result * columns_of(factors, CHUNK, result) + columns_of(offsets, CHUNK, result))
    elif TYPE.is_fp8():
        result *= y_scale
    return result.to(TYPE)


@gluon.jit
def _finish(
    total: gl.tensor,
    place: gl.tuple,
    scales: gl.tuple,
    own: gl.tuple,
    targets: gl.tuple,
    CHUNK: gl.constexpr,
    C: gl.constexpr,
) -> gl.tensor:
    """The epilogue of one chunk of columns. Returns its values before the activation."""
    LAYOUT: gl.constexpr = total.type.layout
    m, n, rows = place
    mean, gain, y_scale = scales
    y, copy = targets
    staging, copies, room = own
    n += CHUNK * C.chunk
    values = hopper.linear(total, gain, room, CHUNK, C)
    if C.staged == 0:
        row = m + gl.arange(0, total.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
        column = n + gl.arange(0, C.chunk, gl.SliceLayout(0, LAYOUT))[None, :]
        gl.store(y + row * C.n + column, activate(values, C.activation, False), (row < rows) & (column < C.n))
    else:
        buffer = staging.index(CHUNK % C.staged)
        if C.normalizes_skip:
            normal = buffer.load(LAYOUT).to(gl.float32) * gain - mean * gain
            values += normal * columns_of(room[1 + (C.itemsize == 1)], CHUNK, total)
        elif C.adds_skip:
            values += buffer.load(LAYOUT).to(gl.float32)
        if C.copies:
            copies.index(CHUNK).store(_narrowed(values, y_scale, room, CHUNK, copy.dtype))
        if C.activation == "gelu" and y.dtype.is_fp8() and C.takers > 1:  # where the epilogue sets the pace
            result = scaled_gelu(values, y_scale).to(y.dtype)
        else:
            result = _narrowed(activate(values, C.activation, False), y_scale, room, CHUNK, y.dtype)
        if CHUNK >= C.staged:
            tma.store_wait(C.staged - 1)
        buffer.store(result)
        fence_async_shared()
        hopper.store(y, [m, n], buffer)
        if C.copies:
            hopper.store(copy, [m, n], copies.index(CHUNK))
    return values


@gluon.jit
def _load_skip(
    skip: tma.tensor_descriptor,
    m: gl.tensor,
    n: gl.tensor,
    arrived: gl.shared_memory_descriptor,
    staging: gl.shared_memory_descriptor,
    now: gl.tensor,
    C: gl.constexpr,
) -> None:
    if C.adds_skip:
        mbarrier.expect(arrived, C.own_rows * C.tile_n * 2, pred=now)
        for chunk in gl.static_range(C.staged):
            hopper.load(skip, [m, n + chunk * C.chunk], arrived, staging.index(chunk), pred=now)


@gluon.jit
def _by_lane(values: gl.tensor) -> gl.tensor:
    """Adds up the columns that each thread holds. The sums stay apart for each of the lanes that share a row."""
    if values.type.layout == hopper.mma_layout(values.shape[1]):
        return gl.sum(gl.sum(values.reshape((values.shape[0], values.shape[1] // 8, 4, 2)), 3), 1)
    else:
        return values


@gluon.jit
def _store_statistics(
    made: gl.tensor, sums: gl.tuple, m: gl.tensor, n: gl.tensor, rows: gl.tensor, C: gl.constexpr
) -> None:
    """This tile's slot gets its sums. The slots that no tile has are zeroed, by all tiles together."""
    row, slot = hopper.slots_of(m, C)
    for kind in gl.static_range(2):
        total = gl.convert_layout(gl.sum(sums[kind], 1), gl.SliceLayout(1, row.type.layout))[:, None]
        at = made + row * (2 * C.slots) + kind * C.slots + slot
        gl.store(at, gl.where(slot < C.across, total, 0.0), (row < rows) & (slot % C.across == n // C.tile_n))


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
    # The steps before the epilogue's operands are put in place. A lone warpgroup has no other to fill that pause.
    LEAD: gl.constexpr = C.steps if C.bands * C.takers == 1 else min(2, C.steps)
    NORMALIZES: gl.constexpr = C.normalizes_x or C.normalizes_skip
    y, copy, skip = tensors
    room = hopper.vectors(len(vectors), C)
    staging = hopper.buffers(y, C.staged) if C.staged > 0 else room[0]
    own = (staging, hopper.buffers(copy, C.staged) if C.copies else room[0], room)
    arrived = hopper.barriers(1).index(0) if C.adds_skip else room[0]
    fence_async_shared()
    # Starts the epilogue's vectors on their way to L2. One block does it: many asking for the same lines are slow.
    line = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])) * 32
    if gl.program_id(0) + hopper_ptx.warpgroup() == 0:
        for index in gl.static_range(len(vectors)):
            hopper.prefetch(vectors[index] + line, line < C.n)
        if C.writes == "fp8e4nv":
            hopper.prefetch(scale_address + line, line == 0)
    first, tiles, stride = hopper_ring.schedule(layout, (rows,), C)
    if C.early:
        await_inputs(True)
    y_scale, done = gl.load(scale_address) if C.writes == "fp8e4nv" else 1.0, 0
    for tile in range(first + hopper_ring.turn(C) * stride, tiles, C.takers * stride):
        above, n, part = hopper_ring.corner(tile, tiles, C)
        m = above * C.tile_m + (hopper_ring.band(C) * C.parts + part) * C.own_rows

        # The epilogue's operands are asked for now, and put in place while the first products run.
        fetched = hopper.fetch_vectors(vectors, n, C)
        statistics = hopper.fetch_statistics(known, m, rows, C) if NORMALIZES else ()
        _load_skip(skip, m, n, arrived, staging, done == 0, C)  # later, the last tile is still leaving the staging
        totals = hopper_ring.multiply(hopper_ring.blank(C), done, 0, LEAD, C)
        tma.store_wait(0)
        _load_skip(skip, m, n, arrived, staging, done > 0, C)
        hopper.store_vectors(room, fetched)
        mean, gain = hopper.row_norms(statistics, C.k if C.normalizes_x else C.n, C) if NORMALIZES else (0.0, 1.0)
        products = hopper_ring.collect(hopper_ring.multiply(totals, done, LEAD, C.steps, C), done, C)

        if C.adds_skip:
            mbarrier.wait(arrived, done & 1)
        for chunk in gl.static_range(len(products)):
            values = _finish(products[chunk], (m, n, rows), (mean, gain, y_scale), own, (y, copy), chunk, C)
            if chunk == 0:
                sums = (_by_lane(values), _by_lane(values * values))
            else:
                sums = (sums[0] + _by_lane(values), sums[1] + _by_lane(values * values))
        if C.adds_skip:
            _store_statistics(made, sums, m, n, rows, C)
        hopper_ring.leave(C)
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
    if hopper_ring.set_up(C):
        hopper_ring.feed(upcoming, layout, (rows,), C)
    else:
        hopper_ptx.set_registers("inc", C.registers)
        tensors = (y, copy if C.copies else y, skip if C.adds_skip else y)  # y stands in for what is never used
        _consume(tensors, vectors, y_scale, known, made, layout, rows, C)
