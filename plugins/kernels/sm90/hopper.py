"""What the Gluon kernels for sm_90 share."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from pipeline.plugins.kernels.common.statistics import load_statistics, mean_and_gain

# Triton renamed these after 3.6.
load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
sync = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.constexpr_function
def mma_layout(columns: int) -> object:
    """Of an accumulator. Whatever the width, a thread holds the same rows."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.constexpr_function
def result_layout(columns: int, parts: int) -> object:
    """Of the rows that a warpgroup finishes: an accumulator's, or its share of them if the depth is split."""
    return mma_layout(columns) if parts == 1 else gl.BlockedLayout([1, columns // 8], [4, 8], [4, 1], [1, 0])


@gluon.jit
def barriers(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    """Each waits for one arrival.

    A kernel must take all its barriers in one call. The compiler reuses the memory of an allocation that it no
    longer needs, and the hardware may later write a barrier's state back over whatever is there.
    """
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(made.index(index), count=1)
    return made


@gluon.jit
def buffers(source: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    """Room for COUNT of a descriptor's blocks."""
    return gl.allocate_shared_memory(source.dtype, [COUNT] + source.block_type.shape, source.layout)  # noqa: RUF005


@gluon.jit
def prefetch(addresses: gl.tensor, wanted: gl.tensor) -> None:
    TEXT: gl.constexpr = "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.u32 $0, 0; }"
    gl.inline_asm_elementwise(TEXT, "=r,l,r", [addresses, wanted.to(gl.int32)], gl.int32, False, 1)


@gluon.jit
def vectors(COUNT: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    """Room for COUNT values of each column of a tile."""
    made = ()
    for _ in gl.static_range(COUNT):
        made += (gl.allocate_shared_memory(gl.float32, [C.columns], gl.SwizzledSharedLayout(1, 1, 1, [0])),)
    return made


@gluon.jit
def fetch_vectors(sources: gl.tuple, n: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """Asks for a tile's columns of each. `store_vectors` waits for them."""
    column = n + gl.arange(0, C.columns, gl.BlockedLayout([1], [32], [4], [0]))
    values = ()
    for index in gl.static_range(len(sources)):
        values += (gl.load(sources[index] + column, column < C.n, 0.0),)
    return values


@gluon.jit
def store_vectors(room: gl.tuple, values: gl.tuple) -> None:
    for index in gl.static_range(len(room)):
        room[index].store(values[index])


@gluon.jit
def slots_of(m: gl.tensor, C: gl.constexpr) -> tuple:
    """The rows that a warpgroup finishes, from m on, and their slots of statistics."""
    LAYOUT: gl.constexpr = result_layout(8, C.parts)
    row = m + gl.arange(0, C.own_rows, gl.SliceLayout(1, LAYOUT))[:, None]
    return row, gl.arange(0, C.slots, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def fetch_statistics(known: gl.tensor, m: gl.tensor, end: gl.tensor, rows: gl.tensor, C: gl.constexpr) -> tuple:
    """Asks for those of the rows before `end`. `row_norms` waits for them."""
    row, slot = slots_of(m, C)
    return load_statistics(known, row, slot, rows, row < end)


@gluon.jit
def row_norms(statistics: gl.tuple, WIDTH: gl.constexpr, C: gl.constexpr) -> tuple:
    """Each row's mean and gain, as columns that fit a chunk."""
    BY_ROW: gl.constexpr = gl.SliceLayout(1, result_layout(C.chunk, C.parts))
    mean, gain = mean_and_gain(statistics[0], statistics[1], WIDTH, C.epsilon)
    return gl.convert_layout(gl.sum(mean, 1), BY_ROW)[:, None], gl.convert_layout(gl.sum(gain, 1), BY_ROW)[:, None]


@gluon.jit
def columns_of(vector: gl.shared_memory_descriptor, CHUNK: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """A chunk's values, as a row that fits the chunk."""
    return vector.slice(CHUNK * C.chunk, C.chunk).load(gl.SliceLayout(0, result_layout(C.chunk, C.parts)))[None, :]


@gluon.jit
def linear(total: gl.tensor, gain: gl.tensor, room: gl.tuple, CHUNK: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """A chunk of products, scaled and with its bias. The vectors begin with the bias and, in 8 bits, the scales."""
    if C.itemsize == 1:
        total *= columns_of(room[1], CHUNK, C)
    return total * gain + columns_of(room[0], CHUNK, C)


@gluon.jit
def sums_by_lane(values: gl.tensor) -> gl.tensor:
    """Adds up the columns that each thread holds. The sums stay apart for each of the lanes that share a row."""
    if values.type.layout == mma_layout(values.shape[1]):
        return gl.sum(gl.sum(values.reshape((values.shape[0], values.shape[1] // 8, 4, 2)), 3), 1)
    else:
        return values


@gluon.jit
def by_row(values: gl.tensor, like: gl.tensor) -> gl.tensor:
    """A value for each row, as a column that fits `like`."""
    return gl.convert_layout(values, gl.SliceLayout(1, like.type.layout))[:, None]
