"""A GEMM as the choice of its tile sees it."""

from dataclasses import dataclass

from pipeline.plugins.architecture import Architecture
from pipeline.plugins.constants import FEWEST_SLOTS, MOST_SLOTS
from pipeline.plugins.dtypes import FLOAT32
from pipeline.plugins.kernels.configs import Epilogue, Tile
from pipeline.plugins.plan import ceil_div

H100_PROCESSORS = 132  # the sm_90 kernel's tiles are chosen for so many multiprocessors
# The slots for a row's partial statistics, for more rows than the first number and up to the second.
# Few rows need narrow tiles, and so more slots.
SLOTS = {(0, 128): MOST_SLOTS, (128, 2048): 16, (2048, 2**31 - 2): FEWEST_SLOTS}


def slots_for(rows: int) -> int:
    return next(slots for (_, most), slots in SLOTS.items() if rows <= most)


@dataclass(frozen=True)
class Problem:
    """x [rows, k] times the transposed weights [n, k], for any number of rows."""

    n: int
    k: int
    itemsize: int  # of x and the weights
    epilogue: Epilogue
    target: Architecture

    @property
    def y_width(self) -> int:
        return self.n // self.epilogue.products_per_result

    @property
    def in_16_bits(self) -> bool:
        """Both what it reads and all that it writes."""
        return (self.itemsize, self.epilogue.stored_bytes) == (2, 2)

    @property
    def suits_sm90(self) -> bool:
        return self.target.is_hopper and self.itemsize <= 2 and self.k * self.itemsize % 16 == 0

    @property
    def suits_tma_store(self) -> bool:
        return self.epilogue.y_type != FLOAT32 and self.y_width * self.epilogue.y_type.itemsize % 16 == 0

    def blocks(self, tile: Tile, rows: int) -> int:
        return ceil_div(rows, tile.m * tile.cluster_m) * ceil_div(self.n, tile.n) * tile.cluster_size

    def chunk(self, tile: Tile) -> int:
        return min(tile.widest_chunk, self.epilogue.heads.size if self.epilogue.heads else tile.n)

    def staged_chunks(self, tile: Tile) -> int:
        """Those of a tile's result that can wait in shared memory at once. The skip arrives there too, whole."""
        if not self.suits_tma_store:
            return 0
        most = tile.n if self.epilogue.adds_skip else 128 * self.epilogue.products_per_result
        return min(tile.n, most) // self.chunk(tile)

    def epilogue_bytes(self, tile: Tile) -> int:
        """The shared memory that each consumer of the sm_90 kernel takes."""
        columns = self.staged_chunks(tile) * self.chunk(tile) // self.epilogue.products_per_result
        staging = columns * tile.own_rows * self.epilogue.stored_bytes
        skip_barrier = 8 * self.epilogue.adds_skip
        return staging + len(self.epilogue.vectors) * tile.padded_n * FLOAT32.itemsize + skip_barrier

    def takes_one_kernel(self, tile: Tile, slots: int) -> bool:
        """Otherwise a second kernel adds the skip. Each tile of a row needs a slot for its statistics."""
        return not self.epilogue.adds_skip or (tile.sm90 and self.n <= slots * tile.n)
