"""What the Gluon kernels for sm_90 share."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

# Triton renamed these after 3.6.
load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
sync = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.constexpr_function
def mma_layout(columns: int, itemsize: int = 2) -> object:
    """Of an accumulator. Whatever the width, a thread holds the same rows."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 32 // itemsize])


@gluon.jit
def barriers(COUNT: gl.constexpr, SHARED: gl.constexpr = 0, ARRIVALS: gl.constexpr = 1) -> gl.shared_memory_descriptor:
    """The first SHARED wait for ARRIVALS, the others for one.

    A kernel must take all its barriers in one call. The compiler reuses the memory of an allocation that it no
    longer needs, and the hardware may later write a barrier's state back over whatever is there.
    """
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(made.index(index), count=ARRIVALS if index < SHARED else 1)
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
def halves(x: gl.tensor) -> tuple:
    """The left and right columns of an accumulator. No value leaves its thread."""
    return x.reshape((x.shape[0], 2, x.shape[1] // 2)).permute((0, 2, 1)).split()
