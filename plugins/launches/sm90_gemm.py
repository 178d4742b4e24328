"""Launches of the kernels around kernels/sm90/main_loop.py."""

from dataclasses import replace
from typing import Any, NamedTuple

from pipeline.plugins.constants import RING_BARRIER_BYTES, ROW_BYTES, WGMMA_ROWS
from pipeline.plugins.kernels.configs import Epilogue, Sm90Gemm, Tile
from pipeline.plugins.launches.call import Call
from pipeline.plugins.launches.epilogue import head_operands, linear_operands, residual_operands
from pipeline.plugins.launches.problem import Problem
from pipeline.plugins.plan import PROCESSORS, Buffer, Expr, Launch, Tiles


class _Registers(NamedTuple):
    """For each thread."""

    at_launch: int
    consumer: int
    producer: int


# By the number of consumers. One leaves half, so that the small kernels before and after can share the multiprocessor.
_REGISTERS = {1: _Registers(128, 216, 40), 2: _Registers(168, 240, 24), 3: _Registers(128, 160, 32)}


def gemm_of(call: Call, tile: Tile, epilogue: Epilogue) -> Sm90Gemm:
    x, n = call.inputs["x"], call.inputs["kernel"].shape[0]
    assert isinstance(n, int)
    return Sm90Gemm(
        n=n,
        k=x.width,
        x_type=x.dtype,
        tile=tile,
        epilogue=epilogue,
        consumer_registers=_REGISTERS[tile.consumers].consumer,
        producer_registers=_REGISTERS[tile.consumers].producer,
        early=call.early,
        evicts_x="skip" in call.inputs and tile.m > WGMMA_ROWS,  # such an x is large, and no residual
        chunk=tile.widest_chunk,
    )


def _upcoming(call: Call, tile: Tile) -> dict[str, Buffer | Expr | None]:
    """The next GEMM's weights, to prefetch. Their size is not compiled in, so that all layers share kernels."""
    if tile.split_k > 1:  # prefetching would delay the end
        return {"upcoming": None, "upcoming_bytes": None}
    own, upcoming = call.inputs["kernel"], call.inputs.get("upcoming")
    # Only the address counts, so its type must not make a kernel of its own.
    return {
        "upcoming": replace(upcoming or own, dtype=own.dtype),
        "upcoming_bytes": upcoming.end if upcoming else Expr.of(0),
    }


def main_loop_launch(kernel: str, call: Call, gemm: Sm90Gemm, blocks: Expr, arguments: dict[str, Any]) -> Launch:
    """`blocks` is how many would have a tile, were there room for all. `arguments` are the epilogue's."""
    x, tile, slab_k = call.inputs["x"], gemm.tile, ROW_BYTES // gemm.itemsize
    operands = {
        **call.buffers("layout"),
        "x": Tiles.of_rows(x, tile.m, slab_k),
        "kernel": Tiles.of_rows(call.inputs["kernel"], tile.n // tile.cluster_m, slab_k),
        **_upcoming(call, tile),
        "rows": x.rows,
        "GEMM": gemm,
    }
    # Adding up split-K's partial sums uses up the ring, so such a block has only one tile.
    grid = blocks if tile.split_k > 1 else blocks.min(PROCESSORS // tile.cluster_size * tile.cluster_size)
    return Launch(
        kernel,
        grid,
        operands | arguments,
        registers=_REGISTERS[tile.consumers].at_launch,
        warpgroups=tile.consumers + 1,
        cluster=tile.cluster_size,
        tail=gemm.ring_bytes + RING_BARRIER_BYTES,
    )


def _overlap(problem: Problem, tile: Tile, adds_skip: bool) -> int:
    """How far the last column of tiles moves inwards, since TMA is slow past a matrix's edge.

    Statistics can leave out only whole chunks. Under a wide tile's skip, the zeros past the edge save more in power.
    """
    beyond = -problem.n % tile.n
    stays = problem.n < tile.n or (adds_skip and (beyond % tile.widest_chunk or tile.n >= 128))
    return 0 if stays else beyond


def launch(call: Call, problem: Problem, tile: Tile, epilogue: Epilogue, y: Buffer) -> Launch:
    gemm = replace(
        gemm_of(call, tile, epilogue),
        chunk=problem.chunk(tile),
        staged_chunks=problem.staged_chunks(tile),
        overlap=_overlap(problem, tile, epilogue.adds_skip),
        # Each kernel of a layer starts on the rows that the one before it wrote last, which are still in L2.
        backwards=epilogue.activation != "none",
    )
    operands = {
        **linear_operands(call, epilogue, y),
        **residual_operands(call, epilogue),
        **head_operands(call),
        "y": y,
    }
    by_tma = {
        name: Tiles.of_rows(buffer, tile.own_rows, gemm.y_chunk)
        for name in ("skip", "copy", "y")
        if (buffer := operands[name]) and (gemm.staged_chunks or name != "y")
    }
    blocks = call.y.rows.ceil_div(tile.m * tile.cluster_m) * problem.blocks(tile, 1)
    return main_loop_launch("sm90.gemm.gemm", call, gemm, blocks, {**operands, **by_tma})
