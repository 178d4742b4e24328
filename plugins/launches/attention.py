"""Launches of attention, alone or after its QKV projection."""

from dataclasses import replace
from typing import NamedTuple

from pipeline.plugins.constants import GROUP_TOKENS, ROW_BYTES
from pipeline.plugins.dtypes import FLOAT16
from pipeline.plugins.kernels.configs import AttentionParts, Heads, Tile, TileAttention
from pipeline.plugins.launches import gemm, sm90_attention, sm90_gemm
from pipeline.plugins.launches.call import Call, only
from pipeline.plugins.launches.epilogue import epilogue_of, linear_operands
from pipeline.plugins.launches.problem import SLOTS
from pipeline.plugins.launches.tokens import FEWEST_GROUPED_ROWS, may_group, positions_in
from pipeline.plugins.ops import MAX_SEQUENCE
from pipeline.plugins.plan import PROCESSORS, Buffer, Expr, Launch, next_power_of_two, scratch

_MERGED_COLUMNS, _FEWEST_MERGED_TILES = 192, 90
_PROJECTED_HEADS = (32, 64, 128, 256)  # the sizes that a GEMM's epilogue can prepare
_LEAST_EPSILON = 1e-30  # the zeros that fill a chunk of keys must not become NaN
_ENDLESS = 2**30  # a reach that still adds to a position in 32 bits
_PREPARED_ELEMENTS = 4096  # by a block of the kernel that prepares the keys
_MOST_PREPARED_IN_ATTENTION = 128  # tokens of a sequence: with more, too many blocks would prepare each key
_MOST_IN_SMALL_TILES = 256  # tokens of a sequence


class PortableTile(NamedTuple):
    queries: int
    keys: int
    warps: int = 4
    stages: int = 2


def _portable_operands(call: Call, parts: AttentionParts) -> dict[str, object]:
    described = call.attention
    return {
        **call.buffers("qkv", "mask", "relative_bias", "query_gamma", "key_gamma", "rotary", "layout"),
        "y": call.y,
        "y_scale": call.scale_for(call.y),
        "sequence": Expr.of(call.y.shape[1]),
        "HEADS": described.heads,
        "SIZE": described.head_size,
        "SCALE": described.scale,
        "PARTS": parts,
        "DISTANCES": call.inputs["relative_bias"].width if described.has_relative_bias else 0,
        "BLOCK": _block(call),
    }


def _blocks(call: Call, queries: int) -> Expr:
    batch, sequence = map(Expr.of, call.y.shape[:2])
    return batch * sequence.ceil_div(queries) * call.attention.heads


