"""The ways to tile a GEMM, and which to take. portable_tiles.py has those for other GPUs than sm_90.

A model ranks them. It is overridden in one way, by winners: a mapping from a GEMM's key to a tile's label. h100.toml
has a few, and a timing cache has those that `build --tune` found.
"""

import functools
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pipeline.plugins.codegen.warpgroups import aligned
from pipeline.plugins.constants import WGMMA_ROWS
from pipeline.plugins.kernels.configs import Tile
from pipeline.plugins.launches import portable_tiles
from pipeline.plugins.launches.problem import H100_PROCESSORS, Problem
from pipeline.plugins.launches.tile_model import TileModel
from pipeline.plugins.plan import ceil_div

Choose = Callable[[Problem, int], Tile]
Winner = Callable[[Problem, int], Tile | None]  # None leaves the choice open

_H100 = tomllib.loads(Path(__file__).with_name("h100.toml").read_text(encoding="utf-8"))
MODEL = TileModel(**_H100["model"])
WINNERS: Mapping[str, str] = _H100["winners"]

_BLOCKS_IN_CLUSTERS_OF_4 = 120  # at once: a cluster cannot span the chip's groups of multiprocessors
_RESERVED_BYTES = 1024  # of shared memory, for barriers


class TileShape(NamedTuple):
    """A tile of the sm_90 kernel, for any GEMM. k counts elements of 16 bits."""

    m: int
    n: int
    k: int
    split_k: int = 1
    cluster_m: int = 1
    ping_pong: bool = False


_RANKED_SHAPES = [
    *(TileShape(64, n, 128) for n in (32, 64, 96)),
    *(TileShape(64, n, 128, cluster_m=2) for n in (32, 64, 96)),
    *(TileShape(64, n, 128, split_k=2) for n in (32, 64, 96)),
    TileShape(64, 64, 128, split_k=4),
    TileShape(64, 128, 64),
    *(TileShape(64, n, 64, cluster_m=2) for n in (128, 192)),
    TileShape(128, 64, 128),
    *(TileShape(128, n, 64) for n in (96, 128, 160, 192, 224, 256)),
    *(TileShape(128, n, 64, split_k=2) for n in (64, 96, 128)),
    *(TileShape(128, n, 64, cluster_m=2) for n in (96, 128, 192, 256)),
    *(TileShape(128, n, 64, cluster_m=2, ping_pong=True) for n in (128, 160, 192)),
    *(TileShape(192, n, 64) for n in (96, 128, 160, 192, 256)),
]
# The model was not fitted to the last two, so only a winner selects them.
SM90_SHAPES = [*_RANKED_SHAPES, *(TileShape(64, n, 128, split_k=4) for n in (32, 96))]


def sm90_tile(problem: Problem, shape: TileShape) -> Tile:
    """With as many stages as fit."""
    m, n, k, split_k, cluster_m, ping_pong = shape
    tile = Tile(m, n, k * 2 // problem.itemsize, 0, split_k, sm90=True, cluster_m=cluster_m, ping_pong=ping_pong)
    room = problem.target.shared_bytes - _RESERVED_BYTES - tile.consumers * aligned(problem.epilogue_bytes(tile))
    return replace(tile, stages=min(room // ((m + n) * k * 2), 8))


def _holds_heads(tile: Tile, size: int) -> bool:
    """Whole ones, with registers left for their rotary positions beside the accumulator."""
    registers = tile.own_rows * (tile.n + size // 2) // 128
    return tile.n % size == 0 and registers <= (112 if tile.consumers == 3 else 192)


def _is_sensible(problem: Problem, tile: Tile, rows: int) -> bool:
    if problem.epilogue.heads and not _holds_heads(tile, problem.epilogue.heads.size):
        return False
    adds_skip, tiles_m = problem.epilogue.adds_skip, ceil_div(rows, tile.m)
    if tile.split_k > 1:
        one_wave = H100_PROCESSORS if tile.split_k == 2 else _BLOCKS_IN_CLUSTERS_OF_4
        return adds_skip and problem.k >= tile.k * tile.split_k and problem.blocks(tile, rows) <= one_wave
    idles = tile.cluster_m > 1 and tiles_m % 2 and tiles_m < 8
    spills = adds_skip and tile.ping_pong and tile.own_rows * tile.n > 128 * 128
    return tile.stages >= 3 and tile.n <= max(problem.n, 32) and not idles and not spills


def _candidates(problem: Problem, rows: int, shapes: list[TileShape]) -> list[Tile]:
    """`shapes` are those to try if the sm_90 kernel can run the GEMM."""
    if not problem.suits_sm90:
        return portable_tiles.candidates(problem, rows)
    return [tile for shape in shapes if _is_sensible(problem, tile := sm90_tile(problem, shape), rows)]


def label_of(tile: Tile) -> str:
    """Timing caches store these words, so they stay: "paired" is a cluster of two, and "in turns" is ping-pong."""
    kind = " paired" * (tile.cluster_m > 1) + " in turns" * tile.ping_pong + " portable" * (not tile.sm90)
    return f"{tile.m}x{tile.n}x{tile.k}/{tile.split_k}{kind}"


def _shape_key(problem: Problem, rows: int) -> str:
    return f"{problem.target.name} {rows}x{problem.n}x{problem.k}"


def key_of(problem: Problem, rows: int) -> str:
    """Timing caches store these too."""
    suffix = "+gate" * problem.epilogue.gated + "+skip" * problem.epilogue.adds_skip + "+fp8" * (not problem.in_16_bits)
    return f"{_shape_key(problem, rows)} {problem.epilogue.activation}{suffix}"


def winner_among(winners: Mapping[str, str], problem: Problem, rows: int) -> Tile | None:
    """A key without an epilogue serves all in 16 bits, and also up to 63 rows fewer than it says.

    An entry that names no sensible tile counts as a missing one.
    """
    label = winners.get(key_of(problem, rows))
    if label is None and problem.in_16_bits:
        label = winners.get(_shape_key(problem, ceil_div(rows, WGMMA_ROWS) * WGMMA_ROWS))
    if label is None:
        return None
    return next((tile for tile in _candidates(problem, rows, SM90_SHAPES) if label_of(tile) == label), None)


def shipped_winner(problem: Problem, rows: int) -> Tile | None:
    return winner_among(WINNERS, problem, rows)


def microseconds(problem: Problem, tile: Tile, rows: int) -> float:
    """An estimate."""
    return (MODEL.microseconds if tile.sm90 else portable_tiles.microseconds)(problem, tile, rows)


@functools.cache
def ranked(problem: Problem, rows: int) -> list[Tile]:
    """The candidates, most promising first."""
    tiles = sorted(_candidates(problem, rows, _RANKED_SHAPES), key=lambda tile: microseconds(problem, tile, rows))
    winner = shipped_winner(problem, rows)
    return [winner, *(tile for tile in tiles if tile != winner)] if winner else tiles


def fastest(problem: Problem, rows: int) -> Tile:
    return ranked(problem, rows)[0]
