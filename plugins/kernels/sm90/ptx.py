"""Instructions of sm_90 that Gluon 3.6 does not offer: clusters, multicast, bulk copies, and products of any width.

They take plain addresses in shared memory, which Gluon's own buffers do not give away. So they work in the launch's
`tail`: shared memory past all that the compiler has laid out.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pipeline.plugins import constants

_WGMMA = {
    "fp16": ("k16.f32.f16.f16", ", 1, 1, 0, 0"),
    "bf16": ("k16.f32.bf16.bf16", ", 1, 1, 0, 0"),
    "fp8e4nv": ("k32.f32.e4m3.e4m3", ", 1, 1"),
    "i8": ("k32.s32.s8.s8", ""),
}
_EVICT_FIRST = 0x12F0000000000000  # what `createpolicy` gives for it
ROW_BYTES = gl.constexpr(constants.ROW_BYTES)
_ELECTED = gl.constexpr(".reg .pred p; elect.sync _|p, -1;")


@gluon.constexpr_function
def _text(*pieces: object) -> str:
    return "".join(map(str, pieces))


@gluon.constexpr_function
def _registers(count: int) -> str:
    return "=r" + ",r" * count


@gluon.jit
def _run(TEXT: gl.constexpr, operands: gl.tuple) -> gl.tensor:
    """The operands are $1 and onwards, and the result, if any, is $0."""
    return gl.inline_asm_elementwise(_text("{", TEXT, "}"), _registers(len(operands)), operands, gl.int32, False, 1)


@gluon.jit
def _special(REGISTER: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(_text("mov.u32 $0, ", REGISTER, ";"), "=r", [], gl.int32, True, 1)


@gluon.jit
def tail_end() -> gl.tensor:
    return _special("%tail_end")


@gluon.jit
def shared_start() -> gl.tensor:
    return _special("global_smem")


@gluon.jit
def shared_end() -> gl.tensor:
    """Of a block with one warpgroup."""
    return shared_start() + _special("%dynamic_smem_size")


@gluon.jit
def warpgroup() -> gl.tensor:
    return _special("%warpgroup")


@gluon.jit
def set_registers(CHANGE: gl.constexpr, COUNT: gl.constexpr) -> None:
    """For each thread of this warpgroup. CHANGE is "inc" or "dec"."""
    _run(_text("setmaxnreg.", CHANGE, ".sync.aligned.u32 ", COUNT, ";"), ())


@gluon.jit
def lane() -> gl.tensor:
    return _special("%laneid")


@gluon.jit
def warp() -> gl.tensor:
    """Within its warpgroup. Through a shuffle, which shows the assembler that all lanes agree."""
    return of_lane(_special("%tid.x") >> 5 & 3, 0)


@gluon.jit
def of_lane(values: gl.tensor, lane: gl.tensor) -> gl.tensor:
    TEXT: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", [values, lane], gl.int32, False, 1)


@gluon.jit
def in_block(address: gl.tensor, rank: gl.tensor) -> gl.tensor:
    """The same place in another block of the cluster."""
    return gl.inline_asm_elementwise(
        "mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r", [address, rank], gl.int32, True, 1
    )


@gluon.jit
def block_sync() -> None:
    """Of all warpgroups. Gluon's barriers hold only one."""
    _run("bar.sync 15;", ())


@gluon.jit
def cluster_arrive() -> None:
    _run("barrier.cluster.arrive.relaxed.aligned;", ())


@gluon.jit
def cluster_wait() -> None:
    """Until every thread of the cluster has arrived or ended."""
    _run("barrier.cluster.wait.aligned;", ())


@gluon.jit
def cluster_sync() -> None:
    cluster_arrive()
    cluster_wait()


@gluon.constexpr_function
def _init_text(arrivals: tuple, counters: int) -> str:
    each = (f"@p mbarrier.init.shared::cta.b64 [$1 + {8 * index}], {count};" for index, count in enumerate(arrivals))
    zeros = (f"@p st.shared.u32 [$1 + {8 * (len(arrivals) + index)}], 0;" for index in range(counters))
    fences = "fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;"
    return "".join([_ELECTED.value, *each, *zeros, fences])


@gluon.jit
def init(first: gl.tensor, ARRIVALS: gl.constexpr, COUNTERS: gl.constexpr = 0) -> None:
    """A row of barriers and then of counters, once for the warp. With a lane for each, it takes ten times as long."""
    _run(_init_text(ARRIVALS, COUNTERS), (first,))


@gluon.jit
def wait(barrier: gl.tensor, parity: gl.tensor) -> None:
    _run(
        ".reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @!p bra.uni again;",
        (barrier, parity),
    )