def _portable_tiles(call: Call, parts: AttentionParts) -> tuple[PortableTile, PortableTile]:
    """For few or short sequences, and for the rest."""
    block, has_window = _block(call), None not in (parts.reach_back, parts.reach_ahead)
    if call.inputs["qkv"].dtype.itemsize == 4:
        small = PortableTile(32, 32) if block <= 64 else PortableTile(16, 16, warps=8)
    elif block <= 64:
        small = PortableTile(64, 64)
    elif call.target.is_hopper and not parts.prepares_keys:
        small = PortableTile(64, 64, warps=block // 32)
        return small, small if has_window else PortableTile(128, 64, warps=8, stages=3 if block == 128 else 2)
    else:
        small = PortableTile(64, 32) if block == 128 else PortableTile(32, 32, warps=8)
    return small, small


def _portable(call: Call, parts: AttentionParts, follows_own_kernel: bool, tile: PortableTile) -> Launch:
    # BERT's attention keeps the plain loop, with which its speed was measured.
    is_bert = parts == AttentionParts() and _block(call) <= 64
    arguments = {
        **_portable_operands(call, parts),
        "FOLLOWS_OWN_KERNEL": follows_own_kernel and not is_bert,
        "ONLY_EDGES": _has_only_products(call) and not is_bert,
        "SCORE_CAP": call.attention.score_cap,
        "QUERIES": tile.queries,
        "KEYS": tile.keys,
    }
    return Launch("portable.attention.attend", _blocks(call, tile.queries), arguments, tile.warps, tile.stages)


def _disentangled(call: Call, parts: AttentionParts) -> list[Launch]:
    described, table = call.attention, call.inputs.get("position_keys") or call.inputs["position_queries"]
    buckets: dict[str, object] = {
        **call.buffers("distance_buckets", "position_keys", "position_queries"),
        "BUCKETED_DISTANCES": call.inputs["distance_buckets"].width,
        "BUCKETS": table.shape[1],
    }
    is_plain = parts == AttentionParts() and all(buckets.values()) and _has_only_products(call)
    suits_sm90 = is_plain and call.target.is_hopper and (table.dtype, described.head_size) == (FLOAT16, 64)
    head_bytes = _block(call) * table.dtype.itemsize
    tile = 16 if head_bytes > 128 or table.dtype.itemsize == 4 else 64 if call.target.is_hopper else 32
    arguments = {**_portable_operands(call, parts), **buckets, "ONLY_BROKEN": suits_sm90, "TILE": tile}
    portable = Launch("portable.disentangled.attend", _blocks(call, tile), arguments)
    return [*sm90_attention.disentangled(call, buckets), portable] if suits_sm90 else [portable]


def _prepare_keys(call: Call, parts: AttentionParts) -> Launch:
    described, rows = call.attention, _PREPARED_ELEMENTS // _block(call)
    batch, sequence = map(Expr.of, call.y.shape[:2])
    arguments = {
        **call.buffers("qkv", "key_gamma", "rotary", "layout"),
        "sequence": sequence,
        "KEY_HEADS": described.kv_heads,
        "SIZE": described.head_size,
        "PARTS": replace(parts, reach_back=None, reach_ahead=None),  # so that all layers share a binary
        "ROWS": rows,
        "BLOCK": _block(call),
    }
    return Launch("common.heads.prepare_keys", batch * (sequence * described.kv_heads).ceil_div(rows), arguments)


def _block(call: Call) -> int:
    """A head, as wide as a portable kernel holds it."""
    return max(next_power_of_two(call.attention.head_size), 16)


def _has_only_products(call: Call) -> bool:
    """Whether the scores are just those, times a positive scale."""
    described = call.attention
    return not (described.has_mask or described.has_relative_bias or described.score_cap) and described.scale > 0


def _suits_sm90(call: Call) -> bool:
    suits_tma = call.target.is_hopper and call.y.dtype.itemsize <= 2 and call.attention.head_size == _block(call)
    return suits_tma and _has_only_products(call) and not call.attention.has_position_terms


def _parts_of(call: Call) -> AttentionParts:
    described = call.attention
    back, ahead = (reach and min(reach, _ENDLESS) for reach in (described.reach_back, described.reach_ahead))
    prepares = described.has_rotary or described.has_head_norm
    return AttentionParts(
        group=described.group,
        reach_back=back,
        reach_ahead=ahead,
        positions=call.inputs["rotary"].rows.evaluate(()) if described.has_rotary else 0,
        epsilon=max(call.attributes["head_epsilon"], _LEAST_EPSILON) if described.has_head_norm else 0.0,
        prepares_queries=prepares,
        prepares_keys=prepares,
    )


def _attending(call: Call, parts: AttentionParts, follows_own_kernel: bool) -> list[Launch]:
    if call.attention.has_position_terms:
        return _disentangled(call, parts)
    if not _suits_sm90(call) or parts.prepares_queries:
        small, large = (_portable(call, parts, follows_own_kernel, tile) for tile in _portable_tiles(call, parts))
        is_large = (large.grid > PROCESSORS) & (Expr.of(call.y.shape[1]) > _MOST_IN_SMALL_TILES)
        return [small] if small == large else [replace(small, when=~is_large), replace(large, when=is_large)]
    return sm90_attention.launches(call, parts, follows_own_kernel)


def attention(call: Call) -> list[Launch]:
    return _attending(call, _parts_of(call), follows_own_kernel=False)


def _after_projection(call: Call) -> list[Launch]:
    """qkv is then the plugin's own, so its keys may be prepared in place."""
    parts = _parts_of(call)
    together = _attending(call, parts, follows_own_kernel=True)
    if not parts.prepares_keys or call.max_sequence <= _MOST_PREPARED_IN_ATTENTION:
        return together
    apart = [
        _prepare_keys(call, parts),
        *_attending(call, replace(parts, prepares_keys=False), follows_own_kernel=True),
    ]
    is_long = Expr.of(call.y.shape[1]) > _MOST_PREPARED_IN_ATTENTION
    return [*only(~is_long, together), *only(is_long, apart)]


def _projection_prepares(call: Call, projecting: Call) -> bool:
    """Whether its epilogue can normalise and turn the heads."""
    described, problem = call.attention, gemm.problem_of(projecting)
    can = problem.suits_sm90 and described.head_size in _PROJECTED_HEADS and "layout" in call.inputs
    return can and (described.has_rotary or described.has_head_norm)


def _prepared_by_projection(call: Call, qkv: Buffer) -> list[Launch]:
    parts = _parts_of(call)
    heads = Heads(call.attention.head_size, parts.group, parts.positions, parts.epsilon)
    positions = {"positions": positions_in(call.inputs["layout"], *qkv.shape[:2])} if heads.positions else {}
    projecting = replace(call.changed(y=qkv, **positions), heads=heads)
    left = {role: buffer for role, buffer in call.inputs.items() if role not in ("query_gamma", "key_gamma", "rotary")}
    attending = replace(call, inputs={**left, "qkv": qkv})
    return [*gemm.fc(projecting), *_attending(attending, _parts_of(attending), follows_own_kernel=True)]


def _in_one_kernel(call: Call, qkv: Buffer, slots: int) -> Launch:
    """The projection's result has the type of qkv, but is never stored there."""
    x, size = call.inputs["x"], call.attention.head_size
    stages = 4 if x.dtype.itemsize == call.y.dtype.itemsize == 2 else 3  # 8 bits need room for scales, or for y
    depth = ROW_BYTES // x.dtype.itemsize
    tile = Tile(GROUP_TOKENS, _MERGED_COLUMNS, depth, stages, sm90=True, cluster_m=2, ping_pong=True)
    epilogue = epilogue_of(call, slots, qkv)
    projection = replace(sm90_gemm.gemm_of(call, tile, epilogue), chunk=size, backwards=True, grouped=True)
    batch, sequence = map(Expr.of, x.shape[:2])
    arguments = {
        **linear_operands(call, epilogue, call.y),
        "y": sm90_attention.clipping(call.y, GROUP_TOKENS, size),
        "batch": batch,
        "sequence": sequence,
        "ATTENTION": TileAttention(heads=tile.n // (3 * size), scale=call.attributes["scale"], clip_rows=MAX_SEQUENCE),
    }
    blocks = batch.ceil_div(tile.cluster_m) * (tile.cluster_m * projection.tiles_n)
    return sm90_gemm.main_loop_launch("sm90.qkv_attention.attend", call, projection, blocks, arguments)


def fc_attention(call: Call) -> list[Launch]:
    """In one kernel where short sequences give enough tiles to keep the GPU busy."""
    x, width = call.inputs["x"], call.attention.projected_heads * call.attention.head_size
    qkv = scratch(FLOAT16 if x.dtype.itemsize == 1 else x.dtype, *x.shape[:2], width)
    projecting = call.changed(y=qkv)
    if _projection_prepares(call, projecting):
        return _prepared_by_projection(call, qkv)
    apart = [*gemm.fc(projecting), *_after_projection(call.changed(qkv=qkv))]
    across, rest = divmod(qkv.width, _MERGED_COLUMNS)
    suits = _suits_sm90(call) and _parts_of(call) == AttentionParts() and gemm.problem_of(projecting).suits_sm90
    if rest or _MERGED_COLUMNS % (3 * call.attention.head_size) or not suits or "layout" not in call.inputs:
        return apart
    least = max(_FEWEST_MERGED_TILES * GROUP_TOKENS // across, FEWEST_GROUPED_ROWS)
    merged = may_group(*map(Expr.of, x.shape[:2])) & (x.rows > least)
    launches = only(~merged, apart)
    for (after, most), slots in SLOTS.items():
        if max(after, least) < min(most, call.max_rows):
            launches += only(merged & (x.rows > after) & (x.rows <= most), [_in_one_kernel(call, qkv, slots)])
    return launches
