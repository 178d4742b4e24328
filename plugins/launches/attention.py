"""Launches of attention, alone or after its QKV projection."""

from dataclasses import replace

from pipeline.plugins.dtypes import FLOAT8, FLOAT16
from pipeline.plugins.launches import gemm
from pipeline.plugins.launches.call import Call, only
from pipeline.plugins.launches.hopper_gemm import ring_arguments, ring_config
from pipeline.plugins.launches.tiles import Tile, slots_for
from pipeline.plugins.launches.tokens import FEWEST_GROUPED_ROWS, GROUP_TOKENS, may_group
from pipeline.plugins.ops import MAX_SEQUENCE
from pipeline.plugins.plan import PROCESSORS, Buffer, Expr, Launch, Tiles, next_power_of_two, scratch

_QUERIES = 64


def _clipping(buffer: Buffer, reach: int, *block: int) -> Tiles:
    """The descriptor that kernels/hopper_attention.py describes."""
    before = replace(buffer, offset=Expr.of(buffer.offset) - reach * buffer.width * buffer.dtype.itemsize)
    return Tiles(before, (buffer.rows + 1, reach, buffer.width), (buffer.width, buffer.width, 1), (1, *block))


def _hopper(call: Call, size: int, follows_own_kernel: bool, keys: int, stages: int) -> Launch:
    qkv, heads = call.inputs["qkv"], call.attributes["num_heads"]
    batch, sequence = map(Expr.of, qkv.shape[:2])
    reach = MAX_SEQUENCE
    config = {
        "heads": heads,
        "size": size,
        "scale": call.attributes["scale"],
        "queries": _QUERIES,
        "keys": keys,
        "stages": stages,
        "reach": reach,
        "follows_own_kernel": follows_own_kernel,
    }
    arguments = {
        **call.buffers("layout"),
        "queries": _clipping(qkv, reach, _QUERIES, size),
        "keys_and_values": _clipping(qkv, reach, keys, size),
        "y": _clipping(call.y, reach, _QUERIES, size),
        "y_scale": call.scale_for(call.y),
        "sequence": sequence,
        "C": config,
    }
    grid = batch * sequence.ceil_div(_QUERIES) * heads
    return Launch("hopper_attention.attend", grid, arguments)


def _portable(call: Call, size: int) -> Launch:
    qkv, heads = call.inputs["qkv"], call.attributes["num_heads"]
    batch, sequence = map(Expr.of, qkv.shape[:2])
    keys = 64 if qkv.dtype.itemsize == 2 else 32
    arguments = {
        **call.buffers("qkv", "mask", "relative_bias", "layout"),
        "y": call.y,
        "y_scale": call.scale_for(call.y),
        "sequence": sequence,
        "HEADS": heads,
        "SIZE": size,
        "SCALE": call.attributes["scale"],
        "DISTANCES": call.inputs["relative_bias"].width if "relative_bias" in call.inputs else 0,
        "QUERIES": keys,
        "KEYS": keys,
        "BLOCK": max(next_power_of_two(size), 16),
    }
    return Launch("attention.attend", batch * sequence.ceil_div(keys) * heads, arguments, 4, 2)


def _suits_hopper(call: Call) -> bool:
    plain = not {"mask", "relative_bias"} & set(call.inputs) and call.attributes["scale"] > 0
    return call.target.is_hopper and plain and call.y.dtype.itemsize <= 2 and _head_size(call) in (16, 32, 64)


def _head_size(call: Call) -> int:
    return call.y.width // call.attributes["num_heads"]


def attention(call: Call, follows_own_kernel: bool = False) -> list[Launch]:
    size = _head_size(call)
    if _suits_hopper(call):
        # While blocks are few, each takes more keys at a time. When they are many, more should share a processor.
        few, some, many = (_hopper(call, size, follows_own_kernel, *shape) for shape in ((128, 3), (64, 3), (64, 2)))
        is_few = (many.grid <= PROCESSORS * 2) & (Expr.of(call.y.shape[1]) > _QUERIES)
        is_many = many.grid > PROCESSORS * 3
        return [replace(few, when=is_few), replace(some, when=~is_few & ~is_many), replace(many, when=is_many)]
    return [_portable(call, size)]


def _in_one_kernel(call: Call) -> Launch | None:
    """For many short sequences with small heads. With heads of 64, the two kernels are as fast, or faster."""
    x, size, tile = call.inputs["x"], _head_size(call), Tile(GROUP_TOKENS, 192, 64, 3, hopper=True)
    fits = _suits_hopper(call) and size <= 32 and call.y.width % 64 == 0 and x.width % 8 == 0
    if (
        not fits
        or FLOAT8 in (x.dtype, call.y.dtype)
        or "layout" not in call.inputs
        or call.max_rows <= FEWEST_GROUPED_ROWS
    ):
        return None
    batch, sequence = map(Expr.of, x.shape[:2])
    config = {
        **ring_config(call, tile, 1, backwards=True, grouped=True),
        "size": size,
        "scale": call.attributes["scale"],
        "reach": MAX_SEQUENCE,
        "normalizes_x": "x" in call.statistics,
        "slots": slots_for(FEWEST_GROUPED_ROWS),
        "epsilon": call.attributes["epsilon"],
    }
    arguments = {
        **ring_arguments(call, tile, 1),
        "known": call.statistics.get("x"),
        "y": _clipping(call.y, MAX_SEQUENCE, GROUP_TOKENS, size),
        "batch": batch,
        "sequence": sequence,
        "C": config,
    }
    return Launch("hopper_qkv_attention.attend", PROCESSORS, arguments, when=may_group(batch, sequence))


def fc_attention(call: Call) -> list[Launch]:
    x = call.inputs["x"]
    qkv, merged = (
        scratch(FLOAT16 if x.dtype == FLOAT8 else x.dtype, *x.shape[:2], 3 * call.y.width),
        _in_one_kernel(call),
    )
    apart = [*gemm.fc(call.changed(y=qkv)), *attention(call.changed(qkv=qkv), follows_own_kernel=True)]
    return [merged, *only(~merged.when, apart)] if merged else apart
