"""The launch of the GEMM for sm_90."""

from typing import Any

from pipeline.plugins.dtypes import SPELLINGS
from pipeline.plugins.launches.call import Call
from pipeline.plugins.launches.tiles import BAND, ROW_BYTES, Problem, Tile
from pipeline.plugins.plan import PROCESSORS, Buffer, Expr, Launch, Tiles, next_power_of_two

_BARRIER_BYTES = 256
# By the number of warpgroups: a thread's registers at launch, then while it multiplies, and while it feeds.
# Two leave half of them, so that the small kernels before and after can share the multiprocessor.
_REGISTERS = {2: (128, 216, 40), 3: (168, 240, 24), 4: (128, 160, 32)}


def ring_launch(
    kernel: str, call: Call, tile: Tile, blocks: Expr, arguments: dict[str, Any], config: dict[str, Any]
) -> Launch:
    """Of a kernel around kernels/hopper_ring.py. `blocks` is how many would have a tile, were there room for all."""
    x, weights, entry = call.inputs["x"], call.inputs["kernel"], kernel.split(".")[-1]
    n, k, itemsize = weights.shape[0], x.width, x.dtype.itemsize
    assert isinstance(n, int)
    warpgroups = tile.bands * tile.takers + 1
    at_launch, registers, feeder_registers = _REGISTERS[warpgroups]
    upcoming = call.inputs.get("upcoming") if tile.parts == 1 else None  # there, prefetching delays the end
    ring = {
        "n": n,
        "k": k,
        "kind": SPELLINGS[x.dtype].triton,
        "itemsize": itemsize,
        "tile_m": tile.m,
        "tile_n": tile.n,
        "columns": next_power_of_two(tile.n),
        "across": -(-n // tile.n),  # tiles side by side
        "above": tile.above,
        "parts": tile.parts,
        "cluster": tile.cluster,
        "steps": -(-k // (tile.k * tile.parts)),  # in each part, a stage each
        "stages": tile.stages,
        "slabs": tile.k * itemsize // ROW_BYTES,
        "slab_bytes": (tile.m + tile.n) * ROW_BYTES,
        "x": f"{entry}_param_0",
        "weights": f"{entry}_param_5",  # a descriptor is followed by its two sizes and strides
        "bands": tile.bands,
        "takers": tile.takers,
        "pieces": tile.pieces,
        "own_rows": tile.own_rows,
        "registers": registers,
        "feeder_registers": feeder_registers,
        "upcoming_bytes": upcoming.end.evaluate(()) if upcoming else 0,
        "last_use": "skip" in call.inputs and tile.m > BAND,  # of a large x that is no residual
        "early": call.early,
        "normalizes_x": "x" in call.statistics,
    }
    operands = {
        **call.buffers("bias", "kernel_scale", "layout"),
        "x": Tiles.of_rows(x, tile.m, ROW_BYTES // itemsize),
        "kernel": Tiles.of_rows(weights, tile.n // tile.above, ROW_BYTES // itemsize),
        "upcoming": upcoming,
        "rows": x.rows,
    }
    # Adding up the parts uses up the ring, so such a block has only one tile.
    grid = blocks if tile.parts > 1 else blocks.min(PROCESSORS // tile.cluster * tile.cluster)
    tail = tile.stages * (tile.m + tile.n) * tile.k * itemsize + _BARRIER_BYTES
    return Launch(
        kernel,
        grid,
        operands | arguments | {"C": ring | config},
        registers=at_launch,
        warpgroups=warpgroups,
        cluster=tile.cluster,
        tail=tail,
    )


def _repeated_columns(problem: Problem, tile: Tile, adds_skip: bool) -> int:
    """How far the last column of tiles moves inwards, since TMA is slow past a matrix's edge.

    Statistics can leave out only whole chunks. Under a wide tile's skip, the zeros past the edge save more in power.
    """
    beyond = -problem.n % tile.n
    stays = problem.n < tile.n or (adds_skip and (beyond % tile.chunk or tile.n >= 128))
    return 0 if stays else beyond


def launch(call: Call, problem: Problem, tile: Tile, slots: int, y: Buffer) -> Launch:
    """If y is not the call's own output, the skip is left for the next kernel to add."""
    adds_skip = problem.adds_skip and y is call.y
    copy = call.copy if adds_skip else None
    normalizes = "x" if "x" in call.statistics else "skip" if adds_skip and "skip" in call.statistics else None
    config = {
        # Each kernel of a layer starts on the rows that the one before it wrote last, which are still in L2.
        "backwards": problem.activation != "none",
        "repeated": _repeated_columns(problem, tile, adds_skip),
        "grouped": False,  # whether a tile's rows are a group of sequences
        "chunk": tile.chunk,  # columns that the epilogue finishes at a time
        "staged": tile.staged(problem),
        "activation": problem.activation,
        "adds_skip": adds_skip,
        "copies": bool(copy),
        "writes": SPELLINGS[(copy or y).dtype].triton,
        "normalizes_skip": normalizes == "skip",
        "slots": slots if normalizes or adds_skip else 8,
        "epsilon": call.attributes["epsilon"] if normalizes else 0,
    }
    block = tile.own_rows, tile.chunk
    arguments = {
        "y_scale": call.scale_for(copy or y),
        "copy": Tiles.of_rows(copy, *block) if copy else None,
        "skip": Tiles.of_rows(call.inputs["skip"], *block) if adds_skip else None,
        "gamma": call.inputs["skip_gamma"] if normalizes == "skip" else None,
        "known": call.statistics[normalizes] if normalizes else None,
        "made": call.statistics["y"] if adds_skip else None,
        "y": Tiles.of_rows(y, *block) if tile.staged(problem) else y,
    }
    blocks = call.y.rows.ceil_div(tile.m * tile.above) * tile.count(problem, 1)
    return ring_launch("sm90.gemm.gemm", call, tile, blocks, arguments, config)
