"""Steps of attention on sm_90 that take fewer instructions in PTX than Gluon gives them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pipeline.plugins.kernels.sm90 import hopper
from pipeline.plugins.kernels.sm90.ptx import lane, update


@gluon.constexpr_function
def _scrub_text(is_bf16: bool) -> str:
    pair = "bf16x2" if is_bf16 else "f16x2"
    return f"{{ .reg .b32 m; set.eq.u32.{pair} m, $1, $1; and.b32 m, m, $2; and.b32 $0, m, $1; }}"


@gluon.jit
def numbers_or_zeros(values: gl.tensor, wanted: gl.tensor) -> gl.tensor:
    """Clears NaN, and the rows that are not wanted, two 16-bit values at a time."""
    return gl.inline_asm_elementwise(
        _scrub_text(values.dtype.is_bf16()), "=r,r,r,r", [values, -wanted.to(gl.int32)], values.dtype, True, 2
    )


@gluon.constexpr_function
def _mask_text(each: int, columns: int) -> str:
    """Row by row, so that the assembler turns seven bits into conditions with one instruction."""
    text = "{ .reg .pred p; .reg .b32 t;"
    for row in (block + 2 * half for block in range(0, each, columns // 2) for half in range(2)):
        for bit in range(columns // 4):
            score = row + bit // 2 * 4 + bit % 2
            text += f"""and.b32 t, ${2 * each + row}, {1 << bit}; setp.ne.b32 p, t, 0;
                selp.f32 ${score}, ${score}, 0fFF800000, p;"""
    return text + "}"


@gluon.jit
def _own_columns_before(column: gl.tensor) -> gl.tensor:
    return 2 * (column >> 3) + gl.minimum(gl.maximum((column & 7) - 2 * (lane() & 3), 0), 2)


@gluon.jit
def masked(scores: gl.tensor, first: gl.tensor, end: gl.tensor) -> gl.tensor:
    """An accumulator of up to 128 columns, with minus infinity outside each row's range."""
    start = _own_columns_before(first)
    operands = [start, _own_columns_before(end) - start]
    bits = gl.inline_asm_elementwise("bmsk.clamp.b32 $0, $1, $2;", "=r,r,r", operands, gl.int32, True, 1)
    return update(_mask_text(scores.numel // 128, scores.shape[1]), (scores,), (bits,))[0]


@gluon.jit
def normalised(mixed: gl.tensor, weight: gl.tensor) -> gl.tensor:
    """Divides each row by its weight. A sequence with no key gives zeros."""
    operands = [gl.where(weight == 0, 1.0, weight)]
    share = gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", operands, gl.float32, True, 1)
    return mixed * hopper.by_row(share, mixed)
