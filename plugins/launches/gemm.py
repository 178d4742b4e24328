"""Launches of the ops that are a GEMM: a tile for each range of row counts."""

from dataclasses import replace

from pipeline.plugins.dtypes import FLOAT32, INT8
from pipeline.plugins.launches import hopper_gemm, tokens
from pipeline.plugins.launches.call import Call, only
from pipeline.plugins.launches.tiles import Problem, Tile, slots_for
from pipeline.plugins.plan import PROCESSORS, Buffer, Expr, Launch, Tiles, scratch

# The row counts at which the tile may change.
BOUNDS = (*range(64, 2048, 64), *range(2048, 8192, 128), *range(8192, 16384, 512), *range(16384, 32769, 2048))


def problem_of(call: Call) -> Problem:
    x, activation = call.inputs["x"], call.attributes.get("activation", "none")
    storable = call.y.dtype != FLOAT32 and call.y.width * call.y.dtype.itemsize % 16 == 0
    written = call.y.dtype.itemsize + bool(call.copy)
    sizes, in_int8 = (call.y.width, x.width, x.dtype.itemsize), (call.copy or call.y).dtype == INT8
    return Problem(*sizes, activation, "skip" in call.inputs, storable, call.target, written, in_int8)


def _variants(call: Call) -> dict[tuple[Tile, int], tuple[Expr, int]]:
    """For each tile and number of slots: when it serves, and the most rows that it serves."""
    bounds = [*(bound for bound in BOUNDS if bound < call.max_rows), call.max_rows]
    choices = [(call.choose(problem_of(call), bound), slots_for(bound)) for bound in bounds]
    rows, least = call.y.rows, 0
    variants: dict[tuple[Tile, int], tuple[Expr, int]] = {}
    for choice, following, most in zip(choices, [*choices[1:], None], bounds, strict=True):
        if choice != following:
            when = (rows > least) & (rows <= most) if following else rows > least
            variants[choice] = (variants[choice][0] + when if choice in variants else when, most)
            least = most
    return variants


def _portable(call: Call, problem: Problem, tile: Tile, slots: int, y: Buffer) -> Launch:
    x, kernel, known = call.inputs["x"], call.inputs["kernel"], call.statistics.get("x")
    tma_load = call.target.has_tma and x.width * x.dtype.itemsize % 16 == 0
    tma_store = tma_load and tile.m == 128 and tile.parts == 1 and problem.suits_tma_store
    arguments = {
        **call.buffers("bias", "kernel_scale", "layout"),
        "y_scale": call.scale_for(y),
        "x": Tiles.of_rows(x, tile.m, tile.k) if tma_load else x,
        "kernel": Tiles.of_rows(kernel, tile.n, tile.k) if tma_load else kernel,
        "known": known,
        "y": Tiles.of_rows(y, tile.m, tile.n) if tma_store else y,
        "rows": x.rows,
        "N": problem.n,
        "K": problem.k,
        "ACTIVATION": problem.activation,
        "EXACT": x.dtype == FLOAT32,
        "INTEGERS": x.dtype == INT8,
        "SLOTS": slots if known else 0,
        "EPSILON": call.attributes["epsilon"] if known else 0,
        "TILE_M": tile.m,
        "TILE_N": tile.n,
        "TILE_K": tile.k,
        "PARTS": tile.parts,
        "TMA_LOAD": tma_load,
        "TMA_STORE": tma_store,
    }
    tiles = x.rows.ceil_div(tile.m) * (Expr.of(problem.n).ceil_div(tile.n) * tile.parts)
    grid = tiles.min(PROCESSORS) if tma_store else tiles
    return Launch("portable.gemm.gemm", grid, arguments, 8 if tile.m == 128 else 4, tile.stages)


def _launch(call: Call, tile: Tile, slots: int, y: Buffer) -> Launch:
    return (hopper_gemm.launch if tile.hopper else _portable)(call, problem_of(call), tile, slots, y)


def fc(call: Call) -> list[Launch]:
    return [replace(_launch(call, *choice, call.y), when=when) for choice, (when, _) in _variants(call).items()]


def fc_skip(call: Call) -> list[Launch]:
    rows, width, launches = call.y.rows, call.y.width, []
    for (tile, slots), (when, most) in _variants(call).items():
        if tile.finishes_alone(problem_of(call), slots):
            launches += only(when, [_launch(call, tile, slots, call.y)])
            continue
        served = rows.min(most) if most < call.max_rows else rows
        parts = 1 if tile.hopper else tile.parts  # there, a cluster adds them up
        product = scratch(FLOAT32, parts, served, width) if parts > 1 else scratch(call.y.dtype, served, width)
        adding = tokens.add_skip(replace(call, max_rows=most), product, parts, slots)
        launches += only(when, [_launch(call, tile, slots, product), *adding])
    return launches
