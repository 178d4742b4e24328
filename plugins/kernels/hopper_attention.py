"""Flash attention for sm_90, by TMA. Several blocks share a multiprocessor, and hide one another's softmax.

The descriptors are [end, REACH, column], with one row as the stride of both leading axes, and start REACH rows
before their tensor. Index (e, REACH - n + j) is then row j of the n rows that end at e, and the hardware clips
j at n: loads give zeros there, and stores are dropped.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma

from pipeline.plugins.kernels import hopper
from pipeline.plugins.kernels.attention import LOG2_E
from pipeline.plugins.kernels.eight_bits import as_stored
from pipeline.plugins.kernels.hardware import await_inputs, await_own_kernel
from pipeline.plugins.kernels.hopper import mma_layout
from pipeline.plugins.kernels.packing import span_of


@gluon.jit
def _fetch(source: tma.tensor_descriptor, ring: gl.tuple, span: gl.tuple, chunk: gl.tensor, C: gl.constexpr) -> None:
    k, v, arrived = ring
    start, keys, column = span
    stage, row, wanted = chunk % C.stages, C.reach - keys + chunk * C.keys, chunk * C.keys < keys
    mbarrier.expect(arrived.index(stage), 2 * C.keys * C.size * 2, pred=wanted)
    hopper.load(source, [start + keys, row, column + C.size], arrived.index(stage), k.index(stage), pred=wanted)
    hopper.load(source, [start + keys, row, column + 2 * C.size], arrived.index(stage), v.index(stage), pred=wanted)


@gluon.jit
def attend(
    queries: tma.tensor_descriptor,
    keys_and_values: tma.tensor_descriptor,
    layout: gl.tensor,
    y: tma.tensor_descriptor,
    y_scale: gl.tensor,
    sequence: gl.tensor,
    C: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    SCORES: gl.constexpr = mma_layout(C.keys)
    MIXED: gl.constexpr = mma_layout(C.size)
    FACTOR: gl.constexpr = C.scale * LOG2_E
    arrived = hopper.barriers(C.stages + 1)
    q, q_arrived = hopper.buffers(queries, 1).index(0), arrived.index(C.stages)
    k, v = hopper.buffers(keys_and_values, C.stages), hopper.buffers(keys_and_values, C.stages)
    ring = (k, v, arrived)
    fence_async_shared()

    # Backwards, since the rows that the projection wrote last are still in L2.
    blocks, index = gl.cdiv(sequence, C.queries), gl.num_programs(0) - 1 - gl.program_id(0)
    first, head, b = index % blocks * C.queries, index // blocks % C.heads, index // (blocks * C.heads)
    if not C.follows_own_kernel:
        await_inputs(DEPENDENT)
    start, length, keys = span_of(layout, b, sequence)
    if C.follows_own_kernel:  # which has waited for all of the plugin's inputs, the layout among them
        await_own_kernel(DEPENDENT)

    if first < length:
        span = (start, keys, head * 3 * C.size)
        mbarrier.expect(q_arrived, C.queries * C.size * 2)
        hopper.load(queries, [start + length, C.reach - length + first, head * 3 * C.size], q_arrived, q)
        for ahead in gl.static_range(C.stages):
            _fetch(keys_and_values, ring, span, ahead, C)

        highest = gl.full([C.queries], -1e30, gl.float32, gl.SliceLayout(1, SCORES))
        weight = gl.zeros([C.queries], gl.float32, gl.SliceLayout(1, SCORES))
        mixed = gl.zeros([C.queries, C.size], gl.float32, MIXED)
        mbarrier.wait(q_arrived, 0)
        for chunk in range(gl.cdiv(keys, C.keys)):
            stage = chunk % C.stages
            mbarrier.wait(arrived.index(stage), chunk // C.stages & 1)
            across = k.index(stage).reshape((C.keys, C.size)).permute((1, 0))
            blank = gl.zeros([C.queries, C.keys], gl.float32, SCORES)
            scores = warpgroup_mma(q.reshape((C.queries, C.size)), across, blank, use_acc=False)
            if (chunk + 1) * C.keys > keys:
                key = chunk * C.keys + gl.arange(0, C.keys, gl.SliceLayout(0, SCORES))
                scores = gl.where((key < keys)[None, :], scores, float("-inf"))
            raised = gl.maximum(highest, gl.max(scores, 1) * FACTOR)
            shares = gl.exp2(scores * FACTOR - raised[:, None])
            fading = gl.exp2(highest - raised)
            weight, highest = weight * fading + gl.sum(shares, 1), raised
            mixed *= gl.convert_layout(fading, gl.SliceLayout(1, MIXED))[:, None]
            shares = gl.convert_layout(shares.to(queries.dtype), gl.DotOperandLayout(0, MIXED, 2))
            mixed = warpgroup_mma(shares, v.index(stage).reshape((C.keys, C.size)), mixed)
            if (chunk + C.stages) * C.keys < keys:
                hopper.sync()
                _fetch(keys_and_values, ring, span, chunk + C.stages, C)

        share = 1.0 / gl.where(weight == 0, 1.0, weight)  # a sequence with no key gives zeros
        mixed *= gl.convert_layout(share, gl.SliceLayout(1, MIXED))[:, None]
        staging = q if y_scale is None else hopper.buffers(y, 1).index(0)
        hopper.sync()
        column = head * C.size + gl.arange(0, C.size, gl.SliceLayout(0, MIXED))[None, :]
        staging.reshape((C.queries, C.size)).store(as_stored(mixed, y_scale, column, C.heads * C.size, y.dtype))
        fence_async_shared()
        hopper.store(y, [start + length, C.reach - length + first, head * C.size], staging)
        tma.store_wait(0)
