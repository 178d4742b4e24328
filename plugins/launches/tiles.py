"""The ways to tile a GEMM, and which is expected to be fastest."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from pipeline.plugins.architecture import Architecture
from pipeline.plugins.codegen.warpgroups import aligned
from pipeline.plugins.plan import next_power_of_two

# The slots for a row's partial statistics (kernels/statistics.py). Few rows need narrow tiles, and so more slots.
MOST_SLOTS = 32
SLOTS = {(0, 128): MOST_SLOTS, (128, 2048): 16, (2048, 2**31 - 2): 8}  # for more rows than the first, up to the second
BAND = 64  # the rows of one warpgroup
ROW_BYTES = 128  # of a slab: see kernels/hopper_ring.py
_PROCESSORS = 132
_ROOM_FOR_FOURS = 120  # blocks at once: a cluster cannot span the chip's groups of multiprocessors
_RESERVED_BYTES = 1024  # for barriers

# Rows, columns, depth of a step in 16-bit elements, and then Tile's `parts`, `above` and `takers`.
HOPPER_SHAPES = [
    *((64, n, 128) for n in (32, 64, 96)),
    *((64, n, 128, 1, 2) for n in (32, 64, 96)),
    *((64, n, 128, 2) for n in (32, 64, 96)),
    (64, 64, 128, 4),
    (64, 128, 64),
    *((64, n, 64, 1, 2) for n in (128, 192)),
    (128, 64, 128),
    *((128, n, 64) for n in (96, 128, 160, 192, 224, 256)),
    *((128, n, 64, 2) for n in (64, 96, 128)),
    *((128, n, 64, 1, 2) for n in (96, 128, 192, 256)),
    *((128, n, 64, 1, 2, 2) for n in (128, 160, 192)),
    *((192, n, 64) for n in (96, 128, 160, 192, 256)),
]
# For few rows in 16 bits, by n, k and rows. These won when a layer's four tiles were timed together. The model takes
# each alone, and misses that a kernel with fewer blocks lets the next one start early.
MEASURED_SHAPES = {
    (384, 1536, 64): (64, 32, 128, 4),
    (2304, 768, 128): (64, 96, 128, 1, 2),
    (3072, 768, 128): (64, 96, 128, 1, 2),
    (768, 3072, 128): (64, 96, 128, 4),
    (3072, 1024, 128): (64, 96, 128, 1, 2),
    (1024, 1024, 128): (64, 32, 128, 1, 2),
    (4096, 1024, 128): (64, 64, 128, 1, 2),
    (1024, 4096, 128): (64, 32, 128, 1, 2),
}


def slots_for(rows: int) -> int:
    return next(slots for (_, most), slots in SLOTS.items() if rows <= most)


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
    target: Architecture
    written: int = 2  # bytes for each element of the result, its 8-bit copy included
    writes_int8: bool = False

    @property
    def in_16_bits(self) -> bool:
        """Both what it reads and all that it writes."""
        return (self.itemsize, self.written) == (2, 2)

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
    above: int = 1  # tiles above one another in a cluster, which loads their weights once
    takers: int = 1  # warpgroups that take whole tiles in turn. With one, several share each tile in bands.

    @property
    def bands(self) -> int:
        return self.m // BAND if self.takers == 1 else 1

    @property
    def own_rows(self) -> int:
        """The rows that one warpgroup finishes."""
        return self.m // self.bands // self.parts

    @property
    def pieces(self) -> int:
        """Of a product, side by side. An instruction must fit in the registers that a thread has at launch."""
        return 2 if self.bands == 3 and self.n > 192 else 1

    @property
    def cluster(self) -> int:
        return self.above * self.parts

    @property
    def chunk(self) -> int:
        return min(self.n & -self.n, 64)

    def staged(self, problem: Problem) -> int:
        """The chunks of a tile that can wait in shared memory at once. Without any, threads store their own values."""
        if not problem.suits_tma_store:
            return 0
        return self.n // self.chunk if problem.adds_skip else min(self.n, 128) // self.chunk

    def finishes_alone(self, problem: Problem, slots: int) -> bool:
        """Otherwise a second kernel adds the skip."""
        return not problem.adds_skip or (self.hopper and problem.n <= slots * self.n)

    def count(self, problem: Problem, rows: int) -> int:
        return _ceil_div(rows, self.m * self.above) * _ceil_div(problem.n, self.n) * self.cluster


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
    room = (problem.target.shared_bytes - 2 * _RESERVED_BYTES - (m * n * 2 if m == 128 else 0)) // (
        1 if m == 128 else 2
    )
    return Tile(m, n, k * 2 // problem.itemsize, min(max(room // ((m + n) * k * 2), 2), 5), parts)


def hopper_tile(problem: Problem, m: int, n: int, k: int, parts: int = 1, above: int = 1, takers: int = 1) -> Tile:
    """With as many stages as fit."""
    tile = Tile(m, n, k * 2 // problem.itemsize, 0, parts, True, above, takers)
    staging = tile.staged(problem) * tile.chunk * tile.own_rows * problem.written
    vectors = next_power_of_two(n) * 4 * (1 + problem.adds_skip + (problem.itemsize == 1) + 2 * problem.writes_int8)
    own = aligned(staging + vectors + 8 * problem.adds_skip)
    room = problem.target.shared_bytes - _RESERVED_BYTES - tile.bands * takers * own
    return replace(tile, stages=min(room // ((m + n) * k * 2), 8))


def _is_sensible(problem: Problem, tile: Tile, rows: int) -> bool:
    down, blocks = _ceil_div(rows, tile.m), tile.count(problem, rows)
    if tile.parts > 1:
        return (
            problem.adds_skip
            and problem.k >= tile.k * tile.parts
            and blocks <= (_PROCESSORS if tile.parts == 2 else _ROOM_FOR_FOURS)
        )
    idles = tile.above > 1 and down % 2 and down < 8
    spills = problem.adds_skip and tile.own_rows * tile.n > 128 * 128 and tile.takers > 1
    return tile.stages >= 3 and tile.n <= max(problem.n, 32) and not idles and not spills


def _microseconds(problem: Problem, tile: Tile, rows: int) -> float:
    """A model for ranking, fitted to the times of whole encoders of hidden size 384, 768 and 1024 on an H100 SXM.

    A GEMM's own time would mislead: its tile also decides how early the next kernel starts.
    """
    blocks, alone = tile.count(problem, rows), tile.finishes_alone(problem, slots_for(rows))
    busy, area = min(blocks / _PROCESSORS, 1), tile.m * tile.n
    megabytes, steps = problem.n * problem.k * problem.itemsize / 1e6, _ceil_div(problem.k, tile.parts * tile.k)
    # The slowest of these sets the pace, softly: the tensor cores, a multiprocessor's intake, and L2. Neighbours that
    # ask for the same rows of x are served at once, unless they are a cluster. Large weights are less often in L2.
    from_l2 = 5 * tile.m * (tile.above > 1) + 11.8 * tile.n / tile.above * (1 + 0.149 * megabytes)
    limits = (0.184 * area, 12.2 * (tile.m + tile.n), busy * from_l2)
    depth = steps * tile.k * problem.itemsize / 2  # 8 bits go twice as fast
    products = sum(limit**4 for limit in limits) ** (1 / 4) * depth * 1e-6 * (1 + 0.359 * busy)

    each = 1.54 if problem.adds_skip and alone else 0.455 if problem.activation == "none" else 0.765
    epilogue = area / tile.parts * each * 1e-4 * (1.13 if tile.bands == 1 else 1)
    exposed = 1 if tile.takers == 1 or problem.adds_skip else 0.314
    later_tiles = (_ceil_div(blocks, _PROCESSORS) - 1) * max(products + exposed * epilogue, (products + epilogue) / 2)
    # Long kernels reach the power limit. Then each byte that a tile loads costs time, and so does a third band.
    later_tiles *= 0.88 + 13 * (tile.m + tile.n / tile.above) / area + 0.05 * (tile.bands == 3)
    # A split depth also leaves the next weights unfetched.
    splitting = 1.8e-4 * area + 0.113 * megabytes + busy * (0.2 + 0.281 * (tile.parts == 4)) if tile.parts > 1 else 0
    second_kernel = 0 if alone else 1.13 + rows * problem.n * 1e-6
    # Kernels start early, and fill their ring with weights, only where the one before leaves room.
    head_start = 0.175 * megabytes * min(tile.stages / steps, 1) * (1 - busy)
    starting = 1.2 * busy + 0.246 * (tile.m > BAND) - head_start
    # Under an odd number of tiles, the last pair does one tile twice. That costs power even where it adds no wave.
    down = _ceil_div(rows, tile.m)
    repeated = down % tile.above / down * (1 if blocks > _PROCESSORS else 0.25 * (tile.m > BAND))
    total = starting + products + epilogue + later_tiles + splitting + second_kernel
    return total * (1 + repeated) * (1.12 if tile.pieces > 1 else 1)  # each piece reads x again


@functools.cache
def ranked(problem: Problem, rows: int) -> list[Tile]:
    """The candidates, most promising first."""
    if not problem.suits_hopper:
        return [_portable(problem, rows)]
    tiles = [tile for shape in HOPPER_SHAPES if _is_sensible(problem, tile := hopper_tile(problem, *shape), rows)]
    tiles.sort(key=lambda tile: _microseconds(problem, tile, rows))
    measured = MEASURED_SHAPES.get((problem.n, problem.k, _ceil_div(rows, BAND) * BAND))
    if measured and problem.in_16_bits and _is_sensible(problem, best := hopper_tile(problem, *measured), rows):
        return [best, *(tile for tile in tiles if tile != best)]
    return tiles


def fastest(problem: Problem, rows: int) -> Tile:
    return ranked(problem, rows)[0]
