"""The step of a QKV projection's epilogue that prepares Q and K: see common/heads.py.

GEMM is a configs.Sm90Gemm. Its tiles hold whole heads, and a head is one or more chunks.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pipeline.plugins.kernels.common.packing import clamp
from pipeline.plugins.kernels.sm90 import epilogue, hopper, ptx


@gluon.constexpr_function
def _pairs_layout(rows: int, channels: int, low_bit: int, high_bit: int) -> object:
    """Of pairs of channels, in an accumulator's rows. The four lanes of a row differ in these bits of a pair's number.

    In an accumulator they are 0 and 1, but such narrow loads would take the bandwidth that the products need.
    """
    columns = [[0, 1 << bit] for bit in range(channels.bit_length() - 2)]
    lanes = [columns[low_bit], columns[high_bit]]
    registers = [column for column in columns if column not in lanes] + [[8, 0]] + [[64, 0]] * (rows > 64)
    warps = [[16, 0], [32, 0]]
    return gl.DistributedLinearLayout(registers, [*lanes, [1, 0], [2, 0], [4, 0]], warps, [], [rows, channels // 2])


@gluon.jit
def fetch_positions(positions: gl.tensor, m: gl.tensor, rows: gl.tensor, GEMM: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = _pairs_layout(GEMM.tile.own_rows, GEMM.chunk, 2, 3)
    row = m + gl.arange(0, GEMM.tile.own_rows, gl.SliceLayout(1, LAYOUT))[:, None]
    return gl.load(positions + row, row < rows, 0)


@gluon.jit
def fetch_turns(rotary: gl.tensor, position: gl.tensor, GEMM: gl.constexpr) -> gl.tuple:
    """Asks for the rotary table's rows, for each chunk of a head. A row past the last token has any position."""
    channel = gl.arange(0, GEMM.chunk // 2, gl.SliceLayout(0, position.type.layout))[None, :]
    row = clamp(position, GEMM.epilogue.heads.positions - 1) * (GEMM.epilogue.heads.size // 2)
    first = rotary.to(gl.pointer_type(gl.uint32)) + row + channel
    turns = ()
    for chunk in gl.static_range(GEMM.epilogue.heads.size // GEMM.chunk):
        turns += (gl.load(first + chunk * (GEMM.chunk // 2)),)
    return turns


@gluon.jit
def spread_turns(fetched: gl.tuple, GEMM: gl.constexpr) -> gl.tuple:
    """Waits for them, and hands each to the thread that has its channels."""
    turns = ()
    for chunk in gl.static_range(len(fetched)):
        # A bit at a time, or the compiler would go through shared memory.
        halfway = gl.convert_layout(fetched[chunk], _pairs_layout(GEMM.tile.own_rows, GEMM.chunk, 0, 3))
        turns += (gl.convert_layout(halfway, _pairs_layout(GEMM.tile.own_rows, GEMM.chunk, 0, 1)),)
    return turns


@gluon.constexpr_function
def _turn_text(is_bf16: bool) -> str:
    kind = "bf16" if is_bf16 else "f16"
    return f"""{{ .reg .b16 cos16, sin16; .reg .f32 cos, sin, a, b; mov.b32 {{cos16, sin16}}, $3;
        cvt.f32.{kind} cos, cos16; cvt.f32.{kind} sin, sin16;
        mul.f32 a, $2, sin; neg.f32 a, a; fma.rn.f32 a, $1, cos, a; mul.f32 b, $1, sin; fma.rn.f32 b, $2, cos, b;
        cvt.rn.{kind}x2.f32 $0, b, a; }}"""


@gluon.jit
def _turned(values: gl.tensor, turns: gl.tensor, TYPE: gl.constexpr) -> gl.tensor:
    """In PTX, since Gluon would unpack all cosines and sines at once, and run out of registers."""
    twice = gl.convert_layout(gl.join(turns, turns).reshape(values.shape), values.type.layout, assert_trivial=True)
    TEXT: gl.constexpr = _turn_text(TYPE.is_bf16())
    return gl.inline_asm_elementwise(TEXT, "=r,f,f,r,r", [values, twice], ptx.repeated(TYPE, 1), True, 2)[0]


@gluon.jit
def _prepared(
    head: gl.tuple, turns: gl.tuple, vectors: gl.tuple, FIRST: gl.constexpr, TYPE: gl.constexpr, GEMM: gl.constexpr
) -> gl.tuple:
    HEADS: gl.constexpr = GEMM.epilogue.heads
    if HEADS.epsilon > 0:
        squares = hopper.sums_by_lane(head[0] * head[0])
        for chunk in gl.static_range(1, len(head)):
            squares += hopper.sums_by_lane(head[chunk] * head[chunk])
        gain = hopper.by_row(gl.rsqrt(gl.sum(squares, 1) * (1.0 / HEADS.size) + HEADS.epsilon), head[0])
    chunks = ()
    for chunk in gl.static_range(len(head)):
        values = head[chunk]
        if HEADS.epsilon > 0:
            values = values * gain * epilogue.columns_of(vectors, "head_gamma", FIRST + chunk, GEMM)
        chunks += (_turned(values, turns[chunk], TYPE) if HEADS.positions > 0 else values.to(TYPE),)
    return chunks


@gluon.jit
def finished_head(
    products: gl.tuple,
    gain: gl.tensor,
    turns: gl.tuple,
    vectors: gl.tuple,
    n: gl.tensor,
    FIRST: gl.constexpr,
    TYPE: gl.constexpr,
    GEMM: gl.constexpr,
) -> gl.tuple:
    """The chunks of the head that starts with that one, in a tile that starts at column n."""
    head = ()
    for chunk in gl.static_range(FIRST, FIRST + GEMM.epilogue.heads.size // GEMM.chunk):
        head += (epilogue.linear(products[chunk], gain, vectors, chunk, GEMM),)
    if epilogue.place_in_group(n + FIRST * GEMM.chunk, GEMM) <= GEMM.epilogue.heads.group:
        stored = _prepared(head, turns, vectors, FIRST, TYPE, GEMM)
    else:
        stored = ()
        for chunk in gl.static_range(len(head)):
            stored += (head[chunk].to(TYPE),)
    return stored
