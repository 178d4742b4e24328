"""The GEMM for sm_90, with its epilogues.

Each warpgroup has a band of 64 rows. They drift apart by a few stages, so one's epilogue partly hides behind another's
products. launches/hopper_gemm.py describes `C`, and statistics.py the deferred LayerNorm.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
)

from pipeline.plugins.kernels import hopper, hopper_ring
from pipeline.plugins.kernels.activations import activate
from pipeline.plugins.kernels.hardware import await_inputs
from pipeline.plugins.kernels.hopper import mma_layout
from pipeline.plugins.kernels.statistics import mean_and_gain

BAND = gl.constexpr(64)


@gluon.jit
def _finish(
    total: gl.tensor,
    place: gl.tuple,
    scales: gl.tuple,
    own: gl.tuple,
    targets: gl.tuple,
    FIRST: gl.constexpr,
    C: gl.constexpr,
) -> tuple:
    """The epilogue of these columns of a tile, a chunk at a time. Returns the sums of each row and of its squares."""
    WIDTH: gl.constexpr = total.shape[1]
    LAYOUT: gl.constexpr = mma_layout(C.chunk)
    if WIDTH > C.chunk:
        left, right = hopper.halves(total)
        sums, squares = _finish(left, place, scales, own, targets, FIRST, C)
        more_sums, more_squares = _finish(right, place, scales, own, targets, FIRST + WIDTH // 2, C)
        return sums + more_sums, squares + more_squares
    else:
        m, n, part, rows = place
        mean, gain, y_scale = scales
        y, copy = targets
        staging, copies, biases, gammas, factors = own
        values = gl.convert_layout(total, LAYOUT)
        if C.itemsize == 1:
            values *= factors.slice(FIRST, WIDTH).load(gl.SliceLayout(0, LAYOUT))[None, :]
        bias = biases.slice(FIRST, WIDTH).load(gl.SliceLayout(0, LAYOUT))[None, :]
        values = values * gain[:, None] + bias if C.normalizes_x else values + bias
        if C.staged == 0:
            row = m + gl.arange(0, BAND, gl.SliceLayout(1, LAYOUT))[:, None]
            column = n + FIRST + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
            values = activate(values, C.activation, False)
            gl.store(y + (part * rows + row) * C.n + column, values, (row < rows) & (column < C.n))
        else:
            buffer = staging.index(FIRST // WIDTH % C.staged)
            if C.normalizes_skip:
                normal = buffer.load(LAYOUT).to(gl.float32) * gain[:, None] - (mean * gain)[:, None]
                values += normal * gammas.slice(FIRST, WIDTH).load(gl.SliceLayout(0, LAYOUT))[None, :]
            elif C.adds_skip:
                values += buffer.load(LAYOUT).to(gl.float32)
            result = activate(values, C.activation, False)
            if C.copies:
                copies.index(FIRST // WIDTH).store((result * y_scale).to(copy.dtype))
            elif C.scales_y:
                result *= y_scale
            if FIRST // WIDTH >= C.staged:
                tma.store_wait(C.staged - 1)
            buffer.store(result.to(y.dtype))
            fence_async_shared()
            hopper.store(y, [m, n + FIRST], buffer)
            if C.copies:
                hopper.store(copy, [m, n + FIRST], copies.index(FIRST // WIDTH))
        return gl.sum(values, 1), gl.sum(values * values, 1)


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
        mbarrier.expect(arrived, BAND * C.tile_n * 2, pred=now)
        for chunk in gl.static_range(C.staged):
            hopper.load(skip, [m, n + chunk * C.chunk], arrived, staging.index(chunk), pred=now)


@gluon.jit
def _consume(
    operands: gl.tuple,
    known: gl.tensor,
    made: gl.tensor,
    layout: gl.tensor,
    rows: gl.tensor,
    ring: gl.tuple,
    own: gl.tuple,
    INDEX: gl.constexpr,
    C: gl.constexpr,
) -> None:
    y, copy, skip, bias, gamma, kernel_scale, scale_address = operands
    barriers = ring[3]
    staging, _, biases, gammas, factors = own
    arrived = barriers.index(2 * C.stages + INDEX)
    BY_SLOT: gl.constexpr = mma_layout(8)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(C.chunk))
    LEAD: gl.constexpr = min(2, C.steps)
    # Starts the epilogue's vectors on their way to L2. One block does it: many asking for the same lines are slow.
    line = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])) * 32
    if INDEX == 0 and gl.program_id(0) == 0:
        hopper.prefetch(bias + line, line < C.n)
        if C.normalizes_skip:
            hopper.prefetch(gamma + line, line < C.n)
        if C.itemsize == 1:
            hopper.prefetch(kernel_scale + line, line < C.n)
        if C.scales_y:
            hopper.prefetch(scale_address + line, line == 0)
    tiles, done = hopper_ring.tile_count(layout, (rows,), C), 0
    if C.early:
        await_inputs(True)
    y_scale = gl.load(scale_address) if C.scales_y else 1.0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        m, n, part = hopper_ring.corner(tile, tiles, layout, (rows,), C)
        m += INDEX * BAND
        base = done * C.steps

        # The epilogue's operands are asked for now, and put in place while the first products run.
        column = n + gl.arange(0, biases.shape[0], gl.BlockedLayout([1], [32], [4], [0]))
        bias_values = gl.load(bias + column, (column < C.n) & (part == 0), 0.0)
        if C.normalizes_skip:
            gamma_values = gl.load(gamma + column, column < C.n, 0.0)
        if C.itemsize == 1:
            factor_values = gl.load(kernel_scale + column, column < C.n, 0.0)
        row = m + gl.arange(0, BAND, gl.SliceLayout(1, BY_SLOT))[:, None]
        slot = gl.arange(0, C.slots, gl.SliceLayout(0, BY_SLOT))[None, :]
        at = row * (2 * C.slots) + slot
        if C.normalizes_x or C.normalizes_skip:
            sums, squares = gl.load(known + at, row < rows, 0.0), gl.load(known + at + C.slots, row < rows, 0.0)

        _load_skip(skip, m, n, arrived, staging, done == 0, C)  # later, the last tile is still leaving the staging
        totals = hopper_ring.multiply(hopper_ring.blank(BAND, C), ring, INDEX, base, 0, LEAD, C)
        tma.store_wait(0)
        _load_skip(skip, m, n, arrived, staging, done > 0, C)
        biases.store(bias_values)
        if C.normalizes_skip:
            gammas.store(gamma_values)
        if C.itemsize == 1:
            factors.store(factor_values)
        mean, gain = gl.zeros([BAND], gl.float32, BY_ROW), gl.zeros([BAND], gl.float32, BY_ROW)
        if C.normalizes_x or C.normalizes_skip:
            found = mean_and_gain(sums, squares, C.k if C.normalizes_x else C.n, C.epsilon)
            mean, gain = gl.convert_layout(gl.sum(found[0], 1), BY_ROW), gl.convert_layout(gl.sum(found[1], 1), BY_ROW)
        totals = hopper_ring.multiply(totals, ring, INDEX, base, LEAD, C.steps, C)
        product, rest_product = hopper_ring.collect(totals, ring, base, C)

        if C.adds_skip:
            mbarrier.wait(arrived, done & 1)
        row_sums, row_squares = _finish(product, (m, n, part, rows), (mean, gain, y_scale), own, (y, copy), 0, C)
        if C.rest_n > 0:
            more = _finish(rest_product, (m, n, part, rows), (mean, gain, y_scale), own, (y, copy), C.main_n, C)
            row_sums, row_squares = row_sums + more[0], row_squares + more[1]
        if C.adds_skip:
            # This tile's slot gets its sums. The slots that no tile has are zeroed, by all tiles together.
            mine, first = (row < rows) & (slot % C.across == n // C.tile_n), slot < C.across
            gl.store(
                made + at, gl.where(first, gl.convert_layout(row_sums, gl.SliceLayout(1, BY_SLOT))[:, None], 0.0), mine
            )
            row_squares = gl.convert_layout(row_squares, gl.SliceLayout(1, BY_SLOT))
            gl.store(made + at + C.slots, gl.where(first, row_squares[:, None], 0.0), mine)
        done += 1
    tma.store_wait(0)


@gluon.jit
def _private(y: tma.tensor_descriptor, copy: tma.tensor_descriptor, C: gl.constexpr) -> tuple:
    """One warpgroup's staging buffers for y and its copy, then its bias, gamma and kernel scales."""
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    COLUMNS: gl.constexpr = C.main_n * (2 if C.rest_n > 0 else 1)
    biases = gl.allocate_shared_memory(gl.float32, [COLUMNS], PLAIN)
    gammas = gl.allocate_shared_memory(gl.float32, [COLUMNS], PLAIN) if C.normalizes_skip else biases
    factors = gl.allocate_shared_memory(gl.float32, [COLUMNS], PLAIN) if C.itemsize == 1 else biases
    staging = hopper.buffers(y, C.staged) if C.staged > 0 else biases
    return staging, hopper.buffers(copy, C.staged) if C.copies else biases, biases, gammas, factors