@gluon.jit
def arrive(barrier: gl.tensor, wanted: gl.tensor, SPACE: gl.constexpr) -> None:
    """Once for each lane that wants to. The barrier lies in this "cta" or in the "cluster"."""
    TEXT: gl.constexpr = _text(
        ".reg .pred p; setp.ne.s32 p, $2, 0; @p mbarrier.arrive.shared::", SPACE, ".b64 _, [$1];"
    )
    _run(TEXT, (barrier, wanted.to(gl.int32)))


@gluon.jit
def arrives_last(barrier: gl.tensor, counter: gl.tensor, WARPS: gl.constexpr) -> gl.tensor:
    """Arrives once for the warp, and tells whether it is the last of so many. The counter then starts again."""
    TEXT: gl.constexpr = _text(
        _ELECTED,
        ".reg .b32 before; mov.b32 before, 0; @p mbarrier.arrive.shared::cta.b64 _, [$1];",
        "@p atom.relaxed.cta.shared.inc.u32 before, [$2], $3;",
        "setp.eq.u32 p, before, $3; vote.sync.any.pred p, p, -1; selp.b32 $0, 1, 0, p;",
    )
    return _run(TEXT, (barrier, counter, gl.to_tensor(WARPS - 1))) != 0


@gluon.jit
def expect(barrier: gl.tensor, BYTES: gl.constexpr) -> None:
    """Arrives once for the warp."""
    _run(_text(_ELECTED, "@p mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], ", BYTES, ";"), (barrier,))


@gluon.constexpr_function
def _with_map(descriptor: str) -> str:
    return f"{_ELECTED.value} .reg .b64 map; mov.b64 map, {descriptor}; cvta.param.u64 map, map;"


@gluon.constexpr_function
def _load_text(descriptor: str, rank: int, blocks: int, last_use: bool) -> str:
    corner = ", ".join(f"${axis}" for axis in range(rank, 0, -1))
    modifiers = ".multicast::cluster" * (blocks > 1) + ".L2::cache_hint" * last_use
    operands = ", ranks" * (blocks > 1) + f", {_EVICT_FIRST}" * last_use
    return f"""{_with_map(descriptor)} .reg .b16 ranks; mov.b16 ranks, {2**blocks - 1};
        @p cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes{modifiers}
            [${rank + 1}], [map, {{{corner}}}], [${rank + 2}]{operands};"""


@gluon.jit
def load(
    DESCRIPTOR: gl.constexpr,
    corner: gl.tuple,
    place: gl.tensor,
    barrier: gl.tensor,
    BLOCKS: gl.constexpr = 1,
    LAST_USE: gl.constexpr = False,
) -> None:
    """One box of a tensor, once for the warp: to this block alone, or to all BLOCKS of its cluster.

    DESCRIPTOR is the name that the kernel's parameter has in PTX. With LAST_USE, L2 gives up these lines first.
    """
    _run(_load_text(DESCRIPTOR, len(corner), BLOCKS, LAST_USE), corner + (place, barrier))  # noqa: RUF005


@gluon.jit
def prefetch_descriptor(DESCRIPTOR: gl.constexpr) -> None:
    _run(_text(_with_map(DESCRIPTOR), "@p prefetch.tensormap [map];"), ())


@gluon.jit
def prefetch(address: gl.tensor, size: gl.tensor) -> None:
    """To L2, for each lane. Both are multiples of 16 bytes."""
    TEXT: gl.constexpr = "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }"
    gl.inline_asm_elementwise(TEXT, "=r,l,r", [address, size], gl.int32, False, 1)


@gluon.jit
def write(values: gl.tensor, places: gl.tensor) -> None:
    """Stores FP32 values, two neighbours at a time."""
    gl.inline_asm_elementwise("st.shared.v2.f32 [$4], {$2, $3};", "=r,=r,f,f,r,r", [values, places], gl.int32, False, 2)


@gluon.jit
def read(places: gl.tensor) -> gl.tensor:
    """Loads FP32 values, four neighbours at a time."""
    TEXT: gl.constexpr = "ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];"
    return gl.inline_asm_elementwise(TEXT, "=f,=f,=f,=f,r,r,r,r", [places], gl.float32, False, 4)


@gluon.jit
def write_halves(values: gl.tensor, places: gl.tensor) -> None:
    """Stores FP16 values, two neighbours at a time."""
    gl.inline_asm_elementwise("st.shared.b32 [$2], $1;", "=r,r,r,r", [values, places], gl.int16, False, 2)


