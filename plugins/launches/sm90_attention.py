"""Launches of kernels/sm90/attention.py and disentangled.py."""

from dataclasses import replace
from typing import NamedTuple

from pipeline.plugins.architecture import Architecture
from pipeline.plugins.constants import TERMS_PITCH, WGMMA_ROWS
from pipeline.plugins.kernels.configs import AttentionParts, Sm90Attention
from pipeline.plugins.launches.call import Call, only
from pipeline.plugins.ops import MAX_SEQUENCE
from pipeline.plugins.plan import ALWAYS, PROCESSORS, Buffer, Expr, Launch, Place, Tiles, scratch


class Shape(NamedTuple):
    """Of a block. configs.Sm90Attention describes the first three."""

    bands: int
    keys: int
    stages: int = 2
    registers: int | None = None  # for each thread, so that the warpgroups fill a multiprocessor


_NARROW, _WIDE = Shape(1, 64), Shape(1, 128, 3)
# For a full GPU, by head size: the shape for sequences longer than so many tokens. Larger blocks load less, but idle
# more at a sequence's end, and leave fewer others to hide their start.
SHAPES = {
    64: {384: Shape(2, 128, registers=128)},
    128: {0: Shape(2, 64, registers=128), 1536: Shape(3, 128, registers=168)},
    256: {0: Shape(2, 64)},
}
_MOST_NARROW_BLOCKS = {128: 2, 256: 1}  # on a multiprocessor, before the GPU counts as full. Smaller heads have 4.


def clipping(buffer: Buffer, *block: int) -> Tiles:
    """The descriptor that the kernel's module describes."""
    before = replace(buffer, offset=Expr.of(buffer.offset) - MAX_SEQUENCE * buffer.width * buffer.dtype.itemsize)
    return Tiles(before, (buffer.rows + 1, MAX_SEQUENCE, buffer.width), (buffer.width, buffer.width, 1), (1, *block))


def _launch(call: Call, parts: AttentionParts, follows_own_kernel: bool, shape: Shape) -> Launch:
    qkv, described = call.inputs["qkv"], call.attention
    batch, sequence = map(Expr.of, qkv.shape[:2])
    config = Sm90Attention(
        heads=described.heads,
        head_size=described.head_size,
        scale=described.scale,
        clip_rows=MAX_SEQUENCE,
        bands=shape.bands,
        keys=shape.keys,
        stages=shape.stages,
        follows_own_kernel=follows_own_kernel,
        parts=parts,
    )
    arguments = {
        **call.buffers("layout"),
        "queries": clipping(qkv, WGMMA_ROWS, described.head_size),
        "keys_and_values": clipping(qkv, shape.keys, described.head_size),
        "y": clipping(call.y, WGMMA_ROWS, described.head_size),
        "y_scale": call.scale_for(call.y),
        "sequence": sequence,
        "ATTENTION": config,
    }
    blocks = batch * (sequence.ceil_div(WGMMA_ROWS) * parts.group).ceil_div(shape.bands) * described.kv_heads
    # The compiler counts no memory for the last of several warpgroups, which in a GEMM is the producer.
    head = max(shape.bands - 1, 1) * config.slot_bytes
    tail = config.slots * config.slot_bytes - head + 8 * (config.slots + 2 * shape.stages)
    return Launch(
        "sm90.attention.attend",
        blocks,
        arguments,
        registers=shape.registers,
        warpgroups=shape.bands,
        head=head,
        tail=tail,
    )


def _evenly(launch: Launch, sharing: int, target: Architecture) -> Launch:
    """Takes so much shared memory that no more blocks than this fit on a multiprocessor.

    Otherwise the first multiprocessors that the kernel before leaves would get all the blocks.
    """
    return replace(launch, tail=max(launch.tail, target.shared_bytes // (sharing + 1) - (launch.head or 0)))


def _shapes_by_length(call: Call, parts: AttentionParts) -> dict[int, Shape]:
    """Under a window, blocks have few keys however long the sequence is."""
    longest = call.max_sequence
    if parts.reach_back is not None and parts.reach_ahead is not None:
        longest = min(longest, parts.reach_back + parts.reach_ahead + 1)
    shapes = {0: _NARROW, **SHAPES.get(call.attention.head_size, {})}
    return {length: shape for length, shape in shapes.items() if length < longest}


def launches(call: Call, parts: AttentionParts, follows_own_kernel: bool) -> list[Launch]:
    """While blocks are few, each takes more keys at a time. When they are many, more should share a processor."""
    size, sequence = call.attention.head_size, Expr.of(call.y.shape[1])
    narrow, most = _launch(call, parts, follows_own_kernel, _NARROW), _MOST_NARROW_BLOCKS.get(size, 4)
    sharing = narrow.grid.ceil_div(PROCESSORS)

    def spread(launch: Launch, most: int) -> list[Launch]:
        return [replace(_evenly(launch, n, call.target), when=sharing.equals(n)) for n in range(1, most + 1)]

    few = spread(narrow, most)
    if size <= 64:
        is_wide = (sharing <= 2) & (sequence > WGMMA_ROWS)
        few = [*only(is_wide, spread(_launch(call, parts, follows_own_kernel, _WIDE), 2)), *only(~is_wide, few)]
    many, is_left = [], ALWAYS
    for length, shape in reversed(_shapes_by_length(call, parts).items()):
        many.append(replace(_launch(call, parts, follows_own_kernel, shape), when=is_left & (sequence > length)))
        is_left = sequence <= length
    return [*few, *only(sharing > most, many)]


def disentangled(call: Call, buckets: dict[str, object]) -> list[Launch]:
    """For the sequences with no padding between tokens. `buckets` is the operands that give a distance's rows."""
    qkv, size, tile = call.inputs["qkv"], call.attention.head_size, WGMMA_ROWS
    reach = Expr.of(qkv.shape[1]).ceil_div(tile) * tile
    after = qkv if qkv.place is Place.WORKSPACE else None
    by_distance = scratch(qkv.dtype, reach * (2 * call.attention.heads), 2 * size, after=after)
    sizes = {"by_distance": by_distance, "reach": reach, "SIZE": size, "TILE": tile // 4}
    spreading = Launch("portable.disentangled.spread_by_distance", by_distance.rows // (tile // 4), buckets | sizes)
    plain = _launch(call, AttentionParts(), False, _NARROW)
    arguments = {**plain.arguments, "by_distance": Tiles.of_rows(by_distance, tile, size)}
    return [spreading, Launch("sm90.disentangled.attend", plain.grid, arguments, tail=2 * tile * TERMS_PITCH)]
