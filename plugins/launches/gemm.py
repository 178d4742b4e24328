"""Launches of FC, alone or before a LayerNorm: a tile size for each range of row counts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pipeline.plugins.dtypes import FLOAT32
from pipeline.plugins.launches import tokens
from pipeline.plugins.launches.call import Call, only
from pipeline.plugins.plan import PROCESSORS, Buffer, Expr, Launch, Tiles, next_power_of_two, scratch


@dataclass(frozen=True)
class Tile:
    m: int
    n: int
    k: int
    warps: int
    stages: int
    parts: int = 1  # of the depth
    persistent: bool = False


def choose_tile(call: Call, rows: int, may_split: bool) -> Tile:
    """The largest tile that still gives most multiprocessors one."""
    (n, k), itemsize = call.inputs["kernel"].shape, call.inputs["x"].dtype.itemsize
    assert isinstance(n, int) and isinstance(k, int)
    if itemsize == 4:
        return Tile(64, 64 if rows > 256 else 16, 16, 4, 3)
    sizes = [(128, 256), (128, 128), (64, 128), (64, 64), (64, 32), (64, 16)]
    if call.target.features != 90:
        del sizes[0]
    sizes = [(tile_m, tile_n) for tile_m, tile_n in sizes if tile_n <= max(next_power_of_two(n), 16)]
    for tile_m, tile_n in sizes:
        tiles = -(-rows // tile_m) * -(-n // tile_n)
        parts = max(
            p for p in (1, 2, 3) if p == 1 or (may_split and k >= 512 * p and tiles * p <= 132 and tile_m < 128)
        )
        if tiles * parts >= (250 if tile_n == 256 else 90):
            break
    tile_k = 128 if tile_m + tile_n <= 128 else 64
    stored = tile_m * tile_n * 2 if tile_m == 128 else 0
    budget = (call.target.shared_bytes - 2048 - stored) // (1 if tile_m == 128 else 2)
    stages = min(max(budget // ((tile_m + tile_n) * tile_k * 2), 2), 5)
    return Tile(tile_m, tile_n, tile_k, 8 if tile_m == 128 else 4, stages, parts, tile_m == 128)


def _ranges(call: Call, may_split: bool) -> Iterator[tuple[Tile, int, Expr]]:
    """Each tile, the most rows that it serves, and the condition under which it does."""
    bounds = [bound for bound in (64, 128, 256, 384, 512, 1024, 2048, 4096, 8192) if bound < call.max_rows]
    bounds.append(call.max_rows)
    tiles = [choose_tile(call, bound, may_split) for bound in bounds]
    rows, least = call.y.rows, 0
    for tile, following, most in zip(tiles, [*tiles[1:], None], bounds, strict=True):
        if tile != following:
            yield tile, most, (rows > least) & (rows <= most) if following else rows > least
            least = most


def _launch(call: Call, tile: Tile, y: Buffer) -> Launch:
    x, kernel = call.inputs["x"], call.inputs["kernel"]
    n = kernel.shape[0]
    tma_load = call.target.has_tma and x.width * x.dtype.itemsize % 16 == 0
    tma_store = tma_load and tile.persistent and y.dtype.itemsize == 2 and y.width % 8 == 0
    arguments = {
        **call.buffers("bias", "layout"),
        "x": Tiles.of_rows(x, tile.m, tile.k) if tma_load else x,
        "kernel": Tiles.of_rows(kernel, tile.n, tile.k) if tma_load else kernel,
        "y": Tiles.of_rows(y, tile.m, tile.n) if tma_store else y,
        "rows": x.rows,
        "N": n,
        "K": x.width,
        "ACTIVATION": call.attributes.get("activation", "none"),
        "EXACT": x.dtype == FLOAT32,
        "TILE_M": tile.m,
        "TILE_N": tile.n,
        "TILE_K": tile.k,
        "PARTS": tile.parts,
        "TMA_LOAD": tma_load,
        "TMA_STORE": tma_store,
    }
    tiles = x.rows.ceil_div(tile.m) * (Expr.of(n).ceil_div(tile.n) * tile.parts)
    return Launch("gemm.gemm", tiles.min(PROCESSORS) if tma_store else tiles, arguments, tile.warps, tile.stages)


def fc(call: Call) -> list[Launch]:
    return [replace(_launch(call, tile, call.y), when=when) for tile, _, when in _ranges(call, may_split=False)]


def fc_skip_layer_norm(call: Call) -> list[Launch]:
    rows, launches = call.y.rows, []
    for tile, most, when in _ranges(call, may_split=True):
        if tile.parts > 1:
            product = scratch(FLOAT32, tile.parts, rows.min(most) if most < call.max_rows else rows, call.y.width)
        else:
            product = scratch(call.inputs["x"].dtype, rows, call.y.width)
        norm = tokens.skip_layer_norm(replace(call.changed(x=product), max_rows=most), tile.parts)
        launches += only(when, [_launch(call, tile, product), *norm])
    return launches
