"""The tiles of the portable GEMM that fit a GPU, and an estimate of their times.

The estimate only ranks them. It comes from the chip's multiprocessors, shared memory and tensor cores, and from round
figures for the rest. It is not fitted to timings: `build --tune` takes those.
"""

import functools
import math
from dataclasses import replace

from pipeline.plugins.dtypes import FLOAT32
from pipeline.plugins.kernels.configs import Tile
from pipeline.plugins.launches.problem import Problem
from pipeline.plugins.plan import ceil_div, next_power_of_two

# Rows, columns, and depth in elements of 16 bits.
SHAPES = (
    *((128, n, k) for n in (256, 128) for k in (64, 32)),
    (128, 64, 64),
    (64, 128, 64),
    (64, 64, 64),
    (64, 32, 128),
    (64, 16, 128),
)
_FP32_TILES = (Tile(64, 64, 16, stages=3), Tile(64, 16, 16, stages=3))
_SPLITS, _LEAST_SPLIT_DEPTH = (2, 3), 512
_MOST_SPLIT_BLOCKS = 256  # more would fill any GPU without splitting
_FEWEST_STAGES, _MOST_STAGES = 3, 5
_BARRIER_BYTES, _DRIVER_BYTES = 1024, 1024  # of shared memory, for each block
_LEAST_BYTES_TO_STAGE = 200 * 1024  # with less shared memory, a result that waits there leaves too few stages

# For one multiprocessor.
_CYCLES_PER_US = 1500
_FP32_MULTIPLY_ADDS = 64  # a cycle, without tensor cores
_L2_BYTES_PER_CYCLE = 40
_LOAD_CYCLES = 700  # from asking for a step's operands to having them
_PLAIN_EPILOGUE_CYCLES, _ACTIVATION_EPILOGUE_CYCLES = 0.12, 0.25  # for each element of the result


def loads_by_tma(problem: Problem) -> bool:
    return problem.target.has_tma and problem.k * problem.itemsize % 16 == 0


def stores_by_tma(problem: Problem, tile: Tile) -> bool:
    """Each multiprocessor then keeps one block, which takes tile after tile."""
    has_room = problem.target.shared_bytes >= _LEAST_BYTES_TO_STAGE and tile.m == tile.n == 128
    return has_room and loads_by_tma(problem) and problem.suits_tma_store and tile.split_k == 1


def _is_alone(problem: Problem, tile: Tile) -> bool:
    """Whether a block has a multiprocessor to itself. Otherwise there is room for two."""
    return stores_by_tma(problem, tile) or tile.m * tile.n * tile.k * problem.itemsize >= 128 * 128 * 128


def warps_of(problem: Problem, tile: Tile) -> int:
    return 8 if _is_alone(problem, tile) else 4


def _with_stages(problem: Problem, tile: Tile) -> Tile:
    """As many as fit."""
    blocks = 1 if _is_alone(problem, tile) else 2
    room = (problem.target.shared_bytes + _DRIVER_BYTES) // blocks - _DRIVER_BYTES - _BARRIER_BYTES
    room -= tile.m * tile.n * 2 * stores_by_tma(problem, tile)
    # Tensor cores that read shared memory themselves keep one more step there than those that read registers.
    stages = room // ((tile.m + tile.n) * tile.k * problem.itemsize) + (not problem.target.multiplies_in_shared_memory)
    return replace(tile, stages=min(stages, _MOST_STAGES))


@functools.cache
def _fitting(problem: Problem) -> tuple[Tile, ...]:
    if problem.itemsize == FLOAT32.itemsize:
        return _FP32_TILES
    # The kernel that adds the skip also sums the parts.
    splits = [each for each in _SPLITS if problem.epilogue.adds_skip and problem.k >= _LEAST_SPLIT_DEPTH * each]
    tiles = [
        _with_stages(problem, Tile(m, n, k * 2 // problem.itemsize, 0, split_k))
        for m, n, k in SHAPES
        if n <= max(next_power_of_two(problem.n), 16)
        for split_k in ([1, *splits] if m == 64 else [1])
    ]
    return tuple(tile for tile in tiles if tile.stages >= _FEWEST_STAGES)


def candidates(problem: Problem, rows: int) -> list[Tile]:
    """They do not depend on the number of multiprocessors, so a winner stays one in a build without its GPU."""
    return [tile for tile in _fitting(problem) if tile.split_k == 1 or problem.blocks(tile, rows) <= _MOST_SPLIT_BLOCKS]


def microseconds(problem: Problem, tile: Tile, rows: int) -> float:
    """Of the multiprocessor that gets the most tiles."""
    target, area = problem.target, tile.m * tile.n
    queue = ceil_div(problem.blocks(tile, rows), target.processors)
    at_once = 1 if _is_alone(problem, tile) else min(queue, 2)  # one block's waits are hidden by the other's products

    is_fp32 = problem.itemsize == FLOAT32.itemsize
    multiply_adds = _FP32_MULTIPLY_ADDS if is_fp32 else target.multiply_adds * 2 / problem.itemsize
    loading = (tile.m + tile.n) * tile.k * problem.itemsize / _L2_BYTES_PER_CYCLE
    waiting = _LOAD_CYCLES / (tile.stages - 1) / at_once
    step = math.hypot(area * tile.k / multiply_adds, loading, waiting)  # they overlap, but not perfectly
    main_loop = step * ceil_div(problem.k, tile.k * tile.split_k)

    epilogue = area * (_PLAIN_EPILOGUE_CYCLES if problem.epilogue.activation == "none" else _ACTIVATION_EPILOGUE_CYCLES)
    # Partial sums are written and read again in FP32, where a whole one has 16 bits.
    sum_bytes = 2 * rows * problem.n * (4 * tile.split_k if tile.split_k > 1 else 2) * problem.epilogue.adds_skip
    summing = sum_bytes / (_L2_BYTES_PER_CYCLE * target.processors)
    return (queue * (main_loop + (_LOAD_CYCLES + epilogue) / at_once) + summing) / _CYCLES_PER_US
