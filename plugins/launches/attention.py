"""Launches of attention, alone or after its QKV projection."""

from dataclasses import replace

from pipeline.plugins.architecture import Architecture
from pipeline.plugins.dtypes import FLOAT16
from pipeline.plugins.kernels.configs import Sm90Attention, Tile, TileAttention
from pipeline.plugins.kernels.constants import GROUP_TOKENS, ROW_BYTES
from pipeline.plugins.launches import gemm, sm90_gemm
from pipeline.plugins.launches.call import Call, only
from pipeline.plugins.launches.epilogue import epilogue_of, linear_operands
from pipeline.plugins.launches.problem import SLOTS
from pipeline.plugins.launches.tokens import FEWEST_GROUPED_ROWS, may_group
from pipeline.plugins.ops import MAX_SEQUENCE
from pipeline.plugins.plan import PROCESSORS, Buffer, Expr, Launch, Tiles, next_power_of_two, scratch

_QUERIES = 64
_MERGED_COLUMNS, _FEWEST_MERGED_TILES = 192, 90


def _clipping(buffer: Buffer, *block: int) -> Tiles:
    """The descriptor that kernels/sm90/attention.py describes."""
    before = replace(buffer, offset=Expr.of(buffer.offset) - MAX_SEQUENCE * buffer.width * buffer.dtype.itemsize)
    return Tiles(before, (buffer.rows + 1, MAX_SEQUENCE, buffer.width), (buffer.width, buffer.width, 1), (1, *block))


def _sm90(call: Call, follows_own_kernel: bool, keys: int, slots: int) -> Launch:
    qkv, heads, size = call.inputs["qkv"], call.attributes["num_heads"], _head_size(call)
    batch, sequence = map(Expr.of, qkv.shape[:2])
    config = Sm90Attention(
        heads=heads,
        head_size=size,
        scale=call.attributes["scale"],
        clip_rows=MAX_SEQUENCE,
        queries=_QUERIES,
        keys=keys,
        slots=slots,
        follows_own_kernel=follows_own_kernel,
    )
    arguments = {
        **call.buffers("layout"),
        "queries": _clipping(qkv, _QUERIES, size),
        "keys_and_values": _clipping(qkv, keys, size),
        "y": _clipping(call.y, _QUERIES, size),
        "y_scale": call.scale_for(call.y),
        "sequence": sequence,
        "ATTENTION": config,
    }
    grid = batch * sequence.ceil_div(_QUERIES) * heads
    room = (slots + 1) * config.slot_bytes
    return Launch("sm90.attention.attend", grid, arguments, head=room, tail=8 * (slots + 1))


def _evenly(launch: Launch, sharing: int, target: Architecture) -> Launch:
    """Takes so much shared memory that no more blocks than this fit on a multiprocessor.

    Otherwise the first multiprocessors that the kernel before leaves would get all the blocks.
    """
    return replace(launch, tail=max(launch.tail, target.shared_bytes // (sharing + 1) - (launch.head or 0)))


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
    return Launch("portable.attention.attend", batch * sequence.ceil_div(keys) * heads, arguments, 4, 2)


def _suits_sm90(call: Call) -> bool:
    plain = not {"mask", "relative_bias"} & set(call.inputs) and call.attributes["scale"] > 0
    return call.target.is_hopper and plain and call.y.dtype.itemsize <= 2 and _head_size(call) in (16, 32, 64)


def _head_size(call: Call) -> int:
    return call.y.width // call.attributes["num_heads"]


def attention(call: Call, follows_own_kernel: bool = False) -> list[Launch]:
    if not _suits_sm90(call):
        return [_portable(call, _head_size(call))]
    # While blocks are few, each takes more keys at a time. When they are many, more should share a processor.
    wide, narrow = _sm90(call, follows_own_kernel, 128, 6), _sm90(call, follows_own_kernel, 64, 4)
    sharing = narrow.grid.ceil_div(PROCESSORS)
    is_wide = (sharing <= 2) & (Expr.of(call.y.shape[1]) > _QUERIES)
    return [
        *only(is_wide, (replace(_evenly(wide, n, call.target), when=sharing.equals(n)) for n in (1, 2))),
        *only(~is_wide, (replace(_evenly(narrow, n, call.target), when=sharing.equals(n)) for n in (1, 2, 3, 4))),
        replace(narrow, when=sharing > 4),
    ]


def _in_one_kernel(call: Call, qkv: Buffer, slots: int) -> Launch:
    """The projection's result has the type of qkv, but is never stored there."""
    x, size = call.inputs["x"], _head_size(call)
    stages = 4 if x.dtype.itemsize == call.y.dtype.itemsize == 2 else 3  # 8 bits need room for scales, or for y
    depth = ROW_BYTES // x.dtype.itemsize
    tile = Tile(GROUP_TOKENS, _MERGED_COLUMNS, depth, stages, sm90=True, cluster_m=2, ping_pong=True)
    epilogue = epilogue_of(call, slots, qkv)
    projection = replace(sm90_gemm.gemm_of(call, tile, epilogue), chunk=size, backwards=True, grouped=True)
    batch, sequence = map(Expr.of, x.shape[:2])
    arguments = {
        **linear_operands(call, epilogue, call.y),
        "y": _clipping(call.y, GROUP_TOKENS, size),
        "batch": batch,
        "sequence": sequence,
        "ATTENTION": TileAttention(heads=tile.n // (3 * size), scale=call.attributes["scale"], clip_rows=MAX_SEQUENCE),
    }
    blocks = batch.ceil_div(tile.cluster_m) * (tile.cluster_m * projection.tiles_n)
    return sm90_gemm.main_loop_launch("sm90.qkv_attention.attend", call, projection, blocks, arguments)


def fc_attention(call: Call) -> list[Launch]:
    """In one kernel where short sequences give enough tiles to keep the GPU busy."""
    x = call.inputs["x"]
    qkv = scratch(FLOAT16 if x.dtype.itemsize == 1 else x.dtype, *x.shape[:2], 3 * call.y.width)
    projecting = call.changed(y=qkv)
    apart = [*gemm.fc(projecting), *attention(call.changed(qkv=qkv), follows_own_kernel=True)]
    across, rest = divmod(qkv.width, _MERGED_COLUMNS)
    if rest or not _suits_sm90(call) or not gemm.problem_of(projecting).suits_sm90 or "layout" not in call.inputs:
        return apart
    least = max(_FEWEST_MERGED_TILES * GROUP_TOKENS // across, FEWEST_GROUPED_ROWS)
    merged = may_group(*map(Expr.of, x.shape[:2])) & (x.rows > least)
    launches = only(~merged, apart)
    for (after, most), slots in SLOTS.items():
        if max(after, least) < min(most, call.max_rows):
            launches += only(merged & (x.rows > after) & (x.rows <= most), [_in_one_kernel(call, qkv, slots)])
    return launches
