"""Launches of the ops that are a GEMM: a tile for each range of row counts."""

from dataclasses import replace

from pipeline.plugins.constants import FEWEST_SLOTS
from pipeline.plugins.dtypes import FLOAT32, INT8
from pipeline.plugins.kernels.configs import Epilogue, Tile
from pipeline.plugins.launches import portable_tiles, sm90_gemm, tokens
from pipeline.plugins.launches.call import Call, only
from pipeline.plugins.launches.epilogue import epilogue_of, linear_operands
from pipeline.plugins.launches.problem import Problem, slots_for
from pipeline.plugins.plan import PROCESSORS, Buffer, Expr, Launch, Tiles, scratch

# The row counts at which the tile may change.
BOUNDS = (*range(64, 2048, 64), *range(2048, 8192, 128), *range(8192, 16384, 512), *range(16384, 32769, 2048))


def problem_of(call: Call) -> Problem:
    """The first layer reads no deferred LayerNorm. It takes the tiles of the others, with room for their gamma."""
    x, epilogue = call.inputs["x"], epilogue_of(call, FEWEST_SLOTS, call.y)
    epilogue = replace(epilogue, normalizes="skip" if epilogue.adds_skip else None, epsilon=0.0)
    epilogue = replace(epilogue, sum_scale=1.0, skip_scale=1.0, centres=True)  # these cost nothing
    return Problem(call.y.width * epilogue.products_per_result, x.width, x.dtype.itemsize, epilogue, call.target)


def _variants(call: Call) -> dict[tuple[Tile, int], tuple[Expr, int]]:
    """For each tile and number of slots: when it serves, and the most rows that it serves."""
    bounds = [*(bound for bound in BOUNDS if bound < call.max_rows), call.max_rows]
    problem = problem_of(call)
    choices = [(call.choose(problem, bound), slots_for(bound)) for bound in bounds]
    rows, least = call.y.rows, 0
    variants: dict[tuple[Tile, int], tuple[Expr, int]] = {}
    for choice, following, most in zip(choices, [*choices[1:], None], bounds, strict=True):
        if choice != following:
            when = (rows > least) & (rows <= most) if following else rows > least
            variants[choice] = (variants[choice][0] + when if choice in variants else when, most)
            least = most
    return variants


def _portable(call: Call, problem: Problem, tile: Tile, epilogue: Epilogue, y: Buffer) -> Launch:
    x, kernel = call.inputs["x"], call.inputs["kernel"]
    tma_load, tma_store = portable_tiles.loads_by_tma(problem), portable_tiles.stores_by_tma(problem, tile)
    arguments = {
        **call.buffers("layout"),
        **linear_operands(call, epilogue, y),
        "x": Tiles.of_rows(x, tile.m, tile.k) if tma_load else x,
        "kernel": Tiles.of_rows(kernel, tile.n, tile.k) if tma_load else kernel,
        "y": Tiles.of_rows(y, tile.m, tile.n // epilogue.products_per_result) if tma_store else y,
        "rows": x.rows,
        "N": problem.n,
        "K": problem.k,
        "EPILOGUE": epilogue,
        "EXACT": x.dtype == FLOAT32,
        "INTEGERS": x.dtype == INT8,
        "TILE_M": tile.m,
        "TILE_N": tile.n,
        "TILE_K": tile.k,
        "SPLIT_K": tile.split_k,
        "TMA_LOAD": tma_load,
        "TMA_STORE": tma_store,
    }
    tiles = x.rows.ceil_div(tile.m) * (Expr.of(problem.n).ceil_div(tile.n) * tile.split_k)
    grid = tiles.min(PROCESSORS) if tma_store else tiles
    return Launch("portable.gemm.gemm", grid, arguments, portable_tiles.warps_of(problem, tile), tile.stages)


def _launch(call: Call, tile: Tile, slots: int, y: Buffer) -> Launch:
    return (sm90_gemm.launch if tile.sm90 else _portable)(call, problem_of(call), tile, epilogue_of(call, slots, y), y)


def fc(call: Call) -> list[Launch]:
    return [replace(_launch(call, *choice, call.y), when=when) for choice, (when, _) in _variants(call).items()]


def fc_skip(call: Call) -> list[Launch]:
    rows, width, launches = call.y.rows, call.y.width, []
    for (tile, slots), (when, most) in _variants(call).items():
        if problem_of(call).takes_one_kernel(tile, slots):
            launches += only(when, [_launch(call, tile, slots, call.y)])
            continue
        served = rows.min(most) if most < call.max_rows else rows
        split_k = 1 if tile.sm90 else tile.split_k  # on sm_90, a cluster has added up the partial sums
        product = scratch(FLOAT32, split_k, served, width) if split_k > 1 else scratch(call.y.dtype, served, width)
        adding = tokens.add_skip(replace(call, max_rows=most), product, split_k, slots)
        launches += only(when, [_launch(call, tile, slots, product), *adding])
    return launches
