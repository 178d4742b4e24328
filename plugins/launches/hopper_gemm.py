"""The launch of the GEMM for sm_90."""

from typing import Any

from pipeline.plugins.launches.call import Call
from pipeline.plugins.launches.tiles import BAND, Problem, Tile
from pipeline.plugins.plan import PROCESSORS, Buffer, Launch, Tiles


def ring_config(call: Call, tile: Tile, bands: int, backwards: bool = False, grouped: bool = False) -> dict[str, Any]:
    """What kernels/hopper_ring.py reads."""
    n, k = call.inputs["kernel"].shape[0], call.inputs["x"].width
    assert isinstance(n, int)
    return {
        "n": n,
        "k": k,
        "tile_m": tile.m,
        "tile_n": tile.n,
        "main_n": tile.main_n,
        "rest_n": tile.rest_n,
        "tile_k": tile.k,
        "across": -(-n // tile.n),  # tiles side by side
        "parts": tile.parts,
        "steps": -(-k // (tile.k * tile.parts)),  # of tile_k in each part
        "stages": tile.stages,
        "itemsize": call.inputs["x"].dtype.itemsize,
        "bands": bands,  # of a tile's rows, each read by one warpgroup
        "backwards": backwards,
        "grouped": grouped,  # whether a tile's rows are a group of sequences
        "early": call.early,
    }


def ring_arguments(call: Call, tile: Tile, bands: int) -> dict[str, Any]:
    x, kernel = call.inputs["x"], call.inputs["kernel"]
    return {
        **call.buffers("bias", "layout"),
        "x": Tiles.of_rows(x, tile.m // bands, tile.k),
        "kernel": Tiles.of_rows(kernel, tile.main_n, tile.k),
        "kernel_rest": Tiles.of_rows(kernel, tile.rest_n, tile.k) if tile.rest_n else None,
        "rows": x.rows,
    }


def launch(call: Call, problem: Problem, tile: Tile, slots: int, y: Buffer) -> Launch:
    """If y is not the call's own output, the skip is left for the next kernel to add."""
    adds_skip = problem.adds_skip and y is call.y
    copy = call.copy if adds_skip else None
    normalizes = "x" if "x" in call.statistics else "skip" if adds_skip and "skip" in call.statistics else None
    config = {
        # Each kernel of a layer starts on the rows that the one before it wrote last, which are still in L2.
        **ring_config(call, tile, tile.groups, backwards=problem.activation != "none"),
        "groups": tile.groups,
        "chunk": tile.chunk,  # columns that the epilogue finishes at a time
        "staged": tile.staged(problem),
        "activation": problem.activation,
        "adds_skip": adds_skip,
        "copies": bool(copy),
        "scales_y": bool(call.scale_for(copy or y)),
        "normalizes_x": normalizes == "x",
        "normalizes_skip": normalizes == "skip",
        "slots": slots if normalizes or adds_skip else 8,
        "epsilon": call.attributes["epsilon"] if normalizes else 0,
    }
    arguments = {
        **ring_arguments(call, tile, tile.groups),
        **call.buffers("kernel_scale"),
        "y_scale": call.scale_for(copy or y),
        "copy": Tiles.of_rows(copy, BAND, tile.chunk) if copy else None,
        "skip": Tiles.of_rows(call.inputs["skip"], BAND, tile.chunk) if adds_skip else None,
        "gamma": call.inputs["skip_gamma"] if normalizes == "skip" else None,
        "known": call.statistics[normalizes] if normalizes else None,
        "made": call.statistics["y"] if adds_skip else None,
        "y": Tiles.of_rows(y, BAND, tile.chunk) if tile.staged(problem) else y,
        "C": config,
    }
    tiles = call.y.rows.ceil_div(tile.m) * (config["across"] * tile.parts)
    # A lone warpgroup leaves half of the registers, so that the small kernels around it can overlap with it.
    return Launch("hopper_gemm.gemm", tiles.min(PROCESSORS), arguments, registers=128 if tile.groups == 1 else None)