@gluon.jit
def read_halves(places: gl.tensor) -> gl.tensor:
    """Loads FP16 values, each on its own."""
    return gl.inline_asm_elementwise("ld.shared.b16 $0, [$1];", "=h,r", [places], gl.float16, False, 1)


@gluon.jit
def publish() -> None:
    """Any one lane may then hand on what the warp wrote, by a barrier or by `send`."""
    _run("fence.proxy.async.shared::cta; bar.warp.sync -1;", ())


@gluon.jit
def send(source: gl.tensor, target: gl.tensor, barrier: gl.tensor, BYTES: gl.constexpr) -> None:
    """Copies to another block, once for the warp. The bytes count towards the barrier there."""
    TEXT: gl.constexpr = _text(
        _ELECTED,
        "@p cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [$2], [$1], $4, [$3];",
    )
    _run(TEXT, (source, target, barrier, gl.to_tensor(BYTES)))


@gluon.constexpr_function
def _product_text(
    rows: int, chunks: int, pieces: int, each: int, kind: str, slabs: int, slab_bytes: int, first: bool
) -> str:
    """The operands are `each` registers of every chunk, twice, and then as many copies of each scalar.

    An instruction takes 64 rows, and one of so many `pieces` of the chunks.
    """
    a, b = (f"${(2 * chunks + index) * each}" for index in range(2))
    form, flags = _WGMMA[kind]
    blocks, row_bytes, together = rows // constants.WGMMA_ROWS, ROW_BYTES.value, chunks // pieces
    assert together * pieces == chunks
    # A matrix descriptor's upper half: the distance between groups of eight rows, and the swizzle.
    upper, columns = 8 * row_bytes // 16 | 1 << 30, 2 * together * each // blocks
    text = "{ .reg .b32 t; .reg .b64 a, b; wgmma.fence.sync.aligned;"
    steps = (slab * slab_bytes + column for slab in range(slabs) for column in range(0, row_bytes, 32))
    for at, piece in ((at, piece) for at in steps for piece in range(pieces)):
        text += f"add.s32 t, {b}, {(at + piece * columns * row_bytes) // 16}; mov.b64 b, {{t, {upper}}};"
        for block in range(blocks):
            own = range(block * each // blocks, (block + 1) * each // blocks)
            some = range(piece * together, (piece + 1) * together)
            totals = ", ".join(f"${chunk * each + index}" for chunk in some for index in own)
            start = at + block * constants.WGMMA_ROWS * row_bytes
            text += f"""add.s32 t, {a}, {start // 16}; mov.b64 a, {{t, {upper}}};
                wgmma.mma_async.sync.aligned.m64n{columns}{form}
                    {{{totals}}}, a, b, {int(at > 0 or not first)}{flags};"""
    return text + "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1; }"


@gluon.constexpr_function
def _in_place(count: int, is_integer: bool, others: int) -> str:
    return ",".join(["=r" if is_integer else "=f"] * count + list(map(str, range(count))) + ["r"] * others)


@gluon.constexpr_function
def repeated(value: object, count: int) -> tuple:
    return (value,) * count


@gluon.jit
def update(TEXT: gl.constexpr, totals: gl.tuple, scalars: gl.tuple) -> gl.tuple:
    TYPE: gl.constexpr = totals[0].dtype
    EACH: gl.constexpr = totals[0].numel // 128
    CONSTRAINTS: gl.constexpr = _in_place(len(totals) * EACH, TYPE.is_int(), len(scalars) * EACH)
    return gl.inline_asm_elementwise(TEXT, CONSTRAINTS, totals + scalars, repeated(TYPE, len(totals)), False, EACH)


@gluon.jit
def product(totals: gl.tuple, a: gl.tensor, b: gl.tensor, FIRST: gl.constexpr, GEMM: gl.constexpr) -> gl.tuple:
    """Starts a @ b.T for one stage of the ring, and waits for the product before it.

    `totals` is the accumulator in chunks of columns. Nothing may read them until `finish_products`.
    The FIRST product replaces them, so their values need never be set.
    """
    TEXT: gl.constexpr = _product_text(
        totals[0].shape[0],
        len(totals),
        GEMM.tile.pieces,
        totals[0].numel // 128,
        GEMM.x_type,
        GEMM.slabs,
        GEMM.slab_bytes,
        FIRST,
    )
    return update(TEXT, totals, (a >> 4 & 0x3FFF, b >> 4 & 0x3FFF))


@gluon.jit
def finish_products(totals: gl.tuple) -> gl.tuple:
    return update("wgmma.wait_group.sync.aligned 0;", totals, ())
