"""What the Gluon kernels for sm_90 share."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

# Triton renamed these after 3.6.
load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
sync = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.constexpr_function
def mma_layout(columns: int) -> object:
    """Of an accumulator. Whatever the width, a thread holds the same rows."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.constexpr_function
def result_layout(columns: int, split_k: int) -> object:
    """Of the rows that a warpgroup finishes: an accumulator's, or its share of them under split-K."""
    return mma_layout(columns) if split_k == 1 else gl.BlockedLayout([1, columns // 8], [4, 8], [4, 1], [1, 0])


@gluon.jit
def barriers(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    """Each waits for one arrival.

    A kernel must take all its barriers in one call. The compiler reuses the memory of an allocation that it no
    longer needs, and the hardware may later write a barrier's state back over whatever is there.
    """
    room = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(room.index(index), count=1)
    return room


@gluon.jit
def buffers(source: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    """Room for COUNT of a descriptor's blocks."""
    return gl.allocate_shared_memory(source.dtype, [COUNT] + source.block_type.shape, source.layout)  # noqa: RUF005


@gluon.jit
def prefetch(addresses: gl.tensor, wanted: gl.tensor) -> None:
    TEXT: gl.constexpr = "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.u32 $0, 0; }"
    gl.inline_asm_elementwise(TEXT, "=r,l,r", [addresses, wanted.to(gl.int32)], gl.int32, False, 1)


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
