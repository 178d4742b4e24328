"""The ways to tile a GEMM, and which is expected to be fastest."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from pipeline.plugins.plan import next_power_of_two
from pipeline.plugins.target import Target

# The slots for a row's partial statistics (kernels/statistics.py). Few rows need narrow tiles, and so more slots.
MOST_SLOTS = 32
BAND = 64  # the rows of one warpgroup
_PROCESSORS = 132
_RESERVED_BYTES = 512  # for barriers

# Rows, columns, depth of a step in 16-bit elements, and parts of the depth.
_HOPPER_SHAPES = [
    (64, 16, 128, 1),
    (64, 32, 128, 1),
    (64, 64, 128, 1),
    (64, 64, 128, 4),
    (64, 128, 64, 1),
    (64, 128, 64, 3),
    (128, 64, 64, 1),
    (128, 128, 64, 1),
    (128, 192, 64, 1),
    (128, 256, 64, 1),
    (192, 128, 64, 1),
]


def slots_for(rows: int) -> int:
    return MOST_SLOTS if rows <= 128 else 16 if rows <= 2048 else 8


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Problem:
    n: int
    k: int
    itemsize: int
    activation: str
    adds_skip: bool
    suits_tma_store: bool
    target: Target
    written: int = 2  # bytes for each element of the result, its FP8 copy included

    @property
    def suits_hopper(self) -> bool:
        return self.target.is_hopper and self.itemsize <= 2 and self.k * self.itemsize % 16 == 0


@dataclass(frozen=True)
class Tile:
    m: int
    n: int
    k: int
    stages: int
    parts: int = 1  # of the depth
    hopper: bool = False  # which kernel

    @property
    def groups(self) -> int:
        return self.m // BAND

    @property
    def chunk(self) -> int:
        return min(self.rest_n or self.n, 64)

    @property
    def main_n(self) -> int:
        """Triton's blocks are powers of two, so a tile of another width is made of two."""
        return 1 << self.n.bit_length() - 1

    @property
    def rest_n(self) -> int:
        return self.n - self.main_n

    def staged(self, problem: Problem) -> int:
        """The chunks of a tile that can wait in shared memory at once. Without any, threads store their own values."""
        if self.parts > 1 or not problem.suits_tma_store:
            return 0
        return self.n // self.chunk if problem.adds_skip else min(self.n, 128) // self.chunk

    def finishes_alone(self, problem: Problem, slots: int) -> bool:
        """Otherwise a second kernel adds the skip."""
        return not problem.adds_skip or (self.hopper and self.parts == 1 and problem.n <= slots * self.n)

    def count(self, problem: Problem, rows: int) -> int:
        return _ceil_div(rows, self.m) * _ceil_div(problem.n, self.n) * self.parts


Choose = Callable[[Problem, int], Tile]


def _portable(problem: Problem, rows: int) -> Tile:
    """The largest tile that still gives most multiprocessors one."""
    if problem.itemsize == 4:
        return Tile(64, 64 if rows > 256 else 16, 16, 3)
    sizes = [(128, 128), (64, 128), (64, 64), (64, 32), (64, 16)]
    for m, n in (size for size in sizes if size[1] <= max(next_power_of_two(problem.n), 16)):
        tiles = Tile(m, n, 0, 0).count(problem, rows)
        splits = [
            p for p in (2, 3) if problem.adds_skip and problem.k >= 512 * p and tiles * p <= _PROCESSORS and m < 128
        ]
        if tiles * (parts := max(splits, default=1)) >= 90:
            break
    k = 128 if m + n <= 128 else 64
    room = (problem.target.shared_bytes - 4 * _RESERVED_BYTES - (m * n * 2 if m == 128 else 0)) // (
        1 if m == 128 else 2
    )
    return Tile(m, n, k * 2 // problem.itemsize, min(max(room // ((m + n) * k * 2), 2), 5), parts)


def _with_stages(problem: Problem, m: int, n: int, k: int, parts: int) -> Tile:
    """As many as fit."""
    tile = Tile(m, n, k * 2 // problem.itemsize, 0, parts, hopper=True)
    staging = tile.staged(problem) * tile.chunk * BAND * problem.written
    vectors = next_power_of_two(n) * 4 * (1 + problem.adds_skip + (problem.itemsize == 1))
    room = problem.target.shared_bytes - _RESERVED_BYTES - tile.groups * (staging + vectors)
    return replace(tile, stages=min(room // ((m + n) * k * 2), 8))


def _microseconds(problem: Problem, tile: Tile, rows: int) -> float:
    """A model fitted to timings inside BERT encoders of hidden size 384, 768 and 1024 on an H100 SXM."""
    tiles = tile.count(problem, rows)
    waves, depth = _ceil_div(tiles, _PROCESSORS), _ceil_div(problem.k, tile.parts * tile.k) * tile.k
    depth = depth * problem.itemsize // 2  # FP8 moves and multiplies twice as fast
    megabytes = (tile.m + tile.n) * depth * 2e-6
    # The tensor cores, one multiprocessor's path to L2, and L2 itself: the slowest sets the pace, softly.
    limits = (tile.m * tile.n * depth * 0.264e-6, megabytes * 6.14, megabytes * tiles / waves * 0.0916)
    products = sum(limit**4 for limit in limits) ** 0.25 + 0.125

    if problem.itemsize == 1 and tile.stages < 4 and waves > 1:  # three short steps do not cover a miss in L2
        products *= 1.2

    alone = tile.finishes_alone(problem, slots_for(rows))
    each = 1.35e-4 if problem.adds_skip and alone else 0.43e-4 if problem.activation == "none" else 1.1e-4
    epilogue = tile.m * tile.n * each * (1.15 if tile.groups == 1 else 1)
    exposed = {1: 1.0, 2: 0.15, 3: 0.65}[tile.groups] if tile.n <= 128 and not problem.adds_skip else 1.0
    second_kernel = 0 if alone else 1.04 + rows * problem.n * tile.parts * 3.4e-6
    return 1.56 + waves * products + epilogue * (1 + (waves - 1) * exposed) + second_kernel


@functools.cache
def ranked(problem: Problem, rows: int) -> list[Tile]:
    """The candidates, most promising first."""
    if not problem.suits_hopper:
        return [_portable(problem, rows)]
    tiles = [
        _with_stages(problem, m, n, k, parts)
        for m, n, k, parts in _HOPPER_SHAPES
        if (parts == 1 or (problem.adds_skip and problem.k >= 512 * parts))
        and (n > 16 or (rows <= BAND and problem.n <= problem.k))
        and (n <= max(problem.n, 32))
    ]
    return sorted((tile for tile in tiles if tile.stages >= 3), key=lambda tile: _microseconds(problem, tile, rows))


def fastest(problem: Problem, rows: int) -> Tile:
    return ranked(problem, rows)[0]