@gluon.jit
def gemm(
    x: tma.tensor_descriptor,
    kernel: tma.tensor_descriptor,
    kernel_rest: tma.tensor_descriptor,
    bias: gl.tensor,
    skip: tma.tensor_descriptor,
    gamma: gl.tensor,
    kernel_scale: gl.tensor,
    y_scale: gl.tensor,
    known: gl.tensor,
    made: gl.tensor,
    layout: gl.tensor,
    y: tma.tensor_descriptor,
    copy: tma.tensor_descriptor,
    rows: gl.tensor,
    C: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    """`known` holds the statistics of x or of skip, and `made` gets y's."""
    # An operand that is absent is never used, so any other can stand in its place.
    sources = (x, kernel, kernel_rest if C.rest_n > 0 else kernel)
    operands = (
        y,
        copy if C.copies else y,
        skip if C.adds_skip else y,
        bias,
        gamma if C.normalizes_skip else bias,
        kernel_scale if C.itemsize == 1 else bias,
        y_scale if C.scales_y else bias,
    )
    a, b = hopper.buffers(x, C.stages * C.groups), hopper.buffers(kernel, C.stages)
    b_rest = hopper.buffers(kernel_rest, C.stages) if C.rest_n > 0 else b
    first = _private(y, copy, C)
    if C.groups > 1:
        second = _private(y, copy, C)
    if C.groups > 2:
        third = _private(y, copy, C)
    # Our own barriers tell each group that its skip has arrived.
    ring = (a, b, b_rest, hopper.barriers(2 * C.stages + C.groups, C.stages, C.groups))
    fence_async_shared()
    if C.groups == 1:
        gl.warp_specialize(
            [
                (_consume, (operands, known, made, layout, rows, ring, first, gl.constexpr(0), C)),
                (hopper_ring.feed, (sources, layout, (rows,), ring, C)),
            ],
            [1],
            [40],
        )
    elif C.groups == 2:
        gl.warp_specialize(
            [
                (_consume, (operands, known, made, layout, rows, ring, first, gl.constexpr(0), C)),
                (_consume, (operands, known, made, layout, rows, ring, second, gl.constexpr(1), C)),
                (hopper_ring.feed, (sources, layout, (rows,), ring, C)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (operands, known, made, layout, rows, ring, first, gl.constexpr(0), C)),
                (_consume, (operands, known, made, layout, rows, ring, second, gl.constexpr(1), C)),
                (_consume, (operands, known, made, layout, rows, ring, third, gl.constexpr(2), C)),
                (hopper_ring.feed, (sources, layout, (rows,), ring, C)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
